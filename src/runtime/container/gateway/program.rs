//! Finds `stockade-gateway`, and runs it in a jail that holds nothing but itself.

use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use crate::backend::console::Console;
use crate::backend::jail;
use crate::container::network;
use crate::store::Container;
use base::error::{Context, Error, Result};
use base::fd;
use base::process::Running;
use bundle::{Capabilities, Namespace, NamespaceKind, Process, Rlimit, User};
use egress::orders::Orders;
use linux::enforce::namespaces::Handle;
use linux::host;
use policy::{Decision, Layers};
use seccomp::{Filter, Profile};

const NAME: &str = host::GATEWAY;
const PROFILE: &str = include_str!("../../../../seccomp/gateway.json");
/// Two for each connection, and room for the rest.
const FILES: u64 = 4096;

/// Finds the gateway beside this binary, where every way of installing puts it.
pub(super) fn locate(decision: &Decision) -> Result<PathBuf> {
    let path = host::own_binary()?.with_file_name(NAME);
    if path.is_file() {
        return Ok(path);
    }
    let path = path.display();
    let why = format!("needs {NAME} for an egress list, and {path} does not exist");
    let fix = "Install it beside stockade, from the same release.";
    Err(Error::refused(decision.choice.tier, why, fix))
}

/// It dies with the caller. `reports` becomes its standard output.
pub(super) fn run(
    container: &Container,
    namespace: &network::Namespace,
    orders: Orders,
    ends: Vec<OwnedFd>,
    reports: UnixStream,
    console: &Console,
) -> Result<Running> {
    let inside = format!("/{NAME}");
    let workload = container.record.spec();
    let (uid, gid) = match (&namespace.user, &workload.process) {
        // An ordinary user's namespace may map no other.
        (Some(_), Some(process)) => (process.user.uid, process.user.gid),
        _ if host::is_rootless() => (0, 0),
        _ => (jail::USER, jail::USER),
    };
    let mut capabilities = Capabilities::default();
    for set in capabilities.sets_mut() {
        set.extend(orders.mark.map(|_| "CAP_NET_RAW".into()));
    }
    let most = rustix::process::getrlimit(rustix::process::Resource::Nofile).maximum;
    let files = most.map_or(FILES, |it| it.min(FILES));
    let own_score = std::fs::read_to_string("/proc/self/oom_score_adj").unwrap_or_default();
    let limit = |kind: &str, most| Rlimit {
        kind: kind.into(),
        soft: most,
        hard: most,
    };
    let process = Process {
        args: vec![inside.clone()],
        user: User {
            uid,
            gid,
            ..User::default()
        },
        capabilities: Some(capabilities),
        rlimits: vec![limit("RLIMIT_NOFILE", files), limit("RLIMIT_CORE", 0)],
        // It would inherit the keeper's immunity, and then stall at its memory limit and not be killed.
        oom_score_adj: (own_score.trim() == "-1000").then_some(-999),
        ..Process::default()
    };
    let mut spec = jail::bare_spec(&container.folder.path().join("gateway"), process);
    let program = locate(container.record.decision())?;
    spec.mounts.push(jail::read_only_bind(&program, &inside));
    let joined = |handle: &Handle| Namespace {
        path: fd::path(handle).into(),
        ..Namespace::new(handle.kind)
    };
    let linux = &mut spec.linux;
    let namespaces = &mut linux.namespaces;
    namespaces.retain(|it| it.kind != NamespaceKind::Network);
    namespaces.extend(orders.mark.map(|_| joined(&namespace.network)));
    if let Some(user) = &namespace.user {
        namespaces.push(joined(user));
        linux.uid_mappings.clone_from(&workload.linux.uid_mappings);
        linux.gid_mappings.clone_from(&workload.linux.gid_mappings);
    }
    let input = fd::scratch()?;
    let written = input.write_all_at(&serde_json::to_vec(&orders)?, 0);
    written.context("write its orders")?;
    let layers = Layers {
        filter: Some(Filter::compile(&[Profile::parse(PROFILE)?])?),
        ..Layers::default()
    };
    let stdio = [input.into(), reports.into(), console.writer()?];
    jail::run_with(&spec, &layers, None, stdio, ends)
}
