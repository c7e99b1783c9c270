//! The guest in a network that the test has made, between two namespaces of its own.

use crate::support::*;

#[on(microvm)]
fn the_guest_has_the_namespaces_addresses_and_leaves_it_as_it_was(runtime: &Runtime) {
    let network = Network::new();
    let script = "head -c 3000000 /dev/zero >/tmp/large; echo hello >/tmp/page; httpd -p 8080 -h /tmp; echo up; exec sleep 3600";
    let bundle = Bundle::sh(script).join("network", network.path()).set(
        "/linux/sysctl",
        json!({"net.ipv4.conf.side.arp_ignore": "0", "net.core.somaxconn": "77"}),
    );
    let container = runtime.start(&bundle);
    container.wait_for("up");

    let get = "ip netns exec $outer busybox wget -qO-";
    for address in ["10.7.0.2", "[fd07::2]", "10.8.0.2"] {
        assert_eq!(
            network.sh(&format!("{get} http://{address}:8080/page")),
            "hello"
        );
    }
    assert_eq!(
        network.sh(&format!("{get} http://10.7.0.2:8080/large | wc -c")),
        "3000000"
    );
    let seen = container
        .sh("cd /sys/class/net; echo *; cat eth0/address eth0/mtu /proc/sys/net/core/somaxconn");
    assert_eq!(seen.ok(), "eth0 lo side\n02:00:00:00:00:07\n1400\n77");
    // A refusal can only have come from the far side of the default route.
    container
        .sh("wget -qO- http://10.99.0.1:1/")
        .fails("Connection refused");

    runtime.run(&bundle).fails("another guest has taken over");
    assert_eq!(
        network.sh(&format!("{get} http://10.7.0.2:8080/page")),
        "hello"
    );

    drop(container);
    assert_eq!(
        network.sh("ip netns exec $inner ls /sys/class/net | xargs"),
        "eth0 lo side"
    );
    assert_eq!(network.sh("ip netns exec $inner nft list ruleset"), "");
    network.sh("ip netns exec $outer busybox ping -c 1 10.7.0.2");
}
