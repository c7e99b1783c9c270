//! Keeps containers away from the runtime's own binary.
//!
//! A container can make the runtime execute `/proc/self/exe` as its entrypoint, and so get a handle
//! to the file on the host (CVE-2019-5736). A command that enters a container therefore first makes
//! that link lead to where such a handle is useless.

use std::convert::Infallible;
use std::env;
use std::ffi::{CString, OsString};
use std::fs::{self, File};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use nix::fcntl::AtFlags;
use rustix::fs::{MemfdFlags, Mode, OFlags, SealFlags, StatVfsMountFlags};

use crate::enforce::rootfs::clone_tree;
use base::error::{Context, Result, bail};
use base::process::job::PROTECTED_BINARY;
use base::{fd, variables};
use sys::mount::{Attributes, set_attributes};

const SELF: &str = "/proc/self/exe";

/// Carries the binary's real path across the second execution. It decides nothing.
const ORIGIN: &str = "STOCKADE_BINARY";

const SEALS: SealFlags = SealFlags::WRITE
    .union(SealFlags::SHRINK)
    .union(SealFlags::GROW)
    .union(SealFlags::SEAL);

/// The path that this binary was started from.
pub fn own_binary() -> Result<PathBuf> {
    let remembered = PROTECTED_BINARY.get().cloned();
    remembered.map_or_else(current_link, Ok)
}

/// Returns once this process runs from a file that nobody can write through it. The process must
/// have one thread.
pub fn protect_binary() -> Result<()> {
    if PROTECTED_BINARY.get().is_some() {
        return Ok(());
    }
    let mut link = current_link()?;
    if is_nameless(&link) {
        link = env::var_os(ORIGIN).map_or(link, Into::into);
    } else if switch_in_place().is_err() {
        let Err(error) = execute_again(link);
        return Err(error);
    }
    if !is_protected(&current_link()?) {
        bail!("Stockade's protected copy of its binary is writable");
    }
    PROTECTED_BINARY.get_or_init(|| link);
    Ok(())
}

/// For a helper that will need [`protect_binary`], before it reads its job: that may run the binary again. If its maker
/// was protected, the job says where the binary came from.
pub fn protect_binary_ahead() -> Result<()> {
    match is_nameless(&current_link()?) {
        true => Ok(()),
        false => protect_binary(),
    }
}

fn current_link() -> Result<PathBuf> {
    fs::read_link(SELF).context("find Stockade's own binary")
}

/// The quick way, which takes root and a kernel with checkpoint support.
fn switch_in_place() -> Result<()> {
    let mount = read_only_mount()?;
    let file = File::open(fd::path(&mount))?;
    drop(mount);
    Ok(sys::executable::replace(file.as_fd())?)
}

fn execute_again(link: PathBuf) -> Result<Infallible> {
    // Mounting takes root. A copy in memory is slower, and open to anyone.
    let binary = read_only_mount()
        .or_else(|_| sealed_copy())
        .context("protect Stockade's binary")?;

    let mut env = variables::own();
    env.push([ORIGIN.into(), link.into_os_string()].join("=".as_ref()));
    // No string that a process was given can hold a NUL.
    let string = |it: &OsString| CString::new(it.as_encoded_bytes()).ok();
    let args = Vec::from_iter(env::args_os().filter_map(|it| string(&it)));
    let env = Vec::from_iter(variables::last_of_each(&env).filter_map(string));
    let Err(errno) = nix::unistd::execveat(&binary, c"", &args, &env, AtFlags::AT_EMPTY_PATH);
    bail!("execute Stockade's protected binary: {errno}")
}

/// A file that is the root of a mount in no namespace has the path `/`.
fn is_nameless(link: &Path) -> bool {
    link == Path::new("/") || link == Path::new("/memfd:stockade (deleted)")
}

fn is_protected(link: &Path) -> bool {
    let read_only =
        || rustix::fs::statvfs(SELF).is_ok_and(|fs| fs.f_flag.contains(StatVfsMountFlags::RDONLY));
    let seals = || rustix::fs::fcntl_get_seals(File::open(SELF).ok()?).ok();
    let sealed = || seals().is_some_and(|seals| seals.contains(SEALS));
    is_nameless(link) && (read_only() || sealed())
}

/// The mount leaves its namespace when this descriptor is closed. From then on the kernel
/// lets nobody change or copy it, not even with CAP_SYS_ADMIN.
fn read_only_mount() -> Result<OwnedFd> {
    let file = rustix::fs::open(SELF, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    let mount = clone_tree(file.as_fd(), false)?;

    set_attributes(mount.as_fd(), false, Attributes::READ_ONLY)?;
    Ok(mount)
}

fn sealed_copy() -> Result<OwnedFd> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let create = |flags| rustix::fs::memfd_create("stockade", flags);
    // Kernels before 6.3 do not know the flag, and their copies are always executable.
    let mut copy = File::from(create(flags | MemfdFlags::EXEC).or_else(|_| create(flags))?);
    std::io::copy(&mut File::open(SELF)?, &mut copy)?;
    rustix::fs::fcntl_add_seals(&copy, SEALS)?;
    Ok(copy.into())
}
