//! A container's leased ids: its user namespace, and making files in their name.
//!
//! The namespace owns no other. A process enters it last, once its mounts and its network are made, so a
//! capability there counts for its own files and processes, and for nothing else.

use std::os::fd::{AsFd, BorrowedFd};

use nix::unistd::{Gid, Uid, setfsgid, setfsuid};
use rustix::process::{self, DumpableBehavior};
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
    pub fn open(first: u32) -> Result<Self> {
        let uids = vec![IdMapping::new([0, first, COUNT])];
        let gids = uids.clone();
        // The kernel also counts what a namespace uses, such as inotify instances, against its maker.
        let become_maker = || {
            thread::set_keep_capabilities(true)?;
            credentials::set_ids(first, first).and_then(|()| raise_permitted())
        };
        let made = IdMaps { uids, gids }.namespace_after(become_maker);
        let namespace = made.context("make the user namespace of its leased ids")?;
        Ok(Self { first, namespace })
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
    let signal = process::parent_process_death_signal()?;
    let dumpable = match process::dumpable_behavior()? {
        DumpableBehavior::NotDumpable => DumpableBehavior::NotDumpable,
        _ => DumpableBehavior::Dumpable,
    };
    // Calls can nest, so the ids to go back to are asked for. An invalid id changes nothing.
    let old_uid = setfsuid(Uid::from_raw(u32::MAX));
    let old_gid = setfsgid(Gid::from_raw(u32::MAX));
    let switch = |uid, gid| -> Result<()> {
        // These report no error, but each returns the id that it found.
        let [_, now] = [(); 2].map(|()| (setfsuid(uid), setfsgid(gid)));
        ensure!(now == (uid, gid), "can't make files as uid {uid}");
        // The change of ids has reset the signal, the dumpable flag and the effective capabilities.
        process::set_parent_process_death_signal(signal)?;
        process::set_dumpable_behavior(dumpable)?;
        raise_permitted()
    };
    let made = switch(Uid::from_raw(owner), Gid::from_raw(owner)).and_then(|()| work());
    switch(old_uid, old_gid).and(made)
}

fn raise_permitted() -> Result<()> {
    let mut sets = thread::capabilities(None)?;
    sets.effective = sets.permitted;
    thread::set_capabilities(None, sets).context("raise the capabilities")
}
