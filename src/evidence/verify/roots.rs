//! Finds the state folders that the engines on this node give their runtimes.

use std::path::{Path, PathBuf};

use nix::unistd::Pid;
use serde_json::Value;

use super::process::{self, HostProcess};
use base::error::Result;
use bundle::NamespaceKind;
use runtime::store::roots::{self, folders_in, path_in};
use runtime::store::{Folder, Record, Store};

/// The state folder `own` and those of the engines, as far as they exist.
pub fn all(own: &Store) -> Vec<Store> {
    roots::with(own, process::all().flat_map(passed_on_by).flatten())
}

/// The record of each container in `stores` that can be read.
pub fn records(stores: &[Store]) -> impl Iterator<Item = Record> {
    let containers = stores.iter().flat_map(|store| store.containers());
    containers.flatten().map(|container| container.record)
}

/// The folders that a running shim or conmon passes on, wherever its engine was told to keep them.
fn passed_on_by(pid: Pid) -> Option<Vec<PathBuf>> {
    let program = process::program(pid)
        .filter(|name| name == "conmon" || name.starts_with("containerd-shim"))?;
    // Anyone can give a process such a name, a workload too.
    let own = [rustix::process::geteuid().as_raw()].into();
    let is_ours = |it: &HostProcess| it.ids("Uid") == own && it.is_in_hosts(NamespaceKind::Pid);
    HostProcess::read(pid).filter(is_ours)?;
    if program == "conmon" {
        let words = process::read(pid, "cmdline")?;
        let words = words.split('\0').filter(|word| *word != "--runtime-arg");
        let mut words = words.skip_while(|word| !word.starts_with("--root"));
        let attached = words.next()?.strip_prefix("--root=");
        return Some(vec![attached.or_else(|| words.next())?.into()]);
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
