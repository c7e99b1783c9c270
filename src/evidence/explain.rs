//! What `create` would decide about a bundle, by the code that `create` uses. Nothing is made.

use std::path::PathBuf;

use serde::{Serialize, Serializer};

use super::verify::roots;
use super::why;
use base::error::{Error, Result};
use base::mirror::Mirror;
use bundle::Bundle;
use egress::tally::SecretUse;
use egress::{Attempt, Egress, Host, Surroundings, Verdict};
use linux::network::{dns, filter, node};
use policy::abilities::{FIRM_CAP, LANDLOCK, SECCOMP_LOG};
use policy::{BackendKind, Choice, LandlockRule, Tier};
use runtime::audit::{self, Pod, Summary};
use runtime::container::{self, Decided, Runtime};
use runtime::store::format::Change;
use runtime::store::{Record, RunOptions};
use seccomp::Profile;

/// Stands in for the container's id, which only names things.
const ID: &str = "explain";

#[derive(Default, Serialize)]
pub struct Explanation {
    pub bundle: PathBuf,
    pub tier: Option<Tier>,
    pub tier_source: Option<String>,
    pub raised_from: Option<Tier>,
    pub profile: Option<String>,
    pub backend: Option<BackendKind>,
    pub backend_source: Option<String>,
    pub sandbox: Option<String>,
    pub pod: Option<Pod>,
    #[serde(serialize_with = "as_text")]
    pub refusal: Option<Error>,
    pub changes: Vec<Change>,
    pub layers: Option<Summary>,
    pub not_applied: Vec<Absence>,
    pub seccomp_profiles: Vec<String>,
    pub relaxations: Vec<String>,
    pub warnings: Vec<String>,
    pub syscall: Option<Syscall>,
    pub connect: Option<Connection>,
    /// How the existing containers of this bundle used their secrets. `None` without secrets or containers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret_uses: Option<Vec<SecretUse>>,
}

fn as_text<S: Serializer>(refusal: &Option<Error>, out: S) -> Result<S::Ok, S::Error> {
    refusal.as_ref().map(Error::to_string).serialize(out)
}

/// A layer that will not apply.
#[derive(Serialize)]
pub struct Absence {
    /// Its key in `layers`.
    pub layer: &'static str,
    pub reason: String,
}

#[derive(Serialize)]
pub struct Connection {
    pub destination: String,
    pub allowed: bool,
    pub reason: String,
}

#[derive(Serialize)]
pub struct Syscall {
    pub name: &'static str,
    pub number: u32,
    /// The first that matches decides.
    pub cases: Vec<Case>,
}

#[derive(Serialize)]
pub struct Case {
    pub conditions: Vec<String>,
    pub action: String,
    /// `None` if there is no filter.
    pub profile: Option<String>,
}

/// A refusal is part of the explanation. A bundle that no tier could run is an error.
pub fn explain(
    runtime: &Runtime,
    bundle: Bundle,
    options: RunOptions,
    syscall: Option<&str>,
) -> Result<Explanation> {
    let mut explanation = Explanation {
        bundle: bundle.path.clone(),
        pod: Pod::of(&bundle.spec),
        ..Explanation::default()
    };
    match explanation.fill(runtime, bundle, options, syscall) {
        Err(error) if error.is_refusal() => explanation.refusal = Some(error),
        result => result?,
    }
    Ok(explanation)
}

impl Explanation {
    /// Judges a TCP connection as the gateway would. No name is looked up, and the pod's networks are not known yet.
    pub fn connect(&mut self, host: &Host, port: u16) -> Result<()> {
        let Some(layers) = self.layers.as_ref().filter(|_| self.refusal.is_none()) else {
            return Ok(());
        };
        let around = Surroundings {
            local: filter::networks()?,
            search: Vec::new(),
            node: node::closed_by(layers.local_access.as_ref())?,
            local_rule: layers.local_access.clone(),
        };
        let attempt = Attempt {
            name: host.name(),
            address: host.address(),
            port: Some(port),
            ..Attempt::default()
        };
        let (allowed, reason) = match layers.egress.as_ref().map(|it| it.decide(attempt, &around)) {
            None => judge_without_list(attempt, &around),
            Some(verdict @ Verdict::Allowed(Some(_))) if attempt.name.is_some() => {
                let condition = "if the name leads to an address that is allowed for it";
                (true, format!("{}, {condition}", verdict.reason()))
            }
            Some(verdict) => (verdict.is_allowed(), verdict.reason()),
        };
        self.connect = Some(Connection {
            destination: format!("{host}:{port}"),
            allowed,
            reason,
        });
        Ok(())
    }

