//! A profile: a tier with the operator's settings and a name.

use super::local::NodeAddresses;
use super::order::either;
use super::table::Section;
use super::{GuestChoice, Rules, Tier, values};
use base::error::{Result, bail, ensure};
use egress::{Exception, Surroundings};

/// These names already follow `stockade-` in the name of a program.
const TAKEN: [&str; 5] = ["trusted", "standard", "untrusted", "microvm", "gateway"];

#[derive(Clone, Debug, PartialEq)]
pub struct Profile {
    pub tier: Tier,
    /// Its tier's table, with its own keys in their places.
    pub rules: Rules,
    pub guest: GuestChoice,
    /// Whether a sandbox gets a network just by naming it. A list that `untrusted` has inherited only restricts.
    pub offers_list: bool,
    pub sets_root_user: bool,
}

impl Profile {
    /// `tables` are those of `standard` and `untrusted`, and `untrusted_sets_list` says whether the second spells out `egress`.
    pub(super) fn read(
        name: &str,
        keys: &mut Section,
        tables: [&Rules; 2],
        untrusted_sets_list: bool,
        guest: &GuestChoice,
        node: NodeAddresses,
    ) -> Result<Self> {
        let shown = name.escape_debug();
        let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
        let is_label = name.chars().all(is_allowed) && name.trim_matches('-') == name;
        ensure!(
            (1..=63).contains(&name.len()) && is_label,
            "profiles.{shown}: a name has up to 63 lower-case letters, digits and inner hyphens"
        );
        if TAKEN.contains(&name) {
            let taken = TAKEN.join(", ");
            bail!("profiles.{shown}: that name is taken, as are all of {taken}");
        }
        let mut tier = None;
        keys.set("tier", &mut tier, values::some(values::tier))?;
        let Some(tier) = tier.filter(|&it| it > Tier::Trusted) else {
            bail!("profiles.{shown} needs tier = \"standard\" or tier = \"untrusted\"");
        };
        let is_guest = tier == Tier::Untrusted;
        let table = tables[usize::from(is_guest)];
        let mut profile = Self {
            tier,
            rules: table.clone(),
            guest: guest.clone(),
            offers_list: !is_guest || untrusted_sets_list || keys.has("egress"),
            sets_root_user: keys.has("root_user"),
        };
        if is_guest {
            profile.guest.read(keys)?;
        }
        profile.rules.read_table(keys, node)?;
        profile.offers_list &= !profile.rules.egress.is_empty();
        // Whoever adds a denial to a profile does not mean to lift the tier's.
        let denied = &mut profile.rules.egress_deny;
        *denied = either(&table.egress_deny, denied).unwrap_or_default();
        // Whoever adds a secret does not mean to show the values of the tier's secrets.
        let own = &mut profile.rules.secrets;
        let mut others = table.secrets.clone();
        others.retain(|it| own.iter().all(|known| known.name != it.name));
        own.extend(others);
        Ok(profile)
    }

    /// Whether it may allow anything that `table` and `guest`, those of its tier, do not.
    pub(super) fn relaxes(&self, table: &Rules, guest: &GuestChoice) -> bool {
        let own = &self.rules.with_implied_keys();
        // Two lists are stricter together than either, so those are compared by what they allow.
        let table_alike = Rules {
            egress: own.egress.clone(),
            egress_deny: own.egress_deny.clone(),
            ..table.clone()
        };
        Rules::stricter([self.tier; 2], [&table_alike, own]).as_ref() != Ok(own)
            || !table.all_egress().covers(&own.all_egress())
            || self.may_open_a_node(table)
            || own.seccomp_profile != table.seccomp_profile
            || self.guest.backend < guest.backend
    }

    /// The machine that writes a cluster's manifests does not know the nodes' addresses, so any private one may be.
    fn may_open_a_node(&self, table: &Rules) -> bool {
        let open = &table.local_access.exceptions;
        let is_new = |it: &Exception| !open.iter().any(|known| known.covers(it));
        let is_private = |address| !Surroundings::default().is_public(address);
        let mut listed = self.rules.egress.iter().flatten().filter_map(Exception::of);
        self.tier == Tier::Untrusted
            && self.rules.egress != table.egress
            && listed.any(|it| it.single().is_some_and(is_private) && is_new(&it))
    }
}
