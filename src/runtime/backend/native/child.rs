//! From a freshly cloned child to the workload. `create` and `exec` both end here.

use std::convert::Infallible;
use std::ffi::CStr;
use std::io::Write;
use std::os::fd::{AsFd, AsRawFd, RawFd};

use nix::errno::Errno;
use nix::sched::CloneFlags;
use nix::sys::prctl;
use nix::sys::signal::Signal;

use super::need::Need;
use crate::backend::Io;
use crate::backend::confine::{Kernel, Sealed, confine};
use crate::plan::ProcessPlan;
use base::error::{Context, Result};
use base::gate::Gate;
use base::process::{Channel, ENDING_SIGNALS};
use bundle::ContainerPath;
use linux::enforce::labels::Labels;
use linux::enforce::passwd::Passwd;
use linux::enforce::procfs::Procfs;
use linux::enforce::rootfs::Root;
use linux::enforce::terminal::Terminal;
use linux::enforce::{credentials, landlock, rlimits};
use linux::hooks::Subject;
use linux::host;

/// What every step in the child has at hand.
pub struct Newborn<'a> {
    pub plan: &'a ProcessPlan,
    pub channel: &'a Channel,
    pub procfs: Procfs,
    pub rootless: bool,
    labels: Labels,
}

/// How the child behaves once it is confined.
#[derive(Clone, Copy)]
pub struct AtGate<'a> {
    /// Whose `startContainer` hooks to run.
    pub subject: Option<Subject<'a>>,
    pub dies_with_caller: bool,
    /// Whether a failed `execve` goes to the gate. Otherwise it goes to the container's standard
    /// error and ends it with status 255, as under runc.
    pub reports_exec_failure: bool,
}

/// The whole life of the child, which returns only on failure. `enter` takes the child into the container.
pub fn become_workload(
    plan: &ProcessPlan,
    mut channel: Channel,
    io: Io,
    mut gate: Gate,
    at_gate: AtGate,
    enter: impl FnOnce(&Newborn) -> Result<(Root, Option<Terminal>)>,
) -> Option<u8> {
    let floor = 3 + io.preserved as RawFd + io.extra.len() as RawFd;
    let moved = match io.extra.is_empty() {
        true => Ok(()),
        false => channel.renumber(floor).and_then(|()| gate.renumber(floor)),
    };
    let sealed = moved.and_then(|()| {
        let child = Newborn::new(plan, &channel)?;
        let (root, terminal) = enter(&child)?;
        let inside = Linux {
            child,
            root,
            terminal,
            io,
            floor,
            gate: &gate,
            at_gate,
        };
        let mut sealed = confine(plan, inside)?;
        if let Some(listener) = sealed.listener.take() {
            channel.tell(Need::Listener, Some(listener.as_fd()))?;
        }
        Ok(sealed)
    });
    let Err(error) = start(&gate, at_gate, &channel.conclude(sealed)?);
    gate.fail(&error);
    Some(1)
}

fn start(gate: &Gate, at_gate: AtGate, sealed: &Sealed) -> Result<Infallible> {
    let Sealed { program, path, .. } = sealed;
    gate.wait()?;
    if let Some(subject) = at_gate.subject {
        subject.run_before_exec(&program.env)?;
    }
    let Err(error) = program.execute(path);
    if !at_gate.reports_exec_failure {
        let _ = std::io::stderr().write_all(format!("{error}\n").as_bytes());
        sys::process::exit(255);
    }
    Err(error)
}

