//! The shell's own process, as its session drives it.

use std::collections::BTreeSet;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rustix::process::WaitOptions;

use super::porter::Porter;
use super::script;
use crate::command::{self, Standby};
use crate::process::pipe;
use crate::remains;
use crate::tree::{self, Member};
use base::error::{Context, Result};
use base::process::Ending;
use base::pump;
use runtime::backend::protocol::Run;

/// Of a line that has yet to end, which may be a long prompt.
const MOST_KEPT: usize = 256;

pub struct Interpreter {
    pub pid: Pid,
    /// What it was started with.
    pub run: Run,
    pub ending: Option<Ending>,
    /// The last call's.
    pub status: u8,
    porter: Porter,
    orders: OwnedFd,
    /// Until the shell closes it, as by `exec`.
    answers: Option<OwnedFd>,
    heard: Vec<u8>,
    /// That of the question whose answer counts.
    number: u64,
    /// The processes that are not the present call's, apart from the shell and its porter.
    earlier: BTreeSet<Pid>,
}

impl Interpreter {
    pub fn start(run: &Run) -> Result<Self> {
        let find = |words| {
            let run = script::running(run, words);
            command::program(&run)?.find().map(|_| run)
        };
        let run = find(script::BASH).or_else(|_| find(script::SH));
        let run = run.context("the sandbox has no shell")?;
        let porter = Porter::start(&run)?;
        let (input, orders) = pipe()?;
        let (pid, answers) = Standby::launch(&run, &input)?;
        rustix::io::ioctl_fionbio(&orders, true)?;
        let shell = Self {
            pid,
            run,
            ending: None,
            status: 0,
            porter,
            orders,
            answers: Some(answers),
            heard: Vec::new(),
            number: 0,
            earlier: BTreeSet::new(),
        };
        shell.say(script::GREETING);
        Ok(shell)
    }

    /// A line is short enough to be written whole. If the shell has ended, that shows as its status.
    fn say(&self, line: &str) {
        let _ = rustix::io::write(&self.orders, line.as_bytes());
    }

    /// Has it run a call with these pipes: the three streams, and then the text.
    pub fn begin(&mut self, pipes: [BorrowedFd; 4]) -> Result<()> {
        // Where nothing ran after the last call, nothing can have started.
        if !self.earlier.is_empty() {
            self.look_around();
        }
        let paths = self.porter.hold(pipes).or_else(|_| {
            self.porter = Porter::start(&self.run)?;
            self.porter.hold(pipes)
        })?;
        self.number += 1;
        if self.run.args == script::BASH {
            self.say(script::RESET);
        }
        self.say(&script::order(self.number, &paths));
        Ok(())
    }

    pub fn release_streams(&self) {
        self.porter.release();
    }

    /// Whether it has yet to read what was said to it.
    pub fn is_busy(&self) -> bool {
        remains::has_bytes(&self.orders)
    }

    /// A shell that abandons a line also skips the question at its end. A busy one reads this only afterwards.
    pub fn ask(&self) {
        self.say(&script::question(self.number));
    }

    /// From now on, only the answer to a later question counts.
    pub fn ask_anew(&mut self) {
        self.number += 1;
        self.ask();
    }

    pub fn event(&self) -> Option<BorrowedFd<'_>> {
        self.answers.as_ref().map(AsFd::as_fd)
    }

    /// Call it when the event is ready. Returns the status, once the shell has said it.
    pub fn hear(&mut self) -> Option<u8> {
        let mut piece = [0; 4096];
        let Some(count) = pump::read(self.event()?, &mut piece[..]) else {
            self.answers = None;
            return None;
        };
        self.heard.extend(&piece[..count]);
        let mut lines = self.heard.split(|&byte| byte == b'\n');
        let unfinished = lines.next_back().map_or(0, <[u8]>::len).min(MOST_KEPT);
        // A question that was asked meanwhile has the same number, and its answer is not the call's status.
        let status = lines.find_map(|line| script::answer(line, self.number));
        self.heard.drain(..self.heard.len() - unfinished);
        status
    }

    pub fn signal(&self, signal: Signal) {
        // Once it has been reaped, its pid is no longer its own.
        let _ = self.ending.is_none().then(|| kill(self.pid, signal));
    }

    pub fn reap(&mut self) {
        while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
            if pid.as_raw_pid() == self.pid.as_raw() {
                self.ending
                    .get_or_insert(Ending::of_status(status.as_raw()));
            }
        }
    }

    /// Notes what runs now as no part of the next call.
    pub fn look_around(&mut self) {
        self.earlier.clear();
        self.earlier = BTreeSet::from_iter(self.started().iter().map(|it| it.pid));
    }

    /// The processes that the present call has started.
    pub fn started(&self) -> Vec<Member> {
        let is_spared =
            |pid| [self.pid, self.porter.pid].contains(&pid) || self.earlier.contains(&pid);
        let mut all = tree::beneath(Pid::this(), is_spared);
        if self.ending.is_none() {
            all.extend(tree::beneath(self.pid, is_spared));
        }
        all
    }
}
