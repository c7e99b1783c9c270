//! Where a container gets something other than its caller expects, and is started all the same.

use super::abilities::NOTIFY;
use super::volumes::{self, NOLOCK_ANNOTATION};
use super::{Decision, EGRESS_ANNOTATION, Facts, Policy, TIER_ANNOTATION, local, secrets};
use base::input::suggest;
use base::units::show_size;
use bundle::{Binding, NamespaceKind, Spec};

/// Each limit that is set, with its name and its words.
fn figures(limits: Binding) -> [(&'static str, Option<(f64, String)>); 3] {
    [
        ("pids", limits.pids.map(|it| (it as f64, it.to_string()))),
        ("memory", limits.memory.map(|it| (it as f64, show_size(it)))),
        ("cpus", limits.cpus.map(|it| (it, it.to_string()))),
    ]
}

/// The name and both figures of each limit that is lower in `a` than in `b`.
fn lower(a: Binding, b: Binding) -> impl Iterator<Item = (&'static str, String, String)> {
    let pairs = std::iter::zip(figures(a), figures(b));
    pairs.filter_map(|((name, a), (_, b))| {
        let (a, b) = (a?, b?);
        (a.0 < b.0).then_some((name, a.1, b.1))
    })
}

/// The limits of `asked` that bind nothing, because the container is in another's guest.
pub(super) fn unenforced(decision: &Decision, asked: Binding) -> Vec<String> {
    let owner = decision.choice.guest_owner.as_deref().unwrap_or_default();
    let sharing = format!("all in the guest of {owner} share one of");
    let text = |(name, asked, shared)| {
        format!("the limit on {name}, {asked}, is not enforced: {sharing} {shared}")
    };
    let shared = decision.guest_limits.unwrap_or_default();
    let unwatched = Binding {
        memory: None,
        ..asked
    };
    lower(unwatched, shared).map(text).collect()
}

/// A mistyped annotation would leave its author believing in a tier or a list.
fn unknown_annotations(spec: &Spec) -> Vec<String> {
    let known = [
        TIER_ANNOTATION,
        EGRESS_ANNOTATION,
        secrets::SECRETS_ANNOTATION,
        NOLOCK_ANNOTATION,
    ];
    let is_unknown =
        |key: &&String| key.starts_with("dev.stockade.") && !known.contains(&key.as_str());
    let mut found = Vec::new();
    for key in spec.annotations.keys().filter(is_unknown).take(4) {
        let shown = String::from_iter(key.chars().take(80));
        let fix = suggest(key, &known);
        found.push(format!(
            "the annotation {shown:?} means nothing to Stockade. {fix}"
        ));
    }
    let nolock = spec.annotation(NOLOCK_ANNOTATION);
    if !matches!(nolock, None | Some("true" | "false")) {
        found.push(format!(
            "the annotation {NOLOCK_ANNOTATION} counts only with the value \"true\""
        ));
    }
    found
}

/// Without a placeholder, what a pod shares belongs to whichever of its containers came first.
fn without_placeholder(decision: &Decision, spec: &Spec, facts: &Facts) -> Option<String> {
    let first = facts.joins.container(NamespaceKind::Network)?;
    let lost = match (&decision.choice.guest_owner, &decision.egress) {
        _ if spec.pinned_pod().is_none() || facts.joins.named_pod.is_some() => return None,
        (Some(owner), _) => format!("ends when {owner} does"),
        (None, Some(_)) => format!("may lose its network when {} ends", first.id),
        (None, None) => return None,
    };
    Some(format!(
        "its pod has no infra container, so it {lost}. `stockade setup crio --write` has CRI-O keep one"
    ))
}

/// `asked` are the limits before the tier's caps, and `spec` is the confined one.
pub(super) fn at_create(
    decision: &Decision,
    asked: Binding,
    spec: &Spec,
    policy: &Policy,
    facts: &Facts,
) -> Vec<String> {
    let (tier, backend) = (decision.choice.tier, decision.choice.backend);
    let lowered = lower(spec.linux.resources.binding(), asked).map(|(name, got, asked)| {
        format!("the limit on {name} is lowered from {asked} to {got}, the cap of tier {tier}")
    });
    let mut found = Vec::from_iter(lowered);
    let hidden = decision.secrets.as_deref().unwrap_or_default();
    for secret in hidden.iter().filter(|it| it.grant.hosts.is_empty()) {
        let name = &secret.grant.name;
        found.push(format!(
            "the secret {name} works at no host: the policy lists none of those that were asked for"
        ));
    }
    if facts.notifies && !backend.can(&NOTIFY) {
        let lack = backend.lack_of(&NOTIFY);
        found.push(format!(
            "tier {tier} {lack}, so nothing will say that the container is ready"
        ));
    }
    let rules = decision.rules.as_ref();
    if rules.is_some_and(|it| !it.owned_host_paths.is_empty() && !it.has_private_ids()) {
        let idle = "owned_host_paths has no effect without root_user = \"contain\" or private_ids";
        found.push(idle.into());
    }
    found.extend(unenforced(decision, asked));
    found.extend(volumes::warnings(&facts.rivals));
    found.extend(unknown_annotations(spec));
    found.extend(without_placeholder(decision, spec, facts));
    found.extend(secrets::in_sight(policy, spec, hidden));
    found.extend(local::lost_resolvers(decision.local.as_ref(), facts));
    found
}
