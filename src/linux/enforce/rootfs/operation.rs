//! One mount, as data that is ready to execute.

use std::path::PathBuf;

use crate::enforce::namespaces::IdMaps;
use bundle::ContainerPath;

#[derive(Clone, Debug)]
pub struct Mount {
    pub destination: ContainerPath,
    pub what: What,
    /// `MS_*` flags.
    pub flags: Flags,
    /// `MOUNT_ATTR_*` flags, for the mount and all beneath it.
    pub recursive: Flags,
    pub propagation: Vec<Propagation>,
}

#[derive(Clone, Debug)]
pub enum What {
    Bind {
        source: PathBuf,
        recursive: bool,
        idmap: Option<IdMap>,
    },
    Filesystem {
        kind: String,
        source: String,
        data: String,
        copy_up: bool,
    },
    /// The container's cgroups, laid out as the host has them.
    Cgroups { in_namespace: bool },
}

/// Flags that the options turn on, and flags that they turn off.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Flags {
    pub set: u64,
    pub clear: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Propagation {
    /// `MS_PRIVATE`, `MS_SLAVE`, `MS_SHARED` or `MS_UNBINDABLE`.
    pub kind: u64,
    pub recursive: bool,
}

#[derive(Clone, Debug)]
pub struct IdMap {
    /// Without its own, the mount takes the container's.
    pub ids: Option<IdMaps>,
    pub recursive: bool,
    /// Whether it may do without, where its filesystem has no id-mapped mounts.
    pub is_optional: bool,
}

impl Mount {
    /// Its flags while mount points are still being made in it.
    pub(super) fn writable(&self) -> u64 {
        self.flags.set & !libc::MS_RDONLY
    }

    pub fn describe(&self) -> String {
        let source = match &self.what {
            What::Bind { source, .. } => source.to_string_lossy(),
            What::Filesystem { kind, .. } => kind.into(),
            What::Cgroups { .. } => "cgroup".into(),
        };
        let label = match &self.what {
            What::Filesystem { data, .. } if data.contains("context=") => " with an SELinux label",
            _ => "",
        };
        let at = &self.destination;
        format!("error mounting {source:?} to rootfs at \"{at}\"{label}")
    }
}

/// The `MS_*` flags that are one `MOUNT_ATTR_*` flag each.
const ATTRIBUTES: [(u64, u64); 6] = [
    (libc::MS_RDONLY, libc::MOUNT_ATTR_RDONLY),
    (libc::MS_NOSUID, libc::MOUNT_ATTR_NOSUID),
    (libc::MS_NODEV, libc::MOUNT_ATTR_NODEV),
    (libc::MS_NOEXEC, libc::MOUNT_ATTR_NOEXEC),
    (libc::MS_NOSYMFOLLOW, libc::MOUNT_ATTR_NOSYMFOLLOW),
    (libc::MS_NODIRATIME, libc::MOUNT_ATTR_NODIRATIME),
];

pub(super) fn as_attributes(flags: u64) -> u64 {
    let present = ATTRIBUTES.iter().filter(|(flag, _)| flags & flag != 0);
    present.map(|(_, attribute)| attribute).sum()
}

impl Flags {
    /// These `MS_*` flags as `MOUNT_ATTR_*` ones.
    pub fn to_attributes(self) -> Self {
        let (mut set, mut clear) = (as_attributes(self.set), as_attributes(self.clear));
        // The access-time modes exclude each other, so naming any of them replaces the whole setting.
        let modes =
            libc::MS_NOATIME | libc::MS_RELATIME | libc::MS_STRICTATIME | libc::MS_NODIRATIME;
        if (self.set | self.clear) & modes != 0 {
            clear |= libc::MOUNT_ATTR__ATIME | libc::MOUNT_ATTR_NODIRATIME;
        }
        if self.set & libc::MS_STRICTATIME != 0 {
            set |= libc::MOUNT_ATTR_STRICTATIME;
        } else if self.set & libc::MS_NOATIME != 0 {
            set |= libc::MOUNT_ATTR_NOATIME;
        }
        Self { set, clear }
    }
}
