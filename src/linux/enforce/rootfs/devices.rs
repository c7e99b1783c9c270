//! The device nodes and links in `/dev`.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{self, AtFlags, Dev, FileType, Mode};
use rustix::io::Errno;

use super::{Root, bind, open_source};
use base::error::{Context, Result, ensure};
use base::fd;
use bundle::ContainerPath;

const LINKS: [(&str, &str); 5] = [
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
    ("ptmx", "pts/ptmx"),
];

#[derive(Clone, Debug)]
pub struct Node {
    pub path: ContainerPath,
    pub kind: FileType,
    pub device: Dev,
    pub mode: Mode,
    pub uid: u32,
    pub gid: u32,
}

pub fn populate(root: &Root, nodes: &[Node]) -> Result<()> {
    let dev = root.create_folder(&ContainerPath::new("/dev"))?;
    root.making_in(&dev, || fill(root, &dev, nodes))
}

fn fill(root: &Root, dev: &OwnedFd, nodes: &[Node]) -> Result<()> {
    for node in nodes {
        let (parent, name) = node.path.split().context("a device can't be the root")?;
        create(root, root.create_folder(&parent)?.as_fd(), name, node)
            .with_context(|| format!("make the device {}", node.path))?;
    }
    let core = Some(("core", "/proc/kcore")).filter(|(_, target)| Path::new(target).exists());
    for (name, target) in LINKS.into_iter().chain(core) {
        let link = || fs::symlinkat(target, dev, name);
        match link() {
            // A node of that name would lead to the host's terminals.
            Err(Errno::EXIST) if name == "ptmx" => match fs::readlinkat(dev, name, Vec::new()) {
                Ok(present) if present.as_bytes() == target.as_bytes() => Ok(()),
                _ => fs::unlinkat(dev, name, AtFlags::empty()).and_then(|()| link()),
            },
            Err(Errno::EXIST) => Ok(()),
            result => result,
        }
        .with_context(|| format!("make the link /dev/{name}"))?;
    }
    Ok(())
}

fn create(root: &Root, folder: BorrowedFd, name: &str, node: &Node) -> Result<()> {
    match fs::mknodat(folder, name, node.kind, node.mode, node.device) {
        Ok(()) if (node.uid, node.gid) == (0, 0) => Ok(()),
        Ok(()) => super::chown(folder, name, node.uid, node.gid),
        Err(Errno::EXIST) if is_node(root.open(&node.path)?.as_fd(), node)? => Ok(()),
        // A mount of the bundle's takes the place of a device.
        Err(Errno::EXIST) if fd::is_mount(folder, name)? => Ok(()),
        // A user namespace can't make devices, and the image's file is not the device.
        Err(Errno::PERM | Errno::EXIST) => bind_from_host(root, node),
        Err(errno) => Err(errno.into()),
    }
}

fn bind_from_host(root: &Root, node: &Node) -> Result<()> {
    let is_block = node.kind == FileType::BlockDevice;
    let class = if is_block { "block" } else { "char" };
    let (major, minor) = (fs::major(node.device), fs::minor(node.device));
    let by_number = format!("/dev/{class}/{major}:{minor}");
    let source = open_source(None, Path::new(node.path.as_str()), false)
        .or_else(|_| open_source(None, Path::new(&by_number), false))
        .context("open it on the host")?;
    let is_same = is_node(source.as_fd(), node)?;
    ensure!(is_same, "the host's file of that name is another device");
    Ok(bind(source.as_fd(), root.create_file(&node.path)?.as_fd())?)
}

fn is_node(file: BorrowedFd, node: &Node) -> Result<bool> {
    let stat = fs::fstat(file)?;
    Ok(FileType::from_raw_mode(stat.st_mode) == node.kind && stat.st_rdev == node.device)
}
