//! Builds a container's filesystem inside gVisor, with `mount(2)` and paths, since gVisor has none of the newer calls.
//!
//! The session takes the container's root for its own and keeps its working folder outside. An absolute path then
//! can't leave the root, whatever links the image has, and a relative one names a share. `/proc` would offer a way
//! out, and is mounted last, by the first process.

use std::fmt::Display;
use std::fs::{self, File};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use nix::sched::{CloneFlags, setns, unshare};
use nix::unistd::Pid;
use rustix::fs::{Mode, StatVfsMountFlags, makedev};
use rustix::mount::{MountFlags, UnmountFlags, mount_bind, mount_remount, unmount};
use rustix::path::Arg;
use rustix::process::{chdir, chroot, fchdir, pivot_root};

use super::cgroup::{self, Cgroup};
use base::error::{Context, Result, ensure, unless};
use base::fd;
use bundle::{ContainerPath, NamespaceKind, Spec};
use linux::enforce::rootfs::{self, Flags, Mount, Root, What};
use runtime::plan::Plan;

type Warn<'a> = &'a dyn Fn(String) -> Result<()>;

const ABSENT: [i32; 2] = [libc::ENOENT, libc::ENOTDIR];
/// The options of Linux's tmpfs that only tune it, and that gVisor's rejects.
const TMPFS_TUNING: [&str; 7] = [
    "nr_inodes",
    "nr_blocks",
    "huge",
    "mpol",
    "inode32",
    "inode64",
    "noswap",
];

pub fn namespace_of(process: impl Display, kind: NamespaceKind) -> Result<File> {
    let path = format!("/proc/{process}/ns/{}", kind.proc_name());
    File::open(path).or_not_running(format_args!("open its {kind} namespace"))
}

/// Where the changes to one container's root are kept, if they stay in the guest. Dropping it frees them.
pub struct Layer {
    pub folder: PathBuf,
    /// What lies beneath the root.
    image: Option<PathBuf>,
}

impl Layer {
    pub fn make(layers: &Path, image: Option<PathBuf>) -> Result<Self> {
        let folder = layers.join(Pid::this().to_string());
        let layer = Self { folder, image };
        // A session that was killed may have had this pid.
        unless(&[libc::ENOENT], fs::remove_dir_all(&layer.folder))
            .context("remove an old layer")?;
        let made = ["upper", "work"].map(|it| layer.folder.join(it));
        let made = made.iter().try_for_each(fs::create_dir_all);
        made.context("make the root's own layer").map(|()| layer)
    }

    fn cover(&self, root: &Path) -> Result<()> {
        let (below, upper) = (root.metadata()?, self.folder.join("upper"));
        std::os::unix::fs::chown(&upper, Some(below.uid()), Some(below.gid()))?;
        fs::set_permissions(upper, below.permissions())?;
        let lower = std::env::join_paths([root].into_iter().chain(self.image.as_deref()));
        let (lower, layer) = (
            lower.ok().context("a layer has a colon in its name")?,
            self.folder.display(),
        );
        let lower = lower.display();
        let layers = format!("lowerdir={lower},upperdir={layer}/upper,workdir={layer}/work");
        mount("overlay", root, MountFlags::empty(), &layers)
    }
}

impl Drop for Layer {
    fn drop(&mut self) {
        // What is left goes with the guest.
        let _ = fs::remove_dir_all(&self.folder);
    }
}

/// Returns a mount namespace that holds nothing but the container's root. The caller stays in its own.
pub fn build(plan: &Plan, layer: Option<&Layer>, cgroup: Cgroup, warn: Warn) -> Result<File> {
    let home = namespace_of("self", NamespaceKind::Mount)?;
    unshare(CloneFlags::CLONE_NEWNS).context("create a mount namespace")?;
    let made = namespace_of("self", NamespaceKind::Mount)?;
    let umask = rustix::process::umask(Mode::empty());
    let entered = enter(plan, layer, cgroup, warn);
    rustix::process::umask(umask);
    setns(home, CloneFlags::CLONE_NEWNS).context("return to the init's mounts")?;
    entered.map(|()| made)
}

