//! `sandbox list`.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;

use crate::format::{Base, Port, Shown};
use crate::kept::{KIND, Kept};
use crate::{Home, NEVER, sweep};
use base::error::Result;
use base::log;
use base::mirror::Mirror;
use policy::{BackendKind, Tier};
use runtime::container::{self, Status};
use runtime::store::{Record, Store};

/// A row, under the names that its JSON has.
#[derive(Serialize)]
pub struct Summary {
    version: u32,
    pub name: String,
    id: String,
    /// `running`, `paused` or `stopped`.
    pub status: &'static str,
    pub tier: Tier,
    pub backend: BackendKind,
    pub profile: Option<String>,
    pub image: Option<String>,
    root: Option<String>,
    workdir: String,
    pub idle_seconds: u64,
    idle_timeout_seconds: Option<f64>,
    pub ports: Vec<Port>,
}

impl Shown {
    pub(crate) fn of(record: &Record, root: Option<String>) -> Self {
        let (choice, process) = (record.choice(), record.spec().process.as_ref());
        Self {
            tier: choice.tier,
            backend: choice.backend,
            profile: choice.profile.clone(),
            root,
            workdir: process.map(|it| it.cwd.clone()).unwrap_or_default(),
        }
    }
}

impl Summary {
    fn stopped(name: &str, shown: Shown, idle: Duration, timeout: Option<Duration>) -> Self {
        Self {
            version: 1,
            name: name.into(),
            id: name.into(),
            status: "stopped",
            tier: shown.tier,
            backend: shown.backend,
            profile: shown.profile,
            image: None,
            root: shown.root,
            workdir: shown.workdir,
            idle_seconds: idle.as_secs(),
            idle_timeout_seconds: timeout.filter(|&it| it != NEVER).map(|it| it.as_secs_f64()),
            ports: Vec::new(),
        }
    }

    fn of_kept(kept: &Kept) -> Option<Self> {
        let stored = kept.stored().map_err(log::warn).ok()??;
        let mut summary = Self::stopped(
            &kept.name,
            stored.shown?,
            kept.idle_time(),
            stored.idle_timeout,
        );
        if let Base::Image(image) = stored.options.back().base {
            summary.image = Some(image);
        }
        Some(Self {
            ports: stored.ports,
            ..summary
        })
    }

    /// `None` if it waits in a pool, or runs only to be read.
    fn of_running(home: &Home) -> Option<Self> {
        let description = home.description().map_err(log::warn).ok()?;
        let it = description.filter(|it| it.pool.is_none() && !it.is_read_only)?;
        let container = home.store.find(&it.id).ok()??;
        let mut shown = Shown::of(&container.record, it.disk);
        shown.workdir = it
            .cwd
            .map_or(shown.workdir, |it| it.to_string_lossy().into());
        // Release 0.1 has that time in the running sandbox's folder.
        let earlier = || {
            home.folder
                .path()
                .join("activity")
                .metadata()
                .ok()?
                .modified()
                .ok()?
                .elapsed()
                .ok()
        };
        let idle = Kept::find(&home.store, &it.name)
            .ok()?
            .map(|it| it.idle_time())
            .or_else(earlier);
        Some(Self {
            status: match container::status(&container) {
                Ok((Status::Paused, _)) => "paused",
                _ => "running",
            },
            id: it.id,
            image: it.image,
            ports: it.ports,
            ..Self::stopped(&it.name, shown, idle.unwrap_or_default(), it.idle_timeout)
        })
    }
}

/// In the order of their names.
pub fn list(store: &Store) -> Result<Vec<Summary>> {
    sweep::stopped(store, None);
    let running =
        |id: &String| Summary::of_running(&Home::find(store, id).map_err(log::warn).ok()??);
    let (stopped, ids) = (
        Kept::all(store)?.filter_map(|it| Summary::of_kept(&it)),
        store.side_folders(KIND)?,
    );
    let all = stopped.chain(ids.iter().filter_map(running));
    Ok(BTreeMap::from_iter(all.map(|it| (it.name.clone(), it)))
        .into_values()
        .collect())
}
