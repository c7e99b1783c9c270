//! Asks the operator's resolvers. A query is made anew from a name and a type, so it carries nothing else.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::time::{Duration, Instant};

use hickory_proto::op::{Edns, Message, MessageType, OpCode, Query, ResponseCode};
use hickory_proto::rr::{self, Record, RecordType};
use rustix::rand::GetRandomFlags;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::{OnceCell, Semaphore};
use tokio::time::{sleep, timeout};

use super::dial;
use super::socket::Socket;
use super::state::State;
use egress::Name;

/// The most that fits in one packet on any network.
pub const DATAGRAM: u16 = 1232;
pub const LONGEST_TTL: u32 = 30;
const PATIENCE: Duration = Duration::from_secs(2);
const MOST_CACHED: usize = 1024;
const MOST_ADDRESSES: usize = 16;
/// Each exchange has a socket. Any more wait.
const MOST_EXCHANGES: usize = 256;
/// 500 queries a second, after a burst of a second's worth. Any more wait their turn.
const SPACING: Duration = Duration::from_millis(2);
const BURST: Duration = Duration::from_secs(1);

type Found = Result<Vec<IpAddr>, ResponseCode>;
pub type Records = Result<Vec<Record>, ResponseCode>;

/// An answer and its expiry. Tasks that want the same name at the same time share one lookup.
type Entry = Rc<OnceCell<(Found, Instant)>>;

pub struct Resolver {
    state: &'static State,
    servers: Vec<SocketAddr>,
    cache: RefCell<HashMap<Name, Entry>>,
    next_turn: Cell<Instant>,
    exchanges: Semaphore,
}

impl Resolver {
    pub fn new(state: &'static State, servers: Vec<SocketAddr>) -> Self {
        Self {
            state,
            servers,
            cache: RefCell::default(),
            next_turn: Instant::now().into(),
            exchanges: Semaphore::new(MOST_EXCHANGES),
        }
    }

    /// Its IPv4 addresses, and then those of IPv6.
    pub async fn addresses(&self, name: &Name) -> Found {
        let entry = {
            let mut cache = self.cache.borrow_mut();
            if cache.len() >= MOST_CACHED {
                cache.clear();
            }
            let entry = cache.entry(name.clone()).or_default();
            let expiry = entry.get().map(|(_, expiry)| *expiry);
            if expiry.is_some_and(|it| it <= Instant::now()) {
                *entry = Rc::default();
            }
            entry.clone()
        };
        entry.get_or_init(|| self.look_up(name)).await.0.clone()
    }

    async fn look_up(&self, name: &Name) -> (Found, Instant) {
        // An answer can hold thousands of records, so it is not kept while the other is awaited.
        let of_one = async |kind| {
            let records = self.records(name, kind).await?;
            let State { denied, orders, .. } = self.state;
            denied.borrow_mut().learn(&orders.egress, name, &records);
            let addresses = records.iter().filter_map(|it| it.data.ip_addr());
            let addresses = addresses.take(MOST_ADDRESSES).map(|it| it.to_canonical());
            let ttl = records.iter().map(|it| it.ttl.min(LONGEST_TTL)).min();
            Ok((Vec::from_iter(addresses), ttl))
        };
        let (short, long) = tokio::join!(of_one(RecordType::A), of_one(RecordType::AAAA));
        let both = [&short, &long].into_iter().flatten();
        let addresses = Vec::from_iter(both.clone().flat_map(|it| it.0.clone()));
        let ttl = both.filter_map(|it| it.1).min().unwrap_or(0);
        let found = match short {
            Err(code) if addresses.is_empty() => Err(code),
            _ => Ok(addresses),
        };
        (found, Instant::now() + Duration::from_secs(ttl.into()))
    }

    pub async fn records(&self, name: &Name, kind: RecordType) -> Records {
        let turn = self.next_turn.get().max(Instant::now());
        self.next_turn.set(turn + SPACING);
        if let Some(wait) = turn.checked_duration_since(Instant::now() + BURST) {
            sleep(wait).await;
        }
        let name = rr::Name::from_labels(name.as_str().split('.').map(str::as_bytes))
            .map_err(|_| ResponseCode::FormErr)?;
        // In a static program the crate's own source of ids opens /dev/random, which the jail forbids.
        let mut id = [0; 2];
        rustix::rand::getrandom(&mut id, GetRandomFlags::empty())
            .map_err(|_| ResponseCode::ServFail)?;
        let mut query = Message::new(u16::from_ne_bytes(id), MessageType::Query, OpCode::Query);
        let mut edns = Edns::new();
        edns.set_max_payload(DATAGRAM);
        query.metadata.recursion_desired = true;
        query.add_query(Query::query(name, kind)).set_edns(edns);
        let _exchange = self.exchanges.acquire().await;
        for &server in &self.servers {
            if let Ok(Some(answer)) = timeout(PATIENCE, self.exchange(server, &query)).await {
                match answer.metadata.response_code {
                    ResponseCode::NoError => return Ok(answer.answers),
                    ResponseCode::NXDomain => return Err(ResponseCode::NXDomain),
                    _ => {}
                }
            }
        }
        Err(ResponseCode::ServFail)
    }

    async fn exchange(&self, server: SocketAddr, query: &Message) -> Option<Message> {
        let is_answer = |it: &Message| {
            (it.metadata.id, it.metadata.message_type, &it.queries)
                == (query.metadata.id, MessageType::Response, &query.queries)
        };
        let bytes = query.to_vec().ok()?;
        let socket = dial::udp(self.state, server).ok()?;
        let mut buffer = vec![0; 4096];
        socket.send(&bytes).await.ok()?;
        loop {
            let length = socket.recv(&mut buffer).await.ok()?;
            match Message::from_vec(&buffer[..length]).ok().filter(is_answer) {
                Some(answer) if answer.metadata.truncation => break,
                Some(answer) => return Some(answer),
                None => {}
            }
        }
        let mut stream = Socket::to_host(dial::tcp(self.state, server).await?);
        write_framed(&mut stream, &bytes).await?;
        let answer = read_framed(&mut stream, u16::MAX).await?;
        Message::from_vec(&answer).ok().filter(is_answer)
    }
}

/// Over TCP, a message follows its length.
pub async fn write_framed(stream: &mut Socket, message: &[u8]) -> Option<()> {
    let length = u16::try_from(message.len()).ok()?.to_be_bytes();
    stream.write_all(&[&length, message].concat()).await.ok()
}

pub async fn read_framed(stream: &mut Socket, longest: u16) -> Option<Vec<u8>> {
    let length = stream.read_u16().await.ok().filter(|&it| it <= longest)?;
    let mut message = vec![0; length.into()];
    stream.read_exact(&mut message).await.ok().map(|_| message)
}