impl<'a> Newborn<'a> {
    /// Does what needs the host's view or privileges.
    fn new(plan: &'a ProcessPlan, channel: &'a Channel) -> Result<Self> {
        let procfs = Procfs::open()?;
        procfs.set_oom_score(plan.oom_score_adj)?;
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

    /// A terminal from the devpts in `root`, if the process is to have one.
    pub fn terminal(&self, root: &Root) -> Result<Option<Terminal>> {
        let open = |size| Terminal::open(root, size);
        self.plan.terminal.map(open).transpose()
    }

    /// Returns in a new child of the runtime, which is inside the pid and time namespaces that this
    /// process has prepared. This process exits.
    pub fn continue_in_sibling(&self) -> Result<()> {
        // Unless the runtime is told of the sibling, each would wait for the other for ever.
        let (mut told, mut tell) = std::io::pipe().context("make a pipe")?;
        let forked = sys::process::fork(CloneFlags::CLONE_PARENT, None);
        if let Some(pid) = forked.context("start the container's process")? {
            let is_told = self.channel.name_successor(pid, Need::Forked).is_ok();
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
        self.labels.apply_to_keys(&self.procfs)?;
        match name.map_or(Ok(()), sys::task::join_session_keyring) {
            // The kernel has no keyrings.
            Err(Errno::ENOSYS) => Ok(()),
            result => result.context("join a session keyring (--no-new-keyring skips it)"),
        }
    }
}

/// A child that is inside its container.
struct Linux<'a> {
    child: Newborn<'a>,
    root: Root,
    terminal: Option<Terminal>,
    io: Io,
    /// The lowest descriptor number above all that the workload is to get.
    floor: RawFd,
    gate: &'a Gate,
    at_gate: AtGate<'a>,
}

impl Kernel for Linux<'_> {
    fn take_streams(&mut self) -> Result<()> {
        // A session of its own cuts the process off from its caller's terminal.
        rustix::process::setsid().context("start a session")?;
        let Some(terminal) = self.terminal.take() else {
            return Ok(());
        };
        let master = terminal.attach(self.child.plan.credentials.uid)?;
        self.child.channel.hand_over_terminal(master.as_fd())
    }

    fn passwd(&self) -> Result<Passwd> {
        Passwd::read(&self.root)
    }

    fn label(&self) -> Result<()> {
        self.child.labels.apply(&self.child.procfs)
    }

    fn landlock(&self, writable: &[ContainerPath]) -> Result<landlock::Rules> {
        landlock::Rules::new(&self.root, writable)
    }

    fn enter(&self, folder: &ContainerPath) -> Result<()> {
        self.root.enter(folder)
    }

    fn assume_credentials(&self) -> Result<()> {
        let warnings = self.child.plan.credentials.assume(self.child.rootless)?;
        let warn = |warning| self.child.channel.warn(warning);
        warnings.into_iter().try_for_each(warn)
    }

    fn shed_runtime(self) -> Result<()> {
        let [start, report] = self.gate.descriptors();
        let kept = [self.child.channel.as_fd(), start, report].map(|fd| fd.as_raw_fd());
        drop((self.child, self.root));
        shed_descriptors(self.io, self.floor, kept.into())
            .context("close the runtime's descriptors")?;
        sys::process::exit_on(&ENDING_SIGNALS).context("catch the signals that end the wait")?;
        if self.at_gate.dies_with_caller {
            // A change of user clears this, so it comes afterwards.
            prctl::set_pdeathsig(Signal::SIGKILL).context("tie the process to its caller")?;
        }
        Ok(())
    }
}

/// Closes the runtime's descriptors. Marking them close-on-exec is not enough: `execve` resolves its path
/// while they are still open, and `/proc/self/fd/N` would lead out of the container (CVE-2024-21626).
fn shed_descriptors(io: Io, floor: RawFd, kept: Vec<RawFd>) -> Result<()> {
    let move_up = |fd| rustix::io::fcntl_dupfd_cloexec(fd, floor);
    let moved: Result<Vec<_>, _> = io.extra.into_iter().map(move_up).collect();
    for (number, fd) in (3 + io.preserved as RawFd..).zip(moved?) {
        sys::fd::place(fd.as_fd(), number)?;
    }
    Ok(sys::fd::keep_only(floor as u32, kept)?)
}
