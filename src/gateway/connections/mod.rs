//! A TCP connection, from the workload's SYN until both ends are joined.

mod proof;

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::Ordering;
use std::time::Duration;

use socket2::SockRef;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, oneshot};
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};

use super::dns::Dns;
use super::inspect::{ALL_THE_REST, Inspector, Step};
use super::packet::Packet;
use super::relay::{Relay, reset};
use super::secrets::Secrets;
use super::socket::Socket;
use super::state::State;
use super::{dial, memory};
use egress::Protocol::Tcp;
use egress::dns::{PORT, RESOLVER};
use egress::{Attempt, Host, Name};

const MOST_CONNECTIONS: usize = 1024;
/// How long a client has to finish its handshake, and to name its host at an address that a denied name shares.
const PATIENCE: Duration = Duration::from_secs(5);

/// A connection's source, and the task that waits for it.
type Expected = (SocketAddr, oneshot::Sender<TcpStream>);

pub struct Connections {
    state: &'static State,
    dns: &'static Dns,
    secrets: &'static Secrets,
    room: Semaphore,
    /// The source and destination of each [`HeldSyn`]. The client may send the same SYN again meanwhile.
    opening: RefCell<HashSet<[SocketAddr; 2]>>,
    /// The admitted connections, by destination alone. The kernel may change a source port on the way to the listener.
    expected: RefCell<HashMap<SocketAddr, Vec<Expected>>>,
    relay: Relay,
}

/// A SYN that waits while its connection is judged and dialled. Unless it is admitted, dropping it refuses the client.
struct HeldSyn {
    connections: &'static Connections,
    packet: Packet,
    is_admitted: bool,
}

impl Drop for HeldSyn {
    fn drop(&mut self) {
        let ends = [self.packet.from, self.packet.to];
        self.connections.opening.borrow_mut().remove(&ends);
        if !self.is_admitted {
            self.connections.state.send(self.packet.refusal());
        }
    }
}

impl HeldSyn {
    /// Gives the SYN back to the kernel, which leads it to the gateway's listener, and waits for the connection.
    async fn admit(mut self) -> Option<Socket> {
        let Packet { from, to, .. } = self.packet;
        let expected = || self.connections.expected.borrow_mut();
        let (sender, accepted) = oneshot::channel();
        expected().entry(to).or_default().push((from, sender));
        self.is_admitted = true;
        let bytes = std::mem::take(&mut self.packet.bytes);
        self.connections.state.send(Some(bytes));
        let client = timeout(PATIENCE, accepted).await;
        let mut expected = expected();
        let others = expected.entry(to).or_default();
        others.retain(|(_, task)| !task.is_closed());
        if others.is_empty() {
            expected.remove(&to);
        }
        client.ok()?.ok().map(Socket::to_client)
    }
}

/// The host's end of a connection.
struct Dialled<'a> {
    server: Socket,
    /// What was allowed, with the address that `server` leads to. That is `None` if a proxy was given the name.
    attempt: Attempt<'a>,
    /// The address that the client connected to, which may be a stand-in.
    asked_for: IpAddr,
}

impl Connections {
    pub fn new(state: &'static State, dns: &'static Dns, secrets: &'static Secrets) -> Self {
        Self {
            state,
            dns,
            secrets,
            room: Semaphore::new(MOST_CONNECTIONS),
            opening: RefCell::default(),
            expected: RefCell::default(),
            relay: Relay::default(),
        }
    }

    pub fn open(&'static self, packet: Packet) {
        let to = packet.to;
        if !self.opening.borrow_mut().insert([packet.from, to]) {
            return;
        }
        let syn = HeldSyn {
            connections: self,
            packet,
            is_admitted: false,
        };
        let Ok(permit) = self.room.try_acquire() else {
            let name = self.dns.names.borrow().behind(to.ip());
            let reason = format!("{MOST_CONNECTIONS} connections are open already");
            return self.state.deny(Attempt::to(Tcp, name.as_ref(), to), reason);
        };
        spawn_local(async move {
            let _permit = permit;
            match to.port() {
                PORT => self.dns.serve_stream(syn.admit().await?, to.ip()).await,
                _ => self.connect(syn).await,
            }
        });
    }

    pub async fn accept(&'static self, listener: TcpListener) {
        // Without it, connections are only slower, and a vanished client is noticed later.
        let _ = dial::tune(SockRef::from(&listener));
        // These never leave the machine. Where the host's default is BBR, its timers would halve their speed.
        let _ = SockRef::from(&listener).set_tcp_congestion(b"reno");
        loop {
            match listener.accept().await {
                Ok((client, from)) => self.hand_over(client, from),
                Err(_) => sleep(Duration::from_millis(10)).await,
            }
        }
    }

    /// Gives an accepted connection to the task that admitted its SYN.
    fn hand_over(&'static self, client: TcpStream, from: SocketAddr) {
        let original = match from.is_ipv4() {
            true => SockRef::from(&client).original_dst_v4(),
            false => SockRef::from(&client).original_dst_v6(),
        };
        let Some(to) = original.ok().and_then(|it| it.as_socket()) else {
            return reset(&client);
        };
        // Docker's resolver is on the loopback, from where no SYN reaches the tun.
        if to == RESOLVER.into()
            && let Ok(permit) = self.room.try_acquire()
        {
            let served = self.dns.serve_stream(Socket::to_client(client), to.ip());
            return drop(spawn_local(async { (served.await, drop(permit)) }));
        }
        let mut expected = self.expected.borrow_mut();
        match expected.get_mut(&SocketAddr::new(to.ip(), to.port())) {
            Some(tasks) if !tasks.is_empty() => {
                let own = tasks.iter().position(|(source, _)| *source == from);
                let _ = tasks.remove(own.unwrap_or(0)).1.send(client);
            }
            _ => reset(&client),
        }
    }

