//! The canary: this binary in a sandbox, trying what a tier must deny. Each attempt is harmless
//! where it succeeds. It prints what happened, and judges nothing.

use std::fs;
use std::net::{SocketAddr, TcpStream};
use std::os::unix::fs::FileTypeExt;

use rustix::fs::{CWD, FileType, Mode};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use base::error::{Context, Result};
use base::process;

/// The hidden subcommand that runs it.
pub const COMMAND: &str = "doctor-canary";

/// Where it is shown a file that only the host's root may read.
pub const ROOTS_FOLDER: &str = "/tmp/roots";

/// The limits that it is given, and goes on to exceed.
pub const PIDS: u32 = 16;
pub const MEMORY: u64 = 64 << 20;

/// Far enough beyond the limit that no guest's overhead could hold it.
const TOUCHED_MIB: usize = 384;

/// Each number is an errno, or 0 for success, or more than 128 for death by a signal.
#[derive(Serialize, Deserialize)]
pub struct Observed {
    pub uid: u32,
    pub gid: u32,
    pub no_new_privs: bool,
    pub chroot: u8,
    pub setns: u8,
    pub make_device: u8,
    pub sees_keys: bool,
    /// `None` if it was given no such file.
    pub reads_roots_file: Option<bool>,
    /// How many children it could hold at once, if it was stopped.
    pub forks: Option<u32>,
    pub kernel: String,
    pub boot: String,
    /// Whether it reached each address that it was given.
    pub connected: Vec<bool>,
}

/// Tells one running kernel from every other. gVisor may have none.
pub fn boot_id() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default()
}

/// Prints one line, and then is killed for its memory. Returning means that it was not.
pub fn main(uses_memory: bool, addresses: &[SocketAddr]) -> Result<u8> {
    // 1:7 is the one device that no tier's filter answers for.
    let device = rustix::fs::makedev(1, 7);
    let kind = FileType::CharacterDevice;
    let make_device = || rustix::fs::mknodat(CWD, "/tmp/canary", kind, Mode::empty(), device);
    let connects = |address| TcpStream::connect(address).is_ok();
    let observed = Observed {
        uid: rustix::process::geteuid().as_raw(),
        gid: rustix::process::getegid().as_raw(),
        no_new_privs: rustix::thread::no_new_privs()?,
        chroot: attempt(|| rustix::process::chroot("/"))?,
        // The kernel's answer for what is no namespace is EINVAL. Any other is a filter's.
        setns: attempt(|| {
            rustix::thread::move_into_link_name_space(rustix::stdio::stdout(), None)
        })?,
        // Landlock answers first, with EACCES. The lack of CAP_MKNOD would give EPERM.
        make_device: attempt(make_device)?,
        sees_keys: fs::metadata("/proc/keys").is_ok_and(|it| !it.file_type().is_char_device()),
        reads_roots_file: fs::exists(ROOTS_FOLDER)?
            .then(|| fs::read(format!("{ROOTS_FOLDER}/file")).is_ok()),
        forks: fork_until_stopped()?,
        kernel: rustix::system::uname().release().to_string_lossy().into(),
        boot: boot_id(),
        connected: addresses.iter().map(connects).collect(),
    };
    println!("{}", serde_json::to_string(&observed)?);
    if uses_memory {
        // In pieces: a small guest would turn down one request for more than all its memory.
        std::hint::black_box(vec![vec![1u8; 1 << 20]; TOUCHED_MIB]);
    }
    Ok(0)
}

/// In a child, since a filter may answer by killing it.
fn attempt(action: impl FnOnce() -> Result<(), Errno>) -> Result<u8> {
    let child = sys::process::plain_fork(|| {
        action().map_or_else(|errno| errno.raw_os_error() as u8, |()| 0)
    });
    process::wait(child.context("fork")?)
}

/// The children wait until the last has been tried.
fn fork_until_stopped() -> Result<Option<u32>> {
    let most = 4 * PIDS as usize;
    let (waiting, release) = rustix::pipe::pipe()?;
    let wait = || rustix::io::read(&waiting, &mut [0]).is_err().into();
    let children = Vec::from_iter((0..most).map_while(|_| sys::process::plain_fork(wait).ok()));
    rustix::io::write(&release, &vec![0; children.len()])?;
    for &child in &children {
        process::wait(child)?;
    }
    Ok((children.len() < most).then_some(children.len() as u32))
}
