//! Applies a tier's rules to a bundle, an `exec` or an `update`. Nothing else makes or changes a
//! [`Confined`], and each step here records what it changes.

use super::abilities::{self, Otherwise, SECCOMP_AGENT, USER_NAMESPACE};
use super::decision::{Changes, Confined, Confiner, Decision};
use super::{
    BackendKind, Choice, Facts, Policy, Profiles, Rival, TIER_ANNOTATION, egress, host_access, ids,
    layers, limits, local, mounts, process, raise, secrets, sysctl, volumes, warnings,
};
use base::error::Result;
use bundle::{Binding, NamespaceKind, Process, Resources, Spec};
use seccomp::Filter;

/// Everything that the policy does to a bundle, in order.
pub fn confine(
    mut spec: Spec,
    choice: Choice,
    policy: &Policy,
    facts: &Facts,
) -> Result<(Confined, Profiles)> {
    sysctl::refuse_hosts_namespaces(&spec, &facts.joins)?;
    host_access::refuse_new_links(facts)?;
    let rules = raise::rules(policy, &choice, facts)?;
    let mut decision = Decision::new(choice, rules.as_ref(), policy, facts);
    let asked_limits = spec.linux.resources.binding();
    let mut was_root = false;
    if let Some(rules) = &rules {
        let confiner = &mut Confiner::new(rules, &mut decision);
        secrets::conceal(confiner, &mut spec, facts)?;
        drop_annotations(confiner, &mut spec);
        mounts::remove_token(confiner, &mut spec);
        host_access::drop_console_rule(confiner, &mut spec, facts);
        host_access::refuse(confiner, &spec, facts)?;
        volumes::admit(confiner, &facts.rivals)?;
        mounts::pin_sources(confiner, &mut spec, facts);
        mounts::deepen_read_only(confiner, &mut spec);
        limits::size_pod(confiner, &mut spec);
        fit_backend(confiner, &mut spec);
        limits::confine(confiner, &mut spec.linux.resources, facts.parent_cpus)?;
        ids::lease(confiner, &mut spec, facts, policy.node.host_id_range)?;
        was_root = process::confine_init(confiner, &mut spec, facts)?;
        limits::fit_guest(confiner, confiner.decision.guest_limits)?;
        mounts::protect_root(confiner, &mut spec, facts);
        mounts::name_user(confiner, &mut spec, facts, was_root)?;
        egress::confine(confiner, &mut spec, facts, &policy.gateway)?;
        local::confine(confiner, facts, &policy.gateway)?;
        secrets::admit(confiner, &mut spec, facts)?;
        layers::require_landlock(confiner, &mut spec, facts)?;
    } else {
        egress::refuse_in_trusted(&spec, facts)?;
        secrets::refuse_in_trusted(&spec, facts)?;
        mounts::pin_sources_in_trusted(&mut spec, facts);
    }
    mounts::add_notify_socket(&mut decision, &mut spec, facts)?;
    ids::show_binds(&mut decision, &spec, facts, was_root)?;
    decision.warnings = warnings::at_create(&decision, asked_limits, &spec, policy, facts);
    layers::add(spec, decision, policy, facts)
}

impl Confined {
    /// Refuses what the backend can't run.
    pub fn admit(&self) -> Result<()> {
        let Choice { tier, backend, .. } = self.decision.choice;
        if self.layers.filter.as_ref().is_some_and(Filter::notifies) {
            backend.require(&SECCOMP_AGENT, tier)?;
        }
        // A rootless guest's namespace is its monitor's, and only stands for the root that an ordinary user lacks.
        if self.spec.namespace(NamespaceKind::User).is_some() && !self.is_rootless_guest() {
            backend.require(&USER_NAMESPACE, tier)?;
        }
        for ability in &abilities::ALL {
            if matches!(ability.otherwise, Otherwise::Refuse(asks) if asks(&self.spec)) {
                backend.require(ability, tier)?;
            }
        }
        Ok(())
    }

