//! Copies streams without ever blocking on either end. Every stream that Stockade relays goes
//! through here, so an error means the same everywhere:
//!
//! - A failed read is the end of the stream. A terminal that hung up answers EIO where a pipe answers 0.
//! - A reader that has gone away is the end too, and its writer learns of it as from a pipe.
//! - Any other failed write of a workload's output is lost data, which is never passed over.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::buffer::{Buffer, spare_capacity};
use rustix::event::PollFd;
use rustix::fs::{FileType, Mode, OFlags};
use rustix::io::{Errno, ioctl_fionbio};
use rustix::pipe::{PIPE_BUF, PipeFlags, pipe_with};
use rustix::stdio::{stderr, stdin, stdout};

use crate::error::{Context, Error, Result, ensure};
use crate::process::{ENDING_SIGNALS, Signals};
use crate::{fd, poll};

const CHUNK: usize = 64 << 10;
/// More than a terminal holds, which it can't be asked.
const TERMINAL_BACKLOG: usize = 256 << 10;

/// The patience for the readers of a workload that was told to end.
pub const LAST_CALL: Duration = Duration::from_millis(500);

/// How long output may still come from what a process has left behind, as `tee` after `exec > >(tee log)`.
const LATE_OUTPUT: Duration = Duration::from_secs(1);
/// For this much of it, the time that a slow reader takes does not count.
pub const LATE_BACKLOG: u64 = 4 << 20;

/// Reads once. `None` is the end, and 0 is nothing for now.
pub fn read(from: BorrowedFd, into: impl Buffer<u8, Output = usize>) -> Option<usize> {
    match rustix::io::read(from, into) {
        Err(Errno::AGAIN | Errno::INTR) => Some(0),
        count => count.ok().filter(|&count| count > 0),
    }
}

/// A descriptor, and what is still to be written to it.
pub struct Outlet {
    fd: OwnedFd,
    /// How much can be written without blocking, once it polls as writable.
    portion: usize,
    pub queue: Vec<u8>,
}

impl Outlet {
    /// For a descriptor whose flags nobody else depends on.
    pub fn own(fd: OwnedFd) -> Result<Self> {
        ioctl_fionbio(&fd, true)?;
        Ok(Self {
            fd,
            portion: usize::MAX,
            queue: Vec::new(),
        })
    }

    /// For one of the caller's streams, whose flags are the caller's too, so it can't be made
    /// non-blocking. A pipe can be opened anew with flags of its own.
    fn shared(stream: BorrowedFd) -> Result<Self> {
        let kind = fd::kind(stream)?;
        let is_written = |flags: OFlags| flags.intersects(OFlags::WRONLY | OFlags::RDWR);
        let reopen = || {
            let flags = OFlags::WRONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
            rustix::fs::open(fd::path(stream), flags, Mode::empty()).ok()
        };
        let is_pipe = kind.is_fifo() && rustix::fs::fcntl_getfl(stream).is_ok_and(is_written);
        let (fd, portion) = match is_pipe.then(reopen).flatten() {
            Some(own) => (own, CHUNK),
            None => (
                stream.try_clone_to_owned()?,
                if kind.is_file() { CHUNK } else { PIPE_BUF },
            ),
        };
        Ok(Self {
            fd,
            portion,
            queue: Vec::new(),
        })
    }

    /// Writes once. `None` if the reader is gone, and 0 if there is no room for now.
    pub fn flush(&mut self) -> Result<Option<usize>> {
        match rustix::io::write(&self.fd, &self.queue[..self.queue.len().min(self.portion)]) {
            Err(Errno::AGAIN | Errno::INTR) => Ok(Some(0)),
            Err(Errno::PIPE | Errno::CONNRESET) => Ok(None),
            count => Ok(Some(self.queue.drain(..count?).len())),
        }
    }
}

impl AsFd for Outlet {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Flow {
    /// To a workload, which may stop reading when it likes.
    Input,
    Output,
    /// One direction of a connection, whose end is passed on as a half-close.
    Socket,
}

struct Pump {
    from: OwnedFd,
    to: Outlet,
    flow: Flow,
}

impl Pump {
    fn awaited(&self) -> PollFd<'_> {
        match self.to.queue.is_empty() {
            true => poll::input(self.from.as_fd()),
            false => poll::room(self.to.as_fd()),
        }
    }

