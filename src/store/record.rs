//! What `create` decided. Later commands work from this alone, and never read `config.json` again.
//!
//! Every later release must open it. A new field needs `#[serde(default)]`, and any other change to
//! a type in here needs a new format number and a migration.

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::bundle::Spec;
use crate::enforce::cgroup::Cgroup;
use crate::enforce::resctrl;
use crate::error::{Context, Result, ensure};
use crate::plan::Layers;
use crate::policy::Decision;

pub const FORMAT: u32 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub format: u32,
    pub id: String,
    pub bundle: PathBuf,
    pub created: SystemTime,
    /// As confined. Its seccomp profile has become the filter in `layers`.
    pub spec: Spec,
    pub decision: Decision,
    pub layers: Layers,
    pub cgroup: Cgroup,
    pub resctrl: Option<resctrl::Group>,
    pub options: RunOptions,
    /// `None` if the policy turned it off.
    pub audit_log: Option<PathBuf>,
}

/// The flags of `create` that change how a container runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RunOptions {
    pub no_pivot: bool,
    pub no_new_keyring: bool,
    /// Made by `stockade do`: it dies with the command that made it.
    pub throw_away: bool,
}

impl Record {
    pub fn max_lifetime(&self) -> Option<Duration> {
        self.decision.rules.as_ref()?.max_lifetime
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let parsed = serde_json::from_slice::<Self>(bytes);
        let format = parsed
            .as_ref()
            .map(|record| record.format)
            .ok()
            .or_else(|| Self::format_of(bytes));
        ensure!(
            format.is_none_or(|format| format <= FORMAT),
            "its format, {}, is newer than this Stockade knows ({FORMAT}). Use the release that made it",
            format.unwrap_or_default()
        );
        parsed.context("it is damaged")
    }

    /// The format that a record says it has, even if nothing else in it can be understood.
    pub fn format_of(bytes: &[u8]) -> Option<u32> {
        #[derive(Deserialize)]
        struct Head {
            format: u32,
        }
        serde_json::from_slice::<Head>(bytes)
            .ok()
            .map(|head| head.format)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    fn assert_holds(now: &Value, stored: &Value, place: &str) {
        match stored {
            Value::Object(fields) => (fields.iter())
                .for_each(|(key, it)| assert_holds(&now[key], it, &format!("{place}.{key}"))),
            Value::Array(items) => (items.iter().enumerate())
                .for_each(|(index, it)| assert_holds(&now[index], it, place)),
            _ => assert_eq!(now, stored, "{place}"),
        }
    }

    /// A field that has a default would otherwise be lost without an error if it were renamed.
    #[test]
    fn nothing_in_a_record_of_the_first_format_is_lost_in_reading_it() {
        for backend in ["native", "runsc", "microvm"] {
            let fixtures = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/1");
            let bytes = std::fs::read(format!("{fixtures}/{backend}/state.json")).unwrap();
            let now = serde_json::to_value(Record::parse(&bytes).unwrap()).unwrap();
            assert_holds(&now, &serde_json::from_slice(&bytes).unwrap(), backend);
        }
    }
}
