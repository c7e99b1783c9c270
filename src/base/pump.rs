//! Copies streams without ever blocking on either end. Every stream that Stockade relays goes
//! through here, so an error means the same everywhere:
//!
//! - A failed read is the end of the stream. A terminal that hung up answers EIO where a pipe answers 0.
//! - A reader that has gone away is the end too, and its writer learns of it as from a pipe.
//! - Any other failed write of a workload's output is lost data, which is never passed over.

use std::io::IsTerminal;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::buffer::{Buffer, spare_capacity};
use rustix::event::PollFd;
use rustix::fs::{FileType, Mode, OFlags};
use rustix::io::{Errno, ioctl_fionbio};
use rustix::pipe::{PIPE_BUF, PipeFlags, pipe_with};
use rustix::stdio::{stderr, stdin, stdout};

use crate::error::{Context, Error, Result};
use crate::flood::Flood;
use crate::{fd, poll};

const CHUNK: usize = 64 << 10;
/// More than a terminal holds, which it can't be asked.
const TERMINAL_BACKLOG: usize = 256 << 10;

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
    /// Once the workload has ended: how much more is read.
    budget: Option<usize>,
    flood: Flood,
}

impl Pump {
    fn new(from: OwnedFd, to: Outlet, flow: Flow) -> Self {
        Self {
            from,
            to,
            flow,
            budget: None,
            flood: Flood::default(),
        }
    }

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

    /// Once it has a budget, it waits for no more input. Returns whether it has anything left to write.
    fn top_up(&mut self) -> bool {
        if let Some(budget @ 1..) = self.budget.filter(|_| self.to.queue.is_empty()) {
            self.budget = Some(budget.saturating_sub(self.fill().unwrap_or(0)));
        }
        self.budget.is_none() || !self.to.queue.is_empty()
    }

    /// Reads or writes once, and returns whether more may follow.
    fn step(&mut self, moved_so_far: &mut u64) -> Result<bool> {
        let moved = if self.to.queue.is_empty() {
            Ok(self.fill())
        } else {
            self.to.flush()
        };
        match (moved, self.flow) {
            (Ok(Some(count)), _) => {
                *moved_so_far += count as u64;
                return Ok(true);
            }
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
}

/// Work that goes on whenever a process waits in [`Pumps::turn`].
pub trait Background {
    /// Stands in for [`poll::ready`]. It may return before anything is ready.
    fn wait(&mut self, watched: Vec<PollFd>, time: Option<Duration>) -> Result<Vec<bool>>;
}

/// The streams that one process copies.
#[derive(Default)]
pub struct Pumps {
    pumps: Vec<Pump>,
    lost: Option<Error>,
    /// The bytes that were read, and those that were written.
    pub moved: u64,
    pub background: Option<Box<dyn Background>>,
}

impl Pumps {
    /// Between two descriptors that are this process's own.
    pub fn join(&mut self, from: BorrowedFd, to: BorrowedFd, flow: Flow) -> Result<()> {
        let from = from.try_clone_to_owned()?;
        let to = Outlet::own(to.try_clone_to_owned()?)?;
        ioctl_fionbio(&from, true)?;
        self.pumps.push(Pump::new(from, to, flow));
        Ok(())
    }

    /// From the caller's standard input.
    pub fn feed(&mut self, to: OwnedFd) -> Result<()> {
        let (from, to) = (stdin().try_clone_to_owned()?, Outlet::own(to)?);
        self.pumps.push(Pump::new(from, to, Flow::Input));
        Ok(())
    }

    /// To one of the caller's output streams.
    pub fn deliver(&mut self, from: OwnedFd, to: BorrowedFd) -> Result<()> {
        ioctl_fionbio(&from, true)?;
        self.pumps
            .push(Pump::new(from, Outlet::shared(to)?, Flow::Output));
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

    /// Does that for each stream but a device such as `/dev/null`. Through `/dev/stdin` a workload could otherwise
    /// write to its caller's pipe, which may be a shell's script, and through `/dev/stdout` truncate its caller's file.
    pub fn shield(&mut self) -> Result<[Option<OwnedFd>; 3]> {
        self.interpose(|stream, kind| !kind.is_char_device() || stream.is_terminal())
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
        let own = self.pumps.iter().map(Pump::awaited);
        let watched = Vec::from_iter(others.iter().copied().map(poll::input).chain(own));
        let mut ready = match &mut self.background {
            Some(background) => background.wait(watched, time)?,
            None => poll::ready(watched, time)?,
        };
        let mut can_move = ready.split_off(others.len()).into_iter();
        let mut has_input = false;
        self.pumps.retain_mut(|pump| {
            if can_move.next() == Some(false) {
                return true;
            }
            match pump.flow {
                Flow::Output if pump.to.queue.is_empty() => {
                    if pump.flood.gather(pump.from.as_fd()) {
                        pump.to.queue.reserve_exact(4 * CHUNK);
                    }
                }
                flow => has_input |= flow == Flow::Input,
            }
            let stepped = pump.step(&mut self.moved);
            stepped.map_err(|error| self.lost = Some(error)) == Ok(true) && pump.top_up()
        });
        if has_input {
            self.pumps.iter_mut().for_each(|it| it.flood.end());
        }
        Ok(ready)
    }

    /// Whether a reader has yet to take what was read for it.
    pub fn is_held_up(&self) -> bool {
        self.pumps.iter().any(|it| !it.to.queue.is_empty())
    }

    /// Whether output has been written that it has yet to deliver.
    pub fn is_behind(&self) -> bool {
        let has_more =
            |it: &Pump| rustix::io::ioctl_fionread(&it.from).is_ok_and(|count| count > 0);
        let mut outputs = self.pumps.iter().filter(|it| it.flow == Flow::Output);
        outputs.any(|it| !it.to.queue.is_empty() || has_more(it))
    }

    pub(crate) fn end_input(&mut self) {
        self.pumps.retain(|pump| pump.flow == Flow::Output);
    }

    /// From now on each stream ends once it has delivered what has been written so far. A process that the
    /// workload left behind may write for ever, so that is bounded.
    pub(crate) fn end_output(&mut self) {
        self.pumps.retain_mut(|pump| {
            let held = rustix::io::ioctl_fionread(&pump.from).unwrap_or(0) as usize;
            pump.budget = Some(held.max(TERMINAL_BACKLOG));
            pump.top_up()
        });
    }

    /// Drops every stream, and fails if any output was lost or is undelivered.
    pub(crate) fn close(&mut self) -> Result<()> {
        let is_stalled = !std::mem::take(&mut self.pumps).is_empty();
        let stalled = is_stalled.then(|| Error::new("its reader has stalled"));
        let lost = self.lost.take().or(stalled);
        lost.map_or(Ok(()), Err)
            .context("write the workload's output")
    }
}
