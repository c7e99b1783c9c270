//! The processes of a sandbox, by whose command they are.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;

use crate::input;

/// A fork bomb is stopped within a few.
const MOST_ROUNDS: usize = 50;

#[derive(Clone, Copy)]
pub struct Member {
    pub pid: Pid,
    group: Pid,
    pub threads: u64,
    pub memory: u64,
    is_stopped: bool,
    is_dead: bool,
}

pub fn pids() -> Vec<i32> {
    Vec::from_iter(
        input::list("/proc")
            .iter()
            .flatten()
            .filter_map(|it| it.file_name()?.to_str()?.parse().ok()),
    )
}

/// Each process's children.
pub struct Census(BTreeMap<Pid, Vec<Member>>);

impl Census {
    pub fn take() -> Self {
        let read = |pid: i32| {
            let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
            // The name in parentheses may contain anything.
            let text = String::from_utf8_lossy(&stat);
            let fields = Vec::from_iter(text.rsplit(')').next()?.split_whitespace());
            let (number, state) = (
                |index: usize| fields.get(index)?.parse::<u64>().ok(),
                *fields.first()?,
            );
            let [parent, group, session] =
                [number(1)?, number(2)?, number(3)?].map(|it| Pid::from_raw(it as i32));
            let memory = number(21)? * rustix::param::page_size() as u64;
            Some((
                parent,
                session,
                Member {
                    pid: Pid::from_raw(pid),
                    group,
                    threads: number(17)?,
                    memory,
                    is_stopped: state == "T",
                    is_dead: state == "Z",
                },
            ))
        };
        let mut children = BTreeMap::<_, Vec<_>>::new();
        let all = Vec::from_iter(pids().into_iter().filter_map(read));
        let seen = BTreeSet::from_iter(all.iter().map(|(_, _, it)| it.pid));
        for (parent, session, member) in all {
            // In a fork bomb, most parents are gone by the time that they are read.
            let is_lost = !seen.contains(&parent) && session != member.pid;
            children
                .entry(if is_lost { session } else { parent })
                .or_default()
                .push(member);
        }
        Self(children)
    }

    pub fn size(&self) -> u64 {
        self.0.values().map(|it| it.len() as u64).sum()
    }

    pub fn children(&self, parent: Pid) -> &[Member] {
        self.0.get(&parent).map_or(&[], Vec::as_slice)
    }

    pub fn beneath(&self, top: Pid) -> Vec<Member> {
        let (mut found, mut next) = (self.children(top).to_vec(), 0);
        // A pid that was reused during the census could make a ring.
        while let Some(member) = found.get(next).filter(|_| next < 1 << 22) {
            found.extend(self.children(member.pid));
            next += 1;
        }
        found
    }
}

/// Kills all that `find` finds. They are stopped first, since each death would make room for a new fork.
pub fn end(find: impl Fn(&Census) -> Vec<Member>) {
    let own = [nix::unistd::getpgrp(), Pid::from_raw(1), Pid::from_raw(0)];
    let send = |signal, is_left: fn(&Member) -> bool, rounds| {
        for _ in 0..rounds {
            let census = Census::take();
            let (all, mut is_done) = (find(&census), true);
            for member in all.iter().filter(|it| is_left(it)) {
                // A group's signal also reaches the children that it forks meanwhile. Either may be gone.
                let is_commands = !own.contains(&member.group)
                    && census
                        .children(Pid::from_raw(1))
                        .iter()
                        .all(|it| it.pid != member.group);
                let _ = if is_commands {
                    killpg(member.group, signal)
                } else {
                    kill(member.pid, signal)
                };
                is_done = false;
            }
            if is_done {
                break;
            }
        }
    };
    // gVisor does not show that a process is stopped.
    send(Signal::SIGSTOP, |it| !it.is_dead && !it.is_stopped, 2);
    send(
        Signal::SIGKILL,
        |it| !it.is_dead || it.threads > 1,
        MOST_ROUNDS,
    );
}
