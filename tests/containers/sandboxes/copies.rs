//! What `put` and `get` keep, and what they leave when something goes wrong.

use std::os::unix::fs::{MetadataExt, chown};

use super::*;
use crate::support::user::User;

/// Makes the folder `tree`, with one of each thing that a copy can lose.
const MAKE_TREE: &str = "set -e; mkdir -p tree/open tree/closed tree/empty; cd tree
    echo shared >open/a; ln open/a closed/b; ln -s open/a link; echo open >wide; echo run >setuid
    truncate -s 64M holes; echo middle | dd of=holes bs=1M seek=9 conv=notrunc status=none
    chmod 666 wide; chmod 4775 setuid; chmod 444 open/a; chmod 1777 open; chmod 555 closed; chmod 770 .; chmod 700 empty
    find . -exec touch -h -d @1000000000.123456789 {} +; touch -h -d @900000000 link closed";

const SHOW_TREE: &str =
    "cd tree; find . -printf '%p %y %m %T@ %l\n' | sort; stat -c %h closed/b; cksum holes wide
    test open/a -ef closed/b";

fn on_host(folder: &Path, script: &str) -> String {
    let shell = Cmd::new("bash").args(["-c", script]);
    shell.in_folder(folder).run().ok()
}

fn has_holes(path: PathBuf) -> bool {
    fs::metadata(path).unwrap().blocks() < 1024
}

/// A folder that the sandbox's user owns, and the option that mounts it at `/shared`.
fn shared(runtime: &Runtime) -> (PathBuf, String) {
    let shared = folder(runtime, "shared");
    chown(&shared, Some(65532), Some(65532)).unwrap();
    let option = format!("-v {}:/shared", text(&shared));
    (shared, option)
}

/// Starts a `put` and does `meanwhile` once that has begun to read `large`, and can't go on.
fn put_while(
    runtime: &Runtime,
    put: Cmd,
    sandbox: &Sandbox,
    meanwhile: impl FnOnce(&Running),
) -> Output {
    let init = runtime.cmd(["state", &sandbox.name]).run().json()["pid"].as_u64();
    let init = init.unwrap() as u32;
    host::kill(init, host::Signal::SIGSTOP);
    let mut client = put.spawn();
    let is_begun = |fd: &PathBuf| {
        let info = fs::read_to_string(text(fd).replace("/fd/", "/fdinfo/")).unwrap_or_default();
        fd.read_link().is_ok_and(|it| it.ends_with("large")) && !info.starts_with("pos:\t0")
    };
    let descriptors = PathBuf::from(format!("/proc/{}/fd", client.pid()));
    wait_until("it reads the large file", || {
        host::entries(&descriptors).iter().any(is_begun)
    });
    meanwhile(&client);
    host::kill(init, host::Signal::SIGCONT);
    client.wait()
}

/// No session is left but that of this question, and under gVisor those that wait for the next.
fn wait_for_copies_to_end(sandbox: &Sandbox) {
    let reads_on = "for p in $(pgrep -x init); do [ $p = 1 -o $p -ge $PPID ] || echo $p; done";
    wait_until("the copy has ended", || {
        sandbox.sh(reads_on).ok().is_empty()
    });
}

#[on(standard, runsc, microvm)]
fn a_copy_keeps_modes_times_hard_links_and_holes(runtime: &Runtime) {
    let ((shared, volume), source, back) = (
        shared(runtime),
        folder(runtime, "source"),
        folder(runtime, "back"),
    );
    let sandbox = runtime.sandbox(&volume);
    on_host(&source, MAKE_TREE);
    let expected = on_host(&source, SHOW_TREE).replace(" 4775 ", " 775 ");
    let copy =
        |verb, from: &str, to: &str| sandbox.cmd(verb, [from, to]).after("umask 077").run().ok();
    // The second round finds all of it there, and some of it read-only.
    for inside in ["/tmp", "/tmp", "/shared"] {
        copy("put", text(&source.join("tree")), inside);
        assert_eq!(
            sandbox.sh(&format!("cd {inside}; {SHOW_TREE}")).ok(),
            expected
        );
        copy("get", &format!("{inside}/tree"), text(&back));
        assert_eq!(on_host(&back, SHOW_TREE), expected);
        assert!(has_holes(back.join("tree/holes")));
    }
    assert!(has_holes(shared.join("tree/holes")));

    for name in ["wide", "holes"] {
        copy("put", text(&source.join("tree").join(name)), "/shared");
        copy("get", &format!("/shared/{name}"), text(&back));
    }
    let show = "stat -c '%a %y %s' wide holes; cksum holes";
    for copied in [shared, back] {
        assert_eq!(on_host(&copied, show), on_host(&source.join("tree"), show));
        assert!(has_holes(copied.join("holes")));
    }
}

