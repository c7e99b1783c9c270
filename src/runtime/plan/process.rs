//! One process, ready to execute. `create` and `exec` share it.

use std::collections::BTreeSet;
use std::ffi::CString;
use std::str::FromStr;

use nix::sys::resource::Resource;

use super::tuning;
use base::error::{Context, Result, bail, ensure};
use base::variables;
use bundle::{ConsoleSize, ContainerPath, IdMapping, NamespaceKind, Process, Spec};
use linux::enforce::credentials::{Capabilities, Credentials};
use linux::enforce::labels::Labels;
use linux::enforce::program::Program;
use linux::enforce::rlimits::Rlimit;
use linux::enforce::tuning::Tuning;
use policy::{Confined, Layers};
use seccomp::Filter;

const RLIMITS: [(&str, Resource); 16] = [
    ("RLIMIT_AS", Resource::RLIMIT_AS),
    ("RLIMIT_CORE", Resource::RLIMIT_CORE),
    ("RLIMIT_CPU", Resource::RLIMIT_CPU),
    ("RLIMIT_DATA", Resource::RLIMIT_DATA),
    ("RLIMIT_FSIZE", Resource::RLIMIT_FSIZE),
    ("RLIMIT_LOCKS", Resource::RLIMIT_LOCKS),
    ("RLIMIT_MEMLOCK", Resource::RLIMIT_MEMLOCK),
    ("RLIMIT_MSGQUEUE", Resource::RLIMIT_MSGQUEUE),
    ("RLIMIT_NICE", Resource::RLIMIT_NICE),
    ("RLIMIT_NOFILE", Resource::RLIMIT_NOFILE),
    ("RLIMIT_NPROC", Resource::RLIMIT_NPROC),
    ("RLIMIT_RSS", Resource::RLIMIT_RSS),
    ("RLIMIT_RTPRIO", Resource::RLIMIT_RTPRIO),
    ("RLIMIT_RTTIME", Resource::RLIMIT_RTTIME),
    ("RLIMIT_SIGPENDING", Resource::RLIMIT_SIGPENDING),
    ("RLIMIT_STACK", Resource::RLIMIT_STACK),
];

#[derive(Clone, Debug)]
pub struct ProcessPlan {
    pub program: Program,
    pub cwd: ContainerPath,
    pub umask: u32,
    /// The size of the terminal, if it is to have one.
    pub terminal: Option<ConsoleSize>,
    pub credentials: Credentials,
    /// Who the process is on the host.
    pub host_uid: u32,
    pub rlimits: Vec<Rlimit>,
    pub oom_score_adj: Option<i32>,
    pub tuning: Tuning,
    /// For an exec: its CPUs before and after it joins the cgroup.
    pub affinity: [Option<Vec<usize>>; 2],
    pub labels: Labels,
    pub no_new_privileges: bool,
    /// Where Landlock allows writing, if it applies.
    pub landlock: Option<Vec<ContainerPath>>,
    pub filter: Option<Filter>,
    /// Settings that the specification says to pass over with a warning.
    pub warnings: Vec<String>,
}

impl ProcessPlan {
    pub fn new(confined: &Confined) -> Result<Self> {
        let mut plan = Self::unjudged(confined.spec(), confined.layers())?;
        plan.host_uid += super::ids::lease(confined).unwrap_or(0);
        Ok(plan)
    }

    /// As for [`super::Plan::unjudged`].
    pub fn unjudged(spec: &Spec, layers: &Layers) -> Result<Self> {
        let process = spec.process.as_ref();
        let process = process.context("process property must not be empty")?;
        let (cwd, size) = (&process.cwd, process.console_size.unwrap_or_default());
        ensure!(
            !cwd.is_empty(),
            "process.cwd: Cwd property must not be empty"
        );
        let is_absolute = cwd.starts_with('/');
        ensure!(is_absolute, "process.cwd: Cwd must be an absolute path");
        let oom_score_adj = process.oom_score_adj;
        ensure!(
            oom_score_adj.is_none_or(|n| (-1000..=1000).contains(&n)),
            "process.oomScoreAdj must be from -1000 to 1000"
        );
        let mut warnings = Vec::new();
        let credentials = Credentials {
            uid: process.user.uid,
            gid: process.user.gid,
            groups: process.user.additional_gids.clone(),
            capabilities: capabilities(process.capabilities.as_ref(), &mut warnings),
            admin_until_exec: layers.filter.is_some() && !process.no_new_privileges,
        };
        Ok(Self {
            program: program(process)?,
            cwd: ContainerPath::new(cwd),
            umask: process.user.umask.unwrap_or(0o022) & 0o777,
            terminal: process.terminal.then_some(size),
            host_uid: host_uid(&credentials, spec)?,
            credentials,
            rlimits: rlimits(&process.rlimits)?,
            oom_score_adj,
            tuning: tuning::plan(process, &spec.linux)?,
            affinity: tuning::affinity(process)?,
            labels: Labels {
                apparmor: process.apparmor_profile.clone(),
                selinux: process.selinux_label.clone(),
            },
            no_new_privileges: process.no_new_privileges,
            landlock: layers.landlock.then(|| writable_places(spec)),
            filter: layers.filter.clone(),
            warnings,
        })
    }
}

