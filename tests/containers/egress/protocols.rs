//! The gateway's own work, which is the same behind every backend.

use super::*;

fn with_policy(runtime: &Runtime, keys: &str) -> Internet {
    let internet = Internet::new();
    internet.policy(runtime, keys);
    internet
}

#[on(standard)]
fn a_denied_name_is_nxdomain_in_every_way_and_is_never_sent_upstream(runtime: &Runtime) {
    let internet = with_policy(runtime, "");
    let script = r"
for labels in [b'secret', b'other', b'test'], [b'badexample', b'com'], [b'example', b'com'], [b'a\0', b'example', b'com'], [b'other.test', b'example', b'com'], [b'[a]', b'example', b'com']:
    for kind, tcp in (1, False), (28, False), (16, False), (1, True):
        assert ask(labels, kind, tcp)[0] == 3, labels
assert ask([b'API', b'Example', b'COM'])[0] == 0 and ask([b'absent', b'example', b'com'])[0] == 3
assert ask([b'api', b'example', b'com'], 16)[1].endswith(b'text')
assert ask([b'long', b'example', b'com'], 16)[1][2] & 2 and len(ask([b'long', b'example', b'com'], 16, True)[1]) > 2000
assert b'hello' in exchange('a.b.example.com.', request('A.B.Example.com.'))";
    python(&internet, runtime, "--allow *.Example.COM.", script);
    let log = internet.log();
    let asked = log
        .lines()
        .filter_map(|line| line.strip_prefix("dns ")?.split(' ').next());
    let expected = ["a.b", "absent", "api", "long"].map(|it| format!("{it}.example.com"));
    assert_eq!(
        Vec::from_iter(std::collections::BTreeSet::from_iter(asked)),
        expected
    );
    assert_eq!(recorded(runtime, "secret.other.test", false).0, 4);
    python(
        &internet,
        runtime,
        "--allow b\u{fc}cher.example.com",
        "connect('b\u{fc}cher.example.com')",
    );
}

#[on(standard)]
fn the_address_that_is_dialled_is_judged(runtime: &Runtime) {
    let internet = with_policy(runtime, "");
    let script = "
assert all(refused(name + '.example.com') for name in ('private', 'metadata', 'mapped'))
assert b'hello' in exchange('mixed.example.com', request('mixed.example.com'))
address = socket.gethostbyname('turns.example.com')
assert b'turned' in exchange(address, request('turns.example.com', '/turn'))
assert refused(address)";
    python(&internet, runtime, "--allow *.example.com", script);
    assert_eq!(
        recorded(runtime, "metadata.example.com:80", false).1,
        "169.254.77.7 is not public, nor in private_ranges"
    );
    let script = "
assert socket.gethostbyname('example.com') == '203.0.113.10' and echo('example.com') == b'PING' == echo('2001:db8:1::10')
assert echo('203.0.113.10', 7, b'a' * 9000) == b'A' * 9000
assert all(map(refused, ['private.example.com', '10.99.0.1', '::ffff:10.99.0.1', '64:ff9b::a63:1', '2002:a63:1::1', '169.254.77.7']))";
    internet.policy(runtime, "private_ranges = ['10.99.0.0/16']");
    python(&internet, runtime, "--allow public", script);
    assert!(!internet.log().contains(" 10.99.0.1 ") && !internet.log().contains("169.254"));
    python(
        &internet,
        runtime,
        "--allow private.example.com",
        "assert b'hello' in exchange('private.example.com', request('private.example.com'))",
    );
}

#[on(standard)]
fn a_network_that_the_node_is_on_is_not_public(runtime: &Runtime) {
    let internet = with_policy(runtime, "");
    python(
        &internet,
        runtime,
        "--allow public",
        "connect('203.0.113.20')",
    );
    internet
        .network
        .sh("ip -n $inner address add 203.0.113.17/28 dev eth0");
    python(
        &internet,
        runtime,
        "--allow public",
        "assert refused('203.0.113.20') and not refused('203.0.113.10')",
    );
}

