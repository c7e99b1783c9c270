//! Everything that `create` decides before it makes anything. `explain` shows the same result.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::refusal::as_refusal;
use super::volumes::Volumes;
use super::{Runtime, facts, gateway, joins, network, protected, trusted_file};
use crate::plan::{self, Plan};
use crate::store::{Folder, Record, RunOptions};
use crate::{audit, backend};
use base::error::{Context, Error, Result, ensure};
use bundle::{Bundle, NamespaceKind, Process, Spec};
use egress::secret::Value;
use linux::enforce::cgroup::{Cgroup, Placement};
use linux::enforce::resctrl;
use linux::host;
use policy::{Choice, Facts, Joins, Owner, Policy, Profiles, SECRETS_ANNOTATION, Tier};

pub struct Decided {
    pub record: Record,
    pub profiles: Profiles,
    /// The joined namespaces that the policy judged.
    inodes: Vec<(NamespaceKind, u64)>,
    /// If anybody asks for a secret: the process as the bundle had it, values and all.
    asked: Process,
    pub(super) volumes: Option<Volumes>,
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
    let has_secrets = !options.secrets.is_empty()
        || bundle.spec.annotation(SECRETS_ANNOTATION).is_some()
        || choice
            .tables(policy)
            .iter()
            .any(|it| !it.secrets.is_empty());
    let asked = bundle
        .spec
        .process
        .as_ref()
        .filter(|_| has_secrets)
        .cloned()
        .unwrap_or_default();
    let inputs = Inputs {
        has_secrets,
        runtime,
        policy,
        id,
        options,
        choice: &choice,
    };
    match inputs.confine(bundle, joins) {
        Ok((record, profiles, volumes)) => Ok(Decided {
            volumes,
            record,
            profiles,
            inodes,
            asked,
        }),
        Err(error) => Err(Stopped {
            error: as_refusal(error, choice.tier),
            choice: Some(choice.into()),
        }),
    }
}

impl Decided {
    pub fn plan(&self) -> Result<Plan> {
        let mut plan = Plan::new(&self.record.confined)
            .with_context(|| self.record.bundle.join("config.json").display().to_string())?;
        plan.namespaces.expected_inodes.clone_from(&self.inodes);
        Ok(plan)
    }

    /// In the order of the record's secrets.
    pub(super) fn values(&self) -> Result<Vec<Value>> {
        self.record
            .confined
            .secrets()
            .iter()
            .map(|it| Value::new(self.asked.var(&it.grant.name).unwrap_or_default()))
            .collect()
    }

    pub(super) fn write_trust(&self, folder: &Folder) -> Result<()> {
        match self.record.decision().secrets {
            Some(_) => gateway::trust::begin(folder, self.record.spec(), &self.asked),
            None => Ok(()),
        }
    }
}

struct Inputs<'a> {
    runtime: &'a Runtime,
    policy: &'a Policy,
    id: &'a str,
    options: RunOptions,
    choice: &'a Choice,
    has_secrets: bool,
}

