//! Turns the bare initramfs into a system that can run containers.

use std::ffi::CStr;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::mount::{MountFlags, mount, mount_bind, mount_move, mount_remount};
use rustix::process::{Resource, Rlimit, chdir, chroot, setrlimit};

use base::error::{Context, Result, unless};
use base::input::list;
use base::link::greeting;
use linux::network::native::raise_loopback;
use runtime::backend::protocol::{EXPORT_TAG, PORT_NAME, SHARED};

const FILESYSTEMS: [(&str, &str, &CStr); 4] = [
    ("proc", "/proc", c""),
    ("sysfs", "/sys", c""),
    ("tmpfs", "/run", c"mode=755"),
    ("cgroup2", "/sys/fs/cgroup", c""),
];

const GENERATIONAL_LRU: &str = "/sys/kernel/mm/lru_gen/enabled";

/// Prepares the system, and returns the link to the host.
pub fn boot() -> Result<File> {
    leave_initramfs().context("make the root a mount of its own")?;
    mount("devtmpfs", "/dev", "devtmpfs", MountFlags::NOSUID, None).context("mount /dev")?;
    for (kind, target, options) in FILESYSTEMS {
        let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
        mount(kind, target, kind, flags, options).with_context(|| format!("mount {target}"))?;
    }
    load_modules(|name| name.contains("virtio_mmio"))?;
    let link = connect()?;
    mount(EXPORT_TAG, SHARED, "virtiofs", MountFlags::NODEV, None)
        .context("mount the host's export")?;
    // With the multi-generational LRU, a workload at its memory limit can reread its own code for minutes before it is
    // killed. A kernel that was built without it has no such file.
    let setting = File::options().write(true).open(GENERATIONAL_LRU);
    let written = setting.and_then(|mut it| it.write_all(b"n"));
    unless(&[libc::ENOENT], written).context("choose how memory is reclaimed")?;
    raise_loopback()?;
    // What a container inherits when its bundle sets no limit, as under an engine's daemon.
    let [current, maximum] = [Some(1 << 20); 2];
    setrlimit(Resource::Nofile, Rlimit { current, maximum })
        .context("raise the limit on open files")?;
    Ok(link)
}

/// Loading takes time, which a container with no network is spared.
pub fn load_network_drivers() -> Result<()> {
    load_modules(|name| !name.contains("virtio_mmio"))
}

/// `pivot_root` refuses to move the kernel's initial root, so a bind of it takes its place. That is
/// read-only, which puts this binary out of a container's reach.
fn leave_initramfs() -> rustix::io::Result<()> {
    mount_bind("/", "/run")?;
    chdir("/run")?;
    mount_move(".", "/")?;
    chroot(".")?;
    chdir("/")?;
    mount_remount("/", MountFlags::BIND | MountFlags::RDONLY, "")
}

/// The image numbers its modules in the order of loading.
fn load_modules(wanted: impl Fn(&str) -> bool) -> Result<()> {
    let mut modules = list("/modules").context("list /modules")?;
    modules.sort();
    modules.retain(|path| path.to_str().is_some_and(&wanted));
    for path in modules {
        let load =
            || -> Result<()> { Ok(rustix::system::finit_module(File::open(&path)?, c"", 0)?) };
        load().with_context(|| format!("load {}", path.display()))?;
    }
    Ok(())
}

fn connect() -> Result<File> {
    let mut link = open_port()?;
    // The write waits until the host's end is connected. A read before that would see the end.
    link.write_all(&greeting::ours())
        .context("greet the host")?;
    let mut theirs = greeting::Greeting::default();
    link.read_exact(&mut theirs)
        .context("read the host's greeting")?;
    greeting::check(theirs, "the host")?;
    Ok(link)
}

/// The driver adds the port some time after it is loaded. The host gives up if it never does.
fn open_port() -> Result<File> {
    let is_ours = |port: &PathBuf| {
        fs::read_to_string(port.join("name")).is_ok_and(|name| name.trim_end() == PORT_NAME)
    };
    loop {
        let ports = list("/sys/class/virtio-ports").context("list the serial ports")?;
        let port = ports.into_iter().find(is_ours);
        if let Some(name) = port.as_deref().and_then(Path::file_name) {
            let device = Path::new("/dev").join(name);
            let link = File::options().read(true).write(true).open(device);
            return link.context("open the link");
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}
