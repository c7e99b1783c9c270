//! `snapshot` and `fork`, which share a sandbox's files as they are now.

use std::num::NonZero;

use crate::client::{State, retry};
use crate::format::Stored;
use crate::home::{Call, Notice};
use crate::kept::Kept;
use crate::storage::StorageJob;
use crate::supervisor::Start;
use crate::{Description, Sandbox, Visit, disk, lifecycle, start};
use base::error::{Context, Error, Result, bail, ensure};
use base::log;
use files::image::{self, Cache, Contents};
use files::layers::{self, Layers};
use linux::host;
use runtime::backend::protocol::Request;
use runtime::container::{self, Status};
use runtime::store::Store;

const MOST_FORKS: u32 = 1000;

/// A sandbox's files. Their layers stay until this is dropped.
struct Shared {
    owner: Kept,
    layers: Vec<String>,
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.owner.remove().unwrap_or_else(log::warn);
    }
}

fn stored(store: &Store, name: &str) -> Result<Stored> {
    let home = match State::of(store, name)? {
        State::Running(home) => Some(home),
        _ => None,
    };
    // A member of a pool, or an earlier release's sandbox, says here why it has nothing stored.
    home.map(Sandbox::connect).transpose()?;
    let kept = Kept::find(store, name)?.map(|it| it.stored()).transpose()?;
    kept.flatten().ok_or_else(|| crate::kept::missing(name))
}

/// It starts no sandbox that is stopped.
fn share(store: &Store, name: &str) -> Result<Shared> {
    let mut shared = Shared {
        owner: Kept::scratch(store)?,
        layers: Vec::new(),
    };
    let owner = shared.owner.path();
    retry(name, || match State::of(store, name)? {
        State::Running(home) => {
            let sandbox = Sandbox::connect(home)?.filter(|it| !it.description.is_read_only);
            sandbox.map(|it| it.save(owner)).transpose()
        }
        State::Stopped(..) => {
            StorageJob::settle(store, name, Some(owner)).map(|it| it.then_some(()))
        }
        State::Changing => Ok(None),
    })?;
    shared.layers = layers::listed_by(owner)?;
    Ok(shared)
}

impl Sandbox {
    fn save(&self, owner: &std::path::Path) -> Result<()> {
        let ask = || self.hear(&self.begin(&Request::AtRest, Default::default())?);
        let is_at_rest = container::status(&self.container)?.0 == Status::Running && ask().is_ok();
        match self.ask(&Call::Save {
            owner: owner.into(),
            is_at_rest,
        })? {
            Some(Notice::Done(saved)) => saved,
            _ => bail!("it has stopped meanwhile"),
        }
    }
}

/// Returns the image's digest.
pub fn snapshot(store: &Store, name: &str, image: &str) -> Result<String> {
    let checked = || {
        ensure!(!image.contains('@'), "it has a digest");
        image::canonical(image)
    };
    checked()
        .with_context(|| format!("{image:?} is no name for an image"))
        .map_err(Error::invalid)?;
    let origin = stored(store, name)?.origin;
    let shared = share(store, name).with_context(|| format!("take a snapshot of {name}"))?;
    let (layers, own) = (Layers::open()?, shared.layers.iter().skip(origin.layers));
    let size = own
        .map(|id| disk::measure(&layers.folder(id)))
        .fold(origin.size, u64::saturating_add);
    let contents = Contents {
        layers: shared.layers.clone(),
        config: origin.config,
        beneath: origin.beneath,
    };
    Ok(Cache::open()?.add(image, &contents, size)?.digest())
}

/// Returns the new sandboxes' names. If one can't be made, none is left.
pub fn fork(visit: Visit, name: &str, count: u32) -> Result<Vec<String>> {
    let store = &visit.runtime.store;
    let mut names = Vec::new();
    let mut fork = || {
        if !(1..=MOST_FORKS).contains(&count) {
            return Err(
                Error::new(format!("the count has to be from 1 to {MOST_FORKS}")).invalid(),
            );
        }
        let mut stored = stored(store, name)?.revealed(visit.callers)?;
        stored.ports.iter_mut().for_each(|it| it.host = 0);
        stored.fixed_ports.clear();
        let (runtime, shared) = (
            stored.runtime(store, visit.runtime.policy_file.clone()),
            share(store, name)?,
        );
        let mut spawn = |_| {
            let own = crate::new_name(&format!("{name:.150}-"))?;
            let stored = Stored {
                seed: host::random()?,
                ..stored.clone()
            }
            .into();
            let start = Start::New {
                stored,
                layers: shared.layers.clone(),
                image: None,
                pool: None,
            };
            start::spawn(runtime.clone(), Description::new(&own), start, None).map(|it| (own, it))
        };
        // A start spends much of its time waiting for the disk and for other processes.
        let at_once = 4 * std::thread::available_parallelism().map_or(1, NonZero::get);
        for batch in Vec::from_iter(0..count).chunks(at_once) {
            let mut failure = None;
            for spawned in Vec::from_iter(batch.iter().map(&mut spawn)) {
                match spawned.and_then(|(own, it)| it.ready().map(|child| (own, child.release()))) {
                    Ok((own, _)) => names.push(own),
                    Err(error) => failure = failure.or(Some(error)),
                }
            }
            failure.map_or(Ok(()), Err)?;
        }
        Ok(())
    };
    let forked = fork().with_context(|| format!("fork {name}"));
    if forked.is_err() {
        names
            .iter()
            .for_each(|it| lifecycle::delete(store, it).unwrap_or_else(log::warn));
    }
    forked.map(|()| names)
}
