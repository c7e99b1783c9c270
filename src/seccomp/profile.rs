//! A validated profile, from a bundle or from a file.

use super::action::Action;
use super::condition::Condition;
use super::syscall::{Abi, Syscall};
use base::error::{Context, Result, bail, ensure};
use bundle::SyscallArg;

/// Those that no x86-64 or aarch64 kernel runs are accepted and need no code.
pub const ARCHITECTURES: &[&str] = &[
    "SCMP_ARCH_AARCH64",
    "SCMP_ARCH_ARM",
    "SCMP_ARCH_LOONGARCH64",
    "SCMP_ARCH_M68K",
    "SCMP_ARCH_MIPS",
    "SCMP_ARCH_MIPS64",
    "SCMP_ARCH_MIPS64N32",
    "SCMP_ARCH_MIPSEL",
    "SCMP_ARCH_MIPSEL64",
    "SCMP_ARCH_MIPSEL64N32",
    "SCMP_ARCH_PARISC",
    "SCMP_ARCH_PARISC64",
    "SCMP_ARCH_PPC",
    "SCMP_ARCH_PPC64",
    "SCMP_ARCH_PPC64LE",
    "SCMP_ARCH_RISCV64",
    "SCMP_ARCH_S390",
    "SCMP_ARCH_S390X",
    "SCMP_ARCH_SH",
    "SCMP_ARCH_SHEB",
    "SCMP_ARCH_X32",
    "SCMP_ARCH_X86",
    "SCMP_ARCH_X86_64",
];

pub const FLAGS: &[&str] = &[
    "SECCOMP_FILTER_FLAG_LOG",
    "SECCOMP_FILTER_FLAG_SPEC_ALLOW",
    "SECCOMP_FILTER_FLAG_TSYNC",
    "SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV",
];

/// The most pairs of a call and a set of conditions. The kernel takes as many instructions.
pub const MAX_CLAUSES: usize = 4096;
const MAX_RULES: usize = 16384;

/// Who wrote a profile decides how rules for the same call combine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Origin {
    /// As in runc: a rule with the default action is dropped, and the first rule without
    /// conditions overrides all others.
    Bundle,
    /// The strictest rule that matches decides, so that no denial is ever dropped.
    File,
}

/// The agent that answers `SCMP_ACT_NOTIFY`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Listener {
    pub path: String,
    pub metadata: String,
}

#[derive(Clone, Debug)]
pub(super) struct Rule {
    pub calls: Vec<Syscall>,
    pub action: Action,
    /// All must hold. No two are about the same argument.
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Debug)]
pub struct Profile {
    pub(super) origin: Origin,
    pub(super) default: Action,
    /// Covered besides the native one.
    pub(super) abis: Vec<Abi>,
    pub(super) flags: libc::c_ulong,
    pub(super) rules: Vec<Rule>,
    pub(super) listener: Listener,
    clauses: usize,
}

impl Profile {
    /// A bundle's profile. An [empty](bundle::Seccomp::is_empty) profile asks for no filter, so the
    /// caller has to leave it out: here it is an error.
    pub fn from_spec(spec: &bundle::Seccomp) -> Result<Self> {
        let mut profile = Self::without_rules(Origin::Bundle, spec).context("linux.seccomp")?;
        for (position, rule) in spec.syscalls.iter().enumerate() {
            let added = profile.add_from_spec(rule);
            added.with_context(|| format!("linux.seccomp.syscalls[{position}]"))?;
        }
        Ok(profile)
    }

    pub fn standard() -> Result<Self> {
        Self::parse(include_str!("../../seccomp/standard.json")).context("seccomp/standard.json")
    }

    pub fn untrusted() -> Result<Self> {
        Self::parse(include_str!("../../seccomp/untrusted.json")).context("seccomp/untrusted.json")
    }

    /// Added to a tier's where a setuid or setgid bit would be one of the host's.
    pub fn no_set_id() -> Result<Self> {
        Self::parse(include_str!("../../seccomp/no-set-id.json")).context("seccomp/no-set-id.json")
    }

