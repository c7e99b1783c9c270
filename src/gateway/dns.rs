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
use super::packet::{Kind, Packet};
use super::resolver::{DATAGRAM, Found, LONGEST_TTL, Resolver, read_framed, write_framed};
use super::socket::Socket;
use super::state::State;
use super::survey::Survey;
pub use egress::dns::PORT;
use egress::dns::RESOLVER;
use egress::{Attempt, Name, Protocol, Verdict};

/// That wait for a resolver. Any more are answered with SERVFAIL.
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

/// The one question of a query, and its name unless that is no host's.
pub fn question(bytes: &[u8]) -> Option<(Message, Query, Option<Name>)> {
    // No client's is longer, and parsing makes a message a hundred times its size.
    (bytes.len() <= DATAGRAM.into()).then_some(())?;
    let message = Message::from_vec(bytes).ok()?;
    let [query] = <[Query; 1]>::try_from(message.queries.clone()).ok()?;
    let is_query = (message.metadata.message_type, message.metadata.op_code)
        == (MessageType::Query, OpCode::Query);
    let label = |it| {
        str::from_utf8(it)
            .ok()
            .filter(|it| it.is_ascii() && !it.contains('.'))
    };
    let labels: Option<Vec<&str>> = query.name.iter().map(label).collect();
    let name = labels
        .and_then(|it| Name::parse(&it.join(".")).ok())
        .filter(|_| query.query_class == DNSClass::IN);
    is_query.then_some((message, query, name))
}

impl Dns {
    pub fn new(state: &'static State) -> Self {
        let orders = &state.orders;
        Self {
            state,
            names: RefCell::default(),
            operators: Resolver::new(state, orders.resolvers.clone()),
            engines: orders
                .engine_resolver
                .as_ref()
                .map(|(it, _)| Resolver::new(state, vec![*it])),
            waiting: Semaphore::new(MOST_QUERIES),
            survey: Survey::new(orders.egress.denied_names()),
        }
    }

    fn resolver(&self) -> &Resolver {
        self.engines.as_ref().unwrap_or(&self.operators)
    }

    /// For a name that is allowed, or is the operator's.
    pub async fn resolve(&self, name: &Name) -> Found {
        self.resolver().addresses(name).await
    }

    /// Whether a name that has no address here may go to the proxy as it is. The gateway can't judge where
    /// that leads, so it takes a rule that names it, and the name must not be a resolver's guess.
    pub fn is_for_proxy(&self, attempt: Attempt) -> bool {
        let orders = &self.state.orders;
        let by_name = Attempt {
            protocol: Protocol::Tcp,
            address: None,
            ..attempt
        };
        orders.proxy.is_some()
            && attempt
                .name
                .is_some_and(|name| orders.around.short_forms(name).next().is_none())
            && orders.egress.allows_by_name(by_name, &orders.around)
    }

