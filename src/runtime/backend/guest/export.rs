//! The one folder that a guest sees of the host.
//!
//! ```text
//! volumes/KEY              a root, or a folder or a file that containers bind
//! containers/ID/KEY        an empty file: that container uses it
//! ```
//!
//! On the host these are only mount points. The mounts are in the file server's namespace, so they go when it does,
//! and removing a mount point removes its mount. The export itself is read-only to the file server, so every name in
//! it is ours.

use std::cell::LazyCell;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{FileType, StatVfsMountFlags};

use super::fences::{self, Fences};
use crate::backend::protocol::SHARED;
use crate::plan;
use crate::store::Container;
use base::error::{Context, Error, Result, ensure, unless};
use base::input::list;
use base::process::{Given, Running, helpers};
use base::{fd, log};
use bundle::{ContainerPath, DEFAULT_DEVICES, Mount, NamespaceKind, Spec};
use linux::enforce::ids::Leased;
use linux::enforce::mount_table::{self, Entry};
use linux::enforce::namespaces::{self, Handle};
use linux::enforce::rootfs::{self, Mapper, Root, clone_tree, open_source};
use linux::host;
use sys::mount::{Attributes, set_attributes};

const FOLDER: &str = "export";
const CONTAINERS: &str = "containers";
const VOLUMES: &str = "volumes";

/// How a guest sees the export.
#[derive(Clone, Copy, PartialEq)]
pub enum View {
    /// Through virtio-fs, which carries only folders and regular files.
    Virtiofs,
    /// As gVisor's root, where gVisor trusts what it has cached.
    Cached,
    /// The same, beneath a layer in the guest that takes all changes.
    Lower,
    /// As a mount in that root, where gVisor sees the host's changes at once.
    Shared,
}

impl View {
    fn in_guest(self, key: &str) -> PathBuf {
        let top = if matches!(self, Self::Cached | Self::Lower) {
            "/"
        } else {
            SHARED
        };
        [top, VOLUMES, key].iter().collect()
    }

    fn in_server(self, key: &str) -> ContainerPath {
        let top = if self == Self::Shared { SHARED } else { "" };
        ContainerPath::new(&format!("{top}/{VOLUMES}/{key}"))
    }
}

/// The root and the mount namespace of the process that serves an export.
pub struct FileServer {
    pub(super) top: Root,
    pub(super) mounts: Handle,
}

impl FileServer {
    pub fn of(process: &Running) -> Result<Self> {
        process.inspect(|| {
            Ok(Self {
                top: Root::at(format!("/proc/{}/root", process.pid).as_ref())?,
                mounts: Handle::of(process.pid, NamespaceKind::Mount)?,
            })
        })
    }
}

/// Holds the export's lock.
pub struct Export {
    path: PathBuf,
    lock: File,
}

/// A detached copy of a host's mount, on its way into the export.
struct Share {
    tree: OwnedFd,
    view: View,
    is_read_only: bool,
    /// Equal for two binds of the same thing. The guest must see those as one, or a socket, a lock or a mapping in a
    /// pod's volume would not be shared by its containers.
    key: String,
}

impl Export {
    /// Makes it in a guest's folder, and returns its path.
    pub fn make(guest: &Path) -> Result<PathBuf> {
        let path = guest.join(FOLDER);
        let folders = [path.clone(), path.join(CONTAINERS), path.join(VOLUMES)];
        let made = folders.iter().try_for_each(fs::create_dir);
        made.context("make the export").map(|()| path)
    }

    /// `None` if the guest has none.
    pub fn lock(guest: &Path) -> Result<Option<Self>> {
        let path = guest.join(FOLDER);
        let Some(lock) = unless(&[libc::ENOENT], File::open(&path)).context("open the export")?
        else {
            return Ok(None);
        };
        rustix::fs::flock(&lock, rustix::fs::FlockOperation::LockExclusive)
            .context("lock the export")?;
        Ok(Some(Self { path, lock }))
    }

