//! Sandboxes that last, their images and their pools.

mod claims;
mod commands;
mod copies;
mod disks;
mod failures;
mod files;
mod forks;
pub mod images;
mod jobs;
mod late_output;
mod lifetime;
mod like_docker;
mod many_commands;
mod pools;
mod ports;
mod power;
mod rootless;
mod shells;
mod stops;
mod unpacker;
mod variables;

use std::fs;
use std::path::{Path, PathBuf};

use crate::support::*;

fn folder(runtime: &Runtime, name: &str) -> PathBuf {
    fs::create_dir_all(runtime.path(name)).unwrap();
    runtime.path(name)
}

fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}

fn listed(stockade: Cmd, what: &str) -> Vec<Value> {
    serde_json::from_value(
        stockade
            .args([what, "list", "--format", "json"])
            .run()
            .json(),
    )
    .unwrap()
}

/// Repeats an attempt, each time with twice the seconds, until it has set its scene before the time was up. Only a
/// very busy machine needs a second one.
fn in_time<T>(mut seconds: u64, mut attempt: impl FnMut(u64) -> Option<T>) -> T {
    while seconds < patience().as_secs() {
        match attempt(seconds) {
            Some(result) => return result,
            None => seconds *= 2,
        }
    }
    panic!("no attempt was in time");
}

/// Starts them all at once, and returns how each ended.
fn race(commands: impl IntoIterator<Item = Cmd>) -> Vec<Output> {
    Vec::from_iter(commands.into_iter().map(Cmd::spawn))
        .iter_mut()
        .map(|it| it.wait())
        .collect()
}

fn wait_for_empty_state(runtime: &Runtime) {
    wait_until("the state folder is empty", || {
        host::entries(&runtime.root()).is_empty()
    });
}

/// The binary, with the folder `data` for its images and its disks.
fn with_own_data(runtime: &Runtime) -> Cmd {
    runtime.with_data(&runtime.path("data"))
}
