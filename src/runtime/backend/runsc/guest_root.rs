//! What the launcher does to a new container as a whole, from inside the guest.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{FileTypeExt, MetadataExt};

use rustix::fs::{StatVfsMountFlags, makedev};
use rustix::mount::{MountFlags, UnmountFlags, mount};

use super::handshake::Setup;
use crate::plan::ProcessPlan;
use base::error::{Context, Result, ensure, unless};
use bundle::Spec;

/// Engines set these for every container. gVisor has no such files, and asks no privilege for a
/// low port or a ping socket.
const IMPLIED_SYSCTLS: [&str; 2] = [
    "sys/net/ipv4/ip_unprivileged_port_start",
    "sys/net/ipv4/ping_group_range",
];

/// The others that Kubernetes lets any pod set. They only tune, so what gVisor lacks is passed over.
const TUNING_SYSCTLS: [&str; 10] = [
    "sys/kernel/shm_rmid_forced",
    "sys/net/ipv4/ip_local_port_range",
    "sys/net/ipv4/ip_local_reserved_ports",
    "sys/net/ipv4/tcp_fin_timeout",
    "sys/net/ipv4/tcp_keepalive_intvl",
    "sys/net/ipv4/tcp_keepalive_probes",
    "sys/net/ipv4/tcp_keepalive_time",
    "sys/net/ipv4/tcp_rmem",
    "sys/net/ipv4/tcp_syncookies",
    "sys/net/ipv4/tcp_wmem",
];

pub const QUEUES: &str = "/dev/mqueue";
const ABSENT: [i32; 2] = [libc::ENOENT, libc::ENOTDIR];

/// Paths resolve in the guest, so no link can lead to the host.
pub fn set_up(
    spec: &Spec,
    setup: &Setup,
    plan: &ProcessPlan,
    warn: impl Fn(String) -> Result<()>,
) -> Result<()> {
    let unmount =
        |path| rustix::mount::unmount(path, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW);
    let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    if !setup.mounts_tmp {
        // runsc covers an empty /tmp with a tmpfs, which would hide it from the engine, and be
        // writable in a read-only root.
        unless(&[libc::EINVAL, libc::ENOENT], unmount("/tmp")).context("unmount runsc's /tmp")?;
    }
    if setup.owns_proc {
        // runsc's /proc keeps a thousand names, and with them all the memory of as many dead processes.
        unmount("/proc")
            .and_then(|()| mount("proc", "/proc", "proc", flags, c"dentry_cache_limit=0"))
            .context("mount /proc anew")?;
    }
    if setup.mounts_queues {
        // runsc passes over this type. Only a program that lists the queues would miss the mount.
        let _ = fs::create_dir_all(QUEUES).map(|()| mount("mqueue", QUEUES, "mqueue", flags, None));
    }
    // The working folder is missing only if it lies on a tmpfs. Entering it reports any failure.
    let _ = fs::create_dir_all(plan.cwd.as_str());
    if !spec.domainname.is_empty() {
        rustix::system::setdomainname(spec.domainname.as_bytes()).context("set the domainname")?;
    }
    for (path, value) in &setup.sysctls {
        let file = File::options().write(true).open(format!("/proc/{path}"));
        let written = file.and_then(|mut file| file.write_all(value.as_bytes()));
        let is_tuning = TUNING_SYSCTLS.contains(&path.as_str());
        match written.as_ref().err().and_then(|it| it.raw_os_error()) {
            Some(libc::ENOENT) if IMPLIED_SYSCTLS.contains(&path.as_str()) => {}
            Some(libc::ENOENT | libc::EACCES | libc::EPERM | libc::EIO) if is_tuning => warn(
                format!("gVisor can't set the sysctl /proc/{path}, so it is passed over"),
            )?,
            _ => written.with_context(|| format!("set the sysctl /proc/{path} in gVisor"))?,
        }
    }
    setup.limits.show_first()?;
    for path in &spec.linux.readonly_paths {
        make_read_only(path.as_str()).with_context(|| format!("make {path} read-only"))?;
    }
    for path in &spec.linux.masked_paths {
        mask(path.as_str()).with_context(|| format!("mask {path}"))?;
    }
    Ok(())
}

fn make_read_only(path: &str) -> Result<()> {
    if unless(&ABSENT, rustix::mount::mount_bind_recursive(path, path))?.is_none() {
        return Ok(());
    }
    let kept = rustix::fs::statvfs(path)?.f_flag;
    let mut flags = MountFlags::BIND | MountFlags::RDONLY;
    flags.set(MountFlags::NOEXEC, kept.contains(StatVfsMountFlags::NOEXEC));
    Ok(rustix::mount::mount_remount(path, flags, c"")?)
}

fn mask(path: &str) -> Result<()> {
    match unless(&ABSENT, fs::metadata(path))? {
        None => Ok(()),
        Some(found) if found.is_dir() => Ok(linux::enforce::rootfs::cover(path)?),
        Some(_) => {
            let null = fs::metadata("/dev/null")?;
            let is_null = null.file_type().is_char_device() && null.rdev() == makedev(1, 3);
            ensure!(is_null, "/dev/null is not the null device");
            Ok(rustix::mount::mount_bind("/dev/null", path)?)
        }
    }
}
