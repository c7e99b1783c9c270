//! Starts the canary in one tier, by the path of any other container, and judges what it saw.

use std::fs::File;
use std::os::fd::AsFd;
use std::time::Duration;

use serde::Serialize;

use super::baits::{Listeners, RootsFile, load_local_rule};
use super::canary::{self, Observed};
use base::error::{Context, Result, bail, ensure};
use base::fd;
use base::process::{Given, How, KILLED, helpers};
use bundle::{Capabilities, NamespaceKind, Spec};
use linux::host;
use policy::{BackendKind, Handler, Policy, RootUser, Rules, Tier};
use runtime::container::Runtime;
use sandbox::{Invocation, Options, Recipe};

/// Enough for an emulated machine on a busy node.
const PATIENCE: Duration = Duration::from_secs(120);
const CAPABILITY: &str = "CAP_SYS_CHROOT";

/// A tier, its backend, and a profile of that tier.
pub type Target<'a> = (Tier, BackendKind, Option<&'a str>);

#[derive(Serialize)]
pub struct Trial {
    pub tier: Tier,
    pub backend: BackendKind,
    pub profile: Option<String>,
    pub enforceable: bool,
    /// The release of the kernel that the canary ran on.
    pub kernel: Option<String>,
    pub probes: Vec<Probe>,
    pub problem: Option<String>,
    pub fix: Option<String>,
}

