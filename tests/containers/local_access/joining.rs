//! A container that joins a network gets at least its own rule, or is refused.

use super::*;

#[on(standard, runsc)]
fn a_container_that_joins_tightens_its_networks_rule(runtime: &Runtime) {
    let world = World::new();
    for opened in ["'169.254.77.7'", "'0.0.0.0/0', '::/0'"] {
        runtime.tier_policy(&format!("local_access = [{opened}]"));
        let first = runtime.start(&world.idle());
        let member = world
            .trying(&TO_MOCK)
            .join("network", first.namespace("net"));
        assert_eq!(open(runtime.run(&member)), TO_MOCK);
        assert_eq!(open(runtime.policy("").run(&member)), NONE);
        assert_eq!(
            open(
                runtime
                    .tier_policy("local_access = ['169.254.77.7']")
                    .run(&member)
            ),
            NONE
        );
        assert_eq!(open(try_in(&first, &TO_MOCK)), NONE);
    }
    assert_eq!(
        world.network.sh("ip netns exec $inner nft list ruleset"),
        ""
    );
}

#[on(standard, runsc)]
fn a_workload_that_locks_its_network_namespace_holds_up_no_neighbour(runtime: &Runtime) {
    let world = World::new();
    runtime.tier_policy("egress = []");
    let first = runtime.start(&world.idle());
    // A guest can't open the host's namespace, and a native container beside it can.
    let lock = Cmd::new("flock").args([&world.network.path(), "sh", "-c", "echo locked; exec cat"]);
    let mut holder = lock.spawn();
    holder.stdout.wait_for("locked");
    let neighbour = runtime.start(&world.idle().join("network", first.namespace("net")));
    neighbour.call("delete", &["--force"]).ok();
    first.call("delete", &["--force"]).ok();
    holder.close_stdin();
    holder.wait();
}

#[on(standard)]
fn a_workload_whose_first_thread_has_ended_keeps_its_rule_when_a_neighbour_is_deleted(
    runtime: &Runtime,
) {
    let world = World::new();
    let script = "import ctypes, threading, time
threading.Thread(target=time.sleep, args=[3600]).start()
ctypes.CDLL(None).syscall({'x86_64': 60, 'aarch64': 93}[__import__('platform').machine()], 0)";
    let first = runtime.start(&world.idle().args(["/usr/bin/python3", "-c", script]));
    wait_until("its first thread has ended", || {
        std::fs::metadata(first.namespace("net")).is_err()
    });
    assert_eq!(open(runtime.run(&world.trying(&TO_MOCK))), NONE);
    assert_contains(
        &world.network.sh("ip netns exec $inner nft list ruleset"),
        "169.254.0.0/16 goto deny",
    );
}

#[on(standard)]
fn a_container_with_other_resolvers_leaves_the_engines_open_for_its_neighbours(runtime: &Runtime) {
    let (world, folder) = (World::new(), "/run/containers/networks/aardvark-dns");
    let with_podman =
        format!("mkdir -p {folder} && mount -t tmpfs tmpfs {folder} && echo {MOCK} >{folder}/own");
    let beside_podman = |command: Cmd| {
        command
            .after(&with_podman)
            .under(Cmd::new("unshare").arg("--mount"))
    };
    let (bundle, targets) = (world.idle(), ["udp/169.254.77.7/53", "udp/169.254.77.7/80"]);
    let file = bundle.path("resolv.conf");
    host::write(&file, format!("nameserver {MOCK}\n"), 0o644);
    let bundle = bundle.bind(file, "/etc/resolv.conf", &["ro"]);
    let first = runtime.launch(beside_podman(runtime.cmd(["run", "--detach"])), &bundle);
    assert_eq!(open(try_in(&first, &targets)), targets[..1]);
    let member = world
        .trying(&targets)
        .join("network", first.namespace("net"));
    assert_eq!(
        open(beside_podman(runtime.run_cmd(&member, &[])).run()),
        targets[..1]
    );
    assert_eq!(open(try_in(&first, &targets)), targets[..1]);
}

#[on(standard)]
fn the_network_of_a_container_that_is_not_confined_is_not_tightened(runtime: &Runtime) {
    let world = World::new();
    let create = runtime.called("stockade-trusted").args(["run", "--detach"]);
    let first = runtime.launch(create, &world.idle());
    runtime
        .run(&world.trying(&TO_MOCK))
        .refused("standard", &format!("the trusted container {}", first.id));
    Runtime::new(Target::Standard)
        .run(&world.trying(&TO_MOCK))
        .refused("standard", "in use without that rule");
    assert_eq!(open(try_in(&first, &TO_MOCK)), TO_MOCK);
}
