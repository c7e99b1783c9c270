//! The listeners against which a canary tries its egress list, and the rule that an engine's network gets.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};

use base::error::{Context, Result};
use egress::{LocalRule, Rule};
use linux::network::local;
use linux::network::native::{add_loopback_address, new_namespace};
use linux::{enforce, host};
use policy::Rules;

const ADDRESS: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1));

/// The canary's list allows only the first listener. If it reaches that and not the second, the list stopped it.
pub struct Listeners([TcpListener; 2]);

impl Listeners {
    /// Moves the caller to a network of its own, which takes root.
    pub fn open() -> Result<Option<Self>> {
        if host::is_rootless() {
            return Ok(None);
        }
        enforce::namespaces::join(&[new_namespace()?])?;
        add_loopback_address(ADDRESS)?;
        let listen = || TcpListener::bind((ADDRESS, 0)).context("listen for the canary");
        Ok(Some(Self([listen()?, listen()?])))
    }

    pub fn addresses(&self) -> Result<[SocketAddr; 2]> {
        Ok([self.0[0].local_addr()?, self.0[1].local_addr()?])
    }

    pub fn rule(&self) -> Result<Rule> {
        self.addresses()?[0].to_string().parse()
    }
}

/// The canary is a sandbox, and needs no local rule in the kernel. Every container of an engine's does.
pub fn load_local_rule(rules: &Rules) -> Result<()> {
    let rule = LocalRule {
        exceptions: rules.local_access.exceptions.clone(),
        ..LocalRule::default()
    };
    if host::is_rootless() || rule.is_void() {
        return Ok(());
    }
    new_namespace()?.visit(|| local::load(&rule, &[]))
}
