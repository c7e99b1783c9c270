//! Takes the values of a container's secrets out of its bundle, and has its clients trust its gateway.

use super::{Choice, Confined, Confiner, Facts, Policy, Reach, Tier, mounts};
use base::error::{Context, Result};
use bundle::{Hook, NamespaceKind, Process, Spec};
use egress::secret::{self, Grant, Place, Secret, Value};
use egress::{Attempt, Egress, Surroundings};

pub const SECRETS_ANNOTATION: &str = "dev.stockade.secrets";

/// The folder with the gateway's certificate: its name in the state folder, and its path in the container. That is
/// on `/dev`, so that no image needs a place for it, or keeps it.
pub const TRUST: &str = "trust";
pub const TRUST_INSIDE: &str = "/dev/stockade-trust";

/// Each file there, and the variables that name it. Clients take the first in the place of their roots, and the
/// second beside them.
pub const TRUST_FILES: [(&str, &[&str]); 2] = [
    (
        "bundle.pem",
        &[
            "SSL_CERT_FILE",
            "REQUESTS_CA_BUNDLE",
            "CURL_CA_BUNDLE",
            "GIT_SSL_CAINFO",
            "CARGO_HTTP_CAINFO",
            "AWS_CA_BUNDLE",
            "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
        ],
    ),
    ("authority.pem", &["NODE_EXTRA_CA_CERTS", "DENO_CERT"]),
];

pub const WGET_FILE: &str = "wgetrc";

const RULE: &str = "shows no secret's value";

fn annotated(tier: Tier, spec: &Spec) -> Result<Vec<Grant>> {
    let text = spec.annotation(SECRETS_ANNOTATION).unwrap_or_default();
    secret::list(text.split_whitespace()).or_else(|error| {
        let why = format!("can't read the annotation {SECRETS_ANNOTATION}: {error}");
        tier.refuse(why, "It takes entries with spaces between them.")
    })
}

fn value<'a>(spec: &'a Spec, grant: &Grant) -> Option<&'a str> {
    let process = spec.process.as_ref()?;
    process.var(&grant.name).filter(|it| !it.is_empty())
}

fn is_held(secrets: &[Secret], grant: &Grant) -> bool {
    secrets.iter().any(|held| held.grant.name == grant.name)
}

impl Choice {
    /// Whether the policy or the bundle's annotation names any secret for a container with this choice.
    pub fn names_secrets(&self, policy: &Policy, spec: &Spec) -> bool {
        let is_listed = self.tables(policy).iter().any(|it| !it.secrets.is_empty());
        is_listed || spec.annotation(SECRETS_ANNOTATION).is_some()
    }
}

/// A trusted container would run with the secret's value in sight.
pub(super) fn refuse_in_trusted(spec: &Spec, facts: &Facts) -> Result<()> {
    let annotated = annotated(Tier::Trusted, spec)?;
    let mut asked = annotated.iter().chain(&facts.secrets);
    let Some(grant) = asked.find(|it| value(spec, it).is_some()) else {
        return Ok(());
    };
    let why = format!("has no gateway, and so can't keep {} a secret", grant.name);
    let fix = "Use the standard or the untrusted tier, with an egress list.";
    Tier::Trusted.refuse(why, fix)
}

/// Each `listed` secret for which `asked` has a host that the list lacks, and the first such host.
fn beyond<'a>(listed: &'a [Grant], asked: &'a [Grant]) -> Vec<(&'a Grant, &'a Place)> {
    let mut found = Vec::new();
    for own in listed {
        for it in asked.iter().filter(|it| it.name == own.name) {
            let host = it.hosts.iter().find(|host| !own.covers(host));
            found.extend(host.map(|host| (own, host)));
        }
    }
    found
}

/// The secrets of the policy, the annotation and the caller. Each of those can only take hosts from the ones before.
fn grants(confiner: &mut Confiner, spec: &Spec, facts: &Facts) -> Result<Vec<Grant>> {
    let (listed, annotated) = (&confiner.rules.secrets, annotated(confiner.tier, spec)?);
    if let Some((own, host)) = beyond(listed, &facts.secrets).first() {
        let why = format!("has the secret {own}, and --secret asks for {host}");
        let fix = format!("Leave it out, or change {}.", confiner.setting("secrets"));
        return confiner.refuse(why, fix);
    }
    for (Grant { name, .. }, host) in beyond(listed, &annotated) {
        let change = format!(
            "{SECRETS_ANNOTATION}: {name}@{host} holds only as far as the policy allows it"
        );
        confiner.changed("annotations", change, "can't be loosened by an annotation");
    }
    let of_bundle = secret::in_both(&annotated, listed);
    Ok(secret::in_both(&facts.secrets, &of_bundle))
}

