//! The processes of a sandbox, by whose command they are.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;
use rustix::fs::Stat;

use base::input;

/// How often `end` sends SIGKILL at most. A fork bomb is stopped within a few rounds.
const MOST_ROUNDS: usize = 50;

/// A command that forks for ever is not followed for ever.
const MOST_LOOKS: usize = 8;

#[derive(Clone, Copy)]
pub struct Member {
    pub pid: Pid,
    parent: Pid,
    group: Pid,
    session: Pid,
    pub threads: u64,
    pub memory: u64,
    /// As `ps` shows it.
    state: char,
}

impl Member {
    fn read(pid: i32) -> Option<Self> {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        // The name in parentheses may contain anything.
        let text = String::from_utf8_lossy(&stat);
        let fields = Vec::from_iter(text.rsplit(')').next()?.split_whitespace());
        let number = |index: usize| fields.get(index)?.parse::<u64>().ok();
        let [parent, group, session] =
            [number(1)?, number(2)?, number(3)?].map(|it| Pid::from_raw(it as i32));
        Some(Self {
            pid: Pid::from_raw(pid),
            parent,
            group,
            session,
            threads: number(17)?,
            memory: number(21)? * rustix::param::page_size() as u64,
            state: fields.first()?.chars().next()?,
        })
    }

    /// Whether it waits for nothing but a CPU or a disk.
    pub fn is_busy(&self) -> bool {
        matches!(self.state, 'R' | 'D')
    }

    pub fn is_alive(&self) -> bool {
        self.state != 'Z' || self.threads > 1
    }

    fn tasks(&self) -> Vec<i32> {
        match self.threads {
            0 | 1 => vec![self.pid.as_raw()],
            _ => numbers_in(&format!("/proc/{}/task", self.pid)),
        }
    }
}

pub fn pids() -> Vec<i32> {
    numbers_in("/proc")
}

fn numbers_in(folder: &str) -> Vec<i32> {
    let number = |path: &PathBuf| path.file_name()?.to_str()?.parse().ok();
    let paths = input::list(folder).unwrap_or_default();
    paths.iter().filter_map(number).collect()
}

/// `None` if the task is gone, or the kernel keeps no such list.
fn children(process: Pid, task: i32) -> Option<Vec<i32>> {
    let list = fs::read_to_string(format!("/proc/{process}/task/{task}/children")).ok()?;
    Some(Vec::from_iter(list.split_whitespace().flat_map(str::parse)))
}

/// The descendants of `top`, except the children that are `spared` and their descendants. `top` must have one thread
/// and adopt orphans. No other process is read, so that many commands can end at once.
pub fn beneath(top: Pid, spared: impl Fn(Pid) -> bool) -> Vec<Member> {
    let mut found = Vec::new();
    let mut seen = BTreeSet::new();
    // The children of a process that ends meanwhile move to the top.
    for _ in 0..MOST_LOOKS {
        let Some(mut waiting) = children(top, top.as_raw()) else {
            let census = Census::take();
            let tops = census.children(top).iter().filter(|it| !spared(it.pid));
            let families = tops.flat_map(|it| [vec![*it], census.beneath(it.pid)].concat());
            return families.collect();
        };
        waiting.retain(|it| !seen.contains(it) && !spared(Pid::from_raw(*it)));
        if waiting.is_empty() {
            break;
        }
        while let Some(pid) = waiting.pop() {
            let Some(member) = seen.insert(pid).then(|| Member::read(pid)).flatten() else {
                continue;
            };
            for task in member.tasks() {
                // gVisor lists each thread as a child.
                seen.insert(task);
                waiting.extend(children(member.pid, task).unwrap_or_default());
            }
            found.push(member);
        }
    }
    found
}

/// Each process's children, in the whole sandbox.
pub struct Census(BTreeMap<Pid, Vec<Member>>);

impl Census {
    pub fn take() -> Self {
        let mut children = BTreeMap::<_, Vec<_>>::new();
        let all = Vec::from_iter(pids().into_iter().filter_map(Member::read));
        let seen = BTreeSet::from_iter(all.iter().map(|it| it.pid));
        for member in all {
            // In a fork bomb, most parents are gone by the time that they are read.
            let is_lost = !seen.contains(&member.parent) && member.session != member.pid;
            let parent = match is_lost {
                true => member.session,
                false => member.parent,
            };
            children.entry(parent).or_default().push(member);
        }
        Self(children)
    }

    pub fn size(&self) -> u64 {
        self.0.values().map(|it| it.len() as u64).sum()
    }

    fn children(&self, parent: Pid) -> &[Member] {
        self.0.get(&parent).map_or(&[], Vec::as_slice)
    }

    pub fn beneath(&self, top: Pid) -> Vec<Member> {
        let mut found = self.children(top).to_vec();
        let mut next = 0;
        // A pid that was reused during the census could make a ring.
        while let Some(member) = found.get(next).filter(|_| next < 1 << 22) {
            found.extend(self.children(member.pid));
            next += 1;
        }
        found
    }
}

/// Kills all that [`beneath`] finds. They are stopped first, since each death would make room for a new fork.
pub fn end(top: Pid, spared: impl Fn(Pid) -> bool) {
    end_found(top, || beneath(top, &spared));
}

/// The same for all that `find` finds. Other processes in the group of `leader` are spared.
pub fn end_found(leader: Pid, find: impl Fn() -> Vec<Member>) {
    let own = [leader, Pid::this(), Pid::from_raw(1), Pid::from_raw(0)];
    let send = |signal, is_left: fn(&Member) -> bool, rounds| {
        for _ in 0..rounds {
            let all = find();
            let mut groups = BTreeSet::new();
            // A group's signal also reaches the children that it forks meanwhile. Either may be gone.
            for member in &all {
                if own.contains(&member.group) {
                    let _ = kill(member.pid, signal);
                } else if groups.insert(member.group) {
                    let _ = killpg(member.group, signal);
                }
            }
            if !all.iter().any(is_left) {
                break;
            }
        }
    };
    // gVisor does not show that a process is stopped.
    send(Signal::SIGSTOP, |it| !matches!(it.state, 'Z' | 'T'), 2);
    send(Signal::SIGKILL, Member::is_alive, MOST_ROUNDS);
}

/// The processes that have one of these files open, as far as this one may look.
pub fn holding(files: &[OwnedFd], spared: &[Pid]) -> Vec<Member> {
    let identity = |file: Stat| (file.st_dev, file.st_ino);
    let files = Vec::from_iter(files.iter().flat_map(rustix::fs::fstat).map(identity));
    let holds = |pid: &i32| {
        let held = input::list(format!("/proc/{pid}/fd")).unwrap_or_default();
        let mut held = held.iter().flat_map(rustix::fs::stat);
        !spared.contains(&Pid::from_raw(*pid)) && held.any(|it| files.contains(&identity(it)))
    };
    Vec::from_iter(pids().into_iter().filter(holds).filter_map(Member::read))
}

pub fn signal(members: &[Member], signal: i32) {
    for member in members {
        // It may have just ended.
        let _ = sys::process::kill(member.pid, signal);
    }
}

/// Signals every process in the session of `leader`.
pub fn signal_session(leader: Pid, signal: Signal) {
    let Some(leader) = Member::read(leader.as_raw()) else {
        return;
    };
    let all = pids().into_iter().filter_map(Member::read);
    for member in all.filter(|it| it.session == leader.session) {
        // It may have just ended.
        let _ = kill(member.pid, signal);
    }
}
