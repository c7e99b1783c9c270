//! AppArmor profiles and SELinux labels. A process's labels take effect at its next `execve`.

use std::fs;
use std::os::fd::AsFd;
use std::path::Path;

use rustix::fs::XattrFlags;

use super::procfs::Procfs;
use base::error::{Context, Result, ensure};

#[derive(Clone, Debug, Default)]
pub struct Labels {
    pub apparmor: String,
    pub selinux: String,
}

pub fn has_apparmor() -> bool {
    fs::read("/sys/module/apparmor/parameters/enabled").is_ok_and(|flag| flag.starts_with(b"Y"))
}

pub fn has_selinux() -> bool {
    Path::new("/sys/fs/selinux/enforce").exists()
}

/// A filesystem's options, with the one that gives all its files an SELinux label.
pub fn in_options(options: &str, label: &str) -> String {
    match (options, label) {
        (_, "") => options.into(),
        ("", _) => format!("context=\"{label}\""),
        _ => format!("{options},context=\"{label}\""),
    }
}

/// Gives one file an SELinux label. As in runc, that means nothing on a host without SELinux.
pub fn relabel(file: impl AsFd, label: &str) -> Result<()> {
    if label.is_empty() || !has_selinux() {
        return Ok(());
    }
    let flags = XattrFlags::empty();
    rustix::fs::fsetxattr(file, "security.selinux", label.as_bytes(), flags)
        .with_context(|| format!("give it the SELinux label {label:?}"))
}

impl Labels {
    /// Fails if the host lacks a module that a label needs. Call it outside the container.
    pub fn check_host(&mut self) -> Result<()> {
        if self.apparmor == "unconfined" && !has_apparmor() {
            self.apparmor.clear();
        }
        let Self { apparmor, selinux } = self;
        ensure!(
            apparmor.is_empty() || has_apparmor(),
            "process.apparmorProfile is {apparmor:?}, but AppArmor is not enabled on this host"
        );
        ensure!(
            selinux.is_empty() || has_selinux(),
            "process.selinuxLabel is {selinux:?}, but SELinux is not enabled on this host"
        );
        Ok(())
    }

    /// For the keyrings that this process makes before its `execve`.
    pub fn apply_to_keys(&self, procfs: &Procfs) -> Result<()> {
        set_attribute(procfs, "keycreate", "", &self.selinux).context("label the session keyring")
    }

    pub fn apply(&self, procfs: &Procfs) -> Result<()> {
        set_attribute(procfs, "apparmor/exec", "exec ", &self.apparmor)
            .with_context(|| format!("apply the AppArmor profile {:?}", self.apparmor))?;
        set_attribute(procfs, "exec", "", &self.selinux)
            .with_context(|| format!("apply the SELinux label {:?}", self.selinux))
    }
}

/// Writes a label, if there is one, to a security attribute of the calling thread.
fn set_attribute(procfs: &Procfs, name: &str, prefix: &str, label: &str) -> Result<()> {
    if label.is_empty() {
        return Ok(());
    }
    let path = format!("thread-self/attr/{name}");
    procfs.write(&path, &format!("{prefix}{label}"))
}
