//! Connections that pass only if they name their host: to the bare address of an allowed name, and to an address that
//! a denied name has too. Nothing is dialled until the client has named one that is allowed and is really there.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use tokio::time::timeout;

use super::{Connections, Knock, PATIENCE, attempt};
use crate::relay::reset;
use crate::socket::Socket;
use crate::{inspect, stream};
use egress::{Attempt, Host, Name, Protocol};

/// For a client to say whom it means by an address that it was not given.
const PROOF: Duration = Duration::from_secs(1);

/// Where a client has connected, and what `Dns::target` makes of that.
pub struct Target {
    pub to: SocketAddr,
    pub name: Option<Name>,
    pub addresses: Vec<IpAddr>,
}

async fn first_host(client: &Socket, held: &mut Vec<u8>) -> Option<Host> {
    loop {
        stream::read(client, held).await.ok().filter(|&more| more)?;
        if let Some(host) = inspect::first_host(held).ok()? {
            return Some(host);
        }
    }
}

impl Connections {
    /// For a connection that is denied as it stands. `None` if it stays so, and the caller has to record that.
    pub(super) async fn connect_on_proof(
        &'static self,
        knock: Knock<'_>,
        target: &Target,
    ) -> Option<()> {
        let to = target.to;
        let asked = attempt(target.name.as_ref(), to);
        // Only a denied name's being there stands in its way.
        let is_shared = target.addresses.iter().any(|&it| {
            let address = Some(it);
            self.state
                .decide_by_rules(Attempt { address, ..asked })
                .is_allowed()
        });
        let known = self.dns.names.borrow().known_as(to.ip());
        let known = known.filter(|it| self.allows(it, &Host::Name(it.clone()), to));
        let patience = match (is_shared, target.name.is_some() || known.is_some()) {
            (true, true) => PATIENCE,
            _ if is_shared || known.is_some() => PROOF,
            _ => return None,
        };
        let (client, mut held) = (knock.admit().await?, Vec::new());
        let Ok(Some(claim)) = timeout(patience, first_host(&client, &mut held)).await else {
            reset(&client);
            return None;
        };
        let name = match &target.name {
            Some(name) => Some(name.clone()),
            None => self.name_at(&claim, known.filter(|_| is_shared), to).await,
        };
        let asked = Attempt {
            claim: Some(&claim),
            ..attempt(name.as_ref(), to)
        };
        match self.dns.sift(asked, target.addresses.clone()) {
            Ok(addresses) => match self.dial(asked, &addresses).await {
                Some((server, address)) => {
                    self.join(client, server, held, Attempt { address, ..asked }, to)
                        .await
                }
                None => reset(&client),
            },
            Err(denial) => {
                reset(&client);
                is_shared.then(|| self.state.record(asked, &denial))?;
            }
        }
        Some(())
    }

    fn allows(&self, name: &Name, claim: &Host, to: SocketAddr) -> bool {
        let claim = Some(claim);
        self.state
            .decide(Attempt {
                claim,
                ..attempt(Some(name), to)
            })
            .is_allowed()
    }

    /// The allowed name that `claim` means, if it has the address. The workload was `told` that of one name.
    async fn name_at(&self, claim: &Host, told: Option<Name>, to: SocketAddr) -> Option<Name> {
        // That name's addresses may have rotated since, and the claim may lack its search domain.
        if let Some(told) = told.filter(|it| self.allows(it, claim, to)) {
            return Some(told);
        }
        let name = claim.name().filter(|it| self.allows(it, claim, to))?;
        let query = Attempt {
            protocol: Protocol::Dns,
            name: Some(name),
            ..Attempt::default()
        };
        // Or a name would carry data to a resolver under a list of addresses.
        self.state.decide(query).is_allowed().then_some(())?;
        let addresses = self.dns.resolve(name).await.ok()?;
        addresses.contains(&to.ip()).then(|| name.clone())
    }
}
