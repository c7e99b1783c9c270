//! Where the node's spare guests are, whichever state folders their takers will be in.
//!
//! Each is a container in a store of its own, and stays there until its taker is deleted.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::Path;

use super::{Container, Folder, Store};
use base::error::{Context, Result, unless};

pub const ROOT: &str = "/run/stockade-spares";
/// In a spare's folder, until it is taken.
pub const SOCKET: &str = "spare.sock";
/// In its taker's folder.
pub const LINK: &str = "spare";

pub fn store() -> Store {
    Store { root: ROOT.into() }
}

/// A file to lock. No container can have such an id.
pub fn lock_file(name: &str) -> Result<File> {
    let made = DirBuilder::new().mode(0o700).recursive(true).create(ROOT);
    let opened = made.and_then(|()| File::create(Path::new(ROOT).join(format!("{name}@lock"))));
    opened.with_context(|| format!("make a file in {ROOT}"))
}

pub fn is_taken(spare: &Container) -> bool {
    !spare.folder.has(SOCKET)
}

pub fn mark_taken(spare: &Container, taker: &Folder) -> Result<()> {
    let linked = symlink(spare.folder.path(), taker.path().join(LINK));
    let marked = linked.and_then(|()| fs::remove_file(spare.folder.path().join(SOCKET)));
    marked.context("take a spare guest")
}

/// The id of the spare that a container has taken.
pub fn taken_by(taker: &Folder) -> Result<Option<String>> {
    let target = unless(&[libc::ENOENT], fs::read_link(taker.path().join(LINK)))?;
    Ok(target.and_then(|it| Some(it.file_name()?.to_str()?.into())))
}
