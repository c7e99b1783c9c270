//! Stockade's RuntimeClasses and admission policy, in a file of manifests.

use base::error::{Context, Result, bail, ensure};
use policy::{BackendKind, Policy, Profile, Tier};

/// Nothing reads this by itself: it is for `kubectl apply`.
pub const DEFAULT_FILE: &str = "/etc/stockade/kubernetes.yaml";

const RUNTIME_CLASSES: &str = include_str!("../../integration/kubernetes/runtime-classes.yaml");
const ADMISSION_POLICY: &str = include_str!("../../integration/kubernetes/admission-policy.yaml");

/// An idle gateway with its keeper, and room for some connections.
const GATEWAY_MIB: u32 = 8;

const BEGIN: &str = "# Begin of what `stockade setup kubernetes` manages.";
const END: &str = "# End of what `stockade setup kubernetes` manages.";

/// Replaces the text between the two marker lines, or appends it. Other manifests stay as they are.
pub fn merge(existing: &str, policy: &Policy) -> Result<String> {
    let classes = policy.profiles.iter().map(|(name, it)| class(name, it));
    let (classes, admission) = (classes.collect::<Result<String>>()?, admission(policy));
    // The closing separator keeps whatever follows out of the last object.
    let block = format!("{BEGIN}\n---\n{RUNTIME_CLASSES}---\n{classes}{admission}---\n{END}");
    let marked = existing
        .split_once(BEGIN)
        .and_then(|(before, rest)| Some((before, rest.split_once(END)?.1)));
    match marked {
        Some((before, after)) => Ok(format!("{before}{block}{after}")),
        None if existing.contains(BEGIN) => bail!("the line \"{END}\" is missing"),
        None if existing.contains(END) => bail!("the line \"{BEGIN}\" is missing"),
        None if existing.is_empty() || existing.ends_with('\n') => {
            Ok(format!("{existing}{block}\n"))
        }
        None => Ok(format!("{existing}\n{block}\n")),
    }
}

/// A profile's class is that of its tier and backend, by another name. A gateway adds to its overhead.
fn class(name: &str, profile: &Profile) -> Result<String> {
    ensure!(
        name.len() <= 50,
        "the profile {name} has too long a name for a node's label: the most is 50"
    );
    let like = match (profile.tier, profile.guest.backend) {
        (Tier::Untrusted, Some(BackendKind::Microvm)) => "microvm",
        (tier, _) => tier.name(),
    };
    let handler = format!("handler: stockade-{like}\n");
    let mut classes = RUNTIME_CLASSES.split("---\n");
    let model = classes.find(|it| it.contains(&handler));
    let model = model.context("the tier has no class")?;
    let figure = |key| -> Option<u32> {
        let (_, rest) = model.split_once(key)?;
        rest.split(['M', 'm']).next()?.parse().ok()
    };
    let [mut memory, cpu] = ["memory: ", "cpu: "].map(|key| figure(key).unwrap_or(0));
    if !profile.rules.all_egress().is_open() {
        memory += GATEWAY_MIB;
    }
    let overhead = format!("overhead:\n  podFixed:\n    memory: {memory}Mi\n    cpu: {cpu}m\n");
    Ok(format!(
        "apiVersion: node.k8s.io/v1\nkind: RuntimeClass\nmetadata:\n  name: stockade-{name}\nhandler: stockade-{name}\n\
         {}scheduling:\n  nodeSelector:\n    dev.stockade.{name}: \"true\"\n---\n",
        if memory > 0 { &overhead } else { "" }
    ))
}

/// Adds each profile's class to the list of its tier, and to that of the relaxed ones if it is one.
fn admission(policy: &Policy) -> String {
    let mut text = ADMISSION_POLICY.to_owned();
    for (name, profile) in policy.profiles.iter().rev() {
        let relaxed = policy.relaxes_its_tier(profile).then_some("relaxed");
        for list in [profile.tier.name()].into_iter().chain(relaxed) {
            let start = format!("{{name: {list}, expression: \"[");
            text = text.replace(&start, &format!("{start}'stockade-{name}', "));
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    fn merge(existing: &str) -> Result<String> {
        super::merge(existing, &Policy::default())
    }

    #[test]
    fn an_old_block_is_replaced_and_the_manifests_around_it_stay() {
        let old = format!("kind: Namespace\n{BEGIN}\nkind: Stale\n{END}\nkind: Pod\n");
        let new = merge(&old).unwrap();
        let block = merge("").unwrap();
        assert_eq!(new, format!("kind: Namespace\n{block}kind: Pod\n"));
        assert_eq!(merge(&new).unwrap(), new);
    }

    #[test]
    fn the_block_is_appended_on_a_line_of_its_own() {
        let block = merge("").unwrap();
        assert_eq!(merge("kind: Pod").unwrap(), format!("kind: Pod\n{block}"));
    }

    #[test]
    fn a_block_that_lost_a_marker_is_an_error() {
        for (kept, lost) in [(BEGIN, END), (END, BEGIN)] {
            assert!(merge(kept).unwrap_err().to_string().contains(lost));
        }
    }
}
