//! Every decision about a query, a connection, a datagram or a request.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::address::{effective_address, is_among, is_public};
use super::{Egress, Host, LocalRule, Name, Rule};

/// What a denial calls a host whose TLS the gateway decrypts. So far, only a secret has a host decrypted.
pub const DECRYPTED_HOST: &str = "a secret's host";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Protocol {
    #[default]
    Tcp,
    Udp,
    /// A question about a name.
    Dns,
    /// ICMP and all the rest, which no rule allows.
    Other,
}

/// What a workload wants. An address or a port that is left out is one that is not known yet.
#[derive(Clone, Copy, Debug, Default)]
pub struct Attempt<'a> {
    pub protocol: Protocol,
    /// The name that the workload looked up.
    pub name: Option<&'a Name>,
    /// What the gateway would dial.
    pub address: Option<IpAddr>,
    pub port: Option<u16>,
    /// The host in its ClientHello or its request.
    pub claim: Option<&'a Host>,
    /// The denials whose names are known to have `address`.
    pub denied_there: &'a [Rule],
    /// Whether the node has `address` now, which it may have gained since the workload started.
    pub is_nodes: bool,
    /// Whether it is a decrypted request, or a datagram to a host and port whose TLS is decrypted.
    pub is_decrypted: bool,
}

impl<'a> Attempt<'a> {
    /// A DNS query. `name` is `None` if no host could have the name that it asks about.
    pub fn query(name: Option<&'a Name>) -> Self {
        Self {
            protocol: Protocol::Dns,
            name,
            ..Self::default()
        }
    }

    /// A connection to a name that has not been resolved.
    pub fn by_name(name: &'a Name, port: Option<u16>) -> Self {
        let name = Some(name);
        Self {
            name,
            port,
            ..Self::default()
        }
    }

    pub fn to(protocol: Protocol, name: Option<&'a Name>, to: SocketAddr) -> Self {
        Self {
            protocol,
            name,
            address: Some(to.ip()),
            port: Some(to.port()),
            ..Self::default()
        }
    }

    pub fn at(self, address: IpAddr) -> Self {
        let address = Some(address);
        Self { address, ..self }
    }

    pub fn claiming(self, claim: Option<&'a Host>) -> Self {
        Self { claim, ..self }
    }

    /// Why it is denied whatever the rules say, if it is.
    fn flaw(&self) -> Option<String> {
        // From the gateway's side, these would be its own loopback, or everybody.
        let is_nobody = |it: IpAddr| {
            it.is_unspecified() || it.is_multicast() || it.is_loopback() && self.name.is_none()
        };
        Some(match self.protocol {
            Protocol::Other => "only TCP and UDP pass".into(),
            Protocol::Dns if self.name.is_none() => "it is not a host's name".into(),
            // HTTP/3 would go around the decryption. The client falls back to TCP.
            Protocol::Udp if self.is_decrypted => format!("only TCP reaches {DECRYPTED_HOST}"),
            // The host has shown a certificate for that one name, so not even `public` lets a request name another.
            _ if self.is_decrypted && self.claim.and_then(Host::name) != self.name => {
                format!("a request on a connection to {DECRYPTED_HOST} names another host, or none")
            }
            _ if is_nobody(effective_address(self.address?)) => {
                "the address is no other host's".into()
            }
            _ => return None,
        })
    }
}

/// Where the workload is.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Surroundings {
    /// The networks that the node and the pod are on.
    pub local: Vec<IpNet>,
    /// The domains that its resolver adds to a short name.
    pub search: Vec<Name>,
    /// What stays closed, whatever a list allows.
    pub local_rule: Option<LocalRule>,
    /// The node's own addresses, if that rule closes them.
    pub node: Vec<IpNet>,
}

#[derive(Debug, PartialEq)]
pub enum Verdict<'a> {
    /// By this rule of the last list. There is none if there is no list.
    Allowed(Option<&'a Rule>),
    Denied(String),
}

impl Verdict<'_> {
    pub fn is_allowed(&self) -> bool {
        matches!(self, Self::Allowed(_))
    }

    pub fn reason(&self) -> String {
        match self {
            Self::Allowed(Some(rule)) => format!("the rule {rule}"),
            Self::Allowed(None) => "nothing denies it".into(),
            Self::Denied(reason) => reason.clone(),
        }
    }
}

impl Egress {
    pub fn decide(&self, attempt: Attempt, around: &Surroundings) -> Verdict<'_> {
        if let Some(flaw) = attempt.flaw() {
            return Verdict::Denied(flaw);
        }
        let (name, claim) = (attempt.name, attempt.claim);
        let (address, port) = (attempt.address, attempt.port);
        let public = address.map(|it| around.is_public(it) && !attempt.is_nodes);
        let denies_port =
            |rule: &Rule| rule.denies_every_port() || port.is_some_and(|it| rule.has_port(it));
        let forbids = |rule: &&Rule| {
            let mut names = name.into_iter().chain(claim.and_then(Host::name));
            let has_host = names.any(|it| rule.has_name(it))
                || address.is_some_and(|it| rule.has_address(it))
                || rule.is_public() && public == Some(true);
            has_host && denies_port(rule)
        };
        if let Some(rule) = self.deny.iter().find(forbids) {
            return Verdict::Denied(format!("egress_deny has {rule}"));
        }