impl Inputs<'_> {
    fn confine(&self, bundle: Bundle, joins: Joins) -> Result<(Record, Profiles, Option<Volumes>)> {
        let Bundle { path, spec } = bundle;
        keep_sysctls_inside(&spec, &joins)?;
        let audit_log = audit::path(&self.policy.node.audit_log);
        let cgroups_path = spec.linux.cgroups_path.clone();
        let placement = Placement {
            id: self.id,
            path: &cgroups_path,
            systemd: self.runtime.systemd_cgroup,
            rootless: self.runtime.rootless.unwrap_or_else(host::is_rootless),
            required: self.choice.tier > Tier::Trusted,
        };
        let mut cgroup = Cgroup::locate(&placement)?;
        let volumes = Volumes::of(
            &self.runtime.store,
            self.id,
            &spec,
            self.choice,
            &self.options,
        )?;
        let mut facts = Facts {
            secrets: self.options.secrets.clone(),
            seed: self
                .has_secrets
                .then(|| self.options.seed.map_or_else(host::random, Ok))
                .transpose()?,
            ..self.facts(&spec, &path, joins, &cgroup, audit_log.as_deref())?
        };
        if self.choice.tier > Tier::Trusted {
            let binds = volumes.as_ref().map_or(&[][..], |it| &it.binds);
            let tables = self.choice.tables(self.policy);
            protected::survey(&mut facts, &spec, binds, self.policy, &tables)?;
            let explained = Some(path.as_path()).filter(|_| self.options.is_explained);
            facts.rivals = volumes.as_ref().map_or(Ok(Vec::new()), |it| {
                it.rivals(&self.runtime.store, explained)
            })?;
        }
        let (confined, profiles) = policy::confine(spec, self.choice.clone(), self.policy, &facts)?;
        backend::of_kind(self.choice.backend).check(confined.decision())?;
        cgroup.annotate(&confined.spec().annotations)?;
        let rdt = confined.spec().linux.intel_rdt.as_ref();
        let record = Record {
            id: self.id.into(),
            bundle: path,
            created: SystemTime::now(),
            resctrl: rdt
                .map(|it| resctrl::Group::locate(self.id, it))
                .transpose()?,
            options: self.options.clone(),
            gateway_cgroup: gateway::foresee(&confined, &placement)?,
            confined,
            cgroup,
            audit_log,
        };
        Ok((record, profiles, volumes))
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
        let (tables, reach) = (&self.choice.tables(self.policy), self.options.reach.clone());
        let workspace = self.options.workspace.clone();
        let has_named_paths = !self.options.real_paths.is_empty();
        if tables.is_empty() && !has_named_paths && !self.options.notifies {
            return Ok(Facts {
                reach,
                ..Facts::default()
            });
        }
        let named = self.policy.profiles.values().map(|it| &it.rules);
        let all = [&self.policy.standard, &self.policy.untrusted]
            .into_iter()
            .chain(named);
        let profiles = all.filter_map(|rules| rules.seccomp_profile.as_deref());
        let own = [self.runtime.store.root(), &self.policy.path]
            .into_iter()
            .chain(OWN_FOLDERS.map(Path::new));
        let own_files: Vec<PathBuf> = own
            .chain(audit_log)
            .chain(profiles)
            .map(Into::into)
            .collect();
        let files = facts::files(spec, &self.options, tables, &own_files)?;
        let folder = match files.get(self.runtime.store.root()) {
            Some(root) => root.real.join(self.id),
            None => self.runtime.store.real_path(self.id)?,
        };
        let read = |path: &Path| Ok((path.into(), trusted_file::seccomp_profile(path)?));
        let profiles = self.choice.seccomp_profiles(self.policy).into_iter();
        let read: Result<_> = profiles.filter_map(|(_, path)| path).map(read).collect();
        let limits_cpus = tables.iter().any(|it| it.cpu_default.is_some());
        let store = &self.runtime.store;
        let guest_owner = self
            .choice
            .guest_owner
            .as_ref()
            .map(|id| store.get(id))
            .transpose()?;
        let mut facts = Facts {
            joins,
            guest_limits: guest_owner.map(|it| it.record.spec().linux.resources.binding()),
            files,
            operators_profiles: read.map_err(Error::unenforceable)?,
            folder,
            reach,
            names_user: self.options.names_user,
            own_files,
            has_named_paths,
            bundle: bundle.into(),
            no_pivot: self.options.no_pivot,
            landlock_abi: sys::task::landlock_abi(),
            parent_cpus: limits_cpus.then(|| cgroup.parent_cpu_limit()).flatten(),
            pod: audit::Pod::of(spec).and_then(|it| it.uid),
            workspace,
            is_rootless: host::is_rootless(),
            is_nodes_root: host::is_nested_root(),
            own_ids: [self.id]
                .into_iter()
                .chain(spec.pinned_pod())
                .map(String::from)
                .collect(),
            notifies: self.options.notifies,
            actor: self.options.actor,
            disk: self.options.disk.clone(),
            beneath: self.options.beneath.clone(),
            ..Facts::default()
        };
        super::origins::trace(&mut facts, spec, tables)?;
        network::facts(
            &mut facts,
            store,
            spec,
            self.choice.tier,
            &self.policy.gateway,
        )?;
        Ok(facts)
    }
}

/// Where other calls of Stockade on this node keep their policy and state.
const OWN_FOLDERS: [&str; 5] = [
    "/etc/stockade",
    "/run/stockade",
    host::DATA,
    crate::store::lease::REGISTRY,
    network::LOCK_FILE,
];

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
