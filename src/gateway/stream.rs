//! Moves bytes that need no reading from one socket to another.

use std::cell::{Cell, RefCell};
use std::io;
use std::os::fd::OwnedFd;

use rustix::pipe::{PipeFlags, SpliceFlags, splice};
use tokio::io::Interest;

use super::socket::{CHUNK, Socket};

/// The kernel counts pipes for each user, and all gateways are one. With none free, bytes are copied.
const PIPES: usize = 4;
const PIPE_SIZE: usize = 512 << 10;

#[derive(Default)]
pub struct Streams {
    /// Each is empty.
    spare: RefCell<Vec<(OwnedFd, OwnedFd)>>,
    lent: Cell<usize>,
}

/// A pipe that is in use. One that is dropped with bytes in it is not used again.
struct Lent<'a>(&'a Streams, Option<(OwnedFd, OwnedFd)>);

impl Drop for Lent<'_> {
    fn drop(&mut self) {
        self.0.lent.update(|it| it - 1);
    }
}

impl Streams {
    fn borrow_pipe(&self) -> Lent<'_> {
        let make = || {
            let pipe = rustix::pipe::pipe_with(PipeFlags::NONBLOCK).ok()?;
            // A small one is only slower.
            let _ = rustix::pipe::fcntl_setpipe_size(&pipe.0, PIPE_SIZE);
            Some(pipe)
        };
        self.lent.update(|it| it + 1);
        Lent(
            self,
            self.spare
                .borrow_mut()
                .pop()
                .or_else(|| (self.lent.get() <= PIPES).then(make)?),
        )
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
        let mut lent = self.borrow_pipe();
        let Some((out, into)) = &lent.1 else {
            let mut bytes = vec![0; most.min(CHUNK)];
            let count = from.try_read(&mut bytes)?;
            from.after_read();
            return write(to, &bytes[..count]).await.map(|()| count);
        };
        let taken = from.try_io(Interest::READABLE, || {
            Ok(splice(
                &**from,
                None,
                into,
                None,
                most,
                SpliceFlags::NONBLOCK,
            )?)
        });
        let mut left = *taken.as_ref().unwrap_or(&0);
        from.after_read();
        while left > 0 {
            to.before_write(left);
            let give = || Ok(splice(out, None, &**to, None, left, SpliceFlags::NONBLOCK)?);
            left -= to.async_io(Interest::WRITABLE, give).await?;
        }
        self.spare.borrow_mut().extend(lent.1.take());
        taken
    }
}

pub async fn write(to: &Socket, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        to.before_write(bytes.len());
        let send = || {
            Ok(rustix::net::send(
                &**to,
                bytes,
                rustix::net::SendFlags::NOSIGNAL,
            )?)
        };
        bytes = &bytes[to.async_io(Interest::WRITABLE, send).await?..];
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
