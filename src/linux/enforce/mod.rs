//! The kernel's mechanisms, one in each module. Nothing here decides what a tier gets.
//!
//! Each applies all that it is given or fails, and opens what the image controls only through `Root`.
pub mod cgroup;
pub mod credentials;
pub mod ids;
pub mod labels;
pub mod landlock;
pub mod mount_table;
pub mod namespaces;
pub mod passwd;
pub mod procfs;
pub mod program;
pub mod resctrl;
pub mod rlimits;
pub mod rootfs;
pub mod terminal;
pub mod tuning;
