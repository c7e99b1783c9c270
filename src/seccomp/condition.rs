//! Comparisons of arguments, and what follows from one about another.

use std::fmt;

use base::error::{Result, bail, ensure};

pub const OPERATORS: &[&str] = &[
    "SCMP_CMP_EQ",
    "SCMP_CMP_GE",
    "SCMP_CMP_GT",
    "SCMP_CMP_LE",
    "SCMP_CMP_LT",
    "SCMP_CMP_MASKED_EQ",
    "SCMP_CMP_NE",
];

/// An unsigned comparison. In `Masked`, `value` has no bit outside `mask`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Test {
    Masked { mask: u64, value: u64 },
    Not(u64),
    Below(u64),
    AtMost(u64),
    Above(u64),
    AtLeast(u64),
}

impl Test {
    pub fn equal(value: u64) -> Self {
        Self::masked(u64::MAX, value)
    }

    fn masked(mask: u64, value: u64) -> Self {
        let value = value & mask;
        Self::Masked { mask, value }
    }

    /// Drops the bits of the operand that a 32-bit ABI can't pass, as libseccomp does.
    pub fn truncated(self, bits: u64) -> Self {
        match self {
            // The dropped bits count as zero, which keeps an equality an equality.
            Self::Masked { mask, value } => Self::masked(mask | !bits, value & bits),
            Self::Not(value) => Self::Not(value & bits),
            Self::Below(value) => Self::Below(value & bits),
            Self::AtMost(value) => Self::AtMost(value & bits),
            Self::Above(value) => Self::Above(value & bits),
            Self::AtLeast(value) => Self::AtLeast(value & bits),
        }
    }

    fn holds(self, argument: u64) -> bool {
        match self {
            Self::Masked { mask, value } => argument & mask == value,
            Self::Not(value) => argument != value,
            Self::Below(value) => argument < value,
            Self::AtMost(value) => argument <= value,
            Self::Above(value) => argument > value,
            Self::AtLeast(value) => argument >= value,
        }
    }

    /// No argument outside these inclusive bounds passes. `None` if none passes at all.
    fn bounds(self) -> Option<(u64, u64)> {
        Some(match self {
            Self::Masked { mask, value } => (value, value | !mask),
            Self::Not(_) => (0, u64::MAX),
            Self::Below(value) => (0, value.checked_sub(1)?),
            Self::AtMost(value) => (0, value),
            Self::Above(value) => (value.checked_add(1)?, u64::MAX),
            Self::AtLeast(value) => (value, u64::MAX),
        })
    }

    /// True only if `other` passes whatever this passes. It may miss such a pair.
    fn implies(self, other: Self) -> bool {
        let Some((least, most)) = self.bounds() else {
            return true;
        };
        match (self, other) {
            _ if least == most => other.holds(least),
            (_, Self::Not(value)) => !self.holds(value),
            (Self::Masked { mask: known, value }, Self::Masked { mask, .. }) => {
                mask & !known == 0 && other.holds(value)
            }
            (_, Self::Masked { mask, .. }) => mask == 0,
            _ => other.holds(least) && other.holds(most),
        }
    }

    /// True only if no argument passes both. It may miss such a pair.
    fn excludes(self, other: Self) -> bool {
        let (Some(ours), Some(theirs)) = (self.bounds(), other.bounds()) else {
            return true;
        };
        match (self, other) {
            _ if ours.0 == ours.1 => !other.holds(ours.0),
            _ if theirs.0 == theirs.1 => !self.holds(theirs.0),
            (Self::Masked { mask, .. }, Self::Masked { mask: second, .. }) => {
                (ours.0 ^ theirs.0) & mask & second != 0
            }
            _ => ours.1 < theirs.0 || theirs.1 < ours.0,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Condition {
    pub index: u8,
    pub test: Test,
}

impl Condition {
    pub fn parse(index: u32, operator: &str, value: u64, value_two: u64) -> Result<Self> {
        ensure!(index < 6, "argument index {index} is not between 0 and 5");
        let known = || OPERATORS.join(", ");
        let test = match operator {
            "SCMP_CMP_EQ" => Test::equal(value),
            "SCMP_CMP_NE" => Test::Not(value),
            "SCMP_CMP_LT" => Test::Below(value),
            "SCMP_CMP_LE" => Test::AtMost(value),
            "SCMP_CMP_GT" => Test::Above(value),
            "SCMP_CMP_GE" => Test::AtLeast(value),
            "SCMP_CMP_MASKED_EQ" => Test::masked(value, value_two),
            _ => bail!("unknown operator {operator:?}; use one of {}", known()),
        };
        let index = index as u8;
        Ok(Self { index, test })
    }

    fn implies(&self, other: &Self) -> bool {
        self.index == other.index && self.test.implies(other.test)
    }

    fn excludes(&self, other: &Self) -> bool {
        self.index == other.index && self.test.excludes(other.test)
    }
}

impl fmt::Display for Condition {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "arg{} ", self.index)?;
        match self.test {
            Test::Masked { mask, value } if mask == u64::MAX => write!(out, "== {value:#x}"),
            Test::Masked { mask, value } => write!(out, "& {mask:#x} == {value:#x}"),
            Test::Not(value) => write!(out, "!= {value:#x}"),
            Test::Below(value) => write!(out, "< {value:#x}"),
            Test::AtMost(value) => write!(out, "<= {value:#x}"),
            Test::Above(value) => write!(out, "> {value:#x}"),
            Test::AtLeast(value) => write!(out, ">= {value:#x}"),
        }
    }
}

/// Conditions that must all hold, sorted by argument. With none, it matches every call.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Guard(Vec<Condition>);

impl Guard {
    /// Leaves out what is redundant. `None` if the conditions are seen to contradict each other.
    pub fn all(conditions: impl IntoIterator<Item = Condition>) -> Option<Self> {
        let mut kept: Vec<Condition> = Vec::new();
        for new in conditions {
            if new.test.bounds().is_none() || kept.iter().any(|old| old.excludes(&new)) {
                return None;
            }
            if Test::AtLeast(0).implies(new.test) || kept.iter().any(|old| old.implies(&new)) {
                continue;
            }
            kept.retain(|old| !new.implies(old));
            kept.insert(kept.partition_point(|old| old.index <= new.index), new);
        }
        Some(Self(kept))
    }

    pub fn conditions(&self) -> &[Condition] {
        &self.0
    }

    pub fn and(&self, other: &Self) -> Option<Self> {
        Self::all(self.0.iter().chain(&other.0).copied())
    }

    pub fn implies(&self, other: &Self) -> bool {
        let is_implied = |theirs| self.0.iter().any(|ours| ours.implies(theirs));
        other.0.iter().all(is_implied)
    }

    pub fn excludes(&self, other: &Self) -> bool {
        let is_excluded = |theirs| self.0.iter().any(|ours| ours.excludes(theirs));
        other.0.iter().any(is_excluded)
    }
}
