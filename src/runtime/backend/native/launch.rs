//! How a container's first process is to be made. `parent` and `init` are the two sides of making it.

use std::ffi::CString;

use nix::unistd::Pid;

use super::child::AtGate;
use crate::plan::Plan;
use base::error::Result;
use bundle::NamespaceKind;
use egress::LocalRule;
use linux::enforce::cgroup::Cgroup;

/// The caller must have no thread but that of `Io::network`, and run from a protected binary.
pub struct Launch<'a> {
    pub plan: &'a Plan,
    /// The cgroup to make, with the plan's resources. Without one, the process stays in the caller's.
    pub cgroup: Option<&'a Cgroup>,
    /// Without a subject, no hooks run.
    pub at_gate: AtGate<'a>,
    /// The name of a new session keyring. Without one it keeps the caller's.
    pub keyring: Option<CString>,
    pub no_pivot: bool,
    /// Whether its root filesystem gets its leased ids too. A helper's has no files.
    pub maps_root: bool,
    /// The rule for a network that was begun early. The runtime loads it while it waits for the process.
    pub local_rule: Option<&'a LocalRule>,
    /// Whether the process hands its user and network namespaces to the caller.
    pub hands_over_network: bool,
    /// Gets the process's pid before any of its requests is served.
    pub on_fork: &'a dyn Fn(Pid) -> Result<()>,
}

impl<'a> Launch<'a> {
    /// For a helper program, which dies with the caller.
    pub fn new(plan: &'a Plan, cgroup: Option<&'a Cgroup>) -> Self {
        Self {
            plan,
            cgroup,
            at_gate: AtGate {
                subject: None,
                dies_with_caller: true,
                reports_exec_failure: true,
            },
            keyring: None,
            no_pivot: false,
            maps_root: false,
            local_rule: None,
            hands_over_network: false,
            on_fork: &|_| Ok(()),
        }
    }

    /// A process is born into its pid and time namespaces, and a new pid namespace belongs to the
    /// user namespace of its maker. Where those need preparing, a first child does that.
    pub(super) fn forks_twice(&self) -> bool {
        let namespaces = &self.plan.namespaces;
        namespaces.has(NamespaceKind::User)
            || namespaces.has(NamespaceKind::Time)
            || namespaces.joins(NamespaceKind::Pid)
    }

    /// Whether the runtime has work to do between the mounts and the change of root.
    pub(super) fn stops_when_mounted(&self) -> bool {
        let subject = self.at_gate.subject;
        subject.is_some_and(|it| it.waits_when_mounted()) || !self.plan.net_devices.is_empty()
    }
}
