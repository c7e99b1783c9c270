//! The files that runsc serves to a container, gathered in the monitor's mount namespace.
//!
//! runsc resolves paths by name, at `start`. So the root is built at `create` by the native
//! backend's code, through descriptors, and runsc is given mounts that nobody else can see or swap.

use std::ffi::CString;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, StatxAttributes, StatxFlags};
use rustix::mount::MountFlags;

use crate::backend::confine::entering;
use crate::plan::{Plan, ProcessPlan};
use crate::store::lease;
use base::error::{Context, Error, Result, bail};
use base::fd;
use base::process::{Given, helpers};
use bundle::{ContainerPath, Mount};
use linux::enforce::cgroup::Hierarchy;
use linux::enforce::ids::Leased;
use linux::enforce::rootfs::{self, Flags, Host, Mapper, Root, Rootfs, Source, Switch, What};
use linux::host;
use sys::mount::{Attributes, set_attributes};

const ROOT: &str = "root";
/// The guest's kernel provides what is in these.
const KERNEL_FOLDERS: [&str; 3] = ["/dev", "/proc", "/sys"];

pub struct Served {
    folder: PathBuf,
    /// The host's id for the file server, which is root unless there is a lease.
    pub owner: u32,
    /// For runsc's `config.json`. No destination has a symbolic link in it.
    pub mounts: Vec<Mount>,
}

impl Served {
    /// Fails as the native backend would if the root can't be built or lacks the program.
    pub fn build(folder: PathBuf, plan: &Plan) -> Result<Self> {
        // An engine's state folder is closed to a file server that is not root.
        let folder = plan.lease.map_or(folder, lease::folder);
        let owner = plan.lease.unwrap_or(0);
        std::fs::create_dir_all(&folder).with_context(|| format!("make {}", folder.display()))?;
        // The guest can write to the launcher's folder in here.
        let limits = format!("mode=700,size=2m,nr_inodes=16k,uid={owner},gid={owner}");
        let limits = CString::new(limits).map_err(std::io::Error::from)?;
        rustix::mount::mount("tmpfs", &folder, "tmpfs", MountFlags::NOSUID, &*limits)
            .with_context(|| format!("mount a tmpfs on {}", folder.display()))?;
        let whole = plan.rootfs.as_ref();
        let rootfs = host_part(whole.context("the plan has no root filesystem")?);
        let leased = plan.lease.map(Leased::open).transpose();
        let monitor = Monitor {
            rootfs: &rootfs,
            leased: leased.map_err(Error::unenforceable)?,
            mapper: Mapper::default(),
        };
        let built = rootfs.build(Switch::Pivot, &monitor)?;
        refuse_linked_kernel_folders(&built.root)?;
        built.make_working_folder(&plan.process.cwd)?;
        find_program(&built.root, &plan.process, monitor.leased.as_ref())?;

        // The launcher does the same in the guest, but only this binds a guest that was broken into.
        let mut on_host = rootfs.read_only_paths.clone();
        on_host.retain(|path| !KERNEL_FOLDERS.iter().any(|it| path.is_within(it)));
        rootfs::make_read_only(&built.root, &on_host)?;

        let mut served = Self {
            folder,
            owner,
            mounts: Vec::new(),
        };
        served.expose(ROOT, built.root.as_fd())?;
        for (index, mount) in rootfs.mounts.iter().enumerate() {
            let added = served.add(&built.root, index, mount);
            added.with_context(|| format!("pass {} to gVisor", mount.destination))?;
        }
        Ok(served)
    }

