//! Gives a container's network its local rule.

use nix::unistd::Pid;

use super::namespace::{Namespace, Occupancy};
use crate::audit::Pod;
use crate::store::{Container, Store};
use base::error::{Error, Result};
use bundle::NamespaceKind::Network;
use bundle::Spec;
use egress::local::is_closed;
use egress::{LocalRule, is_among};
use linux::enforce::namespaces::inode_of;
use linux::network::resolvers::{self, ResolvConf};
use linux::network::{dns, filter, hop, local, node};
use policy::abilities::HOST_PROCESSES;
use policy::{Facts, GatewaySettings, Owner, Reach, Tier};

/// Adds what the policy needs to know for the local rule.
pub fn facts(
    facts: &mut Facts,
    store: &Store,
    spec: &Spec,
    tier: Tier,
    gateway: &GatewaySettings,
) -> Result<()> {
    if tier == Tier::Untrusted && facts.reach != Reach::Loopback {
        facts.node_addresses = node::addresses()?;
    }
    if tier == Tier::Trusted || facts.reach != Reach::Engine {
        return Ok(());
    }
    let listed = gateway.resolvers.iter().filter(|it| it.port() == dns::PORT);
    facts.resolvers = resolvers::of_node()?;
    facts.resolvers.extend(listed.map(|it| it.ip()));
    let named = ResolvConf::parse(&dns::read_resolv_conf(spec)?);
    // Docker's resolver asks those of `--dns` from inside the container's network.
    facts.own_resolvers = match named.overrides.is_empty() {
        true => named.servers,
        false => named.overrides,
    };
    // The rule binds the whole network, so it must not close a resolver of the operator's that a neighbour uses.
    let mut in_use = facts.own_resolvers.clone();
    if let Some(Owner::Container(peer)) = facts.joins.namespaces.get(&Network)
        && let Some(neighbour) = store.find(&peer.id)?
        && let Some(rule) = &neighbour.record.decision().local
    {
        in_use.extend(&rule.resolvers);
    }
    let is_in_doubt = |it: &std::net::IpAddr| {
        let is_nodes = is_among(*it, &facts.node_addresses);
        !it.is_loopback() && !facts.resolvers.contains(it) && (is_nodes || is_closed(&(*it).into()))
    };
    if in_use.iter().any(is_in_doubt) {
        let engines = resolvers::of_engines(Pod::of(spec).is_some());
        facts.resolvers.extend(engines);
    }
    Ok(())
}

/// Loads the container's local rule into its network namespace.
pub(super) fn settle(container: &Container, namespace: &Namespace, found: Occupancy) -> Result<()> {
    let Some(rule) = container.record.decision().local_in_kernel() else {
        return Ok(());
    };
    let node = node::closed_by(Some(rule))?;
    let load = || local::load(rule, &node);
    match found {
        Occupancy::New => namespace.visit(load),
        // A crash may have left another container's rule.
        Occupancy::Vacant => namespace.visit(|| local::remove().and_then(|()| load())),
        Occupancy::InUse(user) => {
            if !namespace.visit(|| Ok(local::is_loaded()? || filter::find()?.is_some()))? {
                admit_first_rule(container, namespace, user)?;
            }
            namespace.visit(|| local::tighten(rule, &node))
        }
    }
}

/// A network that is in use has no rule if an earlier release began it, or if its first container is not confined.
fn admit_first_rule(container: &Container, namespace: &Namespace, user: Pid) -> Result<()> {
    let inode = namespace.network.inode()?;
    let is_in_it = |other: &Container| {
        let init = other.folder.running().ok().flatten();
        other.record.id != container.record.id
            && init.is_some_and(|it| inode_of(it.pid, Network) == Some(inode))
    };
    let store = container.store()?;
    let neighbours = store.containers()?.filter(is_in_it);
    let first = neighbours.min_by_key(|it| it.record.created);
    // A guest of an earlier release reads and writes the engine's interfaces itself, with no hop.
    let has_no_hop = || namespace.visit(|| Ok(hop::has_network()? && !hop::has_guest()?));
    let (why, fix) = match first.as_ref().map(|it| (&it.record.id, it.record.choice())) {
        None => (
            format!("is in use without that rule, by the process {user}"),
            "Start the first container there in a confined tier, or give this one a network of its own.",
        ),
        Some((id, choice)) if choice.tier == Tier::Trusted => (
            format!("is that of the trusted container {id}"),
            "Start that container in a confined tier, or give this one a network of its own.",
        ),
        Some((id, choice)) if !choice.backend.can(&HOST_PROCESSES) && has_no_hop()? => (
            format!("is that of the guest {id}, whose traffic no rule can reach"),
            "An earlier release started that container. Restart it.",
        ),
        Some(_) => return Ok(()),
    };
    let why =
        format!("keeps link-local addresses out of reach, and the network that it joins {why}");
    Err(Error::refused(container.record.choice().tier, why, fix))
}

/// What is wrong with the local rule in a running container's network.
pub fn examine(container: &Container, rule: &LocalRule) -> Result<Option<String>> {
    let node = node::closed_by(Some(rule))?;
    Namespace::of(container, Vec::new())?.visit(|| {
        // Until a guest has a network, nothing follows the node's addresses, and nothing needs to.
        let node = hop::has_guest()?.then_some(&node[..]);
        Ok(local::fault(rule, node)?.map(Into::into))
    })
}
