//! Compares a container's record with what the kernel reports now.

mod confinement;
mod limits;
mod mounts;
mod process;
pub(super) mod roots;

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Serialize;

use self::process::Census;
use base::error::{Cause, Result, bail};
use policy::{BackendKind, Tier};
use runtime::audit::Pod;
use runtime::container::{self, Status};
use runtime::store::{Container, Store};

/// An exec or an update that is under way looks like drift for a moment. Real drift outlasts these pauses.
const RETRY_PAUSES: [Duration; 2] = [Duration::from_millis(100), Duration::from_millis(400)];

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Finding {
    Verified,
    Drifted,
    /// The kernel does not report it, so there is only the record's word.
    Recorded,
}

#[derive(Serialize)]
pub struct Check {
    pub name: String,
    pub result: Finding,
    pub recorded: String,
    /// What the kernel reports instead.
    pub found: Option<String>,
}

impl Check {
    /// `differences` are what the kernel reports against the record.
    fn new(
        name: impl Into<String>,
        recorded: impl ToString,
        differences: impl IntoIterator<Item = String>,
    ) -> Self {
        const SHOWN: usize = 8;
        let mut differences: Vec<String> = differences.into_iter().collect();
        if differences.len() > SHOWN {
            let more = differences.split_off(SHOWN).len();
            differences.push(format!("and {more} more"));
        }
        let found = (!differences.is_empty()).then(|| differences.join("; "));
        Self {
            name: name.into(),
            result: found
                .as_ref()
                .map_or(Finding::Verified, |_| Finding::Drifted),
            recorded: recorded.to_string(),
            found,
        }
    }

    fn recorded(name: impl Into<String>, recorded: impl ToString) -> Self {
        Self {
            result: Finding::Recorded,
            ..Self::new(name, recorded, [])
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Verified,
    Drifted,
    /// It has no process to look at: it has stopped, or is still being created.
    Inactive,
    /// Another runtime's.
    Foreign,
    #[default]
    Unreadable,
}

#[derive(Default, Serialize)]
pub struct Verification {
    pub id: String,
    pub root: PathBuf,
    pub result: Verdict,
    pub tier: Option<Tier>,
    pub backend: Option<BackendKind>,
    pub profile: Option<String>,
    pub status: Option<Status>,
    /// Docker's name for it.
    pub name: Option<String>,
    pub pod: Option<Pod>,
    pub checks: Vec<Check>,
    pub error: Option<String>,
}

#[derive(Serialize)]
pub struct Survey {
    /// The state folders that exist.
    pub roots: Vec<PathBuf>,
    pub containers: Vec<Verification>,
}

/// Unless `only_here`, a container that is not in `store` is looked for in the engines' state
/// folders, also by the start of its id.
pub fn one(store: &Store, id: &str, only_here: bool) -> Result<Verification> {
    let mut found = Vec::new();
    if store.folder(id)?.is_some() {
        found.push((store.clone(), id.to_owned()));
    } else if !only_here {
        for store in roots::all(store) {
            let ids = store.ids().unwrap_or_default().into_iter();
            let matching = ids.filter(|it| it.starts_with(id));
            found.extend(matching.map(|it| (store.clone(), it)));
        }
        if found.iter().any(|(_, it)| it == id) {
            found.retain(|(_, it)| it == id);
        }
    }
    if let count @ 2.. = found.len() {
        bail!("{count} containers match {id}: give more of the id, or --root");
    }
    let verify = |(store, id): (Store, String)| verify(&store, &id, &Census::default());
    let missing = Cause::NoSuchContainer(id.into());
    Ok(found.pop().and_then(verify).ok_or(missing)?)
}

pub fn all(own: &Store) -> Survey {
    let (stores, census) = (roots::all(own), Census::default());
    let in_store = |store: &Store| match store.ids() {
        Ok(ids) => Vec::from_iter(ids.iter().filter_map(|id| verify(store, id, &census))),
        Err(error) => vec![Verification::unreadable(store.root(), "", error)],
    };
    Survey {
        containers: stores.iter().flat_map(in_store).collect(),
        roots: stores.iter().map(|store| store.root().into()).collect(),
    }
}

/// `None` if there is no such container, or no longer.
fn verify(store: &Store, id: &str, census: &Census) -> Option<Verification> {
    let look = |census: &Census| {
        examine(store, id, census)
            .unwrap_or_else(|error| Some(Verification::unreadable(store.root(), id, error)))
    };
    let mut seen = look(census)?;
    for pause in RETRY_PAUSES {
        if seen.has_failed() {
            std::thread::sleep(pause);
            seen = look(&Census::default())?;
        }
    }
    Some(seen)
}

fn examine(store: &Store, id: &str, census: &Census) -> Result<Option<Verification>> {
    let Some(folder) = store.folder(id)? else {
        return Ok(None);
    };
    if roots::is_foreign(&folder)? {
        return Ok(Some(Verification::new(store.root(), id, Verdict::Foreign)));
    }
    let Some(container) = Container::load(folder)? else {
        return Ok(None);
    };
    let (status, init) = container::status(&container)?;
    let checks = match init.filter(|_| status != Status::Creating) {
        Some(init) => confinement::checks(store, &container, status, init.pid, census)?,
        None => Vec::new(),
    };
    let result = match &checks[..] {
        [] => Verdict::Inactive,
        _ if checks.iter().any(|check| check.result == Finding::Drifted) => Verdict::Drifted,
        _ => Verdict::Verified,
    };
    let record = &container.record;
    Ok(Some(Verification {
        tier: Some(record.choice().tier),
        backend: Some(record.choice().backend),
        profile: record.choice().profile.clone(),
        status: Some(status),
        name: runtime::audit::docker_name(id, record.spec()),
        pod: Pod::of(record.spec()),
        checks,
        ..Verification::new(store.root(), id, result)
    }))
}

impl Verification {
    pub fn has_failed(&self) -> bool {
        matches!(self.result, Verdict::Drifted | Verdict::Unreadable)
    }

    fn new(root: &Path, id: &str, result: Verdict) -> Self {
        Self {
            id: id.into(),
            root: root.into(),
            result,
            ..Self::default()
        }
    }

    fn unreadable(root: &Path, id: &str, error: impl ToString) -> Self {
        Self {
            error: Some(error.to_string()),
            ..Self::new(root, id, Verdict::Unreadable)
        }
    }
}
