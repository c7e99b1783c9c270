//! `stop`, `start`, `delete`, `prune` and `publish`.

use std::time::Duration;

use crate::client::{State, retry};
use crate::home::{Call, Notice};
use crate::kept::Kept;
use crate::{Home, Port, Sandbox, Visit, sweep};
use base::error::{Context, Result, bail};
use runtime::store::Store;

/// Ends its processes, and keeps its files. It may be stopped already.
pub fn stop(store: &Store, name: &str) -> Result<()> {
    retry(name, || {
        let home = match State::of(store, name)? {
            State::Running(home) => home,
            State::Stopped(..) => return Ok(Some(())),
            State::Changing => return Ok(None),
        };
        let Some(sandbox) = Sandbox::connect(home)? else {
            return Ok(None);
        };
        match sandbox.ask(&Call::Stop)? {
            Some(Notice::Done(refusal)) => {
                refusal.with_context(|| format!("stop {name}")).map(Some)
            }
            _ => sandbox.home.await_end().map(Some),
        }
    })
}

pub fn start(visit: Visit, name: &str) -> Result<()> {
    Sandbox::reach(visit, name).map(drop)
}

/// Whether the container of this name is a lasting sandbox's, whose supervisor lives.
pub fn is_running(store: &Store, name: &str) -> bool {
    let is_supervised = |it: Home| it.folder.is_busy() && it.is_described();
    Home::find(store, name).is_ok_and(|it| it.is_some_and(is_supervised))
}

/// Ends its processes, and removes its files. It also removes one whose stored files can't be read.
pub fn delete(store: &Store, name: &str) -> Result<()> {
    let mut was_there = false;
    retry(name, || {
        if let Some(home) = Home::find(store, name)? {
            was_there = true;
            home.delete()?;
        }
        let Some(kept) = Kept::find(store, name)? else {
            return was_there
                .then_some(Some(()))
                .ok_or_else(|| crate::kept::missing(name));
        };
        was_there = true;
        kept.folder.take()?.then(|| kept.remove()).transpose()
    })
}

/// Removes the stopped sandboxes that have not been used for `age`, or for the policy's time. Returns their names.
pub fn prune(store: &Store, age: Duration) -> Result<Vec<String>> {
    let pruned = sweep::stopped(store, Some(age));
    files::image::Cache::open()?.tidy(true).map(|()| pruned)
}

pub fn publish(visit: Visit, name: &str, port: Port) -> Result<Port> {
    match Sandbox::reach(visit, name)?.ask(&Call::Publish(port))? {
        Some(Notice::Published(port)) => Ok(port),
        Some(Notice::Done(Err(error))) => Err(error),
        _ => bail!("the sandbox {name} has stopped meanwhile"),
    }
}
