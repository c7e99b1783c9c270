//! The one folder that a VM sees of the host.
//!
//! ```text
//! containers/ID/rootfs     a container's root
//! containers/ID/N          the file that its mount number N binds
//! containers/ID/KEY        an empty file: it uses that volume
//! volumes/KEY              a folder that containers bind
//! ```
//!
//! On the host these are only mount points. The mounts are in virtiofsd's namespace, so they go
//! when it does, and removing a mount point removes its mount. The export itself is read-only to
//! virtiofsd, so every name in it is ours.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::ErrorKind;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, FileType, StatVfsMountFlags};
use rustix::mount::MoveMountFlags;

use super::protocol::SHARED;
use super::virtiofsd;
use crate::plan;
use base::error::{Context, Result, bail};
use base::input::list;
use base::process::{Given, Running, helpers};
use bundle::{ContainerPath, NamespaceKind, Spec};
use linux::enforce::ids::Leased;
use linux::enforce::namespaces;
use linux::enforce::rootfs::{self, Mapper, Root, clone_tree, open_source};
use policy::Confined;
use sys::mount::{Attributes, set_attributes};

const CONTAINERS: &str = "containers";
const VOLUMES: &str = "volumes";

/// Holds the export's lock.
pub struct Export {
    path: PathBuf,
    _lock: File,
}

/// A detached copy of a host's mount, on its way into the export.
struct Share {
    tree: OwnedFd,
    is_folder: bool,
    /// Equal for two binds of the same thing. The guest must see those as one, or a socket, a lock
    /// or a mapping in a pod's volume would not be shared by its containers.
    key: String,
}

impl Export {
    pub fn make(path: &Path) -> Result<()> {
        let folders = [path.into(), path.join(CONTAINERS), path.join(VOLUMES)];
        folders
            .iter()
            .try_for_each(fs::create_dir)
            .context("make the export")
    }

    pub fn lock(path: PathBuf) -> Result<Self> {
        let lock = File::open(&path).context("open the export")?;
        rustix::fs::flock(&lock, rustix::fs::FlockOperation::LockExclusive)
            .context("lock the export")?;
        Ok(Self { path, _lock: lock })
    }

    /// Shares the root and the binds of `spec`, and changes it to name them as the guest does.
    pub fn add(
        &self,
        id: &str,
        spec: &mut Spec,
        confined: &Confined,
        server: &Running,
    ) -> Result<()> {
        let leased = plan::ids::lease(confined).map(Leased::open).transpose()?;
        let mapper = Mapper::default();
        let home = Path::new(CONTAINERS).join(id);
        fs::create_dir(self.path.join(&home)).context("add the container to the export")?;
        if spec.root.readonly {
            make_mount_points(spec)?;
        }
        let fences = fence_nested_binds(spec)?;
        let place = |share: Share, name: PathBuf| -> Result<PathBuf> {
            let point = self.path.join(&name);
            let made = if share.is_folder {
                fs::create_dir(&point)
            } else {
                File::create_new(&point).map(drop)
            };
            match made {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                Err(error) => return Err(error.into()),
                // A mount point with nothing on it would pass for an empty volume.
                Ok(()) => attach(&share.tree, &name, server)
                    .inspect_err(|_| drop(fs::remove_dir(&point)))?,
            }
            Ok(Path::new(SHARED).join(name))
        };

        let root = Share::of(
            &spec.root.path,
            true,
            spec.root.readonly,
            |source| match &leased {
                Some(leased) => rootfs::leased_root(source, &spec.root.path, leased),
                None => Ok(clone_tree(source, true)?),
            },
        );
        let shared = root.and_then(|root| place(root, home.join("rootfs")));
        spec.root.path = shared
            .with_context(|| format!("share the root filesystem {}", spec.root.path.display()))?;
        for (index, mount) in spec
            .mounts
            .iter_mut()
            .enumerate()
            .filter(|(_, mount)| mount.is_bind())
        {
            let share = Share::open(
                Path::new(&mount.source),
                mount.has_option("rbind"),
                mount.is_read_only(),
            );
            let shared = share.and_then(|mut share| {
                if let Some(idmap) = plan::ids::of_bind(confined, index) {
                    mapper.apply(
                        &idmap,
                        mount.source.as_ref(),
                        share.tree.as_fd(),
                        leased.as_ref().map(AsFd::as_fd),
                    )?;
                    share.key += &fingerprint(&format!("{idmap:?}"));
                }
                if !share.is_folder {
                    return place(share, home.join(index.to_string()));
                }
                share.key += &fences[index];
                File::create(self.path.join(&home).join(&share.key))?;
                let name = Path::new(VOLUMES).join(&share.key);
                place(share, name)
            });
            let shared = shared
                .with_context(|| format!("mount {} at {}", mount.source, mount.destination))?;
            mount.source = shared.to_string_lossy().into();
        }
        Ok(())
    }

    /// Takes back a container's shares, and each volume that no other container uses.
    pub fn remove(&self, id: &str) -> Result<()> {
        let remove = || -> std::io::Result<()> {
            match fs::remove_dir_all(self.path.join(CONTAINERS).join(id)) {
                Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
                removed => removed?,
            }
            let others = list(self.path.join(CONTAINERS))?;
            for volume in list(self.path.join(VOLUMES))? {
                let key = volume.file_name().unwrap_or_default();
                if !others.iter().any(|home| home.join(key).exists()) {
                    fs::remove_dir(volume)?;
                }
            }
            Ok(())
        };
        remove().context("remove the container from the export")
    }
}

