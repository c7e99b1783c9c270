//! A container's place behind a filter. The first in a network namespace sets its rules, and every later
//! one is held to them.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::namespace::{Locked, Namespace, Occupancy};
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
    /// The inode of the container's network namespace.
    namespace: u64,
    /// Whether the container set the rules, and so has the gateway.
    is_first: bool,
    /// The socket at which the gateway takes secrets.
    deposits: PathBuf,
}

fn filter_of(namespace: &Namespace) -> Result<Option<filter::Filter>> {
    let found = namespace.network.visit(filter::find);
    found.map_err(Error::unenforceable)
}

/// Checks that a container with the list `own` may join a network. Returns the socket at which the network's
/// gateway takes secrets, if it has a gateway.
pub(super) fn admit(record: &Record, own: &Filtered, joined: &Locked) -> Result<Option<PathBuf>> {
    let found = filter_of(&joined.namespace)?;
    let Occupancy::InUse(user) = joined.occupancy else {
        // A filter with nobody behind it is what a crash has left.
        if found.is_some() {
            joined.namespace.network.visit(filter::remove)?;
        }
        return Ok(None);
    };
    let refuse = |why: String, fix| {
        let why = format!("reaches {}, and the network that it joins {why}", own.rules);
        Err(Error::refused(record.choice().tier, why, fix))
    };
    let Some(found) = found else {
        return refuse(
            format!("is in use unfiltered, by the process {user}"),
            "Give the list to the first container there, or give this one a network of its own.",
        );
    };
    let reach = &found.egress;
    if !own.rules.covers(reach) {
        let fix = "Give the whole pod one list, or give this container a network of its own.";
        return refuse(format!("reaches {reach}"), fix);
    }
    match policy::out_of_reach(record.confined.secrets(), reach) {
        Some((name, host)) => refuse(
            format!("reaches {reach}, so not {host}, which the secret {name} is for"),
            "A secret grants no egress. Allow its host for the whole pod.",
        ),
        None => Ok(Some(found.deposits)),
    }
}

/// A container with no list is still behind the filter that it finds, unless it can lift that filter.
pub(super) fn admit_without_list(record: &Record) -> Result<()> {
    let kept = record.decision().way_around_filter();
    let (Some(kept), Some(path)) = (kept, record.spec().joined(Network)) else {
        return Ok(());
    };
    let Some(filter::Filter { egress, .. }) = filter_of(&Namespace::at(path)?)? else {
        return Ok(());
    };
    let why = format!("keeps {kept}, and the network that it joins reaches {egress}");
    let fix = "Take it out of keep_capabilities, or give this container a network of its own.";
    Err(Error::refused(record.choice().tier, why, fix))
}

/// Seals the namespace, unless [`admit`] has found it sealed and returned `deposits`.
pub(super) fn seal(
    container: &Container,
    own: &Filtered,
    namespace: &Namespace,
    deposits: Option<PathBuf>,
) -> Result<()> {
    let folder = &container.folder;
    let inode = namespace.network.inode()?;
    // The network may outlive its first container, and another container may take that one's id.
    let own_socket = || std::path::absolute(folder.path().join(format!("secrets-{inode}.sock")));
    let place = Place {
        version: 1,
        namespace: inode,
        is_first: deposits.is_none(),
        deposits: deposits.map_or_else(own_socket, Ok)?,
    };
    folder.replace(PLACE, &serde_json::to_vec(&place)?)?;
    let seal = || {
        if place.is_first {
            filter::install(&own.rules, &place.deposits)?;
        }
        let found = filter::find()?.context("the network's filter is gone")?;
        folder.write(LISTING, &found.listing, 0o600)
    };
    namespace.visit(seal).map_err(Error::unenforceable)
}

fn place(container: &Container) -> Result<Option<Place>> {
    let parse = |it: Vec<u8>| serde_json::from_slice(&it).with_context(|| format!("read {PLACE}"));
    container.folder.read(PLACE)?.map(parse).transpose()
}

fn expect_place(container: &Container) -> Result<Place> {
    place(container)?.context("the container's network was never sealed")
}

/// Whether the container has to start its network's gateway.
pub fn is_first(container: &Container) -> Result<bool> {
    let has_list = container.record.decision().egress.is_some();
    Ok(has_list && expect_place(container)?.is_first)
}

/// The socket at which the gateway of a container with a list takes secrets.
pub fn deposits(container: &Container) -> Result<PathBuf> {
    Ok(expect_place(container)?.deposits)
}

/// What is wrong with the filter of a running container's network, and whether it has its gateway.
pub fn examine(container: &Container) -> Result<(Option<String>, bool)> {
    let recorded = container.folder.read(LISTING)?;
    let look = || {
        let fault = match filter::find()?.map(|it| it.listing) {
            None => Some("its rules are gone, and the network is open".into()),
            listing => (listing != recorded).then(|| "its rules have been changed".into()),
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
