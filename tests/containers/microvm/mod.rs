//! What only the microVM backend has. The tier's behaviour is tested in the shared suites.
//!
//! A boot takes seconds under emulation, so a test here asks all that it can of one VM.

mod failures;
mod jails;
mod network;
mod pods;
mod refusals;

use crate::support::*;

/// The one process in a container's cgroup on the host whose program has `name` in its name.
#[track_caller]
fn helper(container: &Container, name: &str) -> u32 {
    let members = host::read(host::cgroup_of(container.pid, "pids").join("cgroup.procs"));
    let is_it = |pid: &&str| {
        let command = std::fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        command
            .split('\0')
            .next()
            .is_some_and(|program| program.rsplit('/').next().unwrap().contains(name))
    };
    match members.lines().filter(is_it).collect::<Vec<_>>()[..] {
        [pid] => pid.parse().unwrap(),
        ref found => panic!("expected one {name} among {members:?}, and found {found:?}"),
    }
}

/// The export as virtiofsd sees it, which is all that a guest can ask for.
fn export(container: &Container) -> std::path::PathBuf {
    format!("/proc/{}/root", helper(container, "virtiofsd")).into()
}

/// A later QEMU than CI's ran what a page had held before. See `make test-qemu`.
#[on(microvm)]
fn one_program_after_another_runs_its_own_code(runtime: &Runtime) {
    let script = "for _ in 1 2 3; do busybox true && /usr/bin/ls /usr >/dev/null && echo ran; done";
    assert_eq!(
        runtime
            .cmd(["do", "--", "busybox", "sh", "-c", script])
            .run()
            .ok(),
        "ran\nran\nran"
    );
}