fn enter(plan: &Plan, layer: Option<&Layer>, cgroup: Cgroup, warn: Warn) -> Result<()> {
    let rootfs = plan
        .rootfs
        .as_ref()
        .context("the plan has no root filesystem")?;
    let top = &rootfs.path;
    let mounted = layer.map_or_else(|| Ok(mount_bind(top, top)?), |it| it.cover(top));
    mounted.context("mount the root filesystem")?;
    let outside = File::open("/")?;
    fchdir(&outside)
        .and_then(|()| chroot(top))
        .context("enter the root filesystem")?;
    let mut builder = Builder {
        root: Root::own()?,
        cgroup,
        read_only: Vec::new(),
    };
    // Through a link, the image could choose where these go, and so what gets masked.
    for path in ["/dev", "/proc", "/sys"] {
        builder.root.create_real_folder(&ContainerPath::new(path))?;
    }
    let mounts = with_usual(&rootfs.mounts);
    if mounts.iter().any(is_over_proc) {
        mount("tmpfs", "/proc", MountFlags::empty(), "mode=755")?;
    }
    for entry in &mounts {
        match builder.mount(entry).with_context(|| entry.describe()) {
            Err(error) if error.errno() == Some(libc::ENODEV) => warn(format!(
                "{error}. gVisor lacks that filesystem, so it is passed over"
            ))?,
            mounted => mounted?,
        }
    }
    if let Some(nodes) = &rootfs.devices {
        rootfs::populate(&builder.root, nodes)?;
    }
    let made = builder.root.create_folder(&plan.process.cwd);
    made.context("make the working folder")?;
    let whole = rootfs.read_only.then(|| builder.root.as_fd());
    for top in builder.read_only.iter().map(AsFd::as_fd).chain(whole) {
        fchdir(top)
            .map_err(Into::into)
            .and_then(|()| restrict("."))
            .context("make a mount read-only")?;
    }
    fchdir(&outside)
        .and_then(|()| chroot("."))
        .context("leave the root filesystem")?;
    chdir(top)
        .and_then(|()| pivot_root(".", "proc"))
        .context("pivot_root")?;
    unmount("/proc", UnmountFlags::DETACH).context("unmount the old root")
}

/// runsc gives every container these, whatever its bundle says.
fn with_usual(asked: &[Mount]) -> Vec<Mount> {
    let mut mounts = asked.to_vec();
    for (kind, at, flags, data) in [
        ("tmpfs", "/dev", libc::MS_NOSUID, "mode=755"),
        ("devpts", "/dev/pts", libc::MS_NOEXEC, ""),
        ("sysfs", "/sys", libc::MS_RDONLY | libc::MS_NOEXEC, ""),
        (
            "cgroup",
            cgroup::MOUNT,
            libc::MS_RDONLY | libc::MS_NOEXEC,
            "",
        ),
    ] {
        if mounts.iter().any(|it| it.destination == *at) {
            continue;
        }
        let destination = ContainerPath::new(at);
        let above = mounts
            .iter()
            .rposition(|it| destination.is_within(it.destination.as_str()));
        let (kind, source, data) = (kind.into(), kind.into(), data.into());
        let mount = Mount {
            destination,
            what: What::Filesystem {
                kind,
                source,
                data,
                copy_up: false,
            },
            flags: Flags {
                set: flags,
                clear: 0,
            },
            recursive: Flags::default(),
            propagation: Vec::new(),
        };
        mounts.insert(above.map_or(0, |index| index + 1), mount);
    }
    mounts
}

/// Such a mount waits in a tmpfs until `/proc` is there.
fn is_over_proc(mount: &Mount) -> bool {
    mount.destination.is_within("/proc") && mount.destination != *"/proc"
}

struct Builder {
    root: Root,
    cgroup: Cgroup,
    /// Mounts that have to stay writable while mount points are made in them.
    read_only: Vec<OwnedFd>,
}

impl Builder {
    fn mount(&mut self, entry: &Mount) -> Result<()> {
        let (at, attributes) = (
            &entry.destination,
            entry.flags.to_attributes().set | entry.recursive.set,
        );
        let mut flags = MountFlags::empty();
        flags.set(
            MountFlags::RDONLY,
            attributes & libc::MOUNT_ATTR_RDONLY != 0,
        );
        flags.set(
            MountFlags::NOEXEC,
            attributes & libc::MOUNT_ATTR_NOEXEC != 0,
        );
        let (kind, data, copy_up) = match &entry.what {
            What::Bind { .. } => ("", "", false),
            What::Filesystem {
                kind,
                data,
                copy_up,
                ..
            } => (&**kind, &**data, *copy_up),
            What::Cgroups { .. } => ("cgroup", "", false),
        };
        rootfs::check_not_in_proc(at, kind == "proc")?;
        let covered = match &entry.what {
            What::Bind { source, .. } if !outside(source).is_dir() => self.root.create_file(at)?,
            _ => self.root.create_folder(at)?,
        };
        ensure!(
            !fd::is_same(&covered, &self.root)?,
            "mountpoint {at} is on the top of rootfs"
        );
        let place = at.as_str();
        match (&entry.what, kind) {
            (What::Bind { source, .. }, _) => bind(source, place, flags),
            (_, "proc") => Ok(()),
            (_, "devpts") => mount(kind, place, flags, "newinstance,ptmxmode=0666"),
            (_, "cgroup" | "cgroup2") => {
                mount("tmpfs", place, MountFlags::NOEXEC, "mode=755")?;
                self.read_only.push(self.root.open(at)?);
                cgroup::CONTROLLERS.into_iter().try_for_each(|controller| {
                    let place = format!("{place}/{controller}");
                    fs::create_dir(&place)?;
                    bind(&self.cgroup.folder(controller), &place, MountFlags::RDONLY)
                })
            }
            (_, "tmpfs") => {
                let options = tmpfs_options(data, rustix::fs::fstat(&covered)?.st_mode);
                let mounted = mount(kind, place, flags - MountFlags::RDONLY, &options);
                mounted.with_context(|| format!("the filesystem rejects the options {data:?}"))?;
                let top = self.root.open(at)?;
                if copy_up {
                    rootfs::copy_contents(covered.as_fd(), top.as_fd()).context("tmpcopyup")?;
                }
                self.read_only
                    .extend(flags.contains(MountFlags::RDONLY).then_some(top));
                Ok(())
            }
            _ => mount(kind, place, flags, ""),
        }
    }
}

