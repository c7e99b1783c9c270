//! The workload's standard streams.
//!
//! A guest never gets the caller's own descriptors. It would change their owner and their flags,
//! which the caller shares, and a guest that was broken into could do more with a host file or
//! terminal than read and write it. It gets pipes or a terminal of the monitor's own.

use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use rustix::event::{PollFd, PollFlags};
use rustix::fs::{FileType, Mode, OFlags};
use rustix::io::Errno;
use rustix::pipe::{PIPE_BUF, PipeFlags};
use rustix::pty::OpenptFlags;
use rustix::stdio::{stderr, stdin, stdout};
use rustix::termios::Winsize;

use crate::bundle::ConsoleSize;
use crate::error::{Context, Result};

/// Standard input, output and error.
pub type Stdio = [OwnedFd; 3];

const CHUNK: usize = 64 * 1024;

/// Copies one stream between the caller and the guest.
pub(super) struct Pump {
    from: OwnedFd,
    to: OwnedFd,
    is_input: bool,
    /// How much can be written without blocking, once `to` polls as writable.
    most: usize,
    pending: Vec<u8>,
    written: usize,
}

impl Pump {
    fn new(from: OwnedFd, to: OwnedFd, is_input: bool) -> Self {
        let (to, most) = if is_input {
            (to, CHUNK)
        } else {
            for_large_writes(to)
        };
        Self {
            from,
            to,
            is_input,
            most,
            pending: Vec::new(),
            written: 0,
        }
    }

    /// What must happen before [`Pump::step`] can go on without blocking.
    pub fn awaited(&self) -> PollFd<'_> {
        if self.pending.is_empty() {
            PollFd::new(&self.from, PollFlags::IN)
        } else {
            PollFd::new(&self.to, PollFlags::OUT)
        }
    }

    /// Reads or writes once. Returns false when either side has closed, and an error if output
    /// was lost for another reason, such as a full disk.
    pub fn step(&mut self) -> Result<bool> {
        let moved = if self.pending.is_empty() {
            self.fill()
        } else {
            self.flush()
        };
        match moved {
            Ok(1..) | Err(Errno::AGAIN | Errno::INTR) => Ok(true),
            Ok(0) | Err(Errno::PIPE | Errno::CONNRESET) => Ok(false),
            Err(_) if self.is_input => Ok(false),
            Err(errno) => Err(errno).context("write the workload's output"),
        }
    }

    fn fill(&mut self) -> rustix::io::Result<usize> {
        self.pending.reserve_exact(CHUNK);
        rustix::io::read(
            &self.from,
            rustix::buffer::spare_capacity(&mut self.pending),
        )
    }

    fn flush(&mut self) -> rustix::io::Result<usize> {
        let rest = &self.pending[self.written..];
        let count = rustix::io::write(&self.to, &rest[..rest.len().min(self.most)])?;
        self.written += count;
        if self.written == self.pending.len() {
            self.pending.clear();
            self.written = 0;
        }
        Ok(count)
    }

    /// Delivers what the workload wrote before it ended. A process that it left behind may write
    /// for ever, so this takes only what the pipe holds now.
    ///
    /// `wait` returns once its argument is ready, or false to give up.
    pub fn drain(mut self, wait: impl Fn(PollFd) -> Result<bool>) -> Result<()> {
        if self.is_input {
            return Ok(());
        }
        let mut unread = rustix::io::ioctl_fionread(&self.from).unwrap_or(0) as usize;
        while unread > 0 || !self.pending.is_empty() {
            let reads = self.pending.is_empty();
            if (!reads && !wait(self.awaited())?) || !self.step()? {
                break;
            }
            if reads {
                unread = unread.saturating_sub(self.pending.len().max(1));
            }
        }
        Ok(())
    }
}

