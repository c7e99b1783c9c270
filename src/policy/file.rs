//! The node's policy, and its file. Anything in that which is not understood is an error.

use std::path::{Path, PathBuf};

use toml::Table;

use super::keys::{Accelerator, GuestChoice, MicrovmSettings, Node, Rules, RunscSettings};
use super::table::Section;
use super::tier::{BackendKind, Tier};
use crate::error::{Error, Result};

pub const DEFAULT_PATH: &str = "/etc/stockade/policy.toml";

#[derive(Clone, Debug, PartialEq)]
pub struct Policy {
    /// The file that was read, or that would be if it existed. Refusals point to it.
    pub path: PathBuf,
    pub node: Node,
    pub standard: Rules,
    pub untrusted: Rules,
    pub guest: GuestChoice,
    pub runsc: RunscSettings,
    pub microvm: MicrovmSettings,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            path: DEFAULT_PATH.into(),
            node: Node::default(),
            standard: Rules::built_in(Tier::Standard),
            untrusted: Rules::built_in(Tier::Untrusted),
            guest: GuestChoice::default(),
            runsc: RunscSettings::default(),
            microvm: MicrovmSettings::default(),
        }
    }
}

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
        policy.node.read(&mut top)?;
        top.section("tiers", |tiers| {
            tiers.section("standard", |keys| policy.standard.read(keys))?;
            tiers.section("untrusted", |keys| {
                policy.guest.read(keys)?;
                policy.untrusted.read(keys)
            })
        })?;
        top.section("runsc", |keys| policy.runsc.read(keys))?;
        top.section("microvm", |keys| policy.microvm.read(keys))?;
        top.finish().map(|()| policy)
    }

    pub fn rules(&self, tier: Tier) -> Option<&Rules> {
        match tier {
            Tier::Trusted => None,
            Tier::Standard => Some(&self.standard),
            Tier::Untrusted => Some(&self.untrusted),
        }
    }

    /// Each way in which this policy weakens `tier` on `backend`.
    pub fn relaxations(&self, tier: Tier, backend: BackendKind) -> Vec<String> {
        self.relaxations_by(self.rules(tier), tier, backend)
    }

    pub(super) fn relaxations_by(
        &self,
        rules: Option<&Rules>,
        tier: Tier,
        backend: BackendKind,
    ) -> Vec<String> {
        let mut found = rules.map_or(Vec::new(), |it| it.relaxations(tier));
        if backend == BackendKind::Microvm && self.microvm.accelerator == Accelerator::Tcg {
            found.push("microvm.accelerator is \"tcg\": emulation is no security boundary".into());
        }
        found
    }
}

fn syntax_error(text: &str, error: &toml::de::Error) -> Error {
    let before = error
        .span()
        .and_then(|span| text.get(..span.start))
        .unwrap_or_default();
    let number = before.matches('\n').count();
    let line = text.lines().nth(number).unwrap_or_default();
    let (line, problem) = (String::from_iter(line.chars().take(80)), error.message());
    Error::new(format!("line {} ({line:?}): {problem}", number + 1))
}

#[cfg(test)]
mod tests {
    use super::*;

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
        assert_eq!(policy.standard, Rules::built_in(Tier::Standard));
        assert_eq!(policy.guest.backend, Some(BackendKind::Microvm));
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
