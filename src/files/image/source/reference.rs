//! The name of an image, with Docker's grammar and Docker's defaults.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

use serde::{Deserialize, Serialize};

use base::error::{Error, Result, ensure};

const DEFAULT: &str = env!("DEFAULT_REGISTRY");
const DEFAULT_SERVER: &str = env!("DEFAULT_REGISTRY_SERVER");
const LONGEST_NAME: usize = 255;
const LONGEST_TAG: usize = 128;

/// A host, and perhaps a port.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Registry(String);

pub struct Reference {
    pub registry: Registry,
    pub repository: String,
    /// A tag or a digest.
    pub version: String,
}

/// The hexadecimal part of a SHA-256 digest, if `text` is one.
pub fn digits(text: &str) -> Option<&str> {
    let is_digit = |it| matches!(it, b'0'..=b'9' | b'a'..=b'f');
    let digits = text.strip_prefix("sha256:")?;
    (digits.len() == 64 && digits.bytes().all(is_digit)).then_some(digits)
}

/// Whether it is an engine's id for an image, which no name may look like.
pub fn is_id(text: &str) -> bool {
    digits(text).is_some() || digits(&format!("sha256:{text}")).is_some()
}

fn host_and_port(text: &str) -> (&str, Option<&str>) {
    let split = text.rsplit_once(':').filter(|_| !text.ends_with(']'));
    split.map_or((text, None), |(host, port)| (host, Some(port)))
}

fn bracketed(host: &str) -> Option<Ipv6Addr> {
    host.strip_prefix('[')?.strip_suffix(']')?.parse().ok()
}

impl Registry {
    /// `None` unless it could be the first part of a reference.
    pub fn parse(text: &str) -> Option<Self> {
        let (host, port) = host_and_port(text);
        let is_label = |label: &str| {
            let is_allowed = |it: char| it.is_ascii_alphanumeric() || it == '-';
            !label.is_empty() && label.trim_matches('-') == label && label.chars().all(is_allowed)
        };
        let is_port = |it: &str| !it.starts_with('+') && it.parse::<u16>().is_ok();
        let is_host = bracketed(host).is_some() || host.split('.').all(is_label);
        let name = text.to_ascii_lowercase();
        (is_host && port.is_none_or(is_port) && Self::is_meant_by(text)).then(|| {
            Self(match name == DEFAULT_SERVER {
                true => DEFAULT.into(),
                false => name,
            })
        })
    }

    /// Any other first part of a name belongs to a repository in the default registry.
    fn is_meant_by(part: &str) -> bool {
        part.contains(['.', ':']) || part == "localhost"
    }

    pub fn is_default(&self) -> bool {
        self.0 == DEFAULT
    }

    /// The host and the port that requests go to.
    pub fn server(&self) -> &str {
        match self.is_default() {
            true => DEFAULT_SERVER,
            false => &self.0,
        }
    }

    pub fn is_on_loopback(&self) -> bool {
        let (host, _) = host_and_port(&self.0);
        let address = bracketed(host).map(IpAddr::V6).or(host.parse().ok());
        host == "localhost" || address.is_some_and(|it| it.is_loopback())
    }
}

impl fmt::Display for Registry {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0)
    }
}

fn is_path_part(part: &str) -> bool {
    let is_plain = |it: char| it.is_ascii_lowercase() || it.is_ascii_digit();
    let is_separator = |it: &str| matches!(it, "." | "_" | "__") || it.chars().all(|it| it == '-');
    part.starts_with(is_plain) && part.ends_with(is_plain) && part.split(is_plain).all(is_separator)
}

fn is_tag(tag: &str) -> bool {
    let is_word = |it: char| it.is_ascii_alphanumeric() || it == '_';
    let is_allowed = |it: char| is_word(it) || it == '.' || it == '-';
    tag.len() <= LONGEST_TAG && tag.starts_with(is_word) && tag.chars().all(is_allowed)
}

