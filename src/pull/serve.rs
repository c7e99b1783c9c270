//! The jailed process: answers Stockade's requests side by side, and tries again where that may help.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use futures_util::StreamExt;
use tokio::io::AsyncWriteExt;
use tokio::sync::Mutex;

use crate::access::Access;
use crate::failure::{Failure, Kind};
use crate::jail::REQUESTS;
use crate::registry::Session;
use base::error::{Context, Result};
use base::process::Channel;
use files::image::orders::{Outcome, Problem, Request};

/// Before each further attempt, in milliseconds. They start over whenever an attempt has brought bytes.
const PAUSES: [u64; 4] = [250, 1000, 2000, 4000];

struct Server {
    access: Access,
    /// The latest, once the registry has been reached.
    session: Mutex<Option<Session>>,
}

/// Where the bytes for one request go.
struct Answer {
    socket: tokio::net::UnixStream,
    sent: u64,
}

/// Returns when Stockade closes the channel.
pub fn run() -> Result<()> {
    let access = serde_json::from_reader(io::stdin().lock()).ok();
    let server: &Server = Box::leak(Box::new(Server {
        access: access.context("its orders are malformed")?,
        session: Mutex::default(),
    }));
    let requests = Channel::from(UnixStream::from(sys::fd::adopt(REQUESTS)?));
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_all().build()?;
    let tasks = runtime.handle().clone();
    std::thread::Builder::new().spawn(move || runtime.block_on(std::future::pending::<()>()))?;
    while let Some((request, sockets)) = requests.receive_with::<Request>()? {
        let sockets = <[OwnedFd; 2]>::try_from(sockets).ok();
        let [bytes, outcome] = sockets
            .context("a request lacks its sockets")?
            .map(UnixStream::from);
        bytes.set_nonblocking(true)?;
        tasks.spawn(async move {
            let socket = tokio::net::UnixStream::from_std(bytes)?;
            let ended = server.answer(&request, Answer { socket, sent: 0 }).await;
            Channel::from(outcome).send(&ended)
        });
    }
    Ok(())
}

impl Server {
    async fn answer(&'static self, request: &Request, mut answer: Answer) -> Outcome {
        let (mut pauses, mut is_repeat) = (PAUSES.iter(), false);
        loop {
            let before = answer.sent;
            let Err(failure) = self.attempt(request, &mut answer, is_repeat).await else {
                return Ok(());
            };
            if answer.sent > before {
                pauses = PAUSES.iter();
            }
            let has_reached = self.session.lock().await.is_some();
            let may_pass = match failure.kind {
                Kind::Passing => true,
                // A node with no way to the registry hears that at once.
                Kind::Unreachable => has_reached,
                // A token may expire during a long pull.
                Kind::Lasting => {
                    let is_blob = matches!(request, Request::Blob { .. });
                    is_blob && !is_repeat && matches!(failure.problem, Problem::NotAllowed(_))
                }
            };
            let Some(&pause) = pauses.next().filter(|_| may_pass) else {
                return Err(failure.problem);
            };
            tokio::time::sleep(Duration::from_millis(pause)).await;
            is_repeat = true;
        }
    }

    async fn session(&'static self, must_be_new: bool) -> Result<Session, Failure> {
        let known = self.session.lock().await.clone();
        if let Some(session) = known.filter(|_| !must_be_new) {
            return Ok(session);
        }
        let session = Session::open(&self.access).await?;
        Ok(self.session.lock().await.insert(session).clone())
    }

    async fn attempt(
        &'static self,
        request: &Request,
        answer: &mut Answer,
        is_repeat: bool,
    ) -> Result<(), Failure> {
        let session = self.session(is_repeat).await?;
        let (digest, from, size) = match request {
            Request::Manifest(version) => {
                return answer.send(&session.manifest(version).await?).await;
            }
            Request::Blob { digest, from, size } => (digest, *from, *size),
        };
        let (mut stream, mut position) = session.blob(digest, from + answer.sent).await?;
        // Stockade checks the size and the digest, so nothing after the last byte matters.
        while from + answer.sent < size {
            let piece = stream
                .next()
                .await
                .unwrap_or_else(|| Err(io::ErrorKind::UnexpectedEof.into()));
            let piece = piece.map_err(Failure::of_stream)?;
            let repeated = (from + answer.sent).saturating_sub(position);
            position += piece.len() as u64;
            answer
                .send(piece.get(repeated as usize..).unwrap_or_default())
                .await?;
        }
        Ok(())
    }
}

impl Answer {
    async fn send(&mut self, bytes: &[u8]) -> Result<(), Failure> {
        self.sent += bytes.len() as u64;
        let written = self.socket.write_all(bytes).await;
        written.map_err(|error| Failure::new(Kind::Lasting, Problem::Other, &error.to_string()))
    }
}
