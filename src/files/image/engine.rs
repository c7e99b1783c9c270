//! Asks Docker, podman and containerd for an image, through their own clients. They pull nothing.

use std::ffi::OsStr;
use std::fs::File;
use std::io::ErrorKind;
use std::process::{Command, ExitStatus, Stdio};

use base::error::{Cause, Error, Result, ensure};
use base::{log, text};

/// containerd's namespaces: its own clients', and the kubelet's.
const NAMESPACES: [&str; 2] = ["default", "k8s.io"];
/// How Docker and podman say it, in lower case.
const NO_SUCH_IMAGE: [&str; 3] = ["no such image", "no such object", "image not known"];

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

/// What the clients have said in place of an answer.
#[derive(Default)]
pub struct Missing {
    said: Vec<(Why, String)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Why {
    NoSuchImage,
    /// As when there is no daemon, or this user may not use its socket. Each client has its own words for that.
    NotAsked,
    /// The daemon was reached and has failed, or the client was killed.
    Broken,
}

impl Why {
    fn of(status: ExitStatus, said: &str) -> Self {
        let said = said.to_lowercase();
        match status.code() {
            None => Self::Broken,
            _ if NO_SUCH_IMAGE.iter().any(|it| said.contains(it)) => Self::NoSuchImage,
            _ if said.contains("error response from daemon") => Self::Broken,
            _ => Self::NotAsked,
        }
    }
}

impl Missing {
    fn words(&self, is_wanted: impl Fn(Why) -> bool) -> String {
        let wanted = self.said.iter().filter(|it| is_wanted(it.0));
        String::from_iter(wanted.map(|it| format!(" {}", it.1)))
    }

    /// A registry's image may be a stranger's, so it never silently stands in for one that an engine may have.
    pub fn allow_pull(&self, reference: &str) -> Result<()> {
        let broken = self.words(|why| why == Why::Broken);
        ensure!(
            broken.is_empty(),
            "an engine that may have it has failed.{broken} To take it from its registry, use --pull always."
        );
        let unasked = self.words(|why| why == Why::NotAsked);
        if !unasked.is_empty() {
            log::warn(format!(
                "pulling {reference} from its registry, since an engine that may have it can't be asked.{unasked}"
            ));
        }
        Ok(())
    }
}

impl From<Missing> for Error {
    fn from(missing: Missing) -> Self {
        let problem = "no engine here has it. Pull it first, or give the path of an archive.";
        Cause::NotFound(format!("{problem}{}", missing.words(|_| true))).into()
    }
}

/// `reference` must be a valid name or an id, so that no client takes it for an option.
pub fn find(reference: &str) -> Result<Found, Missing> {
    let mut missing = Missing::default();
    let mut ask = |words: &[&str]| {
        let (why, said) = match command(words).output() {
            Ok(output) if output.status.success() => {
                return Some(String::from_utf8_lossy(&output.stdout).into_owned());
            }
            Ok(output) => {
                let said = match String::from_utf8_lossy(&output.stderr).trim() {
                    "" => output.status.to_string(),
                    said => said.into(),
                };
                (Why::of(output.status, &said), said)
            }
            Err(error) if error.kind() == ErrorKind::NotFound => return None,
            Err(error) => (Why::NotAsked, error.to_string()),
        };
        let said = text::from_guest(said.trim_end_matches('.'));
        missing
            .said
            .push((why, format!("{} says: {said}.", words[0])));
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
    Err(missing)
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
