//! The cases that every release of containerd runs, through `ctr` and the stock shim.

use std::fs;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::rig::{self, BIN, BUSYBOX, Cmd, Handler, IDLE, LISTED, Profile};

crate::in_each_tier!(
    run_passes_output_and_status_and_applies_the_tier,
    a_task_can_be_entered_paused_and_signalled,
    an_exec_that_the_engine_kills_dies,
    a_killed_shim_leaves_nothing_behind,
);

crate::in_each_profile!(in_a_network_that_cni_made_a_list_holds_and_a_secret_works);

fn ctr(words: impl AsRef<str>) -> Cmd {
    rig::start("containerd", crate::RELEASE);
    Cmd::new("ctr").words(words)
}

/// `ctr` doesn't read containerd's handlers, and names the binary instead.
fn run(handler: impl std::fmt::Display, options: &str, id: &str) -> Cmd {
    ctr(format!(
        "run --runc-binary {BIN}/{handler} {options} {BUSYBOX} {id}"
    ))
}

/// Starts a task that waits, and returns its id.
fn idle(handler: Handler) -> String {
    let id = rig::unique("task");
    let log = format!("/tmp/{id}.log");
    run(handler, &format!("--detach --log-uri file://{log}"), &id)
        .sh(IDLE)
        .ok();
    rig::await_text("ready", || fs::read_to_string(&log).unwrap_or_default());
    id
}

fn exec(id: &str) -> Cmd {
    ctr(format!("tasks exec --exec-id {} {id}", rig::unique("exec")))
}

/// The task's line in `ctr tasks list`: its id, pid and status.
fn task(id: &str) -> String {
    let tasks = ctr("tasks list").ok();
    let line = tasks.lines().find(|line| line.starts_with(id));
    line.unwrap_or("gone").to_owned()
}

fn stop(id: &str) {
    ctr("tasks kill").arg(id).ok();
    rig::await_text("STOPPED", || task(id));
    let deletion = ctr("tasks delete").arg(id).exits(0);
    assert!(deletion.stderr.contains("exit code 7"), "{deletion}");
}

#[test]
fn the_cri_plugin_loads_the_handlers_that_setup_wrote() {
    let plugins = ctr("plugins list").ok();
    let cri = plugins.lines().filter(|line| line.contains("cri"));
    let statuses: Vec<_> = cri
        .filter_map(|line| line.split_whitespace().last())
        .collect();
    assert!(
        !statuses.is_empty() && statuses.iter().all(|status| *status == "ok"),
        "{plugins}"
    );

    // The plugin logs the handlers that it runs with, but not their options.
    let config = Cmd::new("containerd config dump").ok();
    let log = fs::read_to_string("/var/log/containerd.log").unwrap();
    for handler in [Handler::Trusted, Handler::Standard, Handler::Untrusted] {
        assert!(log.contains(&handler.to_string()), "{log}");
        assert!(config.contains(&format!("{BIN}/{handler}")), "{config}");
    }
    let again = Cmd::new("stockade setup containerd --write").ok();
    assert!(again.contains("is up to date"), "{again}");
}

fn run_passes_output_and_status_and_applies_the_tier(handler: Handler) {
    let client = run(handler, "--rm", &rig::unique("task"));
    let outcome = client.sh(format!("{}; exit 3", Handler::PROBE)).exits(3);
    handler.assert_applied(&outcome.stdout);
}

fn a_task_can_be_entered_paused_and_signalled(handler: Handler) {
    let id = idle(handler);
    ctr("tasks pause").arg(&id).ok();
    assert!(task(&id).ends_with("PAUSED"));
    ctr("tasks resume").arg(&id).ok();
    handler.assert_applied(&exec(&id).sh(Handler::PROBE).ok());
    exec(&id).sh("exit 5").exits(5);
    assert!(ctr("tasks ps").arg(&id).ok().lines().count() > 1);
    stop(&id);
}

fn an_exec_that_the_engine_kills_dies(handler: Handler) {
    let id = idle(handler);
    let mut client = ctr(format!("tasks exec --exec-id victim {id} sleep 1234")).spawn();
    let count = || {
        exec(&id)
            .sh("echo found $(ps | grep -c 'sleep 123[4]')")
            .ok()
    };
    rig::await_text("found 1", count);
    ctr(format!("tasks kill --exec-id victim --signal KILL {id}")).ok();
    assert_eq!(client.wait().unwrap().code(), Some(137));
    rig::await_text("found 0", count);
    stop(&id);
}

fn a_killed_shim_leaves_nothing_behind(handler: Handler) {
    let id = idle(handler);
    let line = task(&id);
    let pid = line.split_whitespace().nth(1).unwrap();
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let shim = status
        .lines()
        .find_map(|line| line.strip_prefix("PPid:"))
        .unwrap()
        .trim();
    let shim_command = fs::read_to_string(format!("/proc/{shim}/cmdline")).unwrap();
    assert!(shim_command.contains("containerd-shim") && shim_command.contains(&id));

    // A cgroup can be removed only when no process is left in it.
    let remains = || {
        let find = Cmd::new("find /run/containerd /sys/fs/cgroup -name").arg(format!("*{id}*"));
        let mounts = Cmd::new("grep").arg(&id).arg("/proc/self/mountinfo");
        find.run().stdout + &mounts.run().stdout
    };
    let before = remains();
    assert!(
        before.contains("/sys/fs/cgroup/") && before.contains("/runc/"),
        "{before}"
    );

    kill(Pid::from_raw(shim.parse().unwrap()), Signal::SIGKILL).unwrap();
    rig::eventually(|| match remains() {
        left if left.is_empty() => Ok(()),
        left => Err(left),
    });
    rig::await_text("gone", || task(&id));
    ctr("containers delete").arg(&id).ok();
    assert_eq!(run(handler, "--rm", &id).words("echo again").ok(), "again");
}

fn in_a_network_that_cni_made_a_list_holds_and_a_secret_works(profile: Profile) {
    let names = "--mount type=bind,src=/etc/resolv.conf,dst=/etc/resolv.conf,options=bind:ro";
    let secret = format!(
        "--env API_KEY={} --annotation dev.stockade.secrets=API_KEY@example.com {}",
        rig::KEY,
        rig::with_curl("options=rbind:ro")
    );
    let client = run(
        profile,
        &format!("--rm --cni {names} {secret}"),
        &rig::unique("task"),
    );
    assert_eq!(
        client.sh(format!("{LISTED} && {}", rig::USES_SECRET)).ok(),
        format!("hello\n{}", rig::HAS_SECRET)
    );
}

#[test]
fn a_contained_root_owns_its_image_on_each_backend() {
    for profile in rig::Contained::ALL {
        assert_eq!(
            run(profile, "--rm", &rig::unique("task"))
                .sh(rig::Contained::PROBE)
                .ok(),
            "0 0 70"
        );
    }
}

#[test]
fn a_sandbox_takes_an_image_of_the_engines_by_its_name() {
    rig::start("containerd", crate::RELEASE);
    rig::assert_a_sandbox_takes_the_engines_image();
}
