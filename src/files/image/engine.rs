//! Asks Docker, podman and containerd for an image, through their own clients. They pull nothing.

use std::ffi::OsStr;
use std::fs::File;
use std::io::ErrorKind;
use std::process::{Command, Stdio};

use base::error::{Cause, Result, ensure};
use base::text;

/// containerd's namespaces: its own clients', and the kubelet's.
const NAMESPACES: [&str; 2] = ["default", "k8s.io"];

pub struct Found {
    /// The engine's digest for it, in hexadecimal.
    pub id: String,
    /// The command that writes it to its standard output.
    save: Vec<String>,
}

fn command(words: &[impl AsRef<OsStr>]) -> Command {
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).stdin(Stdio::null());
    command
}

/// As containerd has it, which knows no short names. Without a registry it starts with a slash.
fn full_name(reference: &str) -> String {
    let prefix = match reference.split_once('/') {
        Some((host, _)) if host.contains(['.', ':']) || host == "localhost" => "",
        Some(_) => "/",
        None => "/library/",
    };
    let last = reference.rsplit('/').next().unwrap_or_default();
    let tag = if last.contains(':') { "" } else { ":latest" };
    format!("{prefix}{reference}{tag}")
}

/// `reference` must be a valid name or an id, so that no client takes it for an option.
pub fn find(reference: &str) -> Result<Found> {
    let mut problem =
        "no engine here has it. Pull it first, or give the path of an archive.".to_owned();
    let mut ask = |words: &[&str]| {
        let said = match command(words).output() {
            Ok(output) if output.status.success() => {
                return Some(String::from_utf8_lossy(&output.stdout).into_owned());
            }
            Ok(output) => String::from_utf8_lossy(&output.stderr).trim().into(),
            Err(error) if error.kind() == ErrorKind::NotFound => return None,
            Err(error) => error.to_string(),
        };
        let said = text::from_guest(said.trim_end_matches('.'));
        problem += &format!(" {} says: {said}.", words[0]);
        None
    };
    for engine in ["docker", "podman"] {
        let id = ask(&[engine, "image", "inspect", "--format={{.Id}}", reference]);
        if let Some(image) = id.and_then(|id| Found::new(&id, &[engine, "save", id.trim()])) {
            return Ok(image);
        }
    }
    let name = full_name(reference);
    let is_wanted = |it: &str| it == name || it.find('/').is_some_and(|slash| it[slash..] == name);
    for namespace in NAMESPACES {
        let images = ["--namespace", namespace, "images"];
        let ctr = [&["ctr", "--connect-timeout=1s"][..], &images].concat();
        let Some(table) = ask(&[&ctr[..], &["list"]].concat()) else {
            break;
        };
        let mut rows = (table.lines()).map(|row| Vec::from_iter(row.split_whitespace()));
        let Some(row) = rows.find(|row| row.len() > 2 && is_wanted(row[0])) else {
            continue;
        };
        // Without this option, containerd 2's client may exit before it has written the archive's end.
        let help = ask(&[&ctr[..], &["export", "--help"]].concat());
        let local = help.filter(|it| it.contains("--local")).map(|_| "--local");
        let save = [&ctr[..], &["export"], local.as_slice(), &["-", row[0]]].concat();
        if let Some(image) = Found::new(row[2], &save) {
            return Ok(image);
        }
    }
    Err(Cause::NotFound(problem).into())
}

impl Found {
    fn new(id: &str, save: &[&str]) -> Option<Self> {
        let id = id.trim().trim_start_matches("sha256:");
        (id.len() == 64 && id.bytes().all(|it| it.is_ascii_hexdigit())).then(|| Self {
            id: id.into(),
            save: Vec::from_iter(save.iter().map(ToString::to_string)),
        })
    }

    pub fn save(&self, archive: &File) -> Result<()> {
        let output = command(&self.save).stdout(archive.try_clone()?).output()?;
        let said = text::from_guest(String::from_utf8_lossy(&output.stderr).trim());
        let line = self.save.join(" ");
        ensure!(output.status.success(), "{line} failed: {said}");
        Ok(())
    }
}
