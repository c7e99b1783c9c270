//! The local rule as an nftables table in a container's network namespace.
//!
//! It judges destinations and names no interface, so it covers those that appear later, and a next hop may
//! be link-local. A guest's packets meet it as they are routed from the hop. Each different rule has a table
//! of its own, and a packet has to pass them all, so a container that joins a network can only tighten it.

use std::os::fd::AsFd;

use ipnet::IpNet;
use libc::{IPPROTO_TCP, IPPROTO_UDP, NF_INET_FORWARD, NF_INET_LOCAL_OUT, NF_INET_PRE_ROUTING};
use sha2::{Digest, Sha256};

use super::filter::{GATEWAY, INBOUND, LISTENER, OURS, TO_TUN};
use super::hop::TO_GUEST;
use super::native::new_namespace;
use super::nftables::Direction::{In, Out};
use super::nftables::{Entry, Nftables, Rule, Table, rule};
use super::{dns, node};
use base::error::{Result, ensure};
use base::process::{Given, helpers};
use egress::local::{closed_ranges, through_nat64};
use egress::{Exception, LocalRule};

/// The start of each table's name, with the version of its layout.
const TABLES: &str = "stockade-local1-";
/// The same for a table that closes the node's addresses too.
const NODE_TABLES: &str = "stockade-local1-node-";
/// The only chains that change: they have a rule for each of the node's addresses.
const FROM_NODE: &str = "from-node";
const TO_NODE: &str = "to-node";
const JUDGE: &str = "judge";
const DENY: &str = "deny";

fn name(local: &LocalRule) -> Result<String> {
    let digest = Sha256::digest(serde_json::to_vec(local)?);
    let closes_node = local.closes_node;
    let start = if closes_node { NODE_TABLES } else { TABLES };
    let hex = String::from_iter(digest[..8].iter().map(|byte| format!("{byte:02x}")));
    Ok(format!("{start}{hex}"))
}

/// Marks the flows that begin at `from`. Connection tracking alone would not do: a workload could pose as the other side, and then "reply".
fn note_inbound(from: IpNet) -> Rule {
    rule().from(from).mark_flow(INBOUND)
}

fn denials(range: IpNet) -> impl Iterator<Item = Rule> {
    let forms = [range].into_iter().chain(through_nat64(&range));
    forms.map(|it| rule().to(it).go_to(DENY))
}

/// The rules that accept what `start` matches and the exception covers. With no range, they cover any address.
fn passes(start: Rule, Exception { range, port }: Exception) -> Vec<Rule> {
    let start = range.map_or(start.clone(), |it| start.to(it));
    let Some(port) = port else {
        return vec![start.accept()];
    };
    Vec::from([IPPROTO_TCP, IPPROTO_UDP].map(|it| start.clone().port(it, port).accept()))
}

fn add_node(table: &mut Table, addresses: &[IpNet]) {
    let outer = addresses.iter().filter(|it| !it.addr().is_loopback());
    table.append(FROM_NODE, outer.clone().copied().map(note_inbound));
    table.append(TO_NODE, outer.copied().flat_map(denials));
}

fn table(local: &LocalRule, node: &[IpNet]) -> Result<Table> {
    let mut table = Table::new(&name(local)?);
    let mut chain = table.inner_chain(DENY);
    chain.add(rule().protocol(IPPROTO_TCP).reset());
    chain.add(rule().refuse());

    if local.closes_node {
        table.inner_chain(FROM_NODE);
        table.inner_chain(TO_NODE);
        add_node(&mut table, node);
    }

    let mut chain = table.inner_chain(JUDGE);
    // The gateway judges these by the same rule, and records what it denies.
    chain.add(rule().marked(TO_TUN).accept());
    chain.add(rule().flow_marked(INBOUND).replying(true).accept());
    let (of_node, of_ranges): (Vec<_>, Vec<_>) =
        local.exceptions.iter().partition(|it| it.range.is_none());
    chain.extend(of_ranges.into_iter().flat_map(|it| passes(rule(), it)));
    for &resolver in &local.resolvers {
        let (range, port) = (Some(resolver.into()), Some(dns::PORT));
        chain.extend(passes(rule(), Exception { range, port }));
    }
    for &exception in &local.for_gateway {
        chain.extend(passes(rule().marked(GATEWAY), exception));
    }
    chain.extend(closed_ranges().flat_map(denials));
    if local.closes_node {
        chain.extend(of_node.into_iter().flat_map(|it| passes(rule(), it)));
        chain.add(rule().go_to(TO_NODE));
    }

    let mut chain = table.chain("arrive", "filter", NF_INET_PRE_ROUTING, -145);
    chain.add(rule().loopback(In).accept());
    chain.add(rule().device(In, OURS).accept());
    chain.add(rule().flow_is_known().accept());
    chain.extend(closed_ranges().map(note_inbound));
    chain.extend(local.closes_node.then(|| rule().go_to(FROM_NODE)));

    // After any translation, so that the chain sees where a packet really goes.
    let mut chain = table.chain("send", "filter", NF_INET_LOCAL_OUT, 0);
    chain.add(rule().loopback(Out).accept());
    chain.add(rule().marked(TO_GUEST).accept());
    chain.add(rule().flow_is_redirected().sent_to(LISTENER).accept());
    chain.add(rule().discovery().accept());
    chain.add(rule().go_to(JUDGE));

    let mut chain = table.chain("pass", "filter", NF_INET_FORWARD, 0);
    chain.add(rule().device(Out, OURS).accept());
    chain.add(rule().go_to(JUDGE));
    Ok(table)
}

