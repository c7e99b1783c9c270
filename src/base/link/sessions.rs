//! An init's end of a link. Each session gets a process of its own, which may block.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use nix::unistd::Pid;
use rustix::fs::Mode;
use rustix::pipe::{PipeFlags, pipe_with};

use super::{Channel, Ends};
use crate::error::{Result, unless};
use crate::process::{Given, helpers};

/// Well above the largest bundle that the host accepts.
const MAX_REQUEST: usize = 64 << 20;

/// Starts a process that does `serve`, and returns the ends for the mux.
pub fn begin(serve: impl FnOnce(Channel, [OwnedFd; 3]) -> Result<()>) -> Result<(Ends, Pid)> {
    let (control, theirs) = UnixStream::pair()?;
    let (stdin, to_stdin) = pipe()?;
    let (from_stdout, stdout) = pipe()?;
    let (from_stderr, stderr) = pipe()?;
    let given = Given::only(&[
        theirs.as_fd(),
        stdin.as_fd(),
        stdout.as_fd(),
        stderr.as_fd(),
    ]);
    let work = || {
        serve(
            Channel::new(theirs, MAX_REQUEST, None)?,
            [stdin, stdout, stderr],
        )
    };
    let pid = helpers::GUEST_SESSION.start(given, work)?.release();
    Ok((
        Ends {
            control: control.into(),
            stdio: Some([to_stdin, from_stdout, from_stderr]),
        },
        pid,
    ))
}

/// A pipe that a workload of any uid can open again as `/dev/stdout`.
pub fn pipe() -> Result<(OwnedFd, OwnedFd)> {
    let (read, write) = pipe_with(PipeFlags::CLOEXEC)?;
    // gVisor's pipes have a fixed mode, and can only be given away.
    unless(&[libc::EPERM], rustix::fs::fchmod(&read, Mode::from(0o666)))?;
    Ok((read, write))
}