impl Share {
    /// The guest's own `ro` binds only an honest guest. This one is in the host's kernel.
    fn open(path: &Path, recursive: bool, read_only: bool) -> Result<Self> {
        Self::of(path, recursive, read_only, |source| {
            Ok(clone_tree(source, recursive)?)
        })
    }

    fn of(
        path: &Path,
        recursive: bool,
        read_only: bool,
        copy: impl FnOnce(BorrowedFd) -> Result<OwnedFd>,
    ) -> Result<Self> {
        let source = open_source(None, path, true)?;
        let stat = rustix::fs::fstat(&source)?;
        let is_folder = match FileType::from_raw_mode(stat.st_mode) {
            FileType::Directory => true,
            FileType::RegularFile => false,
            _ => bail!("only a folder or a regular file can be shared with a microVM"),
        };
        let read_only = read_only
            || rustix::fs::fstatvfs(&source)?
                .f_flag
                .contains(StatVfsMountFlags::RDONLY);
        let tree = copy(source.as_fd())?;
        let mut change = Attributes::flags(libc::MOUNT_ATTR_NODEV | libc::MOUNT_ATTR_NOSUID, 0);
        if read_only {
            change.set |= libc::MOUNT_ATTR_RDONLY;
        }
        // A mount that propagated in later would not be read-only.
        change.propagation = libc::MS_PRIVATE;
        set_attributes(tree.as_fd(), true, change)?;
        let [recursive, read_only] = [recursive, read_only].map(u8::from);
        let key = format!("{}-{}-{recursive}{read_only}", stat.st_dev, stat.st_ino);
        Ok(Self {
            tree,
            is_folder,
            key,
        })
    }
}

/// With `-v /proj:/w -v /proj/.git:/w/.git:ro`, the writable share would show `.git` too. So such a
/// place is made read-only in the monitor's own mount namespace, from which the shares are copied.
/// Returns, for each mount, what sets its share apart from one without these fences.
fn fence_nested_binds(spec: &Spec) -> Result<Vec<String>> {
    let mut fences = vec![String::new(); spec.mounts.len()];
    let binds = || {
        spec.mounts
            .iter()
            .enumerate()
            .filter(|(_, mount)| mount.is_bind())
    };
    for (_, inner) in binds().filter(|(_, mount)| mount.is_read_only()) {
        for (index, outer) in binds().filter(|(_, mount)| !mount.is_read_only()) {
            let on_host = Path::new(&inner.source).strip_prefix(&outer.source).ok();
            let inside = Path::new(inner.destination.as_str())
                .strip_prefix(outer.destination.as_str())
                .ok();
            if on_host == inside && inside.is_some_and(|rest| rest != Path::new("")) {
                let fence = || -> Result<String> {
                    let place = open_source(None, Path::new(&inner.source), true)?;
                    let share = Share::open(Path::new(&inner.source), true, true)?;
                    rootfs::attach(share.tree.as_fd(), place.as_fd())?;
                    Ok(fences[index].clone() + &share.key)
                };
                fences[index] = fingerprint(
                    &fence().with_context(|| format!("make {} read-only", inner.source))?,
                );
            }
        }
    }
    Ok(fences)
}

/// The guest can't make them in a root that is read-only on the host.
fn make_mount_points(spec: &Spec) -> Result<()> {
    let root =
        Root::from(open_source(None, &spec.root.path, true).context("open the root filesystem")?);
    let is_on_root = |path: &ContainerPath, earlier: usize| {
        !spec.mounts[..earlier]
            .iter()
            .any(|mount| path.is_within(mount.destination.as_str()))
    };
    for (index, mount) in spec.mounts.iter().enumerate() {
        let is_file = mount.is_bind() && Path::new(&mount.source).is_file();
        let create = if is_file {
            Root::create_file
        } else {
            Root::create_folder
        };
        if is_on_root(&mount.destination, index) {
            create(&root, &mount.destination)?;
        }
    }
    let cwd = spec
        .process
        .as_ref()
        .map(|process| ContainerPath::new(&process.cwd));
    cwd.filter(|cwd| is_on_root(cwd, spec.mounts.len()))
        .map_or(Ok(()), |cwd| root.create_folder(&cwd).map(drop))
}

/// Mounts can only be made from inside their namespace, so a child goes there.
fn attach(tree: &OwnedFd, name: &Path, server: &Running) -> Result<()> {
    let mounts = namespaces::open_of(server, &[NamespaceKind::Mount])?;
    helpers::ERRAND.call(Given::default(), || {
        namespaces::join(&mounts)?;
        let point = Path::new(virtiofsd::EXPORT).join(name);
        let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH;
        Ok(rustix::mount::move_mount(tree, c"", CWD, point, flags)?)
    })
}

fn fingerprint(text: &str) -> String {
    let mut hasher = DefaultHasher::new();
    text.hash(&mut hasher);
    format!("-{:x}", hasher.finish())
}
