//! Runs this program again, in a jail that has the node's network and none of its files but those for finding a host.

use std::os::fd::{AsFd, RawFd};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;
use std::{env, io};

use crate::access::Access;
use crate::trust;
use base::error::{Context, Result};
use base::fd;
use base::input::MIB;
use base::process::{self, Channel};
use bundle::{Capabilities, NamespaceKind, Process, Rlimit, User};
use linux::host;
use policy::Layers;
use runtime::backend::jail;
use seccomp::{Filter, Profile};

pub const COMMAND: &str = "fetch";
/// Where the jailed process has its channel. Its standard input has its [`Access`].
pub const REQUESTS: RawFd = 3;

const PROFILE: &str = include_str!("../../seccomp/pull.json");
const FOR_NAMES: [&str; 2] = ["/etc/hosts", "/etc/resolv.conf"];
const STORE: &str = "/etc/placeholder.pem";
/// The jail's root needs a folder, and this one is covered only in this process's own mount namespace.
const PLACE: &str = "/sys";
const LIMITS: [(&str, u64); 3] = [
    // The client reads a manifest, a token or an error whole, however long the registry makes it.
    ("RLIMIT_DATA", 512 * MIB),
    // Its standard error is a file in memory.
    ("RLIMIT_FSIZE", MIB),
    ("RLIMIT_CORE", 0),
];

/// Returns the jailed process's exit status.
pub fn run(access: &Access, requests: Channel) -> Result<u8> {
    let (program, inside) = (host::own_binary()?, format!("/{}", host::PULLER));
    // An ordinary user's namespace maps no other id.
    let id = if host::is_rootless() { 0 } else { jail::USER };
    // A credential helper may have needed the terminal, and the jailed process must not have it.
    rustix::process::setsid().context("start a session")?;
    if !rustix::process::geteuid().is_root() {
        process::enter_own_users(0, 0)?;
    }
    process::own_mounts()?;
    files::layers::mount_tmpfs(PLACE.as_ref(), MIB)?;
    let limit = |(kind, most): (&str, u64)| Rlimit {
        kind: kind.into(),
        soft: most,
        hard: most,
    };
    let process = Process {
        args: vec![inside.clone(), COMMAND.into()],
        env: [proxy_variables(), vec![format!("SSL_CERT_FILE={STORE}")]].concat(),
        user: User {
            uid: id,
            gid: id,
            ..User::default()
        },
        capabilities: Some(Capabilities::default()),
        rlimits: LIMITS.map(limit).into(),
        ..Process::default()
    };
    let mut spec = jail::bare_spec(&Path::new(PLACE).join("root"), process);
    (spec.linux.namespaces).retain(|it| it.kind != NamespaceKind::Network);
    spec.mounts.push(jail::read_only_bind(&program, &inside));
    for name in FOR_NAMES {
        let real = Path::new(name).canonicalize();
        spec.mounts
            .extend(real.map(|it| jail::read_only_bind(&it, name)));
    }
    let placeholder = Path::new(PLACE).join("placeholder");
    std::fs::write(&placeholder, trust::placeholder()?)?;
    std::fs::set_permissions(&placeholder, PermissionsExt::from_mode(0o444))?;
    spec.mounts.push(jail::read_only_bind(&placeholder, STORE));
    let layers = Layers {
        filter: Some(Filter::compile(&[Profile::parse(PROFILE)?])?),
        ..Layers::default()
    };
    let input = fd::scratch()?;
    input.write_all_at(&serde_json::to_vec(access)?, 0)?;
    let errors = || io::stderr().as_fd().try_clone_to_owned();
    let stdio = [input.into(), errors()?, errors()?];
    let jailed = jail::run_with(&spec, &layers, None, stdio, vec![requests.into()])?;
    let status = process::wait(jailed.pid)?;
    base::ensure!(status <= 1, "its status is {status}");
    Ok(status)
}

/// As in Docker, loopback is never reached through a proxy.
fn proxy_variables() -> Vec<String> {
    let value = |name: &str| {
        let mut values = [name, &name.to_lowercase()]
            .map(env::var)
            .into_iter()
            .flatten();
        values.find(|it| !it.is_empty())
    };
    let direct = value("NO_PROXY").unwrap_or_default();
    let proxies = ["HTTPS_PROXY", "HTTP_PROXY"].into_iter();
    let proxies = proxies.filter(|_| direct != "*");
    let mut variables =
        Vec::from_iter(proxies.filter_map(|it| Some(format!("{it}={}", value(it)?))));
    variables.push(format!("NO_PROXY=localhost,127.0.0.0/8,::1,{direct}"));
    variables
}
