//! How a sandbox ends, and that nothing stays.

use super::*;

/// The pid of its watcher.
fn watcher(runtime: &Runtime, sandbox: &Sandbox) -> u32 {
    let file = runtime
        .root()
        .join(format!("{}@sandbox/sandbox.json", sandbox.name));
    host::read(file).parse::<Value>().unwrap()["watcher"]["pid"]
        .as_u64()
        .unwrap() as u32
}

#[on(standard, runsc, microvm)]
fn it_is_reclaimed_when_idle_and_not_while_a_command_runs(runtime: &Runtime) {
    let sandbox = runtime.sandbox("--idle-timeout 3s");
    sandbox.sh("sleep 600 & sleep 5").ok();
    wait_for_empty_state(runtime);
    sandbox.sh("true").exits(125).fails("no sandbox");
    assert_contains(
        &runtime.cmd(["why", &sandbox.name]).run().ok(),
        "--idle-timeout",
    );
}

#[on(standard, runsc, microvm)]
fn it_is_reclaimed_at_the_end_of_its_lifetime_even_in_use(runtime: &Runtime) {
    runtime.tier_policy(if runtime.target == Target::Microvm {
        "max_lifetime = '40s'"
    } else {
        "max_lifetime = '6s'"
    });
    let (output, result) = runtime.sandbox("").result("", "sleep 600");
    assert_eq!((output.code, &result["ended"]), (124, &json!("reclaimed")));
}

#[on(standard, runsc, microvm)]
fn its_processes_end_with_its_watcher_and_the_next_command_clears_the_rest(runtime: &Runtime) {
    let sandbox = runtime.sandbox("");
    let init = runtime.cmd(["state", &sandbox.name]).run().json()["pid"]
        .as_u64()
        .unwrap() as u32;
    host::kill(watcher(runtime, &sandbox), host::Signal::SIGKILL);
    wait_until("its init has ended", || !host::is_alive(init));
    wait_until("it is cleared", || {
        listed(runtime.stockade(), "sandbox").is_empty()
            && host::entries(&runtime.root()).is_empty()
    });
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
