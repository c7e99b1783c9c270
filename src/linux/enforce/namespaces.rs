//! Making and joining namespaces.

use std::fmt::Display;
use std::fs;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::process::Command;

use libc::NSFS_MAGIC;
use nix::errno::Errno;
use nix::sched::{CloneFlags, setns, unshare};
use nix::unistd::Pid;
use rustix::fs::{Mode, OFlags};
use rustix::process::{getegid, geteuid};

use base::error::{Context, Result, ensure};
use base::process::{Channel, Given, Running, helpers};
use bundle::{IdMapping, NamespaceKind};

/// The namespaces of one container.
#[derive(Clone, Debug, Default)]
pub struct Namespaces {
    pub new: Vec<NamespaceKind>,
    pub joined: Vec<(NamespaceKind, PathBuf)>,
    /// The inode that a joined namespace had when the policy judged it.
    pub expected_inodes: Vec<(NamespaceKind, u64)>,
    /// The user namespace's mappings, whether it is new or joined.
    pub ids: IdMaps,
    /// What to write to `timens_offsets`.
    pub time_offsets: String,
}

impl Namespaces {
    pub fn creates(&self, kind: NamespaceKind) -> bool {
        self.new.contains(&kind)
    }

    pub fn joins(&self, kind: NamespaceKind) -> bool {
        self.joined.iter().any(|(joined, _)| *joined == kind)
    }

    pub fn has(&self, kind: NamespaceKind) -> bool {
        self.creates(kind) || self.joins(kind)
    }

    /// Opens those of `kinds` that are to be joined. A path such as `/proc/PID/ns/net` can come to mean another.
    pub fn open_joined(&self, kinds: &[NamespaceKind]) -> Result<Vec<Handle>> {
        let open = |(kind, path): &(NamespaceKind, PathBuf)| {
            let handle = Handle::open(*kind, path)?;
            if let Some((_, inode)) = self.expected_inodes.iter().find(|(known, _)| known == kind) {
                let is_same = handle.inode()? == *inode;
                let path = path.display();
                ensure!(is_same, "the {kind} namespace {path} has been replaced");
            }
            Ok(handle)
        };
        let wanted = self.joined.iter().filter(|(kind, _)| kinds.contains(kind));
        wanted.map(open).collect()
    }

    /// Makes those of `kinds` that are to be new. Pid and time namespaces hold only later children.
    pub fn unshare(&self, kinds: &[NamespaceKind]) -> Result<()> {
        let new = kinds.iter().copied().filter(|&kind| self.creates(kind));
        let flags = CloneFlags::from_iter(new.map(flag));
        if flags.is_empty() {
            return Ok(());
        }
        unshare(flags).with_context(|| format!("create namespaces ({flags:?})"))
    }
}

fn flag(kind: NamespaceKind) -> CloneFlags {
    match kind {
        NamespaceKind::User => CloneFlags::CLONE_NEWUSER,
        NamespaceKind::Mount => CloneFlags::CLONE_NEWNS,
        NamespaceKind::Pid => CloneFlags::CLONE_NEWPID,
        NamespaceKind::Network => CloneFlags::CLONE_NEWNET,
        NamespaceKind::Ipc => CloneFlags::CLONE_NEWIPC,
        NamespaceKind::Uts => CloneFlags::CLONE_NEWUTS,
        NamespaceKind::Cgroup => CloneFlags::CLONE_NEWCGROUP,
        NamespaceKind::Time => CloneFlags::from_bits_retain(libc::CLONE_NEWTIME),
    }
}

/// An open namespace. Holding it keeps the one that was checked from being swapped for another.
#[derive(Debug)]
pub struct Handle {
    pub kind: NamespaceKind,
    file: OwnedFd,
}

impl Handle {
    pub fn open(kind: NamespaceKind, path: &Path) -> Result<Self> {
        let failed = || format!("open the {kind} namespace {}", path.display());
        let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
        let file = rustix::fs::open(path, flags, Mode::empty()).with_context(failed)?;
        let is_namespace = rustix::fs::fstatfs(&file).with_context(failed)?.f_type == NSFS_MAGIC;
        ensure!(is_namespace, "{}: it is not a namespace", failed());
        Ok(Self { kind, file })
    }

    /// One that another process of Stockade's has opened.
    pub fn adopt(kind: NamespaceKind, file: OwnedFd) -> Self {
        Self { kind, file }
    }

    pub fn of(pid: Pid, kind: NamespaceKind) -> Result<Self> {
        Self::open(kind, path_of(pid, kind).as_ref())
    }

