//! Chooses the tier and the backend: the strictest that anyone entitled to ask has asked for.

use std::path::Path;

use super::abilities::{HOST_PROCESSES, NATIVE_NETWORK};
use super::{BackendKind, Joins, Owner, Peer, Policy, Rules, Tier};
use base::error::{Cause, Error, Result};
use base::input::suggest;
use bundle::{NamespaceKind, Spec};

pub const TIER_ANNOTATION: &str = "dev.stockade.tier";

/// How the runtime was called. The operator controls this, and the workload does not.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct Handler {
    /// The binary's name, without its folder.
    pub name: String,
    /// Every `--tier`, `--backend` and `--profile`.
    pub tiers: Vec<String>,
    pub backends: Vec<String>,
    pub profiles: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Choice {
    pub tier: Tier,
    pub tier_source: String,
    pub profile: Option<String>,
    /// The confined tier that it would have had without its annotation or its pod, or its profile's. Its
    /// rules hold too.
    pub raised_from: Option<Tier>,
    pub backend: BackendKind,
    pub backend_source: String,
    /// The container whose guest this one runs in. Its namespaces' inodes prove the link.
    pub guest_owner: Option<String>,
}

/// Something asked for, and who asked.
type Asked<T> = (T, String);

impl Handler {
    /// What a bundle that asks for nothing gets.
    pub fn choose(&self, policy: &Policy) -> Result<Choice> {
        choose(policy, self, &Spec::default(), &Joins::default())
    }

    fn backend(&self) -> Result<Option<Asked<BackendKind>>> {
        let flags: Result<Vec<BackendKind>> =
            self.backends.iter().map(|name| name.parse()).collect();
        let refuse = |error| {
            Error::refused(
                Tier::Untrusted,
                "can't run on the backend that --backend names",
                error,
            )
        };
        let flag = flags.map_err(refuse)?.into_iter().max();
        Ok(if self.name == "stockade-microvm" {
            Some((BackendKind::Microvm, format!("the handler {}", self.name)))
        } else {
            flag.map(|backend| (backend, "--backend".into()))
        })
    }

    /// What follows `stockade-` in its name, unless that is the backend.
    fn suffix(&self) -> Option<&str> {
        self.name
            .strip_prefix("stockade-")
            .filter(|&name| name != "microvm")
    }

    /// The profile that it names.
    pub fn profile(&self, policy: &Policy) -> Result<Option<String>> {
        let of_name = self.suffix().filter(|it| policy.profiles.contains_key(*it));
        let mut named = self.profiles.iter().map(String::as_str).chain(of_name);
        let Some(first) = named.next() else {
            return Ok(None);
        };
        let known = Vec::from_iter(policy.profiles.keys().map(String::as_str));
        let path = policy.path.display();
        let (why, fix) = match named.find(|it| *it != first) {
            Some(second) => (
                format!("the profiles {first:?} and {second:?} are both asked for"),
                "Name one.".into(),
            ),
            None if known.contains(&first) => return Ok(Some(first.into())),
            None if known.is_empty() => (
                format!("the profile {first:?} is unknown, and {path} has none"),
                "`stockade setup policy` prints a start.".into(),
            ),
            None => (
                format!("the profile {first:?} is not in {path}"),
                suggest(first, &known),
            ),
        };
        Err(Cause::Refused { why, fix }.into())
    }

    fn tiers(&self, policy: &Policy) -> Result<Vec<Asked<Tier>>> {
        let mut asked = Vec::new();
        for name in &self.tiers {
            asked.push((Tier::named(name, "in --tier")?, "--tier".into()));
        }
        if let Some(name) = self
            .suffix()
            .filter(|it| !policy.profiles.contains_key(*it))
        {
            let tier = Tier::named(name, "").map_err(|_| {
                let cause = format!("is unknown (in the handler's name, {:?})", self.name);
                let profiles = policy.profiles.keys().map(String::as_str);
                let fix = suggest(
                    name,
                    &Vec::from_iter(
                        ["trusted", "standard", "untrusted", "microvm"]
                            .into_iter()
                            .chain(profiles),
                    ),
                );
                Error::refused(format_args!("{name:?}"), cause, fix)
            })?;
            asked.push((tier, format!("the handler {}", self.name)));
        }
        asked.extend(self.backend()?.map(|(_, source)| (Tier::Untrusted, source)));
        Ok(asked)
    }
}

