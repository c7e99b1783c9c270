//! The first process of a sandbox. The kernel shields pid 1 from signals and leaves it every
//! orphan, which an ordinary command does not expect, so the command runs as this one's child.

use std::env;
use std::ffi::OsString;

use nix::sys::signal::SigSet;
use rustix::process::WaitOptions;

use crate::enforce::program::Program;
use crate::error::{Context, Result, ensure};
use crate::process::{Signals, exit_status};
use crate::{log, sys};

/// The hidden subcommand that runs it.
pub const COMMAND: &str = "sandbox-init";

/// Returns the command's status, or 126 or 127 if it could not be executed.
pub fn run(command: Vec<OsString>) -> Result<u8> {
    ensure!(!command.is_empty(), "no command was given");
    let program = Program::inherited(command, env::vars_os());
    let signals = Signals::catch(SigSet::all())?;
    let child = sys::process::plain_fork(|| execute(&program)).context("start the command")?;
    loop {
        let signal = signals.next()?;
        if signal.ssi_signo as i32 == libc::SIGCHLD {
            while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
                if pid.as_raw_pid() == child.as_raw() {
                    return Ok(exit_status(status.as_raw()));
                }
            }
        } else if signal.ssi_code != libc::SI_KERNEL
            && let Ok(signal) = nix::sys::signal::Signal::try_from(signal.ssi_signo as i32)
        {
            // What the kernel sends for a terminal, the command has had already. If this fails the
            // command has exited, and SIGCHLD is on its way.
            let _ = nix::sys::signal::kill(child, signal);
        }
    }
}

fn execute(program: &Program) -> u8 {
    let ready = sys::process::reset_signals()
        .context("reset the signals")
        .and_then(|()| program.find());
    let Err(error) = ready.and_then(|path| program.execute(&path));
    log::error(&error);
    if error.cause.is_missing_file() {
        127
    } else {
        126
    }
}
