//! Starts a workload in a microVM, confined by the native backend.

use std::os::fd::OwnedFd;
use std::path::PathBuf;

use rustix::fs::{AtFlags, CWD, Mode, OFlags, StatxFlags};

use super::containers::Container;
use crate::process::{Process, Scope, Stdio, Ward, pipe};
use base::error::Result;
use base::gate::Gate;
use base::log;
use base::mirror::Mirror;
use bundle::Spec;
use linux::enforce::cgroup::Cgroup;
use linux::hooks::Subject;
use runtime::backend::native::{AtGate, ExecLaunch, Launch};
use runtime::backend::protocol::Workload;
use runtime::backend::{Io, Spawned};
use runtime::plan::{Plan, ProcessPlan};

pub fn create(workload: Workload, stdio: &Stdio) -> Result<Process> {
    let id = workload.id;
    let mut spec = workload.spec;
    for (kind, owner) in workload.joins {
        let pid = Container::get(&owner)?.running()?.pid;
        let namespaces = spec.linux.namespaces.iter_mut();
        for namespace in namespaces.filter(|namespace| namespace.kind == kind) {
            namespace.path = format!("/proc/{pid}/ns/{}", kind.proc_name()).into();
        }
    }
    let shares = mount_shares(&spec);
    let plan = Plan::unjudged(&spec, &workload.layers.back())?;
    let cgroup = Container::locate_cgroup(&id)?;
    let (gate, starter) = Gate::direct()?;
    let launch = Launch {
        at_gate: AtGate {
            subject: Some(Subject {
                id: &id,
                bundle: &workload.bundle,
                annotations: &spec.annotations,
                hooks: &spec.hooks,
            }),
            dies_with_caller: false,
            reports_exec_failure: false,
        },
        on_fork: &|pid| Container::record(&id, &cgroup, pid),
        ..Launch::new(&plan, Some(&cgroup))
    };
    let spawned = launch.spawn(io(stdio, workload.is_merged)?, gate)?;
    let start = move || {
        // Docker rewrites resolv.conf and hosts between `create` and `start`, sooner than the size
        // that the guest has cached expires. A share that can't be examined has nothing cached.
        for share in &shares {
            let sync = AtFlags::STATX_FORCE_SYNC;
            let _ = rustix::fs::statx(CWD, share, sync, StatxFlags::BASIC_STATS);
        }
        starter.start()
    };
    let scope = Scope::Container(Box::new(cgroup));
    Ok(process(spawned, scope, Vec::new(), start))
}

pub fn exec(workload: Workload, stdio: &Stdio) -> Result<Process> {
    let plan = ProcessPlan::unjudged(&workload.spec, &workload.layers.back())?;
    let container = Container::get(&workload.id)?;
    let init = container.running()?;
    let cgroup = container.cgroup.for_exec(init.pid, &[])?;
    let (gate, starter) = Gate::direct()?;
    let (from_output, output) = pipe()?;
    let (from_errors, errors) = pipe()?;
    let given = io(&[stdio[0].try_clone()?, output, errors], workload.is_merged)?;
    let launch = ExecLaunch {
        plan: &plan,
        init: &init,
        cgroup: &cgroup,
        subject: None,
        keyring: None,
    };
    let spawned = launch.spawn(given, gate)?;
    let pipes = vec![from_output, from_errors];
    let scope = Scope::Exec(Box::new(()));
    Ok(process(spawned, scope, pipes, || starter.start()))
}

/// Without a pid namespace of its own, nothing but its cgroup would end the rest of a container.
impl Ward for Cgroup {
    fn end(&self) {
        self.kill_all(libc::SIGKILL).unwrap_or_else(log::error);
    }

    fn is_out_of_memory(&self) -> bool {
        self.oom_kills() > 0
    }
}

fn process(
    spawned: Spawned,
    scope: Scope,
    pipes: Vec<OwnedFd>,
    start: impl FnOnce() -> Result<()> + 'static,
) -> Process {
    Process {
        pid: Ok(spawned.child.release()),
        scope,
        start: Some(Box::new(start)),
        has_terminal: spawned.terminal.is_some(),
        slave: None,
        input: None,
        outputs: spawned.terminal.map_or(pipes, |master| vec![master]),
    }
}

fn io([input, output, errors]: &[OwnedFd; 3], is_merged: bool) -> Result<Io> {
    let errors = if is_merged { output } else { errors };
    let [stdin, stdout, stderr] = [input, output, errors].map(OwnedFd::try_clone);
    Ok(Io {
        stdio: [Some(stdin?), Some(stdout?), Some(stderr?)],
        ..Io::default()
    })
}

/// Each shared folder becomes a filesystem of its own when it is first opened, which keeps the
/// inode numbers of the host's filesystems apart. The backend reports a share that is missing.
fn mount_shares(spec: &Spec) -> Vec<PathBuf> {
    let binds = spec.mounts.iter().filter(|mount| mount.is_bind());
    let binds = binds.map(|mount| PathBuf::from(&mount.source));
    let shares: Vec<_> = binds.chain([spec.root.path.clone()]).collect();
    for share in &shares {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let _ = rustix::fs::open(share, flags, Mode::empty());
    }
    shares
}