    /// Refuses what the backend can't run for an ordinary user.
    pub fn admit_rootless(&self) -> Result<()> {
        let Choice { tier, backend, .. } = self.decision.choice;
        if backend != BackendKind::Runsc || self.is_rootless_guest() {
            return Ok(());
        }
        let fix = "Use `stockade do` or `stockade sandbox`, or give the bundle a user namespace that maps only root, to you.";
        tier.refuse("needs root to run gVisor with this bundle", fix)
    }

    /// The container with one more process in the place of its first, and only that one's changes.
    pub fn exec(&self, mut process: Process) -> Result<Self> {
        secrets::confine_exec(self, &mut process)?;
        let mut exec = self.clone();
        exec.spec.process = Some(process.clone());
        exec.decision.changes = self.apply(|confiner| {
            process::confine_exec(confiner, &self.spec, &mut process)?;
            exec.spec.process = Some(process);
            fit_backend(confiner, &mut exec.spec);
            Ok(())
        })?;
        Ok(exec)
    }

    /// Holds `update` to the tier's caps. Returns the container as it is afterwards, and what was held.
    pub fn update(&self, update: &mut Resources) -> Result<(Self, Changes)> {
        // The rules for devices were judged at `create`, and Kubernetes sends "deny all" with a resize.
        update.devices.clear();
        let current = &self.spec.linux.resources;
        let held = self.apply(|it| limits::confine_update(it, current, update))?;
        let mut after = self.clone();
        after.spec.linux.resources.merge(update);
        after.decision.warnings = warnings::unenforced(&self.decision, update.binding());
        Ok((after, held))
    }

    /// Refuses new limits for the guest that it shares, if they are above its own tier's caps.
    pub fn admit_guest(&self, limits: Binding) -> Result<()> {
        self.apply(|it| limits::fit_guest(it, Some(limits)))
            .map(drop)
    }

    /// Refuses it for the writers of its volumes that have come since it was decided.
    pub fn admit_beside(&self, rivals: &[Rival]) -> Result<()> {
        self.apply(|it| volumes::admit(it, rivals)).map(drop)
    }

    /// Takes note of the lease that it was given.
    pub fn follow_lease(&mut self, first: u32) {
        self.decision.ids.first = Some(first);
    }

    /// Gives a spare guest's file server the filter that a container with a writable workspace would need.
    pub fn expect_workspace(&mut self) {
        self.decision.ids.forbids_set_id |= !self.decision.ids.is_leased();
    }

    /// Takes note of the limits that the owner of its guest has now.
    pub fn follow_guest(&mut self, limits: Binding) {
        self.decision.guest_limits = Some(limits);
    }

    /// Takes more steps under the rules that it was made with, and returns their changes. `trusted` takes none.
    fn apply(&self, steps: impl FnOnce(&mut Confiner) -> Result<()>) -> Result<Changes> {
        let mut decision = self.decision.clone();
        decision.changes.0.clear();
        if let Some(rules) = &self.decision.rules {
            steps(&mut Confiner::new(rules, &mut decision))?;
        }
        Ok(decision.changes)
    }
}

fn drop_annotations(confiner: &mut Confiner, spec: &mut Spec) {
    if let Some(asked) = spec.annotation(TIER_ANNOTATION)
        && asked != confiner.tier.name()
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

/// Removes the fields that the backend can't apply.
fn fit_backend(confiner: &mut Confiner, spec: &mut Spec) {
    let backend = confiner.decision.choice.backend;
    for ability in abilities::ALL.iter().filter(|it| !backend.can(it)) {
        if let Otherwise::Remove(field, take) = ability.otherwise
            && let Some(taken) = take(spec).filter(|taken| !taken.is_empty())
        {
            let rule = backend.lack_of(ability);
            confiner.changed(field, format_args!("{taken} removed"), &rule);
        }
    }
}
