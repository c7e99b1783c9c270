//! `-e NAME[=VALUE]`, and files with one of those on each line, as Docker reads them.
//! `--env0` takes any value, and needs neither the command line nor Stockade's own environment.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use base::error::{Context, Error, Result, bail, ensure};
use base::input::{self, MIB};
use base::variables::split;
use base::{fd, log};
use egress::secret::Grant;

#[derive(clap::Args)]
pub(crate) struct Variables {
    /// Set an environment variable. With no value, pass the caller's on
    #[arg(short, long, value_name = "NAME[=VALUE]")]
    env: Vec<OsString>,
    /// Set the variables that this file has, one on each line
    #[arg(long, value_name = "FILE")]
    env_file: Vec<PathBuf>,
    /// Set the variables that this file has, each with a NUL after it. --secret looks for its value here first
    #[arg(long, value_name = "FILE")]
    env0: Vec<PathBuf>,
}

impl Variables {
    /// Each as `NAME=VALUE`, the files' first and the values of `secrets` last.
    /// A name alone takes its value from `callers`.
    pub fn gather(self, secrets: &[Grant], callers: &[OsString]) -> Result<Vec<OsString>> {
        if self.env.iter().any(|it| it.as_bytes().starts_with(b"=")) {
            return Err(Error::new("--env: a variable has no name before its =").invalid());
        }
        let given = read_all("--env0", &self.env0, parse_terminated)?;
        let lines = read_all("--env-file", &self.env_file, parse_lines)?;
        let entries = lines.into_iter().chain(given.clone()).chain(self.env);
        let mut all = Vec::from_iter(entries.filter_map(|it| inherit(it, callers)));
        for grant in secrets {
            let entry = secret(&grant.name, &given, callers).context("--secret");
            all.push(entry.map_err(Error::invalid)?);
        }
        Ok(all)
    }
}

type Parser = fn(&[u8]) -> Result<Vec<OsString>>;

fn read_all(option: &str, files: &[PathBuf], parse: Parser) -> Result<Vec<OsString>> {
    let mut all = Vec::new();
    for path in files {
        let file = fd::open_input(path, fd::Links::Systems);
        let entries = file.and_then(|it| parse(&input::read_bytes(it, 4 * MIB)?));
        all.extend(entries.with_context(|| format!("{option} {}", path.display()))?);
    }
    Ok(all)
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
        let warning = format!("the variable {entry:?} is not set, and so is not passed on");
        log::warn(warning);
        return None;
    };
    Some([entry, value].join("=".as_ref()))
}

/// The variables in a file that has a NUL after each `NAME=VALUE`, as `env -0` writes it.
fn parse_terminated(bytes: &[u8]) -> Result<Vec<OsString>> {
    let read = |(number, entry): (usize, &[u8])| {
        let has_name = entry.iter().position(|&byte| byte == b'=') > Some(0);
        let entry = entry.strip_suffix(b"\0").filter(|_| has_name);
        entry
            .map(|it| OsStr::from_bytes(it).into())
            .with_context(|| format!("entry {number} is not NAME=VALUE with a NUL after it"))
    };
    let entries = bytes.split_inclusive(|&byte| byte == 0);
    (1..).zip(entries).map(read).collect()
}

/// A secret as `NAME=VALUE`: the last of that name in `given`, or else the caller's variable.
fn secret(name: &str, given: &[OsString], callers: &[OsString]) -> Result<OsString> {
    let found = needed(name, &[callers, given].concat());
    // As in `--secret $API_KEY@...`, where the shell has put the value in the place of the name.
    let is_value = || {
        name.contains(char::is_lowercase)
            || callers.iter().filter_map(split).any(|(_, it)| it == name)
    };
    ensure!(
        found.is_ok() || !is_value(),
        "no variable has the name before the @. Write the name there, with no $, and export the variable"
    );
    found
}

/// The caller's variable as `NAME=VALUE`.
pub fn needed(name: &str, callers: &[OsString]) -> Result<OsString> {
    let Some(value) = find(name.as_ref(), callers).filter(|it| !it.is_empty()) else {
        bail!(
            "the variable {name} is not set, or is empty. Export it, and with sudo pass it on by --preserve-env={name}"
        );
    };
    Ok([name.into(), value].join("=".as_ref()))
}

/// A value is taken as it stands, with its quotes and spaces.
fn parse_lines(bytes: &[u8]) -> Result<Vec<OsString>> {
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    let mut entries = Vec::new();
    for (number, line) in (1..).zip(bytes.split(|&byte| byte == b'\n')) {
        let line = line.strip_suffix(b"\r").unwrap_or(line).trim_ascii_start();
        if line.is_empty() || line.starts_with(b"#") {
            continue;
        }
        // The line may be a secret, so an error gives only its number.
        let name = line.split(|&byte| byte == b'=').next().unwrap_or_default();
        let has_nul = line.contains(&0);
        ensure!(
            !has_nul,
            "line {number} has a NUL byte. Is the file UTF-16?"
        );
        let is_name = !name.is_empty() && !name.iter().any(u8::is_ascii_whitespace);
        ensure!(is_name, "line {number} is not NAME or NAME=VALUE");
        entries.push(OsStr::from_bytes(line).into());
    }
    Ok(entries)
}
