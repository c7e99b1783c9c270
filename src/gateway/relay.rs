//! Joins a workload's connection to the one that was dialled for it.

use std::cell::{Cell, RefCell};
use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;
use std::time::Duration;

use rustix::pipe::{PipeFlags, SpliceFlags};
use socket2::SockRef;
use tokio::io::Interest;
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use super::inspect::Step;
use super::secrets::Watch;
use super::socket::{CHUNK, Socket};

/// After a denial, the time for the answers to what was allowed before it.
const LAST_ANSWERS: Duration = Duration::from_secs(1);
/// Once the workload has ended, its bytes may stand still for `STALLS` times `STALL`, and take `LAST_BYTES` in all.
const STALL: Duration = Duration::from_millis(10);
const STALLS: u32 = 25;
const LAST_BYTES: Duration = Duration::from_secs(10);
/// The kernel counts pipes for each user, and all gateways run as one user. With none free, bytes are copied.
const PIPES: usize = 4;
const PIPE_SIZE: usize = 512 << 10;

#[derive(Default)]
pub struct Relay {
    /// Empty pipes. A pipe that is dropped with bytes in it does not come back here.
    spare: RefCell<Vec<(OwnedFd, OwnedFd)>>,
    /// Each transfer under way holds a clone.
    transfers: Rc<()>,
    /// Each connection that may still have bytes of the workload's holds a clone.
    uploads: Rc<()>,
    /// Grows whenever such bytes move.
    progress: Cell<u64>,
}

impl Relay {
    /// `held` has been read from the client already. `judge` says how much of what is held may go, or `None` to deny.
    pub async fn join(
        &self,
        [client, server]: [&Socket; 2],
        held: Vec<u8>,
        judge: impl FnMut(&[u8]) -> Option<Step>,
        watch: Option<Watch>,
    ) {
        let outward = async {
            match self.upload([client, server], held, judge, watch).await {
                Ok(true) => close(server),
                // A server that has stopped reading may have said why, and that is still to be delivered.
                _ => {
                    sleep(LAST_ANSWERS).await;
                    Err(io::ErrorKind::ConnectionAborted.into())
                }
            }
        };
        let inward = async {
            while self.pass(server, client, u64::MAX).await? > 0 {}
            close(client)
        };
        let both = async { tokio::try_join!(outward, inward).map(drop) };
        // A client that has closed its half is read no more, so only this tells when it is gone altogether.
        let gone = async {
            let _ = client.ready(Interest::ERROR).await;
            sleep(LAST_ANSWERS).await;
        };
        let is_clean = tokio::select! {
            ended = both => ended.is_ok(),
            () = gone => false,
        };
        if !is_clean {
            [client, server].into_iter().for_each(|it| reset(it));
        }
    }

    /// Returns false after a denial.
    async fn upload(
        &self,
        [client, server]: [&Socket; 2],
        mut held: Vec<u8>,
        mut judge: impl FnMut(&[u8]) -> Option<Step>,
        mut watch: Option<Watch>,
    ) -> io::Result<bool> {
        let _upload = self.uploads.clone();
        loop {
            let mut left = match judge(&held) {
                Some(Step::Pass(count, _)) => count,
                Some(Step::More) if client.read_more(&mut held).await? => continue,
                // What is held at the end is part of a message that was never judged.
                Some(Step::More) => return Ok(true),
                None => return close(server).map(|()| false),
            };
            while left > 0 {
                self.progress.update(|it| it + 1);
                if held.is_empty() && watch.is_none() {
                    match self.pass(client, server, left).await? {
                        0 => return Ok(true),
                        count => left -= count as u64,
                    }
                    continue;
                }
                if held.is_empty() && !client.read_more(&mut held).await? {
                    return Ok(true);
                }
                let rest = held.split_off(left.min(held.len() as u64) as usize);
                watch.take_if(|it| !it.see(&held));
                server.write_bytes(&held).await?;
                left -= std::mem::replace(&mut held, rest).len() as u64;
            }
        }
    }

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

    /// Waits for bytes that need no reading, and passes on up to `most`. Returns how many, which is 0 at the end.
    async fn pass(&self, from: &Socket, to: &Socket, most: u64) -> io::Result<usize> {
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
            return to.write_bytes(&bytes[..count]).await.map(|()| count);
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

    /// A workload may write and exit. On an open network its kernel would go on to deliver that.
    pub async fn deliver_the_rest(&self) {
        let delivered = async {
            let mut stalls = 0;
            while Rc::strong_count(&self.uploads) > 1 && stalls < STALLS {
                let before = self.progress.get();
                sleep(STALL).await;
                let has_moved = self.progress.get() != before;
                stalls = if has_moved { 0 } else { stalls + 1 };
            }
        };
        let _ = timeout(LAST_BYTES, delivered).await;
    }
}

fn splice(from: impl AsFd, to: impl AsFd, most: usize) -> io::Result<usize> {
    let flags = SpliceFlags::NONBLOCK;
    Ok(rustix::pipe::splice(from, None, to, None, most, flags)?)
}

fn close(stream: &TcpStream) -> io::Result<()> {
    SockRef::from(stream).shutdown(Shutdown::Write)
}

/// Makes closing the stream a reset, so that its peer can't take what it got for all that was sent.
pub fn reset(stream: &TcpStream) {
    let _ = SockRef::from(stream).set_linger(Some(Duration::ZERO));
}
