//! A small internet with no way out: `tests/internet`, at the far end of a [`Network`].

use std::path::PathBuf;

use super::{Bundle, Cmd, Network, Running, Runtime, host, programs};

pub const RESOLVER: &str = "203.0.113.53";

pub struct Internet {
    _servers: Running,
    pub network: Network,
    pub folder: PathBuf,
}

impl Internet {
    pub fn new() -> Self {
        let (network, folder) = (
            Network::new(),
            programs::scratch().join(host::unique_name()),
        );
        network.sh("ip -n $inner route add default via fd07::1");
        let up = Cmd::new(programs::repository().join("tests/internet/up")).arg(&folder);
        let servers = network.outside(up).spawn();
        servers.stdout.wait_for("ready");
        Self {
            _servers: servers,
            network,
            folder,
        }
    }

    /// Gives the runtime's tier these keys, and this internet's resolver and authority.
    pub fn policy(&self, runtime: &Runtime, keys: &str) {
        runtime.tier_policy(&format!(
            "{keys}\n[gateway]\nresolvers = [{RESOLVER:?}]\nca_file = {:?}",
            self.folder.join("ca.pem")
        ));
    }

    /// What has reached the servers.
    pub fn log(&self) -> String {
        host::read(self.folder.join("log"))
    }

    /// Puts the bundle on the network, as an engine would.
    pub fn connect(&self, bundle: Bundle) -> Bundle {
        host::write(
            bundle.path("resolv.conf"),
            format!("nameserver {RESOLVER}\n"),
            0o644,
        );
        let file = bundle.path("resolv.conf");
        bundle
            .bind(file, "/etc/resolv.conf", &["ro"])
            .join("network", self.network.path())
    }

    /// Runs the command on a node that is on the network, asks its resolver and trusts its authority.
    pub fn node(&self, command: Cmd) -> Cmd {
        let file = self.folder.join(host::unique_name());
        host::write(&file, format!("nameserver {RESOLVER}\n"), 0o644);
        let command = command
            .env("SSL_CERT_FILE", self.folder.join("ca.pem"))
            .after(&format!("mount --bind {} /etc/resolv.conf", file.display()))
            .under(Cmd::new("unshare").args(["--mount", "--propagation", "slave"]));
        self.network.inside(command)
    }

    /// `do` on a node that is on the network, up to its command. It has the authority at `/ca.pem`.
    pub fn sandbox(&self, stockade: Cmd, options: &str) -> Cmd {
        let authority = format!("{}:/ca.pem:ro", self.folder.join("ca.pem").display());
        let command = stockade.args(["do", "-v", &authority, "-e", "SSL_CERT_FILE=/ca.pem"]);
        self.network
            .inside(command.args(options.split_whitespace()).arg("--"))
    }
}