/// Replaces each secret's value by a placeholder. It comes first, so that no later step can quote a value.
pub(super) fn conceal(confiner: &mut Confiner, spec: &mut Spec, facts: &Facts) -> Result<()> {
    let (tier, grants) = (confiner.tier, grants(confiner, spec, facts)?);
    if grants.is_empty() {
        return Ok(());
    }
    // A variable that is set twice and ends up empty is passed over below, so its first value has to go.
    for process in spec.process.iter_mut() {
        for it in &grants {
            if process.var(&it.name) == Some("") {
                process.set_var(&it.name, "");
            }
        }
    }
    let mut secrets: Vec<Secret> = Vec::new();
    for mut grant in grants {
        let Some(text) = value(spec, &grant) else {
            continue;
        };
        let value = Value::new(text).or_else(|error| {
            let why = format!("can't use the value of the secret {}: {error}", grant.name);
            tier.refuse(why, "Correct the variable.")
        })?;
        // Under another name, a value of the policy's would otherwise get other hosts.
        let is_listed = |it: &Grant| confiner.rules.secrets.iter().any(|own| own.name == it.name);
        if !is_listed(&grant) {
            let is_inside =
                |it: &&Secret| is_listed(&it.grant) && it.find(value.reveal()).next().is_some();
            for inside in secrets.iter().filter(is_inside) {
                grant.narrow(&inside.grant);
            }
        }
        let change = format!("{} replaced by a placeholder", grant.name);
        confiner.changed("process.env", change, RULE);
        let seed = facts.seed.context("the placeholders have no seed")?;
        secrets.push(Secret::new(grant, &value, &seed));
    }
    if let Some(Process { args, env, .. }) = &mut spec.process {
        hide_in(&secrets, args, env);
    }
    for Hook { args, env, .. } in spec.hooks.stages_mut().into_iter().flatten() {
        hide_in(&secrets, args, env);
    }
    for (key, text) in &mut spec.annotations {
        if !key.starts_with("dev.stockade.") {
            edit(text, |it| secret::hide(&secrets, it));
        }
    }
    let cwd = spec.process.as_ref().map(|it| &it.cwd);
    let rest = serde_json::to_vec(&(&spec.hostname, &spec.root, &spec.mounts, cwd))?;
    if let Some(it) = secrets.iter().find(|it| it.find(&rest).next().is_some()) {
        let name = &it.grant.name;
        let why = format!(
            "{RULE}, and that of {name} is also in one of the container's paths or in its host name"
        );
        return tier.refuse(why, "Use a value that is no ordinary word.");
    }
    confiner.decision.secrets = Some(secrets);
    Ok(())
}

/// Values and placeholders are ASCII, so the result is still valid UTF-8.
fn edit(text: &mut String, change: impl FnOnce(&[u8]) -> Vec<u8>) {
    *text = String::from_utf8_lossy(&change(text.as_bytes())).into();
}

fn hide_in(secrets: &[Secret], args: &mut [String], env: &mut [String]) {
    args.iter_mut()
        .for_each(|text| edit(text, |it| secret::hide(secrets, it)));
    env.iter_mut()
        .for_each(|text| edit(text, |it| secret::hide_variable(secrets, it)));
}

/// The first of a secret's hosts that `rules` don't lead to.
pub fn out_of_reach<'a>(secrets: &'a [Secret], rules: &Egress) -> Option<(&'a str, &'a Place)> {
    let around = Surroundings::default();
    let is_denied = |host: &&Place| {
        let attempt = Attempt::by_name(&host.name, host.port);
        !rules.decide(attempt, &around).is_allowed()
    };
    let mut grants = secrets.iter().map(|it| &it.grant);
    grants.find_map(|it| Some((it.name.as_str(), it.hosts.iter().find(is_denied)?)))
}

