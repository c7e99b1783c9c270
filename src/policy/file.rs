//! Parses the policy file. Anything that it does not understand is an error.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use toml::{Table, Value};

use super::{Accelerator, AuditLog, LandlockRule, Policy, RootUser, Rules, Tier, Token};
use crate::bundle::ContainerPath;
use crate::error::{Context, Error, Result, bail, ensure};
use crate::input::suggest;
use crate::units;

/// The largest value that the kernel takes for `pids.max`.
const PIDS_LIMIT: i64 = 4 << 20;

impl Policy {
    /// `path` is where `text` came from.
    pub fn parse(text: &str, path: &Path) -> Result<Self> {
        let mut policy = Self {
            path: path.into(),
            ..Self::default()
        };
        let table = text
            .parse::<Table>()
            .map_err(|error| syntax_error(text, &error))?;
        let mut top = Section::new(String::new(), table);
        top.set("default_tier", &mut policy.default_tier, tier)?;
        top.set("minimum_tier", &mut policy.minimum_tier, tier)?;
        top.set("audit_log", &mut policy.audit_log, |value| {
            match string(value)? {
                "off" => Ok(AuditLog::Off),
                _ => host_path(value).map(AuditLog::File),
            }
        })?;
        top.section("tiers", |tiers| {
            tiers.section("standard", |keys| read_rules(keys, &mut policy.standard))?;
            tiers.section("untrusted", |keys| {
                let backend = |value: &Value| string(value)?.parse().map(Some);
                keys.set("backend", &mut policy.untrusted_backend, backend)?;
                read_rules(keys, &mut policy.untrusted)
            })
        })?;
        top.section("runsc", |keys| {
            keys.set("path", &mut policy.runsc.path, |value| {
                host_path(value).map(Some)
            })?;
            let platforms = ["systrap", "kvm", "ptrace"].map(|name| (name, name.to_owned()));
            keys.set("platform", &mut policy.runsc.platform, one_of(&platforms))
        })?;
        top.section("microvm", |keys| {
            keys.set("image", &mut policy.microvm.image, host_path)?;
            let accelerators = [("kvm", Accelerator::Kvm), ("tcg", Accelerator::Tcg)];
            keys.set(
                "accelerator",
                &mut policy.microvm.accelerator,
                one_of(&accelerators),
            )
        })?;
        top.finish()?;
        Ok(policy)
    }
}

fn read_rules(keys: &mut Section, rules: &mut Rules) -> Result<()> {
    keys.set("pids_max", &mut rules.pids_max, |value| {
        let count = scalar(value)
            .parse::<i64>()
            .ok()
            .filter(|count| (1..=PIDS_LIMIT).contains(count));
        let count =
            count.with_context(|| format!("{value} is not a number from 1 to {PIDS_LIMIT}"));
        Ok(count? as u32)
    })?;
    keys.set("memory_default", &mut rules.memory_default, size)?;
    keys.set("memory_max", &mut rules.memory_max, |value| {
        size(value).map(Some)
    })?;
    keys.set("cpu_default", &mut rules.cpu_default, |value| {
        let cpus = scalar(value)
            .parse()
            .ok()
            .filter(|cpus| (0.01..=65536.0).contains(cpus));
        cpus.map(Some)
            .with_context(|| format!("{value} is not a number of CPUs, from 0.01 up"))
    })?;
    keys.set("max_lifetime", &mut rules.max_lifetime, |v| {
        units::duration(&scalar(v)).map(Some)
    })?;
    let root_users = [
        ("remap", RootUser::Remap),
        ("refuse", RootUser::Refuse),
        ("keep", RootUser::Keep),
    ];
    keys.set("root_user", &mut rules.root_user, one_of(&root_users))?;
    keys.set("user", &mut rules.user, user)?;
    keys.set(
        "keep_capabilities",
        &mut rules.keep_capabilities,
        list(capability),
    )?;
    keys.set("read_only_root", &mut rules.read_only_root, |value| {
        value
            .as_bool()
            .with_context(|| format!("{value} is not true or false"))
    })?;
    keys.set(
        "writable_paths",
        &mut rules.writable_paths,
        list(container_folder),
    )?;
    keys.set(
        "allowed_devices",
        &mut rules.allowed_devices,
        list(host_path),
    )?;
    keys.set(
        "allowed_host_paths",
        &mut rules.allowed_host_paths,
        list(host_path),
    )?;
    let tokens = [("remove", Token::Remove), ("keep", Token::Keep)];
    keys.set(
        "service_account_token",
        &mut rules.service_account_token,
        one_of(&tokens),
    )?;
    let landlock = [
        ("required", LandlockRule::Required),
        ("if-available", LandlockRule::IfAvailable),
        ("off", LandlockRule::Off),
    ];
    keys.set("landlock", &mut rules.landlock, one_of(&landlock))?;
    keys.set("seccomp_profile", &mut rules.seccomp_profile, |value| {
        host_path(value).map(Some)
    })
}

