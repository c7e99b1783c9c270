//! A container's place behind a filter. The first in a network namespace sets its rules, and every later
//! one is held to them.

use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use nix::unistd::Pid;
use rustix::fs::{FlockOperation, flock};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::bundle::NamespaceKind::{Network, User};
use crate::enforce::namespaces::{self, Handle};
use crate::error::{Context, Error, Result};

use crate::network::filter;
use crate::policy::{self, Filtered};
use crate::process::{Channel, Given, helpers};
use crate::store::{Container, Record};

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

/// A container's network namespace, and for an ordinary user the user namespace that leads into it.
pub(super) struct Namespace {
    pub network: Handle,
    pub user: Option<Handle>,
}

impl Namespace {
    /// `handed` are those that the process gave its maker, who may not open them while it waits at its gate.
    pub fn of(container: &Container, mut handed: Vec<Handle>) -> Result<Self> {
        if handed.is_empty() {
            let kinds: &[_] = if nix::unistd::geteuid().is_root() {
                &[Network]
            } else {
                &[Network, User]
            };
            handed = namespaces::open_of(&container.expect_running()?, kinds)?;
        }
        let mut take = |kind| handed.extract_if(.., |it| it.kind == kind).next();
        let network = take(Network).context("the container is in the host's network namespace")?;
        Ok(Self {
            network,
            user: take(User),
        })
    }

    /// Does `work` inside, and returns its result with the descriptors that it made.
    pub fn inside<T>(
        &self,
        work: impl FnOnce(&mut Vec<OwnedFd>) -> Result<T>,
    ) -> Result<(T, Vec<OwnedFd>)>
    where
        T: Serialize + DeserializeOwned,
    {
        let mut made = Vec::new();
        let Some(user) = &self.user else {
            return self.network.visit(|| work(&mut made)).map(|it| (it, made));
        };
        // There is no way back out of a user namespace.
        let life = |channel: Channel| {
            let mut made = Vec::new();
            let entered = [user, &self.network]
                .into_iter()
                .try_for_each(|it| namespaces::join(std::slice::from_ref(it)));
            let told = entered.and_then(|()| work(&mut made)).and_then(|result| {
                made.iter()
                    .try_for_each(|fd| channel.tell(None::<[T; 1]>, Some(fd.as_fd())))?;
                channel.tell(Some([result]), None)
            });
            channel.conclude(told).map(|()| 0)
        };
        let mut result = None;
        helpers::ERRAND
            .fork(Given::default(), life)?
            .finish(|it: Option<[T; 1]>, fd, _| {
                made.extend(fd);
                result = it;
                Ok(None)
            })?;
        result
            .map(|[it]| (it, made))
            .context("the helper process gave no result")
    }
}

/// While it is held, no other container decides about the same namespace, from any state folder.
struct Turn(Handle);

impl Turn {
    fn take(path: &Path) -> Result<Self> {
        let namespace = Handle::open(Network, path)?;
        rustix::io::retry_on_intr(|| flock(&namespace, FlockOperation::LockExclusive))
            .context("lock the network namespace")?;
        Ok(Self(namespace))
    }

    /// A process that is in the namespace.
    fn user(&self) -> Result<Option<Pid>> {
        namespaces::user_of(Network, self.0.inode()?)
    }
}

impl Drop for Turn {
    /// Children that were forked meanwhile share the lock, so closing is not enough.
    fn drop(&mut self) {
        let _ = flock(&self.0, FlockOperation::Unlock);
    }
}

/// The right to put a container in its network. Take it before the container's process is made.
pub(super) struct Claim<'a> {
    container: &'a Container,
    own: &'a Filtered,
    /// The socket of the gateway that the network has already.
    joined: Option<PathBuf>,
    _turn: Option<Turn>,
}

