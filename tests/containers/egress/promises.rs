//! What a list promises, on every backend.

use super::*;

const LIST: &str =
    "egress = ['example.com', 'example.com:25', 'six.example.com', '[2001:db8:1::10]:8080']";

fn settings(internet: &Internet) -> String {
    let list = Cmd::new("sh").args(["-c", SETTINGS]);
    internet.network.inside(list).run().ok()
}

const WAYS_OUT: [(&str, &str); 9] = [
    ("name", "wget -qO- example.com | grep hello"),
    ("greeting", "echo x | nc example.com 25 | grep 220"),
    ("name6", "wget -qO- six.example.com | grep hello"),
    (
        "address6",
        "wget -qO- 'http://[2001:db8:1::10]:8080' | grep hello",
    ),
    ("other_name", "wget -qO- other.test"),
    ("other_port", "wget -qO- example.com:8080"),
    ("other_address", "wget -qO- 203.0.113.20"),
    ("other_interface", "wget -qO- 10.8.0.1"),
    ("metadata", "wget -qO- 169.254.77.7"),
];

#[track_caller]
fn assert_only_the_list(report: Report) {
    for (index, (way, _)) in WAYS_OUT.iter().enumerate() {
        report.has(&[(way, if index < 4 { "ok" } else { "failed" })]);
    }
}

/// The node's or the pod's whole set-up.
const SETTINGS: &str = "nft list ruleset; ip rule; ip -6 rule; ip route show table all | grep -v fe80; ip -br link
    cd /proc/sys/net; grep . ipv4/ip_forward ipv4/icmp_errors_use_inbound_ifaddr ipv6/conf/all/forwarding";

#[on(standard, runsc, microvm)]
fn from_its_first_instruction_a_workload_reaches_its_list_and_nothing_else(runtime: &Runtime) {
    let internet = Internet::new();
    let bundle = internet.connect(Bundle::sh(&trying(&WAYS_OUT)));
    let open = Runtime::new(Target::Trusted).run(&bundle).report();
    assert!(open.0.values().all(|it| it == "ok"), "{open:?}");
    let (before, seen) = (settings(&internet), internet.log().len());

    internet.policy(runtime, LIST);
    assert_only_the_list(runtime.run(&bundle).report());
    let log = &internet.log()[seen..];
    // It leaves from the pod's own address.
    assert_contains(log, "http example.com / 203.0.113.10 10.7.0.2");
    assert_contains(log, "2001:db8:1::10 fd07::2");
    assert!(
        [
            "other.test",
            "203.0.113.20",
            "10.8.0.1",
            "169.254",
            "example.com:8080"
        ]
        .iter()
        .all(|it| !log.contains(it)),
        "{log}"
    );
    assert_eq!(
        recorded(runtime, "example.com:80", true),
        (1, "the rule example.com".into())
    );
    assert_eq!(
        recorded(runtime, "203.0.113.20:80", false),
        (1, "no rule allows it".into())
    );
    assert!(
        recorded(runtime, "other.test", false).0 > 0
            && recorded(runtime, "example.com", true).0 > 0
    );
    assert_eq!(settings(&internet), before);
}

#[on(standard, runsc, microvm)]
fn a_sandbox_needs_no_proxy_settings_gets_quick_denials_and_changes_nothing_on_its_node(
    runtime: &Runtime,
) {
    let internet = Internet::new();
    internet.policy(runtime, "");
    let before = settings(&internet);
    let script = "
assert shakes_hands('example.com', 'example.com') and not shakes_hands('example.com', 'neighbour.test')
greeter = connect('example.com', 25)
assert greeter.recv(99) == b'220 hello\\n'
greeter.sendall(b'12345')
greeter.shutdown(socket.SHUT_WR)
assert rest(greeter) == b'5\\n'
assert refused('example.com', 8080) and refused('203.0.113.20') and refused('example.com', 9)
assert echo('203.0.113.10') == b'PING' and echo('203.0.113.20') is None and echo('example.com', 443) is None
print('done')";
    let options = "--allow example.com --allow example.com:25,example.com:9 --allow 203.0.113.10:7";
    assert_eq!(python(&internet, runtime, options, script), "done");
    assert_eq!(
        recorded(runtime, "neighbour.test:443", false).1,
        "it asks for another host, neighbour.test"
    );
    assert!(!internet.log().contains("neighbour.test"));
    assert_eq!(settings(&internet), before);
}

