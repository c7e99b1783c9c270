//! A container's leased ids: its user namespace, and making files in their name.
//!
//! The namespace owns no other. A process enters it last, once its mounts and its network are made, so a
//! capability there counts for its own files and processes, and for nothing else.

use std::os::fd::{AsFd, BorrowedFd};

use nix::sys::prctl;
use nix::unistd::{Gid, Uid, setfsgid, setfsuid};
use rustix::thread;

use super::credentials;
use super::namespaces::{self, Handle, IdMaps};
use base::error::{Context, Result, ensure};
use bundle::IdMapping;
use bundle::lease::COUNT;

pub struct Leased {
    /// The host's id for the container's root.
    pub first: u32,
    namespace: Handle,
}

impl Leased {
    /// The caller must have one thread.
    pub fn open(first: u32) -> Result<Self> {
        let all = vec![IdMapping::new([0, first, COUNT])];
        // The kernel also counts what a namespace uses, such as inotify instances, against its maker.
        let become_maker = || {
            prctl::set_keepcaps(true)?;
            credentials::set_ids(first, first).and_then(|()| raise_permitted())
        };
        let namespace = IdMaps {
            uids: all.clone(),
            gids: all,
        }
        .namespace_after(become_maker);
        Ok(Self {
            first,
            namespace: namespace.context("make the user namespace of its leased ids")?,
        })
    }

    /// Becomes its root, for good.
    pub fn enter(&self) -> Result<()> {
        thread::set_thread_groups(&[]).context("drop the host's groups")?;
        namespaces::join(std::slice::from_ref(&self.namespace))?;
        credentials::set_ids(0, 0)
    }
}

impl AsFd for Leased {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.namespace.as_fd()
    }
}

/// What `work` makes belongs to the host's id `owner`, if there is one. The caller keeps its capabilities.
pub fn making_as<T>(owner: Option<u32>, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let Some(owner) = owner else { return work() };
    let (signal, is_dumpable) = (prctl::get_pdeathsig()?, prctl::get_dumpable()?);
    // This may be the work of another call.
    let before = (
        setfsuid(Uid::from_raw(u32::MAX)),
        setfsgid(Gid::from_raw(u32::MAX)),
    );
    let switch = |uid, gid| -> Result<()> {
        // These report no error, but each returns the id that it found.
        let [_, now] = [(); 2].map(|()| (setfsuid(uid), setfsgid(gid)));
        ensure!(now == (uid, gid), "can't make files as uid {uid}");
        // The change has reset all three.
        prctl::set_pdeathsig(signal)?;
        prctl::set_dumpable(is_dumpable)?;
        raise_permitted()
    };
    let made = switch(Uid::from_raw(owner), Gid::from_raw(owner)).and_then(|()| work());
    switch(before.0, before.1).and(made)
}

fn raise_permitted() -> Result<()> {
    let mut sets = thread::capabilities(None)?;
    sets.effective = sets.permitted;
    thread::set_capabilities(None, sets).context("raise the capabilities")
}
