//! Applies a tier's rules to a bundle, an `exec` or an `update`. Nothing else makes or changes a
//! [`Confined`], and each step here records what it changes.

use super::abilities::{
    self, HOST_PROCESSES, LANDLOCK, NOTIFY, OWN_LIMITS, Otherwise, SECCOMP_AGENT, SECCOMP_LOG,
    USER_NAMESPACE,
};
use super::confiner::Confiner;
use super::decision::{Changes, Confined, Decision, Ids, Layers};
use super::{
    BackendKind, Choice, Facts, LandlockRule, Policy, Rival, Rules, TIER_ANNOTATION, Tier, egress,
    host_access, ids, limits, local, mounts, process, raise, secrets, volumes, warnings,
};
use base::error::{Context, Error, Result};
use bundle::{Binding, IdMapping, NamespaceKind, Process, Resources, Seccomp, Spec};
use seccomp::{Filter, Profile};

/// The first Landlock version with the right to rename across folders.
const LANDLOCK_ABI: u32 = 2;

/// The seccomp profiles that were merged into a filter, and where each came from.
pub type Profiles = (Vec<String>, Vec<Profile>);

pub fn confine(
    mut spec: Spec,
    choice: Choice,
    policy: &Policy,
    facts: &Facts,
) -> Result<(Confined, Profiles)> {
    egress::refuse_in_trusted(&choice, &spec, facts)?;
    secrets::refuse_in_trusted(&choice, &spec, facts)?;
    let rules = raise::rules(policy, &choice, facts)?;
    let mut decision = Decision {
        relaxations: policy.relaxations(
            rules.as_ref(),
            choice.profile.as_deref(),
            choice.tier,
            choice.backend,
        ),
        rules,
        guest_limits: facts
            .guest_limits
            .filter(|_| !choice.backend.can(&OWN_LIMITS)),
        warnings: Vec::new(),
        choice,
        adds_passwd_entry: false,
        egress: None,
        local: None,
        secrets: None,
        ids: Ids::default(),
        runsc: policy.runsc.clone(),
        microvm: policy.microvm.clone(),
        policy_path: policy.path.clone(),
        changes: Changes::default(),
    };
    let (asked, mut egress, mut ids) = (spec.linux.resources.binding(), None, Ids::default());
    let mut landlock = false;
    let mut adds_passwd_entry = false;
    let mut secrets = None;
    let choice = &decision.choice;
    let mut local = None;
    decision.changes = decision.apply(|confiner| {
        let spec = &mut spec;
        let hidden = secrets::conceal(confiner, spec, facts)?;
        drop_annotations(confiner, spec);
        mounts::remove_token(confiner, spec);
        host_access::drop_console_rule(confiner, spec, facts);
        host_access::refuse(confiner, spec, facts)?;
        volumes::admit(confiner, &facts.rivals)?;
        mounts::pin_sources(confiner, spec, facts);
        mounts::deepen_read_only(confiner, spec);
        if !choice.backend.can(&HOST_PROCESSES) && choice.guest_owner.is_none() {
            limits::size_pod(confiner, spec);
        }
        fit_backend(confiner, choice.backend, spec);
        limits::confine(confiner, &mut spec.linux.resources, facts.parent_cpus)?;
        ids = ids::lease(confiner, choice, spec, facts, policy.node.host_id_range)?;
        let has_new_user = process::confine_init(confiner, spec, facts)?;
        limits::fit_guest(confiner, decision.guest_limits.unwrap_or_default())?;
        if spec.creates(NamespaceKind::Mount) {
            facts
                .disk
                .iter()
                .for_each(|it| confiner.changed("root.path", it, "bounds what a sandbox writes"));
            mounts::protect_root(confiner, spec);
            mounts::hide_kernel_files(confiner, spec);
        } else {
            let rule = "runs it in the root of the container that it joins";
            confiner.changed("mounts", "none made, nor a root", rule);
        }
        adds_passwd_entry = mounts::name_user(confiner, spec, facts, has_new_user)?;
        egress = egress::confine(confiner, choice, spec, facts, &policy.gateway)?;
        local = local::confine(confiner, facts, &policy.gateway, egress.is_some())?;
        secrets = secrets::admit(confiner, spec, facts, egress.as_ref(), hidden)?;
        landlock = needs_landlock(confiner, choice.backend, facts)?;
        if landlock {
            mounts::add_queues(confiner, spec);
        }
        Ok(())
    })?;
    if decision.rules.is_none() && facts.has_named_paths {
        mounts::resolve_sources(&mut spec, facts, |_, _, _| ());
    }
    if facts.notifies && choice.backend.can(&NOTIFY) {
        mounts::add_notify_socket(&mut decision.changes, &mut spec, facts)?;
    }
    ids::show_binds(
        &mut ids,
        &mut decision.changes,
        &decision.choice,
        decision.rules.as_ref(),
        &spec,
        facts,
    )?;
    (decision.adds_passwd_entry, decision.egress, decision.ids) = (adds_passwd_entry, egress, ids);
    (decision.secrets, decision.local) = (secrets, local);
    if facts.is_rootless && decision.choice.backend == BackendKind::Runsc {
        decision.relaxations.push(abilities::ROOTLESS_GVISOR.into());
    }
    decision.warnings =
        warnings::at_create(&decision, asked, spec.linux.resources.binding(), facts);
    decision
        .warnings
        .extend(warnings::unknown_annotations(&spec));
    decision
        .warnings
        .extend(warnings::without_placeholder(&decision, &spec, facts));
    let shown = secrets::in_sight(
        policy,
        &spec,
        decision.secrets.as_deref().unwrap_or_default(),
    );
    decision.warnings.extend(shown);
    let lost = local::lost_resolvers(decision.local.as_ref(), facts);
    decision.warnings.extend(lost);
    let (names, profiles) = profiles(spec.linux.seccomp.take(), &decision, policy, facts)?;
    let mut filter = (!profiles.is_empty())
        .then(|| Filter::compile(&profiles))
        .transpose()?;
    let Choice { tier, backend, .. } = decision.choice;
    if !backend.can(&SECCOMP_LOG) && filter.as_mut().is_some_and(Filter::stop_logging) {
        let reason = format_args!("tier {tier} {}", backend.lack_of(&SECCOMP_LOG));
        decision
            .changes
            .add("linux.seccomp", "logging removed", reason);
    }
    let layers = Layers {
        landlock,
        filter,
        strict: decision.rules.is_some() || facts.has_named_paths,
    };
    Ok((
        Confined {
            spec,
            decision,
            layers,
        },
        (names, profiles),
    ))
}

