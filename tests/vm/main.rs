//! What needs a machine with only cgroup v2. `scripts/test-vm` boots one, and runs `cgroupfs` and
//! `systemd` each under the manager that it names.

#[path = "../support/mod.rs"]
mod support;

mod cgroupfs;
mod systemd;
mod v2;
