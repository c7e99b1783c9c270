//! A black-box harness: tests drive the built binary as an engine would, on the real kernel.
//!
//! ```text
//! let runtime = Runtime::new(Target::Standard);
//! let container = runtime.start(&Bundle::idle());
//! assert_eq!(container.exec(["id", "-u"]).ok(), "65532");
//! drop(container);
//! runtime.assert_nothing_left();
//! ```
//!
//! | Variable | Effect |
//! |---|---|
//! | `STOCKADE_ISOLATED=1` | Required. `scripts/isolate` sets it, and so may a throw-away VM. |
//! | `STOCKADE_TEST_SYSTEMD=1` | Every runtime gets `--systemd-cgroup`, and cgroup paths to match. |
//! | `STOCKADE_TEST_BINARY` | The binary under test, instead of the one that cargo built. |
//! | `STOCKADE_TEST_LAST_RELEASE` | For the upgrade tests: the folder that `scripts/last-release` prints. |
//! | `STOCKADE_TEST_PATIENCE` | Seconds before a command or a wait fails (default 90). |
//! | `CI=true` | A test that would be skipped fails. |

// Each test binary uses its own part of the harness.
#![allow(dead_code, unused_imports, unused_macros)]

pub mod api;
mod bundle;
pub mod cgroups;
mod command;
mod container;
pub mod host;
mod internet;
mod network;
pub mod programs;
pub mod registry;
mod runtime;
mod sandbox;
mod terminal;
pub mod user;

use std::io::{self, Write};
use std::time::{Duration, Instant};
use std::{env, thread};

pub use bundle::Bundle;
pub use command::{Cmd, Output, Report, Running, Stream};
pub use container::{Container, Detached};
pub use internet::Internet;
pub use network::Network;
pub use on::on;
pub use registry::{Login, Registry};
pub use runtime::{Runtime, Target};
pub use sandbox::{Sandbox, with_result};
pub use serde_json::{Value, json};
pub use terminal::{ConsoleSocket, Terminal};

/// How long anything may take. Tests wait on conditions, so this only ends a hang.
pub fn patience() -> Duration {
    let seconds = env::var("STOCKADE_TEST_PATIENCE").map_or(90, |text| text.parse().unwrap());
    Duration::from_secs(seconds)
}

/// Polls until `attempt` gives a value, or patience runs out.
pub fn poll<T>(mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
    let deadline = Instant::now() + patience();
    let mut pause = Duration::from_millis(1);
    loop {
        let result = attempt();
        if result.is_some() || Instant::now() > deadline {
            return result;
        }
        thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(50));
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let held = poll(|| condition().then_some(())).is_some();
    assert!(held, "timed out waiting until {what}");
}

#[track_caller]
pub fn assert_contains(text: &str, part: &str) {
    assert!(text.contains(part), "expected {part:?} in:\n{text}");
}

pub fn report_skip(reason: &str) {
    let in_ci = env::var("CI").is_ok_and(|value| value == "true");
    assert!(!in_ci, "this test can't run, and CI skips none: {reason}");
    // Straight to the descriptor: the test runner hides what a passing test prints.
    let test = thread::current();
    let line = format!("SKIPPED {}: {reason}\n", test.name().unwrap_or_default());
    io::stderr().write_all(line.as_bytes()).unwrap();
}

/// Leaves the test as skipped, with the reason, unless the condition holds.
macro_rules! require {
    ($condition:expr, $($reason:tt)+) => {
        if !$condition {
            return $crate::support::report_skip(&format!($($reason)+));
        }
    };
}

pub(crate) use require;