        let other_host = claim.filter(|claim| !around.is_same(claim, attempt, public));
        // A server answers as its default host if a client names none, or names one that the server does not know.
        let says_its_name = claim.and_then(Host::name).is_some() && other_host.is_none();
        let mut denied_there = attempt.denied_there.iter();
        if !says_its_name && let Some(rule) = denied_there.find(|it| denies_port(it)) {
            return Verdict::Denied(format!("egress_deny has {rule}, which is at this address"));
        }
        let is_in_ranges = |it: IpAddr| self.private_ranges.iter().any(|range| range.contains(&it));
        let name_may_lead_there =
            public != Some(false) || address.map(effective_address).is_some_and(is_in_ranges);
        let has_port = |rule: &Rule| port.is_none_or(|it| rule.has_port(it));
        let is_udp = attempt.protocol == Protocol::Udp;
        let names_it =
            |rule: &Rule| !is_udp && name.is_some_and(|it| rule.has_name(it)) && has_port(rule);
        let allows = |rule: &&Rule| {
            names_it(rule) && name_may_lead_there && other_host.is_none()
                || has_port(rule)
                    && (address.is_some_and(|it| rule.has_address(it))
                        || rule.is_public() && public != Some(false))
        };
        let mut decided = None;
        for list in &self.lists {
            decided = list.iter().find(allows);
            if decided.is_none() {
                let is_named = list.iter().any(names_it);
                let has_public = list.iter().any(|rule| rule.is_public() && has_port(rule));
                return Verdict::Denied(match (other_host, address) {
                    (Some(other), _) if is_named => format!("it asks for another host, {other}"),
                    (_, Some(it)) if is_named => {
                        format!("{it} is not public, nor in private_ranges")
                    }
                    (_, Some(it)) if has_public => format!("{it} is not public"),
                    _ => "no rule allows it".into(),
                });
            }
        }
        let is_nodes = attempt.is_nodes || address.is_some_and(|it| is_among(it, &around.node));
        let local = around.local_rule.as_ref().zip(address);
        let closed = local.and_then(|(rule, address)| rule.denial(address, port, is_nodes));
        closed.map_or(Verdict::Allowed(decided), Verdict::Denied)
    }

    /// The whole names in the denials, which unlike a wildcard can be looked up.
    pub fn denied_names(&self) -> Vec<Name> {
        Vec::from_iter(self.deny.iter().filter_map(Rule::whole_name).cloned())
    }

    /// The indexes of the denials that cover one of `names`, on any port.
    pub fn denials_of(&self, names: &[Name]) -> impl Iterator<Item = usize> {
        (0..self.deny.len()).filter(|&index| names.iter().any(|it| self.deny[index].has_name(it)))
    }

    /// Whether each list allows TCP to `name` by a rule for names, and no denial is about an address.
    pub fn allows_by_name(&self, name: &Name, port: Option<u16>, around: &Surroundings) -> bool {
        let mut narrowed = self.clone();
        for list in &mut narrowed.lists {
            list.retain(Rule::is_for_names);
        }
        let attempt = Attempt::by_name(name, port);
        self.deny.iter().all(Rule::is_for_names) && narrowed.decide(attempt, around).is_allowed()
    }

    /// Whether a workload loses nothing, and gains nothing, by knowing the real address behind a name.
    pub fn may_disclose(&self, name: &Name, address: IpAddr, around: &Surroundings) -> bool {
        // No rule names port 0, so only one for every port matches.
        let by_address = Attempt::to(Protocol::Tcp, None, (address, 0).into());
        self.decide(by_address, around).is_allowed()
            && !self.deny.iter().any(|rule| rule.has_name(name))
    }
}

impl Surroundings {
    pub fn is_public(&self, address: IpAddr) -> bool {
        is_public(address, &self.local)
    }

    /// A client that was told `db` calls its host that, whatever its resolver made of the name. The
    /// workload picks its search domains, so at a public address only a single label may be short.
    fn is_same(&self, claim: &Host, attempt: Attempt, public: Option<bool>) -> bool {
        let (Host::Name(claim), Some(name)) = (claim, attempt.name) else {
            return attempt.address.map(Host::Address).as_ref() == Some(claim);
        };
        let may_be_short = public == Some(false) || !claim.as_str().contains('.');
        claim == name || may_be_short && self.short_forms(name).any(|short| short == claim.as_str())
    }