    /// Shares the root and the binds of `spec`, and changes it to name them as the guest does. The caller has a mount
    /// namespace of its own.
    pub fn add(
        &self,
        container: &Container,
        spec: &mut Spec,
        [root_view, view]: [View; 2],
        server: &FileServer,
    ) -> Result<()> {
        let (record, confined) = (&container.record, &container.record.confined);
        let leased = plan::ids::lease(confined).map(Leased::open).transpose()?;
        let (mapper, table) = (
            Mapper::default(),
            LazyCell::new(|| mount_table::read("self")),
        );
        if spec.root.readonly {
            make_mount_points(spec)?;
        }
        let path = &spec.root.path;
        let root = Share::of_root(spec, root_view, leased.as_ref());
        let mut shares =
            vec![root.with_context(|| format!("share the root filesystem {}", path.display()))?];
        spec.root.path = root_view.in_guest(&shares[0].key);

        fences::widen_read_only(spec);
        let asked = &spec.clone();
        let mut share_bind = |index: usize, mount: &Mount| -> Result<PathBuf> {
            let source = Path::new(&mount.source);
            let opened = open_source(None, source, true)?;
            if let Some(device) = own_device(&opened)? {
                return Ok(device.into());
            }
            let mut share = Share::of(&opened, mount, view)?;
            if let Some(idmap) = plan::ids::of_bind(confined, index) {
                let users = leased.as_ref().map(AsFd::as_fd);
                mapper.apply(&idmap, source, share.tree.as_fd(), users)?;
                share.set_apart(format!("{:?}", idmap.ids));
            }
            let fences = Fences::of_bind(asked, index, !record.is_member());
            if share.fence(&opened, &fences)? {
                share.set_apart(&fences);
            }
            if mount.has_option("rbind") {
                share.set_apart_by_mounts(&opened, table.as_ref().map_err(Error::clone)?)?;
            }
            self.warn_if_apart(&share, mount)?;
            let in_guest = view.in_guest(&share.key);
            shares.push(share);
            Ok(in_guest)
        };
        spec.mounts.clear();
        for (index, mut mount) in asked.mounts.iter().cloned().enumerate() {
            if mount.is_bind() && fences::is_masked(asked, &mount.destination) {
                continue;
            }
            if mount.is_bind() {
                let failed = || format!("mount {} at {}", mount.source, mount.destination);
                let in_guest = share_bind(index, &mount).with_context(failed)?;
                mount.source = in_guest.to_string_lossy().into();
            }
            spec.mounts.push(mount);
        }
        self.place(&record.id, &shares, server)
    }

    /// Two shares of one folder are two filesystems to the guest.
    fn warn_if_apart(&self, share: &Share, mount: &Mount) -> Result<()> {
        let file = |key: &str| Some(key.split_once('+')?.0.to_owned());
        let is_other = |path: &PathBuf| {
            let key = path.file_name().unwrap_or_default().to_string_lossy();
            key != share.key && file(&key) == file(&share.key)
        };
        if !share.is_read_only && list(self.path.join(VOLUMES))?.iter().any(is_other) {
            log::warn(format_args!(
                "another container of its guest mounts {} in another way, so the two share no lock, socket or FIFO there",
                mount.source
            ));
        }
        Ok(())
    }

    /// Mounts can only be made from inside their namespace, so a child goes there.
    fn place(&self, id: &str, shares: &[Share], server: &FileServer) -> Result<()> {
        let home = self.path.join(CONTAINERS).join(id);
        fs::create_dir(&home).context("add the container to the export")?;
        let FileServer { top, mounts } = server;
        ensure!(
            fd::is_same(top, &self.lock)?,
            "the file server's root is not the export"
        );
        let make_point = |share: &Share| -> Result<()> {
            File::create(home.join(&share.key))?;
            let point = self.path.join(VOLUMES).join(&share.key);
            let made = match fd::kind(&share.tree)?.is_dir() {
                true => fs::create_dir(point),
                false => File::create_new(point).map(drop),
            };
            unless(&[libc::EEXIST], made).map(drop)
        };
        shares
            .iter()
            .try_for_each(make_point)
            .context("add a share to the export")?;
        helpers::ERRAND.call(Given::default(), || {
            namespaces::join(std::slice::from_ref(mounts))?;
            for share in shares {
                let point = top.open(&share.view.in_server(&share.key))?;
                if !fd::is_mount(&point, "")? {
                    rootfs::attach(share.tree.as_fd(), point.as_fd()).context("mount a share")?;
                } else if !share.is_read_only {
                    // A reader came first, which only the guest keeps from writing now.
                    let writable = Attributes::flags(0, libc::MOUNT_ATTR_RDONLY);
                    set_attributes(point.as_fd(), false, writable)
                        .context("make a share writable")?;
                }
            }
            Ok(())
        })
    }

    /// Takes back a container's shares, except those that another container uses.
    pub fn remove(&self, id: &str) -> Result<()> {
        let remove = || -> Result<()> {
            unless(
                &[libc::ENOENT],
                fs::remove_dir_all(self.path.join(CONTAINERS).join(id)),
            )?;
            let others = list(self.path.join(CONTAINERS))?;
            for volume in list(self.path.join(VOLUMES))? {
                let key = volume.file_name().unwrap_or_default();
                match others.iter().any(|home| home.join(key).exists()) {
                    true => {}
                    false if volume.is_dir() => fs::remove_dir(volume)?,
                    false => fs::remove_file(volume)?,
                }
            }
            Ok(())
        };
        remove().context("remove the container from the export")
    }
}

