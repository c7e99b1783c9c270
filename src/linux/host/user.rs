//! Who is running Stockade.

use std::env;
use std::path::PathBuf;
use std::sync::OnceLock;

use nix::unistd::Pid;
use rustix::process::geteuid;

use crate::enforce::namespaces::{inode_of, read_map};
use bundle::{IdMapping, NamespaceKind};

/// The kernel gives its first user namespace a fixed inode.
const INITIAL_USER_NAMESPACE: u64 = 0xEFFF_FFFD;

pub fn in_user_namespace() -> bool {
    static ANSWER: OnceLock<bool> = OnceLock::new();
    let inode = || inode_of("self", NamespaceKind::User);
    *ANSWER.get_or_init(|| inode().is_some_and(|inode| inode != INITIAL_USER_NAMESPACE))
}

/// Whether the caller lacks real root: an ordinary user, or root of a namespace such as podman's.
pub fn is_rootless() -> bool {
    // An ordinary user's monitor becomes the root of a namespace, and is no less rootless for that.
    static ANSWER: OnceLock<bool> = OnceLock::new();
    *ANSWER.get_or_init(|| !geteuid().is_root() || in_user_namespace())
}

/// Whether the caller is the root of a whole system in a user namespace, as under LXC. An ordinary user's
/// namespace has that user alone as its root, and any other ids in a range apart.
pub fn is_nested_root() -> bool {
    let maps_one_user = |it: &IdMapping| it.container_id == 0 && it.size == 1 && it.host_id != 0;
    let is_users = || read_map(Pid::this(), "uid").is_ok_and(|map| map.iter().any(maps_one_user));
    in_user_namespace() && geteuid().is_root() && !is_users()
}

/// Stockade's folder beneath one of an ordinary user's XDG folders, or beneath `default` in their
/// home. Real root has none: its environment never moves anything.
pub fn xdg_folder(variable: &str, default: Option<&str>) -> Option<PathBuf> {
    if !is_rootless() {
        return None;
    }
    let absolute = |name| Some(PathBuf::from(env::var_os(name)?)).filter(|it| it.is_absolute());
    let base = absolute(variable).or_else(|| Some(absolute("HOME")?.join(default?)))?;
    Some(base.join("stockade"))
}
