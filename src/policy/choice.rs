//! Chooses the tier and the backend: the strictest that anyone entitled to ask has asked for.

use std::path::Path;

use super::abilities::NATIVE_NETWORK;
use super::{BackendKind, Joins, Peer, Policy, Profile, Rules, Tier};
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
        let named =
            Result::<Vec<BackendKind>>::from_iter(self.backends.iter().map(|it| it.parse()));
        let why = "can't run on the backend that --backend names";
        let named = named.or_else(|error| Tier::Untrusted.refuse(why, error))?;
        if self.name == "stockade-microvm" {
            let source = format!("the handler {}", self.name);
            return Ok(Some((BackendKind::Microvm, source)));
        }
        Ok(named.into_iter().max().map(|it| (it, "--backend".into())))
    }

    /// What follows `stockade-` in its name, unless that is the backend.
    fn suffix(&self) -> Option<&str> {
        let suffix = self.name.strip_prefix("stockade-")?;
        (suffix != "microvm").then_some(suffix)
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
        if let Some(name) = self.suffix()
            && !policy.profiles.contains_key(name)
        {
            let tier = Tier::named(name, "").map_err(|_| {
                let why = format!("is unknown (in the handler's name, {:?})", self.name);
                let mut known = vec!["trusted", "standard", "untrusted", "microvm"];
                known.extend(policy.profiles.keys().map(String::as_str));
                Error::refused(format_args!("{name:?}"), why, suggest(name, &known))
            })?;
            asked.push((tier, format!("the handler {}", self.name)));
        }
        asked.extend(self.backend()?.map(|(_, source)| (Tier::Untrusted, source)));
        Ok(asked)
    }
}

pub fn choose(policy: &Policy, handler: &Handler, spec: &Spec, joins: &Joins) -> Result<Choice> {
    let mut asked = handler.tiers(policy)?;
    let default = policy.node.default_profile.clone();
    let profile = handler.profile(policy)?;
    let profile = profile.or(default.filter(|_| asked.is_empty()));
    let settings = profile.as_ref().and_then(|name| policy.profiles.get(name));
    if let Some((name, settings)) = profile.as_ref().zip(settings) {
        asked.insert(0, (settings.tier, format!("the profile {name}")));
    }
    if asked.is_empty() {
        asked.push((policy.node.default_tier, "the policy's default_tier".into()));
    }
    asked.push((policy.node.minimum_tier, "the policy's minimum_tier".into()));
    let strictest = asked.iter().map(|(tier, _)| *tier).max();
    let operators = settings.map(|it| it.tier).or(strictest);
    if let Some(name) = spec.annotation(TIER_ANNOTATION) {
        let source = format!("the annotation {TIER_ANNOTATION}");
        asked.push((Tier::named(name, format_args!("in {source}"))?, source));
    }
    let peers = || joins.peers().chain(&joins.named_pod);
    asked.extend(peers().map(|it| (it.tier, format!("the container {} that it joins", it.id))));
    // Of equals, the first to ask is named.
    let strictest = asked.into_iter().rev().max_by_key(|(tier, _)| *tier);
    let (tier, tier_source) = strictest.unwrap_or((Tier::Untrusted, String::new()));

    // No flag takes a profile out of its microVM.
    let of_handler = handler.backend()?;
    let of_table = settings.map_or(&policy.guest, |it| &it.guest).backend;
    let profile_wins = settings.is_some_and(|it| it.tier == tier)
        && of_table > of_handler.as_ref().map(|(backend, _)| *backend);
    let (backend, backend_source) = match (tier, of_handler, of_table) {
        (Tier::Trusted | Tier::Standard, ..) => (BackendKind::Native, format!("tier {tier}")),
        (_, _, Some(backend)) if profile_wins => (backend, "the profile's backend".into()),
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
    peers().try_for_each(|peer| choice.fit_peer(peer))?;
    for peer in joins.peers().filter(|it| it.backend.is_guest()) {
        choice.enter_guest(peer)?;
    }
    choice.leave_network_alone(joins)?;
    Ok(choice)
}

impl Choice {
    /// The tiers whose rules hold, the container's own last.
    pub fn tiers(&self) -> impl Iterator<Item = Tier> + use<> {
        self.raised_from.into_iter().chain([self.tier])
    }

    /// The tables that bind it. `trusted` has none.
    pub fn tables<'a>(&self, policy: &'a Policy) -> Vec<&'a Rules> {
        Vec::from_iter(self.tiers().filter_map(|tier| self.table(policy, tier)))
    }

    /// The table that binds it as `tier`. Its profile takes the place of the table of that profile's tier.
    pub fn table<'a>(&self, policy: &'a Policy, tier: Tier) -> Option<&'a Rules> {
        match self.profile.as_ref().and_then(|it| policy.profiles.get(it)) {
            Some(profile) if profile.tier == tier => Some(&profile.rules),
            _ => policy.rules(tier),
        }
    }

    /// Its profile, unless that is of a tier from which it was raised.
    pub fn own_profile<'a>(&self, policy: &'a Policy) -> Option<(&'a String, &'a Profile)> {
        let named = policy.profiles.get_key_value(self.profile.as_ref()?);
        named.filter(|(_, profile)| profile.tier == self.tier)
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
            return self.tier.refuse(cause, fix);
        }
        if self.backend < peer.backend {
            self.backend = peer.backend;
            self.backend_source = format!("the container {} that it joins", peer.id);
        }
        Ok(())
    }

    /// A guest gets all that arrives in its network, so it can't share that with the host's kernel.
    fn leave_network_alone(&self, joins: &Joins) -> Result<()> {
        let owner = joins.container(NamespaceKind::Network);
        let would_lose = |it: &&Peer| !it.backend.is_guest() && !self.backend.can(&NATIVE_NETWORK);
        let Some(Peer { id, .. }) = owner.filter(would_lose) else {
            return Ok(());
        };
        let why = format!(
            "runs in a microVM here, which would take all the traffic of the container {id}"
        );
        let fix = "Give it a network of its own, or run both in the microVM.";
        self.tier.refuse(why, fix)
    }

    fn enter_guest(&mut self, peer: &Peer) -> Result<()> {
        let guest = peer.guest_owner.as_ref().unwrap_or(&peer.id);
        let first = self.guest_owner.get_or_insert_with(|| guest.clone());
        if first != guest {
            let cause = format!("can't join the namespaces of two guests, {first} and {guest}");
            return self.tier.refuse(cause, "Join those of one container.");
        }
        Ok(())
    }
}
