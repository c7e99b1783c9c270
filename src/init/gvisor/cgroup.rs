//! A container's cgroup in gVisor. It enforces nothing, but it knows the container's processes and counts their memory,
//! and programs size themselves by the limits that it shows.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use nix::unistd::Pid;

use base::error::{Context, Result, unless};
use base::input;
use bundle::Resources;

pub const MOUNT: &str = "/sys/fs/cgroup";
pub const CONTROLLERS: [&str; 5] = ["pids", "memory", "cpu", "cpuacct", "cpuset"];

const PREFIX: &str = "container-";
const LIMIT: &str = "memory.limit_in_bytes";
/// How often SIGKILL is sent at most. With the pauses, it comes to a minute.
const MOST_ROUNDS: u64 = 350;

/// It is named after the session that makes the container.
#[derive(Clone, Copy)]
pub struct Cgroup(Pid);

impl Cgroup {
    pub fn of_session(session: Pid) -> Self {
        Self(session)
    }

    pub fn folder(self, controller: &str) -> PathBuf {
        format!("{MOUNT}/{controller}/{PREFIX}{}", self.0).into()
    }

    pub fn create(self, limits: &Resources) -> Result<()> {
        let made = CONTROLLERS.map(|it| self.folder(it));
        let made = made.iter().try_for_each(fs::create_dir);
        made.context("make the container's cgroup in gVisor")?;
        self.show(limits)
    }

    /// Writes those of the limits that are set.
    pub fn show(self, limits: &Resources) -> Result<()> {
        let period = limits.cpu.period.and_then(|period| period.try_into().ok());
        for (controller, name, value) in [
            ("pids", "pids.max", limits.pids.limit),
            ("memory", LIMIT, limits.memory.limit),
            ("cpu", "cpu.cfs_quota_us", limits.cpu.quota),
            ("cpu", "cpu.cfs_period_us", period),
        ] {
            if let Some(value @ 1..) = value {
                let written = fs::write(self.folder(controller).join(name), value.to_string());
                written.with_context(|| format!("set {name} to {value} in the guest"))?;
            }
        }
        Ok(())
    }

    pub fn admit(self, process: Pid) -> Result<()> {
        let join = |it| fs::write(self.folder(it).join("cgroup.procs"), process.to_string());
        let joined = CONTROLLERS.into_iter().try_for_each(join);
        joined.context("put the process in its cgroup in gVisor")
    }

    pub fn processes(self) -> Vec<Pid> {
        let list = fs::read_to_string(self.folder("pids").join("cgroup.procs")).unwrap_or_default();
        let numbers = list.split_whitespace().flat_map(str::parse);
        numbers.filter(|&it| it > 0).map(Pid::from_raw).collect()
    }

    /// Returns whether there was any process.
    pub fn signal(self, signal: i32) -> bool {
        let processes = self.processes();
        for &process in &processes {
            // It may have just ended.
            let _ = sys::process::kill(process, signal);
        }
        !processes.is_empty()
    }

    /// Returns whether all have ended. They are stopped first, since each death would make room for a new fork.
    pub fn kill_all(self) -> bool {
        (0..MOST_ROUNDS).any(|round| {
            let is_left = self.signal(libc::SIGSTOP) && self.signal(libc::SIGKILL);
            std::thread::sleep(Duration::from_millis(if is_left { round } else { 0 }));
            !is_left
        })
    }

    /// Kills what is left in it. There may be no such cgroup.
    pub fn remove(self) {
        self.kill_all();
        let _ = CONTROLLERS.map(|it| fs::remove_dir(self.folder(it)));
    }

    /// How far it is from its memory limit, in bytes. It is negative above the limit.
    pub fn free_memory(self) -> Result<i64> {
        let read = |name| number(self.folder("memory").join(name));
        Ok(read(LIMIT)? - read("memory.usage_in_bytes")?)
    }
}

/// The threads of every container in the guest.
pub fn threads_of_all() -> Result<usize> {
    let mut total = 0;
    for folder in input::list(format!("{MOUNT}/pids")).context("list the containers")? {
        if folder
            .file_name()
            .is_some_and(|it| it.as_encoded_bytes().starts_with(PREFIX.as_bytes()))
        {
            total += unless(&[libc::ENOENT], number(folder.join("pids.current")))?.unwrap_or(0);
        }
    }
    Ok(total as usize)
}

fn number(file: PathBuf) -> Result<i64> {
    let text = fs::read_to_string(&file).with_context(|| format!("read {}", file.display()))?;
    let number = text.trim().parse().ok();
    number.with_context(|| format!("{} holds no number", file.display()))
}