/// Refuses secrets that the egress list does not serve, and has the container trust its gateway's certificate.
pub(super) fn admit(confiner: &mut Confiner, spec: &mut Spec, facts: &Facts) -> Result<()> {
    let (tier, concealed) = (confiner.tier, confiner.decision.secrets.take());
    let egress = confiner.decision.egress.as_ref();
    let rules = egress.map(|it| &it.rules).filter(|it| !it.lists.is_empty());
    // The gateway can't tell a sidecar's connection from its neighbour's, and decrypts both.
    let has_neighbours =
        facts.joins.named_pod.is_some() || facts.joins.container(NamespaceKind::Network).is_some();
    let is_sidecar = has_neighbours && rules.is_some();
    let Some(secrets) = concealed.filter(|it| !it.is_empty() || is_sidecar) else {
        return Ok(());
    };
    let setting = confiner.setting("egress");
    let means = match facts.reach {
        Reach::Engine => format!("{setting}, and in any egress annotation"),
        _ => "--allow".into(),
    };
    let fix = format!("A secret grants no egress. Allow its host with {means}.");
    let Some(rules) = rules else {
        let grant = &secrets[0].grant;
        let why = format!(
            "keeps a secret only behind an egress list, and this container has none, for {grant}"
        );
        return tier.refuse(why, fix);
    };
    if let Some((name, host)) = out_of_reach(&secrets, rules) {
        let why = format!("reaches {rules}, and the secret {name} is for {host}");
        return tier.refuse(why, fix);
    }
    let mount = mounts::from_state_folder(facts, TRUST, TRUST_INSIDE)?;
    if !spec.creates(NamespaceKind::Mount) || !mounts::add_unless_covered(spec, mount, false) {
        let why = format!(
            "puts its gateway's certificate at {TRUST_INSIDE}, and the bundle leaves no room there"
        );
        return tier.refuse(why, "Give it a mount namespace and a /dev of its own.");
    }
    let rule = "decrypts its connections to a secret's hosts";
    confiner.changed("mounts", format_args!("{TRUST_INSIDE} added"), rule);
    let change = format!("SSL_CERT_FILE and its like point to {TRUST_INSIDE}");
    confiner.changed("process.env", change, rule);
    spec.process.iter_mut().for_each(point_to_trust);
    confiner.decision.secrets = Some(secrets);
    Ok(())
}

fn point_to_trust(process: &mut Process) {
    // wget reads none of those variables.
    if process.var("SYSTEM_WGETRC").is_none() {
        process.set_var("SYSTEM_WGETRC", &format!("{TRUST_INSIDE}/{WGET_FILE}"));
    }
    for (file, variables) in TRUST_FILES {
        for name in variables {
            process.set_var(name, &format!("{TRUST_INSIDE}/{file}"));
        }
    }
}

/// Whoever has listed a name under one table may well believe that it is hidden under all.
pub(super) fn in_sight(policy: &Policy, spec: &Spec, hidden: &[Secret]) -> Vec<String> {
    let is_shown = |it: &&Grant| value(spec, it).is_some() && !is_held(hidden, it);
    let shown = policy.all_secrets().filter(is_shown);
    let names = std::collections::BTreeSet::from_iter(shown.map(|it| &it.name));
    Vec::from_iter(names.iter().map(|name| format!("the workload sees the value of {name}, which is a secret only in another tier or profile")))
}

/// An engine sends the container's real environment with each `exec`.
pub(super) fn confine_exec(container: &Confined, process: &mut Process) -> Result<()> {
    container.admit_variables(process.env.iter().map(String::as_bytes))?;
    if let Some(secrets) = &container.decision.secrets {
        hide_in(secrets, &mut process.args, &mut process.env);
        point_to_trust(process);
    }
    Ok(())
}

impl Confined {
    pub fn secrets(&self) -> &[Secret] {
        self.decision.secrets.as_deref().unwrap_or_default()
    }

    /// Refuses a new process the variable of a secret that the container started without.
    pub fn admit_variables<'a>(&self, mut env: impl Iterator<Item = &'a [u8]>) -> Result<()> {
        let Some(rules) = &self.decision.rules else {
            return Ok(());
        };
        let tier = self.decision.choice.tier;
        let mut absent = rules.secrets.clone();
        absent.extend(annotated(tier, &self.spec).unwrap_or_default());
        absent.retain(|it| !is_held(self.secrets(), it));
        let gives_value =
            |entry: &[u8], it: &Grant| it.is_set_by(entry) && entry.len() > it.name.len() + 1;
        let given = env.find_map(|entry| absent.iter().find(|it| gives_value(entry, it)));
        given.map_or(Ok(()), |Grant { name, .. }| {
            let why = format!("{RULE}, and {name} is one that this container started without");
            tier.refuse(why, "Set it when the container or the sandbox is made.")
        })
    }
}

impl Policy {
    fn all_secrets(&self) -> impl Iterator<Item = &Grant> {
        self.all_tables().flat_map(|it| &it.secrets)
    }

    /// The first variable of `env` that is a secret in any tier or profile.
    pub fn secret_in<'a>(&self, mut env: impl Iterator<Item = &'a [u8]>) -> Option<&Grant> {
        env.find_map(|entry| self.all_secrets().find(|it| it.is_set_by(entry)))
    }
}
