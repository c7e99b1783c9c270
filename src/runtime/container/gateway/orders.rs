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
    operators.extend(
        resolvers::of_node()?
            .into_iter()
            .map(|it| SocketAddr::new(it, dns::PORT)),
    );
    if own.from_node {
        return Ok((ResolvConf::default(), operators));
    }
    let named = ResolvConf::parse(&dns::read_resolv_conf(confined.spec())?);
    let is_known = |it: &IpAddr| {
        operators.iter().any(|known| known.ip() == *it) || has_dockers && it == dns::RESOLVER.ip()
    };
    let mut strangers = Vec::from_iter(
        named
            .servers
            .iter()
            .chain(&named.overrides)
            .filter(|it| !is_known(it)),
    );
    // Docker would ask these inside the pod, where the workload answers.
    let local = named
        .overrides
        .iter()
        .find(|it| it.is_loopback() || it.is_unspecified());
    if !strangers.is_empty() {
        let engines = resolvers::of_engines(Pod::of(confined.spec()).is_some());
        strangers.retain(|it| !engines.contains(it));
    }
    let Some(stranger) = strangers.first().copied().or(local) else {
        return Ok((named, operators));
    };
    let decision = confined.decision();
    Err(Error::refused(
        decision.choice.tier,
        format!(
            "asks only the operator's resolvers under an egress list, and the container's is {stranger}"
        ),
        format!(
            "Leave out --dns or dnsConfig, or list it in resolvers under [gateway] in {}.",
            decision.policy_path.display()
        ),
    ))
}

/// Opens the filter for a gateway, and returns that one's orders and descriptors.
pub(super) fn gather(
    confined: &Confined,
    own: &Filtered,
    namespace: &Namespace,
) -> Result<(Orders, Vec<OwnedFd>)> {
    let is_native = confined.decision().choice.backend.can(&HOST_PROCESSES);
    let ((has_dockers, pods), ends) = namespace.inside(|ends| {
        let found = (
            !own.from_node && resolvers::has_dockers()?,
            filter::networks()?,
        );
        *ends = filter::open(own.from_node, is_native)?;
        Ok(found)
    })?;
    let (named, operators) = judge_resolvers(confined, own, has_dockers)?;
    // From inside the pod, these lead to the workload.
    let is_elsewhere = |it: &SocketAddr| {
        own.from_node
            || !it.ip().is_loopback()
                && !it.ip().is_unspecified()
                && pods.iter().all(|pod| pod.addr() != it.ip())
    };
    let with_port = |it: &IpAddr| {
        operators
            .iter()
            .copied()
            .find(|known| known.ip() == *it)
            .unwrap_or((*it, dns::PORT).into())
    };
    let mut resolvers = Vec::from_iter(
        named
            .servers
            .iter()
            .chain(&named.overrides)
            .map(with_port)
            .filter(is_elsewhere),
    );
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
