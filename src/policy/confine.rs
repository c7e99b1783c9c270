//! Applies a tier's rules to a bundle, an `exec` or an `update`.

use super::{
    BackendKind, Changes, Choice, Confined, Decision, Facts, LandlockRule, Policy, Rules,
    TIER_ANNOTATION, Tier, host_access, limits, mounts, process,
};
use crate::bundle::{NamespaceKind, Process, Resources, Spec};
use crate::error::{Error, Result};

/// The first Landlock version with the right to rename across folders.
const LANDLOCK_ABI: u32 = 2;

/// What the steps of confinement share: the rules, and the list of what they changed.
pub(super) struct Confiner<'a> {
    pub tier: Tier,
    pub rules: &'a Rules,
    pub policy_path: &'a std::path::Path,
    pub changes: &'a mut Changes,
}

impl Confiner<'_> {
    /// Records a change. `rule` completes the sentence "tier X ...".
    pub fn changed(&mut self, field: &str, change: impl std::fmt::Display, rule: &str) {
        self.changes
            .add(field, change, format_args!("tier {} {rule}", self.tier));
    }

    /// How to tell the operator to set a key of this tier.
    pub fn setting(&self, key: &str) -> String {
        format!(
            "{key} under [tiers.{}] in {}",
            self.tier,
            self.policy_path.display()
        )
    }
}

pub fn confine(mut spec: Spec, choice: Choice, policy: &Policy, facts: &Facts) -> Result<Confined> {
    let tier = choice.tier;
    let mut changes = Changes::default();
    let (mut landlock, mut adds_passwd_entry) = (false, false);
    if let Some(rules) = policy.rules(tier) {
        let confiner = &mut Confiner {
            tier,
            rules,
            policy_path: &policy.path,
            changes: &mut changes,
        };
        drop_annotations(confiner, &mut spec);
        mounts::remove_token(confiner, &mut spec);
        host_access::drop_console_rule(confiner, &mut spec, facts);
        host_access::refuse(confiner, &spec, facts)?;
        mounts::pin_sources(&mut spec, facts);
        mounts::deepen_read_only(confiner, &mut spec);
        if choice.backend.is_guest() && choice.sandbox.is_none() {
            limits::size_pod(confiner, &mut spec);
        }
        if choice.backend.is_guest() {
            drop_labels(confiner, &mut spec);
        }
        limits::confine(confiner, &mut spec.linux.resources, facts.parent_cpus)?;
        adds_passwd_entry = process::confine_init(confiner, &mut spec, facts)?;
        if spec.creates(NamespaceKind::Mount) {
            mounts::protect_root(confiner, &mut spec);
            mounts::hide_kernel_files(confiner, &mut spec);
        } else {
            confiner.changed(
                "mounts",
                "none made, nor a root",
                "runs it in the root of the container that it joins",
            );
        }
        landlock = needs_landlock(confiner, choice.backend, facts)?;
    }
    let decision = Decision {
        rules: policy.rules(tier).cloned(),
        relaxations: policy.relaxations(tier, choice.backend),
        choice,
        landlock,
        adds_passwd_entry,
        runsc: policy.runsc.clone(),
        microvm: policy.microvm.clone(),
        policy_path: policy.path.clone(),
        changes,
    };
    Ok(Confined { spec, decision })
}

impl Decision {
    /// Confines a process that is to run in the container made from `spec`.
    pub fn confine_exec(&self, spec: &Spec, exec: &mut Process) -> Result<Changes> {
        self.apply(|confiner| process::confine_exec(confiner, spec, exec))
    }

    /// Holds the changes that `update` asks for to the tier's caps.
    pub fn confine_update(&self, current: &Resources, update: &mut Resources) -> Result<Changes> {
        self.apply(|confiner| limits::confine_update(confiner, current, update))
    }

    fn apply(&self, step: impl FnOnce(&mut Confiner) -> Result<()>) -> Result<Changes> {
        let mut changes = Changes::default();
        if let Some(rules) = &self.rules {
            let (tier, policy_path) = (self.choice.tier, &self.policy_path);
            step(&mut Confiner {
                tier,
                rules,
                policy_path,
                changes: &mut changes,
            })?;
        }
        Ok(changes)
    }
}

fn drop_annotations(confiner: &mut Confiner, spec: &mut Spec) {
    let tier = confiner.tier;
    if let Some(asked) = spec
        .annotation(TIER_ANNOTATION)
        .filter(|&asked| asked != tier.name())
    {
        let change = format!("{TIER_ANNOTATION}={asked} ignored");
        confiner.changed("annotations", change, "can't be loosened by an annotation");
    }
    spec.annotations.retain(|key, _| {
        let rule = if key.starts_with("org.systemd.property.") {
            "takes no systemd properties, which could lift its limits"
        } else if key.starts_with("dev.gvisor.") {
            "takes no gVisor options, which could open its sandbox"
        } else {
            return true;
        };
        confiner.changed("annotations", format_args!("{key} removed"), rule);
        false
    });
}

fn drop_labels(confiner: &mut Confiner, spec: &mut Spec) {
    let mut labels = vec![("linux.mountLabel", &mut spec.linux.mount_label)];
    if let Some(process) = &mut spec.process {
        labels.push(("process.apparmorProfile", &mut process.apparmor_profile));
        labels.push(("process.selinuxLabel", &mut process.selinux_label));
    }
    for (field, label) in labels.into_iter().filter(|(_, label)| !label.is_empty()) {
        let change = format!("{} removed", std::mem::take(label));
        confiner.changed(
            field,
            change,
            "runs on a kernel without the host's policies",
        );
    }
}

fn needs_landlock(confiner: &Confiner, backend: BackendKind, facts: &Facts) -> Result<bool> {
    let abi = facts.landlock_abi;
    match confiner.rules.landlock {
        // gVisor has no Landlock, and runsc can't run under it because it mounts and pivots.
        _ if backend == BackendKind::Runsc => Ok(false),
        LandlockRule::Off => Ok(false),
        _ if abi >= LANDLOCK_ABI => Ok(true),
        LandlockRule::IfAvailable => Ok(false),
        LandlockRule::Required => {
            let has = if abi == 0 {
                "has none".into()
            } else {
                format!("has only ABI {abi}")
            };
            let cause = format!("needs Landlock ABI {LANDLOCK_ABI}, and this kernel {has}");
            let setting = confiner.setting("landlock = \"if-available\"");
            let fix = format!("Boot Linux 5.19 or newer with landlock in lsm=, or set {setting}.");
            Err(Error::refused(confiner.tier, cause, fix))
        }
    }
}
