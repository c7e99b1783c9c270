//! A container's status, derived each time from what the kernel says.

use std::collections::BTreeMap;
use std::fmt;
use std::os::fd::AsFd;
use std::path::PathBuf;

use serde::Serialize;

use crate::backend;
use crate::store::Container;
use base::error::Result;
use base::gate::{Gate, Starter};
use base::process::Running;
use bundle::OCI_VERSION;
use policy::TIER_ANNOTATION;

pub const PROFILE_ANNOTATION: &str = "dev.stockade.profile";
const BACKEND_ANNOTATION: &str = "dev.stockade.backend";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Creating,
    Created,
    Running,
    Paused,
    Stopped,
}

impl fmt::Display for Status {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(&format!("{self:?}").to_lowercase())
    }
}

/// The status, and the first process while it lives.
pub fn status(container: &Container) -> Result<(Status, Option<Running>)> {
    let folder = &container.folder;
    let Some(init) = folder.init()? else {
        return Ok(match folder.is_busy() {
            true => (Status::Creating, None),
            false => (Status::Stopped, None),
        });
    };
    let Some(process) = init.find()? else {
        return Ok((Status::Stopped, None));
    };
    let status = if Gate::is_pending(folder.as_fd()) {
        Status::Creating
    } else if backend::of(&container.record).is_paused(container) {
        Status::Paused
    } else if Starter::in_folder(folder.as_fd())?.is_some() {
        Status::Created
    } else {
        Status::Running
    };
    Ok((status, Some(process)))
}

/// What `state` and `list` print: the specification's state, with runc's additions.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct State {
    oci_version: String,
    pub id: String,
    pub pid: i32,
    pub status: Status,
    pub bundle: PathBuf,
    rootfs: PathBuf,
    pub created: String,
    pub annotations: BTreeMap<String, String>,
    pub owner: String,
}

impl State {
    pub fn of(container: &Container) -> Result<Self> {
        let (status, process) = status(container)?;
        let record = &container.record;
        let (spec, choice) = (record.spec(), record.choice());
        let mut annotations = spec.annotations.clone();
        annotations.insert(TIER_ANNOTATION.into(), choice.tier.to_string());
        annotations.insert(BACKEND_ANNOTATION.into(), choice.backend.to_string());
        // A bundle can carry this annotation, where it means nothing.
        match choice.profile.clone() {
            Some(name) => annotations.insert(PROFILE_ANNOTATION.into(), name),
            None => annotations.remove(PROFILE_ANNOTATION),
        };
        let time = humantime::format_rfc3339_nanos(record.created);
        let mut created = String::new();
        // A damaged record may hold a time that has no such spelling.
        let _ = fmt::write(&mut created, format_args!("{time}"));
        let oci_version = Some(spec.oci_version.as_str()).filter(|it| !it.is_empty());
        Ok(Self {
            oci_version: oci_version.unwrap_or(OCI_VERSION).into(),
            id: record.id.clone(),
            pid: process.map_or(0, |process| process.pid.as_raw()),
            status,
            bundle: record.bundle.clone(),
            rootfs: spec.root.path.clone(),
            created,
            annotations,
            owner: String::new(),
        })
    }
}
