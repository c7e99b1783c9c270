//! Black-box tests of the binary on real containers: one module a topic, linked once.

#[path = "../support/mod.rs"]
mod support;

mod api;
mod budget;
mod cgroups;
mod commands;
mod contained;
mod crio;
mod differential;
mod egress;
mod evidence;
mod guests;
mod harness;
mod invariants;
mod local_access;
mod microvm;
mod paths;
mod pulls;
mod sandboxes;
mod secrets;
mod spec;
mod tiers;
mod ways_out;
