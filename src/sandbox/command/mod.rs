//! Runs one command in a sandbox, and stays with it until its session is over.

mod caller;
mod deadline;
pub mod flags;
mod parent;
mod verdict;

use std::ffi::OsString;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use nix::sys::signalfd::siginfo;

pub use caller::Caller;
pub(crate) use deadline::Deadline;
pub(crate) use parent::KILL_PATIENCE;
pub use parent::Parent;
pub(crate) use verdict::{Heard, cut_short};

use crate::{PATIENCE, Report};
use base::attend::{Attended, LAST_CALL, Late, attend};
use base::error::{Context, Result};
use base::process::{Channel, Ending, How, Running, null};
use base::pump::Pumps;
use base::{log, poll};
use runtime::backend::protocol::{Actor, Reply, Request, Run, Session, ShellCall};
use runtime::container::{self, Denials, JobControl, NOT_FORWARDED};
use runtime::store::Container;

/// For the init to start a command.
pub(crate) const START_PATIENCE: Duration = Duration::from_secs(60);

pub const NO_SESSION: &str =
    "the sandbox could start no process, as when it has as many as its cap allows";

#[derive(Default)]
pub struct Invocation {
    pub command: Vec<OsString>,
    /// Each is `NAME=VALUE`.
    pub env: Vec<OsString>,
    pub workdir: Option<PathBuf>,
    pub timeout: Option<Duration>,
    /// How long before SIGKILL it gets SIGTERM, at the timeout.
    pub grace: Duration,
    /// Whether to ask the gateway what it denied, which costs a round trip.
    pub counts_denials: bool,
    /// The sandbox exists for this one command.
    pub is_alone: bool,
    /// The shell session that runs the command, which is then text.
    pub shell: Option<String>,
}

/// A stream that is not given is empty, or goes nowhere.
pub type Streams = [Option<OwnedFd>; 3];

pub fn open_session(container: &Container, streams: Streams) -> Result<Session> {
    let [input, output, errors] = streams.map(|it| it.map_or_else(null, Ok));
    let stdio = Some([input?, output?, errors?]);
    Session::open(container.folder.path(), stdio, PATIENCE)
}

/// `env` goes before the invocation's own. Without a `session`, one is opened on the sandbox's link.
pub fn run(
    parent: Parent,
    invocation: Invocation,
    actor: Actor,
    env: Vec<OsString>,
    session: Option<Session>,
    caller: &mut Caller,
) -> Result<Report> {
    run_with(parent, invocation, actor, env, session, caller, &mut |_| {})
}

