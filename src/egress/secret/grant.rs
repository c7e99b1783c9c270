//! `NAME@HOST[,HOST]`.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Host, Name};
use base::error::{Context, Result, bail, ensure};

const MOST_SECRETS: usize = 32;
const MOST_HOSTS: usize = 32;
const FORM: &str = "as in API_KEY@api.example.com";

/// A host, on one port or on any.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Place {
    pub name: Name,
    pub port: Option<u16>,
}

impl Place {
    pub fn covers(&self, other: &Self) -> bool {
        self.name == other.name && (self.port.is_none() || self.port == other.port)
    }

    /// An error does not quote `text`, since that may be a value that was put in the wrong place.
    fn parse(text: &str) -> Result<Self> {
        match Host::with_port(text) {
            Ok((Host::Name(name), port)) => Ok(Self { name, port }),
            _ => bail!(
                "a host is one whole name, with or without a port, {FORM}. It is no URL, wildcard or address"
            ),
        }
    }
}

stored_as_text!(Place, Place::parse);

impl fmt::Display for Place {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name.fmt(out)?;
        self.port.map_or(Ok(()), |port| write!(out, ":{port}"))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Grant {
    /// The variable's name.
    pub name: String,
    /// If narrowing has left no host, the value is still hidden.
    pub hosts: Vec<Place>,
}

impl Grant {
    fn parse(text: &str) -> Result<Self> {
        let Some((name, hosts)) = text.split_once('@') else {
            bail!("a secret is NAME@HOST[,HOST], {FORM}");
        };
        let is_word = name.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'_');
        ensure!(
            is_word && name.len() <= 128 && name.starts_with(|it: char| !it.is_ascii_digit()),
            "before the @ comes a variable's name, and never its value, {FORM}"
        );
        Ok(Self {
            name: name.into(),
            hosts: hosts.split(',').map(Place::parse).collect::<Result<_>>()?,
        })
    }

    pub fn covers(&self, place: &Place) -> bool {
        self.hosts.iter().any(|it| it.covers(place))
    }

    /// Whether `entry`, which is `NAME=VALUE`, is its variable.
    pub fn is_set_by(&self, entry: &[u8]) -> bool {
        matches!(entry.strip_prefix(self.name.as_bytes()), Some([b'=', ..]))
    }

    /// Keeps only the hosts that `other` has too.
    pub fn narrow(&mut self, other: &Self) {
        let mut narrower = other.hosts.clone();
        narrower.retain(|it| self.covers(it) && !self.hosts.contains(it));
        self.hosts.retain(|it| other.covers(it));
        self.hosts.extend(narrower);
    }
}

impl fmt::Display for Grant {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match Vec::from_iter(self.hosts.iter().map(Place::to_string)).join(",") {
            hosts if hosts.is_empty() => write!(out, "{} (for no host)", self.name),
            hosts => write!(out, "{}@{hosts}", self.name),
        }
    }
}

/// A name that comes twice gets the hosts of both. An error counts the entries, and quotes none.
pub fn list<'a>(texts: impl IntoIterator<Item = &'a str>) -> Result<Vec<Grant>> {
    let mut all: Vec<Grant> = Vec::new();
    for (number, text) in (1..).zip(texts) {
        let mut grant = Grant::parse(text).with_context(|| format!("entry {number}"))?;
        let hosts = std::mem::take(&mut grant.hosts);
        let index = all.iter().position(|it| it.name == grant.name);
        let index = index.unwrap_or(all.len());
        all.extend((index == all.len()).then_some(grant));
        if all.len() > MOST_SECRETS {
            bail!("there are more than {MOST_SECRETS} secrets");
        }
        let known = &mut all[index].hosts;
        for host in hosts {
            known.extend((!known.contains(&host)).then_some(host));
            if known.len() > MOST_HOSTS {
                bail!("a secret has more than {MOST_HOSTS} hosts");
            }
        }
    }
    Ok(all)
}

/// The secrets of either list. One that is in both keeps the hosts that it has in both.
pub fn in_both(a: &[Grant], b: &[Grant]) -> Vec<Grant> {
    let mut all = b.to_vec();
    for grant in a {
        match all.iter_mut().find(|it| it.name == grant.name) {
            Some(known) => known.narrow(grant),
            None => all.push(grant.clone()),
        }
    }
    all
}
