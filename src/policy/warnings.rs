//! Where a container gets something other than its caller expects, and is started all the same.

use super::abilities::NOTIFY;
use super::volumes::{self, NOLOCK_ANNOTATION};
use super::{Decision, EGRESS_ANNOTATION, Facts, Owner, SECRETS_ANNOTATION, TIER_ANNOTATION};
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
    figures(a)
        .into_iter()
        .zip(figures(b))
        .filter_map(|((name, a), (_, b))| {
            let (a, b) = (a?, b?);
            (a.0 < b.0).then_some((name, a.1, b.1))
        })
}

/// The limits of `asked` that bind nothing, because the container is in another's guest.
pub(super) fn unenforced(decision: &Decision, asked: Binding) -> Vec<String> {
    let owner = decision.choice.guest_owner.as_deref().unwrap_or_default();
    let text = |(name, asked, shared)| {
        format!(
            "the limit on {name}, {asked}, is not enforced: all in the guest of {owner} share one of {shared}"
        )
    };
    lower(asked, decision.guest_limits.unwrap_or_default())
        .map(text)
        .collect()
}

/// A mistyped one would leave its author believing in a tier or a list.
pub(super) fn unknown_annotations(spec: &Spec) -> impl Iterator<Item = String> {
    let known = [
        TIER_ANNOTATION,
        EGRESS_ANNOTATION,
        SECRETS_ANNOTATION,
        NOLOCK_ANNOTATION,
    ];
    let ours = spec
        .annotations
        .keys()
        .filter(move |it| it.starts_with("dev.stockade.") && !known.contains(&it.as_str()));
    let unknown = ours.take(4).map(move |key| {
        format!(
            "the annotation {:?} means nothing to Stockade. {}",
            String::from_iter(key.chars().take(80)),
            suggest(key, &known)
        )
    });
    let is_mistyped = spec
        .annotation(NOLOCK_ANNOTATION)
        .is_some_and(|it| !["true", "false"].contains(&it));
    unknown.chain(
        is_mistyped.then(|| {
            format!("the annotation {NOLOCK_ANNOTATION} counts only with the value \"true\"")
        }),
    )
}

/// Without a placeholder, what a pod shares belongs to whichever of its containers came first.
pub(super) fn without_placeholder(
    decision: &Decision,
    spec: &Spec,
    facts: &Facts,
) -> Option<String> {
    let Some(Owner::Container(first)) = facts.joins.namespaces.get(&NamespaceKind::Network) else {
        return None;
    };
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

/// `asked` and `got` are the limits before and after the tier's caps.
pub(super) fn at_create(
    decision: &Decision,
    asked: Binding,
    got: Binding,
    facts: &Facts,
) -> Vec<String> {
    let tier = decision.choice.tier;
    let lowered = lower(got, asked).map(|(name, got, asked)| {
        format!("the limit on {name} is lowered from {asked} to {got}, the cap of tier {tier}")
    });
    let is_idle = decision
        .rules
        .as_ref()
        .is_some_and(|it| !it.owned_host_paths.is_empty() && !it.has_private_ids());
    let idle = is_idle.then(|| {
        "owned_host_paths has no effect without root_user = \"contain\" or private_ids".into()
    });
    let backend = decision.choice.backend;
    let unheard = (facts.notifies && !backend.can(&NOTIFY)).then(|| {
        format!(
            "tier {tier} {}, so nothing will say that the container is ready",
            backend.lack_of(&NOTIFY)
        )
    });
    let useless = decision.secrets.iter().flatten().filter(|it| it.grant.hosts.is_empty()).map(|it| format!("the secret {} works at no host: the policy lists none of those that were asked for", it.grant.name));
    lowered
        .chain(useless)
        .chain(unheard)
        .chain(idle)
        .chain(unenforced(decision, asked))
        .chain(volumes::warnings(&facts.rivals))
        .collect()
}