/// `listener` gets each reply as it comes, which may be long before the caller has read the output.
pub(crate) fn run_with(
    parent: Parent,
    invocation: Invocation,
    actor: Actor,
    mut env: Vec<OsString>,
    session: Option<Session>,
    caller: &mut Caller,
    listener: &mut dyn FnMut(&Reply),
) -> Result<Report> {
    let (container, started) = (parent.container(), Instant::now());
    let [args, own] = container::conceal(container, invocation.command, invocation.env)?;
    // A shell outlives any one caller's terminal.
    caller.terminal.take_if(|_| invocation.shell.is_some());
    env.extend(caller.terminal.map(|_| "TERM=xterm".into()));
    let has_callers_terminal = caller.terminal.is_some() && caller.requests.is_none();
    let mut run = Run {
        actor,
        args,
        env,
        terminal: caller.terminal,
        has_callers_terminal,
        is_merged: caller.is_merged,
        is_alone: invocation.is_alone,
        is_job: false,
    };
    let request = match invocation.shell {
        Some(name) => Request::Shell(Box::new(ShellCall {
            name,
            run,
            folder: invocation.workdir.map(Into::into),
            exports: own,
        })),
        None => {
            run.env.extend(own);
            Request::Run(Box::new(run))
        }
    };
    let oom_kills = || container.record.cgroup.oom_kills();
    let kills_before = if invocation.is_alone { 0 } else { oom_kills() };
    let watch = || Denials::watch(container);
    let denials = invocation.counts_denials.then(watch).flatten();
    let mut job_control = JobControl::default();
    if has_callers_terminal {
        job_control.take_terminal()?;
    }
    let is_direct = session.is_some();
    let session = session.map_or_else(|| open_session(container, caller.take_streams()?), Ok);
    let session = match session.and_then(|it| it.send(&request).map(|()| it)) {
        Ok(session) => Some(session),
        // The sandbox has just ended, which is the thing to report.
        Err(_) if parent.has_ended()? => None,
        Err(error) => return Err(error).context("reach the sandbox's init"),
    };
    let mut command = Command {
        parent,
        session,
        listener,
        job_control,
        owner: caller.owner.take(),
        requests: caller.requests.take(),
        has_terminal: caller.terminal.is_some(),
        start_by: started + START_PATIENCE,
        deadline: Deadline::new(invocation.timeout.map(|it| started + it), invocation.grace),
        is_hurried: false,
        is_complete: is_direct,
        heard: Heard {
            timeout: invocation.timeout,
            is_alone: invocation.is_alone,
            kills_before,
            ..Heard::default()
        },
    };
    let mut ending = attend(&mut command, &mut caller.pumps, caller.signals.as_ref())?;
    let (heard, has_answered) = (command.heard, command.session.is_none());
    if heard.exit.is_some() && !command.is_hurried {
        if !has_answered {
            ending = ending.because(How::Timeout, heard.lateness());
        } else if !command.is_complete {
            ending = verdict::cut_short(ending, parent.ending()?);
        }
    }
    if let (true, How::Timeout, Some(reason)) = (heard.is_alone, ending.how, &ending.reason) {
        container::note_reclaim(&container.record, reason.clone());
    }
    let denied = denials.and_then(|it| it.take().map_err(log::warn).ok());
    let exit = heard.exit.as_ref();
    Ok(Report {
        wall_seconds: Some(started.elapsed().as_secs_f64()),
        cpu_seconds: exit.and_then(|it| it.cpu_seconds),
        peak_memory: exit.and_then(|it| it.peak_memory),
        denied: Report::denials(&denied.unwrap_or_default()),
        sandbox: Some(container.record.id.clone()),
        has_answered: has_answered && exit.is_some(),
        left: heard.left,
        has_new_shell: heard.has_new_shell,
        has_ended_shell: exit.is_some_and(|it| it.ends_shell),
        ..Report::new(ending)
    })
}

/// A command that is under way.
struct Command<'a> {
    parent: Parent<'a>,
    /// Until it is over.
    session: Option<Session>,
    listener: &'a mut dyn FnMut(&Reply),
    job_control: JobControl,
    owner: Option<Running>,
    requests: Option<Channel>,
    has_terminal: bool,
    start_by: Instant,
    deadline: Deadline,
    is_hurried: bool,
    /// Whether the end of the session shows that no output was lost on its way.
    is_complete: bool,
    heard: Heard,
}

impl Command<'_> {
    /// One that comes too late shows as the end of the session.
    fn send(&self, request: Request) {
        let _ = self.session.as_ref().map(|it| it.send(&request));
    }

    fn cancel(&mut self) {
        self.deadline.next = Some(Instant::now());
    }

    fn escalate(&mut self) -> Result<()> {
        self.heard.is_late = true;
        match self.deadline.escalate(self.parent.kill_patience()) {
            Some(request) => self.send(request),
            None => self.give_up()?,
        }
        Ok(())
    }

    fn give_up(&mut self) -> Result<()> {
        self.session = None;
        self.parent.give_up()
    }

    /// A workload can undo SIGSTOP, but a frozen one would not die with this process.
    fn suspend(&mut self, pumps: &mut Pumps) -> Result<()> {
        self.send(Request::SignalGroup(libc::SIGSTOP));
        pumps.turn(&[], Some(Duration::ZERO))?;
        let stopped = self.job_control.stop(self.deadline.next);
        if self.has_terminal {
            self.send(Request::Resize(caller::window()));
        }
        self.send(Request::SignalGroup(libc::SIGCONT));
        stopped
    }
}

