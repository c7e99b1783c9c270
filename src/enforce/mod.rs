//! The kernel's mechanisms, one in each module. Nothing here knows about tiers.
pub mod cgroup;
pub mod credentials;
pub mod labels;
pub mod landlock;
pub mod namespaces;
pub mod netlink;
pub mod network;
pub mod passwd;
pub mod procfs;
pub mod program;
pub mod resctrl;
pub mod rlimits;
pub mod rootfs;
pub mod seccomp;
pub mod terminal;
pub mod tuning;
