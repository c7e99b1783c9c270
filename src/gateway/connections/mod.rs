//! A TCP connection, from the workload's SYN until both ends are joined.

mod proof;

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::Ordering;
use std::time::Duration;

use socket2::SockRef;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, oneshot};
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};

use self::proof::Target;
use super::dns::{self, Dns};
use super::inspect::{Inspector, Unreadable};
use super::packet::Packet;
use super::relay::{Relay, reset};
use super::secrets::{self, Opening, Secrets};
use super::socket::Socket;
use super::state::State;
use super::{dial, memory};
use egress::dns::RESOLVER;
use egress::secret::Place;
use egress::{Attempt, Host, Name, Verdict};

const MOST_CONNECTIONS: usize = 1024;
/// For a client to finish its handshake, and to say whom it means at an address that a denied name shares.
const PATIENCE: Duration = Duration::from_secs(5);

/// A connection's source, and the task that waits for it.
type Expected = (SocketAddr, oneshot::Sender<TcpStream>);

pub struct Connections {
    state: &'static State,
    dns: &'static Dns,
    secrets: &'static Secrets,
    room: Semaphore,
    /// Their SYNs may come again meanwhile.
    opening: RefCell<HashSet<[SocketAddr; 2]>>,
    /// By destination. The kernel may change a source port on the way to the listener.
    expected: RefCell<HashMap<SocketAddr, Vec<Expected>>>,
    relay: Relay,
}

/// Until it is admitted, dropping it refuses the connection.
struct Knock<'a> {
    connections: &'a Connections,
    syn: Packet,
    is_admitted: bool,
}

impl Drop for Knock<'_> {
    fn drop(&mut self) {
        let Self {
            connections, syn, ..
        } = self;
        connections.opening.borrow_mut().remove(&[syn.from, syn.to]);
        if !self.is_admitted {
            connections.state.send(syn.refusal());
        }
    }
}

impl Knock<'_> {
    async fn admit(mut self) -> Option<Socket> {
        let (
            Connections {
                expected, state, ..
            },
            to,
        ) = (self.connections, self.syn.to);
        let (sender, accepted) = oneshot::channel();
        expected
            .borrow_mut()
            .entry(to)
            .or_default()
            .push((self.syn.from, sender));
        self.is_admitted = true;
        state.send(Some(std::mem::take(&mut self.syn.bytes)));
        let client = timeout(PATIENCE, accepted).await;
        let mut expected = expected.borrow_mut();
        let others = expected.entry(to).or_default();
        others.retain(|(_, task)| !task.is_closed());
        if others.is_empty() {
            expected.remove(&to);
        }
        client.ok()?.ok().map(Socket::to_client)
    }
}

impl Connections {
    pub fn new(state: &'static State, dns: &'static Dns, secrets: &'static Secrets) -> Self {
        let (opening, expected) = Default::default();
        Self {
            state,
            dns,
            secrets,
            room: Semaphore::new(MOST_CONNECTIONS),
            opening,
            expected,
            relay: Relay::default(),
        }
    }

    pub fn open(&'static self, syn: Packet) {
        if !self.opening.borrow_mut().insert([syn.from, syn.to]) {
            return;
        }
        let to = syn.to;
        let knock = Knock {
            connections: self,
            syn,
            is_admitted: false,
        };
        let Ok(place) = self.room.try_acquire() else {
            let name = self.dns.names.borrow().behind(to.ip());
            let full = Verdict::Denied(format!("{MOST_CONNECTIONS} connections are open already"));
            return self.state.record(attempt(name.as_ref(), to), &full);
        };
        spawn_local(async move {
            match to.port() {
                dns::PORT => self.dns.serve_stream(knock.admit().await?, to.ip()).await,
                _ => self.connect(knock, to).await,
            };
            drop(place);
            Some(())
        });
    }

    pub async fn accept(&'static self, listener: TcpListener) {
        // Without it, connections are only slower, and a vanished client is noticed later.
        let _ = dial::tune(SockRef::from(&listener));
        // These never leave the machine. Where the host's default is BBR, its timers would halve their speed.
        let _ = SockRef::from(&listener).set_tcp_congestion(b"reno");
        loop {
            let Ok((client, from)) = listener.accept().await else {
                sleep(Duration::from_millis(10)).await;
                continue;
            };
            let socket = SockRef::from(&client);
            let to = if from.is_ipv4() {
                socket.original_dst_v4()
            } else {
                socket.original_dst_v6()
            };
            let to = to
                .ok()
                .and_then(|it| it.as_socket())
                .map(|it| SocketAddr::new(it.ip(), it.port()));
            if to == Some(RESOLVER.into())
                && let Ok(place) = self.room.try_acquire()
            {
                spawn_local(async move {
                    (
                        self.dns
                            .serve_stream(Socket::to_client(client), (*RESOLVER.ip()).into())
                            .await,
                        drop(place),
                    )
                });
                continue;
            }
            let mut expected = self.expected.borrow_mut();
            match to
                .and_then(|to| expected.get_mut(&to))
                .filter(|tasks| !tasks.is_empty())
            {
                Some(tasks) => {
                    let own = tasks
                        .iter()
                        .position(|(source, _)| *source == from)
                        .unwrap_or(0);
                    let _ = tasks.remove(own).1.send(client);
                }
                None => reset(&client),
            }
        }
    }

    pub async fn deliver_the_rest(&self) {
        // The last connection may not have been accepted yet.
        while !self.expected.borrow().is_empty() {
            sleep(Duration::from_millis(1)).await;
        }
        self.relay.deliver_the_rest().await;
    }

