//! What confines a container's network: the local rule, and the filter of a list. Both belong to the network
//! namespace, which other containers may join, and which may outlive them all.

mod list;
mod local;
mod namespace;

use nix::unistd::Pid;

pub use self::list::{deposits, examine, is_first};
pub use self::local::{examine as examine_local, facts};
use self::namespace::Turn;
pub use self::namespace::{Namespace, TURNS};
use crate::backend::Spawned;
use crate::store::Container;
use base::error::{Error, Result};
use bundle::NamespaceKind::Network;
use linux::network::{self, filter};

/// The right to put a container in its network. Take it before the container's process is made.
pub(super) struct Claim<'a> {
    container: &'a Container,
    list: Option<list::Admitted<'a>>,
    /// For a network that it joins: the turn there, and a process that was in it already.
    joined: Option<(Turn, Option<Pid>)>,
}

impl<'a> Claim<'a> {
    /// `None` if nothing confines its network.
    pub fn make(container: &'a Container) -> Result<Option<Self>> {
        let (decision, spec) = (container.record.decision(), container.record.spec());
        let is_confined = decision.egress.is_some() || decision.local.is_some();
        let take = |path| {
            let turn = Turn::take(container, path)?;
            turn.user().map(|user| (turn, user))
        };
        let path = spec.joined(Network).filter(|_| is_confined);
        let joined = path.map(take).transpose()?;
        let found = joined.as_ref().map(|(turn, user)| (&turn.namespace, *user));
        let list = list::admit(container, found)?;
        Ok(is_confined.then_some(Self {
            container,
            list,
            joined,
        }))
    }

    /// Confines the network of a process that waits at its gate. Returns the namespace if that had to be opened.
    pub fn settle(self, spawned: &mut Spawned) -> Result<Option<Namespace>> {
        if spawned.has_local_rule && self.list.is_none() {
            return Ok(None);
        }
        let namespace = Namespace::of(self.container, std::mem::take(&mut spawned.namespaces));
        let namespace = namespace.map_err(Error::unenforceable)?;
        if !spawned.has_local_rule {
            let user = self.joined.as_ref().map(|(_, user)| *user);
            local::settle(self.container, &namespace, user).map_err(Error::unenforceable)?;
        }
        self.list.map_or(Ok(()), |it| it.settle(&namespace))?;
        Ok(Some(namespace))
    }
}

/// Takes the rules out of a namespace that outlives the container, unless somebody is still behind them.
pub(super) fn give_back(container: &Container) -> Result<()> {
    // One that is named through a process goes with the last of them.
    let path = container.record.spec().joined(Network);
    let Some(path) = path.filter(|it| !it.starts_with("/proc") && nix::unistd::geteuid().is_root())
    else {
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
    let turn = Turn::take(container, path)?;
    if turn.user()?.is_some() {
        return Ok(());
    }
    turn.namespace.visit(|| {
        if has_filter {
            filter::remove()?;
        }
        network::local::remove()
    })
}