impl Confined {
    /// Refuses what the backend can't run.
    pub fn admit(&self) -> Result<()> {
        let Choice { tier, backend, .. } = self.decision.choice;
        if self.layers.filter.as_ref().is_some_and(Filter::notifies) {
            backend.require(&SECCOMP_AGENT, tier)?;
        }
        abilities::ALL
            .iter()
            .try_for_each(|ability| match ability.otherwise {
                // There the namespace is the monitor's, and only stands for the root that an ordinary user lacks.
                Otherwise::Refuse(_)
                    if ability.what == USER_NAMESPACE.what && self.is_rootless_guest() =>
                {
                    Ok(())
                }
                Otherwise::Refuse(asks) if asks(&self.spec) => backend.require(ability, tier),
                _ => Ok(()),
            })
    }

    pub fn is_rootless_guest(&self) -> bool {
        let (linux, is_one) = (&self.spec.linux, |it: &[IdMapping]| {
            matches!(
                it,
                [IdMapping {
                    container_id: 0,
                    size: 1,
                    ..
                }]
            )
        });
        self.decision
            .relaxations
            .iter()
            .any(|it| it == abilities::ROOTLESS_GVISOR)
            && self.spec.creates(NamespaceKind::User)
            && is_one(&linux.uid_mappings)
            && is_one(&linux.gid_mappings)
    }

    /// The container with one more process in the place of its first, and only that one's changes.
    pub fn exec(&self, mut process: Process) -> Result<Self> {
        secrets::confine_exec(self, &mut process)?;
        let mut exec = self.clone();
        exec.spec.process = Some(process.clone());
        exec.decision.changes = self.decision.apply(|confiner| {
            process::confine_exec(confiner, &self.spec, &mut process)?;
            exec.spec.process = Some(process);
            fit_backend(confiner, self.decision.choice.backend, &mut exec.spec);
            Ok(())
        })?;
        Ok(exec)
    }

    /// Holds `update` to the tier's caps. Returns the container as it is afterwards, and what was held.
    pub fn update(&self, update: &mut Resources) -> Result<(Self, Changes)> {
        // The rules for devices were judged at `create`, and Kubernetes sends "deny all" with a resize.
        update.devices.clear();
        let current = &self.spec.linux.resources;
        let held = self
            .decision
            .apply(|it| limits::confine_update(it, current, update))?;
        let mut after = self.clone();
        after.spec.linux.resources.merge(update);
        after.decision.warnings = warnings::unenforced(&self.decision, update.binding());
        Ok((after, held))
    }

    /// Refuses new limits for the guest that it shares, if they are above its own tier's caps.
    pub fn admit_guest(&self, limits: Binding) -> Result<()> {
        self.decision
            .apply(|it| limits::fit_guest(it, limits))
            .map(drop)
    }