    async fn connect(&'static self, knock: Knock<'_>, to: SocketAddr) -> Option<()> {
        let (name, addresses) = self.dns.target(to.ip()).await;
        let target = Target {
            to,
            name,
            addresses,
        };
        let asked = attempt(target.name.as_ref(), to);
        let addresses = match target.addresses.is_empty() && self.dns.is_for_proxy(asked) {
            true => Ok(Vec::new()),
            false => self.dns.sift(asked, target.addresses.clone()),
        };
        match addresses {
            Ok(addresses) => {
                let (server, address) = self.dial(asked, &addresses).await?;
                self.join(
                    knock.admit().await?,
                    server,
                    Vec::new(),
                    Attempt { address, ..asked },
                    to,
                )
                .await;
                Some(())
            }
            Err(denial) => self.connect_on_proof(knock, &target).await.or_else(|| {
                self.state.record(asked, &denial);
                None
            }),
        }
    }

    /// With no address, the proxy is asked for the name. It records the attempt, whether or not anybody answers.
    async fn dial(
        &'static self,
        asked: Attempt<'_>,
        addresses: &[IpAddr],
    ) -> Option<(Socket, Option<IpAddr>)> {
        let (state, port) = (self.state, asked.port?);
        let verdict = state.decide(Attempt {
            address: addresses.first().copied(),
            ..asked
        });
        let known = asked
            .name
            .cloned()
            .or_else(|| self.dns.names.borrow().known_as(asked.address?));
        state.record(
            Attempt {
                name: known.as_ref(),
                ..asked
            },
            &verdict,
        );
        let dial = |to: SocketAddr| async move {
            match state.orders.proxy.is_some() && state.orders.around.is_public(to.ip()) {
                true => self.through_proxy(to.to_string()).await,
                false => dial::tcp(state, to).await,
            }
        };
        let (server, address) = match addresses {
            [] => (
                self.through_proxy(format!("{}:{port}", asked.name?))
                    .await
                    .ok()?,
                None,
            ),
            _ => {
                let addresses =
                    Vec::from_iter(addresses.iter().map(|&it| SocketAddr::new(it, port)));
                dial::first(&addresses, dial)
                    .await
                    .ok()
                    .map(|(server, to)| (server, Some(to.ip())))?
            }
        };
        dial::tune(SockRef::from(&server))
            .ok()
            .map(|()| (Socket::to_host(server), address))
    }

    async fn through_proxy(&'static self, target: String) -> io::Result<TcpStream> {
        let (proxy, port) = self
            .state
            .orders
            .proxy
            .as_ref()
            .ok_or(io::ErrorKind::NotFound)?;
        let addresses = match proxy {
            Host::Address(address) => vec![*address],
            Host::Name(name) => self.dns.resolve(name).await.unwrap_or_default(),
        };
        let addresses = Vec::from_iter(addresses.into_iter().map(|it| SocketAddr::new(it, *port)));
        dial::tunnel(
            dial::first(&addresses, |to| dial::tcp(self.state, to))
                .await?
                .0,
            target,
        )
        .await
    }

    /// `dialled` has the address that `server` leads to, and `to` is what the client connected to.
    async fn join(
        &self,
        client: Socket,
        server: Socket,
        held: Vec<u8>,
        dialled: Attempt<'_>,
        to: SocketAddr,
    ) {
        let cuts = [client.is_cut.clone(), server.is_cut.clone()];
        self.carry(client, server, held, dialled, to).await;
        if cuts.iter().any(|it| it.load(Ordering::Relaxed)) {
            self.state
                .record(dialled, &Verdict::Denied(memory::REASON.into()));
        }
    }

    async fn carry(
        &self,
        client: Socket,
        server: Socket,
        mut held: Vec<u8>,
        dialled: Attempt<'_>,
        to: SocketAddr,
    ) {
        // Only where the gateway chose the address: some other host may have a certificate for the name too.
        let place = dialled.name.map(|name| Place {
            name: name.clone(),
            port: dialled.port,
        });
        if let Some(place) = place.filter(|it| self.state.is_secret_host(&it.name, it.port)) {
            match secrets::open(&client, &server, &mut held, &place.name).await {
                // Unboxed, its size would be that of every connection.
                Opening::Hello(hello) => {
                    return Box::pin(self.secrets.decrypt(client, server, *hello, place)).await;
                }
                Opening::Unusable => {
                    return self.secrets.deny(
                        &place,
                        "its TLS is broken, or too old for a secret's host".into(),
                    );
                }
                Opening::Other => {}
            }
        }
        let watch = self
            .secrets
            .watch(|| dialled.name.map_or(to.ip().to_string(), Name::to_string));
        let judge = |claim: Result<&Host, Unreadable>| {
            let is_stand_in =
                |it: &&Host| it.address() == Some(to.ip()) && dialled.address != Some(to.ip());
            let attempt = Attempt {
                claim: claim.ok().filter(|it| !is_stand_in(it)),
                ..dialled
            };
            let verdict = claim.map_or_else(
                |why| Verdict::Denied(why.into()),
                |_| self.state.decide(attempt),
            );
            if !verdict.is_allowed() {
                self.state.record(attempt, &verdict);
            }
            verdict.is_allowed()
        };
        let is_inspected = dialled.name.is_some() || self.state.orders.egress.denies_names();
        let nameless = Attempt {
            claim: None,
            ..dialled
        };
        let inspector =
            Inspector::new(dialled.claim.is_some() && !self.state.decide(nameless).is_allowed());
        self.relay
            .join(
                &client,
                &server,
                held,
                is_inspected.then_some((inspector, &judge)),
                watch,
            )
            .await;
    }
}

fn attempt(name: Option<&Name>, to: SocketAddr) -> Attempt<'_> {
    Attempt {
        name,
        address: Some(to.ip()),
        port: Some(to.port()),
        ..Attempt::default()
    }
}
