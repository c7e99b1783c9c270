//! Everything that `create` decides before it makes anything. `explain` shows the same result.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::{Runtime, facts, joins, trusted_file};
use crate::bundle::{Bundle, NamespaceKind, Seccomp, Spec};
use crate::enforce::cgroup::{Cgroup, Placement};
use crate::enforce::resctrl;
use crate::enforce::seccomp::{Filter, Profile};
use crate::error::{Context, Error, Result, ensure};
use crate::plan::{self, Layers, Plan};
use crate::policy::{self, Choice, Decision, Facts, Joins, Owner, Policy, Tier};
use crate::store::{FORMAT, Record, RunOptions};
use crate::{audit, backend, host, sys};

pub struct Decided {
    pub record: Record,
    /// The seccomp profiles that were merged into the filter, each with where it came from.
    pub profiles: Vec<(String, Profile)>,
    /// The joined namespaces that the policy judged.
    inodes: Vec<(NamespaceKind, u64)>,
}

/// What stopped a decision, and the choice of tier if it got that far.
pub struct Stopped {
    pub error: Error,
    pub choice: Option<Box<Choice>>,
}

/// `on_choice` hears of the tier and the backend as soon as they are known.
pub fn decide(
    runtime: &Runtime,
    policy: &Policy,
    id: &str,
    mut bundle: Bundle,
    options: RunOptions,
    on_choice: impl FnOnce(&Choice, &Spec),
) -> Result<Decided, Stopped> {
    let early = |error| Stopped {
        error,
        choice: None,
    };
    let (joins, inodes) = joins::gather(&runtime.store, &mut bundle.spec).map_err(early)?;
    let choice = policy::choose(policy, &runtime.handler, &bundle.spec, &joins).map_err(early)?;
    on_choice(&choice, &bundle.spec);
    let inputs = Inputs {
        runtime,
        policy,
        id,
        options,
        choice: &choice,
    };
    match inputs.confine(bundle, joins) {
        Ok((record, profiles)) => Ok(Decided {
            record,
            profiles,
            inodes,
        }),
        Err(error) => Err(Stopped {
            error: as_refusal(error, choice.tier),
            choice: Some(choice.into()),
        }),
    }
}

impl Decided {
    pub fn plan(&self) -> Result<Plan> {
        let mut plan = Plan::new(&self.record.spec, &self.record.layers)
            .with_context(|| self.record.bundle.join("config.json").display().to_string())?;
        plan.namespaces.expected_inodes.clone_from(&self.inodes);
        Ok(plan)
    }
}

/// In a confined tier, a layer that can't be applied is a refusal.
pub(super) fn as_refusal(error: Error, tier: Tier) -> Error {
    if !error.is_unenforceable || error.is_refusal() || tier == Tier::Trusted {
        return error;
    }
    let why = format!(
        "can't be enforced here: {}",
        error.to_string().trim_end_matches('.')
    );
    let fix = "Correct that in the bundle or on the node. `stockade doctor` checks the node.";
    Error::refused(tier, why, fix).unenforceable()
}

struct Inputs<'a> {
    runtime: &'a Runtime,
    policy: &'a Policy,
    id: &'a str,
    options: RunOptions,
    choice: &'a Choice,
}