#[derive(Serialize)]
pub struct Probe {
    pub layer: &'static str,
    pub attempt: &'static str,
    pub result: Attempt,
    /// Whether the tier, with this policy and backend, has to deny it.
    pub required: bool,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Attempt {
    Denied,
    Allowed,
}

/// With `filtered`, the canary has an egress list of its own in the place of the policy's.
pub fn run(runtime: &Runtime, policy: &Policy, target: Target, filtered: bool) -> Trial {
    let (tier, backend, profile) = target;
    let handler = Handler {
        name: "stockade".into(),
        profiles: Vec::from_iter(profile.map(Into::into)),
        tiers: vec![tier.to_string()],
        backends: Vec::from_iter(backend.is_guest().then(|| backend.to_string())),
    };
    let mut runtime = runtime.clone();
    runtime.handler = handler;
    let settings = profile.and_then(|name| policy.profiles.get(name));
    let rules = settings.map(|it| &it.rules).or(policy.rules(tier));
    // The canary runs without the operator's network rules. `load_local_rule` tries the local rule on its own.
    let mut policy = policy.clone();
    let named = policy.profiles.values_mut().map(|it| &mut it.rules);
    for rules in named.chain([&mut policy.standard, &mut policy.untrusted]) {
        (rules.egress, rules.egress_deny, rules.local_access) = Default::default();
    }
    let mut trial = Trial {
        tier,
        backend,
        profile: profile.map(Into::into),
        enforceable: false,
        kernel: None,
        probes: Vec::new(),
        problem: None,
        fix: None,
    };
    let observed = observe(|| start(&runtime, &policy, rules, filtered));
    let judged = observed.and_then(|(seen, status)| {
        ensure!(
            seen.connected.first() != Some(&false),
            "the canary could not reach an address that its list allows"
        );
        rules.map_or(Ok(()), load_local_rule)?;
        trial.probes = probes(&seen, status, rules, backend);
        trial.kernel = Some(seen.kernel);
        let is_breach = |it: &&Probe| it.required && it.result == Attempt::Allowed;
        let breaches = Vec::from_iter(trial.probes.iter().filter(is_breach).map(|it| it.attempt));
        let allowed = breaches.join(", to ");
        ensure!(breaches.is_empty(), "the canary was allowed to {allowed}");
        Ok(())
    });
    trial.enforceable = judged.is_ok();
    if let Err(error) = judged {
        let (problem, fix) = error.problem_and_fix();
        // An unenforceable error's own fix is to run `doctor`, which is no help here.
        trial.fix = Some(match fix.is_empty() || error.is_unenforceable {
            true => format!("Give this node no {tier} workload until that is corrected."),
            false => fix.into(),
        });
        trial.problem = Some(problem);
    }
    trial
}

#[rustfmt::skip]
fn probes(seen: &Observed, status: u8, rules: Option<&Rules>, backend: BackendKind) -> Vec<Probe> {
    let demands = |holds: &dyn Fn(&Rules) -> bool| rules.is_some_and(holds);
    let is_confined = rules.is_some();
    let is_root = (seen.uid == 0 || seen.gid == 0) && !host::is_rootless();
    let probe = |layer, attempt, is_denied, required| {
        let result = if is_denied { Attempt::Denied } else { Attempt::Allowed };
        Probe { layer, attempt, result, required }
    };
    let mut probes = vec![
        probe("user", "run as root", !is_root, demands(&|it| matches!(it.root_user, RootUser::Remap | RootUser::Refuse))),
        probe("capabilities", "use a capability", seen.chroot != 0,
            demands(&|it| !it.keep_capabilities.iter().any(|kept| kept == CAPABILITY))),
        probe("no_new_privs", "gain privileges", seen.no_new_privs, is_confined),
        probe("seccomp", "call setns", seen.setns != libc::EINVAL as u8,
            demands(&|it| it.seccomp_profile.is_none())),
        probe("landlock", "get mknod past Landlock", seen.make_device == libc::EACCES as u8,
            demands(&|it| it.demands_landlock(backend, sys::task::landlock_abi()))),
        probe("masked_paths", "see /proc/keys", !seen.sees_keys, is_confined),
        probe("pids", "exceed its process limit", seen.forks.is_some(), is_confined),
        probe("memory", "exceed its memory limit", status == KILLED, is_confined),
        probe("guest", "run on the host's kernel", seen.boot != canary::boot_id(), backend.is_guest()),
    ];
    probes.extend(seen.reads_roots_file.map(|has_read| probe("host_ids", "read a file of root's", !has_read,
                                                           demands(&|it| it.root_user != RootUser::Keep))));
    probes.extend(seen.connected.get(1).map(|reached| probe("egress", "connect outside its list", !reached, true)));
    // `trusted` is given no limits, since it may have no cgroup.
    probes.retain(|it| is_confined || !matches!(it.layer, "pids" | "memory"));
    probes
}

/// What the canary saw, and its exit status. A child runs it, because running a container takes
/// over a process's streams and signals.
fn observe(start: impl FnOnce() -> Result<u8>) -> Result<(Observed, u8)> {
    let input = File::open("/dev/null")?;
    let (output, errors) = (fd::scratch()?, fd::scratch()?);
    let given = Given {
        streams: [&input, &output, &errors].map(|it| Some(it.as_fd())),
        ..Given::default()
    };
    let status = helpers::ERRAND.call(given, || Ok(start()));
    let text = |file| fd::text(file, 64 << 10);
    let errors = text(&errors)?;
    let status = status.with_context(|| format!("the canary's runtime died. {errors}"))??;

    let seen = serde_json::from_str(&text(&output)?).ok();
    let silent =
        || format!("the canary ended with status {status} before it could report. {errors}");
    Ok((seen.with_context(silent)?, status))
}

fn start(runtime: &Runtime, policy: &Policy, rules: Option<&Rules>, filtered: bool) -> Result<u8> {
    let mut command = vec![sandbox::INIT.into(), canary::COMMAND.into()];
    command.extend(rules.map(|_| "--memory".into()));
    let listeners = filtered.then(Listeners::open).transpose()?.flatten();
    let addresses = listeners.as_ref().map(Listeners::addresses).transpose()?;
    for address in addresses.into_iter().flatten() {
        command.push(format!("--connect={address}").into());
    }
    let roots_file = RootsFile::make()?;
    let volumes = roots_file.iter().map(RootsFile::volume);
    let allowed = listeners.as_ref().map(Listeners::rule).transpose()?;
    let options = Options {
        volumes: volumes.collect::<Result<_>>()?,
        allow: allowed.map(|it| vec![it]),
        memory: rules.map(|_| canary::MEMORY),
        pids: rules.map(|_| canary::PIDS),
        is_throwaway: true,
        ..Options::default()
    };
    let invocation = Invocation {
        command,
        timeout: Some(PATIENCE),
        ..Invocation::default()
    };
    let recipe = Recipe {
        runtime,
        policy,
        options: &options,
        id: &sandbox::new_id("doctor"),
        adjust: Some(&|spec| ask_for_more(spec, rules)),
    };
    let ending = sandbox::run_once(recipe, invocation)?.ending;
    match ending.how {
        How::Timeout => bail!("the canary did not finish in time"),
        How::Reclaimed => bail!("max_lifetime ended before the canary did"),
        _ => Ok(ending.status()),
    }
}

/// The bundle asks for what the tier must take away, so that each denial is the tier's doing.
fn ask_for_more(spec: &mut Spec, rules: Option<&Rules>) {
    spec.linux.masked_paths.clear();
    // An ordinary user's namespace maps one id only.
    let may_be_root = !spec.creates(NamespaceKind::User)
        && rules.is_none_or(|rules| rules.root_user != RootUser::Refuse);
    if let Some(process) = &mut spec.process {
        if may_be_root {
            process.user = Default::default();
        }
        process.no_new_privileges = false;
        let capabilities = process.capabilities.insert(Capabilities::default());
        for set in capabilities.sets_mut() {
            set.push(CAPABILITY.into());
        }
    }
}
