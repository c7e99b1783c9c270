//! Containers on the host's own kernel.
//!
//! [`Launch`] and [`ExecLaunch`] know nothing of the state store, so the same code also jails a VMM and
//! confines the workload inside a guest.

mod child;
mod exec;
mod init;
mod launch;
mod need;
mod parent;

use std::ffi::CString;
use std::path::Path;

use rustix::fs::{AtFlags, CWD, StatxFlags};
use rustix::mount::UnmountFlags;

pub use child::AtGate;
pub use exec::ExecLaunch;
pub use launch::Launch;

use super::{Backend, Exec, Io, Spawned};
use crate::plan::Plan;
use crate::store::{Container, Record};
use base::error::{Context, Result};
use base::gate::Gate;
use bundle::{NamespaceKind, Spec};
use linux::network::native::PendingNamespace;
use policy::Tier;

/// For a container in the host's mount namespace: the id of the mount that its root folder was on
/// before. Its mounts outlive it, and this tells `destroy` whether they were made.
const MOUNT_BEFORE: &str = "mount-before";

pub struct Native;

impl Backend for Native {
    /// A network namespace belongs to the user namespace of its maker, so a container with one of its
    /// own has to make it there.
    fn begin_network(&self, spec: &Spec, tier: Tier) -> Option<PendingNamespace> {
        let is_possible = spec.namespace(NamespaceKind::User).is_none();
        (is_possible && spec.creates(NamespaceKind::Network))
            .then(|| PendingNamespace::begin(tier > Tier::Trusted))?
    }

    fn create(&self, container: &Container, plan: &Plan, io: Io, gate: Gate) -> Result<Spawned> {
        let record = &container.record;
        if !plan.namespaces.has(NamespaceKind::Mount) {
            let before = mount_id(&record.spec().root.path);
            let before = before.context("examine the root filesystem")?;
            let folder = &container.folder;
            folder.write(MOUNT_BEFORE, before.as_bytes(), 0o600)?;
        }
        let decision = record.decision();
        let is_filtered = decision.egress.is_some() || decision.local.is_some();
        let launch = Launch {
            at_gate: AtGate {
                subject: Some(container.hooks()),
                dies_with_caller: record.options.kind.is_sandbox(),
                reports_exec_failure: record.options.kind.is_sandbox(),
            },
            keyring: keyring(record),
            no_pivot: record.options.no_pivot,
            maps_root: true,
            local_rule: decision.local_in_kernel(),
            hands_over_network: is_filtered && !rustix::process::geteuid().is_root(),
            on_fork: &|pid| container.set_init(pid),
            ..Launch::new(plan, Some(&record.cgroup))
        };
        launch.spawn(io, gate)
    }

    fn exec(&self, container: &Container, exec: Exec, io: Io, gate: Gate) -> Result<Spawned> {
        let record = &container.record;
        let init = container.expect_running()?;
        let cgroup = record.cgroup.for_exec(init.pid, exec.cgroups)?;
        let entry = ExecLaunch {
            subject: Some(container.hooks()),
            keyring: keyring(record),
            plan: exec.plan,
            init: &init,
            cgroup: &cgroup,
        };
        let spawned = entry.spawn(io, gate)?;
        record.join_resctrl(spawned.child.pid())?;
        Ok(spawned)
    }

    fn kill(&self, container: &Container, signal: i32, all: bool) -> Result<()> {
        let cgroup = &container.record.cgroup;
        let has_own_pids = container.record.spec().creates(NamespaceKind::Pid);
        // Only a pid namespace of its own dies with its first process, and on cgroup v1 a frozen
        // process does not die until it is thawed.
        let is_fatal = signal == libc::SIGKILL;
        let all = all || (is_fatal && (!has_own_pids || cgroup.is_frozen()));
        if all && !cgroup.hierarchies.is_empty() {
            cgroup.kill_all(signal)?;
            if !is_fatal {
                return Ok(());
            }
        }
        let init = container.folder.running()?;
        init.map_or(Ok(()), |init| init.signal(signal))
    }

    fn destroy(&self, container: &Container) -> Result<()> {
        let spec = container.record.spec();
        if spec.namespace(NamespaceKind::Mount).is_some() {
            return Ok(());
        }
        let root = &spec.root.path;
        let before = container.folder.read(MOUNT_BEFORE)?.unwrap_or_default();
        if !before.is_empty() && mount_id(root).is_ok_and(|now| now.as_bytes() != before) {
            rustix::mount::unmount(root, UnmountFlags::DETACH)
                .with_context(|| format!("unmount {}", root.display()))?;
        }
        Ok(())
    }
}

fn keyring(record: &Record) -> Option<CString> {
    let name = CString::new(format!("_ses.{}", record.id)).ok();
    name.filter(|_| !record.options.no_new_keyring)
}

fn mount_id(path: &Path) -> Result<String> {
    let stat = rustix::fs::statx(CWD, path, AtFlags::empty(), StatxFlags::MNT_ID)?;
    Ok(stat.stx_mnt_id.to_string())
}
