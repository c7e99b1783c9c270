//! A TCP socket whose buffers in the kernel stay within the gateway's budget.
//!
//! The kernel grows each buffer to megabytes, and cgroup v2 charges those to the gateway. A fixed size would slow each
//! download from afar. So a buffer may grow, for as long as a pool that all share can pay for it.

use std::cell::Cell;
use std::io::{self, IoSlice};
use std::ops::Deref;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, ready};

use rustix::net::{SendFlags, send};
use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::TcpStream;

use super::memory;

/// The most that is read into the heap at once.
pub const CHUNK: usize = 16 << 10;
/// What each socket has without the pool. For receiving it is the kernel's default, whose window the peer has been promised.
pub const RECEIVE_FLOOR: usize = 128 << 10;
const SEND_FLOOR: usize = 64 << 10;
/// For what has been sent and not acknowledged. With room for only a segment or two, each loss would mean a time-out.
const IN_FLIGHT: usize = 128 << 10;
const POOL: usize = 96 << 20;
/// One buffer gets this part of what is left, so the pool never runs dry at once.
const SHARES: usize = 12;
/// The way to the workload is short, so its buffers need less.
const CLIENT_SHARES: usize = 22;

pub type Polled<T> = Poll<io::Result<T>>;

thread_local! {
    static SPARE: Cell<usize> = const { Cell::new(POOL) };
}

#[derive(Default)]
struct Buffer {
    /// The bytes that it has from the pool.
    taken: Cell<usize>,
    /// Whether its size has been set, after which the kernel grows it no more.
    is_fixed: Cell<bool>,
}

impl Buffer {
    /// Pays for the bytes of `size` above `floor`. If it can't have them all, it returns how many it has.
    fn grow(&self, size: usize, floor: usize, shares: usize) -> Option<usize> {
        let wanted = size.saturating_sub(floor);
        let (taken, spare) = (self.taken.get(), SPARE.get());
        let granted = wanted.min((spare + taken) / shares).max(taken);
        SPARE.set(spare + taken - granted);
        self.taken.set(granted);
        self.is_fixed.set(granted < wanted);
        (granted < wanted).then_some(granted)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        SPARE.set(SPARE.get() + self.taken.get());
    }
}

pub struct Socket {
    stream: TcpStream,
    shares: usize,
    receive: Buffer,
    send: Buffer,
    /// How much it has been asked to send.
    offered: Cell<usize>,
    /// It was cut because the heap is full.
    pub is_cut: Arc<AtomicBool>,
}

impl Socket {
    pub fn to_client(stream: TcpStream) -> Self {
        Self::new(stream, CLIENT_SHARES)
    }

    pub fn to_host(stream: TcpStream) -> Self {
        Self::new(stream, SHARES)
    }

    fn new(stream: TcpStream, shares: usize) -> Self {
        let socket = Self {
            stream,
            shares,
            receive: Buffer::default(),
            send: Buffer::default(),
            offered: Cell::new(0),
            is_cut: Arc::default(),
        };
        socket.after_read();
        socket
    }

    pub async fn write_bytes(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            self.before_write(bytes.len());
            let give = || Ok(send(&self.stream, bytes, SendFlags::NOSIGNAL)?);
            bytes = &bytes[self.async_io(Interest::WRITABLE, give).await?..];
        }
        Ok(())
    }

    /// Adds what comes next to `held`. Returns false at the end.
    pub async fn read_more(&self, held: &mut Vec<u8>) -> io::Result<bool> {
        self.async_io(Interest::READABLE, || {
            let mut bytes = [0; CHUNK];
            let count = rustix::io::read(&self.stream, &mut bytes)?;
            self.after_read();
            self.admit_more()?;
            held.reserve_exact(count);
            held.extend(&bytes[..count]);
            Ok(count > 0)
        })
        .await
    }

    /// Fails if the heap has no room for more of this peer's bytes.
    fn admit_more(&self) -> io::Result<()> {
        memory::check().inspect_err(|_| self.is_cut.store(true, Ordering::Relaxed))
    }

    /// Reading is what makes the kernel grow the buffer.
    pub fn after_read(&self) {
        let socket = SockRef::from(&self.stream);
        if !self.receive.is_fixed.get()
            && let Ok(size) = socket.recv_buffer_size()
            && let Some(extra) = self.receive.grow(size, RECEIVE_FLOOR, self.shares)
        {
            // The kernel doubles the size that it is given. This call fails only for what is no socket.
            let _ = socket.set_recv_buffer_size((RECEIVE_FLOOR + extra) / 2);
        }
    }

    /// A buffer's size costs nothing until there are bytes to fill it.
    pub fn before_write(&self, count: usize) {
        let socket = SockRef::from(&self.stream);
        self.offered.update(|it| it.saturating_add(count));
        if !self.send.is_fixed.get()
            && self.offered.get() > SEND_FLOOR
            && let Ok(size) = socket.send_buffer_size()
            && let Some(extra) = self.send.grow(size, SEND_FLOOR, self.shares)
        {
            let _ = socket.set_tcp_notsent_lowat((SEND_FLOOR + extra) as u32);
            let _ = socket.set_send_buffer_size((SEND_FLOOR + extra + IN_FLIGHT) / 2);
        }
    }
}

impl Deref for Socket {
    type Target = TcpStream;

    fn deref(&self) -> &TcpStream {
        &self.stream
    }
}

impl AsyncRead for Socket {
    fn poll_read(mut self: Pin<&mut Self>, task: &mut Context, into: &mut ReadBuf) -> Polled<()> {
        ready!(Pin::new(&mut self.stream).poll_read(task, into))?;
        self.after_read();
        Poll::Ready(self.admit_more())
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, task: &mut Context, bytes: &[u8]) -> Polled<usize> {
        self.poll_write_vectored(task, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        task: &mut Context,
        parts: &[IoSlice],
    ) -> Polled<usize> {
        self.before_write(parts.iter().map(|it| it.len()).sum());
        Pin::new(&mut self.stream).poll_write_vectored(task, parts)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, task: &mut Context) -> Polled<()> {
        Pin::new(&mut self.stream).poll_flush(task)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, task: &mut Context) -> Polled<()> {
        Pin::new(&mut self.stream).poll_shutdown(task)
    }
}

#[test]
fn buffers_take_no_more_than_the_pool_has_and_give_it_back() {
    let buffers = Vec::from_iter((0..2048).map(|_| Buffer::default()));
    assert_eq!(buffers[0].grow(6 << 20, 0, SHARES), None);
    for buffer in &buffers {
        buffer.grow(32 << 20, 0, SHARES);
    }
    assert!(buffers.iter().all(|it| it.is_fixed.get()));
    assert!(buffers.iter().map(|it| it.taken.get()).sum::<usize>() <= POOL);
    drop(buffers);
    assert_eq!(SPARE.get(), POOL);
}
