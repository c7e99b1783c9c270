//! How a sandbox ends, and that nothing stays.

use super::*;

#[on(standard, runsc, microvm)]
fn it_is_reclaimed_when_idle_and_not_while_a_command_runs(runtime: &Runtime) {
    let (sandbox, output) = in_time(2, |seconds| {
        let sandbox = runtime.sandbox(&format!("--idle-timeout {seconds}s"));
        let output = sandbox.sh(&format!("sleep 600 & sleep {}", seconds + 2));
        (!output.stderr.contains("no sandbox")).then_some((sandbox, output))
    });
    output.ok();
    wait_for_empty_state(runtime);
    sandbox.sh("true").exits(125).fails("no sandbox");
    assert_contains(
        &runtime.cmd(["why", &sandbox.name]).run().ok(),
        "--idle-timeout",
    );
}

#[on(standard, runsc, microvm)]
fn it_is_reclaimed_at_the_end_of_its_lifetime_even_in_use(runtime: &Runtime) {
    let least = if runtime.target == Target::Microvm {
        20
    } else {
        3
    };
    let (output, result) = in_time(least, |seconds| {
        runtime.tier_policy(&format!("max_lifetime = '{seconds}s'"));
        let name = runtime.new_id();
        runtime.cmd(["sandbox", "create", &name]).run();
        let exec = runtime.cmd(["sandbox", "exec", &name]);
        let (output, result) = with_result(exec, &["sh", "-c", "echo up; sleep 600"]);
        (output.stdout == "up\n").then_some((output, result))
    });
    wait_for_empty_state(runtime);
    assert_eq!((output.code, &result["ended"]), (124, &json!("reclaimed")));
}

#[on(standard, runsc)]
fn it_is_not_idle_while_it_computes_or_is_paused(runtime: &Runtime) {
    let (sandbox, seconds) = in_time(2, |seconds| {
        let sandbox = runtime.sandbox(&format!("--idle-timeout {seconds}s"));
        let output = sandbox.sh("timeout 120 sh -c 'while :; do :; done' >/dev/null 2>&1 &");
        (output.code == 0).then_some((sandbox, seconds))
    });
    let outlast = || std::thread::sleep(std::time::Duration::from_secs(2 * seconds));
    outlast();
    runtime.cmd(["pause", &sandbox.name]).run().ok();
    outlast();
    assert_eq!(sandbox.row()["status"], "paused");
    runtime.cmd(["resume", &sandbox.name]).run().ok();
    sandbox.sh("pkill timeout").ok();
    wait_for_empty_state(runtime);
}

#[on(standard, runsc, microvm)]
fn deleting_it_ends_a_command_with_the_reason(runtime: &Runtime) {
    let sandbox = runtime.sandbox("");
    let mut command = sandbox
        .cmd("exec", ["--", "sh", "-c", "echo ready; sleep 600"])
        .spawn();
    command.stdout.wait_for("ready");
    drop(sandbox);
    command.wait().exits(125).fails("deleted");
}

#[on(standard)]
fn of_several_creates_with_one_name_one_succeeds(runtime: &Runtime) {
    let name = runtime.new_id();
    let outputs = race((0..8).map(|_| runtime.cmd(["sandbox", "create", &name])));
    assert_eq!(outputs.iter().filter(|it| it.code == 0).count(), 1);
    outputs
        .iter()
        .filter(|it| it.code != 0)
        .for_each(|it| assert_contains(&it.stderr, "already"));
    runtime
        .cmd(["sandbox", "exec", &name, "--", "true"])
        .run()
        .ok();
    runtime
        .cmd(["sandbox", "delete", "absent", &name])
        .run()
        .fails("absent");
}

#[on(standard)]
fn it_leaves_an_engines_container_of_the_same_name_alone(runtime: &Runtime) {
    let container = runtime.start(&Bundle::idle());
    runtime
        .cmd(["sandbox", "create", &container.id])
        .run()
        .fails(&container.id);
    runtime
        .cmd(["sandbox", "delete", &container.id])
        .run()
        .fails("no sandbox");
    assert!(host::is_alive(container.pid));
}

#[on(standard)]
fn the_runtimes_own_delete_removes_all_of_it(runtime: &Runtime) {
    let sandbox = runtime.sandbox("");
    runtime.cmd(["delete", "--force", &sandbox.name]).run().ok();
    assert_eq!(sandbox.row(), Value::Null);
    wait_for_empty_state(runtime);
}

#[on(standard)]
fn it_can_be_tied_to_its_maker(runtime: &Runtime) {
    let create = runtime.cmd(["sandbox", "create", &runtime.new_id(), "--die-with-parent"]);
    let mut maker = create
        .under(Cmd::new("sh").args(["-c", "\"$@\"; read end", "sh"]))
        .spawn();
    maker.stdout.wait_for("\n");
    assert_eq!(listed(runtime.stockade(), "sandbox").len(), 1);
    maker.close_stdin();
    wait_for_empty_state(runtime);
}

#[on(standard)]
fn what_a_reboot_left_is_cleared(runtime: &Runtime) {
    let (sandbox, copy) = (runtime.sandbox(""), runtime.path("copy"));
    Cmd::new("cp")
        .args(["-a", text(&runtime.root()), text(&copy)])
        .run()
        .ok();
    let name = sandbox.name.clone();
    drop(sandbox);
    fs::rename(copy, runtime.root()).unwrap();
    Sandbox::create(runtime.stockade(), name, "")
        .sh("true")
        .ok();
}

#[on(standard)]
fn bad_names_and_options_are_errors(runtime: &Runtime) {
    for (options, error) in [
        ("../up", "no name"),
        ("a@pool", "no name"),
        ("--publish 0", "port"),
        ("--disk 1k", "--disk"),
        ("--idle-timeout soon", "--idle-timeout"),
        ("--user 1000", "only root"),
        ("--pull always", "--image"),
        ("--from-pool absent", "no pool"),
        ("--image /absent", "/absent"),
    ] {
        runtime
            .cmd(["sandbox", "create"])
            .args(options.split(' '))
            .run()
            .fails(error);
    }
}

#[on(standard, runsc)]
fn with_a_list_and_a_lifetime_it_has_four_processes_of_ours_on_the_host(runtime: &Runtime) {
    runtime.tier_policy("max_lifetime = '1h'");
    let sandbox = runtime.sandbox("--allow example.com");
    sandbox.sh("true").ok();
    let supervisor = runtime.supervisor_of(&sandbox);
    let (mut found, mut names) = (vec![supervisor], Vec::new());
    while let Some(pid) = found.pop() {
        let children = host::read(format!("/proc/{pid}/task/{pid}/children"));
        found.extend(children.split_whitespace().flat_map(str::parse::<u32>));
        let name = host::status_field(pid, "Name").unwrap();
        // Only the supervisor has root's rights, and it reads nothing that the sandbox sends.
        if name.starts_with("stockade") {
            let is_jailed = host::status_field(pid, "Seccomp").unwrap() == "2";
            assert_eq!(is_jailed, pid != supervisor, "{name}");
            names.push(name);
        }
    }
    assert_eq!(names.len(), 4, "{names:?}");
    runtime.cmd(["verify", &sandbox.name]).run().ok();
}
