//! Black-box tests of faults, races, bad input and stored formats. See docs/robustness.md.

#[path = "../support/mod.rs"]
mod support;

mod faults;
mod formats;
mod injector;
mod input;
mod kept;
mod races;
mod soak;
mod state;

/// Whether to run the long forms, as `make faults` and `make soak` do.
fn is_exhaustive() -> bool {
    std::env::var_os("STOCKADE_TEST_EXHAUSTIVE").is_some()
}
