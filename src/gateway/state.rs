//! What all of the gateway's tasks share: the orders, the tun and the tally.

use std::cell::RefCell;
use std::os::fd::OwnedFd;

use tokio::net::unix::pipe;
use tokio::sync::Notify;

use super::denied::Denied;
use super::own_address::is_own;
use base::error::Result;
use egress::orders::Orders;
use egress::secret::Place;
use egress::tally::{Destination, SecretUse, Seen, Tally};
use egress::{Attempt, Host, Name, Verdict};

pub struct State {
    pub orders: Orders,
    /// To tokio, anything that is read and waited for is as good as a pipe.
    pub tun: pipe::Receiver,
    tally: RefCell<Tally>,
    /// Where connections are decrypted.
    pub secret_hosts: RefCell<Vec<Place>>,
    pub denied: RefCell<Denied>,
    /// The tally is no longer empty.
    pub news: Notify,
}

impl State {
    pub fn new(orders: Orders, tun: OwnedFd) -> Result<Self> {
        let tun = pipe::Receiver::from_owned_fd_unchecked(tun)?;
        Ok(Self {
            orders,
            tun,
            tally: RefCell::default(),
            secret_hosts: RefCell::default(),
            denied: RefCell::default(),
            news: Notify::new(),
        })
    }

    pub fn decide(&self, attempt: Attempt) -> Verdict<'_> {
        let at = |address| self.denied.borrow().at(&self.orders, address);
        let denied_there = &attempt.address.map(at).unwrap_or_default();
        self.decide_by_rules(Attempt {
            denied_there,
            ..attempt
        })
    }

    /// Without regard to the denied names that have the address.
    pub fn decide_by_rules(&self, attempt: Attempt) -> Verdict<'_> {
        let around = &self.orders.around;
        // Behind a filter, the kernel's rule follows the node's addresses.
        let address = attempt.address.filter(|_| self.orders.mark.is_none());
        let is_nodes = address.is_some_and(|it| is_own(around.meaning(it)));
        self.orders.egress.decide(
            Attempt {
                is_nodes,
                ..attempt
            },
            around,
        )
    }

    /// With no port, on any.
    pub fn is_secret_host(&self, name: &Name, port: Option<u16>) -> bool {
        self.secret_hosts
            .borrow()
            .iter()
            .any(|it| it.name == *name && it.port.zip(port).is_none_or(|(own, asked)| own == asked))
    }

    pub fn record(&self, attempt: Attempt, verdict: &Verdict) {
        self.count(attempt, verdict, false);
    }

    /// For a query that was passed on, and whose name does not exist.
    pub fn record_unknown(&self, attempt: Attempt, verdict: &Verdict) {
        self.count(attempt, verdict, true);
    }

    fn count(&self, attempt: Attempt, verdict: &Verdict, no_such_name: bool) {
        let named = attempt
            .claim
            .cloned()
            .filter(|_| !verdict.is_allowed() || attempt.name.is_none());
        let host = named
            .or(attempt.name.cloned().map(Host::Name))
            .or(attempt.address.map(Host::Address));
        let host = host.map_or("(not a name)".into(), |it| it.to_string());
        self.tally.borrow_mut().add(Destination {
            destination: attempt
                .port
                .map_or(host.clone(), |port| format!("{host}:{port}")),
            protocol: attempt.protocol,
            allowed: verdict.is_allowed(),
            reason: verdict.reason(),
            count: 1,
            no_such_name,
        });
        self.news.notify_one();
    }

    pub fn record_use(&self, seen: SecretUse) {
        self.tally.borrow_mut().add_use(seen);
        self.news.notify_one();
    }

    pub fn take_tally(&self) -> Vec<Seen> {
        let mut tally = self.tally.borrow_mut();
        Vec::from_iter(
            tally
                .take()
                .into_iter()
                .map(Seen::Destination)
                .chain(tally.take_uses().into_iter().map(Seen::Secret)),
        )
    }

    /// Gives the pod's kernel a packet. One that can't be made or taken is lost, as on any network.
    pub fn send(&self, packet: Option<Vec<u8>>) {
        let _ = packet.map(|it| rustix::io::write(&self.tun, &it));
    }
}
