//! What all of the gateway's tasks share: the orders, the tun and the tally.

use std::cell::RefCell;
use std::net::IpAddr;
use std::os::fd::OwnedFd;

use tokio::net::unix::pipe;
use tokio::sync::Notify;

use super::denied::DeniedAddresses;
use super::own_address::is_own;
use base::error::Result;
use egress::orders::Orders;
use egress::secret::Place;
use egress::tally::{Destination, SecretUse, Tally};
use egress::{Attempt, Host, Name, Verdict, effective_address};

pub struct State {
    pub orders: Orders,
    /// tokio has no type for a tun, but its pipe serves for any descriptor that is only read.
    pub tun: pipe::Receiver,
    pub tally: RefCell<Tally>,
    pub decrypted_hosts: RefCell<Vec<Place>>,
    pub denied: RefCell<DeniedAddresses>,
    /// Notified whenever the tally grows.
    pub news: Notify,
}

impl State {
    pub fn new(orders: Orders, tun: OwnedFd) -> Result<Self> {
        Ok(Self {
            orders,
            tun: pipe::Receiver::from_owned_fd_unchecked(tun)?,
            tally: RefCell::default(),
            decrypted_hosts: RefCell::default(),
            denied: RefCell::default(),
            news: Notify::new(),
        })
    }

    /// Asks `Egress::decide`, having added what the gateway knows about the address.
    pub fn decide(&self, attempt: Attempt) -> Verdict<'_> {
        let at = |address| self.denied.borrow().at(&self.orders.egress, address);
        let denials = attempt.address.map(at).unwrap_or_default();
        let mut attempt = attempt;
        attempt.denied_there = &denials;
        self.decide_by_rules(attempt)
    }

    /// The same, without regard to the denied names that have the address.
    pub fn decide_by_rules(&self, mut attempt: Attempt) -> Verdict<'_> {
        // Behind a filter, the kernel's rule follows the node's addresses.
        let address = attempt.address.filter(|_| self.orders.mark.is_none());
        attempt.is_nodes = address.map(effective_address).is_some_and(is_own);
        self.orders.egress.decide(attempt, &self.orders.around)
    }

    pub fn allows(&self, attempt: Attempt) -> bool {
        self.decide(attempt).is_allowed()
    }

    /// Those of `addresses` that may be dialled for `attempt`. If there is none, the error is the first denial.
    pub fn sift(&self, attempt: Attempt, addresses: &[IpAddr]) -> Result<Vec<IpAddr>, Verdict<'_>> {
        let mut allowed = addresses.to_vec();
        allowed.retain(|&it| self.allows(attempt.at(it)));
        match addresses {
            [] => Err(Verdict::Denied("the name has no address".into())),
            [first, ..] if allowed.is_empty() => Err(self.decide(attempt.at(*first))),
            _ => Ok(allowed),
        }
    }

    /// Whether TLS to this host is decrypted on `port`, or with no port on any.
    pub fn decrypts(&self, name: &Name, port: Option<u16>) -> bool {
        let has_port = |it: &Place| it.port.zip(port).is_none_or(|(own, asked)| own == asked);
        let hosts = self.decrypted_hosts.borrow();
        hosts.iter().any(|it| it.name == *name && has_port(it))
    }

    /// Records that the gateway turned `attempt` away for a reason other than the rules, such as a limit.
    pub fn deny(&self, attempt: Attempt, reason: impl Into<String>) {
        self.record(attempt, &Verdict::Denied(reason.into()));
    }

    pub fn record(&self, attempt: Attempt, verdict: &Verdict) {
        self.record_lookup(attempt, verdict, false);
    }

    /// `no_such_name` says that a query was passed on, and that its name does not exist.
    pub fn record_lookup(&self, attempt: Attempt, verdict: &Verdict, no_such_name: bool) {
        let host = match (attempt.claim, attempt.name, attempt.address) {
            (Some(claim), name, _) if name.is_none() || !verdict.is_allowed() => claim.to_string(),
            (_, Some(name), _) => name.to_string(),
            (_, _, Some(address)) => Host::Address(address).to_string(),
            _ => "(not a name)".into(),
        };
        let port = attempt.port.map(|port| format!(":{port}"));
        self.tally.borrow_mut().add(Destination {
            destination: host + &port.unwrap_or_default(),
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

    /// Gives the pod's kernel a packet. A packet that can't be made or taken is lost, as on any network.
    pub fn send(&self, packet: Option<Vec<u8>>) {
        let _ = packet.map(|it| rustix::io::write(&self.tun, &it));
    }
}
