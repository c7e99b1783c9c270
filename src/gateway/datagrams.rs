//! Relays UDP. Each flow is judged once, and has a socket that hears only from its destination.

use std::cell::RefCell;
use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::sync::mpsc::{Receiver, Sender, channel};
use tokio::task::spawn_local;
use tokio::time::sleep;

use super::dial;
use super::dns::Dns;
use super::packet::{Kind, Packet};
use super::state::State;
use egress::{Attempt, Protocol, Verdict};

const MOST_FLOWS: usize = 256;
/// For each flow. More are lost, as on any network.
const QUEUE: usize = 64;
const IDLE: Duration = Duration::from_secs(30);

pub struct Datagrams {
    state: &'static State,
    dns: &'static Dns,
    flows: RefCell<HashMap<[SocketAddr; 2], Sender<Vec<u8>>>>,
    /// A name is resolved while its first datagrams wait, so all flows share a bound on their bytes.
    room: std::cell::Cell<usize>,
    buffer: RefCell<Vec<u8>>,
}

impl Datagrams {
    pub fn new(state: &'static State, dns: &'static Dns) -> Self {
        Self {
            state,
            dns,
            flows: RefCell::default(),
            room: (4 << 20).into(),
            buffer: vec![0; u16::MAX.into()].into(),
        }
    }

    pub fn send(&'static self, mut packet: Packet) {
        let Kind::Datagram(payload) = std::mem::replace(&mut packet.kind, Kind::Other) else {
            return;
        };
        let key = [packet.from, packet.to];
        let length = payload.len();
        let mut flows = self.flows.borrow_mut();
        if !flows.contains_key(&key) {
            if flows.len() >= MOST_FLOWS {
                let attempt = Attempt {
                    address: Some(packet.to.ip()),
                    ..attempt(&packet)
                };
                self.state.record(
                    attempt,
                    &Verdict::Denied(format!("{MOST_FLOWS} flows are open already")),
                );
                return self.state.send(packet.refusal());
            }
            let (sender, mut queue) = channel(QUEUE);
            flows.insert(key, sender);
            spawn_local(async move {
                if self.relay(&packet, &mut queue).await.is_none() {
                    self.state.send(packet.refusal());
                }
                self.flows.borrow_mut().remove(&key);
                while let Ok(lost) = queue.try_recv() {
                    self.room.update(|it| it + lost.len());
                }
            });
        }
        if length <= self.room.get() && flows[&key].try_send(payload).is_ok() {
            self.room.update(|it| it - length);
        }
    }

    /// `None` if the sender is to be told that nobody listens.
    async fn relay(&self, first: &Packet, queue: &mut Receiver<Vec<u8>>) -> Option<()> {
        let (name, addresses) = self.dns.target(first.to.ip()).await;
        let asked = Attempt {
            name: name.as_ref(),
            address: Some(first.to.ip()),
            ..attempt(first)
        };
        // HTTP/3 would carry the placeholder as it is. The client falls back to TCP.
        if name
            .as_ref()
            .is_some_and(|it| self.state.is_secret_host(it, asked.port))
        {
            self.state.record(
                asked,
                &Verdict::Denied("only TCP reaches a secret's host".into()),
            );
            return None;
        }
        let addresses = self
            .dns
            .sift(asked, addresses)
            .map_err(|denial| self.state.record(asked, &denial))
            .ok()?;
        let verdict = self.state.decide(Attempt {
            address: Some(addresses[0]),
            ..asked
        });
        let known = name
            .clone()
            .or(self.dns.names.borrow().known_as(addresses[0]));
        self.state.record(
            Attempt {
                name: known.as_ref(),
                ..asked
            },
            &verdict,
        );
        let socket = dial::udp(self.state, (addresses[0], first.to.port()).into()).ok()?;
        loop {
            tokio::select! {
                Some(payload) = queue.recv() => {
                    self.room.update(|it| it + payload.len());
                    socket.send(&payload).await.ok()?;
                }
                ready = socket.ready(tokio::io::Interest::READABLE | tokio::io::Interest::ERROR) => {
                    (!ready.ok()?.is_error()).then_some(())?;
                    tokio::task::coop::consume_budget().await;
                    let mut buffer = self.buffer.borrow_mut();
                    if let Ok(length) = socket.try_recv(&mut buffer) {
                        self.state.send(first.reply(&buffer[..length]));
                    }
                }
                () = sleep(IDLE) => return Some(()),
            }
        }
    }
}

fn attempt(packet: &Packet) -> Attempt<'static> {
    Attempt {
        protocol: Protocol::Udp,
        port: Some(packet.to.port()),
        ..Attempt::default()
    }
}
