//! From a freshly cloned child to the workload. `create` and `exec` both end here.

use std::convert::Infallible;
use std::ffi::{CStr, CString};
use std::io::Write;
use std::os::fd::{AsFd, RawFd};

use nix::errno::Errno;
use nix::sched::CloneFlags;
use nix::sys::prctl;
use nix::sys::signal::Signal;
use nix::unistd::getpid;
use rustix::fs::{Mode, OFlags};

use super::channel::{Channel, Message};
use crate::backend::Io;
use crate::enforce::labels::Labels;
use crate::enforce::procfs::Procfs;
use crate::enforce::program::Program;
use crate::enforce::rootfs::Root;
use crate::enforce::terminal::Terminal;
use crate::enforce::{credentials, landlock, rlimits};
use crate::error::{Context, Error, Result};
use crate::gate::{ENDING_SIGNALS, Gate};
use crate::hooks::{Stage, Subject};
use crate::plan::ProcessPlan;
use crate::{host, sys};

/// The order of confinement, from inside the container's namespaces, cgroup and root.
fn confine(child: &Child, root: &Root, terminal: Option<Terminal>) -> Result<(Program, CString)> {
    let plan = child.plan;
    let mut program = plan.program.clone();
    // A session of its own cuts the process off from its caller's terminal.
    rustix::process::setsid().context("start a session")?;
    if let Some(terminal) = terminal {
        let master = terminal.attach(plan.credentials.uid)?;
        child
            .channel
            .send_with(&Message::Terminal, master.as_fd())?;
    }
    program.default_home(root, plan.credentials.uid)?;
    rustix::process::umask(Mode::from(plan.umask));
    plan.tuning.apply()?;
    child.labels.apply(child.procfs)?;
    let landlock = plan
        .landlock
        .as_ref()
        .map(|writable| landlock::Rules::new(root, writable));
    let landlock = landlock.transpose().map_err(Error::unenforceable)?;

    // The folder may be open only to root, or, as on NFS, only to the user.
    let entered = enter_working_folder(plan, root);
    for warning in plan
        .credentials
        .assume(child.rootless)
        .map_err(Error::unenforceable)?
    {
        child.channel.send(&Message::Warning(warning))?;
    }
    entered.or_else(|_| enter_working_folder(plan, root))?;
    if plan.no_new_privileges {
        prctl::set_no_new_privs()
            .context("set no_new_privs")
            .map_err(Error::unenforceable)?;
    }
    landlock
        .map_or(Ok(()), landlock::Rules::restrict)
        .map_err(Error::unenforceable)?;
    let path = program.find()?;
    Ok((program, path))
}

/// The last steps, which leave the process nothing of the runtime's but its channel and gate.
fn seal(
    plan: &ProcessPlan,
    channel: &mut Channel,
    gate: &mut Gate,
    io: Io,
    ending: Ending,
) -> Result<()> {
    shed_descriptors(channel, gate, io).context("close the runtime's descriptors")?;
    sys::process::reset_signals().context("reset the signals")?;
    sys::process::exit_on(&ENDING_SIGNALS).context("catch the signals that end the wait")?;
    if ending.dies_with_caller {
        // A change of user clears this, so it comes afterwards.
        prctl::set_pdeathsig(Signal::SIGKILL).context("tie the process to its caller")?;
    }
    rlimits::apply(&plan.rlimits).map_err(Error::unenforceable)?;
    if let Some(filter) = &plan.filter
        && let Some(listener) = filter.install().map_err(Error::unenforceable)?
    {
        channel.send_with(&Message::Listener, listener.as_fd())?;
    }
    channel.send(&Message::Ready)
}

/// What every step in the child has at hand.
pub struct Child<'a> {
    pub plan: &'a ProcessPlan,
    pub channel: &'a Channel,
    pub procfs: &'a Procfs,
    pub rootless: bool,
    labels: Labels,
}

/// How the child behaves once it is confined.
#[derive(Clone, Copy)]
pub struct Ending<'a> {
    /// Whose `startContainer` hooks to run.
    pub subject: Option<Subject<'a>>,
    pub dies_with_caller: bool,
    pub reports_exec_failure: bool,
}

/// The whole life of the child. `enter` takes it into the container. It returns only on failure,
/// with the status to exit with.
pub fn become_workload(
    plan: &ProcessPlan,
    mut channel: Channel,
    mut io: Io,
    mut gate: Gate,
    ending: Ending,
    enter: impl FnOnce(&Child) -> Result<(Root, Option<Terminal>)>,
) -> u8 {
    let confined = Procfs::open().and_then(|procfs| {
        let child = Child::new(plan, &channel, &procfs, &mut io)?;
        let (root, terminal) = enter(&child)?;
        confine(&child, &root, terminal)
    });
    match confined.and_then(|found| seal(plan, &mut channel, &mut gate, io, ending).map(|()| found))
    {
        Ok((program, path)) => {
            let Err(error) = start(&gate, ending, &program, &path);
            gate.fail(&error);
        }
        // If the runtime is gone, there is nobody to tell.
        Err(error) => drop(channel.send(&Message::Failed(error))),
    }
    1
}

