//! Black-box tests of the binary on real containers: one module a topic, linked once.

#[path = "../support/mod.rs"]
mod support;

mod cgroups;
mod harness;
mod microvm;
