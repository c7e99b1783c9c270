//! A workload in the guest, confined by the native backend.

use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Mode, OFlags, StatxFlags};

use super::super::protocol::{Reply, Request, Workload};
use super::containers::Container;
use crate::backend::native::{Ending, ExecLaunch, Launch, Placing};
use base::link::{Channel, sessions};
use base::mirror::Mirror;
use base::process::{self, KILLED, Running};
use base::pump::{Flow, Pumps};
use linux::enforce::terminal;

use crate::backend::{Io, Spawned};
use crate::plan::{Plan, ProcessPlan};
use base::error::{Context, Result, bail};
use base::gate::{Gate, Starter};
use bundle::Spec;
use linux::enforce::cgroup::Cgroup;
use linux::hooks::Subject;

pub struct Attended {
    child: Running,
    starter: Option<Starter>,
    /// The master of its terminal, which `pumps` join to the session's input and output.
    terminal: Option<OwnedFd>,
    pumps: Pumps,
    /// The cgroup that ends with this process, if it is a container's first.
    cgroup: Option<Cgroup>,
    /// The shares that are bound into its container.
    shares: Vec<PathBuf>,
}

impl Attended {
    pub fn create(workload: Workload, stdio: [OwnedFd; 3]) -> Result<Self> {
        let Workload {
            id,
            mut spec,
            layers,
            joins,
            is_merged,
        } = workload;
        for (kind, owner) in joins {
            let pid = Container::get(&owner)?.running()?.pid;
            let namespaces = spec.linux.namespaces.iter_mut();
            for namespace in namespaces.filter(|namespace| namespace.kind == kind) {
                namespace.path = format!("/proc/{pid}/ns/{}", kind.proc_name()).into();
            }
        }
        let shares = mount_shares(&spec);
        let plan = Plan::unjudged(&spec, &layers.back())?;
        let cgroup = Container::locate_cgroup(&id)?;
        let (gate, starter) = Gate::direct()?;
        let launch = Launch {
            ending: Ending {
                subject: Some(Subject {
                    id: &id,
                    bundle: Path::new("/"),
                    annotations: &spec.annotations,
                    hooks: &spec.hooks,
                }),
                dies_with_caller: false,
                reports_exec_failure: false,
            },
            on_fork: &|pid| Container::record(&id, &cgroup, pid),
            ..Launch::new(&plan, Placing::Make(&cgroup))
        };
        let spawned = launch.spawn(io(&stdio, is_merged)?, gate)?;
        Ok(Self {
            cgroup: Some(cgroup),
            shares,
            ..Self::new(spawned, starter, stdio)?
        })
    }

    pub fn exec(workload: Workload, stdio: [OwnedFd; 3]) -> Result<Self> {
        let Workload {
            id,
            spec,
            layers,
            is_merged,
            ..
        } = workload;
        let plan = ProcessPlan::unjudged(&spec, &layers.back())?;
        let container = Container::get(&id)?;
        let init = container.running()?;
        let cgroup = container.cgroup.for_exec(init.pid, &[])?;
        let (gate, starter) = Gate::direct()?;
        // Only with pipes of its own can this session tell whether something still holds them at the end.
        let ((from_output, output), (from_errors, errors)) = (sessions::pipe()?, sessions::pipe()?);
        let given = io(&[stdio[0].try_clone()?, output, errors], is_merged)?;
        let spawned = ExecLaunch::new(&plan, &init, &cgroup).spawn(given, gate)?;
        let readers = [stdio[1].try_clone()?, stdio[2].try_clone()?];
        let mut attended = Self::new(spawned, starter, stdio)?;
        if attended.terminal.is_none() {
            for (from, to) in [from_output, from_errors].iter().zip(&readers) {
                attended
                    .pumps
                    .join(from.as_fd(), to.as_fd(), Flow::Output)?;
            }
        }
        Ok(attended)
    }

    fn new(spawned: Spawned, starter: Starter, [stdin, stdout, _]: [OwnedFd; 3]) -> Result<Self> {
        let mut pumps = Pumps::default();
        if let Some(master) = &spawned.terminal {
            pumps.join(stdin.as_fd(), master.as_fd(), Flow::Input)?;
            pumps.join(master.as_fd(), stdout.as_fd(), Flow::Output)?;
        }
        Ok(Self {
            child: Running::open(spawned.child.release()).context("watch the workload")?,
            starter: Some(starter),
            terminal: spawned.terminal,
            pumps,
            cgroup: None,
            shares: Vec::new(),
        })
    }

    /// Follows the host's requests until the process ends. If the host leaves first, it is killed.
    pub fn attend(mut self, channel: &Channel) -> Result<()> {
        let followed = self.follow(channel);
        self.child.signal(libc::SIGKILL)?;
        // Without a pid namespace of its own, nothing else would end the rest of the container.
        self.cgroup
            .as_ref()
            .map_or(Ok(()), |cgroup| cgroup.kill_all(libc::SIGKILL))?;
        let status = process::wait(self.child.pid)?;
        self.pumps.await_late_output(None)?;
        self.pumps.finish(None)?;
        if followed? {
            let out_of_memory =
                status == KILLED && self.cgroup.is_some_and(|cgroup| cgroup.oom_kills() > 0);
            channel.send(&Reply::Exited {
                status,
                out_of_memory,
            })?;
        }
        Ok(())
    }

    /// Returns whether the host is still there.
    fn follow(&mut self, channel: &Channel) -> Result<bool> {
        channel.send(&Reply::Done)?;
        loop {
            match self
                .pumps
                .turn(&[channel.as_fd(), self.child.as_fd()], None)?[..]
            {
                [true, _] => {}
                [_, true] => return Ok(true),
                _ => continue,
            }
            match channel.receive()? {
                None => return Ok(false),
                Some(Request::Start) => {
                    channel.send(&self.start().map_or_else(Reply::failed, |()| Reply::Done))?
                }
                Some(Request::Signal(signal)) => self.child.signal(signal)?,
                Some(Request::Resize(size)) => self
                    .terminal
                    .as_ref()
                    .map_or(Ok(()), |it| terminal::resize(it.as_fd(), size))
                    .context("resize the terminal")?,
                Some(_) => bail!("that request needs a session of its own"),
            }
        }
    }

    fn start(&mut self) -> Result<()> {
        // Docker rewrites resolv.conf and hosts between `create` and `start`, sooner than the size
        // that we cached expires. A share that can't be examined has nothing cached.
        for share in &self.shares {
            let _ = rustix::fs::statx(
                CWD,
                share,
                AtFlags::STATX_FORCE_SYNC,
                StatxFlags::BASIC_STATS,
            );
        }
        self.starter
            .take()
            .context("the process has been started already")?
            .start()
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
    let binds = spec
        .mounts
        .iter()
        .filter(|mount| mount.is_bind())
        .map(|mount| PathBuf::from(&mount.source));
    let shares: Vec<_> = binds.chain([spec.root.path.clone()]).collect();
    for share in &shares {
        let _ = rustix::fs::open(
            share,
            OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC,
            Mode::empty(),
        );
    }
    shares
}
