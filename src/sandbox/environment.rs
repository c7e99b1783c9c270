//! `-e NAME[=VALUE]`, and files with one of those on each line, as Docker reads them.
//! `--env0` takes any value, and needs neither the command line nor Stockade's own environment.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use base::error::{Context, Result, bail, ensure};
use base::input::{self, MIB};
use base::{fd, log};

/// This process's variables, each as `NAME=VALUE`.
pub fn own() -> Vec<OsString> {
    Vec::from_iter(std::env::vars_os().map(|(name, value)| [name, value].join("=".as_ref())))
}

/// Each variable as `NAME=VALUE`, the files' first. A name alone takes its value from `callers`.
pub fn gather(
    files: &[PathBuf],
    entries: Vec<OsString>,
    callers: &[OsString],
) -> Result<Vec<OsString>> {
    let mut all = Vec::new();
    for file in files {
        all.extend(read(file).with_context(|| format!("--env-file {}", file.display()))?);
    }
    Ok(all
        .into_iter()
        .chain(entries)
        .filter_map(|it| inherit(it, callers))
        .collect())
}

/// The name and the value of `NAME=VALUE`.
pub fn split(entry: &OsString) -> Option<(&OsStr, &OsStr)> {
    let bytes = entry.as_bytes();
    let (name, rest) = bytes.split_at(bytes.iter().position(|&byte| byte == b'=')?);
    Some((OsStr::from_bytes(name), OsStr::from_bytes(&rest[1..])))
}

/// Of two variables with one name, the later counts.
fn find(name: &OsStr, variables: &[OsString]) -> Option<OsString> {
    let found = variables.iter().filter_map(split).rfind(|it| it.0 == name);
    found.map(|(_, value)| value.into())
}

fn inherit(entry: OsString, callers: &[OsString]) -> Option<OsString> {
    if entry.as_bytes().contains(&b'=') {
        return Some(entry);
    }
    let Some(value) = find(&entry, callers) else {
        log::warn(format_args!(
            "the variable {entry:?} is not set, and so is not passed on"
        ));
        return None;
    };
    Some([entry, value].join("=".as_ref()))
}

/// The variables in a file that has a NUL after each `NAME=VALUE`, as `env -0` writes it.
pub fn read_terminated(path: &Path) -> Result<Vec<OsString>> {
    let bytes = input::read_bytes(fd::open_input(path, fd::Links::Systems)?, 4 * MIB)?;
    let read = |(number, entry): (usize, &[u8])| {
        let has_name = entry.iter().position(|&byte| byte == b'=') > Some(0);
        let entry = entry.strip_suffix(b"\0").filter(|_| has_name);
        entry
            .map(|it| OsStr::from_bytes(it).into())
            .with_context(|| format!("entry {number} is not NAME=VALUE with a NUL after it"))
    };
    (1..)
        .zip(bytes.split_inclusive(|&byte| byte == 0))
        .map(read)
        .collect()
}

/// A secret as `NAME=VALUE`: the last of that name in `given`, or else the caller's variable.
pub fn secret(name: &str, given: &[OsString], callers: &[OsString]) -> Result<OsString> {
    let value = find(name.as_ref(), given).or_else(|| find(name.as_ref(), callers));
    let Some(value) = value.filter(|it| !it.is_empty()) else {
        // As in `--secret $API_KEY@...`, where the shell has put the value in the place of the name.
        let is_value = name.contains(char::is_lowercase)
            || callers.iter().filter_map(split).any(|(_, it)| it == name);
        ensure!(
            !is_value,
            "no variable has the name before the @. Write the name there, with no $, and export the variable"
        );
        bail!(
            "the variable {name} is not set, or is empty. Export it, and with sudo pass it on by --preserve-env={name}"
        );
    };
    Ok([name.into(), value].join("=".as_ref()))
}

/// A value is taken as it stands, with its quotes and spaces.
fn read(path: &Path) -> Result<Vec<OsString>> {
    let bytes = input::read_bytes(fd::open_input(path, fd::Links::Systems)?, 4 * MIB)?;
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    let mut entries = Vec::new();
    for (number, line) in (1..).zip(bytes.split(|&byte| byte == b'\n')) {
        let line = line.strip_suffix(b"\r").unwrap_or(line).trim_ascii_start();
        if line.is_empty() || line.starts_with(b"#") {
            continue;
        }
        // The line may be a secret, so an error gives only its number.
        let name = line.split(|&byte| byte == b'=').next().unwrap_or_default();
        ensure!(
            !line.contains(&0),
            "line {number} has a NUL byte. Is the file UTF-16?"
        );
        ensure!(
            !name.is_empty() && !name.iter().any(u8::is_ascii_whitespace),
            "line {number} is not NAME or NAME=VALUE"
        );
        entries.push(OsStr::from_bytes(line).into());
    }
    Ok(entries)
}
