//! The audit log: one line of JSON for each decision. It never holds an argument or an
//! environment value, since those hold secrets.

use std::collections::BTreeMap;
use std::fs::{self, File, OpenOptions};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::Serialize;

use crate::error::{Context, Error, Result, ensure};
use crate::policy::{AuditLog, BackendKind, Change, Policy, Tier};
use crate::store::Record;
use crate::{host, log};

const FORMAT: u32 = 1;
const SYSTEM_LOG: &str = "/var/log/stockade/audit.jsonl";

#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Event {
    Create,
    Exec,
    Update,
    Refusal,
    Delete,
}

#[derive(Debug, Serialize)]
pub struct Entry<'a> {
    format: u32,
    time: String,
    event: Event,
    id: &'a str,
    /// Unknown for a refusal that came before the choice of tier.
    pub tier: Option<Tier>,
    pub backend: Option<BackendKind>,
    pub changes: &'a [Change],
    relaxations: &'a [String],
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod: Option<Pod<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exit_status: Option<u8>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub oom_killed: Option<bool>,
}

/// Who a container is to Kubernetes, as its annotations claim.
#[derive(Debug, Serialize)]
pub struct Pod<'a> {
    name: &'a str,
    namespace: Option<&'a str>,
    uid: Option<&'a str>,
    container: Option<&'a str>,
}

impl<'a> Pod<'a> {
    pub fn of(annotations: &'a BTreeMap<String, String>) -> Option<Self> {
        let get = |key: &str| annotations.get(key).map(String::as_str);
        Some(Self {
            name: get("io.kubernetes.cri.sandbox-name")?,
            namespace: get("io.kubernetes.cri.sandbox-namespace"),
            uid: get("io.kubernetes.cri.sandbox-uid"),
            container: get("io.kubernetes.cri.container-name"),
        })
    }
}

/// Where the policy has the log, or `None` if it is off.
pub fn path(policy: &Policy) -> Option<PathBuf> {
    match &policy.audit_log {
        AuditLog::Off => None,
        AuditLog::File(path) => Some(path.clone()),
        AuditLog::Default => {
            let own = host::xdg_folder("XDG_STATE_HOME", Some(".local/state"));
            Some(own.map_or(SYSTEM_LOG.into(), |folder| folder.join("audit.jsonl")))
        }
    }
}

impl<'a> Entry<'a> {
    pub fn new(event: Event, id: &'a str) -> Self {
        Self {
            format: FORMAT,
            time: humantime::format_rfc3339_micros(SystemTime::now()).to_string(),
            event,
            id,
            tier: None,
            backend: None,
            changes: &[],
            relaxations: &[],
            pod: None,
            reason: None,
            exit_status: None,
            oom_killed: None,
        }
    }

    pub fn about(event: Event, record: &'a Record) -> Self {
        Self {
            tier: Some(record.decision.choice.tier),
            backend: Some(record.decision.choice.backend),
            relaxations: &record.decision.relaxations,
            pod: Pod::of(&record.spec.annotations),
            ..Self::new(event, &record.id)
        }
    }

    /// For what must not happen unrecorded: in a confined tier, a failure is a refusal.
    pub fn require(&self, log: Option<&Path>) -> Result<()> {
        match self.tier.filter(|&tier| tier > Tier::Trusted) {
            Some(tier) => self.append(log).map_err(|error| {
                let fix = "Make it writable, or set audit_log in the policy.";
                Error::refused(tier, format!("runs nothing unrecorded: {error}"), fix)
            }),
            None => {
                self.note(log);
                Ok(())
            }
        }
    }

    /// For what goes ahead whether or not it can be recorded.
    pub fn note(&self, log: Option<&Path>) {
        if let Err(error) = self.append(log) {
            log::warn(error);
        }
    }

    /// The file is opened for each line, so it can be rotated at any time. A single appending write
    /// keeps the lines of concurrent runtimes apart.
    fn append(&self, log: Option<&Path>) -> Result<()> {
        let Some(path) = log else { return Ok(()) };
        let append = || -> Result<()> {
            let mut line = serde_json::to_vec(self)?;
            line.push(b'\n');
            let written = open(path)?.write(&line)?;
            ensure!(written == line.len(), "no space left on device");
            Ok(())
        };
        append().with_context(|| format!("write the audit log {}", path.display()))
    }
}

fn open(path: &Path) -> std::io::Result<File> {
    // Without O_NONBLOCK, a FIFO with no reader would hang every start.
    let open = || {
        OpenOptions::new()
            .append(true)
            .create(true)
            .mode(0o600)
            .custom_flags(libc::O_NONBLOCK)
            .open(path)
    };
    open().or_else(|error| match (error.kind(), path.parent()) {
        (ErrorKind::NotFound, Some(folder)) => fs::create_dir_all(folder).and_then(|()| open()),
        _ => Err(error),
    })
}
