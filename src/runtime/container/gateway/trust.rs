//! The trusted certificates. A container trusts its own roots and its gateway's, and the gateway trusts the node's.

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use memchr::memmem;

use crate::container::trusted_file;
use crate::store::Folder;
use base::error::{Context, Result, ensure, unless};
use base::input::{self, MIB};
use base::log;
use bundle::{ContainerPath, Mount, Process, Spec};
use linux::enforce::rootfs::Root;
use policy::{GatewaySettings, TRUST, TRUST_FILES, TRUST_INSIDE, WGET_FILE};

/// Where Debian and Alpine, Red Hat, SUSE and the rest keep their roots.
pub const SYSTEMS: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];
const LONGEST: u64 = 4 * MIB;

/// The certificates in a PEM file. Root has read it, so the container must see nothing else of it.
fn certificates(bytes: &[u8]) -> String {
    const END: &[u8] = b"-----END CERTIFICATE-----";
    let begin = memmem::Finder::new(b"-----BEGIN CERTIFICATE-----");
    let mut all = String::with_capacity(bytes.len() + 1);
    let mut at = 0;
    for end in memmem::find_iter(bytes, END).map(|it| it + END.len()) {
        let block = &bytes[std::mem::replace(&mut at, end)..end];
        let start = begin.find_iter(block).last();
        let block = start.and_then(|start| str::from_utf8(&block[start..]).ok());
        all.extend(block.into_iter().flat_map(|it| [it, "\n"]));
    }
    all
}

fn of_node() -> Result<String> {
    for path in SYSTEMS {
        let file = unless(&[libc::ENOENT], File::open(path));
        if let Some(file) = file.with_context(|| format!("open {path}"))? {
            let bytes = input::read_bytes(file, LONGEST).with_context(|| format!("read {path}"))?;
            return Ok(certificates(&bytes));
        }
    }
    Ok(String::new())
}

pub(super) fn of_operator(settings: &GatewaySettings) -> Result<String> {
    let read = |path: &Path| {
        let found = certificates(trusted_file::read(path)?.as_bytes());
        ensure!(!found.is_empty(), "it has no certificate in PEM form");
        Ok(found)
    };
    match &settings.ca_file {
        Some(path) => read(path).with_context(|| format!("ca_file {}", path.display())),
        None => Ok(String::new()),
    }
}

pub(super) fn for_gateway(settings: &GatewaySettings) -> Result<String> {
    let roots = of_node()? + &of_operator(settings)?;
    ensure!(
        !roots.is_empty(),
        "the node trusts no certificate. Install ca-certificates, or set ca_file under [gateway]"
    );
    Ok(roots)
}

/// What the container will find at `path`, in its image or in a volume.
fn of_container(spec: &Spec, path: &str) -> Result<String> {
    let path = ContainerPath::new(path);
    let is_above = |it: &&Mount| path.is_within(it.destination.as_str());
    let (top, rest) = match spec.mounts.iter().rfind(is_above) {
        Some(mount) if !mount.is_bind() => return Ok(String::new()),
        Some(mount) => {
            let rest = path.as_str().strip_prefix(mount.destination.as_str());
            (Path::new(&mount.source), rest.unwrap_or_default())
        }
        None => (spec.root.path.as_path(), path.as_str()),
    };
    // A bind of the file itself is read through its folder.
    let name = top.file_name().and_then(|it| it.to_str());
    let (top, rest) = match (rest, top.parent(), name) {
        ("", Some(folder), Some(name)) => (folder, name),
        _ => (top, rest),
    };
    let bytes = Root::at(top)?.read(&ContainerPath::new(rest), LONGEST)?;
    Ok(certificates(&bytes.unwrap_or_default()))
}

/// Writes what the container would have trusted. `asked` is its process as the bundle had it.
pub fn begin(folder: &Folder, spec: &Spec, asked: &Process) -> Result<()> {
    let place = folder.path().join(TRUST);
    fs::create_dir(&place)
        .and_then(|()| fs::set_permissions(&place, Permissions::from_mode(0o755)))
        .context("make the folder for its certificates")?;
    // An image is free to have anything there, or nothing yet.
    let found_at = |path| of_container(spec, path).ok().filter(|it| !it.is_empty());
    let system = SYSTEMS.into_iter().find_map(found_at);
    let defaults = [system.map_or_else(of_node, Ok)?, String::new()];
    for ((file, variables), mut all) in TRUST_FILES.into_iter().zip(defaults) {
        let with_path = |&name| Some((name, asked.var(name).filter(|it| !it.is_empty())?));
        let mut named = Vec::from_iter(variables.iter().filter_map(with_path));
        named.dedup_by_key(|(_, path)| *path);
        for (name, path) in named {
            let whole = Path::new(&asked.cwd).join(path);
            match of_container(spec, &whole.to_string_lossy()) {
                Ok(own) if !own.is_empty() => all.extend((!all.starts_with(&own)).then_some(own)),
                _ => log::warn(format_args!(
                    "{name} leads to no certificate yet, and a container with secrets has it replaced"
                )),
            }
        }
        folder.write(&format!("{TRUST}/{file}"), all.as_bytes(), 0o644)?;
    }
    let setting = format!("ca_certificate = {TRUST_INSIDE}/{}\n", TRUST_FILES[0].0);
    folder.write(&format!("{TRUST}/{WGET_FILE}"), setting.as_bytes(), 0o644)
}

/// Adds the gateway's authority, before the workload's first instruction.
pub(super) fn complete(folder: &Folder, authority: &str) -> Result<()> {
    for (name, _) in TRUST_FILES {
        let path = folder.path().join(TRUST).join(name);
        let file = File::options().append(true).open(path);
        file.and_then(|mut it| it.write_all(certificates(authority.as_bytes()).as_bytes()))
            .context("write the gateway's certificate")?;
    }
    Ok(())
}

#[test]
fn nothing_but_the_certificates_is_taken_from_a_file() {
    let block =
        |kind: &str, body: &str| format!("-----BEGIN {kind}-----\n{body}\n-----END {kind}-----\n");
    let (one, two) = (block("CERTIFICATE", "one"), block("CERTIFICATE", "two"));
    let file = format!(
        "password\n-----BEGIN CERTIFICATE-----\n{}{one}-----END CERTIFICATE-----{two}password",
        block("PRIVATE KEY", "key")
    );
    assert_eq!(certificates(file.as_bytes()), one + &two);
}
