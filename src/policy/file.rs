//! The node's policy, and its file. Anything in the file that is not understood is an error.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use toml::Table;

use super::keys::*;
use super::local::NodeAddresses;
use super::table::{Keys, Section};
use super::{BackendKind, Profile, Tier, inherit};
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
    /// Whether it was changed for one sandbox, and so is no longer what the file says.
    pub is_adjusted: bool,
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
            is_adjusted: false,
        }
    }
}

impl Policy {
    /// Reads a policy as a node with no address would.
    pub fn parse(text: &str, path: &Path) -> Result<Self> {
        Self::parse_on(text, path, &|| Ok(Vec::new()))
    }

    /// `path` is where `text` came from.
    pub fn parse_on(text: &str, path: &Path, node: NodeAddresses) -> Result<Self> {
        let mut policy = Self {
            path: path.into(),
            ..Self::default()
        };
        let table: Table = text.parse().map_err(|it| syntax_error(text, &it))?;
        let mut top = Section::new(table);
        policy.node.read(&mut top)?;
        let (mut in_standard, mut in_untrusted) = (Keys::new(), Keys::new());
        top.section("tiers", |tiers| {
            tiers.section("standard", |keys| {
                in_standard = keys.keys();
                policy.standard.read_table(keys, node)
            })?;
            tiers.section("untrusted", |keys| {
                in_untrusted = keys.keys();
                policy.guest.read(keys)?;
                policy.untrusted.read_table(keys, node)
            })
        })?;
        inherit::apply(
            (&policy.standard, &in_standard),
            (&mut policy.untrusted, &in_untrusted),
        );
        let standard_sets_root = in_standard.contains("root_user");
        if standard_sets_root {
            policy.sets_root_user.push(Tier::Standard);
        }
        let inherits_root = standard_sets_root && policy.standard.root_user != RootUser::Keep;
        if inherits_root || in_untrusted.contains("root_user") {
            policy.sets_root_user.push(Tier::Untrusted);
        }
        let tables = [&policy.standard, &policy.untrusted];
        let sets_list = in_untrusted.contains("egress");
        top.section("profiles", |profiles| {
            profiles.each_section(|name, keys| {
                let profile = Profile::read(name, keys, tables, sets_list, &policy.guest, node)?;
                policy.profiles.insert(name.into(), profile);
                Ok(())
            })
        })?;
        if let Some(name) = &policy.node.default_profile
            && !policy.profiles.contains_key(name)
        {
            let shown = name.escape_debug();
            bail!("default_profile: there is no [profiles.{shown}]");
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

    /// The tables of both confined tiers and of every profile.
    pub fn all_tables(&self) -> impl Iterator<Item = &Rules> {
        let profiles = self.profiles.values().map(|it| &it.rules);
        profiles.chain([&self.standard, &self.untrusted])
    }

    /// Whether a profile may allow something that its tier's table does not.
    pub fn relaxes_its_tier(&self, profile: &Profile) -> bool {
        self.rules(profile.tier).is_none_or(|table| {
            let table = self.comparable(profile.tier, table, &profile.rules);
            profile.relaxes(&table, &self.guest)
        })
    }

    /// A tier's `table`, ready to compare with `other`. If that one contains root, this one does too, unless the
    /// operator has set its `root_user`.
    pub(super) fn comparable(&self, tier: Tier, table: &Rules, other: &Rules) -> Rules {
        let mut table = table.with_implied_keys();
        if other.contains_root() && !self.sets_root_user.contains(&tier) {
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
        if backend == BackendKind::Runsc && self.runsc.direct_files {
            found.push(
                "runsc.direct_files is true: gVisor's kernel runs as root, and opens the host's files itself".into(),
            );
        }
        found
    }
}

/// The headings of the tables of `tiers`, for a sentence. A profile's takes the place of the first.
pub fn tables_named(tiers: impl Iterator<Item = Tier>, profile: Option<&str>) -> String {
    let heading = |(index, tier)| match (index, profile) {
        (0, Some(name)) => format!("[profiles.{name}]"),
        _ => format!("[tiers.{tier}]"),
    };
    Vec::from_iter(tiers.enumerate().map(heading)).join(" and ")
}

fn syntax_error(text: &str, error: &toml::de::Error) -> Error {
    let start = error.span().map_or(0, |span| span.start);
    let before = text.get(..start).unwrap_or_default();
    let number = before.matches('\n').count();
    let line = text.lines().nth(number).unwrap_or_default();
    let (line, problem) = (String::from_iter(line.chars().take(80)), error.message());
    Error::new(format!("line {} ({line:?}): {problem}", number + 1))
}
