//! The one parser for hosts, whether they come from a rule, a query, a ClientHello or a request.

use std::fmt;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use base::error::{Context, Result, bail, ensure};

/// In lower-case ASCII, without a trailing dot.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Name(String);

impl Name {
    pub fn parse(text: &str) -> Result<Self> {
        let ascii = match text.is_ascii() {
            true => Some(text.to_ascii_lowercase()),
            false => idna::domain_to_ascii(text).ok(),
        };
        let ascii = ascii.context("it is not a valid international name")?;
        let name = ascii.strip_suffix('.').unwrap_or(&ascii);
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        if let Some(stray) = name.chars().find(|&c| !is_allowed(c)) {
            bail!("a name can't hold {stray:?}");
        }
        ensure!(
            name.len() <= 253 && name.split('.').all(|label| (1..=63).contains(&label.len())),
            "a name has at most 253 characters, and from 1 to 63 between its dots"
        );
        // Some clients take 127.1, 2130706433 and 0x7f000001 for addresses.
        let last = name.rsplit('.').next().unwrap_or_default();
        let hex_digits = last.strip_prefix("0x");
        let is_hex = hex_digits.is_some_and(|it| it.bytes().all(|c| c.is_ascii_hexdigit()));
        ensure!(
            !is_hex && !last.bytes().all(|c| c.is_ascii_digit()),
            "it is neither a name nor an address such as 203.0.113.7"
        );
        Ok(Self(name.into()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// What comes before `parent`, if this name is beneath that.
    pub fn beneath(&self, parent: &Self) -> Option<&str> {
        self.0.strip_suffix(&parent.0)?.strip_suffix('.')
    }
}

stored_as_text!(Name, Name::parse);

impl fmt::Display for Name {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Host {
    Name(Name),
    Address(IpAddr),
}

impl Host {
    pub fn parse(text: &str) -> Result<Self> {
        match text.parse::<IpAddr>() {
            Ok(address) => Ok(Self::Address(address.to_canonical())),
            Err(_) => Name::parse(text).map(Self::Name),
        }
    }

    /// `HOST`, `HOST:PORT` or `[IPV6]:PORT`.
    pub fn with_port(text: &str) -> Result<(Self, Option<u16>)> {
        let (host, port) = split_port(text)?;
        Ok((Self::parse(host)?, port.map(parse_port).transpose()?))
    }

    pub fn name(&self) -> Option<&Name> {
        match self {
            Self::Name(name) => Some(name),
            Self::Address(_) => None,
        }
    }

    pub fn address(&self) -> Option<IpAddr> {
        match self {
            Self::Name(_) => None,
            Self::Address(address) => Some(*address),
        }
    }
}

/// As it is written before a port.
impl fmt::Display for Host {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => name.fmt(out),
            Self::Address(IpAddr::V4(address)) => address.fmt(out),
            Self::Address(IpAddr::V6(address)) => write!(out, "[{address}]"),
        }
    }
}

/// An IPv6 address has a port only after brackets, and nothing else has brackets.
pub(super) fn split_port(text: &str) -> Result<(&str, Option<&str>)> {
    if let Some(rest) = text.strip_prefix('[') {
        let is_valid = |(inside, after): &(&str, &str)| {
            inside.contains(':') && (after.is_empty() || after.starts_with(':'))
        };
        let parts = rest.split_once(']').filter(is_valid);
        let (inside, after) = parts.context("brackets are for IPv6, as in [2001:db8::1]:443")?;
        return Ok((inside, after.strip_prefix(':')));
    }
    Ok(match text.split_once(':') {
        Some((host, port)) if !port.contains(':') => (host, Some(port)),
        _ => (text, None),
    })
}

pub(super) fn parse_port(text: &str) -> Result<u16> {
    match text.parse() {
        Ok(port @ 1..) if !text.starts_with('+') => Ok(port),
        _ => bail!("{text:?} is not a port from 1 to 65535"),
    }
}
