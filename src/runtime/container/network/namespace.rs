//! Working in a container's network namespace, and locking one that several containers join.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use nix::fcntl::{FcntlArg, fcntl};
use nix::unistd::Pid;
use rustix::process::geteuid;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::store::Container;
use base::error::{Context, Result};
use base::process::{Channel, Given, helpers};
use bundle::NamespaceKind::{Network, User};
use linux::enforce::namespaces::{self, Handle};
use linux::host;

/// An empty file. The lock of a network namespace is the byte whose offset is the namespace's inode. The
/// namespace itself can't be the lock, because every process in it can open it.
pub const LOCK_FILE: &str = "/run/stockade-networks";

/// A container's network namespace, and for an ordinary user the user namespace that leads into it.
pub struct Namespace {
    pub network: Handle,
    pub user: Option<Handle>,
}

impl Namespace {
    /// `handed` are the namespaces that the process has sent, because nobody may open them while it waits at its gate.
    pub fn of(container: &Container, mut handed: Vec<Handle>) -> Result<Self> {
        if handed.is_empty() {
            let kinds: &[_] = match geteuid().is_root() {
                true => &[Network],
                false => &[Network, User],
            };
            handed = namespaces::open_of(&container.expect_running()?, kinds)?;
        }
        let mut take = |kind| handed.extract_if(.., |it| it.kind == kind).next();
        let network = take(Network).context("the container is in the host's network namespace")?;
        let user = take(User);
        Ok(Self { network, user })
    }

    pub fn at(path: &Path) -> Result<Self> {
        let (network, user) = (Handle::open(Network, path)?, None);
        Ok(Self { network, user })
    }

    pub fn visit<T: Serialize + DeserializeOwned>(
        &self,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        self.inside(|_| work()).map(|(result, _)| result)
    }

    /// Does `work` inside, and returns its result with the descriptors that it made.
    pub fn inside<T>(
        &self,
        work: impl FnOnce(&mut Vec<OwnedFd>) -> Result<T>,
    ) -> Result<(T, Vec<OwnedFd>)>
    where
        T: Serialize + DeserializeOwned,
    {
        let mut made = Vec::new();
        if self.user.is_none() && !host::is_rootless() {
            return self.network.visit(|| work(&mut made)).map(|it| (it, made));
        }
        // Only the host's root has a way back.
        let work_inside = |channel: &Channel| {
            for handle in self.user.iter().chain([&self.network]) {
                namespaces::join(std::slice::from_ref(handle))?;
            }
            let mut made = Vec::new();
            let result = work(&mut made)?;
            for fd in &made {
                channel.tell(None::<[T; 1]>, Some(fd.as_fd()))?;
            }
            channel.tell(Some([result]), None)
        };
        let life = |channel: Channel| channel.conclude(work_inside(&channel)).map(|()| 0);
        let (errand, mut result) = (helpers::ERRAND.fork(Given::default(), life)?, None);
        errand.finish(|it: Option<[T; 1]>, fd, _| {
            made.extend(fd);
            result = it;
            Ok(None)
        })?;
        let [result] = result.context("the helper process gave no result")?;
        Ok((result, made))
    }
}

/// Who is in the network that a container gets.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Occupancy {
    /// The namespace is made for the container.
    New,
    /// The namespace exists, and no process is in it.
    Vacant,
    /// This process is in it, and perhaps others.
    InUse(Pid),
}

/// While it is held, no other container decides about the same namespace, from any state folder.
pub(super) struct Locked {
    pub namespace: Namespace,
    pub occupancy: Occupancy,
    /// The lock is this process's alone, so no child keeps it.
    _lock: File,
}

impl Locked {
    pub fn take(container: &Container, path: &Path) -> Result<Self> {
        let namespace = Namespace::at(path)?;
        let file = lock_file(container)?;
        let inode = namespace.network.inode()?;
        let range = libc::flock {
            l_type: libc::F_WRLCK as _,
            l_whence: libc::SEEK_SET as _,
            l_start: inode as _,
            l_len: 1,
            l_pid: 0,
        };
        let lock = || -> Result<File> {
            let mut options = File::options();
            let lock = options.create(true).append(true).mode(0o600).open(&file)?;
            fcntl(&lock, FcntlArg::F_SETLKW(&range))?;
            Ok(lock)
        };
        let _lock = lock().with_context(|| format!("lock {}", file.display()))?;
        let named = namespaces::pid_in(path).map(Pid::from_raw);
        let user = match named.filter(|&pid| namespaces::inode_of(pid, Network) == Some(inode)) {
            None => namespaces::user_of(Network, inode)?,
            named => named,
        };
        Ok(Self {
            namespace,
            occupancy: user.map_or(Occupancy::Vacant, Occupancy::InUse),
            _lock,
        })
    }
}

fn lock_file(container: &Container) -> Result<PathBuf> {
    Ok(match host::xdg_folder("XDG_RUNTIME_DIR", None) {
        Some(own) => own.with_file_name("stockade-networks"),
        None if geteuid().is_root() => LOCK_FILE.into(),
        // No container's id has this character.
        None => container.store()?.root().join("@networks"),
    })
}
