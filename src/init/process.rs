//! Stays with a session's process until it has ended: a container's first, an exec, or a sandbox's command.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::siginfo;
use nix::sys::time::TimeValLike;
use nix::unistd::Pid;
use rustix::fs::Mode;
use rustix::process::WaitOptions;

use super::keyboard::Keyboard;
use super::leftovers::Leftovers;
use super::remains::{self, Heir, Whose};
use super::switchboard::Job;
use super::{tree, watchdog};
use base::attend::{Attended, Late, attend, usual_wait};
use base::error::{Context, Result, bail, unless};
use base::poll;
use base::process::{Channel, Ending, KILLED, Signals};
use base::pump::{Flow, Pumps};
use linux::enforce::terminal;
use linux::network::hop::cards;
use runtime::backend::protocol::{Exit, Reply, Request};

pub type Stdio = [OwnedFd; 3];

/// The process that a session stays with.
pub struct Process {
    /// If its program could not even be executed, this is the status that it has instead.
    pub pid: Result<Pid, u8>,
    pub scope: Scope,
    /// Lets it through its gate.
    pub start: Option<Box<dyn FnOnce() -> Result<()>>>,
    /// The master of its terminal, or else the pipes of its own that it writes to. With pipes of its own, a job that
    /// it leaves behind keeps no caller waiting.
    pub outputs: Vec<OwnedFd>,
    pub has_terminal: bool,
    /// The other side of that terminal, if the terminal controls a session of the process's own.
    pub slave: Option<OwnedFd>,
    /// The pipe of its own that it reads, if it has one.
    pub input: Option<OwnedFd>,
}

/// What ends with a process.
pub enum Scope {
    Exec(Box<dyn Ward>),
    Container(Box<dyn Ward>),
    /// All that is beneath the session, if the host says so. It comes with the OOM kills before it.
    Command {
        is_alone: bool,
        is_job: bool,
        oom_kills: u64,
    },
}

/// What a session does for a container or an exec while that runs, which depends on the guest's kernel.
pub trait Ward {
    /// Kills the rest of a container.
    fn end(&self) {}

    fn is_out_of_memory(&self) -> bool {
        false
    }

