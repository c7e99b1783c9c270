//! The gateway's own sockets. Whoever calls these has had the address judged, or has it from the operator.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream, UdpSocket};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::socket::RECEIVE_FLOOR;
use super::state::State;

/// How long one address has before the next is tried beside it, as in RFC 8305.
const HEAD_START: Duration = Duration::from_millis(250);
const PATIENCE: Duration = Duration::from_secs(30);
const MOST_ADDRESSES: usize = 8;
const LONGEST_ANSWER: usize = 8 << 10;

fn socket(state: &State, to: SocketAddr, kind: Type) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(to), kind.nonblocking(), None)?;
    state
        .orders
        .mark
        .map_or(Ok(()), |mark| socket.set_mark(mark))?;
    Ok(socket)
}

pub fn udp(state: &State, to: SocketAddr) -> io::Result<UdpSocket> {
    let socket = socket(state, to, Type::DGRAM)?;
    // The kernel doubles it. A node's default can be megabytes.
    socket.set_recv_buffer_size(RECEIVE_FLOOR / 2)?;
    socket.connect(&to.into())?;
    UdpSocket::from_std(socket.into())
}

pub async fn tcp(state: &State, to: SocketAddr) -> io::Result<TcpStream> {
    let socket = TcpSocket::from_std_stream(socket(state, to, Type::STREAM)?.into());
    timeout(PATIENCE, socket.connect(to)).await?
}

/// Nothing is held back, and a peer that has vanished is noticed. An accepted socket inherits both.
pub fn tune(socket: SockRef) -> io::Result<()> {
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(Duration::from_secs(60)))
}

/// The first of `addresses` to answer, with its address.
pub async fn first<F>(
    addresses: &[SocketAddr],
    dial: impl Fn(SocketAddr) -> F,
) -> io::Result<(TcpStream, SocketAddr)>
where
    F: Future<Output = io::Result<TcpStream>> + 'static,
{
    if let [only] = *addresses {
        return Ok((dial(only).await?, only));
    }
    let mut left = addresses.iter().copied().take(MOST_ADDRESSES);
    let mut tried = JoinSet::new();
    let mut failure = None;
    loop {
        if let Some(address) = left.next() {
            let dialled = dial(address);
            tried.spawn_local(async move { Ok((dialled.await?, address)) });
        }
        tokio::select! {
            ended = tried.join_next() => match ended.ok_or_else(|| failure.take().unwrap_or(io::Error::from(io::ErrorKind::HostUnreachable)))?? {
                Ok(connected) => return Ok(connected),
                Err(error) => failure = Some(error),
            },
            () = sleep(HEAD_START), if left.len() > 0 => {}
        }
    }
}

/// Has an HTTP proxy connect `proxy` to `target`, which is `HOST:PORT`.
pub async fn tunnel(mut proxy: TcpStream, target: String) -> io::Result<TcpStream> {
    proxy
        .write_all(format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n\r\n").as_bytes())
        .await?;
    let mut answer = Vec::new();
    // A byte at a time, since the server's own first bytes may follow at once.
    while !answer.ends_with(b"\n\r\n")
        && !answer.ends_with(b"\n\n")
        && answer.len() < LONGEST_ANSWER
    {
        answer.push(timeout(PATIENCE, proxy.read_u8()).await??);
    }
    let mut headers = [httparse::EMPTY_HEADER; 64];
    let mut response = httparse::Response::new(&mut headers);
    match (response.parse(&answer), response.code) {
        (Ok(httparse::Status::Complete(_)), Some(200..300)) => Ok(proxy),
        _ => Err(io::ErrorKind::ConnectionRefused.into()),
    }
}
