//! Finds the state folders that the engines on this node give their runtimes.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use nix::unistd::Pid;
use serde_json::Value;

use super::process::{self, HostProcess};
use crate::bundle::NamespaceKind;
use crate::enforce::namespaces::inode_of;
use crate::error::Result;
use crate::input::{self, MIB};
use crate::setup::docker;
use crate::store::{Folder, Record, Store};

/// Stockade's own, which podman leaves it, and those of CRI-O's and podman's usual runtimes.
const USUAL: [&str; 3] = ["/run/stockade", "/run/runc", "/run/crun"];
/// It has a state folder for each of containerd's namespaces.
const CONTAINERD: &str = "/run/containerd/runc";
const DOCKER: &str = "/run/docker";

/// `own` and the engines', as far as they exist.
pub fn all(own: &Store) -> Vec<Store> {
    let mut roots: Vec<PathBuf> = USUAL.map(PathBuf::from).into();
    roots.push(own.root().into());
    roots.extend(folders_in(Path::new(CONTAINERD)));
    for exec_root in [DOCKER.into()]
        .into_iter()
        .chain(path_in(Path::new(docker::DEFAULT_FILE), "exec-root"))
    {
        let is_runtime = |path: &PathBuf| {
            path.file_name()
                .is_some_and(|name| name.as_encoded_bytes().starts_with(b"runtime-"))
        };
        roots.extend(
            folders_in(&exec_root)
                .filter(is_runtime)
                .flat_map(|runtime| folders_in(&runtime)),
        );
    }
    roots.extend(process::all().flat_map(told_to).flatten());
    let real: BTreeSet<PathBuf> = roots.iter().flat_map(|root| root.canonicalize()).collect();
    real.iter().flat_map(|root| Store::new(root)).collect()
}

/// The folders that a running shim or conmon passes on, wherever its engine was told to keep them.
fn told_to(pid: Pid) -> Option<Vec<PathBuf>> {
    let program = process::program(pid)
        .filter(|name| name == "conmon" || name.starts_with("containerd-shim"))?;
    // Anyone can give a process such a name, a workload too.
    let kind = NamespaceKind::Pid;
    let is_ours = |it: &HostProcess| {
        it.ids("Uid") == [nix::unistd::geteuid().as_raw()].into()
            && it.namespace(kind) == inode_of("self", kind)
    };
    HostProcess::read(pid).filter(is_ours)?;
    if program == "conmon" {
        let words = process::read(pid, "cmdline")?;
        let mut words = words
            .split('\0')
            .filter(|word| *word != "--runtime-arg")
            .skip_while(|word| !word.starts_with("--root"));
        let root = words
            .next()?
            .strip_prefix("--root=")
            .or_else(|| words.next())?;
        return Some(vec![root.into()]);
    }
    // A shim works in its container's bundle.
    let root = path_in(Path::new(&format!("/proc/{pid}/cwd/options.json")), "root")?;
    Some(folders_in(&root).collect())
}

fn folders_in(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    input::list(folder)
        .into_iter()
        .flatten()
        .filter(|path| path.is_dir())
}

fn text_in(file: &Path, key: &str) -> Option<String> {
    let json: Value = input::read_path(file, 16 * MIB).ok()?.parse().ok()?;
    json[key].as_str().map(Into::into)
}

fn path_in(file: &Path, key: &str) -> Option<PathBuf> {
    text_in(file, key)
        .map(PathBuf::from)
        .filter(|path| path.is_absolute())
}

/// Whether runc or crun made this folder.
pub fn is_foreign(folder: &Folder) -> Result<bool> {
    let Some(state) = folder.record_bytes()? else {
        return Ok(folder.has("status"));
    };
    let is_runcs = |state: Value| state.get("init_process_pid").is_some();
    Ok(Record::format_of(&state).is_none() && serde_json::from_slice(&state).is_ok_and(is_runcs))
}