/// A path of the init's, as seen from the working folder.
fn outside(path: &Path) -> PathBuf {
    Path::new(".").join(path.strip_prefix("/").unwrap_or(path))
}

/// The flags are set on a mount outside the root, since `place` may lead elsewhere once it is covered.
fn bind(source: &Path, place: &str, flags: MountFlags) -> Result<()> {
    let source = &outside(source);
    if flags.is_empty() {
        return Ok(mount_bind(source, place)?);
    }
    mount_bind(source, source)?;
    mount_remount(source, MountFlags::BIND | flags, c"")?;
    mount_bind(source, place)?;
    Ok(unmount(source, UnmountFlags::DETACH)?)
}

fn mount(kind: &str, place: impl Arg, flags: MountFlags, data: &str) -> Result<()> {
    Ok(data.into_with_c_str(|data| rustix::mount::mount(kind, place, kind, flags, data))?)
}

/// Unless it is told otherwise, a tmpfs has the mode of the folder that it covers, and no size of its own.
fn tmpfs_options(data: &str, covered: u32) -> String {
    let share = |percent: &str| {
        Some(rustix::system::sysinfo().totalram / 100 * percent.parse::<u64>().ok()?)
    };
    let translate = |option: &str| match option.split_once('=').unwrap_or((option, "")) {
        ("size", "0") | ("", _) => None,
        ("size", size) if size.ends_with('%') => {
            Some(format!("size={}", share(size.trim_end_matches('%'))?))
        }
        (key, _) => (!TMPFS_TUNING.contains(&key)).then(|| option.into()),
    };
    let defaults = format!("mode={:o},size={}", covered & 0o7777, 1u64 << 50);
    let all = [defaults]
        .into_iter()
        .chain(data.split(',').filter_map(translate));
    Vec::from_iter(all).join(",")
}

/// gVisor's usual `/proc` keeps a thousand names, and with them all the memory of as many dead processes.
pub fn mount_proc(place: &str) -> Result<()> {
    let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    mount("proc", place, flags, "dentry_cache_limit=0").with_context(|| format!("mount {place}"))
}

/// The first process's part, since `/proc` shows the pid namespace of whoever mounts it.
pub fn finish(spec: &Spec) -> Result<()> {
    chdir("/proc")?;
    mount_proc("/proc")?;
    for entry in spec.mounts.iter().filter(|it| it.destination != *"/proc") {
        let place = entry.destination.as_str();
        match place.strip_prefix("/proc/") {
            Some(waiting) => {
                mount_bind(waiting, place).with_context(|| format!("mount {place}"))?
            }
            None if entry.kind == "proc" => mount_proc(place)?,
            None => {}
        }
    }
    chdir("/")?;
    for path in &spec.linux.readonly_paths {
        make_read_only(path.as_str()).with_context(|| format!("make {path} read-only"))?;
    }
    for path in &spec.linux.masked_paths {
        mask(path.as_str()).with_context(|| format!("mask {path}"))?;
    }
    Ok(())
}

fn make_read_only(path: &str) -> Result<()> {
    let bound = unless(&ABSENT, rustix::mount::mount_bind_recursive(path, path))?;
    bound.map_or(Ok(()), |()| restrict(path))
}

/// Makes the mount at `path` read-only.
fn restrict(path: &str) -> Result<()> {
    let kept = rustix::fs::statvfs(path)?.f_flag;
    let mut flags = MountFlags::BIND | MountFlags::RDONLY;
    flags.set(MountFlags::NOEXEC, kept.contains(StatVfsMountFlags::NOEXEC));
    Ok(mount_remount(path, flags, c"")?)
}

fn mask(path: &str) -> Result<()> {
    match unless(&ABSENT, fs::metadata(path))? {
        None => Ok(()),
        Some(found) if found.is_dir() => Ok(rootfs::cover(path)?),
        Some(_) => {
            let null = fs::metadata("/dev/null")?;
            let is_null = null.file_type().is_char_device() && null.rdev() == makedev(1, 3);
            ensure!(is_null, "/dev/null is not the null device");
            Ok(mount_bind("/dev/null", path)?)
        }
    }
}