    pub async fn deliver_the_rest(&self) {
        // The last connection may not have been accepted yet.
        while !self.expected.borrow().is_empty() {
            sleep(Duration::from_millis(1)).await;
        }
        self.relay.deliver_the_rest().await;
    }

    async fn connect(&'static self, syn: HeldSyn) -> Option<()> {
        let to = syn.packet.to;
        let target = self.dns.target(to.ip()).await;
        let asked = Attempt::to(Tcp, target.name.as_ref(), to);
        let is_for_proxy = |name| self.dns.is_for_proxy(name, asked.port);
        let allowed = match target.addresses.is_empty() && asked.name.is_some_and(is_for_proxy) {
            true => Ok(Vec::new()),
            false => self.state.sift(asked, &target.addresses),
        };
        match allowed {
            Ok(addresses) => {
                let dialled = self.dial(asked, &addresses).await?;
                self.join(syn.admit().await?, Vec::new(), dialled).await;
            }
            Err(denial) => {
                if self.connect_on_proof(syn, &target).await.is_none() {
                    self.state.record(asked, &denial);
                }
            }
        }
        Some(())
    }

    /// With no address, the proxy is asked for the name. The attempt is recorded whether or not anybody answers.
    async fn dial<'a>(&'static self, asked: Attempt<'a>, to: &[IpAddr]) -> Option<Dialled<'a>> {
        let port = asked.port?;
        self.dns.record_dial(asked, to.first().copied());
        let (server, address) = if to.is_empty() {
            let target = format!("{}:{port}", asked.name?);
            (self.through_proxy(target).await?, None)
        } else {
            let (server, address) = dial::first(to, port, |it| self.dial_address(it)).await?;
            (server, Some(address))
        };
        dial::tune(SockRef::from(&server)).ok()?;
        Some(Dialled {
            server: Socket::to_host(server),
            attempt: Attempt { address, ..asked },
            asked_for: asked.address?,
        })
    }

    async fn dial_address(&'static self, to: SocketAddr) -> Option<TcpStream> {
        let orders = &self.state.orders;
        match orders.proxy.is_some() && orders.around.is_public(to.ip()) {
            true => self.through_proxy(to.to_string()).await,
            false => dial::tcp(self.state, to).await,
        }
    }

    async fn through_proxy(&'static self, target: String) -> Option<TcpStream> {
        let (proxy, port) = self.state.orders.proxy.as_ref()?;
        let addresses = match proxy {
            Host::Address(address) => vec![*address],
            Host::Name(name) => self.dns.resolver().addresses(name).await.ok()?,
        };
        let (proxy, _) = dial::first(&addresses, *port, |to| dial::tcp(self.state, to)).await?;
        dial::tunnel(proxy, target).await
    }

    /// Carries a connection to its end, decrypted or as it is. `held` has been read from the client already.
    async fn join(&self, client: Socket, mut held: Vec<u8>, dialled: Dialled<'_>) {
        let attempt = dialled.attempt;
        let sockets = [client, dialled.server];
        let cuts = sockets.each_ref().map(|it| it.is_cut.clone());
        let decryptor = &self.secrets.decryptor;
        let intercepted = decryptor.intercept(self.secrets, sockets, &mut held, attempt);
        if let Some(sockets) = intercepted.await {
            let address = dialled.asked_for;
            let host = attempt.name.map_or(address.to_string(), Name::to_string);
            let watch = self.secrets.watch_unencrypted(host);
            let judge = judge(self.state, attempt, address);
            let joined = self.relay.join(sockets.each_ref(), held, judge, watch);
            joined.await;
        }
        if cuts.iter().any(|it| it.load(Ordering::Relaxed)) {
            self.state.deny(attempt, memory::REASON);
        }
    }
}

/// Judges each host that a client names on a connection that is not decrypted, and records a denial.
fn judge(state: &State, dialled: Attempt, asked_for: IpAddr) -> impl FnMut(&[u8]) -> Option<Step> {
    let is_inspected = dialled.name.is_some() || state.orders.egress.denies_names();
    let nameless = dialled.claiming(None);
    let mut inspector = Inspector::new(dialled.claim.is_some() && !state.allows(nameless));
    let allows = move |host: &Host| {
        let is_stand_in = host.address() == Some(asked_for) && dialled.address != Some(asked_for);
        let attempt = dialled.claiming((!is_stand_in).then_some(host));
        let verdict = state.decide(attempt);
        if !verdict.is_allowed() {
            state.record(attempt, &verdict);
        }
        verdict.is_allowed()
    };
    move |held| match is_inspected.then(|| inspector.step(held)) {
        None => Some(Step::Pass(ALL_THE_REST, Vec::new())),
        Some(Ok(Step::Pass(_, hosts))) if !hosts.iter().all(allows) => None,
        Some(step) => step.map_err(|why| state.deny(nameless, why)).ok(),
    }
}
