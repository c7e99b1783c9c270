//! The first process of a sandbox. The kernel shields pid 1 from signals and leaves it every
//! orphan, which an ordinary command does not expect, so the command runs as this one's child.

use std::env;
use std::ffi::{OsStr, OsString};
use std::io::{self, IsTerminal};
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use nix::sys::signal::SigSet;
use rustix::process::WaitOptions;

use crate::container::SUSPEND_CUE;
use crate::enforce::program::Program;
use crate::error::{Context, Error, Result, ensure};
use crate::process::{Signals, exit_status};
use crate::{log, sys};

/// The hidden subcommand that runs it.
pub const COMMAND: &str = "sandbox-init";

/// Its option that says that the arguments and the environment are spelled by [`spell_bytes`].
pub const BYTES: &str = "--bytes";

/// Its option that has it serve commands, as `inside` does.
pub const SERVE: &str = "--serve";

/// A bundle holds only text, so this gives each byte as the character with its number.
pub fn spell_bytes(word: &OsStr) -> String {
    word.as_bytes().iter().copied().map(char::from).collect()
}

/// Reads `[--bytes] (--serve | -- COMMAND...)`. Returns the command with the environment that this process was
/// given, and whether to serve.
pub fn program(words: impl Iterator<Item = OsString>) -> (Program, bool) {
    let mut words = words.peekable();
    let is_spelled = words.next_if(|it| it == BYTES).is_some();
    let serves = words.next().is_some_and(|it| it == SERVE);
    let read = |word: OsString| match word.to_str().filter(|_| is_spelled) {
        Some(text) => OsString::from_vec(text.chars().map(|it| it as u8).collect()),
        None => word,
    };
    let env = env::vars_os().map(|(name, value)| (read(name), read(value)));
    (Program::inherited(words.map(read), env), serves)
}

/// Returns the command's status, or 126 or 127 if it could not be executed.
pub fn run(program: Program) -> Result<u8> {
    ensure!(!program.args.is_empty(), "no command was given");
    let signals = Signals::catch(SigSet::all())?;
    let child = match program.find().and_then(|path| program.spawn(&path)) {
        Ok(child) => child,
        // The sandbox has no room for it.
        Err(error) if matches!(error.errno(), Some(libc::EAGAIN | libc::ENOMEM)) => {
            return Err(error).context("start the command");
        }
        Err(error) => return Ok(report(&error)),
    };
    loop {
        let signal = signals.next()?;
        if signal.ssi_signo as i32 == libc::SIGCHLD {
            while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
                if pid.as_raw_pid() == child.as_raw() {
                    return Ok(exit_status(status.as_raw()));
                }
            }
        } else if signal.ssi_signo as i32 == libc::SIGTSTP && io::stdout().is_terminal() {
            // No shell in here has taken the terminal, so the job to stop is `do`. Without the terminal
            // there is nobody to tell.
            let _ = rustix::io::write(io::stdout(), &[SUSPEND_CUE]);
        } else if signal.ssi_code != libc::SI_KERNEL {
            // What the kernel sends for a terminal, the command has had already. If this fails the
            // command has exited, and SIGCHLD is on its way.
            let _ = sys::process::kill(child, signal.ssi_signo as i32);
        }
    }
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
