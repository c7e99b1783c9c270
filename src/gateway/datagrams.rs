//! Relays UDP. Each flow is judged once, and has a socket that hears only from its destination.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::io::Interest;
use tokio::sync::mpsc::{Receiver, Sender, channel};
use tokio::task::spawn_local;
use tokio::time::sleep;

use super::dial;
use super::dns::Dns;
use super::packet::Packet;
use super::state::State;
use egress::Attempt;
use egress::Protocol::Udp;

const MOST_FLOWS: usize = 256;
/// How many datagrams may wait in each flow. More are lost, as on any network.
const QUEUE: usize = 64;
const IDLE: Duration = Duration::from_secs(30);

pub struct Datagrams {
    state: &'static State,
    dns: &'static Dns,
    flows: RefCell<HashMap<[SocketAddr; 2], Sender<Vec<u8>>>>,
    /// A name is resolved while its first datagrams wait, so all flows share a bound on their bytes.
    room: Cell<usize>,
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

    pub fn send(&'static self, packet: Packet, payload: Vec<u8>) {
        let key = [packet.from, packet.to];
        let length = payload.len();
        let mut flows = self.flows.borrow_mut();
        if !flows.contains_key(&key) {
            if flows.len() >= MOST_FLOWS {
                let reason = format!("{MOST_FLOWS} flows are open already");
                self.state.deny(Attempt::to(Udp, None, packet.to), reason);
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
        let state = self.state;
        let target = self.dns.target(first.to.ip()).await;
        let mut asked = Attempt::to(Udp, target.name.as_ref(), first.to);
        asked.is_decrypted = asked.name.is_some_and(|it| state.decrypts(it, asked.port));
        let allowed = state.sift(asked, &target.addresses);
        let allowed = allowed.map_err(|denial| state.record(asked, &denial));
        let address = allowed.ok()?[0];
        self.dns.record_dial(asked, Some(address));
        let socket = dial::udp(state, (address, first.to.port()).into()).ok()?;
        loop {
            tokio::select! {
                Some(payload) = queue.recv() => {
                    self.room.update(|it| it + payload.len());
                    socket.send(&payload).await.ok()?;
                }
                ready = socket.ready(Interest::READABLE | Interest::ERROR) => {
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
