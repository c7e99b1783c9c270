//! Working in a container's network namespace, and taking turns at one that several containers join.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use nix::fcntl::{FcntlArg, fcntl};
use nix::unistd::Pid;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::store::Container;
use base::error::{Context, Result};
use base::process::{Channel, Given, helpers};
use bundle::NamespaceKind::{Network, User};
use linux::enforce::namespaces::{self, Handle};
use linux::host;

/// An empty file, in which each network namespace has the byte at the number of its inode. The namespace itself
/// can't be the lock, because every process in it can open that.
pub const TURNS: &str = "/run/stockade-networks";

/// A container's network namespace, and for an ordinary user the user namespace that leads into it.
pub struct Namespace {
    pub network: Handle,
    pub user: Option<Handle>,
}

impl Namespace {
    /// `handed` are those that the process gave its maker, who may not open them while it waits at its gate.
    pub fn of(container: &Container, mut handed: Vec<Handle>) -> Result<Self> {
        if handed.is_empty() {
            let kinds: &[_] = if nix::unistd::geteuid().is_root() {
                &[Network]
            } else {
                &[Network, User]
            };
            handed = namespaces::open_of(&container.expect_running()?, kinds)?;
        }
        let mut take = |kind| handed.extract_if(.., |it| it.kind == kind).next();
        let network = take(Network).context("the container is in the host's network namespace")?;
        Ok(Self {
            network,
            user: take(User),
        })
    }

    pub fn at(path: &Path) -> Result<Self> {
        let network = Handle::open(Network, path)?;
        Ok(Self {
            network,
            user: None,
        })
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
        let life = |channel: Channel| {
            let mut made = Vec::new();
            let entered = self
                .user
                .iter()
                .chain([&self.network])
                .try_for_each(|it| namespaces::join(std::slice::from_ref(it)));
            let told = entered.and_then(|()| work(&mut made)).and_then(|result| {
                made.iter()
                    .try_for_each(|fd| channel.tell(None::<[T; 1]>, Some(fd.as_fd())))?;
                channel.tell(Some([result]), None)
            });
            channel.conclude(told).map(|()| 0)
        };
        let mut result = None;
        helpers::ERRAND
            .fork(Given::default(), life)?
            .finish(|it: Option<[T; 1]>, fd, _| {
                made.extend(fd);
                result = it;
                Ok(None)
            })?;
        result
            .map(|[it]| (it, made))
            .context("the helper process gave no result")
    }
}

/// While it is held, no other container decides about the same namespace, from any state folder.
pub(super) struct Turn {
    pub namespace: Namespace,
    /// The process through which the bundle names it, if it does.
    named: Option<Pid>,
    /// The lock is this process's alone, so no child keeps it.
    _lock: File,
}

impl Turn {
    pub fn take(container: &Container, path: &Path) -> Result<Self> {
        let (namespace, turns) = (Namespace::at(path)?, turns(container)?);
        let range = libc::flock {
            l_type: libc::F_WRLCK as _,
            l_whence: libc::SEEK_SET as _,
            l_start: namespace.network.inode()? as _,
            l_len: 1,
            l_pid: 0,
        };
        let lock = || -> Result<File> {
            let mut options = File::options();
            let file = options.create(true).append(true).mode(0o600).open(&turns)?;
            fcntl(&file, FcntlArg::F_SETLKW(&range))?;
            Ok(file)
        };
        Ok(Self {
            _lock: lock().with_context(|| format!("lock {}", turns.display()))?,
            named: namespaces::pid_in(path).map(Pid::from_raw),
            namespace,
        })
    }

    /// A process that is in the namespace.
    pub fn user(&self) -> Result<Option<Pid>> {
        let inode = self.namespace.network.inode()?;
        match self
            .named
            .filter(|&pid| namespaces::inode_of(pid, Network) == Some(inode))
        {
            None => namespaces::user_of(Network, inode),
            named => Ok(named),
        }
    }
}

fn turns(container: &Container) -> Result<PathBuf> {
    Ok(match host::xdg_folder("XDG_RUNTIME_DIR", None) {
        Some(own) => own.with_file_name("stockade-networks"),
        None if nix::unistd::geteuid().is_root() => TURNS.into(),
        // No container's id has this character.
        None => container.store()?.root().join("@networks"),
    })
}
