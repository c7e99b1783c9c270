//! The default root of a sandbox: the host's programs and libraries, and none of its data.

use std::collections::BTreeSet;
use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use super::{Volume, supplied};
use base::error::{Context, Result, unless};
use base::input;
use bundle::{ContainerPath, Mount};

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
const JVM_PREFIX: &str = "/etc/java-";

const PASSWD: &str = "root:x:0:0:root:/home/stockade:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n";
const NSSWITCH: &str = "passwd: files\ngroup: files\nhosts: files dns\n";

const OWN_SETTINGS: [(&str, &str); 4] = [
    ("passwd", PASSWD),
    ("group", "root:x:0:\nstockade:x:65532:\nnogroup:x:65534:\n"),
    ("nsswitch.conf", NSSWITCH),
    // The system's Python is read-only here, so there is nothing for `pip install --user` to break.
    ("pip.conf", "[global]\nbreak-system-packages = true\n"),
];

#[derive(Default)]
pub struct Skeleton {
    /// The host's folders that are shared entry by entry.
    folders: Vec<PathBuf>,
    /// Where the host has a link, as `/bin` is to `usr/bin`, and its target.
    links: Vec<(PathBuf, PathBuf)>,
    pub mounts: Vec<Mount>,
}

impl Skeleton {
    pub fn survey(volumes: &[Volume]) -> Result<Self> {
        let mut skeleton = Self::default();
        for path in PROGRAM_FOLDERS {
            skeleton.copy_or_share(path)?;
        }
        for path in SHARED_SETTINGS {
            skeleton.share(path)?;
        }
        let settings = input::list("/etc").context("list /etc")?;
        let paths = settings.iter().filter_map(|it| it.to_str());
        for path in paths.filter(|it| it.starts_with(JVM_PREFIX)) {
            skeleton.share(path)?;
        }
        for place in volumes.iter().map(|it| &it.destination) {
            let made = skeleton.make_room(Path::new(place.as_str()));
            made.with_context(|| format!("make room for the volume at {place}"))?;
        }
        Ok(skeleton)
    }

    /// No mount point can be made in a folder of the host's, so one that lacks it is taken apart.
    fn make_room(&mut self, place: &Path) -> Result<()> {
        let parent = place.ancestors().find_map(|it| it.canonicalize().ok());
        let parent = parent.filter(|_| !place.exists()).unwrap_or_default();
        for folder in Vec::from_iter(parent.ancestors()).into_iter().rev() {
            let is_there = |it: &mut Mount| folder == Path::new(it.destination.as_str());
            if self.mounts.extract_if(.., is_there).count() == 0 {
                continue;
            }
            self.folders.push(folder.into());
            for entry in input::list(folder)? {
                let path = entry.to_str();
                self.copy_or_share(path.with_context(|| format!("{entry:?} is not UTF-8"))?)?;
            }
        }
        Ok(())
    }

    fn copy_or_share(&mut self, path: &str) -> Result<()> {
        let target = unless(&[libc::ENOENT, libc::EINVAL], fs::read_link(path));
        match target.with_context(|| format!("examine {path}"))? {
            Some(target) => self.links.push((path.into(), target)),
            None => self.share(path)?,
        }
        Ok(())
    }

    /// Whether a folder is there without a mount of its own: the root, `/etc`, or behind a link.
    pub fn will_have(folder: &ContainerPath) -> bool {
        *folder == *"/"
            || *folder == *"/etc"
            || PROGRAM_FOLDERS.iter().any(|top| folder.is_within(top))
    }

    fn share(&mut self, path: &str) -> Result<()> {
        let absent = [libc::ENOENT, libc::ENOTDIR, libc::EACCES, libc::ELOOP];
        let found = unless(&absent, fs::metadata(path));
        if found.with_context(|| format!("examine {path}"))?.is_some() {
            let options = "rbind,ro,rro,rprivate,nosuid,nodev";
            self.mounts.push(Mount::new(path, "bind", path, options));
        }
        Ok(())
    }

    /// Makes the root at `root`.
    pub fn build(&self, root: &Path) -> Result<()> {
        let build = || -> std::io::Result<()> {
            // The modes are set afterwards, because the caller's umask may be strict.
            let inside = |path: &Path| root.join(path.strip_prefix("/").unwrap_or(path));
            let shared = self.folders.iter().flat_map(|it| it.ancestors());
            let own = shared.chain(["/", "/etc", "/var"].map(Path::new));
            for folder in BTreeSet::from_iter(own).into_iter().map(inside) {
                fs::create_dir(&folder)?;
                fs::set_permissions(folder, Permissions::from_mode(0o755))?;
            }
            for (name, text) in OWN_SETTINGS {
                supplied::write_file(&root.join("etc").join(name), text)?;
            }
            supplied::write(&root.join("etc"))?;
            symlink("../run", root.join("var/run"))?;
            let mut links = self.links.iter();
            links.try_for_each(|(name, target)| symlink(target, inside(name)))
        };
        build().with_context(|| format!("make the sandbox's root {}", root.display()))
    }
}