    /// The names that become `name` when a search domain is added.
    pub fn short_forms<'a>(&'a self, name: &'a Name) -> impl Iterator<Item = &'a str> {
        self.search.iter().filter_map(|domain| name.beneath(domain))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::list;

    /// `attempt` is `PROTOCOL NAME ADDRESS PORT CLAIM`, with `-` for what is left out, and then maybe `decrypted`.
    fn decide(allow: &str, deny: &str, attempt: &str) -> Result<(), String> {
        let egress = Egress {
            lists: vec![list(allow.split_whitespace()).unwrap()],
            deny: list(deny.split_whitespace()).unwrap(),
            private_ranges: vec!["10.1.0.0/16".parse().unwrap()],
        };
        let around = Surroundings {
            local: vec!["192.0.2.0/24".parse().unwrap()],
            search: vec![Name::parse("svc.test").unwrap()],
            ..Surroundings::default()
        };
        let words = Vec::from_iter(attempt.split(' ').chain(["-"; 5]));
        let [name, claim] =
            [1, 4].map(|it| Host::parse(words[it]).ok().filter(|_| words[it] != "-"));
        let attempt = Attempt {
            protocol: serde_json::from_value(words[0].into()).unwrap(),
            name: name.as_ref().and_then(Host::name),
            address: words[2].parse().ok(),
            port: words[3].parse().ok(),
            claim: claim.as_ref(),
            is_decrypted: words[5] == "decrypted",
            ..Attempt::default()
        };
        match egress.decide(attempt, &around) {
            Verdict::Allowed(_) => Ok(()),
            Verdict::Denied(reason) => Err(reason),
        }
    }

    #[test]
    #[rustfmt::skip]
    fn each_kind_of_rule_allows_what_the_manual_says() {
        for (allow, deny, attempt) in [
            ("example.com", "", "tcp Example.com. 203.0.113.7 80 EXAMPLE.COM"),
            ("example.com:5432", "", "dns example.com"),
            ("*.example.com:*", "", "tcp a.b.example.com 10.1.2.3 22"),
            ("*.svc.test", "", "tcp web.team.svc.test 10.1.2.3 80 web.team"),
            ("255.255.255.0/24", "", "udp - 255.255.255.255 9"),
            ("10.0.0.0/8:53", "", "udp - 64:ff9b::a00:1 53"),
            ("public", "example.com:25", "udp example.com 2001:db8::1 443"),
            ("public", "", "tcp a.test 203.0.113.7 443 b.test"),
            ("a.test", "", "tcp a.test 203.0.113.7 443 A.test. decrypted"),
        ] {
            assert_eq!(decide(allow, deny, attempt), Ok(()), "{allow}: {attempt}");
        }
    }

    #[test]
    #[rustfmt::skip]
    fn all_else_is_denied_with_its_reason() {
        for (allow, deny, attempt, reason) in [
            ("", "", "tcp - 203.0.113.7 443", "no rule"),
            ("", "", "dns example.com", "no rule"),
            ("*.example.com", "", "dns badexample.com", "no rule"),
            ("*.example.com", "", "dns example.com", "no rule"),
            ("203.0.113.0/24", "", "dns example.com", "no rule"),
            ("example.com", "", "tcp example.com 203.0.113.7 22", "no rule"),
            ("example.com:*", "", "udp example.com 203.0.113.7 443", "no rule"),
            ("example.com", "", "tcp - 203.0.113.7 443", "no rule"),
            ("example.com", "", "tcp example.com 169.254.169.254 80", "nor in private_ranges"),
            ("example.com", "", "tcp example.com ::ffff:10.0.0.1 80", "nor in private_ranges"),
            ("example.com", "", "tcp example.com 192.0.2.1 80", "nor in private_ranges"),
            ("example.com", "", "tcp example.com 203.0.113.7 443 other.test", "another host, other.test"),
            ("example.com", "", "tcp example.com 203.0.113.7 80 203.0.113.8", "another host"),
            ("*.svc.test", "", "tcp other.test.svc.test 203.0.113.7 80 other.test", "another host"),
            ("public", "", "tcp db.test 10.1.2.3 80", "is not public"),
            ("public", "", "other - 203.0.113.7", "only TCP and UDP"),
            ("public", "", "dns -", "not a host's name"),
            ("public", "", "udp a.test 203.0.113.7 443 - decrypted", "only TCP reaches"),
            ("public", "", "tcp a.test 203.0.113.7 443 b.test decrypted", "another host, or none"),
            ("public", "", "tcp a.test 203.0.113.7 443 - decrypted", "another host, or none"),
            ("public", "", "tcp a.svc.test 203.0.113.7 443 a decrypted", "another host, or none"),
            ("0.0.0.0/0", "", "tcp - 0.0.0.0 80", "no other host's"),
            ("0.0.0.0/0", "", "tcp - ::ffff:127.0.0.1 80", "no other host's"),
            ("public", "example.com", "dns example.com", "egress_deny has example.com"),
            ("public", "example.com", "tcp - 203.0.113.7 8443 example.com", "egress_deny"),
            ("example.com", "203.0.113.0/24", "tcp example.com 2002:cb00:7107::1 443", "egress_deny"),
        ] {
            let found = decide(allow, deny, attempt);
            assert!(found.as_ref().is_err_and(|it| it.contains(reason)), "{allow}: {attempt}: {found:?}");
        }
    }
}
