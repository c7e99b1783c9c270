//! The ids that the host has given out.

use std::ops::Range;
use std::path::PathBuf;

use base::error::{Context, Result, unless};
use base::input::{self, MIB};

/// The fields of each line. A file that is missing has none.
fn lines(path: &str) -> Result<Vec<Vec<String>>> {
    let bytes = std::fs::File::open(path)
        .map_err(Into::into)
        .and_then(|file| input::read_bytes(file, 64 * MIB));
    let bytes = unless(&[libc::ENOENT], bytes)
        .with_context(|| format!("read {path}"))?
        .unwrap_or_default();
    let fields = |line: &str| Vec::from_iter(line.trim().split(':').map(String::from));
    Ok(String::from_utf8_lossy(&bytes)
        .lines()
        .map(fields)
        .collect())
}

fn number(fields: &[String], index: usize) -> Option<u64> {
    fields.get(index)?.parse().ok()
}

fn range(fields: &[String]) -> Option<Range<u64>> {
    let first = number(fields, 1)?;
    Some(first..first.saturating_add(number(fields, 2)?))
}

/// Those of every user and group, and every subordinate range.
pub fn ids_in_use() -> Result<Vec<Range<u64>>> {
    let mut used = Vec::new();
    for file in ["/etc/subuid", "/etc/subgid"] {
        used.extend(lines(file)?.iter().filter_map(|it| range(it)));
    }
    for file in ["/etc/passwd", "/etc/group"] {
        used.extend(
            lines(file)?
                .iter()
                .filter_map(|it| number(it, 2))
                .map(|id| id..id.saturating_add(1)),
        );
    }
    Ok(used)
}

/// A static binary can't ask the name service.
pub fn user_name(uid: u32) -> Option<String> {
    lines("/etc/passwd")
        .ok()?
        .into_iter()
        .find(|it| number(it, 2) == Some(uid.into()))?
        .into_iter()
        .next()
}

/// That of root or of a person. A service's home is where it keeps its data.
pub fn home_of(uid: u32) -> Option<PathBuf> {
    let logs_in = uid == 0 || (uid >= 1000 && uid != 65534);
    let all = logs_in.then(|| lines("/etc/passwd"))?.ok()?;
    let entry = all.iter().find(|it| number(it, 2) == Some(uid.into()))?;
    entry.get(5).map(PathBuf::from)
}

/// The first range that `/etc/subuid` or `/etc/subgid` gives this user, as its start and its size.
pub fn subordinate_ids(file: &str, uid: u32) -> Result<Option<(u32, u32)>> {
    let names = [user_name(uid), Some(uid.to_string())];
    let own = lines(file)?
        .iter()
        .filter(|it| names.contains(&it.first().cloned()))
        .find_map(|it| range(it));
    Ok(own.and_then(|it| {
        it.start
            .try_into()
            .ok()
            .zip((it.end - it.start).try_into().ok())
    }))
}