fn names(nftables: &Nftables, start: &str) -> Result<Vec<String>> {
    let mut all = nftables.tables()?;
    all.retain(|it| it.starts_with(start));
    Ok(all)
}

/// Loads the rule in the caller's network namespace, which has no such table yet.
pub fn load(local: &LocalRule, node: &[IpNet]) -> Result<()> {
    Nftables::open()?.load(&table(local, node)?)
}

/// Loads a rule that leaves the node open, in the network namespace where `nftables` was opened.
pub fn load_through(nftables: &Nftables, local: &LocalRule) -> Result<()> {
    ensure!(!local.closes_node, "the node's addresses are not at hand");
    nftables.load(&table(local, &[])?)
}

/// Loads the rule beside those of the caller's network namespace, unless it is one of them.
pub fn tighten(local: &LocalRule, node: &[IpNet]) -> Result<()> {
    match names(&Nftables::open()?, TABLES)?.contains(&name(local)?) {
        true => Ok(()),
        false => load(local, node),
    }
}

/// Whether the caller's network namespace has a local rule.
pub fn is_loaded() -> Result<bool> {
    Ok(!names(&Nftables::open()?, TABLES)?.is_empty())
}

/// Removes every local rule from the caller's network namespace.
pub fn remove() -> Result<()> {
    let nftables = Nftables::open()?;
    let tables = names(&nftables, TABLES)?;
    tables.iter().try_for_each(|it| nftables.remove(it))
}

/// What is wrong with the rule in the caller's network namespace. Without `node`, the node's addresses are not compared.
pub fn fault(local: &LocalRule, node: Option<&[IpNet]>) -> Result<Option<&'static str>> {
    let name = name(local)?;
    let look = || Nftables::open()?.contents(&name);
    let found = look()?;
    if found.is_empty() {
        return Ok(Some("its rules are gone"));
    }
    // The kernel lists a rule in other words than it was given, so it is asked for a second copy.
    let copy = || load(local, node.unwrap_or_default()).and_then(|()| look());
    let wanted = new_namespace()?.visit(copy)?;
    ensure!(!wanted.is_empty(), "the copy is gone");
    let differ = |in_node_chains: bool| {
        let is_compared = |it: &&Entry| [FROM_NODE, TO_NODE].contains(&&*it.0) == in_node_chains;
        let [found, wanted] = [&found, &wanted].map(|all| all.iter().filter(is_compared));
        found.ne(wanted)
    };
    Ok(match (differ(false), node.is_some() && differ(true)) {
        (true, _) => Some("its rules have been changed"),
        (_, true) => Some("its rules do not have the node's present addresses"),
        _ => None,
    })
}

/// Gives the tables of the caller's network namespace the node's present addresses, and starts a helper that
/// keeps them so. It dies with the caller.
pub fn follow(node: node::Changes) -> Result<()> {
    let nftables = Nftables::open()?;
    let renew = || {
        let addresses = node.addresses()?;
        names(&nftables, NODE_TABLES)?.iter().try_for_each(|name| {
            let mut table = Table::existing(name);
            table.flush(FROM_NODE);
            table.flush(TO_NODE);
            add_node(&mut table, &addresses);
            nftables.load(&table)
        })
    };
    renew()?;
    let kept = [&node.descriptors()[..], &[nftables.as_fd()]].concat();
    let keep_up = || loop {
        node.wait()?;
        renew()?;
    };
    let follower = helpers::ADDRESS_FOLLOWER.start(Given::only(&kept), keep_up)?;
    follower.release();
    Ok(())
}
