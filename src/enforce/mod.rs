//! The kernel's mechanisms, one in each module. Nothing here knows about tiers.
pub mod netlink;
pub mod seccomp;
