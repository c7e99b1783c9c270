//! Finds one registry's credential where Docker would.

use std::env;
use std::fs::File;
use std::io::{self, BufReader};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use docker_credential::{CredentialRetrievalError as Failure, DockerCredential};
use serde::{Deserialize, Serialize};

use base::error::{Context, Error, Result, bail, ensure, unless};
use files::image::orders::Registry;
use linux::host;

pub const COMMAND: &str = "credential";
/// The protocol of the helpers has only these words to tell that from a failure.
const HAS_NONE: &str = "credentials not found in native keychain";

#[derive(Serialize, Deserialize)]
pub enum Credential {
    None,
    Password {
        user: String,
        password: String,
    },
    /// An OAuth refresh token.
    IdentityToken(String),
}

/// A user's configuration names a program to run, so root neither reads it nor runs that.
pub fn find(registry: &Registry) -> Result<Credential> {
    let id = |name| env::var(name).ok()?.parse::<u32>().ok();
    let caller = id("SUDO_UID").zip(id("SUDO_GID"));
    let Some((uid, gid)) = caller.filter(|it| it.0 != 0 && !host::is_rootless()) else {
        return look_up(registry);
    };
    let mut command = Command::new("/proc/self/exe");
    command.args([COMMAND, &registry.to_string()]);
    command.uid(uid).gid(gid).stdin(Stdio::null());
    // A keyring is reached through the user's own bus.
    command.env("XDG_RUNTIME_DIR", format!("/run/user/{uid}"));
    match host::home_of(uid) {
        Some(home) => command.env("HOME", home),
        None => command.env_remove("HOME"),
    };
    let output = command.output().context("look for a credential")?;
    let said = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{}", said.trim());
    let credential = serde_json::from_slice(&output.stdout).ok();
    credential.context("the credential is malformed")
}

/// The other end of [`find`].
pub fn print(registry: &str) -> Result<()> {
    let registry = Registry::parse(registry).context("that is not a registry")?;
    Ok(serde_json::to_writer(io::stdout(), &look_up(&registry)?)?)
}

fn look_up(registry: &Registry) -> Result<Credential> {
    let folder = |name| {
        env::var_os(name)
            .filter(|it| !it.is_empty())
            .map(PathBuf::from)
    };
    let folder = folder("DOCKER_CONFIG").or_else(|| Some(folder("HOME")?.join(".docker")));
    let Some(path) = folder.map(|it| it.join("config.json")) else {
        return Ok(Credential::None);
    };
    let read = || match unless(&[libc::ENOENT, libc::ENOTDIR], File::open(&path))? {
        Some(file) if file.metadata()?.len() > 0 => read(file, registry),
        _ => Ok(Credential::None),
    };
    read().with_context(|| format!("find the credential for {registry} in {}", path.display()))
}

fn read(config: File, registry: &Registry) -> Result<Credential> {
    // Docker files its default registry under the address of that registry's first protocol.
    let key = match registry.is_default() {
        true => format!("https://{}/v1/", registry.server()),
        false => registry.to_string(),
    };
    match docker_credential::get_credential_from_reader(BufReader::new(config), &key) {
        Ok(DockerCredential::UsernamePassword(_, password)) if password.is_empty() => {
            Ok(Credential::None)
        }
        Ok(DockerCredential::UsernamePassword(user, password)) => {
            Ok(Credential::Password { user, password })
        }
        Ok(DockerCredential::IdentityToken(token)) => Ok(Credential::IdentityToken(token)),
        Err(Failure::NoCredentialConfigured) => Ok(Credential::None),
        Err(Failure::HelperFailure { stdout, .. }) if stdout.trim() == HAS_NONE => {
            Ok(Credential::None)
        }
        Err(Failure::HelperFailure {
            helper,
            stdout,
            stderr,
        }) => bail!(
            "{helper} failed: {}",
            [stdout.trim(), stderr.trim()].join(" ").trim()
        ),
        Err(Failure::HelperCommunicationError) => {
            bail!("its credential helper can't be run. Is that program in PATH?")
        }
        Err(other) => Err(Error::new(other.to_string())),
    }
}
