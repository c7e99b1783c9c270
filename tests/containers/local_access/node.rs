//! Here the far end of the network is the node: Stockade runs there.

use super::*;

const TO_NODE: [&str; 5] = [
    "tcp/10.7.0.1/80",
    "udp/10.7.0.1/80",
    "tcp/10.7.0.1/81",
    "tcp/10.99.0.1/80",
    "tcp/fd07::1/80",
];

impl World {
    fn run(&self, runtime: &Runtime, bundle: &Bundle) -> Output {
        self.network.outside(runtime.run_cmd(bundle, &[])).run()
    }
}

#[on(runsc, microvm)]
fn a_guest_cannot_reach_the_node_even_at_an_address_that_it_gains_later(runtime: &Runtime) {
    let world = World::new();
    assert_eq!(
        open(world.run(&Runtime::new(Target::Standard), &world.trying(&TO_NODE))),
        TO_NODE
    );
    let server = with_python("serve", &["10.7.0.2"]).join("network", world.network.path());
    let server = server.set(
        "/linux/sysctl",
        json!({"net.ipv4.ip_unprivileged_port_start": "0"}),
    );
    let container = runtime.launch(
        world.network.outside(runtime.cmd(["run", "--detach"])),
        &server,
    );
    container.wait_for("serving");
    let inbound = ["tcp/10.7.0.2/80", "udp/10.7.0.2/80"];
    assert_eq!(
        open(world.network.outside(peer("try").args(inbound)).run()),
        inbound
    );

    world
        .network
        .sh("ip -n $outer address add 10.98.0.1/32 dev lo");
    let later = world
        .network
        .outside(peer("serve").arg("10.98.0.1"))
        .spawn();
    later.stdout.wait_for("serving");
    let rules = || world.network.sh("ip netns exec $inner nft list ruleset");
    wait_until("the rule has the new address", || {
        rules().contains("10.98.0.1")
    });
    assert_eq!(
        open(try_in(
            &container,
            &[&TO_NODE[..], &["tcp/10.98.0.1/80"]].concat()
        )),
        NONE
    );
    assert_contains(
        &world
            .network
            .outside(container.cmd("verify", &[]))
            .run()
            .ok(),
        "address of the node's",
    );

    // It may be another host's by now.
    world
        .network
        .sh("ip -n $outer address delete 10.98.0.1/32 dev lo");
    wait_until("the rule has lost that address", || {
        !rules().contains("10.98.0.1")
    });
}

#[on(runsc)]
fn the_policy_opens_the_node_by_its_name_or_by_one_address(runtime: &Runtime) {
    let world = World::new();
    let reached = |keys: &str| open(world.run(runtime.tier_policy(keys), &world.trying(&TO_NODE)));
    assert_eq!(reached("local_access = ['node']"), TO_NODE);
    assert_eq!(reached("local_access = ['node:81']"), ["tcp/10.7.0.1/81"]);
    assert_eq!(reached("egress = ['10.99.0.1']"), ["tcp/10.99.0.1/80"]);
    assert_eq!(reached("egress = ['10.0.0.0/8', '::/0']"), NONE);
    assert_eq!(reached("[tiers.standard]\nlocal_access = ['node']"), NONE);
    assert_eq!(reached("[tiers.standard]\negress = ['10.99.0.1']"), NONE);
}

#[on(runsc)]
fn a_sandbox_reaches_the_node_only_at_an_address_that_its_caller_names(runtime: &Runtime) {
    let world = World::new();
    let run = |allowed: &str| {
        let command = trying_in_sandbox(runtime, allowed);
        world.network.outside(command.args(&TO_NODE[..4])).run()
    };
    assert_eq!(open(run("10.0.0.0/8")), NONE);
    assert_eq!(open(run("10.7.0.1:80")), TO_NODE[..2]);
    assert_eq!(open(run("10.7.0.1:80,10.7.0.1")), TO_NODE[..3]);
    runtime.tier_policy("local_access = []");
    run("10.7.0.1:80").refused("untrusted", "the node's own addresses");
    runtime.tier_policy("local_access = ['node:81']");
    assert_eq!(open(run("10.0.0.0/8")), ["tcp/10.7.0.1/81"]);
}

#[on(runsc)]
fn a_sandbox_cannot_reach_an_address_that_the_node_gains_later(runtime: &Runtime) {
    let world = World::new();
    let on_node = |words: &[&str]| world.network.outside(runtime.cmd(words));
    let name = on_node(&["sandbox", "create", "--allow", "10.0.0.0/8,fd00::/8"])
        .run()
        .ok();
    world.network.sh("ip -n $outer address add 10.7.0.9/24 dev a; ip -n $outer address add fd07::9/64 dev a nodad");
    let servers = [
        world
            .network
            .outside(peer("serve").args(["10.7.0.9", "fd07::9"]))
            .spawn(),
        world
            .network
            .inside(peer("serve").args(["10.7.0.2", "fd07::2"]))
            .spawn(),
    ];
    servers
        .iter()
        .for_each(|it| drop(it.stdout.wait_for("serving")));
    let targets = [
        "tcp/10.7.0.9/80",
        "udp/fd07::9/80",
        "tcp/10.7.0.2/80",
        "udp/fd07::2/80",
    ];
    let tried = on_node(&[
        "sandbox",
        "exec",
        &name,
        "--",
        "/usr/bin/python3",
        "-c",
        PEER,
        "try",
    ])
    .args(targets)
    .run();
    on_node(&["sandbox", "delete", &name]).run().ok();
    assert_eq!(open(tried), targets[2..]);
}

#[on(runsc)]
fn the_addresses_of_services_and_podmans_resolver_on_the_node_stay_open(runtime: &Runtime) {
    let world = World::new();
    world.network.sh(
            "ip -n $outer link add kube-ipvs0 type veth peer name unused
             ip -n $outer address delete 10.99.0.1/32 dev lo; ip -n $outer address add 10.99.0.1/32 dev kube-ipvs0",
        );
    let bundle = world.trying(&["tcp/10.99.0.1/80", "udp/10.7.0.1/53", "udp/10.7.0.1/80"]);
    let file = bundle.path("resolv.conf");
    host::write(&file, "nameserver 10.7.0.1\n", 0o644);
    let bundle = bundle.bind(file, "/etc/resolv.conf", &["ro"]);
    assert_eq!(open(world.run(runtime, &bundle)), ["tcp/10.99.0.1/80"]);

    let folder = "/run/containers/networks/aardvark-dns";
    let with_podman = format!(
        "mkdir -p {folder} && mount -t tmpfs tmpfs {folder} && echo 10.7.0.1 >{folder}/own"
    );
    let command = runtime
        .run_cmd(&bundle, &[])
        .after(&with_podman)
        .under(Cmd::new("unshare").arg("--mount"));
    assert_eq!(
        open(world.network.outside(command).run()),
        ["tcp/10.99.0.1/80", "udp/10.7.0.1/53"]
    );
}
