//! Writes the merged profiles as one OCI profile, for runsc.
//!
//! runsc reads a profile differently from libseccomp: the first rule that matches decides, rules
//! with the default action count, and there is no ENOSYS for new calls. It skips the names that it
//! doesn't know. So the default here is the action for an unknown call, and every other is named.

use super::{
    action::Action,
    condition::{Condition, Guard, Test},
    decision::Decisions,
    profile::{MAX_CLAUSES, Profile},
    syscall::{Abi, SLOTS, Syscall},
};
use crate::{
    bundle::{Seccomp, SyscallArg, SyscallRule},
    error::{Context, Result, bail, ensure},
};

/// The same decisions as [`super::Filter::compile`] makes for the native ABI.
pub fn merge(profiles: &[Profile]) -> Result<Seccomp> {
    let decisions = Decisions::new(profiles, Abi::NATIVE, Abi::NATIVE);
    let default = decisions.shortest(SLOTS - 1)?.otherwise.action;
    let mut conditional = Vec::new();
    let mut unconditional: Vec<(Action, Vec<String>)> = Vec::new();
    for call in Syscall::all() {
        let Some(slot) = call.slot(Abi::NATIVE) else {
            continue;
        };
        let decision = decisions.shortest(slot)?;
        for (guard, verdict) in &decision.clauses {
            for args in alternatives(guard).context(call.name())? {
                conditional.push(rule(vec![call.name().into()], verdict.action, args)?);
            }
            check_size(conditional.len())?;
        }
        let action = decision.otherwise.action;
        match unconditional.iter_mut().find(|group| group.0 == action) {
            Some((_, names)) => names.push(call.name().into()),
            None if action != default => unconditional.push((action, vec![call.name().into()])),
            None => {}
        }
    }
    let mut syscalls = conditional;
    for (action, names) in unconditional {
        syscalls.push(rule(names, action, Vec::new())?);
    }
    let SyscallRule {
        action, errno_ret, ..
    } = rule(Vec::new(), default, Vec::new())?;
    Ok(Seccomp {
        default_action: action,
        default_errno_ret: errno_ret,
        syscalls,
        ..Seccomp::default()
    })
}

fn check_size(rules: usize) -> Result<()> {
    ensure!(
        rules <= MAX_CLAUSES,
        "the merged seccomp profile needs more than {MAX_CLAUSES} rules"
    );
    Ok(())
}

/// Uses only the five actions that every supported runsc knows.
fn rule(names: Vec<String>, action: Action, args: Vec<SyscallArg>) -> Result<SyscallRule> {
    let (action, errno) = match action {
        Action::Allow | Action::Log => ("SCMP_ACT_ALLOW", None),
        Action::Trace(message) => ("SCMP_ACT_TRACE", Some(message)),
        Action::Notify => bail!(
            "runsc has no SCMP_ACT_NOTIFY, which the seccomp profile uses for {}",
            names.join(", ")
        ),
        Action::Errno(errno) => ("SCMP_ACT_ERRNO", Some(errno)),
        Action::Trap => ("SCMP_ACT_TRAP", None),
        Action::KillThread | Action::KillProcess => ("SCMP_ACT_KILL", None),
    };
    Ok(SyscallRule {
        names,
        action: action.into(),
        errno_ret: errno.map(u32::from),
        args,
    })
}

/// Argument lists that together match what `guard` does. None tests an argument twice, since that
/// would mean "or".
fn alternatives(guard: &Guard) -> Result<Vec<Vec<SyscallArg>>> {
    let mut lists = vec![Vec::new()];
    for conditions in guard
        .conditions()
        .chunk_by(|one, other| one.index == other.index)
    {
        let tests = match conditions {
            [only] => vec![only.test],
            _ => intersection(conditions)?,
        };
        check_size(lists.len() * tests.len())?;
        let extended = |list: &Vec<SyscallArg>, test| {
            [&list[..], &[argument(conditions[0].index, test)]].concat()
        };
        lists = lists
            .iter()
            .flat_map(|list| tests.iter().map(|&test| extended(list, test)))
            .collect();
    }
    Ok(lists)
}

/// Every test is a union of bit patterns, and two patterns intersect in one or in none.
fn intersection(conditions: &[Condition]) -> Result<Vec<Test>> {
    let mut common = vec![(0u64, 0u64)];
    for condition in conditions {
        let theirs = patterns(condition.test);
        common = common
            .iter()
            .flat_map(|&ours| theirs.iter().map(move |&theirs| (ours, theirs)))
            .filter(|(ours, theirs)| (ours.1 ^ theirs.1) & ours.0 & theirs.0 == 0)
            .map(|(ours, theirs)| (ours.0 | theirs.0, ours.1 | theirs.1))
            .collect();
        check_size(common.len())?;
    }
    Ok(common
        .into_iter()
        .map(|(mask, value)| Test::Masked { mask, value })
        .collect())
}

/// Pairs of a mask and a value.
fn patterns(test: Test) -> Vec<(u64, u64)> {
    let pivot = match test {
        Test::Masked { mask, value } => return vec![(mask, value)],
        Test::Not(value)
        | Test::Below(value)
        | Test::AtMost(value)
        | Test::Above(value)
        | Test::AtLeast(value) => value,
    };
    // All numbers that first differ from the pivot at the same bit are on the same side of it.
    (0..64)
        .map(|bit| (u64::MAX << bit, (pivot ^ (1 << bit)) & (u64::MAX << bit)))
        .chain([(u64::MAX, pivot)])
        .filter(|&(_, value)| test.holds(value))
        .collect()
}

fn argument(index: u8, test: Test) -> SyscallArg {
    let (op, value, value_two) = match test {
        Test::Masked {
            mask: u64::MAX,
            value,
        } => ("SCMP_CMP_EQ", value, 0),
        Test::Masked { mask, value } => ("SCMP_CMP_MASKED_EQ", mask, value),
        Test::Not(value) => ("SCMP_CMP_NE", value, 0),
        Test::Below(value) => ("SCMP_CMP_LT", value, 0),
        Test::AtMost(value) => ("SCMP_CMP_LE", value, 0),
        Test::Above(value) => ("SCMP_CMP_GT", value, 0),
        Test::AtLeast(value) => ("SCMP_CMP_GE", value, 0),
    };
    SyscallArg {
        index: index.into(),
        value,
        value_two,
        op: op.into(),
    }
}
