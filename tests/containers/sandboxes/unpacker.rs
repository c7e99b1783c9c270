//! The jail of the process that parses an image, or a copy from a sandbox.

use std::os::unix::fs::MetadataExt;

use super::*;
use crate::support::user::User;

/// The bits of CAP_DAC_OVERRIDE, CAP_FOWNER and CAP_FSETID.
const WRITING: u64 = 0b11010;
const CHOWN: u64 = 1;

fn inode(path: &Path) -> (u64, u64) {
    let found = fs::metadata(path).unwrap();
    (found.dev(), found.ino())
}

/// Waits for an unpacker of the client's that is jailed with `target`, and stops it to check what else it has.
fn assert_jailed(client: &Running, target: Option<&Path>, capabilities: u64) {
    let children = format!("/proc/{0}/task/{0}/children", client.pid());
    let root = |pid| PathBuf::from(format!("/proc/{pid}/root"));
    let is_it = |&pid: &u32| {
        host::status_field(pid, "Name").is_some_and(|it| it == "stockade-unpack")
            && host::status_field(pid, "Seccomp").is_some_and(|it| it == "2")
            && root(pid).join("target").exists() == target.is_some()
    };
    let mut found = None;
    wait_until("the unpacker is in its jail", || {
        let pids = host::read(&children);
        found = pids.split_whitespace().flat_map(str::parse).find(is_it);
        found.is_some()
    });
    let pid = found.unwrap();
    host::kill(pid, host::Signal::SIGSTOP);
    let held = Vec::from_iter(host::entries(&root(pid)).iter().map(|it| inode(it)));
    assert_eq!(held, Vec::from_iter(target.map(inode)));
    let kept = host::status_field(pid, "CapPrm").unwrap();
    assert_eq!(u64::from_str_radix(&kept, 16), Ok(capabilities));
    for open in host::entries(format!("/proc/{pid}/fd").as_ref()) {
        assert!(
            !open
                .read_link()
                .is_ok_and(|it| it == Path::new("/dev/null"))
        );
        // No folder that it holds leads up to the host's root.
        let top = open.join([".."; 32].join("/"));
        assert!(!top.join("proc").exists(), "{open:?}");
    }
    host::kill(pid, host::Signal::SIGCONT);
}

/// Interrupts a copy of a file and one of a folder, once it has seen the jail of each.
fn assert_get_is_jailed(stockade: Cmd, name: String, back: &Path, capabilities: u64) {
    // So that the copy takes its time.
    let sandbox = Sandbox::create(stockade, name, "--cpus 0.1");
    sandbox
        .sh("mkdir out; head -c 100M /dev/zero >out/large")
        .ok();
    let folder = back.join("out");
    for (path, target, kept) in [
        ("out/large", None, 0),
        ("out", Some(&*folder), capabilities),
    ] {
        let get = sandbox.cmd("get", [path, text(back)]);
        let mut client = get.spawn();
        assert_jailed(&client, target, kept);
        client.signal(host::Signal::SIGTERM);
        client.wait().exits(143);
    }
    assert!(!back.join("large").exists() && host::entries(&folder).is_empty());
}

#[on(standard)]
fn a_copy_is_parsed_in_a_jail_that_holds_only_its_target(runtime: &Runtime) {
    let back = folder(runtime, "back");
    assert_get_is_jailed(with_own_data(runtime), runtime.new_id(), &back, WRITING);
}

#[on(standard)]
fn an_ordinary_user_gains_no_capability_in_that_jail(_runtime: &Runtime) {
    let user = User::with_cgroups();
    let stockade = user.cmd(["--tier", "standard"]);
    assert_get_is_jailed(stockade, user.container(), &user.home, 0);
}

#[on(standard)]
fn layers_are_parsed_in_a_jail_that_holds_only_the_new_root(runtime: &Runtime) {
    let terminal = Terminal::open();
    // Ctrl-S holds up the first line of progress, and with it the first layer.
    terminal.send("\x13");
    let image = programs::tool("images/debian.tar");
    let client = images::run(runtime, &image, "true").spawn_on(&terminal);
    let draft = || {
        host::entries(&runtime.path("data/layers"))
            .pop()
            .map(|it| it.join("upper"))
    };
    let root = poll(|| draft().filter(|it| it.exists())).unwrap();
    assert_jailed(&client, Some(&root), WRITING | CHOWN);
}
