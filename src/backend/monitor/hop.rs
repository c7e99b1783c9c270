//! A guest that sits behind the routed hop, rather than taking over its pod's interfaces.

use crate::bundle::NamespaceKind::Network;
use crate::enforce::namespaces::Handle;
use crate::error::{Context, Error, Result};
use crate::network::hop::{self, Hop, Saved};
use crate::store::Container;

const SAVED: &str = "hop.json";

/// In the monitor of a guest's owner. `None` if the guest is to take over the monitor's own namespace.
pub fn begin(container: &Container) -> Result<Option<Hop>> {
    let (record, spec) = (&container.record, container.record.spec());
    let has_list = record.decision().egress.is_some();
    // Only an engine's namespace can have a pod's ports, or another container's filter.
    match has_list || !spec.creates(Network) {
        true => Hop::begin(
            has_list,
            spec.is_pod_placeholder() || spec.pinned_pod().is_some(),
        )
        .map_err(Error::unenforceable),
        false => Ok(None),
    }
}

/// Returns whether the guest has a network.
pub fn connect(container: &Container, hop: &Hop) -> Result<bool> {
    let save = |saved: &Saved| container.folder.replace(SAVED, &serde_json::to_vec(saved)?);
    hop.connect(save)
        .context("put the guest behind the pod's routes")
        .map_err(Error::unenforceable)
}

/// The engine may have removed the namespace, or put another in its place.
pub fn give_back(container: &Container) -> Result<()> {
    let (Some(path), Some(saved)) = (
        container.record.spec().joined(Network),
        container.folder.read(SAVED)?,
    ) else {
        return Ok(());
    };
    let saved: Saved = serde_json::from_slice(&saved).with_context(|| format!("read {SAVED}"))?;
    match Handle::open(Network, path) {
        Ok(namespace) if namespace.inode().ok() == saved.namespace => {
            namespace.visit(|| hop::give_back(&saved))
        }
        _ => Ok(()),
    }
}
