//! The node's leases of ids, whichever state folders their containers are in.
//!
//! `FIRST/HOLDER` in [`REGISTRY`] is a link to the state folder of each container that has the ids from FIRST
//! on. That folder names FIRST in a file of its own before the link is made, so `delete` can always find it.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File};
use std::ops::Range;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::Mode;

use super::folder::{Folder, lock_registry};
use base::error::{Context, Result, unless};
use base::input;
use bundle::lease::{COUNT, is_within};
use linux::host;
use policy::FIRST_RESERVED_ID;

pub const REGISTRY: &str = "/run/stockade-ids";
const FILE: &str = "lease";

/// Where the kubelet puts pods with `hostUsers: false` unless `/etc/subuid` gives it a range.
const KUBELETS: Range<u64> = 1 << 16..1025 << 16;

/// The registry's folder for one lease. Any user may pass through it.
pub fn folder(first: u32) -> PathBuf {
    Path::new(REGISTRY).join(first.to_string())
}

/// The first id of each lease that `range` has room for, beside the ids that are somebody else's.
pub fn slots((start, count): (u32, u32)) -> Result<Vec<u32>> {
    let mut used = host::ids_in_use()?;
    used.extend([
        KUBELETS,
        FIRST_RESERVED_ID.into()..(FIRST_RESERVED_ID + COUNT).into(),
    ]);
    used.retain(|it| it.end > start.into());
    let is_free = |&first: &u32| {
        let end = u64::from(first) + u64::from(COUNT);
        used.iter()
            .all(|it| it.end <= first.into() || it.start >= end)
    };
    let all = (0..count / COUNT).map(|slot| start + slot * COUNT);
    Ok(all.filter(is_free).collect())
}

/// Those of `slots` that no lease overlaps. Another policy's range may start anywhere.
pub fn free(slots: &[u32]) -> Result<impl Iterator<Item = u32>> {
    let taken = taken()?;
    Ok(slots.iter().copied().filter(move |&first| {
        let overlapping = first - (COUNT - 1)..first.saturating_add(COUNT);
        taken.range(overlapping).next().is_none()
    }))
}

fn taken() -> Result<BTreeSet<u32>> {
    let all = unless(&[libc::ENOENT], input::list(REGISTRY))
        .with_context(|| format!("list {REGISTRY}"))?;
    let first_id = |it: &PathBuf| it.file_name()?.to_str()?.parse().ok();
    Ok(all.iter().flatten().filter_map(first_id).collect())
}

/// Gives the container a lease from `range`, or a part in the `shared` one. `None` if there is none left.
pub fn take(holder: &Folder, range: (u32, u32), shared: Option<u32>) -> Result<Option<u32>> {
    let mut slots = shared.map_or_else(|| slots(range), |first| Ok(vec![first]))?;
    // Starting anywhere, a free one is found at once, and one that was just given back is seldom next.
    let start = usize::from(u16::from_ne_bytes(host::random()?)) % slots.len().max(1);
    slots.rotate_left(start);

    let _lock = lock()?;
    let find = || match shared {
        Some(first) => Ok(folder(first).exists().then_some(first)),
        None => free(&slots).map(|mut it| it.next()),
    };
    let mut first = find()?;
    if first.is_none() {
        reclaim()?;
        first = find()?;
    }
    let Some(first) = first else { return Ok(None) };
    holder.write(FILE, first.to_string().as_bytes(), 0o600)?;
    let registered = make_folder(&folder(first))
        .and_then(|()| Ok(symlink(holder.path(), link(holder, first)?)?));
    registered.with_context(|| format!("record the lease in {REGISTRY}"))?;
    Ok(Some(first))
}

/// Call it once the container's processes are gone, and before its folder is.
pub fn give_back(holder: &Folder) -> Result<()> {
    let Some(first) = recorded(holder.path())? else {
        return Ok(());
    };
    let release = || -> Result<()> {
        let _lock = lock()?;
        unless(&[libc::ENOENT], fs::remove_file(link(holder, first)?))?;
        let removed = fs::remove_dir(folder(first));
        unless(&[libc::ENOENT, libc::ENOTEMPTY], removed).map(drop)
    };
    release().with_context(|| format!("give back the lease in {REGISTRY}"))
}

pub fn is_held(holder: &Folder, first: u32) -> Result<bool> {
    Ok(link(holder, first)?.is_symlink())
}

fn recorded(state: &Path) -> Result<Option<u32>> {
    let text = unless(&[libc::ENOENT], input::read_path(&state.join(FILE), 64))?;
    Ok(text.and_then(|it| it.parse().ok()))
}

fn link(holder: &Folder, first: u32) -> Result<PathBuf> {
    Ok(folder(first).join(holder.unique_name()?))
}

/// Frees each lease whose state folders were removed behind Stockade's back, unless a process still has its ids.
fn reclaim() -> Result<()> {
    let is_gone = |first, link: &PathBuf| recorded(link).is_ok_and(|it| it != Some(first));
    let is_abandoned =
        |first| input::list(folder(first)).is_ok_and(|all| all.iter().all(|it| is_gone(first, it)));
    let processes = input::list("/proc").context("list /proc")?;
    let users = Vec::from_iter(processes.iter().flat_map(fs::metadata).map(|it| it.uid()));
    for first in taken()? {
        if is_abandoned(first) && !users.iter().any(|&uid| is_within(first, uid)) {
            fs::remove_dir_all(folder(first)).context("take back a lease")?;
        }
    }
    Ok(())
}

fn make_folder(path: &Path) -> Result<()> {
    // The caller's umask may take bits away.
    let made = unless(&[libc::EEXIST], DirBuilder::new().mode(0o711).create(path))?;
    Ok(made.map_or(Ok(()), |()| rustix::fs::chmod(path, Mode::from(0o711)))?)
}

fn lock() -> Result<File> {
    let locked = make_folder(REGISTRY.as_ref()).and_then(|()| lock_registry(REGISTRY.as_ref()));
    locked.with_context(|| format!("lock {REGISTRY}"))
}
