//! The folders from which the host runs programs, or reads the settings that name them.
//!
//! The policy gives none of them to a workload that could write there. So a link in one is the system's own,
//! and a link anywhere else may be a workload's.

use std::path::Path;

/// Each folder counts with all that is beneath it.
pub const ALL: [&str; 34] = [
    "/bin",
    "/boot",
    "/efi",
    "/etc",
    "/lib",
    "/lib32",
    "/lib64",
    "/libx32",
    "/nix",
    "/opt/bin",
    "/opt/cni",
    "/opt/containerd",
    "/run/cdi",
    "/run/initramfs",
    "/run/systemd",
    "/run/tmpfiles.d",
    "/run/udev",
    "/run/user/0",
    "/sbin",
    "/snap",
    "/usr",
    "/var/cache/apt",
    "/var/lib/cloud",
    "/var/lib/dpkg",
    "/var/lib/rancher/k3s/data",
    "/var/lib/rancher/k3s/server",
    "/var/lib/rancher/rke2/data",
    "/var/lib/rancher/rke2/server",
    "/var/lib/rpm",
    "/var/lib/snapd",
    "/var/lib/systemd",
    "/var/spool/anacron",
    "/var/spool/at",
    "/var/spool/cron",
];

/// Projects are kept in these folders, although they lie beneath `/usr`.
const FOR_PROJECTS: [&str; 2] = ["/usr/src", "/usr/local/src"];

pub const ROOTS_HOME: &str = "/root";

/// Whoever can rename what is in it can replace a user's home.
pub const HOMES: &str = "/home";

pub fn is_for_projects(real: &Path) -> bool {
    FOR_PROJECTS.iter().any(|it| real.starts_with(it))
}

/// Whether `real` is a system folder, lies in one, or holds one.
pub fn is_systems(real: &Path) -> bool {
    let meets = |it: &&str| real.starts_with(it) || Path::new(it).starts_with(real);
    let is_devices = real.starts_with("/dev") && !real.starts_with("/dev/shm");
    (ALL.iter().any(meets) && !is_for_projects(real))
        || is_devices
        || [ROOTS_HOME, HOMES].map(Path::new).contains(&real)
}