    /// The number that identifies the namespace on this host.
    pub fn inode(&self) -> Result<u64> {
        let stat = rustix::fs::fstat(&self.file).context("examine a namespace")?;
        Ok(stat.st_ino)
    }

    /// The kernel checks that the namespace is of the expected kind.
    fn enter(&self) -> Result<(), Errno> {
        setns(&self.file, flag(self.kind))
    }

    /// Calls `make` inside the namespace, and comes back. A socket stays where it was made.
    pub fn visit<T>(&self, make: impl FnOnce() -> Result<T>) -> Result<T> {
        let home = Self::of(Pid::this(), self.kind)?;
        join(std::slice::from_ref(self))?;
        let made = make();
        join(&[home]).and(made)
    }
}

impl AsFd for Handle {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

/// The inode of a process's namespace. `process` is a pid, or `self`.
pub fn inode_of(process: impl Display, kind: NamespaceKind) -> Option<u64> {
    let stat = rustix::fs::stat(path_of(process, kind));
    stat.ok().map(|stat| stat.st_ino)
}

fn path_of(process: impl Display, kind: NamespaceKind) -> String {
    format!("/proc/{process}/ns/{}", kind.proc_name())
}

/// A process that is in that namespace.
pub fn user_of(kind: NamespaceKind, inode: u64) -> Result<Option<Pid>> {
    let processes = base::input::list("/proc").context("list /proc")?;
    let names = processes.iter().filter_map(|it| it.file_name()?.to_str());
    let has_thread_in_it = |pid: &i32| {
        let threads = base::input::list(format!("/proc/{pid}/task")).unwrap_or_default();
        let mut ids = threads.iter().filter_map(|it| it.file_name()?.to_str());
        ids.any(|id| inode_of(id, kind) == Some(inode))
    };
    let is_in_it = |pid: &i32| match rustix::fs::stat(path_of(pid, kind)) {
        Ok(stat) => stat.st_ino == inode,
        // A process whose first thread has ended shows no namespace, while its other threads run on.
        Err(errno) => errno == rustix::io::Errno::NOENT && has_thread_in_it(pid),
    };
    let is_user = |pid: &i32| is_in_it(pid) && !is_port_helper(*pid);
    Ok(names.flat_map(str::parse).find(is_user).map(Pid::from_raw))
}

/// podman starts this in a container's network before it calls the runtime. It only dials the container. No
/// confined workload can pose as it, since none is in the runtime's pid namespace.
fn is_port_helper(pid: i32) -> bool {
    inode_of(pid, NamespaceKind::Pid) == inode_of("self", NamespaceKind::Pid)
        && fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|it| it == b"rootlessport-child\0")
}

/// The caller's own, for decisions that must not take an error for an answer. `None` only on a kernel
/// that is built without this kind, which none is for mounts.
pub fn own_inode(kind: NamespaceKind) -> Result<Option<u64>> {
    match rustix::fs::stat(path_of("self", kind)) {
        Err(rustix::io::Errno::NOENT) if kind != NamespaceKind::Mount => Ok(None),
        stat => (stat.map(|stat| Some(stat.st_ino)))
            .with_context(|| format!("examine the runtime's {kind} namespace")),
    }
}

/// Opens those of a process's namespaces of `kinds` that are not the caller's own.
pub fn open_of(process: &Running, kinds: &[NamespaceKind]) -> Result<Vec<Handle>> {
    let open = |&kind: &NamespaceKind| -> Result<Option<Handle>> {
        let Some(own) = own_inode(kind)? else {
            return Ok(None);
        };
        let theirs = Handle::of(process.pid, kind)?;
        Ok((theirs.inode()? != own).then_some(theirs))
    };
    let others = kinds.iter().map(open).filter_map(Result::transpose);
    process.inspect(|| others.collect())
}