    fn fill(
        &mut self,
        runtime: &Runtime,
        bundle: Bundle,
        options: RunOptions,
        syscall: Option<&str>,
    ) -> Result<()> {
        let policy = runtime.policy()?;
        let decided = match container::decide(runtime, &policy, ID, bundle, options, |_, _| ()) {
            Ok(decided) => decided,
            Err(stopped) => {
                if let Some(choice) = stopped.choice {
                    let Choice { tier, backend, .. } = *choice;
                    let (rules, profile) = (choice.table(&policy, tier), choice.profile.as_deref());
                    self.relaxations = policy.relaxations(rules, profile, tier, backend);
                    self.set_choice(*choice);
                }
                return Err(stopped.error);
            }
        };
        let record = &decided.record;
        let decision = record.decision();
        self.set_choice(decision.choice.clone());
        self.relaxations.clone_from(&decision.relaxations);
        self.changes = Mirror::of(&decision.changes.0);
        self.layers = Summary::of(&record.confined);
        if let Some(layers) = &self.layers {
            self.not_applied = absences(record, layers);
        }
        if let (Some(log), [_, ..]) = (&record.audit_log, record.confined.secrets()) {
            let stores = roots::all(&runtime.store);
            for other in roots::records(&stores).filter(|it| it.bundle == record.bundle) {
                let uses = why::secret_uses(log, &other.id)?;
                self.secret_uses.get_or_insert_default().extend(uses);
            }
        }
        self.seccomp_profiles.clone_from(&decided.profiles.0);
        let cases = syscall.map(|name| syscall_cases(&decided, name));
        self.syscall = cases.transpose()?;
        let plan = decided.plan()?;
        record.confined.admit()?;
        self.warnings = [decision.warnings.clone(), plan.process.warnings].concat();
        audit::foresee(decision.choice.tier, record.audit_log.as_deref())
    }

    fn set_choice(&mut self, choice: Choice) {
        self.tier = Some(choice.tier);
        self.raised_from = choice.raised_from;
        self.profile = choice.profile;
        self.tier_source = Some(choice.tier_source);
        self.backend = Some(choice.backend);
        self.backend_source = Some(choice.backend_source);
        self.sandbox = choice.guest_owner;
    }
}

/// Without a list there is no gateway, and only the kernel's local rule stops a connection. Unlike a gateway, the
/// kernel lets the workload reach its own loopback, multicast addresses and the operator's resolvers.
fn judge_without_list(attempt: Attempt, around: &Surroundings) -> (bool, String) {
    let no_list = Egress::default();
    let verdict = no_list.decide(attempt, around);
    let without_local_rule = no_list.decide(attempt, &Surroundings::default());
    let mut resolvers = around.local_rule.iter().flat_map(|rule| &rule.resolvers);
    let is_for_resolver =
        attempt.port == Some(dns::PORT) && resolvers.any(|it| Some(*it) == attempt.address);
    match verdict.is_allowed() || !without_local_rule.is_allowed() || is_for_resolver {
        true => (true, "egress is open".into()),
        false => (false, verdict.reason()),
    }
}

fn absences(record: &Record, layers: &Summary) -> Vec<Absence> {
    let decision = record.decision();
    let Choice { tier, backend, .. } = decision.choice;
    let unasked = |what: &str| match decision.rules {
        Some(_) => format!("neither the bundle nor the policy sets {what}"),
        None => format!("the bundle does not set {what}, and tier {tier} adds nothing"),
    };
    let no_landlock = match decision.rules.as_ref().map(|rules| rules.landlock) {
        None => format!("tier {tier} has none"),
        _ if !backend.can(&LANDLOCK) => format!("{} has none", backend.title()),
        Some(LandlockRule::Off) => "the policy turns it off".into(),
        Some(_) => "this kernel lacks it, and the policy says \"if-available\"".into(),
    };
    let no_cap = match backend.can(&FIRM_CAP) {
        true => unasked("a limit"),
        false => format!("it {}", backend.lack_of(&FIRM_CAP)),
    };
    let no_lifetime = match decision.rules {
        Some(_) => "the policy sets none".into(),
        None => format!("tier {tier} has none"),
    };
    let no_local_rule = match (&decision.rules, decision.way_around_filter()) {
        (None, _) => format!("tier {tier} has no such rule"),
        (_, Some(kept)) => format!("it keeps {kept}, with which it can get past the rule"),
        _ => "the policy opens every address".into(),
    };
    let no_list = "it has no list, so it reaches all else that its network does";
    let all = [
        ("no_new_privs", layers.no_new_privs, unasked("it")),
        ("seccomp", layers.seccomp, unasked("a profile")),
        ("landlock", layers.landlock, no_landlock),
        ("read_only_root", layers.read_only_root, unasked("it")),
        ("pids", layers.pids.is_some(), no_cap),
        ("memory", layers.memory.is_some(), unasked("a limit")),
        ("cpus", layers.cpus.is_some(), unasked("a quota")),
        ("max_lifetime", layers.max_lifetime.is_some(), no_lifetime),
        ("local_access", layers.local_access.is_some(), no_local_rule),
        ("egress", layers.egress.is_some(), no_list.into()),
    ];
    let absent = all.into_iter().filter(|(_, applies, _)| !applies);
    Vec::from_iter(absent.map(|(layer, _, reason)| Absence { layer, reason }))
}

fn syscall_cases(decided: &Decided, name: &str) -> Result<Syscall> {
    let (names, profiles) = &decided.profiles;
    // Without a filter, any profile will do to look the call up.
    let call = match profiles.is_empty() {
        true => seccomp::explain(&[Profile::standard()?], name)?,
        false => seccomp::explain(profiles, name)?,
    };
    let allowed = |conditions, profile| Case {
        conditions,
        action: "allow".into(),
        profile,
    };
    let can_log = decided.record.choice().backend.can(&SECCOMP_LOG);
    let cases = call.cases.into_iter().map(|case| {
        let mut shown = allowed(case.conditions, names.get(case.profile).cloned());
        if can_log || !case.only_logs {
            shown.action = case.action;
        }
        shown
    });
    Ok(Syscall {
        name: call.syscall,
        number: call.number,
        cases: match profiles.is_empty() {
            true => vec![allowed(Vec::new(), None)],
            false => cases.collect(),
        },
    })
}
