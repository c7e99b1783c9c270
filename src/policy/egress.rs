//! The egress rules that bind one container: the tier's, and whatever narrows them.

use super::{Choice, Confiner, Facts, Filtered, GatewaySettings, Reach, Rules, Tier, mounts};
use base::error::Result;
use bundle::Spec;
use egress::Egress;
use egress::dns::RESOLV_CONF;

pub const EGRESS_ANNOTATION: &str = "dev.stockade.egress";

/// On the host's kernel, each of these could change the filter or send past it.
const WAYS_AROUND: [&str; 3] = ["CAP_NET_ADMIN", "CAP_NET_RAW", "CAP_SYS_ADMIN"];

impl Rules {
    /// A capability that it keeps, and that no filter would hold.
    pub fn way_around_filter(&self, choice: &Choice) -> Option<&String> {
        let mut kept = self.keep_capabilities.iter();
        kept.find(|it| !choice.backend.is_guest() && WAYS_AROUND.contains(&it.as_str()))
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
pub(super) fn refuse_in_trusted(spec: &Spec, facts: &Facts) -> Result<()> {
    let asker = match (&facts.reach, spec.annotation(EGRESS_ANNOTATION)) {
        (_, Some(_)) => format!("the annotation {EGRESS_ANNOTATION}"),
        (Reach::Only(_), _) => "--allow".into(),
        _ => return Ok(()),
    };
    let why = format!("can't enforce an egress list, and {asker} gives one");
    Tier::Trusted.refuse(why, "Use the standard or the untrusted tier.")
}

/// Deciding on no list leaves the network as it is: the engine's, or a sandbox's loopback.
pub(super) fn confine(
    confiner: &mut Confiner,
    spec: &mut Spec,
    facts: &Facts,
    gateway: &GatewaySettings,
) -> Result<()> {
    let (tier, mut rules) = (confiner.tier, confiner.rules.all_egress());
    match &facts.reach {
        Reach::Engine => {}
        Reach::Profile if !rules.lists.is_empty() => {}
        Reach::Profile | Reach::Loopback => return Ok(()),
        Reach::Only(asked) => {
            if let Some(rule) = asked.iter().find(|it| !rules.grants(it)) {
                let why = format!("reaches {rules}, and --allow asks for {rule}");
                let fix = format!("Leave it out, or change {}.", confiner.setting("egress"));
                return tier.refuse(why, fix);
            }
            rules.lists.push(asked.clone());
        }
    }
    if let Some(text) = spec.annotation(EGRESS_ANNOTATION) {
        let is_rule = |it: &&str| text.trim() != "none" && !it.trim().is_empty();
        let asked = egress::list(text.split(',').filter(is_rule)).or_else(|error| {
            let problem = error.to_string();
            let problem = problem.trim_end_matches('.');
            let why = format!("can't read the annotation {EGRESS_ANNOTATION}: {problem}");
            tier.refuse(why, "It takes rules with commas between them.")
        })?;
        for rule in asked.iter().filter(|it| !rules.grants(it)) {
            let change =
                format!("{EGRESS_ANNOTATION}: {rule} holds only as far as the policy allows it");
            confiner.changed("annotations", change, "can't be loosened by an annotation");
        }
        rules.lists.push(asked);
    }
    if rules.is_open() {
        return Ok(());
    }
    if let Some(kept) = confiner.rules.way_around_filter(&confiner.decision.choice) {
        let why = format!("can't hold a workload that keeps {kept} to an egress list");
        let setting = confiner.setting("keep_capabilities");
        let fix = format!("Take it out of {setting}, or use the untrusted tier.");
        return tier.refuse(why, fix);
    }
    let from_node = facts.reach != Reach::Engine;
    if from_node {
        let rule = "has its gateway answer for names";
        mounts::cover(confiner, spec, facts, RESOLV_CONF, rule)?;
    }
    confiner.decision.egress = Some(Filtered {
        rules,
        gateway: gateway.clone(),
        from_node,
    });
    Ok(())
}
