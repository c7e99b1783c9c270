//! Stockade's RuntimeClasses and admission policy, in a file of manifests.

use base::error::{Context, Result, bail, ensure};
use policy::{BackendKind, Policy, Tier};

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
    // The closing separator keeps whatever follows out of the last object.
    let block = format!(
        "{BEGIN}\n---\n{RUNTIME_CLASSES}---\n{}{}---\n{END}",
        classes(policy)?,
        admission(policy)
    );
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
fn classes(policy: &Policy) -> Result<String> {
    let class = |(name, profile): (&String, &policy::Profile)| {
        ensure!(
            name.len() <= 50,
            "the profile {name} has too long a name for a node's label: the most is 50"
        );
        let is_microvm =
            profile.tier == Tier::Untrusted && profile.guest.backend == Some(BackendKind::Microvm);
        let like = if is_microvm {
            "microvm"
        } else {
            profile.tier.name()
        };
        let model = RUNTIME_CLASSES
            .split("---\n")
            .find(|it| it.contains(&format!("handler: stockade-{like}\n")));
        let model = model.context("the tier has no class")?;
        let figure = |key| {
            model
                .split_once(key)
                .and_then(|(_, rest)| rest.split(['M', 'm']).next()?.parse().ok())
                .unwrap_or(0u32)
        };
        let memory = figure("memory: ")
            + if profile.rules.all_egress().is_open() {
                0
            } else {
                GATEWAY_MIB
            };
        let overhead = format!(
            "overhead:\n  podFixed:\n    memory: {memory}Mi\n    cpu: {}m\n",
            figure("cpu: ")
        );
        Ok(format!(
            "apiVersion: node.k8s.io/v1\nkind: RuntimeClass\nmetadata:\n  name: stockade-{name}\nhandler: stockade-{name}\n\
             {}scheduling:\n  nodeSelector:\n    dev.stockade.{name}: \"true\"\n---\n",
            if memory > 0 { &overhead } else { "" }
        ))
    };
    policy.profiles.iter().map(class).collect()
}

/// Adds each profile's class to the list of its tier, and to that of the relaxed ones if it is one.
fn admission(policy: &Policy) -> String {
    let mut text = ADMISSION_POLICY.to_owned();
    for (name, profile) in policy.profiles.iter().rev() {
        for list in [profile.tier.name()]
            .into_iter()
            .chain(policy.relaxes_its_tier(profile).then_some("relaxed"))
        {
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
