//! Reduces a bundle's ordered device rules to a default and its exceptions, and enforces them.
//!
//! That is the model of the v1 controller. The v2 filter is compiled from the same reduction, so a
//! bundle means the same on both.

use std::fmt;
use std::path::Path;

use rustix::fs::OFlags;
use rustix::io::Errno;

use super::{Cgroup, files};
use base::error::{Context, Result, bail, ensure};
use bundle::DeviceRule;

/// The letter of each kind of access, and its `BPF_DEVCG_ACC_*` bit.
const ACCESSES: [(char, u8); 3] = [('r', 2), ('w', 4), ('m', 1)];
pub const ANY_ACCESS: u8 = 7;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DevicePolicy {
    pub allow_by_default: bool,
    pub exceptions: Vec<Exception>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Exception {
    pub block: bool,
    /// `None` matches any number.
    pub major: Option<u32>,
    pub minor: Option<u32>,
    pub access: u8,
}

impl Exception {
    pub fn letters(&self) -> String {
        let present = ACCESSES.iter().filter(|(_, bit)| self.access & bit != 0);
        present.map(|(letter, _)| letter).collect()
    }

    fn same_devices(&self, other: &Self) -> bool {
        (self.block, self.major, self.minor) == (other.block, other.major, other.minor)
    }

    fn includes_devices_of(&self, other: &Self) -> bool {
        self.block == other.block
            && (self.major.is_none() || self.major == other.major)
            && (self.minor.is_none() || self.minor == other.minor)
    }
}

impl fmt::Display for Exception {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let number = |number: Option<u32>| number.map_or("*".into(), |it| it.to_string());
        let kind = if self.block { 'b' } else { 'c' };
        let (major, minor) = (number(self.major), number(self.minor));
        write!(out, "{kind} {major}:{minor} {}", self.letters())
    }
}

impl DevicePolicy {
    pub fn reduce(rules: &[DeviceRule]) -> Result<Self> {
        let mut policy = Self {
            allow_by_default: true,
            exceptions: Vec::new(),
        };
        for (index, rule) in rules.iter().enumerate() {
            let added = policy.add(rule);
            added.with_context(|| format!("device rule {index}"))?;
        }
        let all = policy.exceptions.clone();
        policy.exceptions.retain(|it| {
            let covers = |by: &Exception| by.includes_devices_of(it) && it.access & !by.access == 0;
            it.access != 0 && !all.iter().any(|other| other != it && covers(other))
        });
        Ok(policy)
    }

    pub fn allows_everything(&self) -> bool {
        self.allow_by_default && self.exceptions.is_empty()
    }

    fn add(&mut self, rule: &DeviceRule) -> Result<()> {
        let (major, minor) = (number(rule.major)?, number(rule.minor)?);
        let access = access(rule)?;
        let everything = major.is_none() && minor.is_none() && access == ANY_ACCESS;
        let kinds: &[bool] = match rule.kind.as_str() {
            "b" => &[true],
            "c" => &[false],
            // The kernel reads no further than the `a`, which would turn a narrow grant into all.
            "a" | "" if rule.allow && !everything => &[true, false],
            "a" | "" => {
                self.allow_by_default = rule.allow;
                self.exceptions.clear();
                return Ok(());
            }
            other => bail!("invalid device type {other:?}"),
        };
        kinds.iter().try_for_each(|&block| {
            let devices = Exception {
                block,
                major,
                minor,
                access,
            };
            if rule.allow == self.allow_by_default {
                return self.withdraw(devices);
            }
            match (self.exceptions.iter_mut()).find(|it| it.same_devices(&devices)) {
                Some(existing) => existing.access |= access,
                None => self.exceptions.push(devices),
            }
            Ok(())
        })
    }

    fn withdraw(&mut self, rule: Exception) -> Result<()> {
        for exception in &mut self.exceptions {
            if rule.includes_devices_of(exception) {
                exception.access &= !rule.access;
            }
            // The v1 controller would accept such a rule and ignore it.
            ensure!(
                !exception.includes_devices_of(&rule) || exception.access & rule.access == 0,
                "\"{rule}\" can't make a hole in the earlier wildcard rule \"{exception}\""
            );
        }
        Ok(())
    }

