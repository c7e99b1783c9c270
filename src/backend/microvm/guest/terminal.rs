//! Joins a workload's terminal to its session's input and output.
//!
//! Each direction is a process that may block, so a stalled terminal never delays a signal.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::sched::CloneFlags;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::termios::{Winsize, tcsetwinsize};

use crate::bundle::ConsoleSize;
use crate::error::{Context, Result};
use crate::{host, sys};

/// More than a terminal holds. A process that was left behind can't keep a session open by writing.
const MAX_BACKLOG: usize = 256 * 1024;

pub struct Terminal {
    master: File,
    input: Pid,
    output: Pid,
    /// Closing it tells `output` to deliver what is left and stop.
    running: OwnedFd,
}

impl Terminal {
    pub fn relay(master: OwnedFd, stdin: OwnedFd, stdout: OwnedFd) -> Result<Self> {
        let (master, stdin, stdout) = (File::from(master), File::from(stdin), File::from(stdout));
        let (stopped, running) = pipe_with(PipeFlags::CLOEXEC)?;
        let input = helper(&[master.as_fd(), stdin.as_fd()], || {
            std::io::copy(&mut &stdin, &mut &master).map(drop)
        })?;
        let kept = [master.as_fd(), stdout.as_fd(), stopped.as_fd()];
        let output = helper(&kept, || copy_output(&master, &stdout, &stopped))?;
        Ok(Self {
            master,
            input,
            output,
            running,
        })
    }

    pub fn resize(&self, size: ConsoleSize) -> Result<()> {
        let size = Winsize {
            ws_row: size.height,
            ws_col: size.width,
            ws_xpixel: 0,
            ws_ypixel: 0,
        };
        tcsetwinsize(&self.master, size).context("resize the terminal")
    }

    /// Returns once everything that the workload wrote is in the session's pipe.
    pub fn finish(self) -> Result<()> {
        kill(self.input, Signal::SIGKILL)?;
        drop(self.running);
        host::wait(self.output).map(drop)
    }
}

fn helper(kept: &[BorrowedFd], work: impl FnOnce() -> std::io::Result<()>) -> Result<Pid> {
    let child = || {
        sys::fd::keep_only(3, kept)
            .and_then(|()| work())
            .is_err()
            .into()
    };
    sys::process::clone(CloneFlags::empty(), None, child).context("start the terminal's relay")
}

/// Reading fails once nobody has the terminal open.
fn copy_output(mut master: &File, mut stdout: &File, stopped: &OwnedFd) -> std::io::Result<()> {
    let (mut buffer, mut backlog) = (vec![0; 16 * 1024], 0);
    loop {
        let mut fds = [
            PollFd::new(master, PollFlags::IN),
            PollFd::new(stopped, PollFlags::IN),
        ];
        rustix::io::retry_on_intr(|| poll(&mut fds, None))?;
        let [has_output, is_stopped] = fds.map(|fd| !fd.revents().is_empty());
        let count = if has_output && backlog < MAX_BACKLOG {
            master.read(&mut buffer)?
        } else {
            0
        };
        if count == 0 {
            return Ok(());
        }
        stdout.write_all(&buffer[..count])?;
        backlog += if is_stopped { count } else { 0 };
    }
}