#[on(standard, runsc, microvm)]
fn inbound_is_untouched_and_if_the_gateway_dies_nothing_gets_out(runtime: &Runtime) {
    let internet = Internet::new();
    internet.policy(runtime, LIST);
    let serve = "echo page >/tmp/index.html; httpd -p 8000 -h /tmp; echo serving
            for n in 1 2 3; do (wget -qO /dev/null example.com/endless; echo cut) 2>/dev/null & done; exec sleep 3600";
    let container = runtime.start(&internet.connect(Bundle::sh(serve)));
    container.wait_for("serving");
    let is_served = || {
        let get =
            |host: &str| Cmd::new("busybox").args(["wget", "-qO-", &format!("http://{host}:8000")]);
        for address in ["10.7.0.2", "[fd07::2]", "10.8.0.2"] {
            assert_eq!(
                internet.network.outside(get(address)).run().ok(),
                "page",
                "{address}"
            );
        }
        // As an engine forwards a port.
        assert_eq!(internet.network.inside(get("127.0.0.1")).run().ok(), "page");
        assert_eq!(
            container
                .sh("wget -qO- 10.7.0.2:8000; wget -qO- 127.0.0.1:8000")
                .ok(),
            "page\npage"
        );
    };
    is_served();
    container.call("verify", &[]).ok();
    wait_until("it is under load", || {
        internet.log().matches("/endless").count() == 3
    });

    host::kill(helpers(&container)[1], host::Signal::SIGKILL);
    container.wait_for("cut\ncut\ncut\n");
    let seen = internet.log();
    container.sh("timeout 5 wget -qO- 'http://[2001:db8:1::10]:8080' || timeout 5 wget -qO- 203.0.113.10 || exit 9").exits(9);
    assert_eq!(internet.log(), seen);
    is_served();
    assert_contains(
        &container.call("verify", &[]).exits(1).stdout,
        "nothing gets out",
    );
    let is_logged = |line: &Value| {
        line["reason"]
            .as_str()
            .is_some_and(|it| it.contains("the gateway is gone"))
    };
    wait_until("the log has it", || runtime.audit().iter().any(is_logged));
}

#[on(standard, runsc, microvm)]
fn an_interface_that_comes_later_is_not_open(runtime: &Runtime) {
    let internet = Internet::new();
    internet.policy(runtime, LIST);
    let container = runtime.start(&internet.connect(Bundle::idle()));
    internet.network.sh(
        "ip -n $inner link add late type veth peer name c netns $outer
             ip -n $inner address add 10.6.0.2/24 dev late; ip -n $inner link set late up
             ip -n $outer address add 10.6.0.1/24 dev c; ip -n $outer link set dev c up",
    );
    container.sh("wget -qO- 10.6.0.1").fails("refused");
    assert_eq!(container.sh("wget -qO- example.com").ok(), "hello");
}

#[on(runsc, microvm)]
fn root_in_a_guest_cannot_lift_the_list(runtime: &Runtime) {
    let internet = Internet::new();
    let kept = "root_user = 'keep'\nkeep_capabilities = ['net_admin', 'net_raw']";
    internet.policy(runtime, &format!("{LIST}\n{kept}"));
    let script = format!(
            "id -u; ip address add 10.7.0.99/24 dev eth0; ip route add 203.0.113.20 via 10.7.0.1 dev eth0 onlink
             ip route del 203.0.113.20 2>/dev/null || true; ping -c1 -W2 203.0.113.20 >/dev/null && echo ping=ok\n{}",
            trying(&WAYS_OUT)
        );
    let output = runtime
        .run(&internet.connect(Bundle::sh(&script).grant(&["CAP_NET_ADMIN", "CAP_NET_RAW"])));
    assert!(
        output.stdout.starts_with("0\n") && !output.stdout.contains("ping=ok"),
        "{output}"
    );
    assert_only_the_list(output.report());
}

#[on(runsc, microvm)]
fn a_pod_with_no_list_is_open_and_has_its_ports_forwarded(runtime: &Runtime) {
    let internet = Internet::new();
    let serve = "echo page >/tmp/index.html; httpd -p 8000 -h /tmp; echo serving; exec sleep 3600";
    let pod = Bundle::sh(serve).annotate("io.kubernetes.cri.container-type", "sandbox");
    let container = runtime.start(&internet.connect(pod));
    container.wait_for("serving");
    let report = container.sh(&trying(&WAYS_OUT)).report();
    assert!(
        report
            .0
            .iter()
            .all(|(way, it)| (it == "ok") != (way == "metadata")),
        "{report:?}"
    );
    assert_contains(&internet.log(), "10.8.0.1 10.8.0.2");
    let forwarded = Cmd::new("busybox").args(["wget", "-qO-", "127.0.0.1:8000"]);
    assert_eq!(internet.network.inside(forwarded).run().ok(), "page");
}

#[on(standard)]
fn a_capability_that_could_go_around_the_filter_is_refused(runtime: &Runtime) {
    runtime.tier_policy("egress = []\nkeep_capabilities = ['net_raw']");
    runtime
        .run(&Bundle::sh("echo ran"))
        .refused("standard", "keeps CAP_NET_RAW");
}

