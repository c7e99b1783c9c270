//! Starts a sandbox's supervisor: for a new sandbox, or for one that has stopped.

use std::ffi::OsString;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use crate::format::{Origin, Stored};
use crate::kept::{self, Kept};
use crate::supervisor::{Start, SupervisorJob};
use crate::{Description, Options, environment, sweep};
use base::error::{Context, Result};
use base::process::{Given, Job, Starting};
use policy::Policy;
use runtime::container::Runtime;

/// What it takes to start a sandbox that has stopped.
#[derive(Clone, Copy)]
pub struct Visit<'a> {
    pub runtime: &'a Runtime,
    /// The caller's environment, which has the values of its secrets.
    pub callers: &'a [OsString],
    pub(crate) only_reads: bool,
}

impl<'a> Visit<'a> {
    pub fn new(runtime: &'a Runtime, callers: &'a [OsString]) -> Self {
        Self {
            runtime,
            callers,
            only_reads: false,
        }
    }

    /// For `get` and `ls`, which work even if no command may run.
    pub fn to_read(self) -> Self {
        Self {
            only_reads: true,
            ..self
        }
    }
}

pub(crate) fn spawn(
    runtime: Runtime,
    description: Description,
    start: Start,
    lock: Option<BorrowedFd>,
) -> Result<Starting> {
    let label = runtime.store.root().join(&description.id);
    let job = SupervisorJob {
        policy: runtime.policy_source(),
        runtime,
        description,
        start,
    };
    job.spawn(&label.to_string_lossy(), Given::default(), lock.as_slice())
}

/// Returns once the sandbox takes commands. `description` has what the caller asks for, and `pool` is the folder of
/// the pool that it is claimed from.
pub fn create(
    runtime: &Runtime,
    policy: &Policy,
    options: &Options,
    description: Description,
    pool: Option<&Path>,
) -> Result<()> {
    match options.is_throwaway {
        true => crate::home::sweep(&runtime.store),
        false => _ = sweep::stopped(&runtime.store, None),
    }
    let image = options.obtain_image(policy, &description.id)?;
    let origin = Origin::of(options, image.as_ref())?;
    let start = Start::New {
        stored: Stored::new(runtime, options, origin, &description)?.into(),
        layers: image
            .as_ref()
            .map(|it| it.contents.layers.clone())
            .unwrap_or_default(),
        image: image.as_ref().map(|it| it.folder.clone().into()),
        pool: pool.map(Into::into),
    };
    let lock = image.as_ref().map(|it| it.lock.as_fd());
    spawn(runtime.clone(), description, start, lock)?
        .ready()?
        .release();
    Ok(())
}

/// For a visit that only reads, it is started whatever stands in the way of a command.
pub(crate) fn again(visit: Visit, kept: &Kept, stored: &Stored) -> Result<()> {
    let start = |is_read_only| {
        let runtime = stored.runtime(&visit.runtime.store, visit.runtime.policy_file.clone());
        let values = stored
            .placeholders
            .iter()
            .flat_map(|(name, _)| environment::needed(name, visit.callers));
        let description = Description {
            is_read_only,
            ..Description::new(&kept.name)
        };
        spawn(runtime, description, Start::Again(values.collect()), None)?
            .ready()?
            .release();
        Ok(())
    };
    let started: Result<()> = match start(false) {
        Err(error) if visit.only_reads && !kept::is_taken(&error) => start(true),
        started => started,
    };
    started.with_context(|| format!("start the stopped sandbox {}", kept.name))
}