impl Share {
    /// A guest may remember a name for ever, so no root gets one that another has had.
    fn of_root(spec: &Spec, view: View, lease: Option<&Leased>) -> Result<Self> {
        let source = open_source(None, &spec.root.path, true)?;
        let tree = match lease {
            Some(lease) => rootfs::leased_root(source.as_fd(), &spec.root.path, lease)?,
            None => clone_tree(source.as_fd(), true)?,
        };
        let key = format!("root-{:x}", u64::from_ne_bytes(host::random()?));
        let mut share = Self::new(tree, view, spec.root.readonly || view == View::Lower, key)?;
        share.fence(&source, &Fences::of_root(spec))?;
        Ok(share)
    }

    fn of(source: &OwnedFd, mount: &Mount, view: View) -> Result<Self> {
        let stat = rustix::fs::fstat(source)?;
        let kind = FileType::from_raw_mode(stat.st_mode);
        ensure!(
            view != View::Virtiofs || kind.is_dir() || kind.is_file(),
            "only a folder or a regular file can be shared with a microVM"
        );
        let is_recursive = mount.has_option("rbind");
        let flags = rustix::fs::fstatvfs(source)?.f_flag;
        let is_never_written = flags.contains(StatVfsMountFlags::RDONLY);
        let [recursive, never_written] = [is_recursive, is_never_written].map(u8::from);
        let key = format!("{}-{}+{recursive}{never_written}", stat.st_dev, stat.st_ino);
        let tree = clone_tree(source.as_fd(), is_recursive)?;
        Self::new(tree, view, is_never_written || mount.is_read_only(), key)
    }

    /// The guest's own `ro` binds only an honest guest, so it is applied in the host's kernel.
    fn new(tree: OwnedFd, view: View, is_read_only: bool, key: String) -> Result<Self> {
        let mut change = Attributes::flags(libc::MOUNT_ATTR_NODEV | libc::MOUNT_ATTR_NOSUID, 0);
        if is_read_only {
            change.set |= libc::MOUNT_ATTR_RDONLY;
        }
        // A mount that propagated in later would not be read-only.
        change.propagation = libc::MS_PRIVATE;
        set_attributes(tree.as_fd(), true, change)?;
        Ok(Self {
            tree,
            view,
            is_read_only,
            key,
        })
    }

    /// Returns whether there was anything to fence.
    fn fence(&mut self, source: &OwnedFd, fences: &Fences) -> Result<bool> {
        let fenced = fences.apply(&self.tree, source)?;
        Ok(fenced.map(|tree| self.tree = tree).is_some())
    }

    /// Two paths to one folder may have different mounts beneath them.
    fn set_apart_by_mounts(&mut self, source: &OwnedFd, table: &[Entry]) -> Result<()> {
        let top = fs::read_link(fd::path(source))?;
        let beneath = table.iter().filter(|it| it.point != top).filter_map(|it| {
            Some((
                it.point.strip_prefix(&top).ok()?,
                &it.device,
                &it.root,
                it.has("ro"),
            ))
        });
        let beneath = Vec::from_iter(beneath);
        if !beneath.is_empty() {
            // A writer that came after a reader would find them read-only.
            self.set_apart((beneath, self.is_read_only));
        }
        Ok(())
    }

    fn set_apart(&mut self, difference: impl Hash) {
        let mut hasher = DefaultHasher::new();
        difference.hash(&mut hasher);
        self.key += &format!("-{:x}", hasher.finish());
    }
}

/// The guest's own device, if a bind's source is one that every container has.
fn own_device(source: &OwnedFd) -> Result<Option<&'static str>> {
    let stat = rustix::fs::fstat(source)?;
    let is_device = FileType::from_raw_mode(stat.st_mode).is_char_device();
    let is_it =
        |&(_, major, minor): &_| is_device && stat.st_rdev == rustix::fs::makedev(major, minor);
    Ok(DEFAULT_DEVICES
        .into_iter()
        .find(is_it)
        .map(|(path, ..)| path))
}

/// The guest can't make mount points in a root that is read-only on the host.
fn make_mount_points(spec: &Spec) -> Result<()> {
    let root = open_source(None, &spec.root.path, true).context("open the root filesystem")?;
    let root = Root::from(root);
    let is_on_root = |path: &ContainerPath, earlier: &[Mount]| {
        let covers = |mount: &Mount| path.is_within(mount.destination.as_str());
        !earlier.iter().any(covers)
    };
    for path in fences::KERNEL_FOLDERS {
        root.create_real_folder(&ContainerPath::new(path))?;
    }
    for (index, mount) in spec.mounts.iter().enumerate() {
        if is_on_root(&mount.destination, &spec.mounts[..index]) {
            match mount.is_bind() && !Path::new(&mount.source).is_dir() {
                true => root.create_file(&mount.destination)?,
                false => root.create_folder(&mount.destination)?,
            };
        }
    }
    let cwd = spec.process.as_ref().map(|it| ContainerPath::new(&it.cwd));
    cwd.filter(|cwd| is_on_root(cwd, &spec.mounts))
        .map_or(Ok(()), |cwd| root.create_folder(&cwd).map(drop))
}
