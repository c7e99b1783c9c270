//! The node's policy, and its file. Anything in that which is not understood is an error.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use toml::Table;

use super::inherit;
use super::keys::{
    Accelerator, GatewaySettings, GuestChoice, MicrovmSettings, Node, RootUser, Rules,
    RunscSettings,
};
use super::local_access::NodeAddresses;
use super::profile::Profile;
use super::table::Section;
use super::tier::{BackendKind, Tier};
use base::error::{Error, Result, bail};

pub const DEFAULT_PATH: &str = "/etc/stockade/policy.toml";

#[derive(Clone, Debug, PartialEq)]
pub struct Policy {
    /// The file that was read, or that would be if it existed. Refusals point to it.
    pub path: PathBuf,
    pub node: Node,
    pub standard: Rules,
    pub untrusted: Rules,
    pub guest: GuestChoice,
    /// The tiers whose tables set `root_user`.
    pub sets_root_user: Vec<Tier>,
    pub profiles: BTreeMap<String, Profile>,
    pub gateway: GatewaySettings,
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
            sets_root_user: Vec::new(),
            profiles: BTreeMap::new(),
            gateway: GatewaySettings::default(),
            runsc: RunscSettings::default(),
            microvm: MicrovmSettings::default(),
        }
    }
}

impl Policy {
    /// As it would be on a node with no address.
    pub fn parse(text: &str, path: &Path) -> Result<Self> {
        Self::parse_on(text, path, &|| Ok(Vec::new()))
    }

    /// `path` is where `text` came from.
    pub fn parse_on(text: &str, path: &Path, node: NodeAddresses) -> Result<Self> {
        let mut policy = Self {
            path: path.into(),
            ..Self::default()
        };
        let table = text
            .parse::<Table>()
            .map_err(|error| syntax_error(text, &error))?;
        let mut top = Section::new(String::new(), table);
        policy.node.read(&mut top)?;
        let (mut in_standard, mut in_untrusted) = (Vec::new(), Vec::new());
        top.section("tiers", |tiers| {
            tiers.section("standard", |keys| {
                in_standard = keys.keys();
                policy
                    .sets_root_user
                    .extend(keys.has("root_user").then_some(Tier::Standard));
                policy.standard.read_table(keys, node)
            })?;
            tiers.section("untrusted", |keys| {
                in_untrusted = keys.keys();
                policy
                    .sets_root_user
                    .extend(keys.has("root_user").then_some(Tier::Untrusted));
                policy.guest.read(keys)?;
                policy.untrusted.read_table(keys, node)
            })
        })?;
        inherit::apply(
            (&policy.standard, &in_standard),
            (&mut policy.untrusted, &in_untrusted),
        );
        if policy.sets_root_user == [Tier::Standard] && policy.standard.root_user != RootUser::Keep
        {
            policy.sets_root_user.push(Tier::Untrusted);
        }
        top.section("profiles", |profiles| {
            profiles.each_section(|name, keys| {
                let profile = Profile::read(
                    name,
                    keys,
                    [&policy.standard, &policy.untrusted],
                    in_untrusted.iter().any(|it| it == "egress"),
                    &policy.guest,
                    node,
                )?;
                policy.profiles.insert(name.into(), profile);
                Ok(())
            })
        })?;
        if let Some(name) = policy
            .node
            .default_profile
            .as_ref()
            .filter(|it| !policy.profiles.contains_key(*it))
        {
            bail!(
                "default_profile: there is no [profiles.{}]",
                name.escape_debug()
            );
        }
        top.section("gateway", |keys| policy.gateway.read(keys))?;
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

    /// Whether a profile may allow something that its tier's table does not.
    pub fn relaxes_its_tier(&self, profile: &Profile) -> bool {
        self.rules(profile.tier).is_none_or(|table| {
            profile.relaxes(
                &self.beside(profile.tier, table, &profile.rules),
                &self.guest,
            )
        })
    }

    /// A tier's `table`, for comparing with `other`, whose `contain` yields only to what the operator has set.
    pub(super) fn beside(&self, tier: Tier, table: &Rules, other: &Rules) -> Rules {
        let mut table = table.spelled_out();
        if other.root_user == RootUser::Contain && !self.sets_root_user.contains(&tier) {
            table.root_user = RootUser::Contain;
        }
        table
    }

    /// Each way in which `rules` and the rest of this policy weaken `tier` on `backend`.
    pub fn relaxations(
        &self,
        rules: Option<&Rules>,
        profile: Option<&str>,
        tier: Tier,
        backend: BackendKind,
    ) -> Vec<String> {
        let table = profile.map_or(format!("tiers.{tier}"), |name| format!("profiles.{name}"));
        let mut found = rules.map_or(Vec::new(), |it| it.relaxations(tier, &table));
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
        Policy::parse(text, Path::new(crate::DEFAULT_PATH))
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
            policy.relaxations(
                Some(&policy.untrusted),
                None,
                Tier::Untrusted,
                BackendKind::Runsc
            ),
            [
                "tiers.untrusted.cpu_default is raised from 2 to 4",
                "tiers.untrusted.keep_capabilities keeps CAP_NET_RAW"
            ]
        );
    }