    /// Refuses it for the writers of its volumes that have come since it was decided.
    pub fn admit_beside(&self, rivals: &[Rival]) -> Result<()> {
        self.decision
            .apply(|it| volumes::admit(it, rivals))
            .map(drop)
    }

    /// Takes note of the lease that it was given.
    pub fn follow_lease(&mut self, first: u32) {
        self.decision.ids.first = Some(first);
    }

    /// Takes note of the limits that the owner of its guest has now.
    pub fn follow_guest(&mut self, limits: Binding) {
        self.decision.guest_limits = Some(limits);
    }
}

impl Decision {
    /// `trusted` has no rules, and takes no step.
    fn apply(&self, steps: impl FnOnce(&mut Confiner) -> Result<()>) -> Result<Changes> {
        let Some(rules) = &self.rules else {
            return Ok(Changes::default());
        };
        let mut confiner = Confiner {
            tier: self.choice.tier,
            raised_from: self.choice.raised_from,
            profile: self.choice.profile.as_deref(),
            rules,
            policy_path: &self.policy_path,
            is_leased: self.ids.is_leased(),
            changes: Changes::default(),
        };
        steps(&mut confiner).map(|()| confiner.changes)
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
            "takes no gVisor options, which could open its guest"
        } else {
            return true;
        };
        confiner.changed("annotations", format_args!("{key} removed"), rule);
        false
    });
}

fn fit_backend(confiner: &mut Confiner, backend: BackendKind, spec: &mut Spec) {
    for ability in abilities::ALL.iter().filter(|it| !backend.can(it)) {
        if let Otherwise::Remove(field, take) = ability.otherwise
            && let Some(taken) = take(spec).filter(|taken| !taken.is_empty())
        {
            confiner.changed(
                field,
                format_args!("{taken} removed"),
                &backend.lack_of(ability),
            );
        }
    }
}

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

fn needs_landlock(confiner: &Confiner, backend: BackendKind, facts: &Facts) -> Result<bool> {
    let is_demanded = confiner.rules.demands_landlock(backend, facts.landlock_abi);
    let (has, kernel) = match facts.landlock_abi {
        abi if !is_demanded || abi >= LANDLOCK_ABI => return Ok(is_demanded),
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
    Err(Error::refused(confiner.tier, why, fix))
}

fn profiles(
    of_bundle: Option<Seccomp>,
    decision: &Decision,
    policy: &Policy,
    facts: &Facts,
) -> Result<Profiles> {
    let (choice, mut profiles) = (&decision.choice, Vec::new());
    if let Some(profile) = of_bundle.filter(|profile| !profile.is_empty()) {
        let profile = Profile::from_spec(&profile).context("linux.seccomp")?;
        profiles.push(("the bundle".into(), profile));
    }
    for of_tier in choice.seccomp_profiles(policy) {
        profiles.push(match of_tier {
            (_, Some(path)) => {
                let profile = facts.operators_profiles.get(path).cloned();
                (
                    path.display().to_string(),
                    profile.context("seccomp_profile was not read")?,
                )
            }
            (Tier::Untrusted, None) => ("seccomp/untrusted.json".into(), Profile::untrusted()?),
            (_, None) => ("seccomp/standard.json".into(), Profile::standard()?),
        });
    }
    if decision.ids.forbids_set_id {
        profiles.push(("seccomp/no-set-id.json".into(), Profile::no_set_id()?));
    }
    Ok(profiles.into_iter().unzip())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{DEFAULT_PATH, Handler, choose};
    use bundle::Namespace;
    use bundle::NamespaceKind::{Ipc, Mount, Network, Pid, Uts};

    #[test]
    fn a_kernel_with_the_first_landlock_is_refused_with_both_ways_out() {
        let on = |landlock_abi, text: &str| {
            let policy = Policy::parse(text, DEFAULT_PATH.as_ref()).unwrap();
            let mut spec = Spec::default();
            let facts = Facts {
                landlock_abi,
                ..Facts::default()
            };
            spec.root.path = "/bundle/rootfs".into();
            spec.linux.namespaces = [Ipc, Mount, Network, Pid, Uts].map(Namespace::new).into();
            let choice = choose(&policy, &Handler::default(), &spec, &facts.joins).unwrap();
            confine(spec, choice, &policy, &facts)
                .map(drop)
                .map_err(|it| it.to_string())
        };
        let refusal = on(1, "").unwrap_err();
        for words in [
            "only ABI 1",
            "linux-generic-hwe-22.04",
            "landlock = \"if-available\"",
        ] {
            assert!(refusal.contains(words), "{refusal}");
        }
        assert_eq!(on(1, "[tiers.standard]\nlandlock = 'if-available'"), Ok(()));
        assert_eq!(on(2, ""), Ok(()));
    }
}