fn program(process: &Process) -> Result<Program> {
    let args = c_strings(process.args.iter(), "process.args")?;
    ensure!(!args.is_empty(), "process.args: args must not be empty");
    let lacks_name = |it: &String| variables::split(it).is_none_or(|(name, _)| name.is_empty());
    // The entry may be a secret, so the error gives only its place.
    if let Some(index) = process.env.iter().position(lacks_name) {
        bail!("process.env[{index}]: invalid environment variable: it is not NAME=VALUE");
    }
    let env = c_strings(variables::last_of_each(&process.env), "process.env")?;
    Ok(Program { args, env })
}

fn c_strings<'a>(texts: impl Iterator<Item = &'a String>, field: &str) -> Result<Vec<CString>> {
    let strings = Option::from_iter(texts.map(|it| CString::new(it.as_str()).ok()));
    strings.with_context(|| format!("{field} contains a NUL byte"))
}

fn host_uid(credentials: &Credentials, spec: &Spec) -> Result<u32> {
    let (uid, gid) = (&credentials.uid, &credentials.gid);
    // To the kernel, -1 means "leave it as it is", which here would be root.
    let mut ids = [uid, gid].into_iter().chain(&credentials.groups);
    if let Some(id) = ids.find(|&&id| id == u32::MAX) {
        bail!("process.user: {id} is not a valid id");
    }
    if spec.namespace(NamespaceKind::User).is_none() {
        return Ok(*uid);
    }
    let unmapped = |kind: &str, id: &u32| {
        format!("process.user: {kind} {id} is not mapped in the user namespace")
    };
    IdMapping::to_host(&spec.linux.gid_mappings, *gid).with_context(|| unmapped("gid", gid))?;
    IdMapping::to_host(&spec.linux.uid_mappings, *uid).with_context(|| unmapped("uid", uid))
}

fn capabilities(sets: Option<&bundle::Capabilities>, warnings: &mut Vec<String>) -> Capabilities {
    let Some(sets) = sets else {
        return Capabilities::default();
    };
    let mut unknown = BTreeSet::new();
    let mut mask = |names: &[String]| {
        let mut mask = 0;
        for name in names {
            match caps::Capability::from_str(name) {
                Ok(capability) => mask |= capability.bitmask(),
                Err(_) => _ = unknown.insert(name.clone()),
            }
        }
        mask
    };
    let masks = Capabilities {
        bounding: mask(&sets.bounding),
        effective: mask(&sets.effective),
        permitted: mask(&sets.permitted),
        inheritable: mask(&sets.inheritable),
        ambient: mask(&sets.ambient),
    };
    if !unknown.is_empty() {
        let unknown = Vec::from_iter(unknown);
        warnings.push(format!(
            "ignoring unknown or unavailable capabilities: {unknown:?}"
        ));
    }
    masks
}

fn rlimits(limits: &[bundle::Rlimit]) -> Result<Vec<Rlimit>> {
    let mut planned: Vec<Rlimit> = Vec::new();
    for bundle::Rlimit { kind, soft, hard } in limits {
        let resource = tuning::number(&RLIMITS, kind, "process.rlimits: wrong rlimit value")?;
        let is_new = planned.iter().all(|other| other.resource != resource);
        ensure!(is_new, "process.rlimits: {kind} is listed twice");
        ensure!(
            soft <= hard,
            "process.rlimits: the soft limit of {kind} is above its hard limit"
        );
        planned.push(Rlimit {
            resource,
            soft: *soft,
            hard: *hard,
        });
    }
    Ok(planned)
}

fn writable_places(spec: &Spec) -> Vec<ContainerPath> {
    let root = (!spec.root.readonly).then(ContainerPath::default);
    // The root's rule covers all beneath it, but `mq_open` reaches its filesystem by no path.
    let needs_rule = |mount: &&bundle::Mount| {
        !mount.is_read_only() && (spec.root.readonly || mount.kind == "mqueue")
    };
    let mounts = spec.mounts.iter().filter(needs_rule);
    Vec::from_iter(mounts.map(|it| it.destination.clone()).chain(root))
}
