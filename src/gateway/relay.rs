//! Joins a workload's connection to the one that was dialled for it.

use std::cell::Cell;
use std::io;
use std::net::Shutdown;
use std::time::Duration;

use socket2::SockRef;
use tokio::io::Interest;
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use super::inspect::{Inspector, Step, Unreadable};
use super::secrets::Watch;
use super::socket::Socket;
use super::stream::{self, Streams};
use egress::Host;

/// After a denial, the time for the answers to what was allowed before it.
const LAST_ANSWERS: Duration = Duration::from_secs(1);
/// Once the workload has ended: how long its bytes may stand still, and take in all.
const STALL: Duration = Duration::from_millis(10);
const STALLS: u32 = 25;
const LAST_BYTES: Duration = Duration::from_secs(10);

/// Says whether a connection may go on, having named this host, or having become unreadable.
pub type Judge<'a> = &'a dyn Fn(Result<&Host, Unreadable>) -> bool;

#[derive(Default)]
pub struct Relay {
    streams: Streams,
    /// How many connections may still have bytes of the workload's, and how often some have moved.
    uploads: Cell<usize>,
    progress: Cell<u64>,
}

struct Upload<'a>(&'a Relay);

impl Drop for Upload<'_> {
    fn drop(&mut self) {
        self.0.uploads.update(|it| it - 1);
    }
}

impl Relay {
    /// `held` has been read from the client already. Without a judge or a watch, nothing more is read.
    pub async fn join(
        &self,
        client: &Socket,
        server: &Socket,
        held: Vec<u8>,
        judge: Option<(Inspector, Judge<'_>)>,
        watch: Option<Watch>,
    ) {
        let close = |stream: &TcpStream| SockRef::from(stream).shutdown(Shutdown::Write);
        let outward = async {
            self.uploads.update(|it| it + 1);
            let upload = Upload(self);
            let sent = self.upload(client, server, held, judge, watch).await;
            drop(upload);
            match sent {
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
        client: &Socket,
        server: &Socket,
        mut held: Vec<u8>,
        mut judge: Option<(Inspector, Judge<'_>)>,
        mut watch: Option<Watch>,
    ) -> io::Result<bool> {
        loop {
            let mut left = match judge
                .as_mut()
                .map(|(inspector, judge)| (*judge, inspector.step(&held)))
            {
                None => u64::MAX,
                Some((_, Ok(Step::More))) => {
                    // What is held at the end is part of a message that was never judged.
                    if !stream::read(client, &mut held).await? {
                        return Ok(true);
                    }
                    continue;
                }
                Some((judge, Ok(Step::Pass(count, hosts))))
                    if hosts.iter().all(|it| judge(Ok(it))) =>
                {
                    count
                }
                Some((judge, step)) => {
                    let _ = step.map_err(|why| judge(Err(why)));
                    return SockRef::from(&**server)
                        .shutdown(Shutdown::Write)
                        .map(|()| false);
                }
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
            let (mut stalls, mut seen) = (0, self.progress.get());
            while self.uploads.get() > 0 && stalls < STALLS {
                sleep(STALL).await;
                stalls = if std::mem::replace(&mut seen, self.progress.get()) == seen {
                    stalls + 1
                } else {
                    0
                };
            }
        };
        let _ = timeout(LAST_BYTES, delivered).await;
    }
}

/// Makes closing it a reset, so that its peer can't take what it got for all that was sent.
pub fn reset(stream: &TcpStream) {
    let _ = SockRef::from(stream).set_linger(Some(Duration::ZERO));
}
