//! Terminates a workload's TLS, and relays its HTTP exchanges to the host over TLS of the gateway's own.
//!
//! This module judges each request. What is then changed in a request or a response is up to a [`Rewriter`].

mod authority;
mod ends;
mod exchange;
mod session;
mod turns;

use std::cell::{Cell, RefCell};
use std::error::Error;
use std::fmt;
use std::net::IpAddr;
use std::pin::Pin;
use std::rc::{Rc, Weak};
use std::sync::Arc;

use hyper::body::{Body, Bytes, Incoming};
use hyper::http::request::Parts;
use hyper::{HeaderMap, Response, StatusCode};
use rustls::server::{Accepted, Acceptor};
use tokio::sync::Semaphore;
use tokio::task::JoinHandle;

use self::authority::Authority;
pub use self::authority::Roots;
use self::ends::Ends;
pub use self::exchange::claims;
use self::turns::Turns;
use crate::inspect::{HANDSHAKE, Hello, LONGEST, Step};
use crate::socket::Socket;
use crate::state::State;
use egress::{Attempt, DECRYPTED_HOST, Host, Name};

/// A decrypted connection has buffers that no other has, so there may be fewer of them.
const MOST_CONNECTIONS: usize = 256;
/// How many connections get wide windows in HTTP/2.
const MOST_WIDE: usize = 8;

/// A [`Refusal`] is answered. Any other error ends the connection or the stream, as the host's own failure would.
pub type Failure = Box<dyn Error + Send + Sync>;
pub type Answer = Response<Pin<Box<dyn Body<Data = Bytes, Error = Failure>>>>;

/// The answer to a request that is not sent, or whose response is not passed on. Its reason quotes neither.
#[derive(Debug)]
pub struct Refusal(pub StatusCode, pub String);

impl fmt::Display for Refusal {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.1)
    }
}

impl Error for Refusal {}

/// Reads and changes the exchanges that the rules allow.
pub trait Rewriter: 'static {
    /// What it keeps from a request for the response.
    type Notes;

    /// After an error, the request is not sent.
    fn request(&self, head: &mut Parts, host: &Name, port: u16) -> Result<Self::Notes, Refusal>;

    /// The function that is shown each piece of a request's body. The body itself goes as it is.
    fn watch_body(&self, host: &Name) -> impl FnMut(&[u8]) + 'static;

    async fn response(notes: Self::Notes, response: Response<Incoming>) -> Result<Answer, Failure>;

    /// The function for the host's half of a WebSocket. It takes what it can from the bytes that have come, and returns
    /// what the client gets, or `None` to cut the connection. The client's half goes as it is.
    fn websocket(notes: &Self::Notes) -> impl FnMut(&mut Vec<u8>) -> Option<Vec<u8>> + 'static;
}

pub struct Decryptor {
    state: &'static State,
    pub authority: Authority,
    pub roots: RefCell<Roots>,
    room: Semaphore,
    wide: Semaphore,
    turns: Turns,
}

/// One decrypted connection.
struct Session<R: 'static> {
    decryptor: &'static Decryptor,
    rewriter: &'static R,
    name: Name,
    address: Option<IpAddr>,
    port: u16,
    uploads: Weak<()>,
    own_turn: Arc<Semaphore>,
    /// Set by a request for a WebSocket, and cleared if the host turns that down.
    is_upgrading: Cell<bool>,
    websocket: Cell<Option<JoinHandle<Option<()>>>>,
}

impl<R> Session<R> {
    fn attempt(&self) -> Attempt<'_> {
        Attempt {
            address: self.address,
            is_decrypted: true,
            ..Attempt::by_name(&self.name, Some(self.port))
        }
    }

    fn deny(&self, reason: impl Into<String>) {
        self.decryptor.state.deny(self.attempt(), reason);
    }
}

impl Decryptor {
    pub fn new(state: &'static State) -> Self {
        Self {
            state,
            authority: Authority::default(),
            roots: RefCell::default(),
            room: Semaphore::new(MOST_CONNECTIONS),
            wide: Semaphore::new(MOST_WIDE),
            turns: Turns::default(),
        }
    }

    /// Serves a connection to its end if it is TLS for a host that is decrypted. Otherwise it gives the sockets back,
    /// with all that it has read from the client in `held`.
    pub async fn intercept(
        &'static self,
        rewriter: &'static impl Rewriter,
        [client, host]: [Socket; 2],
        held: &mut Vec<u8>,
        dialled: Attempt<'_>,
    ) -> Option<[Socket; 2]> {
        // Only where the gateway chose the address: some other host may have a certificate for the name too.
        let is_listed = |name: &&Name| self.state.decrypts(name, dialled.port);
        let name = match dialled.name.filter(is_listed) {
            Some(name) if is_tls(&client, &host, held).await => name,
            _ => return Some([client, host]),
        };
        let unclaimed = dialled.claiming(None);
        // If such a connection were relayed, its exchanges would go around the rewriter.
        let Some((hello, claims)) = read_hello(&client, held).await else {
            let reason = format!("its TLS is broken, or too old for {DECRYPTED_HOST}");
            self.state.deny(unclaimed, reason);
            return None;
        };
        if claims.iter().filter_map(Host::name).any(|it| it != name) {
            return Some([client, host]);
        }
        let Ok(_permit) = self.room.try_acquire() else {
            let reason = format!("{MOST_CONNECTIONS} decrypted connections are open already");
            self.state.deny(unclaimed, reason);
            return None;
        };
        let ends = Ends::of(&client, &host).ok()?;
        let session = Rc::new(Session {
            decryptor: self,
            rewriter,
            name: name.clone(),
            address: dialled.address,
            port: dialled.port?,
            uploads: Rc::downgrade(&ends.uploads),
            own_turn: Semaphore::new(1).into(),
            is_upgrading: Cell::default(),
            websocket: Cell::default(),
        });
        // Unboxed, this future would add its size to that of every connection.
        Box::pin(ends.around(session.serve([client, host], *hello))).await;
        None
    }
}

/// Waits until either end speaks.
async fn is_tls(client: &Socket, host: &Socket, held: &mut Vec<u8>) -> bool {
    if held.is_empty() {
        let mut byte = [0];
        tokio::select! {
            biased;
            _ = client.read_more(held) => {}
            _ = host.peek(&mut byte) => {}
        }
    }
    held.first() == Some(&HANDSHAKE)
}

/// Returns the start of rustls's handshake, and the hosts that `inspect` finds in the ClientHello.
async fn read_hello(client: &Socket, held: &mut Vec<u8>) -> Option<(Box<Accepted>, Vec<Host>)> {
    let mut acceptor = Acceptor::default();
    let mut given = 0;
    loop {
        while given < held.len() {
            let count = acceptor.read_tls(&mut &held[given..]);
            given += count.ok().filter(|&count| count > 0)?;
        }
        if let Some(handshake) = acceptor.accept().ok()? {
            return match Hello::default().step(held) {
                Ok(Step::Pass(_, hosts)) => Some((handshake.into(), hosts)),
                _ => None,
            };
        }
        if !client.read_more(held).await.ok()? || held.len() > LONGEST {
            return None;
        }
    }
}

/// The comma-separated words of a header, in lower case. A value that is not text counts as the word `?`.
pub fn words(headers: &HeaderMap, name: &str) -> Vec<String> {
    let values = headers.get_all(name).iter();
    let words = values.flat_map(|it| it.to_str().unwrap_or("?").split(','));
    words.map(|it| it.trim().to_ascii_lowercase()).collect()
}