    pub fn write_v1(&self, folder: &Path) -> Result<(), Errno> {
        // A new cgroup starts with its parent's list, which is the most that it can be allowed.
        let file = if self.allow_by_default {
            "devices.deny"
        } else {
            files::try_write(folder, "devices.deny", "a")?;
            "devices.allow"
        };
        let file = files::open(&folder.join(file), OFlags::WRONLY)?;
        let mut lines = self.exceptions.iter().map(Exception::to_string);
        lines.try_for_each(|line| rustix::io::write(&file, line.as_bytes()).map(drop))
    }
}

impl Cgroup {
    /// The grants to read or write that the kernel lists and `rules` do not make. Only v1 lists any.
    pub fn devices_beyond(&self, rules: &[DeviceRule]) -> Result<Option<Vec<String>>> {
        let policy = DevicePolicy::reduce(rules)?;
        let is_listed = !policy.allow_by_default && !self.rootless;
        let Some(v1) = self.v1("devices").filter(|_| is_listed) else {
            return Ok(None);
        };
        let granted: Vec<String> = policy.exceptions.iter().map(ToString::to_string).collect();
        let list = files::read(&v1.path, "devices.list")?;
        let is_extra = |line: &&str| !line.ends_with(" m") && !granted.iter().any(|it| it == line);
        let extra = list.lines().filter(is_extra).map(String::from);
        Ok(Some(extra.collect()))
    }
}

fn number(number: Option<i64>) -> Result<Option<u32>> {
    let number = number.filter(|it| *it >= 0);
    // The kernel's own wildcard is the largest `u32`, and a filter's operands are signed.
    let fits = |it: i64| i32::try_from(it).ok().map(i32::unsigned_abs);
    let checked = |it| fits(it).with_context(|| format!("invalid device number {it}"));
    number.map(checked).transpose()
}

fn access(rule: &DeviceRule) -> Result<u8> {
    if rule.access.is_empty() {
        ensure!(!rule.allow, "a rule that allows must name its access");
        return Ok(ANY_ACCESS);
    }
    rule.access.chars().try_fold(0, |bits, letter| {
        let known = ACCESSES.iter().find(|(it, _)| *it == letter);
        let (_, bit) = known.with_context(|| format!("invalid access {:?}", rule.access))?;
        Ok(bits | bit)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Rules such as `+c 1:3 rw`, separated by commas.
    fn reduce(rules: &str) -> Result<String> {
        let rule = |text: &str| {
            let parts: Vec<_> = text[1..].split([' ', ':']).collect();
            DeviceRule {
                allow: text.starts_with('+'),
                kind: parts[0].into(),
                major: parts[1].parse().ok(),
                minor: parts[2].parse().ok(),
                access: parts[3].into(),
            }
        };
        let policy = DevicePolicy::reduce(&rules.split(", ").map(rule).collect::<Vec<_>>())?;
        let exceptions: Vec<_> = policy.exceptions.iter().map(|it| it.to_string()).collect();
        let allows = policy.allow_by_default;
        let default = if allows { "all" } else { "none" };
        Ok(format!("{default} but {}", exceptions.join(", ")))
    }

    #[test]
    fn later_rules_override_earlier_ones_and_repeats_are_merged() {
        for (rules, expected) in [
            ("-a *:* rwm, +c 1:3 r, +c 1:3 w", "none but c 1:3 rw"),
            ("-a *:* rwm, +c 1:3 rwm, -c 1:* w", "none but c 1:3 rm"),
            ("-a *:* rwm, +c 1:3 m, +c *:* m", "none but c *:* m"),
            ("-a *:* rwm, +c 1:3 r, -a *:* rwm", "none but "),
            ("-a *:* rwm, +a *:* rwm, -b 8:0 w", "all but b 8:0 w"),
            ("-a *:* rwm, +a *:* m", "none but b *:* m, c *:* m"),
        ] {
            assert_eq!(reduce(rules).unwrap(), expected, "{rules}");
        }
    }

    #[test]
    fn a_rule_that_the_kernel_would_misread_is_an_error() {
        for rules in [
            "-a *:* rwm, +c 1:* rw, -c 1:3 w",
            "-a *:* rwm, +c 4294967295:3 r",
            "-a *:* rwm, +p 1:3 r",
            "-a *:* rwm, +c 1:3 x",
        ] {
            assert!(reduce(rules).is_err(), "{rules}");
        }
    }
}
