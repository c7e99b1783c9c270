//! Finds the state folders that the engines on this node give their runtimes.

use std::path::{Path, PathBuf};

use nix::unistd::Pid;
use serde_json::Value;

use super::process::{self, HostProcess};
use base::error::Result;
use bundle::NamespaceKind;
use linux::enforce::namespaces::inode_of;
use runtime::store::roots::{self, folders_in, path_in};
use runtime::store::{Folder, Record, Store};

/// `own` and the engines', as far as they exist.
pub fn all(own: &Store) -> Vec<Store> {
    roots::with(own, process::all().flat_map(told_to).flatten())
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

/// Whether runc or crun made this folder.
pub fn is_foreign(folder: &Folder) -> Result<bool> {
    let Some(state) = folder.record_bytes()? else {
        return Ok(folder.has("status"));
    };
    let is_runcs = |state: Value| state.get("init_process_pid").is_some();
    Ok(Record::format_of(&state).is_none() && serde_json::from_slice(&state).is_ok_and(is_runcs))
}
