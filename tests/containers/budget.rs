//! Start-up time is the product's headline. Timing is too noisy for a test, so this counts the
//! system calls instead.

use crate::support::*;

/// From the runtime's `execve` to its exit, in both processes, without the workload's own.
const BUDGET: usize = 704;
/// To make, join, mount and remove the container's folder in one more cgroup hierarchy.
const PER_HIERARCHY: usize = 8;

/// Calls that depend on the build, the heap or the timing of two threads, and not on what the runtime does.
fn is_incidental(line: &str) -> bool {
    line.starts_with("brk(")
        || line.starts_with("futex(")
        || (line.starts_with("unshare(CLONE_THREAD)") && line.contains("EINVAL"))
        || line.starts_with("clock_nanosleep(")
        || line.contains("F_GETFD")
        || line.starts_with(['+', '-'])
}

fn count_calls(runtime: &Runtime, bundle: &Bundle) -> usize {
    let traces = runtime.path(&host::unique_name());
    std::fs::create_dir(&traces).unwrap();
    let strace = Cmd::new("strace")
        .args(["-ff", "-o"])
        .arg(traces.join("process"));
    runtime.run_cmd(bundle, &[]).under(strace).run().ok();

    let traces: Vec<String> = host::entries(&traces).iter().map(host::read).collect();
    let threads = traces.concat().matches("CLONE_THREAD").count().min(1);
    assert_eq!(
        traces.len(),
        2 + threads,
        "a start is the runtime and one child"
    );
    assert!(
        traces
            .iter()
            .any(|trace| trace.contains("seccomp(SECCOMP_SET_MODE_FILTER"))
    );
    let calls = traces.iter().flat_map(|trace| {
        trace
            .lines()
            .take_while(|line| !line.starts_with("execve(\"/bin/true\""))
    });
    calls.filter(|line| !is_incidental(line)).count()
}

#[on(standard)]
fn a_start_stays_within_its_budget_of_system_calls(runtime: &Runtime) {
    let bundle = Bundle::new(["/bin/true"]).engine_seccomp();
    // The first run also makes the state folder, the audit log and the mount points.
    runtime.run(&bundle).ok();
    // On a busy machine a wait may take several calls, but nothing there can take one away.
    let count = (0..5).map(|_| count_calls(runtime, &bundle)).min().unwrap();
    let budget = BUDGET + PER_HIERARCHY * host::read("/proc/self/cgroup").lines().count();
    assert!(
        count <= budget,
        "a start made {count} system calls, and the budget is {budget}"
    );
    println!("{count} system calls, of {budget}");
}