#[on(standard, runsc, microvm)]
fn a_put_that_is_cut_short_leaves_the_old_file(runtime: &Runtime) {
    let (closed, bound) = (folder(runtime, "closed"), runtime.path("bound"));
    host::write(closed.join("file"), "old\n", 0o666);
    host::write(&bound, "old\n", 0o666);
    let sandbox = runtime.sandbox(&format!(
        "-v {}:/closed -v {}:/tmp/bound",
        text(&closed),
        text(&bound)
    ));
    sandbox
        .sh("cd /tmp; echo old | tee plain behind first; ln -s behind link; ln first second")
        .ok();
    let targets = [
        "/tmp/plain",
        "/tmp/link",
        "/tmp/first",
        "/tmp/bound",
        "/closed/file",
    ];
    let show = || {
        sandbox
            .sh("cd /tmp; head -qc 9 plain behind second bound /closed/file; ls -A . /closed")
            .ok()
    };
    let before = show();
    for target in targets.into_iter().chain(["/tmp/absent"]) {
        let mut client = sandbox.cmd("put", ["-", target]).spawn();
        // More than all the buffers on the way hold.
        client.send(&"x".repeat(1 << 20));
        client.signal(host::Signal::SIGKILL);
        client.wait().exits(137);
    }
    wait_for_copies_to_end(&sandbox);
    assert_eq!(show(), before);
    for target in targets {
        sandbox.cmd("put", ["-", target]).input("n\n").run().ok();
    }
    assert_eq!(show(), before.replace("old", "n"));
}

#[on(standard, runsc)]
fn a_copy_names_what_it_skips_and_goes_on(runtime: &Runtime) {
    let (sandbox, source, back) = (
        runtime.sandbox(""),
        folder(runtime, "source"),
        folder(runtime, "back"),
    );
    sandbox.sh("mkdir -p out/locked; cd out; echo kept | tee a $'b\\e[2J' locked/c z; chmod 0 b* locked").ok();
    host::write(back.join("out/b\x1b[2J"), "old", 0o644);
    let output = sandbox.cmd("get", ["out", text(&back)]).run();
    output
        .fails("skipped \"b\\u{1b}[2J\": permission denied")
        .fails("skipped \"locked\": permission denied");
    assert!(!output.stderr.contains('\x1b'));
    assert_eq!(on_host(&back, "cat out/a out/z out/b*"), "kept\nkept\nold");
    let listing = Cmd::new("bash").args(["-c", "set -o pipefail; \"$@\" | tar t", "bash"]);
    assert_eq!(
        sandbox
            .cmd("get", ["out", "-"])
            .under(listing)
            .run()
            .fails("\"locked\"")
            .stdout,
        "a\nz\n"
    );

    on_host(
        &source,
        "echo new | tee a taken z; mkfifo fifo; mknod null c 1 3",
    );
    let _socket = std::os::unix::net::UnixListener::bind(source.join("socket")).unwrap();
    sandbox.sh("mkdir -p /tmp/source/taken").ok();
    let output = sandbox.cmd("put", [text(&source), "/tmp"]).run();
    for cause in [
        "\"fifo\": it is a FIFO",
        "\"null\": it is a device",
        "\"socket\": it is a socket",
        "\"taken\": is a directory",
    ] {
        output.fails(cause);
    }
    assert_eq!(
        sandbox.sh("cd /tmp/source; cat a z; ls -A").ok(),
        "new\nnew\na\ntaken\nz"
    );
}

#[on(standard, runsc)]
fn a_time_before_1970_is_kept(runtime: &Runtime) {
    let (sandbox, target) = (runtime.sandbox(""), runtime.path("old"));
    sandbox.sh("touch -d @-1.25 /tmp/old").ok();
    sandbox.cmd("get", ["/tmp/old"]).arg(&target).run().ok();
    assert_eq!(
        Cmd::new("stat").arg("--format=%.2Y").arg(target).run().ok(),
        "-1.25"
    );
}

#[on(standard, runsc)]
fn a_full_disk_leaves_the_old_file(runtime: &Runtime) {
    let (sandbox, source) = (runtime.sandbox("--disk 32m"), folder(runtime, "source"));
    on_host(
        &source,
        "yes | head -c 40M >large; yes | head -c 20M >half; echo new >small",
    );
    sandbox
        .sh("mkdir source; echo old | tee source/large first; ln first second")
        .ok();
    // There is room for it once, and a file with two names needs it twice.
    sandbox
        .cmd("put", [text(&source.join("half")), "first"])
        .run()
        .fails("no space left");
    sandbox
        .cmd("put", [text(&source), "."])
        .run()
        .fails("\"large\": no space left");
    assert_eq!(
        sandbox
            .sh("cat source/large second source/small; ls -A source")
            .ok(),
        "old\nold\nnew\nhalf\nlarge\nsmall"
    );
}

#[on(standard)]
fn a_killed_put_of_a_file_or_a_folder_leaves_the_old_file(runtime: &Runtime) {
    let (sandbox, source) = (runtime.sandbox(""), folder(runtime, "source"));
    host::write(source.join("large"), vec![1; 4 << 20], 0o644);
    sandbox.sh("mkdir source; echo old >source/large").ok();
    for (from, to, signal) in [
        (source.join("large"), "source", host::Signal::SIGINT),
        (source, ".", host::Signal::SIGKILL),
    ] {
        let put = sandbox
            .cmd("put", [text(&from), to])
            .under(Cmd::new("env").arg("--default-signal"));
        put_while(runtime, put, &sandbox, |client| client.signal(signal))
            .exits(128 + signal as i32);
        wait_for_copies_to_end(&sandbox);
        assert_eq!(
            sandbox.sh("head -c 9 source/large; ls -A source").ok(),
            "old\nlarge"
        );
    }
}

