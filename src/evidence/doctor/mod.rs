//! Whether this node can enforce each tier, and whether its engines would ask it to.

mod baits;
pub mod canary;
mod engines;
mod trial;

use serde::Serialize;

pub use trial::{Attempt, Trial};

use base::error::{Error, Result};
use linux::host;
use policy::{BackendKind, Choice, Handler, Policy, Rules, Tier};
use runtime::audit;
use runtime::container::Runtime;
use runtime::store::lease;
use trial::Target;

const TARGETS: [(Tier, BackendKind); 4] = [
    (Tier::Trusted, BackendKind::Native),
    (Tier::Standard, BackendKind::Native),
    (Tier::Untrusted, BackendKind::Runsc),
    (Tier::Untrusted, BackendKind::Microvm),
];

#[derive(Default, Serialize)]
pub struct Diagnosis {
    /// What a container would get from this call. Unknown if the policy or the call is refused.
    pub tier: Option<Tier>,
    pub backend: Option<BackendKind>,
    pub profile: Option<String>,
    pub enforceable: bool,
    pub checks: Vec<Check>,
    pub tiers: Vec<Trial>,
    pub relaxations: Vec<String>,
    /// For each RuntimeClass, what follows `stockade-` in its name, and whether this node can take its pods.
    #[serde(skip)]
    pub classes: Vec<(String, bool)>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Health {
    Ok,
    Warning,
    Failed,
}

#[derive(Serialize)]
pub struct Check {
    pub name: &'static str,
    pub result: Health,
    pub detail: String,
    pub fix: Option<String>,
    /// For an engine that runs pods, the handlers that are configured correctly.
    #[serde(skip)]
    sound_handlers: Option<Vec<String>>,
}

impl Check {
    fn ok(name: &'static str, detail: impl ToString) -> Self {
        Self {
            name,
            result: Health::Ok,
            detail: detail.to_string(),
            fix: None,
            sound_handlers: None,
        }
    }

    fn warning(name: &'static str, detail: impl ToString, fix: impl ToString) -> Self {
        Self {
            result: Health::Warning,
            fix: Some(fix.to_string()),
            ..Self::ok(name, detail)
        }
    }

    fn failed(name: &'static str, detail: impl ToString, fix: &str) -> Self {
        Self {
            result: Health::Failed,
            ..Self::warning(name, detail, fix)
        }
    }

    /// `usual` is the fix for an error that has none of its own.
    fn of_error(name: &'static str, error: &Error, usual: &str) -> Self {
        let (detail, fix) = error.problem_and_fix();
        Self::failed(name, detail, if fix.is_empty() { usual } else { fix })
    }
}

pub fn is_canary(id: &str) -> bool {
    id.starts_with("doctor-")
}

/// What a sentence calls a profile, or a tier without one.
pub fn subject(tier: Tier, profile: Option<&str>) -> String {
    profile.map_or(format!("tier {tier}"), |name| format!("profile {name}"))
}

pub fn diagnose(runtime: &Runtime) -> Result<Diagnosis> {
    // This may execute the whole command again, so it can't wait until a canary is started.
    host::protect_binary()?;
    let mut diagnosis = Diagnosis::default();
    diagnosis.checks.push(kernel());
    let policy = runtime.policy();
    diagnosis.checks.extend(policy_checks(&policy));
    if let Ok(policy) = &policy {
        diagnosis.try_tiers(runtime, policy);
    }
    let handlers = super::handlers(&policy.unwrap_or_default());
    let (names, choices): (Vec<_>, Vec<_>) = handlers.into_iter().unzip();
    diagnosis.checks.extend(engines::checks(&names));
    for (name, choice) in names.iter().zip(choices) {
        if let Some(class) = name.strip_prefix("stockade-") {
            let is_usable = choice.is_some_and(|choice| diagnosis.enforces(name, &choice));
            diagnosis.classes.push((class.into(), is_usable));
        }
    }
    Ok(diagnosis)
}

impl Diagnosis {
    /// Whether an engine has `handler`, and the canary proved what that handler chooses.
    fn enforces(&self, handler: &String, choice: &Choice) -> bool {
        // An engine that was not found may be installed at an unusual place, and is not held against the node.
        let engines = Vec::from_iter(self.checks.iter().flat_map(|it| &it.sound_handlers));
        let has_handler = engines.is_empty() || engines.iter().any(|it| it.contains(handler));
        let chosen = (choice.tier, choice.backend, &choice.profile);
        let proves = |it: &Trial| it.enforceable && (it.tier, it.backend, &it.profile) == chosen;
        has_handler && self.tiers.iter().any(proves)
    }

