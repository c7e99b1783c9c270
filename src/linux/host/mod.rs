//! Facts about this machine, each found only when it is needed. The caller's environment never decides
//! which program runs, and nothing that a container can reach leads to a writable copy of this binary.

mod accounts;
mod binary;
mod user;

use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use base::error::{Context, Result, ensure};
use base::input::MIB;

pub use accounts::{home_of, ids_in_use, subordinate_ids, user_name};
pub use binary::{own_binary, protect_binary, protect_binary_ahead};
pub use user::{in_user_namespace, is_nested_root, is_rootless, xdg_folder};

/// The folder for what is too large for the state folder, which is often in memory.
pub const DATA: &str = "/var/lib/stockade";

/// The caller's folder for images and for the files of sandboxes.
pub fn data_folder() -> PathBuf {
    xdg_folder("XDG_DATA_HOME", Some(".local/share")).unwrap_or(DATA.into())
}

/// The room there that no sandbox gets, since the audit log may lie on the same disk.
pub const SPARED: u64 = 16 << 20;

/// The programs that lie beside this binary.
pub const GATEWAY: &str = "stockade-gateway";
pub const PULLER: &str = "stockade-pull";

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

/// How many bytes are free on the filesystem that `place` is on. `f_bfree` also counts what a filesystem keeps for
/// root and for itself, and so never reaches zero.
pub fn room(place: impl AsFd) -> Result<u64> {
    let filesystem = rustix::fs::fstatvfs(place)?;
    Ok(filesystem.f_bavail.saturating_mul(filesystem.f_frsize))
}

/// The size of a new disk in the [`data_folder`], for which `asked` is wanted. It gets at most half of the room there.
pub fn disk_size(asked: u64) -> Result<u64> {
    let (folder, data) = (data_folder(), data_folder().display().to_string());
    let made = std::fs::create_dir_all(&folder).and_then(|()| std::fs::File::open(&folder));
    let free = room(made.with_context(|| format!("make {data}"))?)?;
    let size = asked.min(free / 2 / MIB * MIB);
    ensure!(
        size >= asked.min(16 * MIB),
        "there is too little room in {data} for a sandbox's disk"
    );
    Ok(size)
}

pub fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    // Up to 256 bytes always come whole.
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())
        .context("get random bytes")?;
    Ok(bytes)
}