#[on(standard)]
fn a_killed_get_leaves_the_hosts_old_file(runtime: &Runtime) {
    let (sandbox, back) = (runtime.sandbox(""), folder(runtime, "back"));
    sandbox.sh("mkdir out; yes | head -c 4M >out/large").ok();
    host::write(back.join("out/large"), "old\n", 0o644);
    for (from, to) in [("out", back.clone()), ("out/large", back.join("out"))] {
        // The kernel kills the process that writes at its first MiB.
        sandbox
            .cmd("get", [from, text(&to)])
            .after("ulimit -c 0 -f 1024")
            .run()
            .fails(&format!("ended with status {}", 128 + libc::SIGXFSZ));
        assert_eq!(
            on_host(&back, "head -c 9 out/large; ls -A out"),
            "old\nlarge"
        );
    }
}

#[on(standard)]
fn a_file_that_changes_or_goes_during_a_copy_is_named_and_replaces_nothing(runtime: &Runtime) {
    let (sandbox, source) = (runtime.sandbox(""), folder(runtime, "source"));
    for (change, cause) in [
        ("truncate -s 1M large", "shrank"),
        ("echo more >>large", "grew"),
        ("echo x 1<>large", "changed"),
    ] {
        on_host(
            &source,
            "yes | head -c 4M >large; touch -d @0 large; echo new | tee vanishing z",
        );
        sandbox
            .sh("mkdir -p source; echo old | tee source/large source/z")
            .ok();
        let put = sandbox.cmd("put", [text(&source), "."]);
        let output = put_while(runtime, put, &sandbox, |_| {
            drop(on_host(&source, &format!("{change}; rm vanishing")))
        });
        output
            .fails(&format!("\"large\": it {cause}"))
            .fails("\"vanishing\": no such file");
        assert_eq!(
            sandbox.sh("cd source; head -qc 9 large z; ls -A").ok(),
            "old\nnew\nlarge\nz"
        );
    }
    let put = sandbox.cmd("put", [text(&source.join("large")), "source"]);
    put_while(runtime, put, &sandbox, |_| {
        drop(on_host(&source, ": >large"))
    })
    .fails("it shrank");
    assert_eq!(sandbox.sh("head -c 9 source/large").ok(), "old");
}

#[on(standard)]
fn a_killed_exec_leaves_the_old_result_or_none(runtime: &Runtime) {
    let (sandbox, results) = (runtime.sandbox(""), folder(runtime, "results"));
    host::write(results.join("old"), format!("{:1000}", "{}"), 0o644);
    let exec = |name, script| {
        sandbox.cmd(
            "exec",
            [
                "--result",
                text(&results.join(name)),
                "--",
                "sh",
                "-c",
                script,
            ],
        )
    };
    for name in ["old", "new"] {
        let caller = exec(name, "echo ready; sleep 600").spawn();
        caller.stdout.wait_for("ready");
    }
    assert_eq!(on_host(&results, "ls -A; cat old"), "old\n{}");
    let held = fs::File::open(results.join("old")).unwrap();
    for name in ["old", "new"] {
        exec(name, "exit 3").run().exits(3);
        assert_eq!(
            host::read(results.join(name)).parse::<Value>().unwrap()["exit_status"],
            3
        );
    }
    assert!(std::io::read_to_string(held).unwrap().ends_with("\"}\n"));
}

#[on(standard)]
fn a_folder_that_only_takes_anothers_contents_keeps_its_mode(runtime: &Runtime) {
    let (sandbox, back) = (runtime.sandbox(""), folder(runtime, "back"));
    host::set_mode(&back, 0o700);
    sandbox.sh("mkdir -m 777 out; echo new >out/file").ok();
    sandbox.cmd("get", ["out/.", text(&back)]).run().ok();
    assert_eq!(on_host(&back, "stat -c %a .; cat file"), "700\nnew");
}

#[on(standard)]
fn an_ordinary_user_copies_over_read_only_folders(_runtime: &Runtime) {
    let user = User::with_cgroups();
    let sandbox = Sandbox::create(user.cmd(["--tier", "standard"]), user.container(), "");
    sandbox.sh(&MAKE_TREE.replace("4775", "775")).ok();
    for _ in 0..2 {
        sandbox.cmd("get", ["tree", text(&user.home)]).run().ok();
        sandbox
            .cmd("put", [text(&user.home.join("tree")), "/tmp"])
            .run()
            .ok();
    }
    assert_eq!(
        sandbox.sh(&format!("cd /tmp; {SHOW_TREE}")).ok(),
        sandbox.sh(SHOW_TREE).ok()
    );
}
