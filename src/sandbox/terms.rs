//! What a sandbox starts with: its options with their secrets, and a policy that is no looser than its first.

use std::ffi::OsString;
use std::time::SystemTime;

use crate::format::{KEPT_VERSION, Origin, Stored};
use crate::{Description, Options, environment};
use base::error::{Context, Error, Result};
use base::mirror::Mirror;
use base::variables::split;
use linux::host;
use policy::{Policy, Reach};
use runtime::container::{self, Runtime};
use runtime::store::{Container, Store};

pub struct Terms {
    pub runtime: Runtime,
    pub policy: Policy,
    pub options: Options,
}

impl Stored {
    /// Its options still have their secrets' values.
    pub(crate) fn new(
        runtime: &Runtime,
        options: &Options,
        origin: Origin,
        wanted: &Description,
    ) -> Result<Self> {
        // A path such as /dev/fd/7 means nothing to a later command.
        let file = runtime
            .policy_file
            .as_ref()
            .and_then(|it| std::fs::canonicalize(it).ok());
        let is_lasting = !runtime.policy_path().starts_with("/dev/fd")
            && !runtime.policy_path().starts_with("/proc");
        Ok(Self {
            version: KEPT_VERSION,
            handler: Mirror::of(&runtime.handler),
            policy_file: file.filter(|_| is_lasting).map(Into::into),
            systemd_cgroup: runtime.systemd_cgroup,
            rootless: runtime.rootless,
            policy: runtime.policy_source()?,
            options: Mirror::of(options),
            placeholders: Vec::new(),
            seed: host::random()?,
            origin,
            ports: wanted.ports.clone(),
            fixed_ports: Vec::from_iter(wanted.ports.iter().map(|it| it.host).filter(|&it| it > 0)),
            idle_timeout: wanted.idle_timeout,
            owner: wanted.owner.clone(),
            born: SystemTime::now(),
            deadline: None,
            shown: None,
        })
    }

    /// How it was made, with the policy file that a later command names in the place of its own.
    pub(crate) fn runtime(&self, store: &Store, policy_file: Option<OsString>) -> Runtime {
        Runtime {
            store: store.clone(),
            handler: self.handler.clone().back(),
            policy_file: policy_file.or(self.policy_file.clone()),
            systemd_cgroup: self.systemd_cgroup,
            rootless: self.rootless,
        }
    }

    /// The same, with a placeholder wherever it has the value of one of the container's secrets.
    pub(crate) fn concealed(&self, container: &Container) -> Result<Self> {
        let mut options: Options = self.options.clone().back();
        let (texts, others) = options.variables();
        [_, options.env] = container::conceal(container, Vec::new(), [texts, others].concat())?;
        let secrets = container.record.confined.secrets().iter();
        let given = secrets.filter(|it| {
            options
                .env
                .iter()
                .any(|entry| it.grant.is_set_by(entry.as_encoded_bytes()))
        });
        Ok(Self {
            placeholders: given
                .map(|it| (it.grant.name.clone(), it.placeholder.clone()))
                .collect(),
            options: Mirror::of(&options),
            ..self.clone()
        })
    }

    /// The opposite of [`Self::concealed`], with the values that `callers` has.
    pub(crate) fn revealed(mut self, callers: &[OsString]) -> Result<Self> {
        let mut options: Options = self.options.back();
        for (name, placeholder) in std::mem::take(&mut self.placeholders) {
            let entry = environment::needed(&name, callers);
            let entry = entry
                .context("a secret's value is never stored, so it needs that again")
                .map_err(Error::invalid)?;
            let value = split(&entry).and_then(|(_, value)| value.to_str());
            let value = value.with_context(|| format!("the value of {name} is not text"))?;
            for entry in &mut options.env {
                if let Some(text) = entry.to_str() {
                    *entry = text.replace(&placeholder, value).into();
                }
            }
        }
        Ok(Self {
            options: Mirror::of(&options),
            ..self
        })
    }

    /// `today` is the text of the policy that `runtime` names.
    pub(crate) fn terms(
        &self,
        mut runtime: Runtime,
        today: Result<Option<String>>,
    ) -> Result<Terms> {
        let mut options: Options = self.options.clone().back();
        let mut first = runtime.policy_of(Ok(self.policy.clone()))?;
        if options.wants_root {
            first.contain_root(&runtime.handler)?;
        }
        if today.as_ref() == Ok(&self.policy) {
            return Ok(Terms {
                runtime,
                policy: first,
                options,
            });
        }
        // A profile that has gained a list since would give it a network.
        if matches!(
            first.reach(&runtime.handler, options.allow.as_deref()),
            Reach::Loopback
        ) {
            options.allow = Some(Vec::new());
        }
        let mut policy = runtime.policy_of(today)?;
        runtime.handler = policy.keep_to(&first, &runtime.handler, options.wants_root)?;
        let choice = runtime.handler.choose(&policy)?;
        let lifetime = policy.foresee(&choice).and_then(|it| it.max_lifetime);
        if lifetime.is_some_and(|it| self.born.elapsed().is_ok_and(|age| age >= it)) {
            let fix = "`sandbox get` still copies its files out.";
            return Err(Error::refused(
                choice.tier,
                "has a max_lifetime now, and the sandbox is older",
                fix,
            ));
        }
        Ok(Terms {
            runtime,
            policy,
            options,
        })
    }

    /// For reading its files whatever today's policy says. Only the init will run, with no network and no secret, and it
    /// can write nothing of the host's.
    pub(crate) fn terms_to_read(&self, runtime: Runtime) -> Result<Terms> {
        let audit_log = runtime.policy().map(|it| it.node.audit_log);
        let mut terms = self.terms(runtime, Ok(self.policy.clone()))?;
        if let Ok(audit_log) = audit_log {
            terms.policy.node.audit_log = audit_log;
        }
        terms.policy.is_adjusted = true;
        let options = &mut terms.options;
        (options.allow, options.env, options.secrets) = (Some(Vec::new()), Vec::new(), Vec::new());
        let is_there = |it: &crate::Volume| std::path::Path::new(&it.source).exists();
        options.volumes.retain(is_there);
        options.workspace.take_if(|it| !is_there(it));
        options
            .volumes
            .iter_mut()
            .chain(&mut options.workspace)
            .for_each(|it| it.read_only = true);
        Ok(terms)
    }
}
