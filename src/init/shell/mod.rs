//! A shell that lasts from one call to the next.
//!
//! ```text
//! a call's session --hands over--> the first call's session --+-- the shell: sources each call's text
//!                                                             '-- the porter: holds each call's pipes
//! ```
//!
//! Each call has pipes of its own, so what an earlier call has left running can't write into a later one.

mod call;
mod interpreter;
pub mod porter;
mod script;

use std::os::fd::AsFd;
use std::time::Duration;

use nix::sys::signal::SigSet;

use self::interpreter::Interpreter;
use super::process::Stdio;
use super::remains::{self, Whose};
use super::switchboard::{Line, Word};
use base::error::Result;
use base::poll;
use base::process::{Channel, Signals};
use runtime::backend::protocol::{Exit, Reply, Request, ShellCall};

/// Before it dials again.
const PAUSE: Duration = Duration::from_millis(10);

/// Waits for the shell's turn and hands the call over, or becomes the session of a new shell.
pub fn serve(request: ShellCall, host: Channel, stdio: Stdio) -> Result<()> {
    // The call may wait for others for longer than the host waits for this.
    host.send(&Reply::Done)?;
    loop {
        let line = Line::dial(&format!("shell {}", request.name))?;
        while poll::ready([host.as_fd(), line.as_fd()].map(poll::input), None)?[0] {
            if let Some(signal) = call::fatal_signal(&host.receive()?.unwrap_or(Request::End)) {
                let exit = Exit {
                    status: 128 | signal as u8,
                    signal: Some(signal as u8),
                    ..Exit::default()
                };
                // A host that has left needs no answer.
                let _ = host.send(&Reply::Exited(exit));
                return Ok(());
            }
        }
        match line.hear()? {
            Some(Word::Vacant) => return hold(line, (request, host, stdio)),
            Some(_) => return line.hand_over(&request, &host, &stdio),
            None => std::thread::sleep(PAUSE),
        }
    }
}

/// Serves one call after another, until the shell has ended.
fn hold(line: Line, first: (ShellCall, Channel, Stdio)) -> Result<()> {
    let signals = &Signals::catch(SigSet::all())?;
    let mut shell = match Interpreter::start(&first.0.run) {
        Ok(shell) => shell,
        Err(error) => return first.1.send(&Reply::failed(error)),
    };
    // A host that has left needs no word, here or below.
    let _ = first.1.send(&Reply::NewShell);
    let mut next = Some(first);
    while shell.ending.is_none() {
        if let Some((request, host, stdio)) = next.take() {
            if let Err(error) = call::serve(&mut shell, request, &host, stdio, signals) {
                let _ = host.send(&Reply::failed(error));
            }
            drop(host);
            shell.look_around();
            continue;
        }
        let ready = poll::ready([signals.as_fd(), line.as_fd()].map(poll::input), None)?;
        if ready[0] {
            signals.next()?;
            shell.reap();
        } else {
            next = line.accept()?;
        }
    }
    drop((line, shell));
    remains::stay(&[], Whose::Own, None, signals)
}
