//! Whether this node can enforce each tier, and whether its engines would ask it to.

pub mod canary;
mod egress;
mod engines;
mod roots_file;
mod trial;

use serde::Serialize;

pub use trial::{Attempt, Trial};

use base::error::{Error, Result};
use linux::host;
use policy::{BackendKind, Handler, Policy, Tier};
use runtime::audit;
use runtime::container::Runtime;
use runtime::store::lease;

const TARGETS: [(Tier, BackendKind); 4] = [
    (Tier::Trusted, BackendKind::Native),
    (Tier::Standard, BackendKind::Native),
    (Tier::Untrusted, BackendKind::Runsc),
    (Tier::Untrusted, BackendKind::Microvm),
];

#[derive(Default, Serialize)]
pub struct Diagnosis {
    version: u32,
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
    /// Of an engine that runs pods: the handlers that it has right.
    #[serde(skip)]
    wired: Option<Vec<String>>,
}

impl Check {
    fn ok(name: &'static str, detail: impl ToString) -> Self {
        Self {
            name,
            result: Health::Ok,
            detail: detail.to_string(),
            fix: None,
            wired: None,
        }
    }

    fn warning(name: &'static str, detail: impl ToString, fix: impl ToString) -> Self {
        Self {
            result: Health::Warning,
            fix: Some(fix.to_string()),
            ..Self::ok(name, detail)
        }
    }

    /// `usual` is the fix for an error that has none of its own.
    fn failed(name: &'static str, error: &Error, usual: &str) -> Self {
        let (detail, fix) = error.problem_and_fix();
        let fix = if fix.is_empty() { usual } else { fix };
        Self {
            result: Health::Failed,
            ..Self::warning(name, detail, fix)
        }
    }
}

pub fn is_canary(id: &str) -> bool {
    id.starts_with("doctor-")
}

pub fn diagnose(runtime: &Runtime) -> Result<Diagnosis> {
    // It executes this command anew, so it must not be left to the canaries.
    host::protect_binary()?;
    let mut diagnosis = Diagnosis {
        version: super::VERSION,
        checks: vec![kernel()],
        ..Diagnosis::default()
    };
    match runtime.policy() {
        Ok(policy) => diagnosis.try_tiers(runtime, &policy),
        Err(error) => diagnosis
            .checks
            .push(Check::failed("policy", &error, "Correct the policy.")),
    }
    let policy = runtime.policy().unwrap_or_default();
    let profiles = Vec::from_iter(policy.profiles.keys().cloned());
    diagnosis.checks.extend(engines::checks(&profiles));
    let class = |name: String| {
        Some((
            name.strip_prefix("stockade-")?.into(),
            diagnosis.enforces(name, &policy),
        ))
    };
    diagnosis.classes = setup::handler_names(&profiles).filter_map(class).collect();
    Ok(diagnosis)
}

impl Diagnosis {
    fn enforces(&self, name: String, policy: &Policy) -> bool {
        // An engine at an unusual place can't be judged.
        let mut engines = self.checks.iter().flat_map(|it| &it.wired).peekable();
        let is_wired = engines.peek().is_none() || engines.any(|it| it.contains(&name));
        let choice = Handler {
            name,
            ..Handler::default()
        }
        .choose(policy);
        is_wired
            && choice.is_ok_and(|choice| {
                self.tiers.iter().any(|it| {
                    it.enforceable
                        && (it.tier, it.backend, &it.profile)
                            == (choice.tier, choice.backend, &choice.profile)
                })
            })
    }

