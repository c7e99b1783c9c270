//! The session of one command. It stays for as long as anything that the command started does.

use std::ffi::CString;
use std::fs::{self, File};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use nix::sys::prctl;
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::signal::SigSet;
use nix::sys::time::TimeValLike;
use nix::unistd::{Pid, getegid, geteuid};
use rustix::fs::{Mode, OFlags};
use rustix::process::{Gid, WaitId, WaitIdOptions, WaitOptions};
use rustix::stdio::{stderr, stdin, stdout};
use rustix::termios::{self, OptionalActions, OutputModes};

use crate::leftovers::Leftovers;
use crate::protocol::{Ended, Errand, Excess, Nudge, Order, Reply, Run};
use crate::{init, tree};
use base::error::{Context, Failure, Result, bail, unless};
use base::link::{Channel, sessions};
use base::log;
use base::process::{self, Signals};
use base::pump::{Flow, Pumps};
use bundle::ConsoleSize;
use linux::enforce::program::Program;
use linux::enforce::{credentials, terminal};

/// A command's process that has its streams, and waits to be told what to be.
pub struct Standby {
    pid: Pid,
    orders: Channel,
    /// What it writes to, and with a terminal that one's master.
    outputs: Vec<OwnedFd>,
}

struct Session {
    signals: Signals,
    command: Pid,
    pumps: Pumps,
    outputs: Vec<OwnedFd>,
    oom_kills: Option<u64>,
}

/// A `standby` must be one with no terminal, as `order` must then be.
pub fn run(
    base: &Program,
    order: &Order,
    run: &Run,
    standby: Option<Standby>,
    channel: Channel,
    stdio: [OwnedFd; 3],
) -> Result<()> {
    let readers = [stdio[1].try_clone()?, stdio[2].try_clone()?];
    let started = program(base, run)
        .and_then(|_| standby.map_or_else(|| Standby::fork(base, &stdio[0], run.terminal), Ok));
    let mut session = match started.and_then(|it| Session::start(it, order, run, stdio)) {
        Ok(session) => session,
        Err(error) => {
            end_all();
            return channel.send(&Reply::Failed(Failure::from(&error)));
        }
    };
    match session.follow(&channel) {
        // The command has ended, and whatever happens now its jobs may stay.
        Ok(()) => drop(session.await_late_output(&channel, &readers)),
        Err(_) => end_all(),
    }
    drop(readers);
    // The host reports what it could not deliver.
    let _ = std::mem::take(&mut session.pumps).finish(None);
    drop(channel);
    session.linger()
}

fn end_all() {
    tree::end(Pid::this(), |_| false);
}

/// The host has this count too, unless the sandbox is in a microVM.
fn oom_kills() -> Option<u64> {
    fs::read_to_string("/sys/fs/cgroup/memory.events")
        .ok()?
        .lines()
        .find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
}

impl Standby {
    pub fn fork(base: &Program, input: &OwnedFd, terminal: Option<ConsoleSize>) -> Result<Self> {
        let (streams, outputs) = match terminal {
            Some(size) => {
                let (master, slave) = open_terminal(size).context("make a terminal")?;
                (
                    [slave.try_clone()?, slave.try_clone()?, slave],
                    vec![master],
                )
            }
            // With pipes of its own, a background job keeps no caller waiting.
            None => {
                let (from_output, to_output) = sessions::pipe()?;
                let (from_errors, to_errors) = sessions::pipe()?;
                (
                    [input.try_clone()?, to_output, to_errors],
                    vec![from_output, from_errors],
                )
            }
        };
        let (ours, theirs) = UnixStream::pair()?;
        let orders = Channel::new(ours, 0, None)?;
        let theirs = Channel::new(theirs, usize::MAX, None)?;
        let become_command = || match prepare(&streams, terminal.is_some())
            .and_then(|()| await_order(base, &theirs))
        {
            Ok(program) => init::execute(&program),
            Err(error) => {
                log::error(error);
                126
            }
        };
        // The watchdog may be about to make room.
        let fork = || sys::process::plain_fork(become_command);
        let mut forks =
            (0..100).map(|_| fork().inspect_err(|_| std::thread::sleep(Duration::from_millis(10))));
        let pid = forks
            .find(Result::is_ok)
            .unwrap_or_else(fork)
            .context("start the command, for which --pids may leave no room")?;
        Ok(Self {
            pid,
            orders,
            outputs,
        })
    }

    /// Returns it if it is `wanted`, and no command has stopped or killed it meanwhile.
    pub fn keep_if(self, wanted: bool) -> Option<Self> {
        let untouched = WaitIdOptions::EXITED
            | WaitIdOptions::STOPPED
            | WaitIdOptions::NOHANG
            | WaitIdOptions::NOWAIT;
        if wanted && matches!(rustix::process::waitid(WaitId::All, untouched), Ok(None)) {
            return Some(self);
        }
        let _ = sys::process::kill(self.pid, libc::SIGKILL).map(|()| process::wait(self.pid));
        None
    }
}