impl Inputs<'_> {
    fn confine(&self, bundle: Bundle, joins: Joins) -> Result<(Record, Vec<(String, Profile)>)> {
        let Bundle { path, spec } = bundle;
        keep_sysctls_inside(&spec, &joins)?;
        let audit_log = audit::path(&self.policy.audit_log);
        let mut cgroup = Cgroup::locate(&Placement {
            id: self.id,
            path: &spec.linux.cgroups_path,
            systemd: self.runtime.systemd_cgroup,
            rootless: self.runtime.rootless.unwrap_or_else(host::is_rootless),
            required: self.choice.tier > Tier::Trusted,
        })?;
        let facts = self.facts(&spec, &path, joins, &cgroup, audit_log.as_deref())?;
        let (mut spec, decision) =
            policy::confine(spec, self.choice.clone(), self.policy, &facts)?.into_parts();
        backend::of(&decision)?.check(&decision)?;
        cgroup.annotate(&spec.annotations)?;

        let (names, profiles): (Vec<_>, Vec<_>) = profiles(spec.linux.seccomp.take(), &decision)?
            .into_iter()
            .unzip();
        let filter = (!profiles.is_empty())
            .then(|| Filter::compile(&profiles))
            .transpose()?;
        let record = Record {
            format: FORMAT,
            id: self.id.into(),
            bundle: path,
            created: SystemTime::now(),
            layers: Layers {
                landlock: decision.landlock,
                filter,
                strict: decision.rules.is_some(),
            },
            resctrl: spec
                .linux
                .intel_rdt
                .as_ref()
                .map(|rdt| resctrl::Group::locate(self.id, rdt))
                .transpose()?,
            options: self.options,
            spec,
            decision,
            cgroup,
            audit_log,
        };
        Ok((record, names.into_iter().zip(profiles).collect()))
    }

    /// `trusted` asks nothing about the host.
    fn facts(
        &self,
        spec: &Spec,
        bundle: &Path,
        joins: Joins,
        cgroup: &Cgroup,
        audit_log: Option<&Path>,
    ) -> Result<Facts> {
        let Some(rules) = self.policy.rules(self.choice.tier) else {
            return Ok(Facts::default());
        };
        let profiles = [&self.policy.standard, &self.policy.untrusted]
            .map(|rules| rules.seccomp_profile.as_deref());
        let own = [self.runtime.store.root(), &self.policy.path]
            .into_iter()
            .chain(OWN_FOLDERS.map(Path::new));
        let own_files: Vec<PathBuf> = own
            .chain(audit_log)
            .chain(profiles.into_iter().flatten())
            .map(Into::into)
            .collect();
        Ok(Facts {
            joins,
            files: facts::files(spec, self.options.throw_away, rules, &own_files)?,
            own_files,
            replaceable_binary: facts::replaceable_binary(spec, rules)?,
            bundle: bundle.into(),
            no_pivot: self.options.no_pivot,
            landlock_abi: sys::task::landlock_abi(),
            parent_cpus: rules.cpu_default.and_then(|_| cgroup.parent_cpu_limit()),
        })
    }
}

/// Where other calls of Stockade on this node keep their policy and state.
const OWN_FOLDERS: [&str; 3] = ["/etc/stockade", "/run/stockade", "/var/lib/stockade"];

/// A namespace that is joined by path may be the host's own.
fn keep_sysctls_inside(spec: &Spec, joins: &Joins) -> Result<()> {
    for key in spec.linux.sysctl.keys() {
        if let Ok(kind) = plan::sysctl_namespace(key) {
            let is_hosts = joins.namespaces.get(&kind) == Some(&Owner::Host);
            ensure!(
                !is_hosts,
                "sysctl {key:?} is not allowed in the host's {kind} namespace"
            );
        }
    }
    Ok(())
}

fn profiles(of_bundle: Option<Seccomp>, decision: &Decision) -> Result<Vec<(String, Profile)>> {
    let mut profiles = Vec::new();
    if let Some(profile) = of_bundle.filter(|profile| !profile.is_empty()) {
        profiles.push((
            "the bundle".into(),
            Profile::from_spec(&profile).context("linux.seccomp")?,
        ));
    }
    let Some(rules) = &decision.rules else {
        return Ok(profiles);
    };
    profiles.push(match (&rules.seccomp_profile, decision.choice.tier) {
        (Some(path), _) => {
            let profile = trusted_file::seccomp_profile(path).map_err(Error::unenforceable);
            (path.display().to_string(), profile?)
        }
        (None, Tier::Untrusted) => ("seccomp/untrusted.json".into(), Profile::untrusted()?),
        (None, _) => ("seccomp/standard.json".into(), Profile::standard()?),
    });
    Ok(profiles)
}
