//! A network between two named namespaces that the test makes.

use super::{Cmd, host};

/// The container's namespace `inner`, and `outer` for the rest of the world.
pub struct Network {
    inner: String,
    outer: String,
}

impl Network {
    /// `eth0` is as on a bridge. `side` is as under Calico: a /32, and a gateway that only a
    /// permanent neighbour entry leads to.
    pub fn new() -> Self {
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

    /// The path by which a bundle joins `inner`.
    pub fn path(&self) -> String {
        format!("/run/netns/{}", self.inner)
    }

    pub fn inside(&self, command: Cmd) -> Cmd {
        command.under(Cmd::new("nsenter").arg(format!("--net={}", self.path())))
    }

    pub fn outside(&self, command: Cmd) -> Cmd {
        command.under(Cmd::new("nsenter").arg(format!("--net=/run/netns/{}", self.outer)))
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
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