/// Joins them all. Root can enter any namespace only before it enters a user namespace, and an
/// ordinary user can enter those of its container only afterwards, so both orders are tried.
pub fn join(handles: &[Handle]) -> Result<()> {
    let failed = |handle: &Handle| format!("join the {} namespace", handle.kind);
    let is_user = |handle: &&Handle| handle.kind == NamespaceKind::User;
    let user = handles.iter().find(is_user);
    // Entering one's own user namespace is an error.
    let user = user.filter(|user| user.inode().ok() != inode_of("self", NamespaceKind::User));
    let mut later = Vec::from_iter(user);
    for handle in handles.iter().filter(|handle| !is_user(handle)) {
        match handle.enter() {
            Err(Errno::EPERM) if user.is_some() => later.push(handle),
            result => result.with_context(|| failed(handle))?,
        }
    }
    let enter = |handle: &Handle| handle.enter().with_context(|| failed(handle));
    later.into_iter().try_for_each(enter)
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct IdMaps {
    pub uids: Vec<IdMapping>,
    pub gids: Vec<IdMapping>,
}

impl IdMaps {
    /// Gives the new user namespace of `pid` these mappings.
    pub fn write(&self, pid: Pid) -> Result<()> {
        write_map(pid, "uid", &self.uids, geteuid().as_raw())?;
        write_map(pid, "gid", &self.gids, getegid().as_raw())
    }

    /// The mappings of an existing user namespace. Only a process inside can show them.
    pub fn read(namespace: &Handle) -> Result<Self> {
        let enter = || join(std::slice::from_ref(namespace));
        let read = |pid| {
            let uids = read_map(pid, "uid")?;
            read_map(pid, "gid").map(|gids| Self { uids, gids })
        };
        with_helper(&[namespace.as_fd()], enter, read)
            .context("read the mappings of the user namespace")
    }

    /// A user namespace that has these mappings and no process, for an idmapped mount.
    pub fn namespace(&self) -> Result<Handle> {
        self.namespace_after(|| Ok(()))
    }

    /// The same, made by a process that has done `prepare`.
    pub fn namespace_after(&self, prepare: impl FnOnce() -> Result<()>) -> Result<Handle> {
        let enter_new = |()| unshare(CloneFlags::CLONE_NEWUSER).context("create a user namespace");
        let make = || prepare().and_then(enter_new);
        with_helper(&[], make, |pid| {
            self.write(pid)?;
            Handle::of(pid, NamespaceKind::User)
        })
    }
}

/// Calls `inspect` while a child waits where `enter` has taken it.
fn with_helper<T>(
    kept: &[BorrowedFd],
    enter: impl FnOnce() -> Result<()>,
    inspect: impl Fn(Pid) -> Result<T>,
) -> Result<T> {
    let given = Given::only(kept);
    let life = |channel: Channel| {
        let waited = enter().and_then(|()| channel.ask((), None));
        channel.conclude(waited).map(|_| 0)
    };
    let mut seen = None;
    helpers::ERRAND.fork(given, life)?.finish(|(), _, pid| {
        seen = Some(inspect(pid)?);
        Ok(None)
    })?;
    seen.context("the helper process did not wait")
}

pub fn read_map(pid: Pid, kind: &str) -> Result<Vec<IdMapping>> {
    let text = fs::read_to_string(format!("/proc/{pid}/{kind}_map"))?;
    let numbers = Vec::from_iter(text.split_whitespace().flat_map(str::parse));
    let ranges = numbers.as_chunks().0.iter().copied();
    Ok(ranges.map(IdMapping::new).collect())
}

fn write_map(pid: Pid, kind: &str, ranges: &[IdMapping], own_id: u32) -> Result<()> {
    let line = |it: &IdMapping| format!("{} {} {}\n", it.container_id, it.host_id, it.size);
    let text: String = ranges.iter().map(line).collect();
    let write = |name: &str, text: &str| {
        fs::write(format!("/proc/{pid}/{name}"), text)
            .with_context(|| format!("write the user namespace's {name}"))
    };
    let is_root = geteuid().is_root();
    // An ordinary user may map its own id alone, and its group only once setgroups is denied.
    if is_root || matches!(ranges, [only] if only.size == 1 && only.host_id == own_id) {
        if !is_root && kind == "gid" {
            write("setgroups", "deny")?;
        }
        return write(&format!("{kind}_map"), &text);
    }
    let tool = format!("new{kind}map");
    let mut command = Command::new(&tool);
    command.arg(pid.to_string()).args(text.split_whitespace());
    let failed = || format!("run {tool}, which maps more than one's own id");
    let output = command.output().with_context(failed)?;
    let complaint = String::from_utf8_lossy(output.stderr.trim_ascii());
    ensure!(output.status.success(), "{tool} failed: {complaint}");
    Ok(())
}

/// The process that a path such as `/proc/PID/ns/net` names.
pub fn pid_in(path: &Path) -> Option<i32> {
    let (pid, _) = path.to_str()?.strip_prefix("/proc/")?.split_once("/ns/")?;
    pid.parse().ok()
}
