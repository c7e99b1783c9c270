//! What each tier enforces. A test of a denial first shows the same action working in `trusted`.

mod choice;
mod files;
mod host_access;
mod identity;
mod kernel;
mod policy_file;
mod refusals;
mod resources;

use crate::support::*;

/// Runs the bundle in `trusted`.
#[track_caller]
fn control(bundle: &Bundle) -> Output {
    Runtime::new(Target::Trusted).run(bundle)
}

/// Asserts that the bundle is refused for `cause`, and that nothing ran or is left.
#[track_caller]
fn assert_refused(runtime: &Runtime, bundle: &Bundle, cause: &str) {
    runtime.run(bundle).refused(runtime.target.tier(), cause);
    runtime.assert_nothing_left();
}

/// Prints something, so that `Output::refused` can tell that it never ran.
fn witness() -> Bundle {
    Bundle::new(["echo", "ran"])
}
