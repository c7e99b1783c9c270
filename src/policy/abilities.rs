//! What each backend can do. A new ability goes here, and in the table in `docs/tiers.md`.
//!
//! The policy refuses or removes what a backend lacks, and the evidence says what that leaves out.

use std::collections::BTreeSet;
use std::mem::take;

use super::tier::{BackendKind, Tier};
use base::error::Result;
use bundle::{NamespaceKind, Spec};

pub struct Ability {
    /// Completes the sentence "the backend can ...".
    pub what: &'static str,
    /// For the native backend, gVisor and the microVM.
    has: [bool; 3],
    pub(super) otherwise: Otherwise,
}

/// What the policy does on a backend that lacks an ability.
#[derive(Clone, Copy)]
pub(super) enum Otherwise {
    /// The code that depends on the ability checks for it by name.
    Nothing,
    /// It refuses a bundle for which this holds.
    Refuse(fn(&Spec) -> bool),
    /// It takes this field out, and records what was there.
    Remove(&'static str, fn(&mut Spec) -> Option<String>),
}

use Otherwise::{Nothing, Refuse, Remove};

const NATIVE: [bool; 3] = [true, false, false];
const LINUX: [bool; 3] = [true, false, true];
const NOT_VM: [bool; 3] = [true, true, false];

/// Without it a monitor stands for the workload, and the containers of a pod share one guest.
pub const HOST_PROCESSES: Ability = plain("run the workload as processes of the host", NATIVE);
/// gVisor does not implement Landlock, and runsc can't run under the host's, because it mounts and pivots.
pub const LANDLOCK: Ability = plain("apply Landlock", LINUX);
pub const DESCRIPTORS: Ability = plain("take descriptors from --preserve-fds or systemd", NATIVE);
pub const NOTIFY: Ability = plain("relay NOTIFY_SOCKET", NATIVE);
pub const SECCOMP_AGENT: Ability = plain("notify a seccomp agent", NATIVE);
pub const NATIVE_NETWORK: Ability = plain("join a native container's network namespace", NOT_VM);

/// Without it, the limits of the container that owns the guest bind all in it together, and the init only watches
/// the memory of each.
pub const OWN_LIMITS: Ability = plain("hold each container of a pod to its own limits", LINUX);
/// gVisor's cap is an rlimit, which counts each user apart and which privilege overrides.
pub const FIRM_CAP: Ability = plain(
    "cap the processes of a workload that keeps CAP_SETUID, CAP_SYS_ADMIN or CAP_SYS_RESOURCE",
    LINUX,
);
pub const HOST_LOCKS: Ability = plain("share file locks with the host's kernel", NATIVE);
pub const SECCOMP_LOG: Ability = plain("log system calls for a seccomp profile", LINUX);
pub const USER_NAMESPACE: Ability = plain("have a user namespace", NATIVE);

#[rustfmt::skip]
pub const ALL: [Ability; 19] = [
    HOST_PROCESSES, LANDLOCK, DESCRIPTORS, NOTIFY, SECCOMP_AGENT, NATIVE_NETWORK, OWN_LIMITS, FIRM_CAP,
    HOST_LOCKS, SECCOMP_LOG,
    USER_NAMESPACE,
    row("have an id-mapped mount", NATIVE, Refuse(|it| it.mounts.iter().any(|mount| mount.is_idmapped()))),
    row("join another container's mount namespace", LINUX,
        Refuse(|it| it.joined(NamespaceKind::Mount).is_some())),
    row("apply an AppArmor profile", NATIVE,
        Remove("process.apparmorProfile", |it| Some(take(&mut it.process.as_mut()?.apparmor_profile)))),
    row("apply an SELinux label", NATIVE,
        Remove("process.selinuxLabel", |it| Some(take(&mut it.process.as_mut()?.selinux_label)))),
    row("label mounts for SELinux", NATIVE,
        Remove("linux.mountLabel", |it| Some(take(&mut it.linux.mount_label)))),
    row("place an exec on the host's CPUs", NATIVE, Remove("process.execCPUAffinity",
        |it| it.process.as_mut()?.exec_cpu_affinity.take().map(|_| "the affinity".into()))),
    row("apply a memory policy", NOT_VM,
        Remove("linux.memoryPolicy", |it| Some(it.linux.memory_policy.take()?.mode))),
    row("set the rlimits on locks, queues, priorities and pending signals", LINUX,
        Remove("process.rlimits", take_rare_rlimits)),
];

const fn plain(what: &'static str, has: [bool; 3]) -> Ability {
    row(what, has, Nothing)
}

const fn row(what: &'static str, has: [bool; 3], otherwise: Otherwise) -> Ability {
    Ability {
        what,
        has,
        otherwise,
    }
}

/// gVisor neither enforces these nor lets a process set them.
fn take_rare_rlimits(spec: &mut Spec) -> Option<String> {
    let rare = [
        "LOCKS",
        "MSGQUEUE",
        "NICE",
        "RTPRIO",
        "RTTIME",
        "SIGPENDING",
    ];
    let rare = rare.map(|it| format!("RLIMIT_{it}"));
    let rlimits = &mut spec.process.as_mut()?.rlimits;
    let taken = rlimits.extract_if(.., |it| rare.contains(&it.kind));
    Some(Vec::from_iter(taken.map(|it| it.kind)).join(", "))
}

impl BackendKind {
    pub fn can(self, ability: &Ability) -> bool {
        ability.has[self as usize]
    }

    /// Whether the workload runs on a kernel that is not the host's.
    pub fn is_guest(self) -> bool {
        !self.can(&HOST_PROCESSES)
    }

    /// Whether the cap on processes binds a workload that has these capabilities.
    pub fn caps_processes_with(self, capabilities: &BTreeSet<String>) -> bool {
        let ways_around = ["CAP_SETUID", "CAP_SYS_ADMIN", "CAP_SYS_RESOURCE"];
        self.can(&FIRM_CAP) || !ways_around.iter().any(|it| capabilities.contains(*it))
    }

    /// What runs the workload, for a sentence.
    pub fn title(self) -> &'static str {
        ["the host's kernel", "gVisor", "a microVM"][self as usize]
    }

    /// Completes the sentence "tier X ...".
    pub fn lack_of(self, ability: &Ability) -> String {
        format!("runs on {}, which can't {}", self.title(), ability.what)
    }

    pub fn require(self, ability: &Ability, tier: Tier) -> Result<()> {
        let fix = "Leave that out, or use the standard tier.";
        match self.can(ability) {
            true => Ok(()),
            false => tier.refuse(self.lack_of(ability), fix),
        }
    }
}

#[test]
fn the_manual_lists_exactly_these_abilities() {
    let line = |it: &Ability| {
        let [native, runsc, microvm] = it.has.map(|has| if has { "yes" } else { "no" });
        format!("| {} | {native} | {runsc} | {microvm} |", it.what)
    };
    let manual = include_str!("../../docs/tiers.md").lines();
    let rows = manual
        .skip_while(|line| !line.starts_with("| The backend can"))
        .skip(2);
    let rows = rows.take_while(|line| !line.is_empty());
    assert_eq!(Vec::from_iter(rows), ALL.each_ref().map(line));
}