/// A table whose keys are taken out as they are read, so that what remains is unknown.
struct Section {
    prefix: String,
    table: Table,
    known: Vec<&'static str>,
}

impl Section {
    fn new(prefix: String, table: Table) -> Self {
        Self {
            prefix,
            table,
            known: Vec::new(),
        }
    }

    fn take(&mut self, key: &'static str) -> Option<Value> {
        self.known.push(key);
        self.table.remove(key)
    }

    fn set<T>(
        &mut self,
        key: &'static str,
        field: &mut T,
        read: impl Fn(&Value) -> Result<T>,
    ) -> Result<()> {
        if let Some(value) = self.take(key) {
            *field = read(&value).with_context(|| format!("{}{key}", self.prefix))?;
        }
        Ok(())
    }

    fn section(
        &mut self,
        key: &'static str,
        read: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        match self.take(key) {
            None => Ok(()),
            Some(Value::Table(table)) => {
                let mut section = Self::new(format!("{}{key}.", self.prefix), table);
                read(&mut section)?;
                section.finish()
            }
            Some(_) => bail!("{0}{key} must be a table, as in [{0}{key}]", self.prefix),
        }
    }

    fn finish(self) -> Result<()> {
        match self.table.keys().next() {
            None => Ok(()),
            Some(key) if key == "trusted" && self.prefix == "tiers." => {
                bail!("tiers.trusted has no settings: that tier runs the bundle as it is")
            }
            Some(key) => {
                let (shown, fix) = (key.escape_debug(), suggest(key, &self.known));
                bail!("unknown key {}{shown}. {fix}", self.prefix)
            }
        }
    }
}

fn syntax_error(text: &str, error: &toml::de::Error) -> Error {
    let before = error
        .span()
        .and_then(|span| text.get(..span.start))
        .unwrap_or_default();
    let number = before.matches('\n').count();
    let line: String = text
        .lines()
        .nth(number)
        .unwrap_or_default()
        .chars()
        .take(80)
        .collect();
    Error::new(format!(
        "line {} ({line:?}): {}",
        number + 1,
        error.message()
    ))
}

fn string(value: &Value) -> Result<&str> {
    let text = value
        .as_str()
        .with_context(|| format!("{value} is not a quoted string"))?;
    ensure!(!text.contains('\0'), "{text:?} contains a NUL");
    Ok(text)
}

/// A value that may be written with or without quotes.
fn scalar(value: &Value) -> String {
    value
        .as_str()
        .map_or_else(|| value.to_string(), str::to_owned)
}

fn tier(value: &Value) -> Result<Tier> {
    Tier::named(string(value)?, "in the policy")
}

fn one_of<'a, T: Clone>(choices: &'a [(&str, T)]) -> impl Fn(&Value) -> Result<T> + 'a {
    move |value| {
        let word = string(value)?;
        let found = choices.iter().find(|(name, _)| *name == word);
        found.map(|(_, choice)| choice.clone()).with_context(|| {
            let names: Vec<&str> = choices.iter().map(|(name, _)| *name).collect();
            format!("unknown value {word:?}. {}", suggest(word, &names))
        })
    }
}

fn list<T>(read: impl Fn(&Value) -> Result<T>) -> impl Fn(&Value) -> Result<Vec<T>> {
    move |value| {
        let items = value
            .as_array()
            .with_context(|| format!("{value} is not a list, as in [{value}]"));
        items?.iter().map(&read).collect()
    }
}