#[on(standard)]
fn the_real_address_of_an_allowed_name_serves_only_that_name(runtime: &Runtime) {
    let internet = with_policy(runtime, "");
    let script = "
assert refused('203.0.113.10')
socket.gethostbyname('example.com')
assert shakes_hands('203.0.113.10', 'example.com') and b'hello' in exchange('203.0.113.10', request('example.com'))
assert not shakes_hands('203.0.113.10', 'neighbour.test') and exchange('203.0.113.10', request('203.0.113.10')) == b''
assert rest(connect('203.0.113.10', 25)) == b'' and refused('203.0.113.10', 8080)";
    python(
        &internet,
        runtime,
        "--allow example.com,example.com:25",
        script,
    );
    assert!(
        ["neighbour", "greet", "http 203"]
            .iter()
            .all(|it| !internet.log().contains(it))
    );
}

#[on(standard)]
fn a_denied_name_is_denied_at_an_allowed_address_too(runtime: &Runtime) {
    let internet = with_policy(runtime, "egress_deny = ['neighbour.test']");
    let script = "assert shakes_hands('203.0.113.10', 'example.com') and not shakes_hands('203.0.113.10', 'neighbour.test')";
    python(&internet, runtime, "--allow public", script);
}

#[on(standard)]
fn each_request_and_a_client_hello_in_pieces_are_judged(runtime: &Runtime) {
    let internet = with_policy(runtime, "");
    let script = r"
answers = exchange('example.com', request('example.com') + request('example.com') + request('neighbour.test', '/second'))
assert answers.count(b'hello') == 2, answers
twice = b'POST /twice HTTP/1.1\r\nHost: example.com\r\nContent-Length: 0\r\nContent-Length: 5\r\n\r\n'
assert exchange('example.com', twice) == b''
def hello(name):
    sent = ssl.MemoryBIO()
    try:
        ssl.create_default_context().wrap_bio(ssl.MemoryBIO(), sent, server_hostname=name).do_handshake()
    except ssl.SSLWantReadError:
        message = sent.read()[5:]
    return [b'\x16\3\1' + struct.pack('!H', len(message[at:at + 50])) + message[at:at + 50] for at in range(0, len(message), 50)]
assert exchange('example.com', *hello('example.com'), port=443).startswith(b'\x16')
assert b'\x16\3\3' not in exchange('example.com', *hello('neighbour.test'), port=443)";
    python(&internet, runtime, "--allow example.com", script);
    assert!(
        ["neighbour", "twice"]
            .iter()
            .all(|it| !internet.log().contains(it))
    );
    let follow = internet
        .sandbox(runtime.cmd([""; 0]), "--allow example.com")
        .args(["curl", "-sSL", "example.com/away"]);
    follow.run().fails("resolve host: other.test");
}

#[on(standard)]
fn events_websockets_and_a_large_upload_are_streamed(runtime: &Runtime) {
    let internet = with_policy(runtime, "");
    let script = r"
import hashlib
events = connect('example.com')
events.sendall(request('example.com', '/events'))
assert events.recv(999).endswith(b'data: one\n\n')
exchange('example.com', request('example.com', '/seen'))
assert rest(events) == b'data: two\n\n'
chat = connect('example.com')
chat.sendall(b'GET /socket HTTP/1.1\r\nHost: example.com\r\nUpgrade: websocket\r\n\r\n')
assert b' 101 ' in chat.recv(999)
for frame in b'\x81\x81abcd\x01', b'\x82\x81abcd\n', b'\x89\x80abcd':
    chat.sendall(frame)
    assert chat.recv(99) == frame
upload, block, digest = connect('example.com'), bytes(range(256)) * 4096, hashlib.sha256()
upload.sendall(b'POST / HTTP/1.1\r\nHost: example.com\r\nContent-Length: %d\r\n\r\n' % (300 << 20))
for _ in range(300):
    upload.sendall(block)
    digest.update(block)
upload.shutdown(socket.SHUT_WR)
assert rest(upload).endswith(digest.hexdigest().encode())";
    // The upload is larger than the gateway's cgroup.
    python(&internet, runtime, "--allow example.com", script);
}

#[on(standard)]
fn what_a_workload_sent_just_before_its_end_arrives(runtime: &Runtime) {
    let internet = with_policy(runtime, "");
    let script = "last = connect('example.com', 25)\nlast.recv(99)\nlast.sendall(bytes(8 << 20))\nimport os\nos._exit(0)";
    python(&internet, runtime, "--allow example.com:25", script);
    wait_until("the server has it all", || internet.log().contains("heard"));
    assert_contains(&internet.log(), "heard 8388608");
}

