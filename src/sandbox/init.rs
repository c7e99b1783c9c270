//! The first process of a sandbox. The kernel shields pid 1 from signals and leaves it every
//! orphan, which an ordinary command does not expect, so the command runs as this one's child.

use std::env;
use std::ffi::{OsStr, OsString};
use std::io::{self, IsTerminal};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::time::{Duration, Instant};

use nix::sys::signal::SigSet;
use nix::unistd::Pid;
use rustix::process::WaitOptions;
use rustix::stdio::{stderr, stdout};

use super::leftovers::Leftovers;
use super::relay::Relay;
use base::error::{Context, Error, Result, ensure};
use base::log;
use base::process::{ENDING_SIGNALS, Signals, exit_status, status_after};
use base::pump::{LAST_CALL, Pumps};
use linux::enforce::program::Program;
use runtime::container::SUSPEND_CUE;

/// The hidden subcommand that runs it.
pub const COMMAND: &str = "sandbox-init";

/// Its option that says that the arguments and the environment are spelled by [`spell_bytes`].
pub const BYTES: &str = "--bytes";

/// Its option that says after how many milliseconds the host will kill it.
pub const TIMEOUT: &str = "--timeout=";

/// Its option that has it serve commands, as `inside` does.
pub const SERVE: &str = "--serve";

/// The status of a sandbox in which Stockade itself failed.
pub const FAILED: u8 = 125;

/// A bundle holds only text, so this gives each byte as the character with its number.
pub fn spell_bytes(word: &OsStr) -> String {
    word.as_bytes().iter().copied().map(char::from).collect()
}

/// Reads `[--bytes] [RELAY] [--timeout=N] (--serve | -- COMMAND...)`. The command has the environment that this process was given.
pub fn parse(words: impl Iterator<Item = OsString>) -> (Program, Task) {
    let mut words = words.peekable();
    let is_spelled = words.next_if(|it| it == BYTES).is_some();
    let relay = Relay::take(&mut words);
    let milliseconds = |word: &OsString| word.to_str()?.strip_prefix(TIMEOUT)?.parse().ok();
    let timeout = words.next_if(|it| milliseconds(it).is_some());
    let timeout = timeout.and_then(|it| milliseconds(&it).map(Duration::from_millis));
    let task = if words.next().is_some_and(|it| it == SERVE) {
        Task::Serve
    } else {
        Task::Run(relay, timeout)
    };
    let read = |word: OsString| match word.to_str().filter(|_| is_spelled) {
        Some(text) => OsString::from_vec(text.chars().map(|it| it as u8).collect()),
        None => word,
    };
    let env = env::vars_os().map(|(name, value)| (read(name), read(value)));
    (Program::inherited(words.map(read), env), task)
}

pub enum Task {
    Run(Option<Relay>, Option<Duration>),
    Serve,
}

/// Returns the command's status, or 126 or 127 if it could not be executed.
pub fn run(program: Program, relay: Option<Relay>, timeout: Option<Duration>) -> Result<u8> {
    let started = Instant::now();
    ensure!(!program.args.is_empty(), "no command was given");
    let signals = Signals::catch(SigSet::all())?;
    // The relay takes the place of the standard streams.
    let readers = [
        stdout().try_clone_to_owned()?,
        stderr().try_clone_to_owned()?,
    ];
    let mut pumps = relay
        .map(Relay::begin)
        .transpose()
        .context("make pipes for the command")?
        .unwrap_or_default();
    let (status, has_obeyed) = match program.find().and_then(|path| program.spawn(&path)) {
        Ok(child) => attend(child, &signals, &mut pumps)?,
        // The sandbox has no room for it.
        Err(error) if matches!(error.errno(), Some(libc::EAGAIN | libc::ENOMEM)) => {
            log::error(format_args!("start the command: {error}"));
            (FAILED, false)
        }
        Err(error) => (report(&error), false),
    };
    if !has_obeyed {
        // A command that has ended in time must not be timed out for this.
        let most = timeout.map_or(Duration::MAX, |it| it.saturating_sub(started.elapsed()) / 2);
        await_leftovers(&signals, &mut pumps, &readers, most)?;
    }
    pumps.patience = has_obeyed.then_some(LAST_CALL);
    let is_lost = pumps.finish(Some(&signals)).is_err();
    Ok(if is_lost && !has_obeyed {
        FAILED
    } else {
        status
    })
}

/// Returns the command's status, and whether it died of a signal that was passed on.
fn attend(child: Pid, signals: &Signals, pumps: &mut Pumps) -> Result<(u8, bool)> {
    let mut if_obeyed = None;
    loop {
        if !pumps.is_empty() && !pumps.turn(&[signals.as_fd()], None)?[0] {
            continue;
        }
        let info = signals.next()?;
        match info.ssi_signo as i32 {
            libc::SIGCHLD => {
                while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
                    if pid.as_raw_pid() == child.as_raw() {
                        let status = exit_status(status.as_raw());
                        return Ok((status, if_obeyed == Some(status)));
                    }
                }
            }
            // No shell in here has taken the terminal, so the job to stop is `do`. Without the terminal
            // there is nobody to tell.
            libc::SIGTSTP if io::stdout().is_terminal() => {
                let _ = rustix::io::write(io::stdout(), &[SUSPEND_CUE]);
            }
            // That is about this process's own output.
            libc::SIGPIPE => {}
            // What the kernel sends for a terminal, the command has had already.
            _ if info.ssi_code == libc::SI_KERNEL => {}
            signal => {
                if_obeyed = status_after(signal).or(if_obeyed);
                // If this fails the command has exited, and SIGCHLD is on its way.
                let _ = sys::process::kill(child, signal);
            }
        }
    }
}

/// They die with this process, and one of them may still have the command's last output.
fn await_leftovers(
    signals: &Signals,
    pumps: &mut Pumps,
    readers: &[OwnedFd; 2],
    most: Duration,
) -> Result<()> {
    let started = Instant::now();
    let mut leftovers = Leftovers::new(readers.each_ref().map(AsFd::as_fd));
    while let Some(time) = leftovers
        .patience(pumps)
        .filter(|_| started.elapsed() < most)
    {
        if pumps.turn(&[signals.as_fd()], Some(time))?[0]
            && ENDING_SIGNALS.contains(&(signals.next()?.ssi_signo as i32))
        {
            break;
        }
    }
    Ok(())
}

pub(super) fn execute(program: &Program) -> u8 {
    let ready = sys::process::reset_own_signals()
        .context("reset the signals")
        .and_then(|()| program.find());
    let Err(error) = ready.and_then(|path| program.execute(&path));
    report(&error)
}

/// Returns the status of a command that could not be executed.
fn report(error: &Error) -> u8 {
    log::error(error);
    if error.cause.is_missing_file() {
        127
    } else {
        126
    }
}
