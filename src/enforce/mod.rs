//! The kernel's mechanisms, one in each module. Nothing here knows about tiers.
pub mod cgroup;
pub mod netlink;
pub mod resctrl;
pub mod seccomp;