#[on(standard)]
fn no_socket_is_left_of_a_connection_however_it_ends(runtime: &Runtime) {
    let internet = with_policy(runtime, "egress = ['example.com:*']");
    let container = runtime.start(&internet.connect(Bundle::idle()));
    let descriptors = format!("/proc/{}/fd", helpers(&container)[1]);
    let is_socket = |it: &std::path::PathBuf| {
        it.read_link()
            .is_ok_and(|it| it.to_string_lossy().starts_with("socket:"))
    };
    let sockets = || {
        host::entries(descriptors.as_ref())
            .into_iter()
            .filter(is_socket)
            .count()
    };
    let idle = sockets();
    container
        .sh("for n in 1 2 3; do sleep 3600 | nc example.com 80 & done >/dev/null 2>&1")
        .ok();
    wait_until("the silent clients are connected", || sockets() == idle + 6);
    let ends = "killall -9 nc; echo half | nc example.com 25; printf 'GET / HTTP/1.1\\r\\nHo' | nc example.com 80
            timeout 1 wget -qO /dev/null example.com/endless; nc example.com 9; wget -qO- --header 'Host: other.test' example.com";
    container.sh(ends);
    wait_until("all are closed", || sockets() == idle);
}

#[on(standard)]
fn past_its_limits_a_workload_is_refused_and_the_log_stays_small(runtime: &Runtime) {
    let internet = with_policy(runtime, "");
    let script = "
import resource
resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
address = socket.gethostbyname('example.com')
held = [connect(address, 25) for _ in range(1024)]
assert refused(address, 25)
for it in held:
    it.close()
while refused(address, 25):
    pass
for number in range(5000):
    assert refused('203.0.113.20', 1000 + number) and ask([b'n%d' % number, b'test'])[0] == 3";
    python(&internet, runtime, "--allow example.com:25", script);
    assert_eq!(
        recorded(runtime, "example.com:25", false).1,
        "1024 connections are open already"
    );
    let lines = runtime.audit();
    let all = Vec::from_iter(
        lines
            .iter()
            .flat_map(|it| it["destinations"].as_array())
            .flatten(),
    );
    let denials = all
        .iter()
        .filter(|it| it["allowed"] == false && it["destination"] != "example.com:25");
    assert_eq!(
        denials.map(|it| it["count"].as_u64().unwrap()).sum::<u64>(),
        10_000
    );
    assert!(all.len() < 3000, "{}", all.len());
}

#[on(standard)]
fn a_proxy_carries_what_is_public_and_gets_only_a_listed_name(runtime: &Runtime) {
    let internet = Internet::new();
    runtime.policy("[gateway]\nresolvers = ['203.0.113.53']\nproxy = 'http://10.99.0.1:3128'");
    let script = "
assert shakes_hands('example.com', 'example.com') and shakes_hands('proxied.example.com', 'proxied.example.com')
assert connect('example.com', 25).recv(99) == b'220 hello\\n' and refused('private.example.com')";
    python(
        &internet,
        runtime,
        "--allow example.com:*,*.example.com",
        script,
    );
    python(
        &internet,
        runtime,
        "--allow public",
        "assert ask([b'proxied', b'example', b'com'])[0] == 3",
    );
    let log = internet.log();
    let asked = Vec::from_iter(log.lines().filter_map(|line| line.strip_prefix("proxy ")));
    assert_eq!(
        asked,
        [
            "203.0.113.10:443",
            "proxied.example.com:443",
            "203.0.113.10:25"
        ]
    );
}

#[on(standard)]
fn rules_match_a_name_after_its_search_domain_is_added(runtime: &Runtime) {
    let internet = with_policy(
        runtime,
        "egress = ['*.svc.test', 'example.com']\nprivate_ranges = ['10.99.0.0/16']",
    );
    let bundle = internet.connect(Bundle::sh(
        "wget -qO- db && wget -qO- db.team && wget -qO- example.com",
    ));
    host::write(
        bundle.path("resolv.conf"),
        "nameserver 203.0.113.53\nsearch team.svc.test svc.test node.test\noptions ndots:5\n",
        0o644,
    );
    assert_eq!(runtime.run(&bundle).ok(), "hello\nhello\nhello");
    assert!(!internet.log().contains("node.test"));
    assert_eq!(recorded(runtime, "example.com.node.test", false).0, 0);
}
