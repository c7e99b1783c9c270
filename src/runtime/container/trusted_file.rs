//! Reads the files in which the operator says what the tiers mean.

use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{Mode, OFlags};

use super::Runtime;
use crate::audit::{self, Entry, Event, Pod};
use base::error::{Cause, Context, Result, bail, ensure};
use base::fd;
use base::input::{self, MIB};
use bundle::Spec;
use linux::host;
use linux::network::node;
use policy::{AuditLog, DEFAULT_PATH, Policy};
use seccomp::Profile;

/// How a user namespace shows an owner that it does not map, such as the host's root.
const OVERFLOW_UID: u32 = 65534;

const IRREGULAR: &str = "it is not a regular file";

impl Runtime {
    pub fn policy_path(&self) -> &Path {
        self.policy_file
            .as_ref()
            .map_or(DEFAULT_PATH.as_ref(), Path::new)
    }

    /// Like `policy`, for a container that is about to be made: a refusal is recorded.
    pub fn policy_for(&self, id: &str, spec: &Spec) -> Result<Policy> {
        self.policy().inspect_err(|error| {
            let mut entry = Entry::new(Event::Refusal, id);
            (entry.pod, entry.name) = (Pod::of(spec), audit::docker_name(id, spec));
            entry.note_if_refused(error, audit::path(&self.audit_log()).as_deref());
        })
    }

    pub fn audit_log(&self) -> AuditLog {
        match self.policy() {
            Ok(policy) => policy.node.audit_log,
            Err(_) => self.salvage_audit_log().unwrap_or(AuditLog::Default),
        }
    }

    /// A policy with a mistake elsewhere still says where the log is. One that others can write
    /// has no say.
    fn salvage_audit_log(&self) -> Option<AuditLog> {
        let text = self.policy_text().ok()?;
        let lines = text.lines().map(str::trim_start);
        let mut top_level = lines.take_while(|line| !line.starts_with('['));
        let line = top_level.find(|line| line.starts_with("audit_log"))?;
        Some(Policy::parse(line, self.policy_path()).ok()?.node.audit_log)
    }

    /// A planted link could lead `--policy` to a looser file of root's. No workload can write near the default one.
    fn policy_text(&self) -> Result<String> {
        let path = self.policy_path();
        if self.policy_file.is_none() {
            return read(path);
        }
        let flags = OFlags::RDONLY | OFlags::NONBLOCK;
        match fd::open_following(path, flags, Mode::empty(), fd::Links::Roots) {
            Ok(file) => read_file(file.into()),
            // Its real path would be of no use either.
            Err(_) if path.metadata().is_ok_and(|it| !it.is_file()) => bail!("{IRREGULAR}"),
            Err(error) => Err(error),
        }
    }

    pub fn policy(&self) -> Result<Policy> {
        self.policy_of(self.policy_source())
    }

    /// The policy's text, or `None` for the default policy.
    pub fn policy_source(&self) -> Result<Option<String>> {
        match self.policy_path().symlink_metadata() {
            // A link that leads nowhere is not the absence of a policy.
            Err(error) if error.kind() == ErrorKind::NotFound && self.policy_file.is_none() => {
                Ok(None)
            }
            _ => self.policy_text().map(Some),
        }
    }

    pub fn policy_of(&self, source: Result<Option<String>>) -> Result<Policy> {
        let path = self.policy_path();
        let load = || match source? {
            None => Ok(Policy::default()),
            Some(text) => Policy::parse_on(&text, &std::path::absolute(path)?, &node::addresses),
        };
        load().map_err(|error| {
            let (problem, fix) = error.problem_and_fix();
            let path = path.display();
            let why = format!("no tier can be enforced with the policy {path}: {problem}");
            let fix = fix.into();
            Cause::Refused { why, fix }.into()
        })
    }
}

/// Changes with the policy, with the seccomp profiles that it names, and with Stockade itself.
pub fn fingerprint(policy: &Policy) -> Result<u64> {
    let (mut hasher, binary) = (DefaultHasher::new(), host::own_binary()?.metadata()?);
    (format!("{policy:?}"), binary.ino(), binary.mtime()).hash(&mut hasher);
    for path in policy.all_tables().flat_map(|it| &it.seccomp_profile) {
        std::fs::read(path).ok().hash(&mut hasher);
    }
    Ok(hasher.finish())
}

pub(super) fn seccomp_profile(path: &Path) -> Result<Profile> {
    read(path)
        .and_then(|text| Profile::parse(&text))
        .with_context(|| format!("seccomp_profile {}", path.display()))
}

pub(super) fn read(path: &Path) -> Result<String> {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    read_file(rustix::fs::open(path, flags, Mode::empty())?.into())
}

fn read_file(file: File) -> Result<String> {
    let facts = file.metadata()?;
    ensure!(facts.is_file(), "{IRREGULAR}");
    let (mode, owner) = (facts.mode() & 0o777, facts.uid());
    ensure!(
        mode & 0o022 == 0,
        "it is writable by others (mode {mode:o}). Run chmod go-w on it"
    );
    let is_ours = owner == 0 || owner == rustix::process::geteuid().as_raw();
    ensure!(
        is_ours || (owner == OVERFLOW_UID && host::in_user_namespace()),
        "it is writable by others, since uid {owner} owns it. Run chown root on it"
    );
    input::read_text(file, MIB)
}