    /// Readable when [`Self::advance`] has something to do.
    fn event(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn due(&self) -> Option<Duration> {
        None
    }

    /// Returns the process's status as `wait` gave it, if the process has ended and is no child of the session's.
    fn advance(&mut self, _has_event: bool) -> Result<Option<i32>> {
        Ok(None)
    }

    /// Another child of the session's has ended.
    fn reaped(&mut self, _child: Pid, _status: i32) {}
}

impl Ward for () {}

/// A pipe that a workload of any uid can open again as `/dev/stdout`.
pub fn pipe() -> Result<(OwnedFd, OwnedFd)> {
    let (read, write) = std::io::pipe()?;
    // gVisor's pipes have a fixed mode, and can only be given away.
    unless(&[libc::EPERM], rustix::fs::fchmod(&read, Mode::from(0o666)))?;
    Ok((read.into(), write.into()))
}

/// The pumps go on meanwhile, since their background may be the link that brings the request.
pub fn receive(channel: &Channel, pumps: &mut Pumps) -> Result<Option<Request>> {
    channel.receive_after(&mut |socket| {
        while pumps.background.is_some() && !pumps.turn(&[socket], None)?[0] {}
        Ok(())
    })
}

/// Returns the process's status, once the session has nothing more to do.
pub fn serve(
    process: Result<Process>,
    channel: Channel,
    stdio: Stdio,
    pumps: &mut Pumps,
) -> Result<u8> {
    let mut process = match process {
        Ok(process) => process,
        Err(error) => return channel.send(&Reply::failed(error)).map(|()| Ending::FAILED),
    };
    let signals = &Signals::catch(SigSet::all())?;
    let [input, output, errors] = stdio;
    let mut keyboard = None;
    let (slave, own_input) = (process.slave.take(), process.input.take());
    match process.terminal().or(own_input.as_ref()) {
        Some(master) if process.has_terminal && super::is_gvisor() => {
            keyboard = Some(Keyboard::new(input, master.try_clone()?, slave))
        }
        Some(to) => pumps.join({ input }.as_fd(), to.as_fd(), Flow::Input)?,
        None => drop(input),
    }
    drop(own_input);
    for (from, to) in process.outputs.iter().zip([&output, &errors]) {
        pumps.join(from.as_fd(), to.as_fd(), Flow::Output)?;
    }
    let mut served = Served {
        status: process.pid.err().map(|it| i32::from(it) << 8),
        process,
        keyboard,
        channel: &channel,
        signals,
        leftovers: Leftovers::new([output.as_fd(), errors.as_fd()]),
        exit: Exit::default(),
        ends_all: false,
        state: State::Running,
    };
    channel.send(&Reply::Done)?;
    // A command needs no word to start. It comes after the reply, since it could kill this session at once.
    let is_command = matches!(served.process.scope, Scope::Command { .. });
    if let Some(start) = served.process.start.take_if(|_| is_command) {
        start()?;
    }
    let is_job = matches!(served.process.scope, Scope::Command { is_job: true, .. });
    let declared = is_job.then(|| Job::Background.declare());
    let ending = attend(&mut served, pumps, Some(signals));
    // Once a command has ended, its jobs may stay whatever happens.
    if served.state == State::Running {
        served.process.end();
    }
    let Served { process, .. } = served;
    drop((errors, declared));
    if matches!(process.scope, Scope::Command { is_alone, .. } if !is_alone) {
        // `kill` must still reach what a job has left, wherever that writes.
        let is_needed = process.may_write() || is_job && has_descendants();
        let heir = if !is_needed {
            drop((channel, output));
            None
        } else if is_job {
            // A job has no input, and each byte of its output was counted as it was read and as it was written.
            let told = channel.send(&Reply::Wrote(pumps.moved / 2));
            told.ok().map(|()| Heir::Present(channel, output))
        } else {
            let heir = Heir::invite(&channel).ok();
            drop((channel, output));
            heir
        };
        *pumps = Pumps::default();
        remains::stay(&process.outputs, Whose::Own, heir, signals)?;
    }
    ending.map(|it| it.own_status())
}

fn has_descendants() -> bool {
    let all = tree::beneath(Pid::this(), |_| false);
    all.iter().any(tree::Member::is_alive)
}

impl Process {
    /// The master.
    fn terminal(&self) -> Option<&OwnedFd> {
        self.outputs.first().filter(|_| self.has_terminal)
    }

    /// Says whether its terminal, if it has one, puts a carriage return before each newline.
    pub fn with_returns(self, adds_returns: bool) -> Result<Self> {
        let master = self.terminal().filter(|_| !adds_returns);
        master.map_or(Ok(()), |it| terminal::add_no_returns(it.as_fd()))?;
        Ok(self)
    }

    /// Whether more output can come, after its end. In gVisor a terminal does not show that it has no writers.
    fn may_write(&self) -> bool {
        remains::are_open(&self.outputs)
            && (has_descendants() || self.outputs.iter().any(remains::has_bytes))
    }

    fn ward(&self) -> Option<&dyn Ward> {
        match &self.scope {
            Scope::Exec(ward) | Scope::Container(ward) => Some(&**ward),
            Scope::Command { .. } => None,
        }
    }

    /// It may have just ended.
    fn signal(&self, signal: i32, to_group: bool) {
        let is_alone = matches!(self.scope, Scope::Command { is_alone: true, .. });
        let target = self.pid.map(|pid| match signal {
            _ if !to_group => pid.as_raw(),
            // A sandbox that has one command is suspended as a whole.
            libc::SIGSTOP | libc::SIGCONT if is_alone => -1,
            _ => -pid.as_raw(),
        });
        let _ = target.map(|it| sys::process::kill(Pid::from_raw(it), signal));
    }

