//! Tiers and backends, each ordered from weakest to strongest.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use base::error::{Context, Error, Result};
use base::input::suggest;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Tier {
    Trusted,
    Standard,
    Untrusted,
}

impl Tier {
    pub const ALL: [Self; 3] = [Self::Trusted, Self::Standard, Self::Untrusted];

    pub fn name(self) -> &'static str {
        ["trusted", "standard", "untrusted"][self as usize]
    }

    /// Looks a tier up. `origin` says where the name was found, for the refusal.
    pub fn named(name: &str, origin: impl fmt::Display) -> Result<Self> {
        let found = Self::ALL.into_iter().find(|tier| tier.name() == name);
        found.ok_or_else(|| {
            let why = format!("is unknown ({origin})");
            let fix = suggest(name, &Self::ALL.map(Self::name));
            Error::refused(format_args!("{name:?}"), why, fix)
        })
    }

    /// `why` completes the sentence "tier X ...", and `fix` is a sentence of its own.
    pub fn refuse<T>(self, why: impl fmt::Display, fix: impl fmt::Display) -> Result<T> {
        Err(Error::refused(self, why, fix))
    }
}

impl fmt::Display for Tier {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(self.name())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum BackendKind {
    Native,
    Runsc,
    Microvm,
}

impl BackendKind {
    pub fn name(self) -> &'static str {
        ["native", "runsc", "microvm"][self as usize]
    }
}

impl FromStr for BackendKind {
    type Err = Error;

    /// Only `untrusted` has a choice of backend, and `native` is never one.
    fn from_str(name: &str) -> Result<Self> {
        let guests = [Self::Runsc, Self::Microvm];
        let found = guests.into_iter().find(|it| it.name() == name);
        let fix = || suggest(name, &guests.map(Self::name));
        found.with_context(|| format!("unknown backend {name:?}. {}", fix()))
    }
}

impl fmt::Display for BackendKind {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(self.name())
    }
}
