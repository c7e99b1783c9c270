//! Facts about this machine, each found only when it is needed. The caller's environment never decides
//! which program runs, and nothing that a container can reach leads to a writable copy of this binary.

mod accounts;
mod binary;
mod user;

use std::path::{Path, PathBuf};

use base::error::{Context, Result};

pub use accounts::{home_of, ids_in_use, subordinate_ids, user_name};
pub use binary::{own_binary, protect_binary};
pub use user::{in_user_namespace, is_nested_root, is_rootless, xdg_folder};

/// The folder for what is too large for the state folder, which is often in memory.
pub const DATA: &str = "/var/lib/stockade";

/// The program that lies beside this binary.
pub const GATEWAY: &str = "stockade-gateway";

/// Finds a program in the system's own folders. Searching `PATH` would let the caller choose the program.
pub fn find_program(name: &str) -> Option<PathBuf> {
    program_places(name).into_iter().find(|path| path.exists())
}

pub fn program_places(name: &str) -> [PathBuf; 4] {
    let folders = ["/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin"];
    folders.map(|folder| Path::new(folder).join(name))
}

pub fn has_only_cgroup_v2() -> bool {
    rustix::fs::statfs("/sys/fs/cgroup").is_ok_and(|fs| fs.f_type == libc::CGROUP2_SUPER_MAGIC)
}

pub fn has_systemd() -> bool {
    Path::new("/run/systemd/system").is_dir()
}

pub fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    // Up to 256 bytes always come whole.
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())
        .context("get random bytes")?;
    Ok(bytes)
}
