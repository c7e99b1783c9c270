//! Joins a workload's connection to the one that was dialled for it.

use std::cell::Cell;
use std::io;
use std::net::Shutdown;
use std::rc::Rc;
use std::time::Duration;

use socket2::SockRef;
use tokio::io::Interest;
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use super::inspect::Step;
use super::secrets::Watch;
use super::socket::Socket;
use super::stream::{self, Streams};

/// After a denial, the time for the answers to what was allowed before it.
const LAST_ANSWERS: Duration = Duration::from_secs(1);
/// Once the workload has ended, its bytes may stand still for `STALLS` times `STALL`, and take `LAST_BYTES` in all.
const STALL: Duration = Duration::from_millis(10);
const STALLS: u32 = 25;
const LAST_BYTES: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Relay {
    streams: Streams,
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
            while self.streams.pass(server, client, u64::MAX).await? > 0 {}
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
                Some(Step::More) if stream::read(client, &mut held).await? => continue,
                // What is held at the end is part of a message that was never judged.
                Some(Step::More) => return Ok(true),
                None => return close(server).map(|()| false),
            };
            while left > 0 {
                self.progress.update(|it| it + 1);
                if held.is_empty() && watch.is_none() {
                    match self.streams.pass(client, server, left).await? {
                        0 => return Ok(true),
                        count => left -= count as u64,
                    }
                    continue;
                }
                if held.is_empty() && !stream::read(client, &mut held).await? {
                    return Ok(true);
                }
                let rest = held.split_off(left.min(held.len() as u64) as usize);
                watch.take_if(|it| !it.see(&held));
                stream::write(server, &held).await?;
                left -= std::mem::replace(&mut held, rest).len() as u64;
            }
        }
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

fn close(stream: &TcpStream) -> io::Result<()> {
    SockRef::from(stream).shutdown(Shutdown::Write)
}

/// Makes closing the stream a reset, so that its peer can't take what it got for all that was sent.
pub fn reset(stream: &TcpStream) {
    let _ = SockRef::from(stream).set_linger(Some(Duration::ZERO));
}
