//! How a decrypted connection ends. Real peers are untidy about that, and must see what they would without a gateway.

use std::io::{self, ErrorKind};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use crate::socket::{CHUNK, Polled, Socket};

const MOMENT: Duration = Duration::from_secs(1);
const LINGER: Duration = Duration::from_secs(10);
const CLOSED: &[ErrorKind] = &[ErrorKind::BrokenPipe, ErrorKind::ConnectionReset];

/// The host's side. A host may answer an upload and close without reading it, so a failed write is ignored, and only
/// reading shows the end. As most clients do, it accepts an end without TLS's close_notify: HTTP notices a short body.
pub struct Lenient<T>(pub T);

/// Turns each of the errors in `kinds` into `otherwise`.
fn ignore<T>(kinds: &[ErrorKind], result: Polled<T>, otherwise: T) -> Polled<T> {
    match result {
        Poll::Ready(Err(error)) if kinds.contains(&error.kind()) => Poll::Ready(Ok(otherwise)),
        other => other,
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for Lenient<T> {
    fn poll_read(mut self: Pin<&mut Self>, task: &mut Context, into: &mut ReadBuf) -> Polled<()> {
        // Given more at once, the reader would grow its buffers to match.
        let mut part = ReadBuf::new(into.initialize_unfilled_to(into.remaining().min(CHUNK)));
        let read = Pin::new(&mut self.0).poll_read(task, &mut part);
        let count = part.filled().len();
        into.advance(count);
        ignore(&[ErrorKind::UnexpectedEof], read, ())
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for Lenient<T> {
    fn poll_write(mut self: Pin<&mut Self>, task: &mut Context, bytes: &[u8]) -> Polled<usize> {
        let written = Pin::new(&mut self.0).poll_write(task, bytes);
        ignore(CLOSED, written, bytes.len())
    }

    fn poll_flush(mut self: Pin<&mut Self>, task: &mut Context) -> Polled<()> {
        ignore(CLOSED, Pin::new(&mut self.0).poll_flush(task), ())
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, task: &mut Context) -> Polled<()> {
        ignore(CLOSED, Pin::new(&mut self.0).poll_shutdown(task), ())
    }
}

/// Both sockets, beneath their TLS.
pub struct Ends {
    client: Socket,
    host: std::net::TcpStream,
    /// Each request has a clone while its body is on the way.
    pub uploads: Rc<()>,
}

impl Ends {
    pub fn of(client: &TcpStream, host: &TcpStream) -> io::Result<Self> {
        let [client, host] = [client, host].map(|it| it.as_fd().try_clone_to_owned());
        Ok(Self {
            client: Socket::to_client(TcpStream::from_std(client?.into())?),
            host: host?.into(),
            uploads: Rc::default(),
        })
    }

    /// Runs `session`, passes a half-close on meanwhile, and then closes both sockets.
    pub async fn around(&self, session: impl Future) {
        // A client that has closed its half may want its answer, or be gone. The host decides, as it would have.
        let pass_on = async {
            // Of all that this interest stands for, only the peer's end can come.
            let _ = self.client.ready(Interest::PRIORITY).await;
            while Rc::strong_count(&self.uploads) > 1 {
                sleep(MOMENT).await;
            }
            sleep(MOMENT).await;
            let _ = self.host.shutdown(Shutdown::Write);
            std::future::pending().await
        };
        tokio::select! {
            _ = session => {}
            () = pass_on => {}
        }
        // Closing on a client that is still sending would reset it, and take its answer along.
        let _ = self.host.shutdown(Shutdown::Both);
        let _ = SockRef::from(&*self.client).shutdown(Shutdown::Write);
        let mut unread = Vec::new();
        let drained = async {
            while let Ok(true) = self.client.read_more(&mut unread).await {
                unread.clear();
                tokio::task::coop::consume_budget().await;
            }
        };
        let _ = timeout(LINGER, drained).await;
    }
}