fn start(gate: &Gate, ending: Ending, program: &Program, path: &CString) -> Result<Infallible> {
    gate.wait()?;
    if let Some(subject) = ending
        .subject
        .filter(|subject| !subject.hooks.start_container.is_empty())
    {
        subject.run_with(Stage::StartContainer, Some(getpid()), Some(&program.env))?;
    }
    let Err(error) = program.execute(path);
    if !ending.reports_exec_failure {
        let _ = std::io::stderr().write_all(format!("{error}\n").as_bytes());
        sys::process::exit(255);
    }
    Err(error)
}

impl<'a> Child<'a> {
    /// Does what needs the host's view or privileges.
    fn new(
        plan: &'a ProcessPlan,
        channel: &'a Channel,
        procfs: &'a Procfs,
        io: &mut Io,
    ) -> Result<Self> {
        for (number, stream) in (0..).zip(&mut io.stdio) {
            if let Some(stream) = stream.take() {
                sys::fd::place(stream.as_fd(), number).context("set a standard stream")?;
            }
        }
        if let Some(score) = plan.oom_score_adj {
            procfs
                .write("self/oom_score_adj", &score.to_string())
                .context("set process.oomScoreAdj")?;
        }
        let mut labels = plan.labels.clone();
        labels.check_host()?;
        let rootless = host::is_rootless();
        // From here to `execve`, no container can trace it or reach its descriptors through /proc.
        prctl::set_dumpable(false).context("become non-dumpable")?;
        rlimits::make_room(&plan.rlimits)?;
        Ok(Self {
            plan,
            channel,
            procfs,
            rootless,
            labels,
        })
    }

    /// Returns in a new child of the runtime, which is inside the pid and time namespaces that this
    /// process has prepared. This process exits.
    pub fn continue_in_sibling(&self) -> Result<()> {
        // Unless the runtime is told of the sibling, each would wait for the other for ever.
        let (mut told, mut tell) = std::io::pipe().context("make a pipe")?;
        let forked = sys::process::fork(CloneFlags::CLONE_PARENT, None);
        if let Some(pid) = forked.context("start the container's process")? {
            let is_told = self.channel.send(&Message::Forked(pid.as_raw())).is_ok();
            sys::process::exit((!is_told || tell.write_all(&[0]).is_err()).into());
        }
        drop(tell);
        let heard = std::io::Read::read_exact(&mut told, &mut [0]).ok();
        heard.context("the process that prepared the container has died")?;
        self.channel.await_answer().map(drop)
    }

    /// In a user namespace that was joined: becomes its root if it has one, or else the final user.
    pub fn become_mapped_user(&self) -> Result<()> {
        let own = &self.plan.credentials;
        prctl::set_keepcaps(true).context("keep capabilities across the change of user")?;
        credentials::set_ids(0, 0).or_else(|_| credentials::set_ids(own.uid, own.gid))
    }

    /// Keeps the container out of its caller's session keyring.
    pub fn join_keyring(&self, name: Option<&CStr>) -> Result<()> {
        match name.map_or(Ok(()), sys::task::join_session_keyring) {
            // The kernel has no keyrings.
            Err(Errno::ENOSYS) => Ok(()),
            result => result.context("join a session keyring (--no-new-keyring skips it)"),
        }
    }
}

/// It is resolved inside the root, so that no link in `/proc` can lead it to the host.
fn enter_working_folder(plan: &ProcessPlan, root: &Root) -> Result<()> {
    let folder = root.open_as(&plan.cwd, OFlags::PATH | OFlags::DIRECTORY);
    let entered = folder.and_then(|folder| Ok(rustix::process::fchdir(folder)?));
    entered.with_context(|| format!("chdir to cwd (\"{}\") set in config.json failed", plan.cwd))
}

/// Marking them close-on-exec is not enough: `execve` resolves its path while they are still open,
/// and `/proc/self/fd/N` would lead out of the container (CVE-2024-21626).
fn shed_descriptors(channel: &mut Channel, gate: &mut Gate, io: Io) -> Result<()> {
    let first_extra = 3 + io.preserved as RawFd;
    let floor = first_extra + io.extra.len() as RawFd;
    if !io.extra.is_empty() {
        channel.renumber(floor)?;
        gate.renumber(floor)?;
        let moved = io
            .extra
            .into_iter()
            .map(|fd| rustix::io::fcntl_dupfd_cloexec(fd, floor));
        for (number, fd) in (first_extra..).zip(moved.collect::<Result<Vec<_>, _>>()?) {
            sys::fd::place(fd.as_fd(), number)?;
        }
    }
    let [start, report] = gate.descriptors();
    Ok(sys::fd::keep_only(
        floor as u32,
        &[channel.as_fd(), start, report],
    )?)
}
