//! The local rule that binds one container.

use std::net::IpAddr;

use ipnet::IpNet;

use super::confiner::Confiner;
use super::local_access::NodeAddresses;
use super::table::Section;
use super::{Facts, GatewaySettings, Reach, Rules, Tier};
use base::error::{Error, Result};
use egress::dns;
use egress::local::is_closed;
use egress::{Exception, LocalRule, Rule, is_among};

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

/// `None` for a sandbox with only loopback, and where the exceptions leave nothing closed.
pub(super) fn confine(
    confiner: &mut Confiner,
    facts: &Facts,
    gateway: &GatewaySettings,
    has_list: bool,
) -> Result<Option<LocalRule>> {
    if facts.reach != Reach::Engine && !has_list {
        return Ok(None);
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
    let proxy = gateway
        .proxy
        .iter()
        .map(|(host, port)| (host.address(), *port));
    let for_gateway = others.chain(proxy).map(|(address, port)| Exception {
        range: address.map(IpNet::from),
        port: Some(port),
    });
    (rule.resolvers, rule.for_gateway) = (resolvers, for_gateway.collect());
    Ok(Some(rule).filter(|it| !it.is_void()))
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
    let denial = it
        .range
        .filter(|range| is_nodes || is_closed(range))
        .and_then(|range| rule.denial(range.addr(), it.port, is_nodes));
    let overlaps = |open: &Exception| it.covers(open);
    if denial.is_none() || !is_nodes && rule.exceptions.iter().any(overlaps) {
        return Ok(());
    }
    let what = match is_nodes {
        true => "the node's own addresses",
        false => "link-local addresses and platform endpoints",
    };
    Err(Error::refused(
        confiner.tier,
        format!("keeps {what} out of reach, and --allow asks for {asked}"),
        format!(
            "Leave it out, or list it in {}.",
            confiner.setting("local_access")
        ),
    ))
}

/// For a container that can ask none of its resolvers.
pub(super) fn lost_resolvers(rule: Option<&LocalRule>, facts: &Facts) -> Option<String> {
    let (rule, named) = (rule?, &facts.own_resolvers);
    let is_lost = |it: &IpAddr| {
        !it.is_loopback()
            && !rule.resolvers.contains(it)
            && rule
                .denial(*it, Some(dns::PORT), is_among(*it, &facts.node_addresses))
                .is_some()
    };
    let first = named.first().filter(|_| named.iter().all(is_lost))?;
    Some(format!(
        "its resolver, {first}, is out of its reach. If that one is the operator's, list it in resolvers under [gateway]"
    ))
}

#[cfg(test)]
mod tests {
    use crate::{DEFAULT_PATH, Handler, Joins, Policy, TIER_ANNOTATION, choose};
    use bundle::Spec;

    fn policy(text: &str) -> Policy {
        let node = || Ok(vec!["10.0.0.1/32".parse().unwrap()]);
        Policy::parse_on(text, DEFAULT_PATH.as_ref(), &node).unwrap()
    }

    fn shown(rules: &crate::Rules) -> Vec<String> {
        Vec::from_iter(rules.local_access.into_iter().map(ToString::to_string))
    }

    #[test]
    fn a_list_makes_an_exception_only_of_a_link_local_range_or_one_address_of_the_nodes() {
        let list = "'169.254.170.0/24:80', '10.0.0.1:22', '10.0.0.2', '10.0.0.0/8', '0.0.0.0/0', '168.63.129.16', 'a.test'";
        let policy = policy(&format!(
            "[tiers.untrusted]\nlocal_access = ['node:80']\negress = [{list}]"
        ));
        let expected = ["node:80", "169.254.170.0/24:80", "10.0.0.1:22"];
        assert_eq!(shown(&policy.untrusted), expected);
        let notes = policy.untrusted.relaxations(super::Tier::Untrusted, "t");
        assert_eq!(
            notes,
            expected.map(|it| format!("t.local_access opens {it}"))
        );
    }

    #[test]
    fn an_exception_counts_only_in_its_own_table() {
        let keys = "local_access = ['node']\negress = ['169.254.1.1']";
        let policy = policy(&format!(
            "[tiers.standard]\n{keys}\n[profiles.a]\ntier = 'standard'\n[profiles.b]\ntier = 'untrusted'\n{keys}"
        ));
        for rules in [&policy.untrusted, &policy.profiles["a"].rules] {
            assert!(rules.local_access.is_set && !rules.egress.is_empty());
            assert_eq!(shown(rules), [""; 0]);
        }
        let relaxes = |name| policy.relaxes_its_tier(&policy.profiles[name]);
        assert_eq!(["a", "b"].map(relaxes), [false, true]);
    }

    #[test]
    fn a_guests_profile_that_lists_a_private_address_is_relaxed_since_another_node_may_have_it() {
        for (tier, rule, of_tier, relaxes) in [
            ("untrusted", "10.0.0.2:22", "", true),
            (
                "untrusted",
                "10.0.0.2:22",
                "local_access = ['10.0.0.0/8']",
                false,
            ),
            ("untrusted", "10.0.0.0/8", "", false),
            ("untrusted", "203.0.113.7", "", false),
            ("standard", "10.0.0.2:22", "", false),
        ] {
            let policy = policy(&format!(
                "[tiers.{tier}]\n{of_tier}\n[profiles.a]\ntier = '{tier}'\negress = ['{rule}']"
            ));
            assert_eq!(
                policy.relaxes_its_tier(&policy.profiles["a"]),
                relaxes,
                "{tier}: {rule}"
            );
        }
    }

    #[test]
    fn a_raised_container_has_the_exceptions_that_both_tables_have() {
        let policy = policy(
            "[tiers.standard]\nlocal_access = ['node', '169.254.1.1']\n\
             [tiers.untrusted]\nlocal_access = ['node:80', '169.254.2.2']",
        );
        let mut spec = Spec::default();
        spec.annotations
            .insert(TIER_ANNOTATION.into(), "untrusted".into());
        let choice = choose(&policy, &Handler::default(), &spec, &Joins::default()).unwrap();
        assert_eq!(shown(&policy.foresee(&choice).unwrap()), ["node:80"]);
    }
}
