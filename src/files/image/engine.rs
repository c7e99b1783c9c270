//! Asks Docker, podman and containerd for an image, through their own clients. Nothing is pulled.

use std::fs::File;
use std::io::ErrorKind;
use std::process::{Command, Stdio};

use base::error::{Result, bail, ensure};
use base::text;

/// containerd's namespaces: its own clients', and the kubelet's.
const NAMESPACES: [&str; 2] = ["default", "k8s.io"];

pub struct Found {
    /// The engine's digest for it, in hexadecimal.
    pub id: String,
    /// The command that writes it to its standard output.
    save: Vec<String>,
}

fn command(words: &[impl AsRef<str>]) -> Command {
    let mut command = Command::new(words[0].as_ref());
    command
        .args(words[1..].iter().map(AsRef::as_ref))
        .stdin(Stdio::null());
    command
}

/// As containerd has it, which knows no short names.
fn full_name(reference: &str) -> String {
    let has_host = reference
        .split_once('/')
        .is_some_and(|(host, _)| host.contains(['.', ':']) || host == "localhost");
    let library = if reference.contains('/') {
        ""
    } else {
        "library/"
    };
    let tag = if reference
        .rsplit('/')
        .next()
        .is_some_and(|it| it.contains(':'))
    {
        ""
    } else {
        ":latest"
    };
    if has_host {
        format!("{reference}{tag}")
    } else {
        format!("/{library}{reference}{tag}")
    }
}

pub fn find(reference: &str) -> Result<Found> {
    let is_name = reference.starts_with(|it: char| it.is_ascii_alphanumeric())
        && reference
            .chars()
            .all(|it| it.is_ascii_alphanumeric() || "._-/:@".contains(it));
    ensure!(is_name, "it is neither a path nor the name of an image");
    let mut answers = Vec::new();
    let mut ask = |words: &[&str]| match command(words).output() {
        Ok(output) if output.status.success() => {
            Some(String::from_utf8_lossy(&output.stdout).into_owned())
        }
        Err(error) if error.kind() == ErrorKind::NotFound => None,
        failed => {
            let said = failed.map_or_else(
                |error| error.to_string(),
                |it| String::from_utf8_lossy(&it.stderr).trim().into(),
            );
            answers.push(format!(
                " {} says: {}.",
                words[0],
                text::from_guest(said.trim_end_matches('.'))
            ));
            None
        }
    };
    let found = |id: &str, save: &[&str]| {
        let id = id.trim().trim_start_matches("sha256:");
        (id.len() == 64 && id.bytes().all(|it| it.is_ascii_hexdigit())).then(|| Found {
            id: id.into(),
            save: Vec::from_iter(save.iter().map(ToString::to_string)),
        })
    };
    for engine in ["docker", "podman"] {
        let id = ask(&[engine, "image", "inspect", "--format={{.Id}}", reference]);
        if let Some(image) = id.and_then(|id| found(&id, &[engine, "save", id.trim()])) {
            return Ok(image);
        }
    }
    let name = full_name(reference);
    for namespace in NAMESPACES {
        let ctr = [
            "ctr",
            "--connect-timeout=1s",
            "--namespace",
            namespace,
            "images",
        ];
        let Some(table) = ask(&[&ctr[..], &["list"]].concat()) else {
            break;
        };
        let mut rows = table
            .lines()
            .map(|row| Vec::from_iter(row.split_whitespace()))
            .filter(|row| row.len() > 2);
        let row = rows.find(|row| {
            row[0] == name
                || row[0]
                    .find('/')
                    .is_some_and(|slash| row[0][slash..] == name)
        });
        let Some(row) = row else { continue };
        // Without this option, containerd 2's client may exit before it has written the archive's end.
        let local = ask(&[&ctr[..], &["export", "--help"]].concat())
            .filter(|it| it.contains("--local"))
            .map(|_| "--local");
        if let Some(image) = found(
            row[2],
            &[&ctr[..], &["export"], local.as_slice(), &["-", row[0]]].concat(),
        ) {
            return Ok(image);
        }
    }
    bail!(
        "no engine here has it. Pull it first, or give the path of an archive.{}",
        answers.concat()
    )
}

impl Found {
    pub fn save(&self, archive: &File) -> Result<()> {
        let output = command(&self.save).stdout(archive.try_clone()?).output()?;
        let said = text::from_guest(String::from_utf8_lossy(&output.stderr).trim());
        ensure!(
            output.status.success(),
            "{} failed: {said}",
            self.save.join(" ")
        );
        Ok(())
    }
}