    pub(super) fn without_rules(origin: Origin, spec: &bundle::Seccomp) -> Result<Self> {
        let default =
            Action::parse(&spec.default_action, spec.default_errno_ret).context("defaultAction")?;
        ensure!(
            default != Action::Notify,
            "SCMP_ACT_NOTIFY cannot be used as default action: the runtime could not hand over the listener"
        );
        let mut abis = Vec::new();
        for name in spec.architectures.iter().map(String::as_str) {
            let is_known = ARCHITECTURES.contains(&name);
            ensure!(is_known, "unknown architecture {name:?}");
            abis.extend(Abi::from_name(name));
        }
        let flags = match (&spec.flags, origin) {
            (Some(names), _) => parse_flags(names)?,
            (None, Origin::Bundle) => libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW,
            (None, Origin::File) => 0,
        };
        Ok(Self {
            origin,
            default,
            abis,
            flags,
            rules: Vec::new(),
            listener: Listener {
                path: spec.listener_path.clone(),
                metadata: spec.listener_metadata.clone(),
            },
            clauses: 0,
        })
    }

    fn add_from_spec(&mut self, rule: &bundle::SyscallRule) -> Result<()> {
        let action = Action::parse(&rule.action, rule.errno_ret)?;
        let parse =
            |arg: &SyscallArg| Condition::parse(arg.index, &arg.op, arg.value, arg.value_two);
        let conditions = rule.args.iter().map(parse).collect::<Result<_>>()?;
        // Engines send one list of names to every architecture and kernel.
        let mut calls = Vec::with_capacity(rule.names.len());
        calls.extend(rule.names.iter().filter_map(|name| Syscall::named(name)));
        self.add(calls, action, conditions)
    }

    pub(super) fn add(
        &mut self,
        calls: Vec<Syscall>,
        action: Action,
        conditions: Vec<Condition>,
    ) -> Result<()> {
        if action == Action::Notify {
            self.check_notify(&calls)?;
        }
        let indexes = conditions.iter().fold(0u8, |seen, it| seen | 1 << it.index);
        // In runc, a rule that tests one argument twice matches if any one condition holds.
        let are_alternatives = conditions.len() > indexes.count_ones() as usize;
        let count = conditions.len();
        let rules = if are_alternatives { count } else { 1 };
        self.clauses += rules.min(count) * calls.len();
        ensure!(
            self.clauses <= MAX_CLAUSES,
            "the profile has more than {MAX_CLAUSES} rules with conditions, counted for each call"
        );
        let fits = self.rules.len() + rules <= MAX_RULES;
        ensure!(fits, "the profile has more than {MAX_RULES} rules");
        let rule = |calls, conditions| Rule {
            calls,
            action,
            conditions,
        };
        if are_alternatives {
            let alone = |&condition| rule(calls.clone(), vec![condition]);
            self.rules.extend(conditions.iter().map(alone));
        } else {
            self.rules.push(rule(calls, conditions));
        }
        Ok(())
    }

    fn check_notify(&self, calls: &[Syscall]) -> Result<()> {
        for name in calls.iter().map(|call| call.name()) {
            ensure!(
                !matches!(name, "write" | "sendmsg"),
                "SCMP_ACT_NOTIFY cannot be used for the {name} syscall: the runtime needs it to hand over the listener"
            );
        }
        let has_listener = !self.listener.path.is_empty();
        ensure!(has_listener, "SCMP_ACT_NOTIFY needs a listenerPath");
        Ok(())
    }

    pub(super) fn notifies(&self) -> bool {
        self.rules.iter().any(|rule| rule.action == Action::Notify)
    }

    /// What happens to a call through an ABI that the profile doesn't cover.
    pub(super) fn foreign_action(&self) -> Action {
        match self.origin {
            // libseccomp's choice, which leaves the other threads waiting for the dead one.
            Origin::Bundle => Action::KillThread,
            Origin::File => Action::KillProcess,
        }
    }
}

fn parse_flags(names: &[String]) -> Result<libc::c_ulong> {
    let mut flags = 0;
    for name in names {
        flags |= match name.as_str() {
            // The filter is installed by a process with one thread.
            "SECCOMP_FILTER_FLAG_TSYNC" => 0,
            "SECCOMP_FILTER_FLAG_LOG" => libc::SECCOMP_FILTER_FLAG_LOG,
            "SECCOMP_FILTER_FLAG_SPEC_ALLOW" => libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW,
            "SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV" => {
                libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV
            }
            _ => bail!("unknown flag {name:?}; use any of {}", FLAGS.join(", ")),
        };
    }
    Ok(flags)
}
