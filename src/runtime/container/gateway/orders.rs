//! Gathers what a gateway is told about its pod and its node.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;

use crate::audit::Pod;
use crate::container::network::Namespace;
use base::error::{Error, Result};
use egress::Surroundings;
use egress::orders::{Orders, VERSION};
use linux::network::resolvers::{self, ResolvConf};
use linux::network::{dns, filter, node};
use policy::abilities::HOST_PROCESSES;
use policy::{Confined, Filtered};

/// As many as a C library asks.
const MOST_RESOLVERS: usize = 3;

/// Refuses a container whose engine names a resolver that is not the operator's. Returns what the engine
/// named, and the operator's own.
pub(super) fn judge_resolvers(
    confined: &Confined,
    own: &Filtered,
    has_dockers: bool,
) -> Result<(ResolvConf, Vec<SocketAddr>)> {
    let mut operators = own.gateway.resolvers.clone();
    let nodes = resolvers::of_node()?.into_iter();
    operators.extend(nodes.map(|it| SocketAddr::new(it, dns::PORT)));
    if own.from_node {
        return Ok((ResolvConf::default(), operators));
    }
    let named = ResolvConf::parse(&dns::read_resolv_conf(confined.spec())?);
    let is_known = |it: &IpAddr| {
        operators.iter().any(|known| known.ip() == *it) || has_dockers && it == dns::RESOLVER.ip()
    };
    let all = named.servers.iter().chain(&named.overrides);
    let mut strangers = Vec::from_iter(all.filter(|it| !is_known(it)));
    // Docker would ask these inside the pod, where the workload answers.
    let local = named.overrides.iter().find(|it| is_local(it));
    if !strangers.is_empty() {
        let engines = resolvers::of_engines(Pod::of(confined.spec()).is_some());
        strangers.retain(|it| !engines.contains(it));
    }
    let Some(stranger) = strangers.first().copied().or(local) else {
        return Ok((named, operators));
    };
    let decision = confined.decision();
    let policy = decision.policy_path.display();
    let why = format!(
        "asks only the operator's resolvers under an egress list, and the container's is {stranger}"
    );
    let fix = format!(
        "Leave out --dns or dnsConfig, or list it in resolvers under [gateway] in {policy}."
    );
    Err(Error::refused(decision.choice.tier, why, fix))
}

fn is_local(address: &IpAddr) -> bool {
    address.is_loopback() || address.is_unspecified()
}

/// Opens the filter for a gateway, and returns the gateway's orders and descriptors.
pub(super) fn gather(
    confined: &Confined,
    own: &Filtered,
    namespace: &Namespace,
) -> Result<(Orders, Vec<OwnedFd>)> {
    let is_native = confined.decision().choice.backend.can(&HOST_PROCESSES);
    let ((has_dockers, pods), ends) = namespace.inside(|ends| {
        let has_dockers = !own.from_node && resolvers::has_dockers()?;
        let pods = filter::networks()?;
        *ends = filter::open(own.from_node, is_native)?;
        Ok((has_dockers, pods))
    })?;
    let (named, operators) = judge_resolvers(confined, own, has_dockers)?;
    // From inside the pod, a local address or one of the pod's own would lead to the workload.
    let is_elsewhere = |it: &SocketAddr| {
        own.from_node || !is_local(&it.ip()) && pods.iter().all(|pod| pod.addr() != it.ip())
    };
    let with_port = |it: &IpAddr| {
        let known = operators.iter().find(|known| known.ip() == *it);
        known.copied().unwrap_or((*it, dns::PORT).into())
    };
    let all = named.servers.iter().chain(&named.overrides);
    let mut resolvers = Vec::from_iter(all.map(with_port).filter(is_elsewhere));
    if resolvers.is_empty() {
        resolvers.extend(operators.iter().copied().filter(is_elsewhere));
    }
    resolvers.truncate(MOST_RESOLVERS);
    let aliases = [dns::RESOLVER, dns::RELAY].map(|it| IpAddr::V4(*it.ip()));
    let local_rule = confined.decision().local.clone();
    let orders = Orders {
        version: VERSION,
        egress: own.rules.clone(),
        around: Surroundings {
            local: [filter::networks()?, pods].concat(),
            search: named.search,
            node: node::closed_by(local_rule.as_ref())?,
            local_rule,
        },
        resolvers,
        engine_resolver: has_dockers.then(|| (dns::RESOLVER.into(), aliases.into())),
        proxy: own.gateway.proxy.clone(),
        mark: (!own.from_node).then_some(filter::GATEWAY),
    };
    Ok((orders, ends))
}
