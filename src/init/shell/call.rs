//! Stays with one call until the shell has finished it, or abandoned it.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use nix::sys::signalfd::siginfo;
use nix::unistd::{Uid, fchown, geteuid};

use super::interpreter::Interpreter;
use super::script;
use crate::process::{Stdio, pipe};
use crate::remains::{self, Heir, Whose};
use crate::{command, tree, watchdog};
use base::attend::{Attended, Late, attend};
use base::error::{Result, ensure};
use base::poll;
use base::process::{Channel, Ending, Given, Signals, helpers, status_after};
use base::pump::{Flow, Outlet, Pumps};
use runtime::backend::protocol::{Exit, Reply, Request, Run, ShellCall};

/// How often the shell is asked whether it is back at its prompt.
const TICK: Duration = Duration::from_millis(50);
/// While the text is more than its pipe holds.
const FEEDING: Duration = Duration::from_millis(1);
/// For the shell to abandon a call, before it is killed. It may have been told to ignore the signals.
const TO_ABANDON: Duration = Duration::from_secs(5);
/// For the output of what the call has left behind, which becomes a job's after that.
const LATE_OUTPUT: Duration = Duration::from_millis(200);

/// The signal with which this request ends a call, if it does.
pub fn fatal_signal(request: &Request) -> Option<i32> {
    match *request {
        Request::End => Some(libc::SIGKILL),
        Request::Terminate => Some(libc::SIGTERM),
        Request::Signal(signal) | Request::SignalGroup(signal) => {
            (signal == libc::SIGKILL || status_after(signal).is_some()).then_some(signal)
        }
        _ => None,
    }
}

pub fn serve(
    shell: &mut Interpreter,
    request: ShellCall,
    host: &Channel,
    stdio: Stdio,
    signals: &Signals,
) -> Result<()> {
    let user = |run: &Run| run.actor.user.as_ref().map(|it| (it.uid, it.gid));
    let (name, owner) = (&request.name, user(&shell.run));
    ensure!(
        user(&request.run) == owner,
        "another user has started the shell session {name}. Give the same --user, or another name"
    );
    let [input, output, errors] = stdio;
    let (from_output, to_output) = pipe()?;
    let (from_errors, to_errors) = pipe()?;
    let (from_text, to_text) = pipe()?;
    let mut text = Outlet::own(to_text)?;
    text.queue = script::text(&request, shell.status)?;
    let mut pumps = Pumps::default();
    pumps.join(from_output.as_fd(), output.as_fd(), Flow::Output)?;
    pumps.join(from_errors.as_fd(), errors.as_fd(), Flow::Output)?;
    let merged = if request.run.is_merged {
        &to_output
    } else {
        &to_errors
    };
    let pipes = [&input, &to_output, merged, &from_text].map(AsFd::as_fd);
    if let Some(uid) = owner
        .map(|it| Uid::from_raw(it.0))
        .filter(|&it| it != geteuid())
    {
        // Only in gVisor does opening them depend on it.
        let _ = pipes.map(|it| fchown(it, Some(uid), None));
    }
    let mut call = Call {
        shell,
        host: Some(host),
        text: Some(text),
        outputs: vec![from_output, from_errors],
        tick: Instant::now() + TICK,
        oom_kills: watchdog::oom_kills(),
        exit: Exit::default(),
        ends_all: false,
        state: State::Running,
    };
    call.feed();
    call.shell.begin(pipes)?;
    drop((input, to_output, to_errors, from_text));
    attend(&mut call, &mut pumps, Some(signals))?;
    let Call { shell, outputs, .. } = call;
    match remains::are_open(&outputs) {
        true => leave(shell, &outputs, host, signals),
        false => Ok(()),
    }
}

/// Starts a process that stays with what the call has left behind.
fn leave(
    shell: &Interpreter,
    outputs: &[OwnedFd],
    host: &Channel,
    signals: &Signals,
) -> Result<()> {
    let heir = Heir::invite(host).ok();
    let mut kept = Vec::from_iter(outputs.iter().map(AsFd::as_fd).chain([signals.as_fd()]));
    if let Some(Heir::Awaited(line)) = &heir {
        kept.push(line.as_fd());
    }
    let given = Given::only(&kept);
    let stay = || {
        // Only their own user can see which processes hold the output. The folder may be gone.
        let _ = command::act_as(&shell.run.actor);
        remains::stay(outputs, Whose::Shells(shell.pid), heir, signals)
    };
    helpers::ERRAND.start(given, stay)?.release();
    Ok(())
}

#[derive(Clone, Copy)]
enum State {
    Running,
    /// The shell has been told to abandon the call for this signal. After SIGKILL it has only until this time.
    Abandoning(i32, Option<Instant>),
    /// It has. A signal that it has yet to act on would hit the next call, so it has to answer once more.
    Settling(i32, Instant),
    /// More output may come until this time.
    Ended(Instant),
}

struct Call<'a> {
    shell: &'a mut Interpreter,
    /// Until it has left.
    host: Option<&'a Channel>,
    /// Until all of it is in its pipe.
    text: Option<Outlet>,
    outputs: Vec<OwnedFd>,
    tick: Instant,
    /// Those before it.
    oom_kills: u64,
    exit: Exit,
    /// Whether all that it started ends with it.
    ends_all: bool,
    state: State,
}

