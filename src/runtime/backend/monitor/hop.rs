//! Every guest that has a network sits behind the routed hop, where the host's kernel sees its packets.

use crate::store::Container;
use base::error::{Context, Error, Result};
use bundle::NamespaceKind::Network;
use linux::enforce::namespaces::Handle;
use linux::network::hop::cards::Card;
use linux::network::hop::{self, Hop, Saved};
use linux::network::{dns, earlier};

const SAVED: &str = "hop.json";

/// Makes the guest's network namespace. Call it in the monitor of the guest's owner.
pub fn begin(blank_cards: usize) -> Result<Hop> {
    Hop::begin(blank_cards).map_err(Error::unenforceable)
}

/// Returns the guest's interfaces, of which there may be none.
pub fn connect(container: &Container, hop: &Hop, forwarder: Option<u16>) -> Result<Vec<Card>> {
    let save = |saved: &Saved| container.folder.replace(SAVED, &serde_json::to_vec(saved)?);
    let asks_docker = dns::resolv_conf(container.record.spec())?.is_some();
    hop.connect(asks_docker, forwarder, save)
        .context("put the guest behind the pod's routes")
        .map_err(Error::unenforceable)
}

/// Undoes [`connect`], unless the engine has removed the namespace or put another in its place.
pub fn give_back(container: &Container) -> Result<()> {
    let (folder, path) = (&container.folder, container.record.spec().joined(Network));
    let Some(Ok(namespace)) = path.map(|it| Handle::open(Network, it)) else {
        return Ok(());
    };
    if let Some(taken) = folder.read("runsc.network")? {
        return earlier::undo_gvisor(&namespace, serde_json::from_slice(&taken)?);
    }
    if folder.has("took-network") {
        return earlier::undo_microvm(&namespace);
    }
    let Some(saved) = folder.read(SAVED)? else {
        return Ok(());
    };
    let saved: Saved = serde_json::from_slice(&saved).with_context(|| format!("read {SAVED}"))?;
    match namespace.inode().ok() == saved.namespace {
        true => namespace.visit(|| hop::give_back(&saved)),
        false => Ok(()),
    }
}
