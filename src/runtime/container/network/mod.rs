//! What confines a container's network: the local rule, and the filter of a list. Both belong to the network
//! namespace, which other containers may join, and which may outlive them all.

mod list;
mod local;
mod namespace;

use std::path::PathBuf;

use rustix::process::geteuid;

pub use self::list::{deposits, examine, is_first};
pub use self::local::{examine as examine_local, facts};
pub use self::namespace::{LOCK_FILE, Namespace};
use self::namespace::{Locked, Occupancy};
use crate::backend::Spawned;
use crate::store::Container;
use base::error::{Error, Result};
use bundle::NamespaceKind::Network;
use linux::network::{self, filter};

/// The right to put a container in its network. Take it before the container's process is made.
pub(super) struct Claim<'a> {
    container: &'a Container,
    /// The network that the container joins.
    joined: Option<Locked>,
    /// The socket at which that network's gateway takes secrets, if the network has a gateway already.
    deposits: Option<PathBuf>,
}

impl<'a> Claim<'a> {
    /// `None` if nothing confines the container's network.
    pub fn make(container: &'a Container) -> Result<Option<Self>> {
        let record = &container.record;
        let is_confined = record.decision().egress.is_some() || record.decision().local.is_some();
        let path = record.spec().joined(Network).filter(|_| is_confined);
        let joined = path.map(|it| Locked::take(container, it)).transpose()?;
        let deposits = match (&record.decision().egress, &joined) {
            (Some(own), Some(joined)) => list::admit(record, own, joined)?,
            (Some(_), None) => None,
            (None, _) => list::admit_without_list(record).map(|()| None)?,
        };
        Ok(is_confined.then_some(Self {
            container,
            joined,
            deposits,
        }))
    }

    /// Confines the network of a process that waits at its gate. Returns the namespace if that had to be opened.
    pub fn settle(self, spawned: &mut Spawned) -> Result<Option<Namespace>> {
        let list = &self.container.record.decision().egress;
        if spawned.has_local_rule && list.is_none() {
            return Ok(None);
        }
        let namespace = Namespace::of(self.container, std::mem::take(&mut spawned.namespaces));
        let namespace = namespace.map_err(Error::unenforceable)?;
        if !spawned.has_local_rule {
            let joined = self.joined.as_ref();
            let occupancy = joined.map_or(Occupancy::New, |it| it.occupancy);
            local::settle(self.container, &namespace, occupancy).map_err(Error::unenforceable)?;
        }
        if let Some(list) = list {
            list::seal(self.container, list, &namespace, self.deposits)?;
        }
        Ok(Some(namespace))
    }
}

/// Takes the rules out of a namespace that outlives the container, unless somebody is still behind them.
pub(super) fn give_back(container: &Container) -> Result<()> {
    // A namespace that is named through a process goes with its last process.
    let path = container.record.spec().joined(Network);
    let Some(path) = path.filter(|it| !it.starts_with("/proc") && geteuid().is_root()) else {
        return Ok(());
    };
    // The engine may have removed it, or put another in its place.
    let Ok(namespace) = Namespace::at(path) else {
        return Ok(());
    };
    let has_filter = list::is_left_in(container, &namespace)?;
    if !has_filter && namespace.visit(network::local::is_loaded) != Ok(true) {
        return Ok(());
    }
    let locked = Locked::take(container, path)?;
    if locked.occupancy != Occupancy::Vacant {
        return Ok(());
    }
    locked.namespace.visit(|| {
        if has_filter {
            filter::remove()?;
        }
        network::local::remove()
    })
}
