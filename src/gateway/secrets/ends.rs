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

use crate::socket::{CHUNK, Socket};

const MOMENT: Duration = Duration::from_secs(1);
const LINGER: Duration = Duration::from_secs(10);

/// The host's side. It may answer an upload and close without reading it, so only reading says that it is over. And as
/// most clients do, this takes an end without TLS's own goodbye for an end: HTTP knows where a body was cut short.
pub struct Lenient<T>(pub T);

fn unless_closed<T>(result: Poll<io::Result<T>>, otherwise: T) -> Poll<io::Result<T>> {
    let is_closed = |it: &io::Error| {
        matches!(
            it.kind(),
            ErrorKind::BrokenPipe | ErrorKind::ConnectionReset
        )
    };
    result.map(|it| {
        it.or_else(|error| {
            if is_closed(&error) {
                Ok(otherwise)
            } else {
                Err(error)
            }
        })
    })
}

impl<T: AsyncRead + Unpin> AsyncRead for Lenient<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        task: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        // Given more at once, the reader would grow its buffers to match.
        let mut part = ReadBuf::new(buffer.initialize_unfilled_to(buffer.remaining().min(CHUNK)));
        let read = Pin::new(&mut self.0).poll_read(task, &mut part);
        let count = part.filled().len();
        buffer.advance(count);
        match read {
            Poll::Ready(Err(error)) if error.kind() == ErrorKind::UnexpectedEof => {
                Poll::Ready(Ok(()))
            }
            other => other,
        }
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for Lenient<T> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        task: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        unless_closed(Pin::new(&mut self.0).poll_write(task, bytes), bytes.len())
    }

    fn poll_flush(mut self: Pin<&mut Self>, task: &mut Context) -> Poll<io::Result<()>> {
        unless_closed(Pin::new(&mut self.0).poll_flush(task), ())
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, task: &mut Context) -> Poll<io::Result<()>> {
        unless_closed(Pin::new(&mut self.0).poll_shutdown(task), ())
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
            while crate::stream::read(&self.client, &mut unread)
                .await
                .unwrap_or(false)
            {
                unread.clear();
                tokio::task::coop::consume_budget().await;
            }
        };
        let _ = timeout(LINGER, drained).await;
    }
}