    fn end(&self) {
        match self.scope {
            Scope::Command { .. } => tree::end(Pid::this(), |_| false),
            _ => self.signal(libc::SIGKILL, false),
        }
        self.ward().inspect(|ward| ward.end());
    }
}

#[derive(PartialEq)]
enum State {
    Running,
    /// The process has ended, and more output may come.
    Ended,
    /// The host waits for no more.
    Dismissed,
}

struct Served<'a> {
    process: Process,
    keyboard: Option<Keyboard>,
    channel: &'a Channel,
    signals: &'a Signals,
    leftovers: Leftovers<'a>,
    /// As `wait` gave it.
    status: Option<i32>,
    exit: Exit,
    /// Whether all that it started ends with it.
    ends_all: bool,
    state: State,
}

impl Served<'_> {
    fn obey(&mut self, request: Request) -> Result<()> {
        match request {
            Request::Resize(size) => {
                // It fails only if the terminal is gone.
                let master = self.process.terminal();
                let _ = master.map(|it| terminal::resize(it.as_fd(), size));
                // gVisor tells nobody.
                if let (Some(_), Ok(leader)) = (&self.keyboard, self.process.pid) {
                    tree::signal_session(leader, Signal::SIGWINCH);
                }
            }
            _ if self.state != State::Running => {
                if let Scope::Command { is_job: true, .. } = self.process.scope {
                    Whose::Own.obey(&request, &[]);
                }
                self.state = State::Dismissed;
            }
            Request::Start => {
                let start = self.process.start.take();
                let started = start
                    .context("the process has been started already")
                    .and_then(|it| it());
                self.answer(started)?;
            }
            Request::Cards(all) => self.answer(cards::configure(&all))?,
            Request::Signal(signal) => self.process.signal(signal, false),
            Request::SignalGroup(signal) => self.process.signal(signal, true),
            Request::Terminate => {
                self.ends_all = true;
                self.process.signal(libc::SIGTERM, false);
            }
            Request::End => self.process.end(),
            _ => bail!("that request needs a session of its own"),
        }
        Ok(())
    }

    fn answer(&self, done: Result<()>) -> Result<()> {
        self.channel
            .send(&done.map_or_else(Reply::failed, |()| Reply::Done))
    }

    fn reap(&mut self) -> Result<()> {
        let is_command = matches!(self.process.scope, Scope::Command { .. });
        let changes = WaitOptions::NOHANG | WaitOptions::UNTRACED;
        // No second signal would tell of an end that is missed here.
        let next = || unless(&[libc::ECHILD], rustix::process::wait(changes)).map(Option::flatten);
        while let Some((pid, status)) = next()? {
            let pid = Pid::from_raw(pid.as_raw_pid());
            match status.stopping_signal() {
                stopped if Ok(pid) != self.process.pid => {
                    if let (None, Scope::Container(ward)) = (stopped, &mut self.process.scope) {
                        ward.reaped(pid, status.as_raw());
                    }
                }
                Some(libc::SIGTSTP) if is_command => self.channel.send(&Reply::Stopped)?,
                Some(_) => {}
                // What it has left behind is reaped later, and does not count as its usage.
                None => {
                    self.status = Some(status.as_raw());
                    break;
                }
            }
        }
        Ok(())
    }

    /// It has no more to do once the process has ended.
    fn ward(&self) -> Option<&dyn Ward> {
        self.process.ward().filter(|_| self.state == State::Running)
    }

    fn report(&mut self, ending: &Ending) -> Result<()> {
        let status = ending.own_status();
        // The watchdog's signal comes before its kill, but a later signal may have been read first.
        let has_signal = || poll::ready([poll::input(self.signals.as_fd())], Some(Duration::ZERO));
        while status != 0 && has_signal()?[0] {
            watchdog::note(&self.signals.next()?, &mut self.exit);
        }
        let usage = getrusage(UsageWho::RUSAGE_CHILDREN)?;
        let cpu_time = usage.user_time() + usage.system_time();
        self.channel.send(&Reply::Exited(Exit {
            status,
            signal: ending.signal.map(|it| it as u8),
            out_of_memory: match &self.process.scope {
                Scope::Exec(_) => false,
                Scope::Container(ward) => status == KILLED && ward.is_out_of_memory(),
                Scope::Command {
                    oom_kills: before, ..
                } => status != 0 && (self.exit.out_of_memory || watchdog::oom_kills() > *before),
            },
            // gVisor also counts the time that a process waits for a CPU.
            cpu_seconds: (!super::is_gvisor()).then_some(cpu_time.num_microseconds() as f64 / 1e6),
            peak_memory: Some(usage.max_rss().unsigned_abs() << 10).filter(|&it| it > 0),
            ..self.exit
        }))
    }
}

