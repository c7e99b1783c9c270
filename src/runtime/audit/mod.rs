//! The audit log: one line of JSON for each decision. It never holds an argument or an
//! environment value, since those hold secrets.

mod file;
mod name;
mod summary;

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Serialize, Serializer};
use serde_json::Value;

pub use file::each_line;
pub use name::{Pod, docker_name};
pub use summary::{HostIds, Isolation, Summary};

use crate::store::Record;
use crate::store::format::Change;
use base::error::{Context, Error, Result};
use base::mirror::Mirror;
use base::{log, text};
use bundle::Resources;
use egress::tally::{Destination, SecretUse};
use linux::host;
use policy::{AuditLog, BackendKind, Changes, Confined, Tier};

const VERSION: u32 = 1;
const SYSTEM_LOG: &str = "/var/log/stockade/audit.jsonl";

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Event {
    Create,
    Claim,
    Exec,
    Update,
    #[default]
    Refusal,
    Failure,
    Reclaim,
    Stop,
    Egress,
    Delete,
}

#[derive(Debug, Default, Serialize)]
pub struct Entry<'a> {
    version: u32,
    #[serde(serialize_with = "now")]
    time: (),
    event: Event,
    id: &'a str,
    /// Unknown for a refusal that came before the choice of tier.
    pub tier: Option<Tier>,
    pub backend: Option<BackendKind>,
    #[serde(skip_serializing_if = "Option::is_none")]
    raised_from: Option<Tier>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub profile: Option<String>,
    /// Unknown for a refusal that came before the bundle was confined.
    layers: Option<Summary>,
    changes: Vec<Change>,
    relaxations: &'a [String],
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    warnings: &'a [String],
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod: Option<Pod>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// The container whose guest this one runs in.
    #[serde(skip_serializing_if = "Option::is_none")]
    sandbox: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    resources: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exit_status: Option<u8>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub oom_killed: Option<bool>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub hit_process_cap: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub destinations: Vec<Destination>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub secrets: Vec<SecretUse>,
}

/// Where the log is, or `None` if it is off.
pub fn path(setting: &AuditLog) -> Option<PathBuf> {
    match setting {
        AuditLog::Off => None,
        AuditLog::File(path) => Some(path.clone()),
        AuditLog::Default => {
            let own = host::xdg_folder("XDG_STATE_HOME", Some(".local/state"));
            Some(own.map_or(SYSTEM_LOG.into(), |folder| folder.join("audit.jsonl")))
        }
    }
}

/// Refuses a confined tier unless the log has room for a line. It makes the log if need be.
pub fn reserve(tier: Tier, log: Option<&Path>) -> Result<()> {
    demand(tier, log, file::reserve)
}

/// Like [`reserve`], as far as that can be told without making anything.
pub fn foresee(tier: Tier, log: Option<&Path>) -> Result<()> {
    demand(tier, log, file::foresee)
}

fn demand(tier: Tier, log: Option<&Path>, act: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    if tier == Tier::Trusted {
        return Ok(());
    }
    attempt(log, act).map_err(|error| {
        let fix = "Make it writable, or set audit_log in the policy.";
        Error::refused(tier, format!("runs nothing unrecorded: {error}"), fix)
    })
}

fn attempt(log: Option<&Path>, act: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    log.map_or(Ok(()), |path| {
        act(path).with_context(|| format!("write the audit log {}", path.display()))
    })
}

impl<'a> Entry<'a> {
    pub fn new(event: Event, id: &'a str) -> Self {
        Self {
            version: VERSION,
            event,
            id,
            ..Self::default()
        }
    }

    pub fn about(event: Event, record: &'a Record) -> Self {
        let choice = record.choice();
        Self {
            tier: Some(choice.tier),
            backend: Some(choice.backend),
            raised_from: choice.raised_from,
            profile: choice.profile.clone(),
            layers: Summary::of(&record.confined),
            relaxations: &record.decision().relaxations,
            pod: Pod::of(record.spec()),
            sandbox: choice.guest_owner.as_deref(),
            name: matches!(event, Event::Create | Event::Refusal | Event::Failure)
                .then(|| docker_name(&record.id, record.spec()))
                .flatten(),
            ..Self::new(event, &record.id)
        }
    }

    /// Shows the layers as they are in `confined`, and lists `changes`.
    pub fn showing(mut self, confined: &Confined, changes: &Changes) -> Self {
        (self.layers, self.changes) = (Summary::of(confined), Mirror::of(&changes.0));
        self
    }

    /// Such lines can be many, so they don't repeat the confinement.
    pub fn reaching(self, destinations: Vec<Destination>) -> Self {
        Self {
            destinations,
            layers: None,
            relaxations: &[],
            ..self
        }
    }

    pub fn warning(self, warnings: &'a [String]) -> Self {
        Self { warnings, ..self }
    }

    /// Adds the limits that an update sets.
    pub fn setting(mut self, changes: &Resources) -> Result<Self> {
        let mut set = serde_json::to_value(changes.limits())?;
        keep_what_is_set(&mut set);
        self.resources = Some(set);
        Ok(self)
    }

    /// For what must not happen unrecorded: in a confined tier, a failure is a refusal.
    pub fn require(&self, log: Option<&Path>) -> Result<()> {
        if let Some(tier) = self.tier.filter(|&tier| tier > Tier::Trusted) {
            return demand(tier, log, |path| self.append(path));
        }
        self.note(log);
        Ok(())
    }

    /// For what goes ahead whether or not it can be recorded.
    pub fn note(&self, log: Option<&Path>) {
        attempt(log, |path| self.append(path)).unwrap_or_else(log::warn);
    }

    /// Records `error` as the reason, if it is a refusal. Other failures are not decisions.
    pub fn note_if_refused(mut self, error: &Error, log: Option<&Path>) {
        if error.is_refusal() {
            self.reason = Some(error.to_string());
            // The refusal itself is what the caller has to see, and it may be about this log.
            attempt(log, |path| self.append(path)).unwrap_or_else(log::debug);
        }
    }

    fn append(&self, path: &Path) -> Result<()> {
        let mut line = text::printable_json(serde_json::to_string(self)?);
        line.push('\n');
        file::append(path, line.as_bytes())
    }
}

/// A line's time is when it is written, so that the log is in order.
fn now<S: Serializer>((): &(), out: S) -> Result<S::Ok, S::Error> {
    out.collect_str(&humantime::format_rfc3339_micros(SystemTime::now()))
}

/// Returns whether anything is left.
fn keep_what_is_set(value: &mut Value) -> bool {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| keep_what_is_set(field));
            !fields.is_empty()
        }
        Value::Array(items) => !items.is_empty(),
        Value::String(text) => !text.is_empty(),
        other => !other.is_null(),
    }
}
