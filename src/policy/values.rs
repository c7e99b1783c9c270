//! Reads the value of a policy key. Each error shows the right form.

use std::fmt::Display;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use clap::ValueEnum;
use ipnet::IpNet;
use toml::Value;

use super::local::LocalAccess;
use super::tier::{BackendKind, Tier};
use base::error::{Context, Result, bail, ensure};
use base::input::suggest;
use base::units;
use bundle::ContainerPath;
use bundle::lease::COUNT;
use egress::dns;
use egress::secret::{self, Grant};
use egress::{Host, MOST_RULES, Rule};

/// The largest value that the kernel takes for `pids.max`.
const PIDS_LIMIT: u32 = 4 << 20;

/// `parsed` is what was made of `value`, and `form` says what that should have been.
fn expect<T>(parsed: Option<T>, value: &Value, form: impl Display) -> Result<T> {
    parsed.with_context(|| format!("{value} is not {form}"))
}

fn string(value: &Value) -> Result<&str> {
    let text = expect(value.as_str(), value, "a quoted string")?;
    ensure!(!text.contains('\0'), "{text:?} contains a NUL");
    Ok(text)
}

/// A value that may be written with or without quotes.
fn scalar(value: &Value) -> String {
    let quoted = value.as_str().map(str::to_owned);
    quoted.unwrap_or_else(|| value.to_string())
}

pub fn tier(value: &Value) -> Result<Tier> {
    Tier::named(string(value)?, "in the policy")
}

pub fn list<T>(read: impl Fn(&Value) -> Result<T>) -> impl Fn(&Value) -> Result<Vec<T>> {
    move |value| {
        let form = format!("a list, as in [{value}]");
        let items = expect(value.as_array(), value, form)?;
        items.iter().map(&read).collect()
    }
}

pub fn size(value: &Value) -> Result<u64> {
    units::memory(&scalar(value), &value.to_string())
}

pub fn disk(value: &Value) -> Result<u64> {
    units::disk(&scalar(value))
}

pub fn host_path(value: &Value) -> Result<PathBuf> {
    let path = string(value)?;
    ensure!(path.starts_with('/'), "{path:?} is not an absolute path");
    Ok(path.into())
}

pub fn container_folder(value: &Value) -> Result<ContainerPath> {
    host_path(value)?;
    let path = ContainerPath::new(string(value)?);
    let reserved = path.split().is_none() || path.is_within("/proc") || path.is_within("/sys");
    ensure!(!reserved, "{path} can't be covered by a tmpfs");
    Ok(path)
}

pub fn user(value: &Value) -> Result<(u32, u32)> {
    let text = scalar(value);
    let (uid, gid) = text.split_once(':').unwrap_or((&text, &text));
    let id = |part: &str| part.parse().ok().filter(|id| (1..u32::MAX).contains(id));
    let ids = id(uid).zip(id(gid));
    expect(ids, value, "UID:GID, in numbers other than 0")
}

pub fn id_range(value: &Value) -> Result<(u32, u32)> {
    let number = |part: &str| part.trim().parse::<u32>().ok();
    let parts = string(value)?.split_once(':');
    let numbers = parts.and_then(|(first, count)| number(first).zip(number(count)));
    let (first, count) = expect(numbers, value, "START:COUNT, as in \"1879048192:6553600\"")?;
    if first < COUNT {
        bail!("{value} starts among the host's own ids, which are those below {COUNT}");
    } else if count < COUNT {
        bail!("{value} has too few ids: each container or pod takes {COUNT}");
    } else if first.checked_add(count).is_none() {
        bail!("{value} ends past the last id, {}", u32::MAX - 1);
    }
    Ok((first, count))
}

/// Takes `CAP_NET_RAW`, and `net_raw` as Docker and Kubernetes write it.
pub fn capability(value: &Value) -> Result<String> {
    let name = caps::to_canonical(string(value)?);
    if caps::Capability::from_str(&name).is_err() {
        let all: Vec<String> = caps::all().iter().map(ToString::to_string).collect();
        let all: Vec<&str> = all.iter().map(String::as_str).collect();
        bail!("unknown capability {value}. {}", suggest(&name, &all));
    }
    Ok(name)
}