impl Attended for Command<'_> {
    fn events(&self) -> Vec<BorrowedFd<'_>> {
        let owner = self.owner.as_ref().map(AsFd::as_fd);
        let steering = owner.or(self.requests.as_ref().map(AsFd::as_fd));
        let events = [self.session.as_ref().map(AsFd::as_fd), steering];
        Vec::from_iter(events.into_iter().map_while(|it| it))
    }

    fn due(&self) -> Option<Duration> {
        if self.session.is_none() && !self.heard.is_concluded {
            return Some(Duration::ZERO);
        }
        let is_starting = self.session.is_some() && !self.heard.has_started;
        let times = [self.deadline.next, is_starting.then_some(self.start_by)];
        times.into_iter().flatten().min().map(poll::until)
    }

    fn advance(&mut self, ready: &[bool], pumps: &mut Pumps) -> Result<Option<Ending>> {
        if ready.get(1) == Some(&true) {
            match self.requests.as_ref().and_then(|it| it.receive().ok()?) {
                Some(Request::End) => self.cancel(),
                Some(request) => self.send(request),
                None => {
                    (self.owner, self.requests) = (None, None);
                    self.cancel();
                }
            }
        }
        let session = self.session.as_ref().filter(|_| ready[0]);
        match session.map(Session::receive).transpose()? {
            Some(None) => {
                self.is_complete |= self.session.take().is_some_and(|it| it.is_complete())
            }
            Some(Some(Reply::Stopped)) if self.has_terminal && self.requests.is_none() => {
                self.suspend(pumps)?
            }
            Some(Some(reply)) => {
                (self.listener)(&reply);
                self.heard.note(reply);
            }
            None => {}
        }
        if self.heard.is_concluded {
            return Ok(None);
        }
        if self.heard.exit.is_some() || self.session.is_none() {
            // A command that has ended in time must not be timed out for its last output.
            self.deadline.next = self
                .deadline
                .next
                .map(|it| it.max(Instant::now() + LAST_CALL));
            self.deadline.is_ending = false;
            return self.heard.conclude(self.parent).map(Some);
        }
        if self.deadline.is_over() {
            self.escalate()?;
        } else if !self.heard.has_started && self.start_by <= Instant::now() {
            self.give_up()?;
        }
        Ok(None)
    }

    fn signal(&mut self, info: &siginfo, pumps: &mut Pumps) -> Result<bool> {
        match info.ssi_signo as i32 {
            libc::SIGALRM => self.cancel(),
            libc::SIGWINCH if self.has_terminal => self.send(Request::Resize(caller::window())),
            libc::SIGTSTP => self.suspend(pumps)?,
            signal if NOT_FORWARDED.contains(&signal) => {}
            signal => {
                self.send(match info.ssi_code {
                    // What a terminal sends is for the whole job.
                    libc::SI_KERNEL => Request::SignalGroup(signal),
                    _ => Request::Signal(signal),
                });
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The init decides how long late output may take, and then ends the session. At the deadline it is told to
    /// hurry, and after that only a reader that has stalled can be holding the session up.
    fn awaits_output(&mut self, _: &Pumps, late: &Late) -> Option<Duration> {
        self.session.as_ref()?;
        let last_call = Instant::now() + LAST_CALL;
        if late.is_hurried && !std::mem::replace(&mut self.is_hurried, true) {
            self.deadline.next = Some(last_call);
        }
        if self.deadline.is_over() {
            (!std::mem::replace(&mut self.deadline.is_ending, true)).then_some(())?;
            self.send(Request::End);
            self.deadline.next = Some(last_call);
        }
        Some(self.deadline.next.map_or(Duration::MAX, poll::until))
    }
}
