//! The state folders that the engines on this node give their runtimes, unless they were told otherwise.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::Store;
use base::input::{self, MIB};

/// Stockade's default state folder, which podman does not override, and those of CRI-O's and podman's usual runtimes.
pub const USUAL: [&str; 3] = ["/run/stockade", "/run/runc", "/run/crun"];
/// It has a state folder for each of containerd's namespaces.
const CONTAINERD: &str = "/run/containerd/runc";
const DOCKER: &str = "/run/docker";
pub const DOCKERS_SETTINGS: &str = "/etc/docker/daemon.json";

/// `own` and the engines', as far as they exist.
pub fn usual(own: &Store) -> Vec<Store> {
    with(own, [])
}

/// The same, and `more`.
pub fn with(own: &Store, more: impl IntoIterator<Item = PathBuf>) -> Vec<Store> {
    let mut roots: Vec<PathBuf> = USUAL.map(PathBuf::from).into();
    roots.push(own.root().into());
    roots.extend(folders_in(Path::new(CONTAINERD)));
    let configured = path_in(Path::new(DOCKERS_SETTINGS), "exec-root");
    let exec_roots = [DOCKER.into()].into_iter().chain(configured);
    for folder in exec_roots.flat_map(|it| folders_in(&it)) {
        let name = folder.file_name().unwrap_or_default();
        if name.as_encoded_bytes().starts_with(b"runtime-") {
            roots.extend(folders_in(&folder));
        }
    }
    roots.extend(more);
    let real: BTreeSet<PathBuf> = roots.iter().flat_map(|root| root.canonicalize()).collect();
    real.iter().flat_map(|root| Store::new(root)).collect()
}

pub fn folders_in(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = input::list(folder).unwrap_or_default();
    entries.into_iter().filter(|path| path.is_dir())
}

/// The absolute path that a JSON file has under `key`.
pub fn path_in(file: &Path, key: &str) -> Option<PathBuf> {
    let json: Value = input::read_path(file, 16 * MIB).ok()?.parse().ok()?;
    Some(PathBuf::from(json[key].as_str()?)).filter(|path| path.is_absolute())
}
