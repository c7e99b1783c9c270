//! Reads and writes the kernel's cgroup files.
//!
//! Files are opened by their whole path. Most folders take one or two writes, so a descriptor for
//! the folder would cost more calls than it saves, and cgroupfs can't hold a symbolic link.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::{Duration, Instant};
use std::{fs, thread};

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use base::error::{Context, Result, ensure};

/// How long the kernel gets to freeze or empty a cgroup.
const PATIENCE: Duration = Duration::from_secs(10);

pub fn open(path: &Path, flags: OFlags) -> Result<OwnedFd, Errno> {
    rustix::fs::open(path, flags | OFlags::CLOEXEC, Mode::empty())
}

pub fn open_folder(folder: &Path) -> Result<OwnedFd> {
    open(folder, OFlags::RDONLY | OFlags::DIRECTORY)
        .with_context(|| format!("open the cgroup {}", folder.display()))
}

pub fn try_read(folder: &Path, file: &str) -> Result<String, Errno> {
    let file = open(&folder.join(file), OFlags::RDONLY)?;
    let mut text = Vec::new();
    let mut chunk = [0; 4096];
    while let length @ 1.. = rustix::io::retry_on_intr(|| rustix::io::read(&file, &mut chunk))? {
        text.extend_from_slice(&chunk[..length]);
    }
    Ok(String::from_utf8_lossy(text.trim_ascii_end()).into_owned())
}

pub fn read(folder: &Path, file: &str) -> Result<String> {
    try_read(folder, file).with_context(|| format!("read {}/{file}", folder.display()))
}

/// `None` if the file is missing or holds something else, such as `max`.
pub fn number<T: FromStr>(folder: &Path, file: &str) -> Option<T> {
    try_read(folder, file).ok()?.parse().ok()
}

/// The value of `key` in a file of `key value` lines.
pub fn field(text: &str, key: &str) -> Option<u64> {
    text.lines()
        .find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok())
}

/// The same from a file. `None` if it can't be read.
pub fn read_field(folder: &Path, file: &str, key: &str) -> Option<u64> {
    field(&try_read(folder, file).ok()?, key)
}

/// Whether a line of controllers' names has this one.
pub fn lists(names: &str, controller: &str) -> bool {
    names.split(' ').any(|name| name == controller)
}

pub fn try_write(folder: &Path, file: &str, value: &str) -> Result<(), Errno> {
    let file = open(&folder.join(file), OFlags::WRONLY)?;
    rustix::io::retry_on_intr(|| rustix::io::write(&file, value.as_bytes())).map(drop)
}

pub fn write(folder: &Path, file: &str, value: &str) -> Result<()> {
    try_write(folder, file, value).with_context(|| writing(folder, file, value))
}

pub fn writing(folder: &Path, file: &str, value: &str) -> String {
    format!("write {value:?} to {}/{file}", folder.display())
}

/// A cgroup and all beneath it, parents first. Folders that vanish meanwhile have no children.
pub fn subtree(top: &Path) -> Vec<PathBuf> {
    let mut folders = vec![top.to_owned()];
    let mut next = 0;
    while let Some(folder) = folders.get(next) {
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        let children = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        folders.extend(children.map(|entry| entry.path()));
        next += 1;
    }
    folders
}

/// Repeats `attempt` with growing pauses, and returns whether it came true in time.
pub fn eventually(mut attempt: impl FnMut() -> Result<bool>) -> Result<bool> {
    let start = Instant::now();
    let mut pause = Duration::from_micros(50);
    while !attempt()? {
        if start.elapsed() > PATIENCE {
            return Ok(false);
        }
        thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(20));
    }
    Ok(true)
}

/// The lines of `/proc/PID/cgroup`, as controllers and a path beneath the hierarchy's root.
pub fn memberships(listing: &str) -> impl Iterator<Item = (&str, &str)> {
    listing.lines().filter_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        Some((controllers, path.trim_start_matches('/')))
    })
}

/// `path` as a relative path that can't leave the folder that it is joined to.
pub fn beneath(path: &str) -> Result<PathBuf> {
    let has_control = path.contains(['\0', '\n']);
    ensure!(!has_control, "{path:?} holds a control character");
    let parts = path.split('/').filter(|part| !matches!(*part, "" | "."));
    let climbs = parts.clone().any(|part| part == "..");
    ensure!(!climbs, "bad sub cgroup path {path:?}: it holds \"..\"");
    Ok(parts.collect())
}