impl Call<'_> {
    fn feed(&mut self) {
        self.text
            .take_if(|text| !matches!(text.flush(), Ok(Some(_))) || text.queue.is_empty());
    }

    fn obey(&mut self, request: &Request) {
        let fatal = fatal_signal(request);
        self.ends_all |= matches!(request, Request::Terminate) || fatal == Some(libc::SIGKILL);
        match (self.state, fatal, request) {
            (State::Ended(_), ..) => self.state = State::Ended(Instant::now()),
            (State::Settling(..) | State::Abandoning(_, Some(_)), ..) => {}
            (_, Some(libc::SIGKILL), _) => {
                self.state = State::Abandoning(libc::SIGKILL, Some(Instant::now() + TO_ABANDON));
                self.kill();
            }
            (_, Some(signal), _) => {
                self.state = State::Abandoning(signal, None);
                self.interrupt();
                tree::signal(&self.shell.started(), signal);
            }
            (_, None, &(Request::Signal(signal) | Request::SignalGroup(signal))) => {
                tree::signal(&self.shell.started(), signal);
            }
            _ => {}
        }
    }

    /// It comes before any signal for the call's processes, or the shell would go on to its next command.
    fn interrupt(&self) {
        // SIGINT is for a builtin that waits, such as `read`.
        for signal in [script::ABANDON, Signal::SIGINT, Signal::SIGCONT] {
            self.shell.signal(signal);
        }
    }

    fn kill(&self) {
        self.interrupt();
        self.end_started();
    }

    fn end_started(&self) {
        tree::end_found(self.shell.pid, || self.shell.started());
    }

    fn on_tick(&mut self) {
        self.tick = Instant::now() + TICK;
        match self.state {
            State::Abandoning(_, Some(limit)) | State::Settling(_, limit)
                if limit <= Instant::now() =>
            {
                self.shell.signal(Signal::SIGKILL);
            }
            // At its prompt it gets no more signals, since each would make it skip the question.
            State::Abandoning(_, Some(_)) if self.shell.is_busy() => self.kill(),
            _ if self.shell.is_busy() => {}
            _ => self.shell.ask(),
        }
    }

    /// `status` is the shell's answer, if one has come.
    fn ending(&mut self, status: Option<u8>) -> Option<Ending> {
        match (self.state, status) {
            _ if self.shell.ending.is_some() => self.shell.ending.clone(),
            (State::Running, Some(status)) => Some(Ending::exited(status)),
            (State::Abandoning(signal, _), Some(_)) => {
                self.state = State::Settling(signal, Instant::now() + TO_ABANDON);
                self.shell.ask_anew();
                None
            }
            (State::Settling(signal, _), Some(_)) => Some(Ending::signaled(signal)),
            _ => None,
        }
    }

    fn conclude(&mut self, ending: &Ending) {
        if self.ends_all {
            self.end_started();
        }
        self.shell.release_streams();
        self.shell.status = ending.own_status();
        self.state = State::Ended(Instant::now() + LATE_OUTPUT);
        let has_failed = self.shell.status != 0;
        let exit = Exit {
            status: self.shell.status,
            signal: ending.signal.map(|it| it as u8),
            out_of_memory: has_failed
                && (self.exit.out_of_memory || watchdog::oom_kills() > self.oom_kills),
            ends_shell: self.shell.ending.is_some(),
            ..self.exit
        };
        // The shell goes on without a host that has left.
        let _ = self.host.map(|it| it.send(&Reply::Exited(exit)));
    }
}

impl Attended for Call<'_> {
    fn events(&self) -> Vec<BorrowedFd<'_>> {
        let events = [self.host.map(AsFd::as_fd), self.shell.event()];
        Vec::from_iter(events.into_iter().flatten())
    }

    fn due(&self) -> Option<Duration> {
        match self.state {
            State::Ended(_) => None,
            _ if self.text.is_some() => Some(FEEDING),
            _ => Some(poll::until(self.tick)),
        }
    }

    fn advance(&mut self, ready: &[bool], pumps: &mut Pumps) -> Result<Option<Ending>> {
        // While a pipe is held here, its writer never learns that the reader has gone.
        if pumps.count() < self.outputs.len() {
            self.outputs.retain(|it| pumps.reads(it.as_fd()));
        }
        self.feed();
        let mut ready = ready.iter().copied();
        if let Some(host) = self.host.filter(|_| ready.next() == Some(true)) {
            let request = host.receive().ok().flatten();
            self.host = request.as_ref().map(|_| host);
            self.obey(&request.unwrap_or(Request::End));
        }
        let status = (ready.next() == Some(true)).then(|| self.shell.hear());
        if let State::Ended(_) = self.state {
            return Ok(None);
        }
        let ending = self.ending(status.flatten());
        match &ending {
            Some(ending) => self.conclude(ending),
            None if self.tick <= Instant::now() => self.on_tick(),
            None => {}
        }
        Ok(ending)
    }

    fn signal(&mut self, signal: &siginfo, _: &mut Pumps) -> Result<bool> {
        watchdog::note(signal, &mut self.exit);
        self.shell.reap();
        Ok(false)
    }

    fn awaits_output(&mut self, pumps: &Pumps, _: &Late) -> Option<Duration> {
        let State::Ended(limit) = self.state else {
            return None;
        };
        Some(poll::until(limit)).filter(|left| !left.is_zero() && !pumps.is_empty())
    }
}