impl Order {
    /// Takes this process to its user and its folder.
    pub(super) fn enter(&self) -> Result<()> {
        let (uid, gid) = self.user;
        let groups = Vec::from_iter(self.groups.iter().map(|&it| Gid::from_raw(it)));
        let set_groups = || rustix::thread::set_thread_groups(&groups).context("set the groups");
        if self.user != (geteuid().as_raw(), getegid().as_raw()) {
            if matches!(self.errand, Errand::Run(_)) {
                // Only opening /dev/stdout and its like depends on it.
                let _ = [stdin(), stdout(), stderr()]
                    .map(|it| nix::unistd::fchown(it, Some(uid.into()), None));
            }
            set_groups()?;
            credentials::set_ids(uid, gid)?;
        } else if uid == 0 && rustix::process::getgroups()? != groups {
            // Only a contained root can. Any other has the groups that the policy gave this init.
            unless(&[libc::EPERM], set_groups())?;
        }
        self.cwd.iter().try_for_each(|it| {
            std::env::set_current_dir(it).with_context(|| format!("enter {it:?}"))
        })
    }
}

fn await_order(base: &Program, orders: &Channel) -> Result<Program> {
    let order: Order = orders.receive()?.context("its session has ended")?;
    let Errand::Run(run) = &order.errand else {
        bail!("it was given no command")
    };
    if run.is_merged {
        sys::fd::place(stdout(), 2)?;
    }
    order.enter().and_then(|()| program(base, run))
}

impl Session {
    fn start(
        Standby {
            pid,
            orders,
            outputs,
        }: Standby,
        order: &Order,
        run: &Run,
        [input, output, errors]: [OwnedFd; 3],
    ) -> Result<Self> {
        let (oom_kills, mut pumps) = (oom_kills(), Pumps::default());
        orders.send(order)?;
        if run.terminal.is_some() {
            pumps.join(input.as_fd(), outputs[0].as_fd(), Flow::Input)?;
        }
        outputs
            .iter()
            .zip([output, errors])
            .try_for_each(|(from, to)| pumps.join(from.as_fd(), to.as_fd(), Flow::Output))?;
        Ok(Self {
            signals: Signals::catch(SigSet::all())?,
            command: pid,
            pumps,
            outputs,
            oom_kills,
        })
    }

    fn follow(&mut self, channel: &Channel) -> Result<()> {
        channel.send(&Reply::Started)?;
        let (mut excess, mut ends_all) = (None, false);
        loop {
            let before = self.pumps.count();
            let ready = self
                .pumps
                .turn(&[self.signals.as_fd(), channel.as_fd()], None)?;
            if self.pumps.count() < before {
                // While a pipe is held here, its writer never learns that the reader has gone.
                let is_pipe = |it: &OwnedFd| base::fd::kind(it).is_ok_and(|kind| kind.is_fifo());
                self.outputs
                    .retain(|it| !is_pipe(it) || self.pumps.reads(it.as_fd()));
            }
            if ready[0] {
                let signal = self.signals.next()?;
                let is_told = |it: &Excess| signal.ssi_signo == it.signal() as u32;
                excess = [Excess::Memory, Excess::Processes]
                    .into_iter()
                    .find(is_told)
                    .or(excess);
                while let Ok(Some((pid, status))) =
                    rustix::process::wait(WaitOptions::NOHANG | WaitOptions::UNTRACED)
                {
                    match (
                        pid.as_raw_pid() == self.command.as_raw(),
                        status.stopping_signal(),
                    ) {
                        (true, Some(libc::SIGTSTP)) => channel.send(&Reply::Stopped)?,
                        (true, None) => {
                            if ends_all {
                                end_all();
                            }
                            return channel
                                .send(&Reply::Ended(self.ended(status.as_raw(), excess)?));
                        }
                        _ => {}
                    }
                }
            } else if ready[1] {
                match channel.receive()?.context("the host has left")? {
                    Nudge::Signal {
                        signal,
                        to_group,
                        is_final,
                    } => {
                        ends_all |= is_final;
                        let target = self.command.as_raw() * if to_group { -1 } else { 1 };
                        // It may have just ended.
                        let _ = sys::process::kill(Pid::from_raw(target), signal);
                    }
                    Nudge::Resize(size) => drop(
                        self.outputs
                            .first()
                            .map(|it| terminal::resize(it.as_fd(), size)),
                    ),
                    Nudge::End => end_all(),
                }
            }
        }
    }

