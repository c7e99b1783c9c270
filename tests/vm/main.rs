//! What needs a machine with only cgroup v2. `scripts/test-vm` boots one, and runs `cgroupfs` and
//! `systemd` each under the manager that it names. `make test-kvm` and `make test-lsm` run the others.

#[path = "../support/mod.rs"]
mod support;

mod apparmor;
mod cgroupfs;
mod kvm;
mod selinux;
mod systemd;
mod v2;
