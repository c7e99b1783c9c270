//! Ends a command that is about to leave the others no process or, under gVisor, no memory.
//!
//! Linux kills the process that has the memory, and each command offers itself for that. The host's kernel
//! can't see into gVisor, and would kill all of it.

use std::collections::BTreeSet;
use std::ffi::CStr;
use std::fs;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::sys::signalfd::siginfo;
use nix::unistd::Pid;
use rustix::process::WaitOptions;

use super::tree::{self, Census, Member};
use base::error::Result;
use base::input::MIB;
use runtime::backend::protocol::Exit;

const FOR_MEMORY: Duration = Duration::from_millis(10);
const FOR_PROCESSES: Duration = Duration::from_millis(100);
/// While only background jobs run.
const AT_REST: Duration = Duration::from_millis(500);

const INIT: Pid = Pid::from_raw(1);

/// How a session is told why its command is killed.
const OUT_OF_MEMORY: Signal = Signal::SIGUSR2;
const OUT_OF_PROCESSES: Signal = Signal::SIGUSR1;

/// For a session, which is told with a signal why its command is about to be killed.
pub fn note(signal: &siginfo, exit: &mut Exit) {
    exit.out_of_memory |= signal.ssi_signo == OUT_OF_MEMORY as u32;
    exit.out_of_processes |= signal.ssi_signo == OUT_OF_PROCESSES as u32;
}

/// The name of a session whose command is the sandbox's only one. No command can rename its session.
const ALONE: &CStr = c"init-alone";

pub fn exempt_this_session() -> Result<()> {
    Ok(nix::sys::prctl::set_name(ALONE)?)
}

fn is_exempt(session: Pid) -> bool {
    fs::read(format!("/proc/{session}/comm"))
        .is_ok_and(|it| it.trim_ascii_end() == ALONE.to_bytes())
}

pub struct Watchdog {
    pub sessions: BTreeSet<Pid>,
    /// In a microVM it only reaps, since each container there has a cgroup.
    is_on: bool,
    /// The memory limit, where it has to be guarded.
    memory: Option<u64>,
    /// When the current period began, for each of the two checks.
    memory_checked: Instant,
    processes_checked: Instant,
}

impl Watchdog {
    pub fn of_sandbox() -> Self {
        Self {
            is_on: true,
            memory: super::is_gvisor().then(memory_limit),
            ..Self::of_microvm()
        }
    }

    pub fn of_microvm() -> Self {
        Self {
            sessions: BTreeSet::new(),
            is_on: false,
            memory: None,
            memory_checked: Instant::now(),
            processes_checked: Instant::now(),
        }
    }

    /// How soon to look again. An idle sandbox never wakes.
    pub fn period(&self, is_busy: bool, has_spare: bool) -> Option<Duration> {
        match (is_busy, self.memory.is_some()) {
            _ if !self.is_on => None,
            (true, true) => Some(FOR_MEMORY),
            (true, false) => Some(FOR_PROCESSES),
            (false, _) => (self.sessions.len() > has_spare.into()).then_some(AT_REST),
        }
    }

    /// A command can't outlive its timeout by stopping or killing its session.
    pub fn reap(&mut self) {
        let mut has_orphans = false;
        while let Ok(Some((pid, status))) =
            rustix::process::wait(WaitOptions::NOHANG | WaitOptions::UNTRACED)
        {
            let pid = Pid::from_raw(pid.as_raw_pid());
            if status.stopped() && self.is_on {
                let _ = kill(pid, Signal::SIGKILL);
            } else if !status.stopped()
                && self.sessions.remove(&pid)
                && status.exit_status() != Some(0)
            {
                has_orphans = true;
            }
        }
        if has_orphans && self.is_on {
            tree::end(INIT, |pid| self.sessions.contains(&pid));
        }
    }

    pub fn look(&mut self) {
        let started = Instant::now();
        let for_memory = self.is_on && self.memory_checked.elapsed() >= FOR_MEMORY;
        let for_processes = self.is_on && self.processes_checked.elapsed() >= FOR_PROCESSES;
        if let Some(limit) = self.memory.filter(|_| for_memory) {
            let machine = rustix::system::sysinfo();
            if machine.totalram - machine.freeram > limit - (limit / 4).min(96 * MIB) {
                self.end_largest(OUT_OF_MEMORY, limit / 8, |it| it.memory);
            }
        }
        if for_processes
            && let Some(cap) = process_cap()
            && tree::pids().len() as u64 >= cap - cap / 8
        {
            self.end_largest(OUT_OF_PROCESSES, cap / 2, |_| 1);
        }
        // With many processes a look takes longer than its period, and the link must still get half of the time.
        let rested = Instant::now() + started.elapsed();
        if for_memory {
            self.memory_checked = rested;
        }
        if for_processes {
            self.processes_checked = rested;
        }
    }

    /// After a fork has failed: ends a command that holds most of the cap, and then tries for a moment.
    pub fn make_room<T>(&mut self, fork: impl Fn() -> Result<T>) -> Result<T> {
        if let Some(cap) = process_cap() {
            self.end_largest(OUT_OF_PROCESSES, cap / 2, |it| it.threads);
        }
        for _ in 0..20 {
            std::thread::sleep(FOR_MEMORY);
            self.reap();
            if let Ok(forked) = fork() {
                return Ok(forked);
            }
        }
        fork()
    }

    /// Ends the largest command if its size is above `least`, and above the four processes of an ordinary pipeline.
    fn end_largest(&self, excess: Signal, mut least: u64, measure: fn(&Member) -> u64) {
        let census = Census::take();
        // Processes that end before they are read are missing from every count.
        if excess == OUT_OF_PROCESSES && tree::pids().len() as u64 > least {
            least = least.min(census.size() / 2);
        }
        let size = |session| census.beneath(session).iter().map(measure).sum::<u64>();
        let largest = self.sessions.iter().map(|&it| (size(it), it)).max();
        if let Some((size, session)) = largest
            && size > least.max(4)
            && !is_exempt(session)
        {
            let _ = kill(session, excess);
            tree::end(session, |_| false);
        }
    }
}

/// A spare guest was booted before its limit was known, and shows more.
fn memory_limit() -> u64 {
    let limit = number("/sys/fs/cgroup/memory/memory.limit_in_bytes");
    rustix::system::sysinfo()
        .totalram
        .min(limit.unwrap_or(u64::MAX))
}

/// The host has this count too, unless the sandbox is in a microVM.
pub fn oom_kills() -> u64 {
    let events = fs::read_to_string("/sys/fs/cgroup/memory.events").unwrap_or_default();
    let count = |line: &str| line.strip_prefix("oom_kill ")?.parse().ok();
    events.lines().find_map(count).unwrap_or(0)
}

pub fn process_cap() -> Option<u64> {
    number("/sys/fs/cgroup/pids.max").or_else(|| number("/sys/fs/cgroup/pids/pids.max"))
}

fn number(file: &str) -> Option<u64> {
    fs::read_to_string(file).ok()?.trim().parse().ok()
}
