//! The binary's entry point, in place of the standard library's.
//!
//! That one also reads `/proc/self/maps` and sets up a signal stack, only to name a stack overflow,
//! and every command would pay for it. This does the rest of what it does.

use std::io::Write;
use std::mem::forget;

use nix::sys::signal::{SigHandler, Signal, signal};
use rustix::fs::{Mode, OFlags};

/// Makes `$main` the entry point of a `no_main` program.
#[macro_export]
macro_rules! entry {
    ($main:path) => {
        // SAFETY: with `no_main`, nothing else in the program has this name.
        #[unsafe(no_mangle)]
        extern "C" fn main() -> std::ffi::c_int {
            $crate::entry::run($main)
        }
    };
}

pub fn run(main: fn() -> u8) -> libc::c_int {
    // A file that was opened later would otherwise take the place of a closed standard stream.
    for number in 0..3 {
        // SAFETY: F_GETFD takes no pointer, and any number may be asked about.
        let is_closed = unsafe { libc::fcntl(number, libc::F_GETFD) } < 0;
        let open_null = || rustix::fs::open("/dev/null", OFlags::RDWR, Mode::empty());
        if is_closed && open_null().map(forget).is_err() {
            return libc::EXIT_FAILURE;
        }
    }
    // SAFETY: no handler is installed.
    if unsafe { signal(Signal::SIGPIPE, SigHandler::SigIgn) }.is_err() {
        return libc::EXIT_FAILURE;
    }
    let status = main();
    // Whoever must know of a failed write has flushed already.
    let _ = std::io::stdout().flush();
    status.into()
}
