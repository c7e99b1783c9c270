//! What the launcher does to a new container as a whole, from inside the guest.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use rustix::fs::StatVfsMountFlags;
use rustix::io::Errno;
use rustix::mount::{MountFlags, UnmountFlags};

use super::handshake::Setup;
use crate::plan::ProcessPlan;
use base::error::{Context, Result, ensure};
use bundle::{ContainerPath, Spec};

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

/// Paths resolve in the guest, so no link can lead to the host.
pub fn set_up(
    spec: &Spec,
    setup: &Setup,
    plan: &ProcessPlan,
    warn: impl Fn(String) -> Result<()>,
) -> Result<()> {
    if !setup.mounts_tmp {
        // runsc covers an empty /tmp with a tmpfs, which would hide it from the engine, and be
        // writable in a read-only root.
        match rustix::mount::unmount("/tmp", UnmountFlags::DETACH | UnmountFlags::NOFOLLOW) {
            Err(Errno::INVAL | Errno::NOENT) => {}
            result => result.context("unmount runsc's /tmp")?,
        }
    }
    if setup.owns_proc {
        // runsc's keeps a thousand names, and with them all the memory of as many dead processes.
        let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
        rustix::mount::unmount("/proc", UnmountFlags::DETACH | UnmountFlags::NOFOLLOW)
            .and_then(|()| {
                rustix::mount::mount("proc", "/proc", "proc", flags, c"dentry_cache_limit=0")
            })
            .context("mount /proc anew")?;
    }
    if setup.mounts_queues {
        // runsc passes over this type. Only a program that lists the queues would miss the mount.
        let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
        let _ = fs::create_dir_all(QUEUES)
            .map(|()| rustix::mount::mount("mqueue", QUEUES, "mqueue", flags, None));
    }
    // It is missing only if it lies on a tmpfs. Entering it reports any failure.
    let _ = fs::create_dir_all(plan.cwd.as_str());
    if !spec.domainname.is_empty() {
        rustix::system::setdomainname(spec.domainname.as_bytes()).context("set the domainname")?;
    }
    for (path, value) in &setup.sysctls {
        let file = File::options()
            .write(true)
            .open(Path::new("/proc").join(path));
        match file.and_then(|mut file| file.write_all(value.as_bytes())) {
            Err(error)
                if error.kind() == ErrorKind::NotFound
                    && IMPLIED_SYSCTLS.contains(&path.as_str()) => {}
            Err(error)
                if TUNING_SYSCTLS.contains(&path.as_str())
                    && matches!(
                        error.raw_os_error(),
                        Some(libc::ENOENT | libc::EACCES | libc::EPERM | libc::EIO)
                    ) =>
            {
                warn(format!(
                    "gVisor can't set the sysctl /proc/{path}, so it is passed over"
                ))?
            }
            result => result.with_context(|| format!("set the sysctl /proc/{path} in gVisor"))?,
        }
    }
    setup.limits.show_first()?;
    for path in &spec.linux.readonly_paths {
        make_read_only(path).with_context(|| format!("make {path} read-only"))?;
    }
    spec.linux
        .masked_paths
        .iter()
        .try_for_each(|path| mask(path).with_context(|| format!("mask {path}")))
}

fn make_read_only(path: &ContainerPath) -> Result<(), Errno> {
    match rustix::mount::mount_bind_recursive(path.as_str(), path.as_str()) {
        Err(Errno::NOENT | Errno::NOTDIR) => return Ok(()),
        result => result?,
    }
    let mut flags = MountFlags::BIND | MountFlags::RDONLY;
    flags.set(
        MountFlags::NOEXEC,
        rustix::fs::statvfs(path.as_str())?
            .f_flag
            .contains(StatVfsMountFlags::NOEXEC),
    );
    rustix::mount::mount_remount(path.as_str(), flags, c"")
}

fn mask(path: &ContainerPath) -> Result<()> {
    match fs::metadata(path.as_str()) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Ok(())
        }
        Err(error) => Err(error.into()),
        Ok(found) if found.is_dir() => Ok(linux::enforce::rootfs::cover(path.as_str())?),
        Ok(_) => {
            let null = fs::metadata("/dev/null")?;
            ensure!(
                null.file_type().is_char_device() && null.rdev() == rustix::fs::makedev(1, 3),
                "/dev/null is not the null device"
            );
            Ok(rustix::mount::mount_bind("/dev/null", path.as_str())?)
        }
    }
}