fn size(value: &Value) -> Result<u64> {
    let bytes = units::size(&scalar(value))?;
    ensure!(
        bytes >= 64 << 10,
        "{value} is too little memory to run in. Is a unit missing?"
    );
    Ok(bytes)
}

fn host_path(value: &Value) -> Result<PathBuf> {
    let path = string(value)?;
    ensure!(path.starts_with('/'), "{path:?} is not an absolute path");
    Ok(path.into())
}

fn container_folder(value: &Value) -> Result<ContainerPath> {
    host_path(value)?;
    let path = ContainerPath::new(string(value)?);
    let reserved = path.split().is_none() || path.is_within("/proc") || path.is_within("/sys");
    ensure!(!reserved, "{path} can't be covered by a tmpfs");
    Ok(path)
}

fn user(value: &Value) -> Result<(u32, u32)> {
    let text = scalar(value);
    let (uid, gid) = text.split_once(':').unwrap_or((&text, &text));
    let id = |part: &str| {
        part.parse::<u32>()
            .ok()
            .filter(|id| (1..u32::MAX).contains(id))
    };
    id(uid)
        .zip(id(gid))
        .with_context(|| format!("{value} is not UID:GID, in numbers other than 0"))
}

/// Takes `CAP_NET_RAW`, and `net_raw` as Docker and Kubernetes write it.
fn capability(value: &Value) -> Result<String> {
    let name = caps::to_canonical(string(value)?);
    if caps::Capability::from_str(&name).is_err() {
        let all: Vec<String> = caps::all().iter().map(ToString::to_string).collect();
        let all: Vec<&str> = all.iter().map(String::as_str).collect();
        bail!("unknown capability {value}. {}", suggest(&name, &all));
    }
    Ok(name)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::BackendKind;

    fn parse(text: &str) -> Result<Policy> {
        Policy::parse(text, Path::new(crate::policy::DEFAULT_PATH))
    }

    #[test]
    fn an_empty_file_is_the_default_policy() {
        assert_eq!(parse("# nothing\r\n").unwrap(), Policy::default());
    }

    #[test]
    fn a_tier_s_keys_change_only_that_tier() {
        let text = "[tiers.untrusted]\nbackend = 'microvm'\nmemory_max = '8GiB'\ncpu_default = 4\npids_max = '256'\n\
                    user = '1000:100'\nkeep_capabilities = ['net_raw']";
        let policy = parse(text).unwrap();
        assert_eq!(policy.standard, Rules::standard());
        assert_eq!(policy.untrusted_backend, Some(BackendKind::Microvm));
        assert_eq!(
            (policy.untrusted.memory_max, policy.untrusted.user),
            (Some(8 << 30), (1000, 100))
        );
        assert_eq!(
            policy.relaxations(Tier::Untrusted, BackendKind::Runsc),
            [
                "tiers.untrusted.cpu_default is raised from 2 to 4",
                "tiers.untrusted.keep_capabilities keeps CAP_NET_RAW"
            ]
        );
    }

    #[test]
    fn a_mistake_is_named_with_its_key_and_the_nearest_valid_word() {
        for (text, expected) in [
            (
                "[tiers.standard]\npid_max = 1",
                "unknown key tiers.standard.pid_max. Did you mean pids_max?",
            ),
            (
                "[tiers.standard]\nbackend = 'runsc'",
                "unknown key tiers.standard.backend",
            ),
            ("[tiers.untrusted]\nbackend = 'native'", "unknown backend"),
            ("[tiers.standrd]", "Did you mean standard?"),
            ("default_tier = 'untrustd'", "Did you mean untrusted?"),
            (
                "[tiers.standard]\nlandlock = 'of'",
                "tiers.standard.landlock: unknown value",
            ),
            ("[tiers.standard]\nuser = '0:0'", "other than 0"),
            ("[tiers.standard]\npids_max = 0", "from 1 to"),
            (
                "[tiers.standard]\nmemory_default = 512",
                "Is a unit missing?",
            ),
            ("audit_log = 'log'", "not an absolute path"),
            ("\ndefault_tier = standard", "line 2"),
        ] {
            let error = parse(text).unwrap_err().to_string();
            assert!(error.contains(expected), "{text}: {error}");
        }
    }
}