impl<'a> Claim<'a> {
    /// `None` for a container with no list.
    pub fn make(container: &'a Container) -> Result<Option<Self>> {
        let record = &container.record;
        let Some(own) = &record.decision().egress else {
            return admit_without_list(record).map(|()| None);
        };
        let turn = record.spec().joined(Network).map(Turn::take).transpose()?;
        let refuse = |why: String, fix| {
            Err(Error::refused(
                record.choice().tier,
                format!("reaches {}, and {why}", own.rules),
                fix,
            ))
        };
        let mut joined = None;
        if let Some(turn) = &turn {
            match (
                turn.user()?,
                turn.0.visit(filter::find).map_err(Error::unenforceable)?,
            ) {
                (None, None) => {}
                // What a crash has left.
                (None, Some(_)) => turn.0.visit(filter::remove)?,
                (Some(pid), None) => {
                    let why = format!(
                        "the network that it joins is in use unfiltered, by the process {pid}"
                    );
                    return refuse(
                        why,
                        "Give the list to the first container there, or give this one a network of its own.",
                    );
                }
                (Some(_), Some(found)) if own.rules.covers(&found.egress) => {
                    if let Some((name, host)) =
                        policy::out_of_reach(record.confined.secrets(), &found.egress)
                    {
                        let why = format!(
                            "the network that it joins reaches {}, so not {host}, which the secret {name} is for",
                            found.egress
                        );
                        return refuse(
                            why,
                            "A secret grants no egress. Allow its host for the whole pod.",
                        );
                    }
                    joined = Some(found.deposits);
                }
                (Some(_), Some(found)) => {
                    let why = format!("the network that it joins reaches {}", found.egress);
                    return refuse(
                        why,
                        "Give the whole pod one list, or give this container a network of its own.",
                    );
                }
            }
        }
        Ok(Some(Self {
            container,
            own,
            joined,
            _turn: turn,
        }))
    }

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
        let seal = |_: &mut _| {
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
        namespace
            .inside(seal)
            .map(drop)
            .map_err(Error::unenforceable)
    }
}

/// A container with no list is still behind the filter that it finds, unless it can lift that.
fn admit_without_list(record: &Record) -> Result<()> {
    let kept = record
        .decision()
        .rules
        .as_ref()
        .and_then(|it| it.way_around_filter(record.choice()));
    let (Some(kept), Some(path)) = (kept, record.spec().joined(Network)) else {
        return Ok(());
    };
    match Turn::take(path)?
        .0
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
pub(super) fn is_first(container: &Container) -> Result<bool> {
    let has_list = container.record.decision().egress.is_some();
    Ok(has_list
        && place(container)?
            .context("the container's network was never sealed")?
            .is_first)
}

/// The socket at which the gateway of a container with a list takes secrets.
pub(super) fn deposits(container: &Container) -> Result<PathBuf> {
    Ok(place(container)?
        .context("the container's network was never sealed")?
        .deposits)
}

/// What is wrong with the filter of a running container's network, and whether it has its gateway.
pub fn examine(container: &Container) -> Result<(Option<String>, bool)> {
    let recorded = container.folder.read(LISTING)?;
    let look = |_: &mut _| {
        let fault = match filter::find()? {
            None => Some("its rules are gone, and the network is open".into()),
            Some(found) => {
                (Some(found.listing) != recorded).then(|| "its rules have been changed".into())
            }
        };
        Ok((fault, filter::has_gateway()?))
    };
    Namespace::of(container, Vec::new())?
        .inside(look)
        .map(|(found, _)| found)
}

/// Takes the filter out of a namespace that outlives the container, unless somebody is still behind it.
pub(super) fn give_back(container: &Container) -> Result<()> {
    // One that is named through a process goes with the last of them.
    let Some(path) = container.record.spec().joined(Network) else {
        return Ok(());
    };
    let place = place(container)?;
    if place.is_none() && path.starts_with("/proc") {
        return Ok(());
    }
    // The engine may have removed it, or put another in its place.
    let Ok(turn) = Turn::take(path) else {
        return Ok(());
    };
    let is_filtered = match place {
        Some(place) => turn.0.inode()? == place.namespace,
        None => !crate::host::is_rootless() && turn.0.visit(filter::has_tun)?,
    };
    match is_filtered && turn.user()?.is_none() {
        true => turn.0.visit(filter::remove),
        false => Ok(()),
    }
}
