//! Moves bytes that need no reading from one socket to another.

use std::cell::RefCell;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;

use rustix::net::{SendFlags, send};
use rustix::pipe::{PipeFlags, SpliceFlags};
use tokio::io::Interest;

use super::socket::{CHUNK, Socket};

/// The kernel counts pipes for each user, and all gateways run as one user. With none free, bytes are copied.
const PIPES: usize = 4;
const PIPE_SIZE: usize = 512 << 10;

#[derive(Default)]
pub struct Streams {
    /// Empty pipes. A pipe that is dropped with bytes in it does not come back here.
    spare: RefCell<Vec<(OwnedFd, OwnedFd)>>,
    /// Each transfer under way holds a clone.
    transfers: Rc<()>,
}

impl Streams {
    fn take_pipe(&self) -> Option<(OwnedFd, OwnedFd)> {
        let spare = self.spare.borrow_mut().pop();
        if spare.is_some() || Rc::strong_count(&self.transfers) - 1 > PIPES {
            return spare;
        }
        let pipe = rustix::pipe::pipe_with(PipeFlags::NONBLOCK).ok()?;
        // A small pipe is only slower.
        let _ = rustix::pipe::fcntl_setpipe_size(&pipe.0, PIPE_SIZE);
        Some(pipe)
    }

    /// Waits for bytes, and passes on up to `most`. Returns how many, which is 0 at the end.
    pub async fn pass(&self, from: &Socket, to: &Socket, most: u64) -> io::Result<usize> {
        let most = most.min(PIPE_SIZE as u64) as usize;
        loop {
            tokio::task::coop::consume_budget().await;
            from.readable().await?;
            match self.pass_ready(from, to, most).await {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                passed => return passed,
            }
        }
    }

    async fn pass_ready(&self, from: &Socket, to: &Socket, most: usize) -> io::Result<usize> {
        let _transfer = self.transfers.clone();
        let Some((out, into)) = self.take_pipe() else {
            let mut bytes = vec![0; most.min(CHUNK)];
            let count = from.try_read(&mut bytes)?;
            from.after_read();
            return write(to, &bytes[..count]).await.map(|()| count);
        };
        let taken = from.try_io(Interest::READABLE, || splice(&**from, &into, most));
        let mut left = *taken.as_ref().unwrap_or(&0);
        from.after_read();
        while left > 0 {
            to.before_write(left);
            let give = || splice(&out, &**to, left);
            left -= to.async_io(Interest::WRITABLE, give).await?;
        }
        self.spare.borrow_mut().push((out, into));
        taken
    }
}

fn splice(from: impl AsFd, to: impl AsFd, most: usize) -> io::Result<usize> {
    let flags = SpliceFlags::NONBLOCK;
    Ok(rustix::pipe::splice(from, None, to, None, most, flags)?)
}

pub async fn write(to: &Socket, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        to.before_write(bytes.len());
        let give = || Ok(send(&**to, bytes, SendFlags::NOSIGNAL)?);
        bytes = &bytes[to.async_io(Interest::WRITABLE, give).await?..];
    }
    Ok(())
}

/// Adds what comes next to `held`. Returns false at the end.
pub async fn read(from: &Socket, held: &mut Vec<u8>) -> io::Result<bool> {
    from.async_io(Interest::READABLE, || {
        let mut bytes = [0; CHUNK];
        let count = rustix::io::read(&**from, &mut bytes)?;
        from.after_read();
        from.admit_more()?;
        held.reserve_exact(count);
        held.extend(&bytes[..count]);
        Ok(count > 0)
    })
    .await
}
