//! The guest in a network that the test has made, between two namespaces of its own.

use crate::support::*;

/// The container's namespace `inner`, and `outer` for the rest of the world.
struct Network {
    inner: String,
    outer: String,
}

impl Network {
    /// `eth0` is as on a bridge. `side` is as under Calico: a /32, and a gateway that only a
    /// permanent neighbour entry leads to.
    fn new() -> Self {
        let network = Self {
            inner: host::unique_name(),
            outer: host::unique_name(),
        };
        network.sh(
            "ip netns add $inner; ip netns add $outer
             ip -n $inner link add eth0 mtu 1400 address 02:00:00:00:00:07 type veth peer name a mtu 1400 netns $outer
             ip -n $inner link add side type veth peer name b address ee:ee:ee:ee:ee:ee netns $outer
             for link in lo eth0 side; do ip -n $inner link set $link up; done
             for link in lo a b; do ip -n $outer link set dev $link up; done
             ip -n $inner address add 10.7.0.2/24 dev eth0
             ip -n $inner address add fd07::2/64 dev eth0 nodad
             ip -n $inner route add default via 10.7.0.1
             ip -n $inner address add 10.8.0.2/32 dev side
             ip -n $inner neighbour add 169.254.1.1 lladdr ee:ee:ee:ee:ee:ee dev side
             ip -n $inner route add 10.8.0.0/16 via 169.254.1.1 dev side onlink
             ip -n $outer address add 10.7.0.1/24 dev a
             ip -n $outer address add fd07::1/64 dev a nodad
             ip -n $outer address add 10.8.0.1/24 dev b
             ip -n $outer address add 10.99.0.1/32 dev lo",
        );
        network
    }

    #[track_caller]
    fn sh(&self, script: &str) -> String {
        Cmd::new("sh")
            .args(["-ec", script])
            .env("inner", &self.inner)
            .env("outer", &self.outer)
            .run()
            .ok()
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        for name in [&self.inner, &self.outer] {
            Cmd::new("ip").args(["netns", "delete", name]).run();
        }
    }
}

on! { [microvm]
    fn the_guest_takes_over_the_namespace_and_gives_it_back(runtime) {
        let network = Network::new();
        let script = "head -c 3000000 /dev/zero >/tmp/large; echo hello >/tmp/page; httpd -p 8080 -h /tmp; echo up; exec sleep 3600";
        let bundle = Bundle::sh(script)
            .join("network", format!("/run/netns/{}", network.inner))
            .set("/linux/sysctl", json!({"net.ipv4.conf.side.arp_ignore": "0", "net.core.somaxconn": "77"}));
        let container = runtime.start(&bundle);
        container.wait_for("up");

        let get = "ip netns exec $outer busybox wget -qO-";
        for address in ["10.7.0.2", "[fd07::2]", "10.8.0.2"] {
            assert_eq!(network.sh(&format!("{get} http://{address}:8080/page")), "hello");
        }
        assert_eq!(network.sh(&format!("{get} http://10.7.0.2:8080/large | wc -c")), "3000000");
        let seen = container.sh("cd /sys/class/net; echo *; cat eth0/address eth0/mtu /proc/sys/net/core/somaxconn");
        assert_eq!(seen.ok(), "eth0 lo side\n02:00:00:00:00:07\n1400\n77");
        // A refusal can only have come from the far side of the default route.
        container.sh("wget -qO- http://10.99.0.1:1/").fails("Connection refused");

        runtime.run(&bundle).fails("another microVM has taken over");
        assert_eq!(network.sh(&format!("{get} http://10.7.0.2:8080/page")), "hello");

        drop(container);
        assert_eq!(network.sh("ip netns exec $inner ls /sys/class/net | xargs"), "eth0 lo side");
        assert_eq!(network.sh("tc -n $inner filter show dev eth0 ingress"), "");
        network.sh("ip netns exec $outer busybox ping -c 1 10.7.0.2");
    }
}