    #[test]
    fn a_profile_has_its_tiers_keys_and_relaxes_it_only_by_allowing_more() {
        let tier = "[tiers.standard]\npids_max = 99\negress = ['public']\negress_deny = ['a.test']";
        for (keys, relaxes) in [
            ("egress = ['example.com']\nread_only_root = true", false),
            ("egress_deny = ['b.test']", false),
            ("egress = 'open'", true),
            ("egress = ['10.0.0.0/8']", true),
            ("egress_deny = []", false),
            ("private_ranges = ['10.0.0.0/8']", true),
            ("root_user = 'keep'", true),
            ("seccomp_profile = '/mine.json'", true),
        ] {
            let policy =
                parse(&format!("[profiles.a]\ntier = 'standard'\n{keys}\n{tier}")).unwrap();
            let profile = &policy.profiles["a"];
            assert_eq!(
                (profile.rules.pids_max, policy.relaxes_its_tier(profile)),
                (99, relaxes),
                "{keys}"
            );
        }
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
            ("[profiles.a]\npids_max = 9", "profiles.a needs tier"),
            ("[profiles.a]\ntier = 'trusted'", "profiles.a needs tier"),
            (
                "[profiles.a]\ntier = 'standard'\negres = []",
                "profiles.a.egres. Did you mean egress?",
            ),
            (
                "[profiles.gateway]\ntier = 'standard'",
                "that name is taken",
            ),
            (
                "[profiles.My_Agent]\ntier = 'standard'",
                "lower-case letters",
            ),
            ("default_profile = 'a'", "there is no [profiles.a]"),
            ("[tiers.standard]\negress = 'example.com'", "is not a list"),
            (
                "[tiers.standard]\negress = ['*']",
                "tiers.standard.egress: the rule \"*\"",
            ),
            (
                "[tiers.standard]\nprivate_ranges = ['db']",
                "not an address",
            ),
            (
                "[gateway]\nproxy = 'https://proxy.test:3128'",
                "not an HTTP proxy",
            ),
            ("[gateway]\nresolvers = ['dns.test']", "not an address"),
            (
                "[gateway]\ndefault_profile = 'a'",
                "belongs above the first table",
            ),
            ("[tiers.standard]\negress = ['pubilc']", "Write \"public\""),
            (
                "[tiers.standard]\negress = ['.example.com']",
                "Write \"*.example.com\"",
            ),
            ("audit_log = 'log'", "not an absolute path"),
            ("\ndefault_tier = standard", "line 2"),
        ] {
            let error = parse(text).unwrap_err().to_string();
            assert!(error.contains(expected), "{text}: {error}");
        }
    }
}