    fn fill(&mut self) -> Option<usize> {
        self.to.queue.reserve_exact(CHUNK);
        read(self.from.as_fd(), spare_capacity(&mut self.to.queue))
    }

    /// Reads or writes once, and returns whether more may follow.
    fn step(&mut self, seen: &mut dyn FnMut(Flow, &[u8])) -> Result<bool> {
        let moved = if self.to.queue.is_empty() {
            Ok(self.fill().inspect(|_| seen(self.flow, &self.to.queue)))
        } else {
            self.to.flush()
        };
        match (moved, self.flow) {
            (Ok(Some(_)), _) => return Ok(true),
            (Err(error), Flow::Output) => return Err(error),
            // It fails only if the peer has gone already.
            (_, Flow::Socket) => drop(rustix::net::shutdown(
                &self.to,
                rustix::net::Shutdown::Write,
            )),
            _ => {}
        }
        Ok(false)
    }

    /// A process that the workload left behind may write for ever, so this is bounded. And a reader
    /// that never reads must not make the container unstoppable.
    fn drain(mut self, signals: Option<&Signals>, patience: Option<Duration>) -> Result<()> {
        let held = rustix::io::ioctl_fionread(&self.from).unwrap_or(0) as usize;
        let mut budget = held.max(TERMINAL_BACKLOG);
        loop {
            if self.to.queue.is_empty() {
                match (budget > 0).then(|| self.fill()).flatten() {
                    None | Some(0) => return Ok(()),
                    Some(count) => budget = budget.saturating_sub(count),
                }
            }
            let watched = [self.awaited()]
                .into_iter()
                .chain(signals.map(|it| poll::input(it.as_fd())));
            let ready = poll::ready(watched, patience)?;
            if let (false, Some(signals)) = (ready[0], signals) {
                let goes_on =
                    ready[1] && !ENDING_SIGNALS.contains(&(signals.next()?.ssi_signo as i32));
                ensure!(goes_on, "its reader has stalled");
            } else if !self.step(&mut |_, _| ())? {
                return Ok(());
            }
        }
    }
}

/// The streams that one process copies.
#[derive(Default)]
pub struct Pumps {
    pumps: Vec<Pump>,
    lost: Option<Error>,
    /// How long [`Self::finish`] waits for a reader that takes nothing. `None` is until a signal.
    pub patience: Option<Duration>,
}

impl Pumps {
    /// Between two descriptors that are this process's own.
    pub fn join(&mut self, from: BorrowedFd, to: BorrowedFd, flow: Flow) -> Result<()> {
        let from = from.try_clone_to_owned()?;
        let to = Outlet::own(to.try_clone_to_owned()?)?;
        ioctl_fionbio(&from, true)?;
        self.pumps.push(Pump { from, to, flow });
        Ok(())
    }

    /// From the caller's standard input.
    pub fn feed(&mut self, to: OwnedFd) -> Result<()> {
        let (from, to) = (stdin().try_clone_to_owned()?, Outlet::own(to)?);
        self.pumps.push(Pump {
            from,
            to,
            flow: Flow::Input,
        });
        Ok(())
    }

    /// To one of the caller's output streams.
    pub fn deliver(&mut self, from: OwnedFd, to: BorrowedFd) -> Result<()> {
        ioctl_fionbio(&from, true)?;
        self.pumps.push(Pump {
            from,
            to: Outlet::shared(to)?,
            flow: Flow::Output,
        });
        Ok(())
    }

    /// Makes a pipe for each of the caller's standard streams that is `wanted`, and returns the
    /// workload's ends.
    pub fn interpose(
        &mut self,
        wanted: impl Fn(BorrowedFd, FileType) -> bool,
    ) -> Result<[Option<OwnedFd>; 3]> {
        let (mut ends, mut files) = ([None, None, None], [None; 3]);
        for (number, stream) in [stdin(), stdout(), stderr()].into_iter().enumerate() {
            let stat = rustix::fs::fstat(stream).context("examine a standard stream")?;
            if !wanted(stream, FileType::from_raw_mode(stat.st_mode)) {
                continue;
            }
            files[number] = Some((stat.st_dev, stat.st_ino));
            // After 2>&1 the order of the two streams matters, and only one pipe keeps it.
            if number == 2 && files[1] == files[2] {
                ends[2] = ends[1].as_ref().map(OwnedFd::try_clone).transpose()?;
                continue;
            }
            let (read, write) = pipe_with(PipeFlags::CLOEXEC).context("make a pipe")?;
            ends[number] = Some(match number {
                0 => self.feed(write).map(|()| read)?,
                _ => self.deliver(read, stream).map(|()| write)?,
            });
        }
        Ok(ends)
    }

