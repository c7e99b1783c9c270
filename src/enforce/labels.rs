//! AppArmor profiles and SELinux labels. They take effect at the next `execve`.

use std::fs;
use std::path::Path;

use super::procfs::Procfs;
use crate::error::{Context, Result, ensure};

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

    pub fn apply(&self, procfs: &Procfs) -> Result<()> {
        if !self.apparmor.is_empty() {
            procfs
                .write(
                    "thread-self/attr/apparmor/exec",
                    &format!("exec {}", self.apparmor),
                )
                .with_context(|| format!("apply the AppArmor profile {:?}", self.apparmor))?;
        }
        if !self.selinux.is_empty() {
            procfs
                .write("thread-self/attr/exec", &self.selinux)
                .with_context(|| format!("apply the SELinux label {:?}", self.selinux))?;
        }
        Ok(())
    }
}
