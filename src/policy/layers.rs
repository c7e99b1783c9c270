//! The confinement that a spec has no field for: Landlock and the seccomp filter.

use super::abilities::{LANDLOCK, SECCOMP_LOG};
use super::{
    BackendKind, Confined, Confiner, Decision, Facts, LandlockRule, Layers, Policy, Rules, Tier,
    mounts,
};
use base::error::{Context, Result};
use bundle::Spec;
use seccomp::{Filter, Profile};

/// The first Landlock version with the right to rename across folders.
const LANDLOCK_ABI: u32 = 2;

/// Where each seccomp profile that was merged into a filter came from, and those profiles.
pub type Profiles = (Vec<String>, Vec<Profile>);

impl Rules {
    /// Whether a workload on `backend` must have Landlock, on a kernel with this version of it.
    pub fn demands_landlock(&self, backend: BackendKind, abi: u32) -> bool {
        let is_demanded = match self.landlock {
            LandlockRule::Required => true,
            LandlockRule::IfAvailable => abi >= LANDLOCK_ABI,
            LandlockRule::Off => false,
        };
        is_demanded && backend.can(&LANDLOCK)
    }
}

pub(super) fn require_landlock(
    confiner: &mut Confiner,
    spec: &mut Spec,
    facts: &Facts,
) -> Result<()> {
    let backend = confiner.decision.choice.backend;
    let (has, kernel) = match facts.landlock_abi {
        abi if !confiner.rules.demands_landlock(backend, abi) => return Ok(()),
        LANDLOCK_ABI.. => {
            mounts::add_queues(confiner, spec);
            return Ok(());
        }
        0 => ("has none".into(), "with landlock in lsm="),
        abi => (
            format!("has only ABI {abi}"),
            "(on Ubuntu 22.04: apt install linux-generic-hwe-22.04, and reboot)",
        ),
    };
    let why = format!("needs Landlock ABI {LANDLOCK_ABI}, and this kernel {has}");
    let setting = confiner.setting("landlock = \"if-available\"");
    let fix =
        format!("Boot Linux 5.19 or newer {kernel}, or to run without Landlock set {setting}.");
    confiner.refuse(why, fix)
}

/// The last step. It merges the bundle's seccomp profile and the tier's into one filter.
pub(super) fn add(
    mut spec: Spec,
    mut decision: Decision,
    policy: &Policy,
    facts: &Facts,
) -> Result<(Confined, Profiles)> {
    let mut named = Vec::new();
    if let Some(profile) = spec.linux.seccomp.take().filter(|it| !it.is_empty()) {
        let profile = Profile::from_spec(&profile).context("linux.seccomp")?;
        named.push(("the bundle".into(), profile));
    }
    for of_tier in decision.choice.seccomp_profiles(policy) {
        named.push(match of_tier {
            (_, Some(path)) => {
                let profile = facts.operators_profiles.get(path);
                let profile = profile.context("seccomp_profile was not read")?;
                (path.display().to_string(), profile.clone())
            }
            (Tier::Untrusted, None) => ("seccomp/untrusted.json".into(), Profile::untrusted()?),
            (_, None) => ("seccomp/standard.json".into(), Profile::standard()?),
        });
    }
    if decision.ids.forbids_set_id {
        named.push(("seccomp/no-set-id.json".into(), Profile::no_set_id()?));
    }
    let (names, profiles): Profiles = named.into_iter().unzip();
    let compiled = (!profiles.is_empty()).then(|| Filter::compile(&profiles));
    let mut filter = compiled.transpose()?;
    let backend = decision.choice.backend;
    if !backend.can(&SECCOMP_LOG) && filter.as_mut().is_some_and(Filter::stop_logging) {
        let rule = backend.lack_of(&SECCOMP_LOG);
        decision.changed("linux.seccomp", "logging removed", &rule);
    }
    let rules = decision.rules.as_ref();
    let layers = Layers {
        landlock: rules.is_some_and(|it| it.demands_landlock(backend, facts.landlock_abi)),
        filter,
        strict: rules.is_some() || !facts.named_paths.is_empty(),
    };
    let confined = Confined::new(spec, decision, layers, facts.is_rootless);
    Ok((confined, (names, profiles)))
}
