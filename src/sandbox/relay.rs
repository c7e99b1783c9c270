//! Under gVisor, puts pipes of the guest's own between a command and its output.
//!
//! gVisor sends no SIGPIPE for a pipe of the host's, so a loop that ignores errors would outlive its reader.

use std::ffi::OsString;
use std::iter::Peekable;
use std::os::fd::{AsFd, AsRawFd};

use rustix::stdio::{stderr, stdout};

use base::error::Result;
use base::fd;
use base::pump::Pumps;

/// The init's options for output whose reader may leave. In a guest, one pipe given twice looks like two.
const APART: &str = "--pipes";
const MERGED: &str = "--pipe";

#[derive(Clone, Copy)]
pub struct Relay {
    is_merged: bool,
}

impl Relay {
    /// On the host: the option that this process's streams call for, if any.
    pub fn option() -> Result<Option<&'static str>> {
        let has_reader = |stream| fd::kind(stream).map(|it| it.is_fifo() || it.is_socket());
        let option = if fd::is_same(stdout(), stderr())? {
            MERGED
        } else {
            APART
        };
        Ok((has_reader(stdout())? || has_reader(stderr())?).then_some(option))
    }

    /// Takes that option from the init's words, if it is the next.
    pub fn take(words: &mut Peekable<impl Iterator<Item = OsString>>) -> Option<Self> {
        let option = words.next_if(|it| it == APART || it == MERGED)?;
        Some(Self {
            is_merged: option == MERGED,
        })
    }

    /// In the init, whose children then inherit the new pipes.
    pub fn begin(self) -> Result<Pumps> {
        let mut pumps = Pumps::default();
        if super::is_gvisor() {
            if self.is_merged {
                sys::fd::place(stdout(), 2)?;
            }
            for (number, end) in (0..).zip(pumps.interpose(|stream, _| stream.as_raw_fd() > 0)?) {
                end.map_or(Ok(()), |it| sys::fd::place(it.as_fd(), number))?;
            }
        }
        Ok(pumps)
    }
}