    fn try_tiers(&mut self, runtime: &Runtime, policy: &Policy) {
        let fix = "Name another tier.";
        match runtime.handler.choose(policy) {
            Ok(choice) => {
                (self.tier, self.backend) = (Some(choice.tier), Some(choice.backend));
                self.profile = choice.profile;
            }
            Err(error) => self.checks.push(Check::of_error("tier", &error, fix)),
        }
        let mut open = Vec::new();
        for target @ (tier, backend, profile) in self.targets(runtime, policy) {
            let of_profile = profile.map(|name| &policy.profiles[name].rules);
            let rules = of_profile.or(policy.rules(tier));
            if rules.is_some_and(|it| it.egress.is_empty()) {
                open.push(subject(tier, profile));
            }
            let mut trial = trial::run(runtime, policy, target, rules.is_some());
            // Where there is no list, a node that can't enforce one still enforces the tier.
            if !trial.enforceable && rules.is_some_and(|it| it.all_egress().is_open()) {
                let list_problem = trial.problem;
                trial = trial::run(runtime, policy, target, false);
                if let (true, Some(problem)) = (trial.enforceable, list_problem) {
                    let fix = "Correct that before you give it a list.";
                    self.checks
                        .push(Check::warning("egress list", problem, fix));
                }
            }
            let selected = (self.tier, self.backend, self.profile.as_deref());
            self.enforceable |=
                trial.enforceable && selected == (Some(tier), Some(backend), profile);
            self.tiers.push(trial);
            for relaxation in policy.relaxations(rules, profile, tier, backend) {
                if !self.relaxations.contains(&relaxation) {
                    self.relaxations.push(relaxation);
                }
            }
        }
        open.dedup();
        if !open.is_empty() {
            let (open, file) = (open.join(", "), policy.path.display());
            let risk = "under an engine, a workload reaches its neighbours and the internet";
            let detail = format!("open in {open}: {risk}");
            let fix = format!("Set egress, if only to [\"public\"], in {file}.");
            self.checks.push(Check::warning("egress", detail, fix));
        }
    }

    /// Each tier that the node allows, on each of its backends, and then each profile.
    fn targets<'a>(&self, runtime: &Runtime, policy: &'a Policy) -> Vec<Target<'a>> {
        let mut targets = Vec::from(TARGETS.map(|(tier, backend)| (tier, backend, None)));
        targets.retain(|(tier, ..)| *tier >= policy.node.minimum_tier);
        for name in policy.profiles.keys() {
            let mut handler = Handler::default();
            match self.profile.as_ref() == Some(name) {
                true => handler.clone_from(&runtime.handler),
                false => handler.profiles.push(name.clone()),
            }
            if let Ok(choice) = handler.choose(policy) {
                targets.push((choice.tier, choice.backend, Some(name.as_str())));
            }
        }
        targets
    }
}

fn kernel() -> Check {
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    let landlock = match sys::task::landlock_abi() {
        0 => "no Landlock".into(),
        abi => format!("Landlock ABI {abi}"),
    };
    let cgroups = if host::has_only_cgroup_v2() { 2 } else { 1 };
    let detail = format!("Linux {release}, {landlock}, cgroup v{cgroups}");
    Check::ok("kernel", detail)
}

fn policy_checks(policy: &Result<Policy>) -> Vec<Check> {
    let policy = match policy {
        Ok(policy) => policy,
        Err(error) => return vec![Check::of_error("policy", error, "Correct the policy.")],
    };
    let file = match policy.path.exists() {
        true => policy.path.display().to_string(),
        false => "built in".into(),
    };
    let (default, minimum) = (policy.node.default_tier, policy.node.minimum_tier);
    let detail = format!("{file}: default {default}, minimum {minimum}");
    let mut checks = vec![Check::ok("policy", detail), audit_log(policy)];
    if policy.all_tables().any(Rules::has_private_ids) && !host::is_rootless() {
        let unreadable = |error| Check::of_error("host ids", &error, "Make that file readable.");
        checks.push(host_ids(policy).unwrap_or_else(unreadable));
    }
    checks
}

fn audit_log(policy: &Policy) -> Check {
    let Some(path) = audit::path(&policy.node.audit_log) else {
        let fix = format!("Remove audit_log = \"off\" from {}.", policy.path.display());
        return Check::warning("audit log", "off: nothing is recorded", fix);
    };
    match audit::reserve(Tier::Standard, Some(&path)) {
        Ok(()) => Check::ok("audit log", path.display()),
        Err(error) => Check::of_error("audit log", &error, ""),
    }
}

fn host_ids(policy: &Policy) -> Result<Check> {
    let range @ (start, count) = policy.node.host_id_range;
    let slots = lease::slots(range)?;
    let (free, all) = (lease::free(&slots)?.count(), slots.len());
    let last = start + count - 1;
    let detail = format!("{start} to {last}: {free} of {all} leases are free");
    let fix = format!(
        "Set a larger host_id_range in {}, clear of /etc/subuid's ranges and the kubelet's.",
        policy.path.display()
    );
    Ok(match free {
        0 => Check::warning("host ids", detail, fix),
        _ => Check::ok("host ids", detail),
    })
}