#[on(standard)]
fn an_empty_list_denies_everything_and_a_denial_alone_leaves_the_rest_open(runtime: &Runtime) {
    let internet = Internet::new();
    let bundle = internet.connect(Bundle::sh(&trying(&WAYS_OUT)));
    internet.policy(runtime, "egress = []");
    assert!(
        runtime
            .run(&bundle)
            .report()
            .0
            .values()
            .all(|it| it == "failed")
    );
    assert_eq!(internet.log(), "");
    internet.policy(runtime, "egress_deny = ['169.254.0.0/16', 'other.test']");
    let denied = [("metadata", "failed"), ("other_name", "failed")];
    runtime
        .run(&bundle)
        .report()
        .has(&denied)
        .has(&[("other_interface", "ok"), ("other_port", "ok")]);
}

#[on(standard)]
fn a_created_container_is_sealed_already(runtime: &Runtime) {
    let internet = Internet::new();
    internet.policy(runtime, LIST);
    let container = runtime.create(&internet.connect(Bundle::idle()));
    container
        .sh("timeout 2 wget -qO- 203.0.113.20 || exit 9")
        .exits(9);
    assert_eq!(internet.log(), "");
}

#[on(standard)]
fn a_resolver_that_is_not_the_operators_is_refused(runtime: &Runtime) {
    let internet = Internet::new();
    internet.policy(runtime, LIST);
    let bundle = internet.connect(Bundle::sh("echo ran"));
    for stranger in ["203.0.113.20", "127.0.0.11"] {
        host::write(
            bundle.path("resolv.conf"),
            format!("nameserver 203.0.113.53\nnameserver {stranger}\n"),
            0o644,
        );
        runtime
            .run(&bundle)
            .refused("standard", &format!("the container's is {stranger}"));
    }
}

/// Docker's daemon asks from inside the pod, as root.
#[on(standard)]
fn a_workload_cannot_be_its_engines_resolver(runtime: &Runtime) {
    let internet = Internet::new();
    runtime.tier_policy(
        "egress = ['example.com']\n[gateway]\nresolvers = ['203.0.113.53', '127.0.0.1']",
    );
    let bundle = internet.connect(Bundle::sh(
        "httpd -p 53; httpd -p 54; echo serving; exec sleep 3600",
    ));
    let bundle = bundle.set("/linux/sysctl/net.ipv4.ip_unprivileged_port_start", "0");
    let container = runtime.start(&bundle);
    container.wait_for("serving");
    let connects = |port| {
        internet
            .network
            .inside(Cmd::new("timeout").args([
                "2",
                "bash",
                "-c",
                &format!(": </dev/tcp/127.0.0.1/{port}"),
            ]))
            .run()
            .code
            == 0
    };
    assert_eq!(["53", "54"].map(connects), [false, true]);
    drop(container);
    host::write(
        bundle.path("resolv.conf"),
        "nameserver 203.0.113.53\n# ExtServers: [127.0.0.1]\n# Overrides: [nameservers]\n",
        0o644,
    );
    runtime
        .run(&bundle)
        .refused("standard", "the container's is 127.0.0.1");
}

#[on(standard)]
fn the_workloads_running_out_of_memory_spares_the_gateway(runtime: &Runtime) {
    let internet = Internet::new();
    internet.policy(runtime, LIST);
    let container = runtime.start(
        &internet.connect(
            Bundle::idle()
                .set("/linux/resources/memory/limit", 16 << 20)
                .set("/linux/resources/cpu/quota", 50_000),
        ),
    );
    container
        .sh("dd if=/dev/zero of=/dev/null bs=64M count=1")
        .exits(137);
    assert_eq!(container.sh("wget -qO- example.com").ok(), "hello");
    let gateway = helpers(&container)[1];
    let field = |name| host::status_field(gateway, name).unwrap();
    assert!(
        field("Uid").starts_with("65533")
            && field("Seccomp") == "2"
            && field("CapBnd") == "0000000000002000"
    );
    assert_eq!(
        host::read(host::cgroup_of(gateway, "cpu").join("cpu.cfs_quota_us")),
        "50000"
    );
    assert_eq!(
        host::entries(format!("/proc/{gateway}/root").as_ref()).len(),
        2
    );
}

#[on(standard)]
fn an_ordinary_user_gets_a_list_too(_runtime: &Runtime) {
    let (internet, user) = (Internet::new(), user::User::with_cgroups());
    let policy = user.home.join("policy.toml");
    host::write(&policy, "[gateway]\nresolvers = ['203.0.113.53']", 0o644);
    // The isolation's own copy, with the mode that udev gives it.
    host::set_mode("/dev/net/tun", 0o666);
    let script = "curl -sS https://example.com/ && ! curl -s 203.0.113.20";
    let command = internet.sandbox(user.cmd(["--policy"]).arg(policy), "--allow example.com");
    assert_eq!(command.args(["sh", "-c", script]).run().ok(), "hello");
    assert_contains(
        &host::read(user.home.join("state/stockade/audit.jsonl")),
        "\"203.0.113.20:80\"",
    );
    user.assert_nothing_left();
}
