//! The kernel's list of a process's mounts.

use std::fmt::Display;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, StatxFlags};

use base::error::{Context, Result};

/// A line of `mountinfo`.
pub struct Entry {
    pub id: u64,
    /// The filesystem's `MAJOR:MINOR`.
    pub device: String,
    /// The folder of the filesystem that it shows.
    pub root: PathBuf,
    pub point: PathBuf,
    pub kind: String,
    /// The mount's own, such as `ro` and `nosuid`.
    pub options: Vec<String>,
    pub filesystem_options: Vec<String>,
}

impl Entry {
    pub fn has(&self, option: &str) -> bool {
        self.options.iter().any(|it| it == option)
    }

    /// The restrictions that `mount` asks for, and that this no longer has.
    pub fn lost<'a>(&'a self, mount: &'a bundle::Mount) -> impl Iterator<Item = String> + 'a {
        let restrictions = ["nosuid", "nodev", "noexec"].into_iter();
        restrictions
            .filter(|option| mount.is_set(option, &option[2..]) && !self.has(option))
            .map(|option| format!("{} has lost {option}", mount.destination))
    }

    /// For `real`, a path on this mount: its path through each mount that shows it, and that mount's point.
    pub fn views(&self, table: &[Entry], real: &Path) -> Vec<(PathBuf, PathBuf)> {
        let Ok(inside) = real.strip_prefix(&self.point).map(|it| self.root.join(it)) else {
            return Vec::new();
        };
        let view = |other: &Entry| {
            let name = other.point.join(inside.strip_prefix(&other.root).ok()?);
            Some((name.components().collect(), other.point.clone()))
        };
        let same = table.iter().filter(|it| it.device == self.device);
        same.filter_map(view).collect()
    }
}

/// `process` is a pid, or `self`.
pub fn read(process: impl Display) -> Result<Vec<Entry>> {
    let path = format!("/proc/{process}/mountinfo");
    let bytes = std::fs::read(&path).with_context(|| format!("read {path}"))?;
    let parse = |line: &str| {
        let (own, filesystem) = line.split_once(" - ")?;
        let [own, filesystem] = [own, filesystem].map(|it| Vec::from_iter(it.split(' ')));
        let list = |text: &str| Vec::from_iter(text.split(',').map(unescape));
        Some(Entry {
            id: own.first()?.parse().ok()?,
            device: own.get(2)?.to_string(),
            root: unescape(own.get(3)?).into(),
            point: unescape(own.get(4)?).into(),
            options: list(own.get(5)?),
            kind: filesystem.first()?.to_string(),
            filesystem_options: list(filesystem.get(2)?),
        })
    };
    let text = String::from_utf8_lossy(&bytes);
    Ok(text.lines().filter_map(parse).collect())
}

/// The mount that a file is on.
pub fn holding(table: &[Entry], file: impl AsFd) -> Result<Option<&Entry>> {
    let id = rustix::fs::statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::MNT_ID)?.stx_mnt_id;
    Ok(table.iter().find(|entry| entry.id == id))
}

/// The kernel writes these characters in octal. The backslash is last, so that no text is decoded twice.
fn unescape(text: &str) -> String {
    text.replace("\\040", " ")
        .replace("\\011", "\t")
        .replace("\\012", "\n")
        .replace("\\054", ",")
        .replace("\\134", "\\")
}