/// The caller's descriptors block, which would hold up signals, and their flags are the caller's
/// too. A pipe can be opened anew with flags of its own.
fn for_large_writes(output: OwnedFd) -> (OwnedFd, usize) {
    let flags = OFlags::WRONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let is_writable = rustix::fs::fcntl_getfl(&output)
        .is_ok_and(|flags| flags.intersects(OFlags::WRONLY | OFlags::RDWR));
    match rustix::fs::fstat(&output).map(|stat| FileType::from_raw_mode(stat.st_mode)) {
        Ok(FileType::RegularFile) => (output, CHUNK),
        Ok(FileType::Fifo) if is_writable => {
            let reopened = rustix::fs::open(
                format!("/proc/self/fd/{}", output.as_raw_fd()),
                flags,
                Mode::empty(),
            );
            reopened.map_or((output, PIPE_BUF), |own| (own, CHUNK))
        }
        _ => (output, PIPE_BUF),
    }
}

/// Makes pipes for the guest, and the pumps that join them to this process's standard streams.
pub(super) fn pipes() -> Result<(Stdio, Vec<Pump>)> {
    let connect = || -> std::io::Result<_> {
        let mut pumps = Vec::new();
        let mut pipe = |outer: BorrowedFd, is_input| -> std::io::Result<OwnedFd> {
            let outer = outer.try_clone_to_owned()?;
            let (read, write) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC)?;
            let (ours, theirs) = if is_input {
                (write, read)
            } else {
                (read, write)
            };
            rustix::io::ioctl_fionbio(&ours, true)?;
            let (from, to) = if is_input {
                (outer, ours)
            } else {
                (ours, outer)
            };
            pumps.push(Pump::new(from, to, is_input));
            Ok(theirs)
        };
        let (input, output) = (pipe(stdin(), true)?, pipe(stdout(), false)?);
        // After 2>&1 the order of the two streams matters, and only one pipe keeps it.
        let errors = if is_same_file(stdout(), stderr())? {
            output.try_clone()?
        } else {
            pipe(stderr(), false)?
        };
        Ok(([input, output, errors], pumps))
    };
    connect().context("make pipes for the standard streams")
}

fn is_same_file(one: BorrowedFd, other: BorrowedFd) -> rustix::io::Result<bool> {
    let (one, other) = (rustix::fs::fstat(one)?, rustix::fs::fstat(other)?);
    Ok((one.st_dev, one.st_ino) == (other.st_dev, other.st_ino))
}

/// Lets go of the caller's standard streams: an engine waits until nobody holds them.
pub fn release_callers() -> Result<()> {
    let null = rustix::fs::open("/dev/null", OFlags::RDWR | OFlags::CLOEXEC, Mode::empty());
    let release = |null: OwnedFd| {
        rustix::stdio::dup2_stdin(&null)?;
        rustix::stdio::dup2_stdout(&null)?;
        rustix::stdio::dup2_stderr(&null)
    };
    null.and_then(release).context("close the standard streams")
}

/// Makes a terminal and returns its master and slave. It becomes this process's controlling
/// terminal, so that the kernel sends here the signals for ^C and for a new size.
pub(super) fn open_terminal(size: ConsoleSize) -> Result<(OwnedFd, OwnedFd)> {
    let open = || -> rustix::io::Result<_> {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = rustix::pty::openpt(flags)?;
        rustix::pty::unlockpt(&master)?;
        let slave = rustix::pty::ioctl_tiocgptpeer(&master, flags)?;
        let size = Winsize {
            ws_row: size.height,
            ws_col: size.width,
            ws_xpixel: 0,
            ws_ypixel: 0,
        };
        rustix::termios::tcsetwinsize(&slave, size)?;
        rustix::process::ioctl_tiocsctty(&slave)?;
        Ok((master, slave))
    };
    open().context("make a terminal")
}

/// A terminal as all three streams.
pub(super) fn of_terminal(slave: &OwnedFd) -> Result<Stdio> {
    let copy = || slave.try_clone().context("duplicate the terminal");
    Ok([copy()?, copy()?, copy()?])
}
