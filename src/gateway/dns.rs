//! Answers every query of the workload's, whichever server it was sent to.
//!
//! An allowed name gets a stand-in address, so that the connection which follows is known to be for it. It
//! gets its real addresses only where those are allowed by themselves, as under `public`.

use std::cell::RefCell;
use std::net::IpAddr;
use std::time::Duration;

use hickory_proto::op::{Message, MessageType, OpCode, Query, ResponseCode};
use hickory_proto::rr::{DNSClass, RData, Record, RecordType};
use tokio::net::UdpSocket;
use tokio::sync::Semaphore;
use tokio::task::spawn_local;
use tokio::time::timeout;

use super::names::Names;
use super::packet::Packet;
use super::resolver::{DATAGRAM, LONGEST_TTL, Records, Resolver, read_framed, write_framed};
use super::socket::Socket;
use super::state::State;
use super::survey::Survey;
use egress::dns::RESOLVER;
use egress::orders::Orders;
use egress::{Attempt, Name};

/// How many queries may wait for a resolver. Any more are answered with SERVFAIL.
const MOST_QUERIES: usize = 128;
const IDLE: Duration = Duration::from_secs(10);

pub struct Dns {
    state: &'static State,
    pub names: RefCell<Names>,
    operators: Resolver,
    engines: Option<Resolver>,
    waiting: Semaphore,
    survey: Survey,
}

/// What the workload means by the address that it sent to.
pub struct Target {
    /// The name that the address stands in for, if it is a stand-in.
    pub name: Option<Name>,
    /// The real addresses.
    pub addresses: Vec<IpAddr>,
}

/// Parses a query, and returns it with its one question. The name is `None` if no host could have it.
pub fn question(bytes: &[u8]) -> Option<(Message, Query, Option<Name>)> {
    // No client's query is longer, and parsing makes a message a hundred times its size.
    (bytes.len() <= DATAGRAM.into()).then_some(())?;
    let message = Message::from_vec(bytes).ok()?;
    let [query] = <[Query; 1]>::try_from(message.queries.clone()).ok()?;
    let is_query = (message.metadata.message_type, message.metadata.op_code)
        == (MessageType::Query, OpCode::Query);
    let is_plain = |label: &[u8]| label.is_ascii() && !label.contains(&b'.');
    let is_hosts = query.query_class == DNSClass::IN && query.name.iter().all(is_plain);
    let text = Vec::from_iter(query.name.iter().map(String::from_utf8_lossy)).join(".");
    let name = is_hosts.then(|| Name::parse(&text).ok()).flatten();
    is_query.then_some((message, query, name))
}

impl Dns {
    pub fn new(state: &'static State) -> Self {
        let orders = &state.orders;
        let engines = orders.engine_resolver.as_ref();
        Self {
            state,
            names: RefCell::default(),
            operators: Resolver::new(state, orders.resolvers.clone()),
            engines: engines.map(|(address, _)| Resolver::new(state, vec![*address])),
            waiting: Semaphore::new(MOST_QUERIES),
            survey: Survey::new(orders.egress.denied_names()),
        }
    }

    /// Ask it only for a name that is allowed, or that the operator wrote.
    pub fn resolver(&self) -> &Resolver {
        self.engines.as_ref().unwrap_or(&self.operators)
    }

    /// Whether a name that has no address here may go to the proxy as it is. The gateway can't judge where
    /// that leads, so it takes a rule that names it, and the name must not be a resolver's guess.
    pub fn is_for_proxy(&self, name: &Name, port: Option<u16>) -> bool {
        let orders = &self.state.orders;
        orders.proxy.is_some()
            && orders.around.short_forms(name).next().is_none()
            && orders.egress.allows_by_name(name, port, &orders.around)
    }

    pub fn answer_packet(&'static self, packet: Packet, query: Vec<u8>) {
        spawn_local(async move {
            let answer = self.answer(&query, packet.to.ip(), true).await;
            self.state.send(answer.and_then(|it| packet.reply(&it)));
        });
    }

    /// Docker's resolver is on the loopback, from where no packet reaches the tun.
    pub async fn serve_engines_address(&'static self, socket: &'static UdpSocket) {
        let mut buffer = [0; DATAGRAM as usize];
        while let Ok((length, client)) = socket.recv_from(&mut buffer).await {
            let query = buffer[..length].to_vec();
            spawn_local(async move {
                let answer = self.answer(&query, (*RESOLVER.ip()).into(), true).await?;
                socket.try_send_to(&answer, client).ok()
            });
            tokio::task::yield_now().await;
        }
    }

    pub async fn serve_stream(&self, mut stream: Socket, server: IpAddr) -> Option<()> {
        loop {
            let query = timeout(IDLE, read_framed(&mut stream, DATAGRAM)).await;
            let answer = self.answer(&query.ok()??, server, false).await?;
            let sent = timeout(IDLE, write_framed(&mut stream, &answer)).await;
            sent.ok()??;
        }
    }

