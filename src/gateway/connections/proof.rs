//! Connections that pass only if they name their host: to the bare address of an allowed name, and to an address that
//! a denied name has too. Nothing is dialled until the client has named one that is allowed and is really there.

use std::net::SocketAddr;
use std::time::Duration;

use tokio::time::timeout;

use super::{Connections, HeldSyn, PATIENCE};
use crate::dns::Target;
use crate::inspect;
use crate::relay::reset;
use crate::socket::Socket;
use egress::Protocol::Tcp;
use egress::{Attempt, Host, Name};

/// How long a client has to name its host at an address that it was not given.
const PROOF: Duration = Duration::from_secs(1);

async fn first_host(client: &Socket, held: &mut Vec<u8>) -> Option<Host> {
    loop {
        client.read_more(held).await.ok().filter(|&more| more)?;
        if let Some(host) = inspect::first_host(held).ok()? {
            return Some(host);
        }
    }
}

impl Connections {
    /// Gives a denied connection the chance to name its host. `None` if the caller still has to record the denial.
    pub(super) async fn connect_on_proof(
        &'static self,
        syn: HeldSyn,
        target: &Target,
    ) -> Option<()> {
        let state = self.state;
        let to = syn.packet.to;
        let asked = Attempt::to(Tcp, target.name.as_ref(), to);
        // If the rules allow an address, it was denied only because a denied name has it too.
        let is_in_rules = |&address| state.decide_by_rules(asked.at(address)).is_allowed();
        let is_shared = target.addresses.iter().any(is_in_rules);
        let known = self.dns.names.borrow().known_as(to.ip());
        let known = known.filter(|it| self.allows(it, &Host::Name(it.clone()), to));
        let patience = match (is_shared, target.name.is_some() || known.is_some()) {
            (true, true) => PATIENCE,
            _ if is_shared || known.is_some() => PROOF,
            _ => return None,
        };
        let client = syn.admit().await?;
        let mut held = Vec::new();
        let Ok(Some(claim)) = timeout(patience, first_host(&client, &mut held)).await else {
            reset(&client);
            return None;
        };
        let name = match &target.name {
            Some(name) => Some(name.clone()),
            None => self.name_at(&claim, known.filter(|_| is_shared), to).await,
        };
        let asked = Attempt::to(Tcp, name.as_ref(), to).claiming(Some(&claim));
        match state.sift(asked, &target.addresses) {
            Ok(addresses) => match self.dial(asked, &addresses).await {
                Some(dialled) => self.join(client, held, dialled).await,
                None => reset(&client),
            },
            Err(denial) => {
                reset(&client);
                is_shared.then(|| state.record(asked, &denial))?;
            }
        }
        Some(())
    }

    fn allows(&self, name: &Name, claim: &Host, to: SocketAddr) -> bool {
        let attempt = Attempt::to(Tcp, Some(name), to);
        self.state.allows(attempt.claiming(Some(claim)))
    }

    /// The allowed name that `claim` means, if it has the address. `told` is a name that resolved to that address.
    async fn name_at(&self, claim: &Host, told: Option<Name>, to: SocketAddr) -> Option<Name> {
        // That name's addresses may have rotated since, and the claim may lack its search domain.
        if let Some(told) = told.filter(|it| self.allows(it, claim, to)) {
            return Some(told);
        }
        let name = claim.name().filter(|it| self.allows(it, claim, to));
        // Without this check, a name could carry data to a resolver under a list that has only addresses.
        let name = name.filter(|it| self.state.allows(Attempt::query(Some(it))))?;
        let addresses = self.dns.resolver().addresses(name).await.ok()?;
        addresses.contains(&to.ip()).then(|| name.clone())
    }
}