    pub fn root(&self) -> PathBuf {
        self.folder.join(ROOT)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    /// Binds the file or folder `name` of this folder into the container.
    pub fn bind(&mut self, name: &str, destination: &str, options: &[&str]) {
        let source = self.path(name).to_string_lossy().into_owned();
        let options = format!("rbind,{}", options.join(","));
        self.push(Mount::new(destination, "bind", &source, &options));
    }

    /// Puts a file of the host among the served files, read-only.
    pub fn expose_read_only(&self, name: &str, file: &Path) -> Result<()> {
        let failed = || format!("mount {} for gVisor", file.display());
        let file = rootfs::open_source(None, file, false).with_context(failed)?;
        let tree = self.expose(name, file.as_fd())?;
        set_attributes(tree.as_fd(), true, Attributes::READ_ONLY).with_context(failed)
    }

    /// runsc orders mounts by the length of their destination, so of two at one place either could win.
    fn push(&mut self, mount: Mount) {
        self.mounts.retain(|it| it.destination != mount.destination);
        self.mounts.push(mount);
    }

    fn add(&mut self, root: &Root, index: usize, mount: &rootfs::Mount) -> Result<()> {
        // A later mount may have hidden this one.
        let Some(top) = root.find(&mount.destination)? else {
            return Ok(());
        };
        let seen = rustix::fs::statx(&top, c"", AtFlags::EMPTY_PATH, StatxFlags::BASIC_STATS)?;
        if !seen.stx_attributes.contains(StatxAttributes::MOUNT_ROOT) {
            return Ok(());
        }
        let destination = place_in(root, &top)?;
        let attributes = mount.flags.to_attributes().set | mount.recursive.set;
        let mut options = Vec::new();
        options.extend((attributes & libc::MOUNT_ATTR_RDONLY != 0).then_some("ro"));
        options.extend((attributes & libc::MOUNT_ATTR_NOEXEC != 0).then_some("noexec"));
        match &mount.what {
            // The guest's own tmpfs is faster. The host's has worked out the owner, mode and size.
            What::Filesystem { copy_up: false, .. } => {
                let filesystem = rustix::fs::fstatvfs(&top)?;
                let mode = seen.stx_mode & 0o7777;
                let uid = seen.stx_uid.saturating_sub(self.owner);
                let gid = seen.stx_gid.saturating_sub(self.owner);
                let mut own = format!("mode={mode:o},uid={uid},gid={gid}");
                // gVisor's default would be half of the memory limit, where Linux's is half of the host's memory.
                let size = Some(filesystem.f_blocks * filesystem.f_frsize).filter(|&size| size > 0);
                own += &format!(",size={}", size.unwrap_or(1 << 50));
                options.push(&own);
                self.push(Mount::of("tmpfs", destination.as_str(), &options.join(",")));
            }
            _ => {
                self.expose(&index.to_string(), top.as_fd())?;
                self.bind(&index.to_string(), destination.as_str(), &options);
            }
        }
        Ok(())
    }

    fn expose(&self, name: &str, source: BorrowedFd) -> Result<OwnedFd> {
        let expose = || -> Result<OwnedFd> {
            let served = Root::at(&self.folder)?.leased((self.owner > 0).then_some(self.owner));
            let name = ContainerPath::new(name);
            let target = match fd::kind(source)?.is_dir() {
                true => served.create_folder(&name)?,
                false => served.create_file(&name)?,
            };
            let tree = rootfs::clone_tree(source, true)?;
            rootfs::attach(tree.as_fd(), target.as_fd())?;
            Ok(tree)
        };
        expose().with_context(|| format!("mount {}", self.path(name).display()))
    }
}

/// The binds and tmpfs mounts. The guest's kernel provides the other filesystems and the devices.
fn host_part(rootfs: &Rootfs) -> Rootfs {
    let is_on_host = |mount: &&rootfs::Mount| match &mount.what {
        What::Bind { .. } => true,
        What::Filesystem { kind, .. } => kind == "tmpfs",
        What::Cgroups { .. } => false,
    };
    let mut mounts: Vec<_> = rootfs.mounts.iter().filter(is_on_host).cloned().collect();
    // The launcher's mount point goes there, and must not be left in the image.
    if !mounts.iter().any(|mount| mount.destination == *"/dev") {
        let what = What::Filesystem {
            kind: "tmpfs".into(),
            source: "tmpfs".into(),
            data: "mode=755".into(),
            copy_up: false,
        };
        let dev = rootfs::Mount {
            destination: ContainerPath::new("/dev"),
            what,
            flags: Flags::default(),
            recursive: Flags::default(),
            propagation: Vec::new(),
        };
        mounts.insert(0, dev);
    }
    Rootfs {
        mounts,
        devices: None,
        propagation: None,
        ..rootfs.clone()
    }
}

/// Through a link, the image could choose where these go, and so what gets masked and what
/// the launcher's path leads to.
fn refuse_linked_kernel_folders(root: &Root) -> Result<()> {
    let is_link = |path: &&str| rustix::fs::readlinkat(root, &path[1..], Vec::new()).is_ok();
    match KERNEL_FOLDERS.into_iter().find(is_link) {
        Some(path) => bail!("{path} must be mounted on ordinary directory, not a link"),
        None => Ok(()),
    }
}

/// Where `file` is in the container, with the image's links followed.
fn place_in(root: &Root, file: &OwnedFd) -> Result<ContainerPath> {
    let path = |it: BorrowedFd| std::fs::read_link(fd::path(it));
    let (top, file) = (path(root.as_fd())?, path(file.as_fd())?);
    let inside = file.strip_prefix(top).ok().and_then(Path::to_str);
    let inside = inside.context("its real path is not UTF-8, or lies outside the root")?;
    Ok(ContainerPath::new(inside))
}

/// Engines expect a missing program to fail `create`. This looks for it as its user will.
fn find_program(root: &Root, process: &ProcessPlan, leased: Option<&Leased>) -> Result<()> {
    if process.program.args[0].as_bytes().starts_with(b"/proc/") {
        return Ok(());
    }
    helpers::ERRAND.call(Given::default(), || {
        rustix::process::fchdir(root)?;
        rustix::process::chroot(".")?;
        leased.map_or(Ok(()), Leased::enter)?;
        root.enter(&process.cwd)
            .with_context(|| entering(&process.cwd))?;
        process.credentials.assume(host::is_rootless())?;
        process.program.find().map(drop)
    })
}

/// The monitor is root on the host, so there is nothing that it has to ask for.
struct Monitor<'a> {
    rootfs: &'a Rootfs,
    leased: Option<Leased>,
    mapper: Mapper,
}

impl Host for Monitor<'_> {
    fn open(&self, _: Source) -> Result<OwnedFd> {
        bail!("permission denied")
    }

    fn idmap(&self, index: usize, tree: BorrowedFd) -> Result<()> {
        let (source, idmap) = rootfs::idmapped(self.rootfs, index)?;
        self.mapper
            .apply(idmap, source, tree, self.leased.as_ref().map(AsFd::as_fd))
    }

    fn leased(&self) -> Option<&Leased> {
        self.leased.as_ref()
    }

    fn cgroups(&self) -> Result<&[Hierarchy]> {
        Ok(&[])
    }
}
