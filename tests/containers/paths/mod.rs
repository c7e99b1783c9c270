//! The host's paths that a workload is given, and what it can leave there for the next run.

mod links;
mod protected;
mod writers;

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
