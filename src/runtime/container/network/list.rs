//! A container's place behind a filter. The first in a network namespace sets its rules, and every later
//! one is held to them.

use std::path::PathBuf;

use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

use super::namespace::Namespace;
use crate::store::{Container, Record};
use base::error::{Context, Error, Result};
use bundle::NamespaceKind::Network;
use linux::network::filter;
use policy::Filtered;

/// Written before the namespace is changed.
const PLACE: &str = "egress.json";
/// The filter as the kernel listed it at `create`.
const LISTING: &str = "egress.rules";

#[derive(Serialize, Deserialize)]
struct Place {
    version: u32,
    /// Its inode.
    namespace: u64,
    /// Whether it set the rules, and so has the gateway.
    is_first: bool,
    /// The socket at which the gateway takes secrets.
    deposits: PathBuf,
}

/// A list that its container's network can have.
pub(super) struct Admitted<'a> {
    container: &'a Container,
    own: &'a Filtered,
    /// The socket of the gateway that the network has already.
    joined: Option<PathBuf>,
}

/// `joined` is the network that the container joins, with a process that is in it. `None` if it has no list.
pub(super) fn admit<'a>(
    container: &'a Container,
    joined: Option<(&Namespace, Option<Pid>)>,
) -> Result<Option<Admitted<'a>>> {
    let record = &container.record;
    let Some(own) = &record.decision().egress else {
        return admit_without_list(record).map(|()| None);
    };
    let joined = joined.map(|(namespace, user)| join(record, own, namespace, user));
    Ok(Some(Admitted {
        container,
        own,
        joined: joined.transpose()?.flatten(),
    }))
}

/// Returns the socket of the network's gateway, if it has one.
fn join(
    record: &Record,
    own: &Filtered,
    namespace: &Namespace,
    user: Option<Pid>,
) -> Result<Option<PathBuf>> {
    let refuse = |why: String, fix| {
        let why = format!("reaches {}, and the network that it joins {why}", own.rules);
        Err(Error::refused(record.choice().tier, why, fix))
    };
    let network = &namespace.network;
    match (
        user,
        network.visit(filter::find).map_err(Error::unenforceable)?,
    ) {
        (None, None) => Ok(None),
        // What a crash has left.
        (None, Some(_)) => network.visit(filter::remove).map(|()| None),
        (Some(pid), None) => refuse(
            format!("is in use unfiltered, by the process {pid}"),
            "Give the list to the first container there, or give this one a network of its own.",
        ),
        (Some(_), Some(found)) if !own.rules.covers(&found.egress) => refuse(
            format!("reaches {}", found.egress),
            "Give the whole pod one list, or give this container a network of its own.",
        ),
        (Some(_), Some(found)) => {
            match policy::out_of_reach(record.confined.secrets(), &found.egress) {
                Some((name, host)) => refuse(
                    format!(
                        "reaches {}, so not {host}, which the secret {name} is for",
                        found.egress
                    ),
                    "A secret grants no egress. Allow its host for the whole pod.",
                ),
                None => Ok(Some(found.deposits)),
            }
        }
    }
}

impl Admitted<'_> {
    /// Seals the namespace, unless it is sealed already.
    pub fn settle(self, namespace: &Namespace) -> Result<()> {
        let (folder, is_first) = (&self.container.folder, self.joined.is_none());
        let inode = namespace.network.inode()?;
        // The network may outlive its first container, and another take that one's id.
        let own = || std::path::absolute(folder.path().join(format!("secrets-{inode}.sock")));
        let place = Place {
            version: 1,
            namespace: inode,
            is_first,
            deposits: self.joined.map_or_else(own, Ok)?,
        };
        folder.replace(PLACE, &serde_json::to_vec(&place)?)?;
        let seal = || {
            if is_first {
                filter::install(&self.own.rules, &place.deposits)?;
            }
            folder.write(
                LISTING,
                &filter::find()?
                    .context("the network's filter is gone")?
                    .listing,
                0o600,
            )
        };
        namespace.visit(seal).map_err(Error::unenforceable)
    }
}

/// A container with no list is still behind the filter that it finds, unless it can lift that.
fn admit_without_list(record: &Record) -> Result<()> {
    let kept = record.decision().way_around_filter();
    let (Some(kept), Some(path)) = (kept, record.spec().joined(Network)) else {
        return Ok(());
    };
    match Namespace::at(path)?
        .network
        .visit(filter::find)
        .map_err(Error::unenforceable)?
    {
        None => Ok(()),
        Some(found) => Err(Error::refused(
            record.choice().tier,
            format!(
                "keeps {kept}, and the network that it joins reaches {}",
                found.egress
            ),
            "Take it out of keep_capabilities, or give this container a network of its own.",
        )),
    }
}

fn place(container: &Container) -> Result<Option<Place>> {
    let bytes = container.folder.read(PLACE)?;
    bytes
        .map(|it| serde_json::from_slice(&it))
        .transpose()
        .with_context(|| format!("read {PLACE}"))
}

/// Whether the container has to start its network's gateway.
pub fn is_first(container: &Container) -> Result<bool> {
    let has_list = container.record.decision().egress.is_some();
    Ok(has_list
        && place(container)?
            .context("the container's network was never sealed")?
            .is_first)
}

/// The socket at which the gateway of a container with a list takes secrets.
pub fn deposits(container: &Container) -> Result<PathBuf> {
    Ok(place(container)?
        .context("the container's network was never sealed")?
        .deposits)
}

/// What is wrong with the filter of a running container's network, and whether it has its gateway.
pub fn examine(container: &Container) -> Result<(Option<String>, bool)> {
    let recorded = container.folder.read(LISTING)?;
    let look = || {
        let fault = match filter::find()? {
            None => Some("its rules are gone, and the network is open".into()),
            Some(found) => {
                (Some(found.listing) != recorded).then(|| "its rules have been changed".into())
            }
        };
        Ok((fault, filter::has_gateway()?))
    };
    Namespace::of(container, Vec::new())?.visit(look)
}

/// Whether a network that the container joined has a filter for it to take out.
pub(super) fn is_left_in(container: &Container, namespace: &Namespace) -> Result<bool> {
    match place(container)? {
        Some(place) => Ok(namespace.network.inode()? == place.namespace),
        None => Ok(!linux::host::is_rootless() && namespace.visit(filter::has_tun)?),
    }
}
