//! A name in `egress_deny` closes the addresses that it is known to have.

use super::*;

const NAMELESS: &str = r"
def shakes_hands_unchecked(address, name=None):
    context = ssl.create_default_context()
    context.check_hostname = False
    try:
        context.wrap_socket(connect(address, 443), server_hostname=name).close()
    except (ConnectionError, ssl.SSLEOFError, ssl.SSLZeroReturnError):
        return False
    return True
def ways_in(address):
    return {way for way, works in {
        'tls': shakes_hands_unchecked(address),
        'false name': shakes_hands_unchecked(address, 'badexample.com'),
        'unknown name': shakes_hands_unchecked(address, 'unknown.test'),
        'no host': b'hello' in exchange(address, b'GET / HTTP/1.0\r\n\r\n'),
        'address': b'hello' in exchange(address, request('203.0.113.10')),
        'greeting': b'220' in exchange(address, port=25),
        'udp': echo(address) == b'PING',
    }.items() if works}
";

#[track_caller]
fn check(internet: &Internet, runtime: &Runtime, options: &str, script: &str) {
    python(internet, runtime, options, &format!("{NAMELESS}{script}"));
}

#[on(standard)]
fn a_denied_names_addresses_serve_only_an_allowed_name_that_is_there_and_says_so(
    runtime: &Runtime,
) {
    let internet = Internet::new();
    let addresses = "'203.0.113.10', '2001:db8:1::10'";
    internet.policy(runtime, "egress_deny = ['absent.test']");
    check(
        &internet,
        runtime,
        "--allow public",
        &format!("assert all(len(ways_in(it)) == 7 for it in ({addresses}))"),
    );
    internet.policy(runtime, "egress_deny = ['packages.example.com']");
    let script = format!(
        r"
for address in {addresses}, 'example.com':
    assert not ways_in(address), ways_in(address)
assert echo('64:ff9b::cb00:710a') is None and len(ways_in('203.0.113.20')) == 7
assert shakes_hands('203.0.113.10', 'neighbour.test') and shakes_hands('six.example.com', 'six.example.com')
for second in b'GET /second HTTP/1.0\r\n\r\n', request('unknown.test', '/second'):
    assert exchange('example.com', request('example.com') * 2 + second).count(b'hello') == 2"
    );
    check(&internet, runtime, "--allow public", &script);
    assert!(!internet.log().contains("/second"));
    assert_eq!(
        recorded(runtime, "203.0.113.10:25", false).1,
        "egress_deny has packages.example.com, which is at this address"
    );
}

#[on(standard)]
fn they_are_closed_under_rules_for_names_and_addresses_and_only_on_the_denied_port(
    runtime: &Runtime,
) {
    let internet = Internet::new();
    internet.policy(runtime, "egress_deny = ['neighbour.test:443']");
    let rest = "{'no host', 'address', 'greeting', 'udp'}";
    check(
        &internet,
        runtime,
        "--allow 203.0.113.0/24",
        &format!("assert ways_in('203.0.113.10') == {rest}"),
    );
    assert!(!internet.log().contains("unknown.test"));
    let script = "assert shakes_hands('example.com', 'example.com') and not shakes_hands_unchecked('example.com')";
    check(&internet, runtime, "--allow example.com", script);
}

#[on(standard)]
fn they_are_closed_in_an_open_network_and_follow_the_name(runtime: &Runtime) {
    let internet = Internet::new();
    let script = "wget -qO- 203.0.113.10; wget -qO- 10.99.0.1; wget -qO- example.com/turn
            while wget -qO /dev/null 10.99.0.1; do sleep 0.1; done; wget -qO- 203.0.113.10 || echo closed";
    internet.policy(runtime, "egress_deny = ['turns.example.com']");
    assert_eq!(
        runtime.run(&internet.connect(Bundle::sh(script))).ok(),
        "hello\nturned\nclosed"
    );
}

#[on(standard)]
fn an_address_beneath_a_wildcard_is_learnt_from_an_alias(runtime: &Runtime) {
    let internet = Internet::new();
    internet.policy(runtime, "egress_deny = ['*.hidden.test']");
    let script = "
assert shakes_hands_unchecked('203.0.113.20') and ask([b'host', b'hidden', b'test'])[0] == 3
assert not shakes_hands_unchecked('alias.example.com') and not shakes_hands_unchecked('203.0.113.20')
assert shakes_hands('other.test', 'other.test')";
    check(&internet, runtime, "--allow public", script);
    assert!(!internet.log().contains("hidden.test"));
}
