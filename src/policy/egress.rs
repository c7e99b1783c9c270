//! The egress rules that bind one container: the tier's, and whatever narrows them.

use super::abilities::HOST_PROCESSES;
use super::confiner::Confiner;
use super::{Choice, Facts, Filtered, GatewaySettings, Reach, Rules, Tier, mounts};
use base::error::{Error, Result};
use bundle::Spec;
use egress::dns::RESOLV_CONF;
use egress::{Egress, Rule};

pub const EGRESS_ANNOTATION: &str = "dev.stockade.egress";

/// On the host's kernel, each of these could change the filter or send past it.
const WAYS_AROUND: [&str; 3] = ["CAP_NET_ADMIN", "CAP_NET_RAW", "CAP_SYS_ADMIN"];

impl Rules {
    /// A capability that it keeps, and that no filter would hold.
    pub fn way_around_filter(&self, choice: &Choice) -> Option<&String> {
        let kept = self
            .keep_capabilities
            .iter()
            .find(|it| WAYS_AROUND.contains(&it.as_str()));
        kept.filter(|_| choice.backend.can(&HOST_PROCESSES))
    }

    pub fn all_egress(&self) -> Egress {
        Egress {
            lists: self.egress.clone(),
            deny: self.egress_deny.clone(),
            private_ranges: self.private_ranges.clone(),
        }
    }
}

/// Nobody who asks for a list may be left to believe that they have one.
pub(super) fn refuse_in_trusted(choice: &Choice, spec: &Spec, facts: &Facts) -> Result<()> {
    let asker = match (&facts.reach, spec.annotation(EGRESS_ANNOTATION)) {
        _ if choice.tier > Tier::Trusted => return Ok(()),
        (_, Some(_)) => format!("the annotation {EGRESS_ANNOTATION}"),
        (Reach::Only(_), _) => "--allow".into(),
        _ => return Ok(()),
    };
    let why = format!("can't enforce an egress list, and {asker} gives one");
    Err(Error::refused(
        choice.tier,
        why,
        "Use the standard or the untrusted tier.",
    ))
}

/// `None` leaves the network as it is: the engine's, or a sandbox's loopback.
pub(super) fn confine(
    confiner: &mut Confiner,
    choice: &Choice,
    spec: &mut Spec,
    facts: &Facts,
    gateway: &GatewaySettings,
) -> Result<Option<Filtered>> {
    let (tier, mut rules) = (confiner.tier, confiner.rules.all_egress());
    match &facts.reach {
        Reach::Engine => {}
        Reach::Profile if !rules.lists.is_empty() => {}
        Reach::Profile | Reach::Loopback => return Ok(None),
        Reach::Only(asked) => {
            if let Some(rule) = asked.iter().find(|it| !rules.grants(it)) {
                let why = format!("reaches {rules}, and --allow asks for {rule}");
                return Err(Error::refused(
                    tier,
                    why,
                    format!("Leave it out, or change {}.", confiner.setting("egress")),
                ));
            }
            rules.lists.push(asked.clone());
        }
    }
    if let Some(text) = spec.annotation(EGRESS_ANNOTATION) {
        let asked = annotated(text).map_err(|error| {
            let why = format!(
                "can't read the annotation {EGRESS_ANNOTATION}: {}",
                error.to_string().trim_end_matches('.')
            );
            Error::refused(tier, why, "It takes rules with commas between them.")
        })?;
        for rule in asked.iter().filter(|it| !rules.grants(it)) {
            let change =
                format!("{EGRESS_ANNOTATION}: {rule} holds only as far as the policy allows it");
            confiner.changed("annotations", change, "can't be loosened by an annotation");
        }
        rules.lists.push(asked);
    }
    if rules.is_open() {
        return Ok(None);
    }
    if let Some(kept) = confiner.rules.way_around_filter(choice) {
        let why = format!("can't hold a workload that keeps {kept} to an egress list");
        let fix = format!(
            "Take it out of {}, or use the untrusted tier.",
            confiner.setting("keep_capabilities")
        );
        return Err(Error::refused(tier, why, fix));
    }
    let from_node = facts.reach != Reach::Engine;
    if from_node {
        mounts::cover(
            confiner,
            spec,
            facts,
            RESOLV_CONF,
            "has its gateway answer for names",
        )?;
    }
    Ok(Some(Filtered {
        rules,
        gateway: gateway.clone(),
        from_node,
    }))
}

fn annotated(text: &str) -> Result<Vec<Rule>> {
    egress::list(
        text.split(',')
            .filter(|it| text.trim() != "none" && !it.trim().is_empty()),
    )
}
