//! One rule: how it is written, and what it matches.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::address::{is_all_public, is_among, parse_range};
use super::host::{Name, parse_port, split_port};
use base::error::{Context, Error, Result, bail, ensure};

pub const MOST_RULES: usize = 256;
/// All of a container's lists go to the kernel in one message.
const MOST_BYTES: usize = 16 << 10;
const WEB: [u16; 2] = [443, 80];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Rule {
    target: Target,
    ports: Ports,
}

#[derive(Clone, Debug, PartialEq)]
enum Target {
    Name(Name),
    Beneath(Name),
    Range(IpNet),
    Public,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Ports {
    /// A name rule that gives none.
    Web,
    One(u16),
    Any,
}

/// Parses the rules of one list.
pub fn list<'a>(texts: impl IntoIterator<Item = &'a str>) -> Result<Vec<Rule>> {
    let rules: Vec<Rule> = texts.into_iter().map(str::parse).collect::<Result<_>>()?;
    let count = rules.len();
    let bytes: usize = rules.iter().map(|it| it.to_string().len()).sum();
    if count > MOST_RULES {
        bail!("it has {count} rules, and a list takes at most {MOST_RULES}");
    } else if bytes > MOST_BYTES {
        bail!("its rules have {bytes} characters, and a list takes at most {MOST_BYTES}");
    }
    Ok(rules)
}

/// Whether someone who writes `host` more likely means `public` than a host of that name.
fn is_like_a_word(host: &str) -> bool {
    let host = host.to_ascii_lowercase();
    !host.contains('.')
        && (["all", "any", "internet"].contains(&host.as_str())
            || strsim::damerau_levenshtein(&host, "public") <= 1)
}

impl FromStr for Rule {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let shown = String::from_iter(text.chars().take(300));
        Self::parse(text.trim()).with_context(|| format!("the rule {shown:?}"))
    }
}

impl Rule {
    fn parse(text: &str) -> Result<Self> {
        ensure!(!text.is_empty(), "it is empty");
        let after_scheme = text.split_once("://").map(|(_, rest)| rest);
        let mut parts = after_scheme.unwrap_or(text).split(['/', '?', '#']);
        let before_path = parts.next().unwrap_or_default();
        if after_scheme.is_some() || before_path != text && Name::parse(before_path).is_ok() {
            let host = before_path.rsplit('@').next().unwrap_or_default();
            bail!("it is a URL, and a rule names only a host and a port. Write {host:?}");
        }
        let (host, port) = split_port(text)?;
        let target = match (host, host.strip_prefix("*.")) {
            ("*", _) => bail!("it would match every name. Write \"public\" for the whole internet"),
            _ if host.eq_ignore_ascii_case("public") => Target::Public,
            ("none", _) => bail!("that word stands alone, and not in a list"),
            ("open", _) => bail!(
                "only the policy can leave the network open, with egress = \"open\". Write \"public\" for the whole internet"
            ),
            _ if is_like_a_word(host) => bail!(
                "it would be a host's name. Write \"public\" for the whole internet, or \"{host}.\" for that host"
            ),
            _ if host.starts_with('.') && host.len() > 1 => {
                bail!("it starts with a dot. Write \"*{host}\" for the names beneath it")
            }
            (_, Some(parent)) => {
                let parent = Name::parse(parent)?;
                ensure!(
                    parent.as_str().contains('.'),
                    "it covers a whole top-level domain. Write one such as \"*.example.{parent}\""
                );
                Target::Beneath(parent)
            }
            _ if host.contains('*') => {
                bail!("a wildcard is a whole first label, as in \"*.example.com\"")
            }
            _ if host.contains(['/', ':']) || host.parse::<IpAddr>().is_ok() => {
                Target::Range(parse_range(host)?)
            }
            _ => Target::Name(Name::parse(host)?),
        };
        let ports = match (port, &target) {
            (None, Target::Name(_) | Target::Beneath(_)) => Ports::Web,
            (None | Some("*"), _) => Ports::Any,
            (Some(port), _) => Ports::One(parse_port(port)?),
        };
        Ok(Self { target, ports })
    }

    pub(super) fn for_addresses(range: IpNet, port: Option<u16>) -> Self {
        Self {
            target: Target::Range(range),
            ports: port.map_or(Ports::Any, Ports::One),
        }
    }

    /// Its range and its one port, if it is a rule for addresses.
    pub(super) fn addresses(&self) -> Option<(IpNet, Option<u16>)> {
        match (&self.target, self.ports) {
            (Target::Range(range), Ports::One(port)) => Some((*range, Some(port))),
            (Target::Range(range), _) => Some((*range, None)),
            _ => None,
        }
    }

    pub(super) fn whole_name(&self) -> Option<&Name> {
        match &self.target {
            Target::Name(name) => Some(name),
            _ => None,
        }
    }