    /// For as long as something holds the command's streams and may be about to finish, or until the host speaks.
    fn await_late_output(&mut self, channel: &Channel, readers: &[OwnedFd; 2]) -> Result<()> {
        let mut leftovers = Leftovers::new(readers.each_ref().map(AsFd::as_fd));
        while self.outputs.iter().any(|it| self.pumps.reads(it.as_fd()))
            && let Some(time) = leftovers.patience(&self.pumps)
        {
            if self.pumps.turn(&[channel.as_fd()], Some(time))?[0]
                && !matches!(channel.receive()?, Some(Nudge::Resize(_)))
            {
                break;
            }
        }
        Ok(())
    }

    fn ended(&self, status: i32, mut excess: Option<Excess>) -> Result<Ended> {
        // The watchdog's signal comes before its kill, but a later one may be read first.
        while base::poll::ready(
            [base::poll::input(self.signals.as_fd())],
            Some(Duration::ZERO),
        )?[0]
        {
            let signal = self.signals.next()?.ssi_signo;
            excess = [Excess::Memory, Excess::Processes]
                .into_iter()
                .find(|it| signal == it.signal() as u32)
                .or(excess);
        }
        let usage = getrusage(UsageWho::RUSAGE_CHILDREN)?;
        Ok(Ended {
            status,
            excess: excess.or((oom_kills() > self.oom_kills).then_some(Excess::Memory)),
            // gVisor also counts the time that a process waits for a CPU.
            cpu_seconds: (!super::is_gvisor()).then_some(
                (usage.user_time() + usage.system_time()).num_microseconds() as f64 / 1e6,
            ),
            peak_memory: usage.max_rss().unsigned_abs() << 10,
        })
    }

    /// A background job must neither block nor die for writing to where nobody reads any more.
    fn linger(self) -> Result<()> {
        let null = File::options().write(true).open("/dev/null")?;
        let mut pumps = Pumps::default();
        self.outputs
            .iter()
            .try_for_each(|from| pumps.join(from.as_fd(), null.as_fd(), Flow::Output))?;
        loop {
            match rustix::process::wait(WaitOptions::NOHANG) {
                Err(_) => return Ok(()),
                Ok(Some(_)) => {}
                Ok(None) if pumps.turn(&[self.signals.as_fd()], None)?[0] => {
                    self.signals.next()?;
                }
                Ok(None) => {}
            }
        }
    }
}

fn program(base: &Program, run: &Run) -> Result<Program> {
    let strings = |words: &[std::ffi::OsString]| {
        words
            .iter()
            .map(|it| CString::new(it.clone().into_vec()).ok())
            .collect::<Option<Vec<_>>>()
    };
    let (args, added) = strings(&run.args)
        .filter(|it| !it.is_empty())
        .zip(strings(&run.env))
        .context("the command is empty, or has a NUL")?;
    let name = |it: &CString| {
        it.as_bytes()
            .split(|&byte| byte == b'=')
            .next()
            .map(<[u8]>::to_vec)
    };
    let mut env = base.env.clone();
    for entry in added {
        env.retain(|it| name(it) != name(&entry));
        env.push(entry);
    }
    Ok(Program { args, env })
}

/// It becomes this session's, so that the command is a job that ^Z can stop.
fn open_terminal(size: ConsoleSize) -> Result<(OwnedFd, OwnedFd)> {
    let open = |path: &str| {
        rustix::fs::open(
            path,
            OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC,
            Mode::empty(),
        )
    };
    let master = open("/dev/ptmx")?;
    rustix::pty::unlockpt(&master)?;
    let slave = open(&rustix::pty::ptsname(&master, Vec::new())?.to_string_lossy())?;
    rustix::process::ioctl_tiocsctty(&slave)?;
    terminal::resize(master.as_fd(), size)?;
    // The caller's terminal adds the carriage returns.
    let mut settings = termios::tcgetattr(&slave)?;
    settings.output_modes.remove(OutputModes::ONLCR);
    termios::tcsetattr(&slave, OptionalActions::Now, &settings)?;
    Ok((master, slave))
}

fn prepare(streams: &[OwnedFd; 3], has_terminal: bool) -> Result<()> {
    rustix::process::setpgid(None, None)?;
    if has_terminal {
        termios::tcsetpgrp(&streams[0], rustix::process::getpid())?;
    }
    (0..)
        .zip(streams)
        .try_for_each(|(number, stream)| sys::fd::place(stream.as_fd(), number))?;
    // Without this the OOM killer still takes the largest process, which is seldom the init.
    let _ = prctl::set_dumpable(true).map(|()| fs::write("/proc/self/oom_score_adj", "1000"));
    Ok(prctl::set_dumpable(false)?)
}
