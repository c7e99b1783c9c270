//! The ids that the host has given out.

use std::ops::Range;
use std::path::PathBuf;

use base::error::{Context, Result, unless};
use base::input::{self, MIB};

/// The fields of each line. A file that is missing has none.
fn lines(path: &str) -> Result<Vec<Vec<String>>> {
    let read = || input::read_bytes(std::fs::File::open(path)?, 64 * MIB);
    let bytes = unless(&[libc::ENOENT], read()).with_context(|| format!("read {path}"))?;
    let text = String::from_utf8_lossy(bytes.as_deref().unwrap_or_default());
    let fields = |line: &str| Vec::from_iter(line.trim().split(':').map(String::from));
    Ok(text.lines().map(fields).collect())
}

fn number(fields: &[String], index: usize) -> Option<u64> {
    fields.get(index)?.parse().ok()
}

fn range(fields: &[String]) -> Option<Range<u64>> {
    let first = number(fields, 1)?;
    Some(first..first.saturating_add(number(fields, 2)?))
}

/// The ids of every user and group, and every subordinate range.
pub fn ids_in_use() -> Result<Vec<Range<u64>>> {
    let mut used = Vec::new();
    for file in ["/etc/subuid", "/etc/subgid"] {
        used.extend(lines(file)?.iter().filter_map(|it| range(it)));
    }
    for file in ["/etc/passwd", "/etc/group"] {
        let ids = lines(file)?.into_iter().filter_map(|it| number(&it, 2));
        used.extend(ids.map(|id| id..id.saturating_add(1)));
    }
    Ok(used)
}

/// A field of the user's line in `/etc/passwd`. A static binary can't ask the name service.
fn passwd_field(uid: u32, index: usize) -> Option<String> {
    let users = lines("/etc/passwd").ok()?;
    let user = users.iter().find(|it| number(it, 2) == Some(uid.into()))?;
    user.get(index).cloned()
}

pub fn user_name(uid: u32) -> Option<String> {
    passwd_field(uid, 0)
}

/// The home of root or of a person. A service gets `None`, because its home is where it keeps its data.
pub fn home_of(uid: u32) -> Option<PathBuf> {
    let logs_in = uid == 0 || (uid >= 1000 && uid != 65534);
    logs_in.then(|| passwd_field(uid, 5))?.map(PathBuf::from)
}

/// The first range that `/etc/subuid` or `/etc/subgid` gives this user, as its start and its size.
pub fn subordinate_ids(file: &str, uid: u32) -> Result<Option<(u32, u32)>> {
    let names = [user_name(uid), Some(uid.to_string())];
    let mut own = lines(file)?;
    own.retain(|it| names.contains(&it.first().cloned()));
    let narrow = |id: u64| u32::try_from(id).ok();
    let first = own.iter().find_map(|it| range(it));
    Ok(first.and_then(|it| narrow(it.start).zip(narrow(it.end - it.start))))
}
