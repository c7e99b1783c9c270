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
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, FileType, StatVfsMountFlags};
use rustix::mount::MoveMountFlags;

use super::virtiofsd;
use crate::backend::protocol::SHARED;
use crate::plan;
use base::error::{Context, Result, bail};
use base::input::list;
use base::process::{Given, Running, helpers};
use bundle::{ContainerPath, Mount, NamespaceKind, Spec};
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
        let made = folders.iter().try_for_each(fs::create_dir);
        made.context("make the export")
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
            let made = match share.is_folder {
                true => fs::create_dir(&point),
                false => File::create_new(&point).map(drop),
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

        let path = &spec.root.path;
        let root = Share::of(path, true, spec.root.readonly, leased.as_ref());
        let shared = root.and_then(|root| place(root, home.join("rootfs")));
        spec.root.path =
            shared.with_context(|| format!("share the root filesystem {}", path.display()))?;
        let mounts = spec.mounts.iter_mut().enumerate();
        for (index, mount) in mounts.filter(|(_, mount)| mount.is_bind()) {
            let source = Path::new(&mount.source);
            let share = Share::of(
                source,
                mount.has_option("rbind"),
                mount.is_read_only(),
                None,
            );
            let shared = share.and_then(|mut share| {
                if let Some(idmap) = plan::ids::of_bind(confined, index) {
                    let users = leased.as_ref().map(AsFd::as_fd);
                    mapper.apply(&idmap, source, share.tree.as_fd(), users)?;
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
    /// The guest's own `ro` binds only an honest guest, so `read_only` is applied in the host's kernel. `lease` is
    /// given only for a root filesystem.
    fn of(path: &Path, recursive: bool, read_only: bool, lease: Option<&Leased>) -> Result<Self> {
        let source = open_source(None, path, true)?;
        let stat = rustix::fs::fstat(&source)?;
        let is_folder = match FileType::from_raw_mode(stat.st_mode) {
            FileType::Directory => true,
            FileType::RegularFile => false,
            _ => bail!("only a folder or a regular file can be shared with a microVM"),
        };
        let flags = rustix::fs::fstatvfs(&source)?.f_flag;
        let read_only = read_only || flags.contains(StatVfsMountFlags::RDONLY);
        let tree = match lease {
            Some(lease) => rootfs::leased_root(source.as_fd(), path, lease)?,
            None => clone_tree(source.as_fd(), recursive)?,
        };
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
    let mounts = spec.mounts.iter().enumerate();
    let binds = mounts.filter(|(_, mount)| mount.is_bind());
    for (_, inner) in binds.clone().filter(|(_, mount)| mount.is_read_only()) {
        let source = Path::new(&inner.source);
        let destination = Path::new(inner.destination.as_str());
        for (index, outer) in binds.clone().filter(|(_, mount)| !mount.is_read_only()) {
            let on_host = source.strip_prefix(&outer.source).ok();
            let inside = destination.strip_prefix(outer.destination.as_str()).ok();
            if on_host == inside && inside.is_some_and(|rest| rest != Path::new("")) {
                let key =
                    fence(source).with_context(|| format!("make {} read-only", inner.source))?;
                fences[index] = fingerprint(&(fences[index].clone() + &key));
            }
        }
    }
    Ok(fences)
}

/// Covers a path with a read-only copy of itself, and returns the key of that copy.
fn fence(path: &Path) -> Result<String> {
    let place = open_source(None, path, true)?;
    let share = Share::of(path, true, true, None)?;
    rootfs::attach(share.tree.as_fd(), place.as_fd())?;
    Ok(share.key)
}

/// The guest can't make mount points in a root that is read-only on the host.
fn make_mount_points(spec: &Spec) -> Result<()> {
    let root = open_source(None, &spec.root.path, true).context("open the root filesystem")?;
    let root = Root::from(root);
    let is_on_root = |path: &ContainerPath, earlier: &[Mount]| {
        let covers = |mount: &Mount| path.is_within(mount.destination.as_str());
        !earlier.iter().any(covers)
    };
    for (index, mount) in spec.mounts.iter().enumerate() {
        if is_on_root(&mount.destination, &spec.mounts[..index]) {
            match mount.is_bind() && Path::new(&mount.source).is_file() {
                true => root.create_file(&mount.destination)?,
                false => root.create_folder(&mount.destination)?,
            };
        }
    }
    let cwd = spec.process.as_ref().map(|it| ContainerPath::new(&it.cwd));
    cwd.filter(|cwd| is_on_root(cwd, &spec.mounts))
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