    pub fn answer_packet(&'static self, packet: Packet) {
        spawn_local(async move {
            let Kind::Datagram(query) = &packet.kind else {
                return;
            };
            let answer = self.answer(query, packet.to.ip(), true).await;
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
            let query = timeout(IDLE, read_framed(&mut stream, DATAGRAM))
                .await
                .ok()??;
            let answer = self.answer(&query, server, false).await?;
            timeout(IDLE, write_framed(&mut stream, &answer))
                .await
                .ok()??;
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
        let room = if is_datagram {
            asked.max_payload().min(DATAGRAM)
        } else {
            u16::MAX
        };
        let whole = answer.to_vec().ok().filter(|it| it.len() <= room.into());
        whole.or_else(|| answer.truncate().to_vec().ok())
    }

    async fn records(
        &self,
        query: &Query,
        name: Option<&Name>,
        server: IpAddr,
    ) -> Result<Vec<Record>, ResponseCode> {
        let (state, around) = (self.state, &self.state.orders.around);
        let attempt = Attempt {
            protocol: Protocol::Dns,
            name,
            ..Attempt::default()
        };
        let Some(name) = name else {
            state.record(attempt, &Verdict::Denied("it is not a host's name".into()));
            return Err(ResponseCode::NXDomain);
        };
        let verdict = state.decide(attempt);
        if !verdict.is_allowed() {
            // A resolver tries its search domains on an allowed name too, and that is not the workload's doing.
            let is_allowed = |short: Name| {
                state
                    .decide(Attempt {
                        name: Some(&short),
                        ..attempt
                    })
                    .is_allowed()
            };
            if !around
                .short_forms(name)
                .flat_map(Name::parse)
                .any(is_allowed)
            {
                state.record(attempt, &verdict);
            }
            return Err(ResponseCode::NXDomain);
        }
        let Ok(_turn) = self.waiting.try_acquire() else {
            state.record(
                attempt,
                &Verdict::Denied(format!("{MOST_QUERIES} queries are waiting already")),
            );
            return Err(ResponseCode::ServFail);
        };
        // Docker's resolver passes a query on from inside the pod, and so to here. It needs the truth.
        let is_passed_on = state
            .orders
            .engine_resolver
            .as_ref()
            .is_some_and(|(_, aliases)| !aliases.contains(&server));
        let resolver = if is_passed_on {
            &self.operators
        } else {
            self.resolver()
        };
        let record = |found: Option<&ResponseCode>| match found {
            _ if is_passed_on => {}
            Some(ResponseCode::NXDomain) => state.record_unknown(attempt, &verdict),
            _ => state.record(attempt, &verdict),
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
        let (mut addresses, is_for_proxy) = match resolver.addresses(name).await {
            Err(_) if !is_passed_on && self.is_for_proxy(attempt) => (Vec::new(), true),
            Ok(found) => (found, false),
            Err(code) => {
                record(Some(&code));
                return Err(code);
            }
        };
        record(None);
        let mut names = self.names.borrow_mut();
        names.note(name, &addresses);
        // A connection is decrypted only if it came by the name.
        let is_hidden = |&it: &IpAddr| {
            state.is_secret_host(name, None) || !state.orders.egress.may_disclose(name, it, around)
        };
        if is_for_proxy || !is_passed_on && addresses.iter().any(is_hidden) {
            let (short, long) = names.stand_ins(name);
            let long = addresses.iter().any(IpAddr::is_ipv6).then_some(long.into());
            addresses = Vec::from_iter([short.into()].into_iter().chain(long));
        }
        let records = addresses
            .into_iter()
            .map(|it| Record::from_rdata(query.name.clone(), LONGEST_TTL, RData::from(it)));
        Ok(records
            .filter(|it| it.record_type() == query.query_type)
            .collect())
    }

    /// What the workload means by an address: the name if it is a stand-in, and the addresses behind that.
    pub async fn target(&'static self, address: IpAddr) -> (Option<Name>, Vec<IpAddr>) {
        self.survey.refresh(self.resolver()).await;
        let name = self.names.borrow().behind(address);
        match name {
            Some(name) => {
                let addresses = self.resolve(&name).await.unwrap_or_default();
                (Some(name), addresses)
            }
            None => (None, vec![address.to_canonical()]),
        }
    }

    /// Those of `addresses` that may be dialled for `attempt`. If there is none, the error is the first denial.
    pub fn sift(
        &self,
        attempt: Attempt,
        mut addresses: Vec<IpAddr>,
    ) -> Result<Vec<IpAddr>, Verdict<'_>> {
        let decide = |address| {
            self.state.decide(Attempt {
                address: Some(address),
                ..attempt
            })
        };
        let first = addresses.first().copied();
        addresses.retain(|&it| decide(it).is_allowed());
        match addresses.is_empty() {
            true => Err(first.map_or(Verdict::Denied("the name has no address".into()), decide)),
            false => Ok(addresses),
        }
    }
}