pub fn backend(value: &Value) -> Result<BackendKind> {
    string(value)?.parse()
}

/// One of an enum's variants, in kebab case.
pub fn word<T: ValueEnum>(value: &Value) -> Result<T> {
    let word = string(value)?;
    T::from_str(word, false).ok().with_context(|| {
        let all = Vec::from_iter(T::value_variants().iter().flat_map(T::to_possible_value));
        let names = Vec::from_iter(all.iter().map(|it| it.get_name()));
        format!("unknown value {word:?}. {}", suggest(word, &names))
    })
}

pub fn some<T>(read: impl Fn(&Value) -> Result<T>) -> impl Fn(&Value) -> Result<Option<T>> {
    move |value| read(value).map(Some)
}

pub fn switch(value: &Value) -> Result<bool> {
    expect(value.as_bool(), value, "true or false")
}

pub fn count(value: &Value) -> Result<u32> {
    let number = scalar(value).parse().ok();
    let count = number.filter(|count| (1..=PIDS_LIMIT).contains(count));
    expect(count, value, format!("a number from 1 to {PIDS_LIMIT}"))
}

pub fn spare_guests(value: &Value) -> Result<u32> {
    let count = scalar(value).parse().ok().filter(|&count| count <= 1000);
    expect(count, value, "a number from 0 to 1000")
}

pub fn cpus(value: &Value) -> Result<f64> {
    let cpus = units::cpus(&scalar(value)).ok();
    expect(cpus, value, "a number of CPUs, from 0.01 up")
}

pub fn duration(value: &Value) -> Result<Duration> {
    units::duration(&scalar(value))
}

pub fn text(value: &Value) -> Result<String> {
    string(value).map(Into::into)
}

pub fn rules(value: &Value) -> Result<Vec<Rule>> {
    egress::list(list(text)(value)?.iter().map(String::as_str))
}

/// No error quotes the key's value, in case somebody has written a secret's value there.
pub fn grants(value: &Value) -> Result<Vec<Grant>> {
    let items = value.as_array().map(|it| it.iter().map(Value::as_str));
    let texts = items.and_then(Option::<Vec<_>>::from_iter);
    secret::list(texts.context("it is not a list of strings, as in [\"API_KEY@api.example.com\"]")?)
}

pub fn egress_list(value: &Value) -> Result<Vec<Vec<Rule>>> {
    match value.as_str() {
        Some("open") => Ok(Vec::new()),
        Some("none") => bail!("an empty list, [], denies everything"),
        _ => Ok(vec![rules(value)?]),
    }
}

pub fn local_access(value: &Value) -> Result<LocalAccess> {
    let exceptions = list(|it| string(it)?.parse())(value)?;
    let count = exceptions.len();
    ensure!(
        count <= MOST_RULES,
        "it has {count} entries, and takes at most {MOST_RULES}"
    );
    Ok(LocalAccess {
        is_set: true,
        exceptions,
    })
}

pub fn range(value: &Value) -> Result<IpNet> {
    egress::parse_range(string(value)?)
}

pub fn proxy(value: &Value) -> Result<(Host, u16)> {
    let text = string(value)?;
    // It is not shown, since it may hold a password.
    ensure!(
        !text.contains('@'),
        "a proxy that asks for credentials is not supported"
    );
    let authority = text.strip_prefix("http://").unwrap_or(text);
    let parsed = Host::with_port(authority.trim_end_matches('/')).ok();
    let proxy = parsed.and_then(|(host, port)| Some((host, port?)));
    let form = "an HTTP proxy and its port, as in \"http://proxy.example.com:3128\"";
    expect(proxy, value, form)
}

pub fn resolver(value: &Value) -> Result<SocketAddr> {
    let parsed = Host::with_port(string(value)?).ok();
    let address = parsed
        .and_then(|(host, port)| Some(SocketAddr::new(host.address()?, port.unwrap_or(dns::PORT))));
    expect(address, value, "an address, such as \"192.0.2.53\"")
}
