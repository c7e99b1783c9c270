//! What the host can see of containers, read from the kernel and never from the runtime.

use std::{
    env, fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process,
    sync::atomic::{AtomicU32, Ordering},
    time::{SystemTime, UNIX_EPOCH},
};

use nix::{sys::signal, unistd::Pid};
pub use signal::Signal;

const CGROUPS: &str = "/sys/fs/cgroup";

pub fn has_cgroup_v2() -> bool {
    Path::new(CGROUPS).join("cgroup.controllers").exists()
}

pub fn uses_systemd() -> bool {
    env::var_os("STOCKADE_TEST_SYSTEMD").is_some()
}

pub fn has_hardware_virtualisation() -> bool {
    let cpu = read("/proc/cpuinfo");
    let mut flags = cpu.split_whitespace();
    Path::new("/dev/kvm").exists() && flags.any(|flag| flag == "vmx" || flag == "svm")
}

/// A name that is part of no other, so that whatever carries it can be traced to one test.
pub fn unique_name() -> String {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap();
    let count = NEXT.fetch_add(1, Ordering::Relaxed);
    format!(
        "t{}n{count}r{:03}",
        process::id(),
        now.subsec_micros() % 1000
    )
}

/// A file's text, without the final newline.
#[track_caller]
pub fn read(path: impl AsRef<Path>) -> String {
    match fs::read_to_string(&path) {
        Ok(text) => text.trim_end().to_owned(),
        Err(error) => panic!("read {}: {error}", path.as_ref().display()),
    }
}

/// Writes a file with this mode, and makes the folders above it.
pub fn write(path: impl AsRef<Path>, content: impl AsRef<[u8]>, mode: u32) {
    fs::create_dir_all(path.as_ref().parent().unwrap()).unwrap();
    fs::write(&path, content).unwrap();
    set_mode(path, mode);
}

pub fn set_mode(path: impl AsRef<Path>, mode: u32) {
    fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
}

/// What a folder holds, sorted. A missing folder holds nothing.
pub fn entries(folder: &Path) -> Vec<PathBuf> {
    let found = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut paths: Vec<_> = found.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

pub fn kill(pid: u32, signal: Signal) {
    signal::kill(Pid::from_raw(pid.try_into().unwrap()), signal).unwrap();
}

/// A field of `/proc/PID/status`, unless the process is gone.
pub fn status_field(pid: u32, name: &str) -> Option<String> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let mut values = status
        .lines()
        .filter_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
    values.next().map(|value| value.trim().to_owned())
}

pub fn is_alive(pid: u32) -> bool {
    status_field(pid, "State").is_some_and(|state| !state.starts_with(['Z', 'X']))
}

/// A namespace's identity, as `readlink` shows it. `pid` may be "self".
pub fn namespace(pid: impl std::fmt::Display, kind: &str) -> String {
    let link = fs::read_link(format!("/proc/{pid}/ns/{kind}")).unwrap();
    link.display().to_string()
}

/// The folder of a process's cgroup: for that controller on v1, and the only one on v2.
pub fn cgroup_of(pid: u32, controller: &str) -> PathBuf {
    let wanted = if has_cgroup_v2() { "" } else { controller };
    let table = read(format!("/proc/{pid}/cgroup"));
    let path = table.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
        controllers
            .split(',')
            .any(|name| name == wanted)
            .then_some(path)
    });
    Path::new(CGROUPS).join(wanted).join(path.unwrap())
}

/// Every cgroup, in any hierarchy, with `name` in its own name.
pub fn cgroups_named(name: &str) -> Vec<PathBuf> {
    let (mut found, mut pending) = (Vec::new(), vec![PathBuf::from(CGROUPS)]);
    while let Some(folder) = pending.pop() {
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            if entry.file_name().to_string_lossy().contains(name) {
                found.push(entry.path());
            } else if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                pending.push(entry.path());
            }
        }
    }
    found
}

/// Every live process with `name` in its command line or its cgroups, and that command line.
pub fn processes_named(name: &str) -> Vec<(u32, String)> {
    let describe = |folder: PathBuf| {
        let pid = folder.file_name()?.to_str()?.parse().ok()?;
        let text = |file| fs::read_to_string(folder.join(file)).unwrap_or_default();
        let command = text("cmdline").replace('\0', " ");
        let matches = command.contains(name) || text("cgroup").contains(name);
        (matches && is_alive(pid)).then_some((pid, command))
    };
    let folders = entries(Path::new("/proc"));
    folders.into_iter().filter_map(describe).collect()
}

/// Every line of this process's mount table that has `name` in it.
pub fn mounts_named(name: &str) -> Vec<String> {
    let table = read("/proc/self/mountinfo");
    let lines = table.lines().filter(|line| line.contains(name));
    lines.map(str::to_owned).collect()
}

/// A mount made by a test, and removed on drop.
pub struct Mount(pub PathBuf);

impl Mount {
    /// Runs `mount ARGS TARGET`.
    pub fn new(args: &[&str], target: impl Into<PathBuf>) -> Self {
        let target = target.into();
        super::Cmd::new("mount").args(args).arg(&target).run().ok();
        Self(target)
    }

    pub fn tmpfs(target: impl Into<PathBuf>) -> Self {
        let target = target.into();
        fs::create_dir_all(&target).unwrap();
        Self::new(&["-t", "tmpfs", "tmpfs"], target)
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        super::Cmd::new("umount").arg("--lazy").arg(&self.0).run();
    }
}

/// The folders in which the sandboxes with `name` in theirs keep their files.
pub fn kept_sandboxes(data: &Path, name: &str) -> Vec<PathBuf> {
    let mut all = entries(&data.join("sandboxes"));
    all.retain(|it| it.file_name().unwrap().to_string_lossy().contains(name));
    all
}
