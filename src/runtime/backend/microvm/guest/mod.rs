//! Init in the guest.
//!
//! It only moves bytes and reaps. Each session gets a process of its own, which may block, and
//! which is the parent of the workload that it starts.

mod boot;
mod containers;
mod session;
mod workload;

use std::convert::Infallible;
use std::os::fd::AsFd;

use nix::sys::signal::Signal;
use rustix::process::WaitOptions;

use base::error::{Result, ensure};
use base::link::{Mux, Side, sessions};
use base::process::Signals;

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
            .turn(
                &[ended.as_fd()],
                Some(&mut || sessions::begin(session::serve).map(|(ends, _)| ends)),
            )?
            .is_empty()
        {
            ended.next()?;
            while let Ok(Some(_)) = rustix::process::wait(WaitOptions::NOHANG) {}
        }
    }
}
