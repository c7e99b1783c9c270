//! Everything that `create` decides before it makes anything. `explain` shows the same result.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::refusal::as_refusal;
use super::volumes::Volumes;
use super::{Runtime, facts, gateway, joins, network, protected, trusted_file};
use crate::plan::Plan;
use crate::store::{Folder, Record, RunOptions};
use crate::{audit, backend};
use base::error::{Context, Error, Result};
use bundle::{Bundle, NamespaceKind, Process, Spec};
use egress::secret::{Secret, Value};
use linux::enforce::cgroup::{Cgroup, Placement};
use linux::enforce::resctrl;
use linux::host;
use policy::{Choice, Facts, Joins, Policy, Profiles, Tier};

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
    let has_secrets = !options.secrets.is_empty() || choice.names_secrets(policy, &bundle.spec);
    let inputs = Inputs {
        has_secrets,
        runtime,
        policy,
        id,
        options,
        choice: &choice,
    };
    let decided = inputs.confine(bundle, joins, inodes);
    decided.map_err(|error| Stopped {
        error: as_refusal(error, choice.tier),
        choice: Some(choice.into()),
    })
}

impl Decided {
    pub fn plan(&self) -> Result<Plan> {
        let mut plan = Plan::new(&self.record.confined)
            .with_context(|| self.record.bundle.join("config.json").display().to_string())?;
        plan.namespaces.expected_inodes.clone_from(&self.inodes);
        Ok(plan)
    }

    /// The secrets' real values, in the order of the record's secrets.
    pub(super) fn values(&self) -> Result<Vec<Value>> {
        let value = |it: &Secret| Value::new(self.asked.var(&it.grant.name).unwrap_or_default());
        self.record.confined.secrets().iter().map(value).collect()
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
    fn confine(
        &self,
        bundle: Bundle,
        joins: Joins,
        inodes: Vec<(NamespaceKind, u64)>,
    ) -> Result<Decided> {
        let (Bundle { path, spec }, store) = (bundle, &self.runtime.store);
        let asked = spec.process.as_ref().filter(|_| self.has_secrets).cloned();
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
        let volumes = Volumes::of(store, self.id, &spec, self.choice, &self.options)?;
        let mut facts = self.facts(&spec, &path, joins, &cgroup, audit_log.as_deref())?;
        facts.secrets = self.options.secrets.clone();
        if self.has_secrets {
            facts.seed = Some(self.options.seed.map_or_else(host::random, Ok)?);
        }
        if self.choice.tier > Tier::Trusted {
            let binds = volumes.as_ref().map_or(&[][..], |it| &it.binds);
            let tables = self.choice.tables(self.policy);
            protected::survey(&mut facts, &spec, binds, self.policy, &tables)?;
            let explained = Some(path.as_path()).filter(|_| self.options.is_explained);
            if let Some(volumes) = &volumes {
                facts.rivals = volumes.rivals(store, explained)?;
            }
        }
        let (confined, profiles) = policy::confine(spec, self.choice.clone(), self.policy, &facts)?;
        backend::of_kind(self.choice.backend).check(confined.decision())?;
        cgroup.annotate(&confined.spec().annotations)?;
        let rdt = confined.spec().linux.intel_rdt.as_ref();
        let resctrl = rdt.map(|it| resctrl::Group::locate(self.id, it));
        let record = Record {
            id: self.id.into(),
            bundle: path,
            created: SystemTime::now(),
            resctrl: resctrl.transpose()?,
            options: self.options.clone(),
            gateway_cgroup: gateway::foresee(&confined, &placement)?,
            confined,
            cgroup,
            audit_log,
        };
        Ok(Decided {
            record,
            profiles,
            inodes,
            asked: asked.unwrap_or_default(),
            volumes,
        })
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
        let named_paths = self.options.real_paths.clone();
        if tables.is_empty() && named_paths.is_empty() && !self.options.notifies {
            return Ok(Facts {
                joins,
                reach,
                ..Facts::default()
            });
        }
        let store = &self.runtime.store;
        let mut own_files = vec![store.root().into(), self.policy.path.clone()];
        own_files.extend(OWN_FOLDERS.map(PathBuf::from));
        own_files.extend(audit_log.map(PathBuf::from));
        let all_tables = self.policy.all_tables();
        own_files.extend(all_tables.filter_map(|it| it.seccomp_profile.clone()));
        let files = facts::files(spec, &self.options, tables, &own_files)?;
        let folder = match files.get(store.root()) {
            Some(root) => root.real.join(self.id),
            None => store.real_path(self.id)?,
        };
        let read = |path: &Path| Ok((path.into(), trusted_file::seccomp_profile(path)?));
        let profiles = self.choice.seccomp_profiles(self.policy).into_iter();
        let read: Result<_> = profiles.filter_map(|(_, path)| path).map(read).collect();
        let limits_cpus = tables.iter().any(|it| it.cpu_default.is_some());
        let guest_owner = self.choice.guest_owner.as_ref().map(|id| store.get(id));
        let guest_owner = guest_owner.transpose()?;
        let joined = joins.containers().map(|(_, peer)| peer.id.as_str());
        let own_ids = [self.id].into_iter().chain(spec.pinned_pod()).chain(joined);
        let own_ids = own_ids.map(String::from).collect();
        let mut facts = Facts {
            joins,
            guest_limits: guest_owner.map(|it| it.record.spec().linux.resources.binding()),
            files,
            operators_profiles: read.map_err(Error::unenforceable)?,
            folder,
            reach,
            names_user: self.options.names_user,
            own_files,
            named_paths,
            bundle: bundle.into(),
            no_pivot: self.options.no_pivot,
            landlock_abi: sys::task::landlock_abi(),
            parent_cpus: limits_cpus.then(|| cgroup.parent_cpu_limit()).flatten(),
            pod: audit::Pod::of(spec).and_then(|it| it.uid),
            workspace,
            is_rootless: host::is_rootless(),
            is_nested_root: host::is_nested_root(),
            own_ids,
            notifies: self.options.notifies,
            actor: self.options.actor,
            disk: self.options.disk.clone(),
            beneath: self.options.beneath.clone(),
            ..Facts::default()
        };
        super::origins::trace(&mut facts, spec, tables)?;
        let gateway = &self.policy.gateway;
        network::facts(&mut facts, store, spec, self.choice.tier, gateway)?;
        Ok(facts)
    }
}

/// Where other calls of Stockade on this node keep their policy and state.
const OWN_FOLDERS: [&str; 6] = [
    "/etc/stockade",
    "/run/stockade",
    host::DATA,
    crate::store::lease::REGISTRY,
    crate::store::spares::ROOT,
    network::LOCK_FILE,
];
