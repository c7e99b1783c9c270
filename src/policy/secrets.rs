//! Takes the values of a container's secrets out of its bundle, and has its clients trust its gateway.

use super::confiner::Confiner;
use super::{Choice, Confined, Facts, Filtered, Owner, Policy, Reach, Tier, mounts};
use base::error::{Context, Error, Result};
use bundle::{Hook, Mount, NamespaceKind, Process, Spec};
use egress::secret::{self, Grant, Place, Secret, Value};
use egress::{Attempt, Egress, Surroundings};

pub const SECRETS_ANNOTATION: &str = "dev.stockade.secrets";

/// In the state folder, and in the container. On `/dev`, so that no image needs a place for it, or keeps it.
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
    secret::list(
        spec.annotation(SECRETS_ANNOTATION)
            .unwrap_or_default()
            .split_whitespace(),
    )
    .map_err(|error| {
        Error::refused(
            tier,
            format!("can't read the annotation {SECRETS_ANNOTATION}: {error}"),
            "It takes entries with spaces between them.",
        )
    })
}

fn value<'a>(spec: &'a Spec, grant: &Grant) -> Option<&'a str> {
    spec.process
        .as_ref()?
        .var(&grant.name)
        .filter(|it| !it.is_empty())
}

/// It would run with the value in sight.
pub(super) fn refuse_in_trusted(choice: &Choice, spec: &Spec, facts: &Facts) -> Result<()> {
    if choice.tier > Tier::Trusted {
        return Ok(());
    }
    let asked = annotated(choice.tier, spec)?;
    asked
        .iter()
        .chain(&facts.secrets)
        .find(|it| value(spec, it).is_some())
        .map_or(Ok(()), |it| {
            Err(Error::refused(
                choice.tier,
                format!("has no gateway, and so can't keep {} a secret", it.name),
                "Use the standard or the untrusted tier, with an egress list.",
            ))
        })
}

/// The policy's, the annotation's and the caller's. Each can only take hosts from those before.
fn grants(confiner: &mut Confiner, spec: &Spec, facts: &Facts) -> Result<Vec<Grant>> {
    let (listed, annotated) = (&confiner.rules.secrets, annotated(confiner.tier, spec)?);
    let beyond = |asked: &[Grant]| {
        let known = listed.iter().flat_map(|own| {
            asked
                .iter()
                .filter(|it| it.name == own.name)
                .map(move |it| (own, it))
        });
        Vec::from_iter(known.filter_map(|(own, it)| {
            Some((own, it.hosts.iter().find(|host| !own.covers(host))?.clone()))
        }))
    };
    if let Some((own, host)) = beyond(&facts.secrets).first() {
        let fix = format!("Leave it out, or change {}.", confiner.setting("secrets"));
        return Err(Error::refused(
            confiner.tier,
            format!("has the secret {own}, and --secret asks for {host}"),
            fix,
        ));
    }
    for (own, host) in beyond(&annotated) {
        let change = format!(
            "{SECRETS_ANNOTATION}: {}@{host} holds only as far as the policy allows it",
            own.name
        );
        confiner.changed("annotations", change, "can't be loosened by an annotation");
    }
    Ok(secret::in_both(
        &facts.secrets,
        &secret::in_both(&annotated, listed),
    ))
}

/// Comes first, so that no later step can quote a value. `None` if secrets are no matter for this container.
pub(super) fn conceal(
    confiner: &mut Confiner,
    spec: &mut Spec,
    facts: &Facts,
) -> Result<Option<Vec<Secret>>> {
    let (tier, grants) = (confiner.tier, grants(confiner, spec, facts)?);
    if grants.is_empty() {
        return Ok(None);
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
    for (mut grant, text) in grants
        .into_iter()
        .filter_map(|it| value(spec, &it).map(|text| (it, text)))
    {
        let refusal = |why: Error| {
            Error::refused(
                tier,
                format!("can't use the value of the secret {}: {why}", grant.name),
                "Correct the variable.",
            )
        };
        let value = Value::new(text).map_err(refusal)?;
        // Under another name, a value of the policy's would otherwise get other hosts.
        let is_listed = |it: &Grant| confiner.rules.secrets.iter().any(|own| own.name == it.name);
        if !is_listed(&grant) {
            let inside = secrets
                .iter()
                .filter(|it| is_listed(&it.grant) && it.find(value.reveal()).next().is_some());
            inside.for_each(|it| grant.narrow(&it.grant));
        }
        secrets.push(Secret::new(
            grant,
            &value,
            facts
                .seed
                .as_ref()
                .context("the placeholders have no seed")?,
        ));
    }
    for it in &secrets {
        confiner.changed(
            "process.env",
            format_args!("{} replaced by a placeholder", it.grant.name),
            RULE,
        );
    }
    spec.process
        .iter_mut()
        .for_each(|it| hide_in(&secrets, &mut it.args, &mut it.env));
    for Hook { args, env, .. } in spec.hooks.stages_mut().into_iter().flatten() {
        hide_in(&secrets, args, env);
    }
    let theirs = spec
        .annotations
        .iter_mut()
        .filter(|(key, _)| !key.starts_with("dev.stockade."));
    theirs.for_each(|(_, text)| edit(text, |it| secret::hide(&secrets, it)));
    let rest = serde_json::to_vec(&(
        &spec.hostname,
        &spec.root,
        &spec.mounts,
        spec.process.as_ref().map(|it| &it.cwd),
    ))?;
    match secrets.iter().find(|it| it.find(&rest).next().is_some()) {
        Some(it) => Err(Error::refused(
            tier,
            format!(
                "{RULE}, and that of {} is also in one of the container's paths or in its host name",
                it.grant.name
            ),
            "Use a value that is no ordinary word.",
        )),
        None => Ok(Some(secrets)),
    }
}

/// Values and placeholders are ASCII, so a text stays one.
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
    let is_denied = |it: &Place| {
        !rules
            .decide(
                Attempt {
                    name: Some(&it.name),
                    port: it.port,
                    ..Attempt::default()
                },
                &Surroundings::default(),
            )
            .is_allowed()
    };
    secrets.iter().find_map(|it| {
        Some((
            it.grant.name.as_str(),
            it.grant.hosts.iter().find(|host| is_denied(host))?,
        ))
    })
}