    async fn answer(&self, bytes: &[u8], server: IpAddr, is_datagram: bool) -> Option<Vec<u8>> {
        let (asked, query, name) = question(bytes)?;
        let mut answer = Message::response(asked.metadata.id, OpCode::Query);
        answer.metadata.recursion_desired = asked.metadata.recursion_desired;
        answer.metadata.recursion_available = true;
        match self.records(&query, name.as_ref(), server).await {
            Ok(records) => answer.answers = records,
            Err(code) => answer.metadata.response_code = code,
        }
        answer.add_query(query);
        let room = match is_datagram {
            true => asked.max_payload().min(DATAGRAM),
            false => u16::MAX,
        };
        let whole = answer.to_vec().ok().filter(|it| it.len() <= room.into());
        whole.or_else(|| answer.truncate().to_vec().ok())
    }

    /// Whether `name` is an allowed name with a search domain added. A resolver tries those without being asked to.
    fn is_resolvers_guess(&self, name: &Name) -> bool {
        let short_forms = self.state.orders.around.short_forms(name);
        let mut names = short_forms.flat_map(Name::parse);
        names.any(|short| self.state.allows(Attempt::query(Some(&short))))
    }

    async fn records(&self, query: &Query, name: Option<&Name>, server: IpAddr) -> Records {
        let state = self.state;
        let attempt = Attempt::query(name);
        let verdict = state.decide(attempt);
        let Some(name) = name.filter(|_| verdict.is_allowed()) else {
            if !name.is_some_and(|it| self.is_resolvers_guess(it)) {
                state.record(attempt, &verdict);
            }
            return Err(ResponseCode::NXDomain);
        };
        let Ok(_turn) = self.waiting.try_acquire() else {
            let reason = format!("{MOST_QUERIES} queries are waiting already");
            state.deny(attempt, reason);
            return Err(ResponseCode::ServFail);
        };
        // Docker's resolver passes a query on from inside the pod, and so to here. It needs the real addresses.
        let engines = state.orders.engine_resolver.as_ref();
        let is_passed_on = engines.is_some_and(|(_, aliases)| !aliases.contains(&server));
        let resolver = match is_passed_on {
            true => &self.operators,
            false => self.resolver(),
        };
        let record = |failure: Option<&ResponseCode>| {
            if !is_passed_on {
                state.record_lookup(attempt, &verdict, failure == Some(&ResponseCode::NXDomain));
            }
        };
        match query.query_type {
            RecordType::A | RecordType::AAAA => {}
            // These would give a client addresses and keys that go around the name.
            RecordType::HTTPS | RecordType::SVCB | RecordType::ANY => return Ok(Vec::new()),
            kind => {
                let found = resolver.records(name, kind).await;
                record(found.as_ref().err());
                return found;
            }
        }
        let found = resolver.addresses(name).await;
        let is_for_proxy = found.is_err() && !is_passed_on && self.is_for_proxy(name, None);
        let found = if is_for_proxy { Ok(Vec::new()) } else { found };
        record(found.as_ref().err());
        let mut addresses = found?;
        let mut names = self.names.borrow_mut();
        names.note(name, &addresses);
        if is_for_proxy || !is_passed_on && addresses.iter().any(|&it| self.hides(name, it)) {
            let (short, long) = names.stand_ins(name);
            let long = addresses.iter().any(IpAddr::is_ipv6).then_some(long.into());
            addresses = Vec::from_iter([short.into()].into_iter().chain(long));
        }
        let to_record = |it| Record::from_rdata(query.name.clone(), LONGEST_TTL, RData::from(it));
        let mut records = Vec::from_iter(addresses.into_iter().map(to_record));
        records.retain(|it| it.record_type() == query.query_type);
        Ok(records)
    }

    /// Whether the workload gets a stand-in for this address. A connection is decrypted only if it came by the name.
    fn hides(&self, name: &Name, address: IpAddr) -> bool {
        let Orders { egress, around, .. } = &self.state.orders;
        self.state.decrypts(name, None) || !egress.may_disclose(name, address, around)
    }

    pub async fn target(&'static self, to: IpAddr) -> Target {
        self.survey.refresh(self.resolver()).await;
        let name = self.names.borrow().behind(to);
        let addresses = match &name {
            Some(name) => self.resolver().addresses(name).await.unwrap_or_default(),
            None => vec![to.to_canonical()],
        };
        Target { name, addresses }
    }

    /// Records that `address` is about to be dialled for `asked`, under the name that the workload knows it by.
    pub fn record_dial(&self, asked: Attempt, address: Option<IpAddr>) {
        let verdict = self.state.decide(Attempt { address, ..asked });
        let known = address.and_then(|it| self.names.borrow().known_as(it));
        let name = asked.name.or(known.as_ref());
        self.state.record(Attempt { name, ..asked }, &verdict);
    }
}