impl Attended for Served<'_> {
    fn events(&self) -> Vec<BorrowedFd<'_>> {
        let typing = self.keyboard.as_ref().and_then(Keyboard::event);
        let own = [
            Some(self.channel.as_fd()),
            self.ward().and_then(Ward::event),
        ];
        Vec::from_iter(own.into_iter().chain([typing]).flatten())
    }

    fn due(&self) -> Option<Duration> {
        let at_once = self.status.map(|_| Duration::ZERO);
        let typing = self.keyboard.as_ref().and_then(Keyboard::due);
        let all = [at_once, typing, self.ward().and_then(Ward::due)];
        all.into_iter().flatten().min()
    }

    fn advance(&mut self, ready: &[bool], pumps: &mut Pumps) -> Result<Option<Ending>> {
        // While a pipe is held here, its writer never learns that the reader has gone.
        if !self.process.has_terminal && pumps.count() < self.process.outputs.len() {
            self.process.outputs.retain(|it| pumps.reads(it.as_fd()));
        }
        let mut others = ready[1..].iter().copied();
        let has_event = self
            .ward()
            .and_then(Ward::event)
            .and_then(|_| others.next());
        if let Scope::Exec(ward) | Scope::Container(ward) = &mut self.process.scope
            && self.state == State::Running
            && self.status.is_none()
        {
            self.status = ward.advance(has_event == Some(true))?;
        }
        if let Some(ending) = self.status.take().map(Ending::of_status) {
            if self.ends_all || matches!(self.process.scope, Scope::Container(_)) {
                // Its pid is no longer its own.
                self.process.pid = Err(0);
                self.process.end();
            }
            (self.state, self.keyboard) = (State::Ended, None);
            return self.report(&ending).map(|()| Some(ending));
        }
        // What could not be typed is tried again.
        if let Some(keyboard) = &mut self.keyboard {
            let _ = keyboard.advance(others.next() == Some(true));
        }
        match ready[0].then(|| receive(self.channel, pumps)).transpose()? {
            Some(None) if self.state == State::Running => bail!("the host has left"),
            Some(request) => self.obey(request.unwrap_or(Request::End))?,
            None => {}
        }
        Ok(None)
    }

    fn signal(&mut self, signal: &siginfo, _: &mut Pumps) -> Result<bool> {
        match signal.ssi_signo as i32 {
            libc::SIGCHLD => self.reap()?,
            _ if !rustix::process::getpid().is_init() => watchdog::note(signal, &mut self.exit),
            // That is about this process's own output, or the command has had it from its terminal already.
            number if number == libc::SIGPIPE || signal.ssi_code == libc::SI_KERNEL => {}
            // As a container's first process, this one gets what is meant for its command.
            number => self.process.signal(number, false),
        }
        Ok(false)
    }

    fn awaits_output(&mut self, pumps: &Pumps, late: &Late) -> Option<Duration> {
        let is_read = |it: &OwnedFd| pumps.reads(it.as_fd());
        match self.process.scope {
            _ if self.state == State::Dismissed || late.is_hurried => None,
            // Nothing outlives a command that is alone, so output that is on its way to a file counts too.
            Scope::Command { is_alone, .. } => (is_alone
                || self.process.outputs.iter().any(is_read))
            .then(|| self.leftovers.patience(pumps))?,
            _ => usual_wait(pumps, late),
        }
    }
}