impl Reference {
    pub fn parse(text: &str) -> Result<Self> {
        let invalid = |why| {
            Error::new(format!(
                "it is neither a path nor the name of an image: {why}"
            ))
        };
        Self::read(text).map_err(|why| invalid(why).invalid())
    }

    fn read(text: &str) -> Result<Self> {
        ensure!(!is_id(text), "a name can't look like an image's id");
        let (tagged, digest) = (text.split_once('@')).map_or((text, None), |it| (it.0, Some(it.1)));
        let split = tagged.rsplit_once(':').filter(|it| !it.1.contains('/'));
        let (name, tag) = split.unwrap_or((tagged, "latest"));
        let (host, path) = (name.split_once('/'))
            .filter(|it| Registry::is_meant_by(it.0))
            .unwrap_or((DEFAULT, name));
        let registry = Registry::parse(host);
        let registry = registry.ok_or(Error::new("its registry is not a host and a port"))?;
        ensure!(
            name.len() <= LONGEST_NAME,
            "a name has at most {LONGEST_NAME} characters"
        );
        ensure!(
            path.split('/').all(is_path_part),
            "a name has lower-case letters and digits, with `.`, `_`, `-` or `/` between them"
        );
        ensure!(
            is_tag(tag),
            "a tag has 1 to {LONGEST_TAG} letters, digits, `_`, `.` or `-`, and starts with none of the last two"
        );
        ensure!(
            digest.is_none_or(|it| digits(it).is_some()),
            "a digest is `sha256:` and 64 hexadecimal digits in lower case"
        );
        let repository = match registry.is_default() && !path.contains('/') {
            true => format!("library/{path}"),
            false => path.into(),
        };
        Ok(Self {
            registry,
            repository,
            version: digest.unwrap_or(tag).into(),
        })
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sign = digits(&self.version).map_or(':', |_| '@');
        let (registry, repository) = (&self.registry, &self.repository);
        write!(out, "{registry}/{repository}{sign}{}", self.version)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_spelling_of_a_name_has_one_normal_form() {
        let digest = format!("sha256:{}", "a".repeat(64));
        let short = format!("{DEFAULT}/library/app:latest");
        for (given, normal) in [
            ("app", &*short),
            ("library/app:latest", &short),
            (&format!("{DEFAULT}/app"), &short),
            (&format!("{DEFAULT_SERVER}/library/app"), &short),
            ("a.b:5000", &format!("{DEFAULT}/library/a.b:5000")),
            ("team/a--b__c:V_1", &format!("{DEFAULT}/team/a--b__c:V_1")),
            ("Example.com/app", "example.com/app:latest"),
            ("localhost/app", "localhost/app:latest"),
            ("[::1]:5000/a/b:1.0", "[::1]:5000/a/b:1.0"),
            (
                &format!("example.com/app:1@{digest}"),
                &format!("example.com/app@{digest}"),
            ),
        ] {
            assert_eq!(Reference::parse(given).unwrap().to_string(), normal);
            assert_eq!(Reference::parse(normal).unwrap().to_string(), normal);
        }
    }

    #[test]
    fn what_is_not_a_name_is_invalid() {
        let words = "App -a a- a..b a___b a/ a//b a/../b a: a:-1 a:1:2 a@sha256:1 a?b é \
                     example.com:99999/a example.com:/a u:p@example.com/a -a.test/a [x]:1/a";
        let long = ["a".repeat(64), "g".repeat(256), String::new()];
        for text in words.split(' ').chain(long.iter().map(String::as_str)) {
            let error = Reference::parse(text).err();
            assert!(error.is_some_and(|it| it.is_invalid), "{text}");
        }
    }

    #[test]
    fn only_an_address_or_localhost_itself_is_on_loopback() {
        let is_local = |text| Registry::parse(text).unwrap().is_on_loopback();
        assert!(
            ["localhost:1", "127.0.0.2", "[::1]"]
                .into_iter()
                .all(is_local)
        );
        let others = ["localhost.test", "127.0.0.1.test", "10.0.0.1:1", "[::2]:1"];
        assert!(!others.into_iter().any(is_local));
    }
}
