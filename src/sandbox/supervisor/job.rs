//! How a supervisor begins.

use std::ffi::OsString;
use std::os::fd::OwnedFd;

use nix::sys::signal::SigSet;
use serde::{Deserialize, Serialize};

use super::Supervisor;
use super::idle::Idleness;
use crate::format::Stored;
use crate::home::{self, Home};
use crate::kept::Kept;
use crate::publish::Published;
use crate::{Description, Port};
use base::error::Result;
use base::process::{Channel, Helper, Job, Signals, helpers};
use base::socket;
use files::image::{Contents, Image};
use files::layers::Layers;
use runtime::container::Runtime;

/// With an image, its descriptor is that image's lock.
#[derive(Serialize, Deserialize)]
pub struct SupervisorJob {
    pub runtime: Runtime,
    /// As its maker read it, since a path such as `/dev/fd/7` means nothing in another process.
    pub policy: Result<Option<String>>,
    /// What the maker asks for.
    pub description: Description,
    pub start: Start,
}

#[derive(Serialize, Deserialize)]
pub enum Start {
    New {
        /// With its secrets' values.
        stored: Box<Stored>,
        layers: Vec<String>,
        /// The image's folder.
        image: Option<OsString>,
        /// The folder of the pool that it is claimed from.
        pool: Option<OsString>,
    },
    /// With the variables that have its secrets' values.
    Again(Vec<OsString>),
}

impl Job for SupervisorJob {
    const NAME: &str = "supervisor";

    fn helper(&self) -> Helper {
        helpers::SUPERVISOR
    }

    fn run(self, descriptors: Vec<OwnedFd>, maker: Channel) -> Option<u8> {
        let mut maker = Some(maker);
        // A failure is told only once all that was made has been removed.
        let served = self.supervise(descriptors, &mut maker);
        maker.map_or(Some(()), |it| it.conclude(served)).map(|()| 0)
    }
}

impl SupervisorJob {
    fn supervise(self, mut lock: Vec<OwnedFd>, maker: &mut Option<Channel>) -> Result<()> {
        linux::host::protect_binary()?;
        let (mut runtime, mut description) = (self.runtime, self.description);
        let (signals, store, name) = (
            Signals::catch(SigSet::all())?,
            &runtime.store.clone(),
            &description.id.clone(),
        );
        rustix::process::umask(0o022.into());
        let home = &Home::make(store, name)?;
        let listener = socket::listen(home.folder.path(), home::SOCKET)?;
        let mut published = Published::default();
        let (kept, stored, layers, image, pool) = match self.start {
            Start::New {
                mut stored,
                layers,
                image,
                pool,
            } => {
                stored.ports = listen(&mut published, &stored)?;
                let kept = (!stored.options.is_throwaway)
                    .then(|| Kept::make(store, name))
                    .transpose()?;
                if let Some(kept) = kept.as_ref().filter(|_| !layers.is_empty()) {
                    Layers::open()?
                        .list_for(kept.path(), &layers)
                        .inspect_err(|_| drop(kept.remove()))?;
                }
                let image = image.zip(lock.pop()).map(|(folder, lock)| Image {
                    contents: Contents::default(),
                    folder: folder.into(),
                    lock: lock.into(),
                });
                (kept, *stored, layers, image, pool)
            }
            Start::Again(callers) => {
                let (kept, mut stored) = Kept::lock(store, name)?;
                runtime = stored.runtime(store, runtime.policy_file);
                if description.is_read_only {
                    stored.ports.clear();
                } else {
                    stored = stored.revealed(&callers)?;
                    stored.ports = listen(&mut published, &stored)?;
                }
                let layers = kept.layers()?;
                (Some(kept), stored, layers, None, None)
            }
        };
        (description.idle_timeout, description.owner) = (stored.idle_timeout, stored.owner.clone());
        let mut supervisor = Supervisor {
            home,
            kept,
            runtime,
            today: self.policy,
            stored,
            description,
            layers,
            image,
            pool: pool.map(Into::into),
            maker,
            signals,
            listener,
            published,
            owner: None,
            users: Vec::new(),
            is_undisturbed: false,
            interruption: None,
            idleness: Idleness::new(),
        };
        supervisor.supervise()
    }
}

/// A port that the kernel chose is kept if it is still free.
fn listen(published: &mut Published, stored: &Stored) -> Result<Vec<Port>> {
    let listen = |&port: &Port| match published.listen(port) {
        Err(_) if !stored.fixed_ports.contains(&port.host) => {
            published.listen(Port { host: 0, ..port })
        }
        listening => listening,
    };
    stored.ports.iter().map(listen).collect()
}
