//! The two ends of a lane, and the credit between them.
//!
//! A sender may have at most a window of bytes on their way. So a slow reader stalls its own writer
//! and nobody else, and neither side can be made to queue without bound.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::PollFd;

use super::frame::{Frame, Lane, SessionId};
use crate::error::{Result, ensure};
use crate::poll;
use crate::pump::{self, Outlet};

pub const WINDOW: usize = 256 * 1024;

/// Reads a descriptor, and sends what it has credit for.
pub struct Source {
    pub lane: Lane,
    fd: Option<OwnedFd>,
    window: usize,
    credit: usize,
    /// Once the session is closing: how many more bytes belong to it.
    left: Option<usize>,
}

impl Source {
    pub fn new(lane: Lane, fd: Option<OwnedFd>, window: usize) -> Self {
        Self {
            lane,
            fd,
            window,
            credit: window,
            left: None,
        }
    }

    pub fn is_done(&self) -> bool {
        self.fd.is_none()
    }

    /// Whether the peer has written all that was sent.
    pub fn is_repaid(&self) -> bool {
        self.credit == self.window
    }

    /// The descriptor, if it may be read now.
    pub fn waiting(&self) -> Option<BorrowedFd<'_>> {
        (self.credit > 0).then_some(self.fd.as_ref()?.as_fd())
    }

    pub fn awaited(&self) -> Option<(PollFd<'_>, Lane)> {
        Some((poll::input(self.waiting()?), self.lane))
    }

    pub fn grant(&mut self, bytes: usize) -> Result<()> {
        ensure!(
            bytes <= self.window - self.credit,
            "credit was given for bytes that were never sent"
        );
        self.credit += bytes;
        Ok(())
    }

    pub fn stop(&mut self) {
        self.fd = None;
    }

    /// Stops after what has been written so far, even if a stray process keeps the pipe open.
    pub fn stop_when_drained(&mut self) {
        match self.fd.as_ref().map(rustix::io::ioctl_fionread) {
            Some(Ok(bytes @ 1..)) => self.left = Some(bytes as usize),
            _ => self.stop(),
        }
    }

    /// Returns how many bytes it has sent.
    pub fn pump(&mut self, session: SessionId, scratch: &mut [u8], out: &mut Vec<u8>) -> usize {
        let Some(fd) = self.waiting() else { return 0 };
        let allowed = self.credit.min(self.left.unwrap_or(usize::MAX));
        let room = scratch.len().min(allowed);
        let count = pump::read(fd, &mut scratch[..room]);
        match count {
            Some(0) => {}
            None => {
                self.stop();
                Frame::End(self.lane).encode(session, out);
            }
            Some(count) => {
                Frame::Data(self.lane, &scratch[..count]).encode(session, out);
                self.credit -= count;
                self.left = self.left.map(|left| left - count);
                if self.left == Some(0) {
                    self.stop();
                }
            }
        }
        count.unwrap_or(0)
    }
}

/// Writes what arrives to a descriptor, and gives credit for what it has written.
pub struct Sink {
    pub lane: Lane,
    outlet: Option<Outlet>,
    window: usize,
    /// Bytes that have left the queue, and that the sender has not been told of.
    owed: usize,
    ended: bool,
}

impl Sink {
    pub fn new(lane: Lane, outlet: Option<Outlet>, window: usize) -> Self {
        Self {
            lane,
            outlet,
            window,
            owed: 0,
            ended: false,
        }
    }

    pub fn is_done(&self) -> bool {
        self.outlet.is_none()
    }

    fn queued(&self) -> usize {
        self.outlet.as_ref().map_or(0, |outlet| outlet.queue.len())
    }

    /// The descriptor, if there is something to write to it.
    pub fn waiting(&self) -> Option<BorrowedFd<'_>> {
        (self.queued() > 0).then_some(self.outlet.as_ref()?.as_fd())
    }

    pub fn awaited(&self) -> Option<(PollFd<'_>, Lane)> {
        Some((poll::room(self.waiting()?), self.lane))
    }

    pub fn accept(&mut self, payload: &[u8]) -> Result<()> {
        ensure!(!self.ended, "data arrived after the end of its stream");
        let room = self.window - self.queued() - self.owed;
        ensure!(payload.len() <= room, "data arrived without credit");
        match &mut self.outlet {
            Some(outlet) => outlet.queue.extend_from_slice(payload),
            None => self.owed += payload.len(),
        }
        Ok(())
    }

    pub fn end(&mut self) {
        self.ended = true;
        self.close_if_finished();
    }

    pub fn pump(&mut self, session: SessionId, out: &mut Vec<u8>) {
        let Some(outlet) = &mut self.outlet else {
            return;
        };
        // The far end is a pipe or a terminal of Stockade's own, which fails only by closing.
        if let Ok(Some(count)) = outlet.flush() {
            self.owed += count;
            self.close_if_finished();
        } else {
            self.owed += outlet.queue.len();
            self.outlet = None;
            Frame::Reset(self.lane).encode(session, out);
        }
    }

    /// Credit is given in large steps, so that a keystroke costs one frame and not two.
    pub fn repay(&mut self, session: SessionId, out: &mut Vec<u8>) {
        if self.owed >= self.window / 4 {
            self.repay_all(session, out);
        }
    }

    pub fn repay_all(&mut self, session: SessionId, out: &mut Vec<u8>) {
        if self.owed > 0 {
            Frame::Credit(self.lane, self.owed as u32).encode(session, out);
            self.owed = 0;
        }
    }

    fn close_if_finished(&mut self) {
        if self.ended && self.queued() == 0 {
            self.outlet = None;
        }
    }
}
