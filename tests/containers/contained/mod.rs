//! Contained root, private ids and workspaces.

mod escapes;
mod evidence;
mod leases;
mod root;
mod volumes;
mod workspace;

use std::fs;
use std::os::unix::fs::{MetadataExt, chown};
use std::path::{Path, PathBuf};

use crate::support::*;

const CONTAIN: &str = "root_user = 'contain'";

/// Where a container's other ids are stored in an owned folder.
const STORED: u32 = 0x7ffd_0000;

/// As root, with all that Docker grants.
fn as_docker(bundle: Bundle) -> Bundle {
    bundle.grant(&[
        "CAP_FOWNER",
        "CAP_FSETID",
        "CAP_MKNOD",
        "CAP_SETFCAP",
        "CAP_NET_RAW",
        "CAP_SYS_CHROOT",
    ])
}

/// A new folder on a filesystem that any recent kernel can id-map.
fn folder(owner: u32, mode: u32) -> PathBuf {
    let path = programs::scratch().join(host::unique_name());
    fs::create_dir(&path).unwrap();
    give(&path, owner, mode);
    path
}

fn give(path: &Path, owner: u32, mode: u32) {
    chown(path, Some(owner), Some(owner)).unwrap();
    host::set_mode(path, mode);
}

fn file(path: PathBuf, owner: u32, mode: u32) {
    fs::write(&path, "canary\n").unwrap();
    give(&path, owner, mode);
}

#[track_caller]
fn owner(path: impl AsRef<Path>) -> (u32, u32) {
    let found = fs::symlink_metadata(path).unwrap();
    (found.uid(), found.gid())
}

/// The first of the container's leased ids.
fn lease(runtime: &Runtime, id: &str) -> u32 {
    let line = runtime
        .audit()
        .into_iter()
        .rfind(|it| it["id"] == id && it["event"] == "create")
        .unwrap();
    line["layers"]["host_ids"]["first"].as_u64().unwrap() as u32
}
