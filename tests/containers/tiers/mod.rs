//! What each tier enforces. A test of a denial first shows the same action working in `trusted`.
//!
//! The cases run on all three backends. Where one differs, the case asserts its own outcome.

mod choice;
mod files;
mod host_access;
mod identity;
mod kernel;
mod ordinary;
mod policy_file;
mod raised;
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

/// Runs several bundles for the price of one boot, which takes seconds under emulation. On the
/// microVM they share a VM, where each still has its own root, cgroup and confinement.
struct Batch<'a> {
    runtime: &'a Runtime,
    vm: Option<Container<'a>>,
}

impl<'a> Batch<'a> {
    #[track_caller]
    fn on(runtime: &'a Runtime) -> Self {
        let vm = (runtime.target == Target::Microvm).then(|| runtime.start(&Bundle::idle()));
        Self { runtime, vm }
    }

    #[track_caller]
    fn run(&self, bundle: &Bundle) -> Output {
        match &self.vm {
            Some(vm) => {
                let member = bundle.clone().join("network", vm.namespace("net"));
                self.runtime.run(&member)
            }
            None => self.runtime.run(bundle),
        }
    }
}

/// Prints something, so that `Output::refused` can tell that it never ran.
fn witness() -> Bundle {
    Bundle::new(["echo", "ran"])
}
