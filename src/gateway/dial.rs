//! The gateway's own sockets. Whoever calls these has had the address judged, or has it from the operator.

use std::io;
use std::net::{IpAddr, SocketAddr};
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
    if let Some(mark) = state.orders.mark {
        socket.set_mark(mark)?;
    }
    Ok(socket)
}

pub fn udp(state: &State, to: SocketAddr) -> io::Result<UdpSocket> {
    let socket = socket(state, to, Type::DGRAM)?;
    // The kernel doubles it. A node's default can be megabytes.
    socket.set_recv_buffer_size(RECEIVE_FLOOR / 2)?;
    socket.connect(&to.into())?;
    UdpSocket::from_std(socket.into())
}

pub async fn tcp(state: &State, to: SocketAddr) -> Option<TcpStream> {
    let socket = TcpSocket::from_std_stream(socket(state, to, Type::STREAM).ok()?.into());
    timeout(PATIENCE, socket.connect(to)).await.ok()?.ok()
}

/// Makes a socket send at once, and notice a peer that has vanished. An accepted socket inherits both settings.
pub fn tune(socket: SockRef) -> io::Result<()> {
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(Duration::from_secs(60)))
}

/// The first of `addresses` to answer on `port`, with its address.
pub async fn first<F: Future<Output = Option<TcpStream>> + 'static>(
    addresses: &[IpAddr],
    port: u16,
    dial: impl Fn(SocketAddr) -> F,
) -> Option<(TcpStream, IpAddr)> {
    if let [only] = *addresses {
        return Some((dial((only, port).into()).await?, only));
    }
    let mut left = addresses.iter().copied().take(MOST_ADDRESSES);
    let mut tried = JoinSet::new();
    loop {
        if let Some(address) = left.next() {
            let dialled = dial((address, port).into());
            tried.spawn_local(async move { Some((dialled.await?, address)) });
        }
        tokio::select! {
            ended = tried.join_next() => if let Some(connected) = ended?.ok()? {
                return Some(connected);
            },
            () = sleep(HEAD_START), if left.len() > 0 => {}
        }
    }
}

/// Has an HTTP proxy connect `proxy` to `target`, which is `HOST:PORT`.
pub async fn tunnel(mut proxy: TcpStream, target: String) -> Option<TcpStream> {
    let request = format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n\r\n");
    proxy.write_all(request.as_bytes()).await.ok()?;
    let mut answer = Vec::new();
    let is_whole = |head: &[u8]| head.ends_with(b"\n\r\n") || head.ends_with(b"\n\n");
    // A byte at a time, since the server's own first bytes may follow at once.
    while !is_whole(&answer) && answer.len() < LONGEST_ANSWER {
        answer.push(timeout(PATIENCE, proxy.read_u8()).await.ok()?.ok()?);
    }
    let mut headers = [httparse::EMPTY_HEADER; 64];
    let mut response = httparse::Response::new(&mut headers);
    let is_complete = response.parse(&answer).ok()?.is_complete();
    (is_complete && matches!(response.code, Some(200..300))).then_some(proxy)
}