    pub fn is_empty(&self) -> bool {
        self.pumps.is_empty()
    }

    pub fn count(&self) -> usize {
        self.pumps.len()
    }

    /// Whether the stream that comes from this file is still being copied.
    pub fn reads(&self, file: BorrowedFd) -> bool {
        self.pumps
            .iter()
            .any(|it| fd::is_same(&it.from, file).unwrap_or(true))
    }

    /// Drops the oldest, so that at most `count` are left.
    pub fn keep_newest(&mut self, count: usize) {
        self.pumps.drain(..self.pumps.len().saturating_sub(count));
    }

    /// Waits until something can move or `time` is over, and moves it. Says which of `others` are readable.
    pub fn turn(&mut self, others: &[BorrowedFd], time: Option<Duration>) -> Result<Vec<bool>> {
        self.turn_watching(others, time, &mut |_, _| ())
    }

    /// Also shows `seen` all that is read.
    pub fn turn_watching(
        &mut self,
        others: &[BorrowedFd],
        time: Option<Duration>,
        seen: &mut dyn FnMut(Flow, &[u8]),
    ) -> Result<Vec<bool>> {
        let watched = others.iter().copied().map(poll::input);
        let mut ready = poll::ready(watched.chain(self.pumps.iter().map(Pump::awaited)), time)?;
        let mut can_move = ready.split_off(others.len()).into_iter();
        self.pumps.retain_mut(|pump| {
            can_move.next() == Some(false)
                || pump.step(seen).map_err(|error| self.lost = Some(error)) == Ok(true)
        });
        Ok(ready)
    }

    /// Whether output has been written that it has yet to deliver.
    pub fn is_behind(&self) -> bool {
        let has_more =
            |it: &Pump| rustix::io::ioctl_fionread(&it.from).is_ok_and(|count| count > 0);
        let mut outputs = self.pumps.iter().filter(|it| it.flow == Flow::Output);
        outputs.any(|it| !it.to.queue.is_empty() || has_more(it))
    }

    /// Before [`Self::finish`]: goes on until the output ends too, or [`LATE_OUTPUT`] is over. With a `patience` the
    /// caller is in a hurry, and one of [`ENDING_SIGNALS`] puts it in one.
    pub fn await_late_output(&mut self, signals: Option<&Signals>) -> Result<()> {
        self.pumps.retain(|pump| pump.flow == Flow::Output);
        let (mut left, mut moved) = (LATE_OUTPUT, 0);
        let watched = Vec::from_iter(signals.map(AsFd::as_fd));
        while self.patience.is_none() && !self.is_empty() && !left.is_zero() {
            let is_held_up = self.pumps.iter().any(|it| !it.to.queue.is_empty());
            let started = Instant::now();
            let mut count = |_, bytes: &[u8]| moved += bytes.len() as u64;
            let ready = self.turn_watching(&watched, Some(left), &mut count)?;
            if let Some(signals) = signals.filter(|_| ready[0])
                && ENDING_SIGNALS.contains(&(signals.next()?.ssi_signo as i32))
            {
                self.patience = Some(LAST_CALL);
            }
            if !is_held_up || moved > LATE_BACKLOG {
                left = left.saturating_sub(started.elapsed());
            }
        }
        Ok(())
    }

    /// Delivers what the workload wrote before it ended, unless a reader stalls until one of
    /// [`ENDING_SIGNALS`] comes or the patience ends. Fails if any output was lost.
    pub fn finish(self, signals: Option<&Signals>) -> Result<()> {
        let outputs = self
            .pumps
            .into_iter()
            .filter(|pump| pump.flow == Flow::Output);
        let delivered = outputs
            .map(|pump| pump.drain(signals, self.patience))
            .fold(self.lost.map_or(Ok(()), Err), Result::and);
        delivered.context("write the workload's output")
    }
}