    fn try_tiers(&mut self, runtime: &Runtime, policy: &Policy) {
        let file = match policy.path.exists() {
            true => policy.path.display().to_string(),
            false => "built in".into(),
        };
        let (default, minimum) = (policy.node.default_tier, policy.node.minimum_tier);
        self.checks.push(Check::ok(
            "policy",
            format_args!("{file}: default {default}, minimum {minimum}"),
        ));
        self.checks.push(audit_log(policy));
        self.checks.extend(host_ids(policy));
        match runtime.handler.choose(policy) {
            Ok(choice) => {
                (self.tier, self.backend, self.profile) =
                    (Some(choice.tier), Some(choice.backend), choice.profile)
            }
            Err(error) => self
                .checks
                .push(Check::failed("tier", &error, "Name another tier.")),
        }
        let tiers = TARGETS.into_iter().filter(|(tier, _)| *tier >= minimum);
        let mut targets = Vec::from_iter(tiers.map(|(tier, backend)| (tier, backend, None)));
        for name in policy.profiles.keys() {
            let handler = Handler {
                profiles: vec![name.clone()],
                ..Handler::default()
            };
            let asked = (self.profile.as_ref() == Some(name)).then_some(&runtime.handler);
            let choice = asked.unwrap_or(&handler).choose(policy);
            targets.extend(
                choice
                    .ok()
                    .map(|it| (it.tier, it.backend, Some(name.as_str()))),
            );
        }
        let mut open = Vec::new();
        for target @ (tier, backend, profile) in targets {
            let rules = profile
                .map(|name| &policy.profiles[name].rules)
                .or(policy.rules(tier));
            let is_open = rules.is_some_and(|it| it.egress.is_empty());
            open.extend(
                is_open.then(|| {
                    profile.map_or(format!("tier {tier}"), |name| format!("profile {name}"))
                }),
            );
            let mut trial = trial::run(runtime, policy, target, rules.is_some());
            // Where there is no list, a node that can't enforce one still enforces the tier.
            if !trial.enforceable && rules.is_some_and(|it| it.all_egress().is_open()) {
                let with_list =
                    std::mem::replace(&mut trial, trial::run(runtime, policy, target, false));
                if let (true, Some(problem)) = (trial.enforceable, with_list.problem) {
                    self.checks.push(Check::warning(
                        "egress list",
                        problem,
                        "Correct that before you give it a list.",
                    ));
                }
            }
            let is_selected = (self.tier, self.backend, self.profile.as_deref())
                == (Some(tier), Some(backend), profile);
            self.enforceable |= trial.enforceable && is_selected;
            self.tiers.push(trial);
            for relaxation in policy.relaxations(rules, profile, tier, backend) {
                if !self.relaxations.contains(&relaxation) {
                    self.relaxations.push(relaxation);
                }
            }
        }
        open.dedup();
        if !open.is_empty() {
            let detail = format!(
                "open in {}: under an engine, a workload reaches its neighbours and the internet",
                open.join(", ")
            );
            let fix = format!(
                "Set egress, if only to [\"public\"], in {}.",
                policy.path.display()
            );
            self.checks.push(Check::warning("egress", detail, fix));
        }
    }
}

fn kernel() -> Check {
    let release = rustix::system::uname()
        .release()
        .to_string_lossy()
        .into_owned();
    let landlock = match sys::task::landlock_abi() {
        0 => "no Landlock".into(),
        abi => format!("Landlock ABI {abi}"),
    };
    let cgroups = if host::has_only_cgroup_v2() {
        "v2"
    } else {
        "v1"
    };
    Check::ok(
        "kernel",
        format_args!("Linux {release}, {landlock}, cgroup {cgroups}"),
    )
}

fn audit_log(policy: &Policy) -> Check {
    let Some(path) = audit::path(&policy.node.audit_log) else {
        let fix = format!("Remove audit_log = \"off\" from {}.", policy.path.display());
        return Check::warning("audit log", "off: nothing is recorded", fix);
    };
    match audit::reserve(Tier::Standard, Some(&path)) {
        Ok(()) => Check::ok("audit log", path.display()),
        Err(error) => Check::failed("audit log", &error, ""),
    }
}

/// Only where some table leases them.
fn host_ids(policy: &Policy) -> Option<Check> {
    let mut tables = policy
        .profiles
        .values()
        .map(|it| &it.rules)
        .chain([&policy.standard, &policy.untrusted]);
    let range @ (start, count) = Some(policy.node.host_id_range)
        .filter(|_| tables.any(|it| it.has_private_ids()) && !host::is_rootless())?;
    let fix = format!(
        "Set a larger host_id_range in {}, clear of /etc/subuid's ranges and the kubelet's.",
        policy.path.display()
    );
    Some(
        match lease::slots(range).and_then(|it| Ok((lease::free(&it)?.count(), it.len()))) {
            Ok((free, all)) => {
                let detail = format!(
                    "{start} to {}: {free} of {all} leases are free",
                    start + count - 1
                );
                if free > 0 {
                    Check::ok("host ids", detail)
                } else {
                    Check::warning("host ids", detail, fix)
                }
            }
            Err(error) => Check::failed("host ids", &error, "Make that file readable."),
        },
    )
}