/// Returns the secrets of a container that trusts its gateway, which may be none, and else `None`.
pub(super) fn admit(
    confiner: &mut Confiner,
    spec: &mut Spec,
    facts: &Facts,
    egress: Option<&Filtered>,
    secrets: Option<Vec<Secret>>,
) -> Result<Option<Vec<Secret>>> {
    let tier = confiner.tier;
    let rules = egress.map(|it| &it.rules).filter(|it| !it.lists.is_empty());
    // The gateway can't tell a sidecar's connection from its neighbour's, and decrypts both.
    let has_neighbours = facts.joins.named_pod.is_some()
        || matches!(
            facts.joins.namespaces.get(&NamespaceKind::Network),
            Some(Owner::Container(_))
        );
    let Some(secrets) = secrets.filter(|it| !it.is_empty() || has_neighbours && rules.is_some())
    else {
        return Ok(None);
    };
    let fix = match facts.reach {
        Reach::Engine => format!(
            "A secret grants no egress. Allow its host with {}, and in any egress annotation.",
            confiner.setting("egress")
        ),
        _ => "A secret grants no egress. Allow its host with --allow.".into(),
    };
    match rules.map(|it| (it, out_of_reach(&secrets, it))) {
        None => {
            return Err(Error::refused(
                tier,
                format!(
                    "keeps a secret only behind an egress list, and this container has none, for {}",
                    secrets[0].grant
                ),
                fix,
            ));
        }
        Some((rules, Some((name, host)))) => {
            return Err(Error::refused(
                tier,
                format!("reaches {rules}, and the secret {name} is for {host}"),
                fix,
            ));
        }
        Some((_, None)) => {}
    }
    let source = facts.folder.join(TRUST);
    let mount = Mount::new(
        TRUST_INSIDE,
        "bind",
        source
            .to_str()
            .context("the state folder's name is not UTF-8")?,
        "bind,ro,nosuid,nodev,noexec",
    );
    if !spec.creates(NamespaceKind::Mount) || !mounts::add_yielding(spec, mount, false) {
        let why = format!(
            "puts its gateway's certificate at {TRUST_INSIDE}, and the bundle leaves no room there"
        );
        return Err(Error::refused(
            tier,
            why,
            "Give it a mount namespace and a /dev of its own.",
        ));
    }
    let rule = "decrypts its connections to a secret's hosts";
    confiner.changed("mounts", format_args!("{TRUST_INSIDE} added"), rule);
    confiner.changed(
        "process.env",
        format_args!("SSL_CERT_FILE and its like point to {TRUST_INSIDE}"),
        rule,
    );
    spec.process.iter_mut().for_each(point_to_trust);
    Ok(Some(secrets))
}

fn point_to_trust(process: &mut Process) {
    // wget reads none of those variables.
    if process.var("SYSTEM_WGETRC").is_none() {
        process.set_var("SYSTEM_WGETRC", &format!("{TRUST_INSIDE}/{WGET_FILE}"));
    }
    for (file, variables) in TRUST_FILES {
        variables
            .iter()
            .for_each(|name| process.set_var(name, &format!("{TRUST_INSIDE}/{file}")));
    }
}

/// Whoever has listed a name under one table may well believe that it is hidden under all.
pub(super) fn in_sight(policy: &Policy, spec: &Spec, hidden: &[Secret]) -> Vec<String> {
    let shown = policy.all_secrets().filter(|it| {
        value(spec, it).is_some() && hidden.iter().all(|own| own.grant.name != it.name)
    });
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
        let mut absent = [
            rules.secrets.clone(),
            annotated(tier, &self.spec).unwrap_or_default(),
        ]
        .concat();
        absent.retain(|it| self.secrets().iter().all(|held| held.grant.name != it.name));
        env.find_map(|entry| {
            absent
                .iter()
                .find(|it| it.is_set_by(entry) && entry.len() > it.name.len() + 1)
        })
        .map_or(Ok(()), |it| {
            Err(Error::refused(
                tier,
                format!(
                    "{RULE}, and {} is one that this container started without",
                    it.name
                ),
                "Set it when the container or the sandbox is made.",
            ))
        })
    }
}

impl Policy {
    fn all_secrets(&self) -> impl Iterator<Item = &Grant> {
        let profiles = self.profiles.values().map(|it| &it.rules);
        profiles
            .chain([&self.standard, &self.untrusted])
            .flat_map(|it| &it.secrets)
    }

    /// The first variable of `env` that is a secret in any tier or profile.
    pub fn secret_in<'a>(&self, mut env: impl Iterator<Item = &'a [u8]>) -> Option<&Grant> {
        env.find_map(|entry| self.all_secrets().find(|it| it.is_set_by(entry)))
    }
}
