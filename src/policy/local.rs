//! The exceptions that a table of the policy makes to the local rule, and the rule that then binds one container.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::table::Section;
use super::{Confiner, Facts, GatewaySettings, Reach, Rules, Tier};
use base::error::Result;
use egress::local::{is_closed, is_link_local};
use egress::{Exception, LocalRule, Rule, dns, is_among};

/// Lists the node's own addresses. It is called only for a policy that may name one.
pub type NodeAddresses<'a> = &'a dyn Fn() -> Result<Vec<IpNet>>;

/// The key `local_access`, with the exceptions that the same table's `egress` makes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LocalAccess {
    /// Once the operator has set the key, a caller's `--allow` no longer opens the node.
    pub is_set: bool,
    pub exceptions: Vec<Exception>,
}

impl LocalAccess {
    /// Adds those rules of the table's own list that are wholly link-local, or name one of the node's addresses.
    pub(super) fn add_listed(&mut self, list: &[Rule], node: NodeAddresses) -> Result<()> {
        let listed = Vec::from_iter(list.iter().filter_map(Exception::of));
        let node = match listed.iter().any(|it| it.single().is_some()) {
            true => node()?,
            false => Vec::new(),
        };
        for it in listed {
            let is_local = it.range.as_ref().is_some_and(is_link_local) || it.names_one_of(&node);
            if is_local && !self.exceptions.contains(&it) {
                self.exceptions.push(it);
            }
        }
        Ok(())
    }
}

impl Rules {
    /// Puts a table's keys in their places. An exception counts only in the table that spells it out.
    pub(super) fn read_table(&mut self, keys: &mut Section, node: NodeAddresses) -> Result<()> {
        let has_list = keys.has("egress");
        self.local_access.exceptions.clear();
        self.read(keys)?;
        let mut own_lists = self.egress.iter().filter(|_| has_list);
        own_lists.try_for_each(|list| self.local_access.add_listed(list, node))
    }
}

/// There is no rule for a sandbox with only loopback, or where the exceptions leave nothing closed.
pub(super) fn confine(
    confiner: &mut Confiner,
    facts: &Facts,
    gateway: &GatewaySettings,
) -> Result<()> {
    if facts.reach != Reach::Engine && confiner.decision.egress.is_none() {
        return Ok(());
    }
    let mut rule = LocalRule {
        closes_node: confiner.tier == Tier::Untrusted,
        exceptions: confiner.rules.local_access.exceptions.clone(),
        ..LocalRule::default()
    };
    if let Reach::Only(asked) = &facts.reach {
        for it in asked {
            admit_asked(confiner, &mut rule, it, &facts.node_addresses)?;
        }
    }
    // The node may gain any address later.
    let may_be_closed =
        |it: &IpAddr| is_closed(&(*it).into()) || rule.closes_node && !it.is_loopback();
    let mut resolvers = Vec::from_iter(facts.resolvers.iter().copied().filter(may_be_closed));
    resolvers.sort();
    resolvers.dedup();
    let others = gateway.resolvers.iter().filter(|it| it.port() != dns::PORT);
    let others = others.map(|it| (Some(it.ip()), it.port()));
    let proxy = gateway.proxy.iter();
    let proxy = proxy.map(|(host, port)| (host.address(), *port));
    let for_gateway = others.chain(proxy).map(|(address, port)| Exception {
        range: address.map(IpNet::from),
        port: Some(port),
    });
    (rule.resolvers, rule.for_gateway) = (resolvers, for_gateway.collect());
    confiner.decision.local = Some(rule).filter(|it| !it.is_void());
    Ok(())
}

/// A rule of `--allow` may open one of the node's addresses. One that could reach nothing is refused.
fn admit_asked(
    confiner: &mut Confiner,
    rule: &mut LocalRule,
    asked: &Rule,
    node: &[IpNet],
) -> Result<()> {
    let Some(it) = Exception::of(asked) else {
        return Ok(());
    };
    let is_nodes = it.names_one_of(node);
    if is_nodes && !confiner.rules.local_access.is_set {
        if !rule.exceptions.iter().any(|open| open.covers(&it)) {
            let change = format!("{it} opened by --allow");
            confiner.changed("network", change, "lets its caller name the node");
            rule.exceptions.push(it);
        }
        return Ok(());
    }
    let closed = it.range.filter(|range| is_nodes || is_closed(range));
    let denial = closed.and_then(|range| rule.denial(range.addr(), it.port, is_nodes));
    let overlaps = |open: &Exception| it.covers(open);
    if denial.is_none() || !is_nodes && rule.exceptions.iter().any(overlaps) {
        return Ok(());
    }
    let what = match is_nodes {
        true => "the node's own addresses",
        false => "link-local addresses and platform endpoints",
    };
    let why = format!("keeps {what} out of reach, and --allow asks for {asked}");
    let setting = confiner.setting("local_access");
    let fix = format!("Leave it out, or list it in {setting}.");
    confiner.refuse(why, fix)
}

/// The warning for a container that can ask none of its resolvers.
pub(super) fn lost_resolvers(rule: Option<&LocalRule>, facts: &Facts) -> Option<String> {
    let (rule, named) = (rule?, &facts.own_resolvers);
    let is_lost = |it: &IpAddr| {
        let denial = rule.denial(*it, Some(dns::PORT), is_among(*it, &facts.node_addresses));
        !it.is_loopback() && !rule.resolvers.contains(it) && denial.is_some()
    };
    let first = named.first().filter(|_| named.iter().all(is_lost))?;
    Some(format!(
        "its resolver, {first}, is out of its reach. If that one is the operator's, list it in resolvers under [gateway]"
    ))
}
