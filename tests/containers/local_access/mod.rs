//! The local rule: link-local addresses are out of a confined workload's reach, and the node's out of a guest's.
//!
//! Nothing here sends to a real platform endpoint. `MOCK` stands for one.

mod joining;
mod node;

use crate::support::*;

const PEER: &str = include_str!("peer.py");
const MOCK: &str = "169.254.77.7";
const TO_MOCK: [&str; 2] = ["tcp/169.254.77.7/80", "udp/169.254.77.7/80"];

/// A network whose far end answers at `MOCK`, at `fe80::77` and at its ordinary addresses.
struct World {
    _servers: Running,
    network: Network,
}

fn trying_in_sandbox(runtime: &Runtime, allowed: &str) -> Cmd {
    let sandbox = runtime.cmd(["do", "--allow", allowed, "--"]);
    sandbox.args(["/usr/bin/python3", "-c", PEER, "try"])
}

impl World {
    fn new() -> Self {
        let network = Network::new();
        network.sh("ip -n $outer address add 169.254.77.7/32 dev lo
             ip -n $outer address add 169.254.77.8/32 dev lo
             ip -n $outer address add fe80::77/64 dev a nodad
             ip -n $inner address add fe80::2/64 dev eth0 nodad");
        let all = "169.254.77.7 169.254.77.8 fe80::77%a 10.7.0.1 10.8.0.1 10.99.0.1 fd07::1";
        let servers = network.outside(peer("serve").args(all.split(' '))).spawn();
        servers.stdout.wait_for("serving");
        Self {
            _servers: servers,
            network,
        }
    }

    fn trying(&self, targets: &[&str]) -> Bundle {
        with_python("try", targets).join("network", self.network.path())
    }

    fn idle(&self) -> Bundle {
        self.trying(&[]).args(["sleep", "3600"])
    }
}

fn peer(role: &str) -> Cmd {
    Cmd::new("/usr/bin/python3").args(["-c", PEER, role])
}

fn with_python(role: &str, words: &[&str]) -> Bundle {
    let command = [&["/usr/bin/python3", "-c", PEER, role], words].concat();
    Bundle::new(command).host_programs()
}

fn try_in(container: &Container, targets: &[&str]) -> Output {
    container.exec([&["/usr/bin/python3", "-c", PEER, "try"], targets].concat())
}

/// The targets that were reached.
#[track_caller]
fn open(output: Output) -> Vec<String> {
    let text = output.ok();
    Vec::from_iter(
        text.lines()
            .filter_map(|it| it.strip_suffix("=open").map(String::from)),
    )
}

const NONE: [&str; 0] = [];

#[on(standard, runsc, microvm)]
fn link_local_addresses_are_closed_but_not_as_a_next_hop_or_a_client_or_the_operators_resolver(
    runtime: &Runtime,
) {
    let world = World::new();
    let closed = [
        &TO_MOCK[..],
        &[
            "tcp/169.254.77.8/80",
            "udp/169.254.77.7/53",
            "tcp/::ffff:169.254.77.7/80",
        ],
    ]
    .concat();
    assert_eq!(
        open(Runtime::new(Target::Trusted).run(&world.trying(&closed))),
        closed
    );

    runtime.policy("[gateway]\nresolvers = ['169.254.77.8']");
    let server = with_python("serve", &["10.7.0.2"]).join("network", world.network.path());
    let server = server.set(
        "/linux/sysctl",
        json!({"net.ipv4.ip_unprivileged_port_start": "0"}),
    );
    // The container chose this resolver.
    let file = server.path("resolv.conf");
    host::write(&file, format!("nameserver {MOCK}\n"), 0o644);
    let container = runtime.start(&server.bind(file, "/etc/resolv.conf", &["ro"]));
    container.wait_for("serving");
    assert_contains(
        &container.io.stderr.text(),
        "its resolver, 169.254.77.7, is out of its reach",
    );
    // 10.8.0.1 lies behind the next hop 169.254.1.1.
    let allowed = [
        "tcp/10.8.0.1/80",
        "udp/fd07::1/80",
        "udp/169.254.77.8/53",
        "tcp/169.254.77.8/53",
    ];
    assert_eq!(
        open(try_in(&container, &[&closed[..], &allowed].concat())),
        allowed
    );
    let inbound = [
        "tcp/10.7.0.2/80/169.254.77.7",
        "udp/10.7.0.2/80/169.254.77.7",
    ];
    assert_eq!(
        open(world.network.outside(peer("try").args(inbound)).run()),
        inbound
    );
}

#[on(standard, runsc)]
fn the_rule_covers_an_interface_that_appears_after_create(runtime: &Runtime) {
    let world = World::new();
    let targets = [TO_MOCK[0], TO_MOCK[1], "tcp/10.99.0.1/80"];
    let container = runtime.create(&with_python("try", &targets));
    let inside = format!("nsenter --net={} ip", container.namespace("net"));
    world.network.sh(&format!(
            "ip -n $outer link add late type veth peer name eth0 netns {}
             ip -n $outer address add 10.9.0.1/24 dev late; ip -n $outer link set late up
             {inside} address add 10.9.0.2/24 dev eth0; {inside} link set eth0 up; {inside} route add default via 10.9.0.1",
            container.pid
        ));
    let rules = Cmd::new("nsenter").arg(format!("--net={}", container.namespace("net")));
    let rules = rules.args(["nft", "list", "ruleset"]).run().ok();
    for endpoint in [
        "168.63.129.16",
        "100.100.100.200",
        "fd00:ec2::/64",
        "64:ff9b::a9fe:0/112",
    ] {
        assert_contains(&rules, &format!("daddr {endpoint} goto deny"));
    }
    container.call("start", &[]).ok();
    assert_eq!(open(container.wait()), ["tcp/10.99.0.1/80"]);
}

#[on(standard, runsc)]
fn only_the_policy_makes_an_exception_and_none_widens_a_list(runtime: &Runtime) {
    let world = World::new();
    let bundle = || {
        world.trying(&[
            TO_MOCK[0],
            TO_MOCK[1],
            "tcp/169.254.77.7/81",
            "tcp/169.254.77.8/80",
        ])
    };
    let reached = |keys: &str| open(runtime.tier_policy(keys).run(&bundle()));
    assert_eq!(reached("local_access = ['169.254.77.7:80']"), TO_MOCK);
    assert_eq!(reached("egress = ['169.254.77.7:80']"), TO_MOCK);
    let relaxation = format!(
        "tiers.{}.local_access opens 169.254.77.7:80",
        runtime.target.tier()
    );
    assert_eq!(runtime.audit()[0]["relaxations"], json!([relaxation]));
    assert_eq!(reached("egress = ['0.0.0.0/0']"), NONE);
    let reason = "169.254.77.7 is link-local, and local_access does not open it";
    assert_contains(&host::read(runtime.path("audit.jsonl")), reason);
    assert_eq!(reached("egress_deny = ['other.test']"), NONE);
    assert_eq!(
        reached("egress = ['10.99.0.1']\nlocal_access = ['169.254.0.0/16']"),
        NONE
    );
    let asking = bundle().annotate("dev.stockade.egress", MOCK);
    assert_eq!(open(runtime.policy("").run(&asking)), NONE);
}

#[on(standard, runsc)]
fn a_sandboxs_list_never_opens_a_link_local_address(runtime: &Runtime) {
    let world = World::new();
    let run = |allowed: &str| {
        let command = trying_in_sandbox(runtime, allowed);
        world
            .network
            .inside(command.args(TO_MOCK).arg("tcp/10.99.0.1/80"))
            .run()
    };
    assert_eq!(open(run("0.0.0.0/0")), ["tcp/10.99.0.1/80"]);
    run(MOCK).refused(runtime.target.tier(), "--allow asks for 169.254.77.7");
    runtime.tier_policy("local_access = ['169.254.77.7:80']");
    assert_eq!(open(run(MOCK)), TO_MOCK);
}

#[on(standard)]
fn ipv6s_link_local_addresses_are_closed_and_its_neighbours_are_still_found(runtime: &Runtime) {
    let world = World::new();
    let targets = [
        "tcp/fe80::77%eth0/80",
        "udp/fe80::77%eth0/80",
        "tcp/fd07::1/80",
    ];
    assert_eq!(open(runtime.run(&world.trying(&targets))), targets[2..]);
    assert_eq!(
        open(Runtime::new(Target::Trusted).run(&world.trying(&targets))),
        targets
    );
}

#[on(standard)]
fn a_closed_resolver_behind_dockers_own_is_warned_of(runtime: &Runtime) {
    let warnings = |outer: &str| {
        let bundle = Bundle::sh("true");
        let file = bundle.path("resolv.conf");
        host::write(
            &file,
            format!("nameserver 127.0.0.11\n# ExtServers: [{outer}]\n# Overrides: [nameservers]\n"),
            0o644,
        );
        runtime
            .run(&bundle.bind(file, "/etc/resolv.conf", &["ro"]))
            .exits(0)
            .stderr
            .clone()
    };
    assert_contains(
        &warnings(MOCK),
        "its resolver, 169.254.77.7, is out of its reach",
    );
    assert_eq!(warnings("169.254.77.7 203.0.113.53"), "");
}

#[on(standard)]
fn the_evidence_claims_the_rule_only_where_it_binds(runtime: &Runtime) {
    let (world, bundle) = (World::new(), Bundle::idle());
    let explain = || {
        runtime
            .cmd(["explain", "--format=json", "--bundle"])
            .arg(bundle.write("explain"))
            .run()
            .json()
    };
    assert_eq!(explain()["layers"]["local_access"]["closes_node"], false);
    let connect = |to| {
        runtime
            .cmd(["explain", "--connect", to, "--bundle"])
            .arg(bundle.write("explain"))
            .run()
            .ok()
    };
    assert_contains(
        &connect("169.254.77.7:80"),
        "denied  169.254.77.7 is link-local",
    );
    assert_contains(&connect("10.99.0.1:80"), "egress is open");
    assert_contains(&connect("127.0.0.1:80"), "egress is open");
    let container = runtime.start(&world.idle());
    let verify = || container.call("verify", &[]);
    assert_contains(&verify().ok(), "no link-local address or platform endpoint");
    let table = "$(ip netns exec $inner nft list tables | cut -d' ' -f2-)";
    world.network.sh(&format!(
        "ip netns exec $inner nft insert rule {table} judge accept"
    ));
    assert_contains(&verify().exits(1).stdout, "its rules have been changed");
    assert_eq!(open(try_in(&container, &TO_MOCK)), TO_MOCK);
    world.network.sh("ip netns exec $inner nft flush ruleset");
    assert_contains(&verify().exits(1).stdout, "its rules are gone");

    for (keys, reason) in [
        ("keep_capabilities = ['net_raw']", "it keeps CAP_NET_RAW"),
        (
            "local_access = ['0.0.0.0/0', '::/0']",
            "opens every address",
        ),
    ] {
        runtime.tier_policy(keys);
        let explained = explain();
        assert_eq!(explained["layers"]["local_access"], Value::Null);
        assert_contains(&explained["not_applied"].to_string(), reason);
    }
}

#[test]
fn an_ordinary_users_container_has_the_rule() {
    let user = user::User::with_cgroups();
    let id = user.start("standard", &user.bundle(Bundle::idle()));
    let pid = &user.cmd(["state", &id]).run().json()["pid"];
    let rules = Cmd::new("nsenter").args(["--net", "--target", &pid.to_string()]);
    let rules = rules.args(["nft", "list", "ruleset"]).run().ok();
    assert_contains(&rules, "daddr 169.254.0.0/16 goto deny");
    assert_contains(&user.cmd(["verify", &id]).run().ok(), "no link-local");
    user.cmd(["delete", "--force", &id]).run().ok();
    user.assert_nothing_left();
}
