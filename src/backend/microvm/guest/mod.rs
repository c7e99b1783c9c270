//! Init in the guest.
//!
//! It only moves bytes and reaps. Each session gets a process of its own, which may block, and
//! which is the parent of the workload that it starts.

mod boot;
mod containers;
mod session;
mod workload;

use std::convert::Infallible;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use nix::sys::signal::Signal;
use rustix::fs::Mode;
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::WaitOptions;

use super::protocol::{Ends, Mux, Side};
use crate::error::{Result, ensure};
use crate::process::{Given, Signals, helpers};

/// Returns only on failure. The kernel then panics, which ends the VM.
pub fn main() -> Result<Infallible> {
    // RAMFS_MAGIC or TMPFS_MAGIC: being pid 1 is not enough, since a container's init is that too.
    let in_initramfs = matches!(rustix::fs::statfs("/")?.f_type, 0x8584_58f6 | 0x0102_1994);
    let is_guest = rustix::process::getpid().is_init()
        && in_initramfs
        && std::path::Path::new("/modules").is_dir();
    ensure!(
        is_guest,
        "guest-init is the first process of a microVM, and can't be run by hand"
    );

    let mut mux = Mux::new(Side::Guest, boot::boot()?.into())?;
    let ended = Signals::catch(Signal::SIGCHLD.into())?;
    loop {
        if !mux
            .turn(&[ended.as_fd()], Some(&mut begin_session))?
            .is_empty()
        {
            ended.next()?;
            while let Ok(Some(_)) = rustix::process::wait(WaitOptions::NOHANG) {}
        }
    }
}

fn begin_session() -> Result<Ends> {
    let (control, theirs) = UnixStream::pair()?;
    let ((stdin, to_stdin), (from_stdout, stdout), (from_stderr, stderr)) =
        (pipe()?, pipe()?, pipe()?);
    let given = Given::only(&[
        theirs.as_fd(),
        stdin.as_fd(),
        stdout.as_fd(),
        stderr.as_fd(),
    ]);
    helpers::GUEST_SESSION
        .start(given, || session::serve(theirs, [stdin, stdout, stderr]))?
        .release();
    Ok(Ends {
        control: control.into(),
        stdio: Some([to_stdin, from_stdout, from_stderr]),
    })
}

/// A pipe that a workload of any uid can open again as `/dev/stdout`.
fn pipe() -> Result<(OwnedFd, OwnedFd)> {
    let (read, write) = pipe_with(PipeFlags::CLOEXEC)?;
    rustix::fs::fchmod(&read, Mode::from(0o666))?;
    Ok((read, write))
}