    pub(super) fn is_for_names(&self) -> bool {
        matches!(self.target, Target::Name(_) | Target::Beneath(_))
    }

    pub(super) fn is_public(&self) -> bool {
        self.target == Target::Public
    }

    pub(super) fn may_be_all_public(&self) -> bool {
        !matches!(&self.target, Target::Range(range) if !is_all_public(range))
    }

    pub(super) fn has_name(&self, name: &Name) -> bool {
        match &self.target {
            Target::Name(own) => own == name,
            Target::Beneath(parent) => name.beneath(parent).is_some(),
            _ => false,
        }
    }

    pub(super) fn has_address(&self, address: IpAddr) -> bool {
        matches!(self.target, Target::Range(range) if is_among(address, &[range]))
    }

    pub(super) fn has_port(&self, port: u16) -> bool {
        self.ports == Ports::Any
            || self.ports == Ports::One(port)
            || self.ports == Ports::Web && WEB.contains(&port)
    }

    /// As a denial, a name without a port is denied on all of them. Nobody means to leave the rest open.
    pub(super) fn denies_every_port(&self) -> bool {
        !matches!(self.ports, Ports::One(_))
    }

    pub(super) fn as_denial(&self) -> Self {
        let mut denial = self.clone();
        if self.denies_every_port() {
            denial.ports = Ports::Any;
        }
        denial
    }

    /// `stays_public` says that `other` leads only to public addresses.
    pub(super) fn covers(&self, other: &Self, stays_public: bool) -> bool {
        let has_ports = match other.ports {
            Ports::One(port) => self.has_port(port),
            ports => self.ports == ports || self.ports == Ports::Any,
        };
        has_ports
            && match (&self.target, &other.target) {
                (ours, theirs) if ours == theirs => true,
                (Target::Public, _) => stays_public,
                (Target::Beneath(_), Target::Name(name) | Target::Beneath(name)) => {
                    self.has_name(name)
                }
                (Target::Range(ours), Target::Range(theirs)) => ours.contains(theirs),
                _ => false,
            }
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let host = match &self.target {
            // Without its dot, it would be read as the word.
            Target::Name(name)
                if ["open", "none"].contains(&name.as_str()) || is_like_a_word(name.as_str()) =>
            {
                format!("{name}.")
            }
            Target::Name(name) => name.to_string(),
            Target::Beneath(parent) => format!("*.{parent}"),
            Target::Range(range) if range.prefix_len() == range.max_prefix_len() => {
                range.addr().to_string()
            }
            Target::Range(range) => range.to_string(),
            Target::Public => "public".into(),
        };
        match self.ports {
            Ports::One(port) if host.contains(':') => write!(out, "[{host}]:{port}"),
            Ports::One(port) => write!(out, "{host}:{port}"),
            Ports::Any if self.is_for_names() => write!(out, "{host}:*"),
            _ => out.write_str(&host),
        }
    }
}

stored_as_text!(Rule, Rule::from_str);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn case_a_trailing_dot_and_idna_spelling_do_not_matter() {
        for (written, meant) in [
            (" Example.COM. ", "example.com"),
            ("*.B\u{fc}cher.example:*", "*.xn--bcher-kva.example:*"),
            ("[2001:DB8::1]:443", "[2001:db8::1]:443"),
            ("::ffff:10.0.0.0/104", "10.0.0.0/8"),
            ("255.255.255.0/24:53", "255.255.255.0/24:53"),
            ("203.0.113.7:*", "203.0.113.7"),
        ] {
            assert_eq!(written.parse::<Rule>().unwrap().to_string(), meant);
        }
    }

    #[test]
    fn a_mistyped_rule_is_named_with_the_right_form() {
        for (text, form) in [
            (
                "https://u:p@example.com:8443/x",
                "Write \"example.com:8443\"",
            ),
            ("example.com/simple", "Write \"example.com\""),
            ("*", "\"public\""),
            ("*.com", "*.example.com"),
            ("api*.example.com", "whole first label"),
            ("203.0.113.7/24", "Write 203.0.113.0/24 or 203.0.113.7"),
            ("203.0.113.256", "neither a name nor an address"),
            ("0x7f000001", "neither a name nor an address"),
            ("example.com:0", "not a port"),
            ("example.com:", "not a port"),
            ("[example.com]:443", "brackets are for IPv6"),
            ("exa\0mple.com", "can't hold '\\0'"),
            ("a.example.com b.example.com", "can't hold ' '"),
            (".example.com", "starts with a dot"),
            ("open", "only the policy"),
            ("", "empty"),
        ] {
            let error = text.parse::<Rule>().unwrap_err().to_string();
            assert!(error.contains(form), "{error}");
            assert!(error.contains(&format!("{text:?}")), "{error}");
        }
        let error = list(["example.com"; 257]).unwrap_err();
        assert!(error.to_string().contains("at most 256"));
    }
}
