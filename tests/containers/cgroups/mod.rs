//! Cgroups, on whatever this machine has. `scripts/test-vm` runs these again on v2, with and
//! without systemd.

mod devices;
mod events;
mod limits;
mod ownership;
mod processes;
mod rootless;
mod update;
