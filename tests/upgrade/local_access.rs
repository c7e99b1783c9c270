//! A network that the last release began has no local rule.

use super::*;

const TRY: &str = "nc 169.254.77.7 80 </dev/null 2>/dev/null || echo closed";

/// With a server that greets at a link-local address.
fn network() -> (Network, Running) {
    let network = Network::new();
    network.sh("ip -n $outer address add 169.254.77.7/32 dev lo");
    let serve = "import socket\nserver = socket.create_server(('169.254.77.7', 80))\nprint('up', flush=True)\n\
                 while True:\n    with server.accept()[0] as client:\n        client.send(b'open')";
    let server = network
        .outside(Cmd::new("/usr/bin/python3").args(["-c", serve]))
        .spawn();
    server.stdout.wait_for("up");
    (network, server)
}

#[on(standard, runsc, microvm)]
fn a_pod_gets_the_local_rule_when_a_container_restarts_in_it(runtime: &Runtime) {
    let (network, _server) = network();
    let pod = serve(install_last_release(runtime), &pod_in(&network));
    assert_eq!(pod.sh(TRY).ok(), "open");
    let new = serve(upgrade(runtime), &member(&pod));
    assert_eq!([&new, &pod].map(|it| it.sh(TRY).ok()), ["closed", "closed"]);
    new.call("verify", &[]).ok();
    assert_serves(&network);
}

#[on(runsc, microvm)]
fn a_guest_that_took_over_its_interfaces_cannot_be_given_the_rule_and_is_not_joined(
    runtime: &Runtime,
) {
    let network = Network::new();
    let first = serve(
        install_last_release(runtime),
        &service().join("network", network.path()),
    );
    upgrade(runtime)
        .run(&member(&first))
        .refused("untrusted", "whose traffic no rule can reach");
    assert_serves(&network);
}
