//! The default root of a sandbox: the host's programs and libraries, and none of its data.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use super::HOSTNAME;
use crate::bundle::{ContainerPath, Mount};
use crate::error::{Context, Result};

const PROGRAM_FOLDERS: [&str; 7] = [
    "/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32",
];

/// The parts of `/etc` that programs in `/usr` link to or can't run without.
const SHARED_SETTINGS: [&str; 8] = [
    "/etc/alternatives",
    "/etc/fonts",
    "/etc/ld.so.cache",
    "/etc/mime.types",
    "/etc/os-release",
    "/etc/protocols",
    "/etc/services",
    "/etc/ssl/certs",
];

/// Debian keeps part of each JVM in `/etc`, under a name with its version.
const JVM_PREFIX: &str = "java-";

#[derive(Default)]
pub struct Skeleton {
    /// Where the host has a link, as `/bin` is to `usr/bin`, and its target.
    links: Vec<(&'static str, PathBuf)>,
    pub mounts: Vec<Mount>,
}

impl Skeleton {
    pub fn survey() -> Self {
        let mut skeleton = Self::default();
        for folder in PROGRAM_FOLDERS {
            match fs::read_link(folder) {
                Ok(target) => skeleton.links.push((folder, target)),
                Err(_) => skeleton.share(folder),
            }
        }
        SHARED_SETTINGS
            .into_iter()
            .for_each(|path| skeleton.share(path));
        let names = fs::read_dir("/etc")
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(|entry| entry.file_name().into_string().ok());
        names
            .filter(|name| name.starts_with(JVM_PREFIX))
            .for_each(|name| skeleton.share(&format!("/etc/{name}")));
        skeleton
    }

    /// Whether a folder is there without a mount of its own: the root, `/etc`, or behind a link.
    pub fn will_have(folder: &ContainerPath) -> bool {
        *folder == *"/"
            || *folder == *"/etc"
            || PROGRAM_FOLDERS.iter().any(|top| folder.is_within(top))
    }

    fn share(&mut self, path: &str) {
        if Path::new(path).exists() {
            self.mounts.push(Mount::new(
                path,
                "bind",
                path,
                "rbind,ro,rro,rprivate,nosuid,nodev",
            ));
        }
    }

    /// Makes the root at `root`.
    pub fn build(&self, root: &Path) -> Result<()> {
        let files = [
            (
                "passwd",
                "root:x:0:0::/home/stockade:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n".into(),
            ),
            (
                "group",
                "root:x:0:\nstockade:x:65532:\nnogroup:x:65534:\n".into(),
            ),
            ("hostname", format!("{HOSTNAME}\n")),
            (
                "hosts",
                format!("127.0.0.1 localhost {HOSTNAME}\n::1 localhost\n"),
            ),
            (
                "nsswitch.conf",
                "passwd: files\ngroup: files\nhosts: files\n".into(),
            ),
        ];
        let build = || -> std::io::Result<()> {
            // The modes are set afterwards, because the caller's umask may be strict.
            for folder in [root, &root.join("etc")] {
                fs::create_dir(folder)?;
                fs::set_permissions(folder, Permissions::from_mode(0o755))?;
            }
            for (name, text) in files {
                let path = root.join("etc").join(name);
                fs::write(&path, text)?;
                fs::set_permissions(path, Permissions::from_mode(0o644))?;
            }
            self.links
                .iter()
                .try_for_each(|(name, target)| symlink(target, root.join(&name[1..])))
        };
        build().with_context(|| format!("make the sandbox's root {}", root.display()))
    }
}