pub fn choose(policy: &Policy, handler: &Handler, spec: &Spec, joins: &Joins) -> Result<Choice> {
    let mut asked = handler.tiers(policy)?;
    let default = policy
        .node
        .default_profile
        .clone()
        .filter(|_| asked.is_empty());
    let profile = handler.profile(policy)?.or(default);
    let settings = profile.as_ref().and_then(|name| policy.profiles.get(name));
    if let Some((name, settings)) = profile.as_ref().zip(settings) {
        asked.insert(0, (settings.tier, format!("the profile {name}")));
    }
    if asked.is_empty() {
        asked.push((policy.node.default_tier, "the policy's default_tier".into()));
    }
    asked.push((policy.node.minimum_tier, "the policy's minimum_tier".into()));
    let operators = settings
        .map(|it| it.tier)
        .or(asked.iter().map(|(tier, _)| *tier).max());
    if let Some(name) = spec.annotation(TIER_ANNOTATION) {
        let source = format!("the annotation {TIER_ANNOTATION}");
        asked.push((Tier::named(name, format_args!("in {source}"))?, source));
    }
    let joined = joined_peers(joins);
    for peer in joined.iter().copied().chain(&joins.named_pod) {
        asked.push((
            peer.tier,
            format!("the container {} that it joins", peer.id),
        ));
    }
    // Of equals, the first to ask is named.
    let strictest = asked
        .into_iter()
        .reduce(|best, next| if next.0 > best.0 { next } else { best });
    let (tier, tier_source) = strictest.unwrap_or((Tier::Untrusted, String::new()));

    // No flag takes a profile out of its microVM.
    let asked_backend = handler.backend()?.map(|(backend, _)| backend);
    let is_profiles =
        |backend| settings.is_some_and(|it| it.tier == tier) && Some(backend) > asked_backend;
    let (backend, backend_source) = match (
        tier,
        handler.backend()?,
        settings.map_or(&policy.guest, |it| &it.guest).backend,
    ) {
        (Tier::Trusted | Tier::Standard, ..) => (BackendKind::Native, format!("tier {tier}")),
        (_, _, Some(backend)) if is_profiles(backend) => (backend, "the profile's backend".into()),
        (_, Some(asked), _) => asked,
        (_, None, Some(backend)) => (backend, "the policy's tiers.untrusted.backend".into()),
        (_, None, None) => (BackendKind::Runsc, "the default for tier untrusted".into()),
    };
    let mut choice = Choice {
        tier,
        tier_source,
        profile,
        raised_from: operators.filter(|&lower| Tier::Trusted < lower && lower < tier),
        backend,
        backend_source,
        guest_owner: None,
    };
    for peer in joined.iter().copied().chain(&joins.named_pod) {
        choice.fit_peer(peer)?;
    }
    for peer in joined
        .into_iter()
        .filter(|peer| !peer.backend.can(&HOST_PROCESSES))
    {
        choice.enter_guest(peer)?;
    }
    choice.leave_network_alone(joins)?;
    Ok(choice)
}

/// The containers that the bundle really joins. Merely borrowing the network or the host name of a
/// native container, outside a pod, does not make the two a pod.
pub(super) fn joined_peers(joins: &Joins) -> Vec<&Peer> {
    use NamespaceKind::{Ipc, Mount, Pid};
    let peers = joins
        .namespaces
        .iter()
        .filter_map(|(kind, owner)| match owner {
            Owner::Container(peer)
                if !peer.backend.can(&HOST_PROCESSES) || matches!(kind, Pid | Ipc | Mount) =>
            {
                Some(peer)
            }
            _ => None,
        });
    peers.collect()
}

impl Choice {
    /// The tiers whose rules hold, the container's own last.
    pub fn tiers(&self) -> impl Iterator<Item = Tier> + use<> {
        self.raised_from.into_iter().chain([self.tier])
    }

    /// The tables that bind it. `trusted` has none.
    pub fn tables<'a>(&self, policy: &'a Policy) -> Vec<&'a Rules> {
        self.tiers()
            .filter_map(|tier| self.table(policy, tier))
            .collect()
    }

    /// Its profile takes the place of the table of that profile's tier.
    pub fn table<'a>(&self, policy: &'a Policy, tier: Tier) -> Option<&'a Rules> {
        let profile = self
            .profile
            .as_ref()
            .and_then(|name| policy.profiles.get(name));
        profile
            .filter(|it| it.tier == tier)
            .map(|it| &it.rules)
            .or(policy.rules(tier))
    }

    /// The seccomp profiles of the tiers that bind it: the operator's file, or `None` for the built-in one.
    pub fn seccomp_profiles<'a>(&self, policy: &'a Policy) -> Vec<(Tier, Option<&'a Path>)> {
        let of_table = |tier| Some((tier, self.table(policy, tier)?.seccomp_profile.as_deref()));
        let mut all = Vec::from_iter(self.tiers().filter_map(of_table));
        let inherited = (Tier::Standard, policy.standard.seccomp_profile.as_deref());
        let inherits = inherited.1.is_some() && all.contains(&(Tier::Untrusted, None));
        if inherits && !all.contains(&inherited) {
            all.insert(0, inherited);
        }
        // One built-in profile takes the place of the other.
        if all.iter().all(|(_, path)| path.is_none()) {
            all.retain(|&(tier, _)| tier == self.tier);
        }
        all
    }

    fn fit_peer(&mut self, peer: &Peer) -> Result<()> {
        if self.backend > peer.backend {
            let cause = format!(
                "needs the {} backend, and the container {} that it joins runs on {}",
                self.backend, peer.id, peer.backend
            );
            let fix = "Give the whole pod this tier, with its RuntimeClass or its annotation.";
            return Err(Error::refused(self.tier, cause, fix));
        }
        if self.backend < peer.backend {
            self.backend = peer.backend;
            self.backend_source = format!("the container {} that it joins", peer.id);
        }
        Ok(())
    }

    /// A guest gets all that arrives in its network, so it can't share that with the host's kernel.
    fn leave_network_alone(&self, joins: &Joins) -> Result<()> {
        match joins.namespaces.get(&NamespaceKind::Network) {
            Some(Owner::Container(peer))
                if !self.backend.can(&NATIVE_NETWORK) && peer.backend.can(&HOST_PROCESSES) =>
            {
                let cause = format!(
                    "runs in a microVM here, which would take all the traffic of the container {}",
                    peer.id
                );
                let fix = "Give it a network of its own, or run both in the microVM.";
                Err(Error::refused(self.tier, cause, fix))
            }
            _ => Ok(()),
        }
    }

    fn enter_guest(&mut self, peer: &Peer) -> Result<()> {
        let guest = peer.guest_owner.as_ref().unwrap_or(&peer.id);
        let first = self.guest_owner.get_or_insert_with(|| guest.clone());
        if first != guest {
            let cause = format!("can't join the namespaces of two guests, {first} and {guest}");
            return Err(Error::refused(
                self.tier,
                cause,
                "Join those of one container.",
            ));
        }
        Ok(())
    }
}
