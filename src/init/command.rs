//! Starts a sandbox's command.

use std::ffi::{CString, OsString};
use std::fs;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use nix::sys::prctl;
use nix::unistd::{Pid, Uid, getegid, geteuid};
use rustix::process::{Gid, WaitId, WaitIdOptions};
use rustix::stdio::{stderr, stdin, stdout};
use rustix::termios;

use super::process::{Process, Scope, Stdio, pipe};
use super::{keyboard, watchdog};
use base::error::{Context, Error, Result, ensure, unless};
use base::process::{self, Channel};
use base::{input, log, variables};
use bundle::ConsoleSize;
use linux::enforce::passwd::Passwd;
use linux::enforce::program::Program;
use linux::enforce::{credentials, terminal};
use runtime::backend::protocol::{Account, Actor, Reply, Run};

const NO_ROOM: &str = "start the command, for which --pids may leave no room";

/// A command's process that has its streams, and waits to be told what to be.
pub struct Standby {
    pid: Pid,
    orders: Channel,
    /// What it writes to, or its terminal's master.
    outputs: Vec<OwnedFd>,
}

/// A `standby` must be one with no terminal, as `run` must then be.
pub fn start(run: Run, standby: Option<Standby>, stdio: &Stdio) -> Result<Process> {
    let (program, is_init) = (program(&run)?, rustix::process::getpid().is_init());
    if run.is_alone && !is_init {
        watchdog::exempt_this_session()?;
    }
    let scope = Scope::Command {
        is_alone: run.is_alone,
        is_job: run.is_job,
        oom_kills: if is_init { 0 } else { watchdog::oom_kills() },
    };
    let mut process = Process {
        pid: Err(0),
        scope,
        start: None,
        outputs: Vec::new(),
        has_terminal: run.terminal.is_some(),
        slave: None,
        input: None,
    };
    if is_init && run.terminal.is_none() && run.actor.user.is_none() {
        process.pid = spawn(&run, &program, stdio)?;
    } else {
        let standby = standby.map_or_else(|| Standby::fork(&stdio[0], run.terminal), Ok)?;
        (process.pid, process.outputs) = (Ok(standby.pid), standby.outputs);
        process.start = Some(Box::new(move || standby.orders.send(&run)));
    }
    Ok(process)
}

/// The quick way, for an init whose one command can simply inherit its user and its streams.
fn spawn(run: &Run, program: &Program, stdio: &Stdio) -> Result<Result<Pid, u8>> {
    take_streams(stdio)?;
    let entered = enter(run).and_then(|()| program.find());
    let spawned = match entered.and_then(|path| program.spawn(&path)) {
        Err(error) if matches!(error.errno(), Some(libc::EAGAIN | libc::ENOMEM)) => {
            return Err(error).context(NO_ROOM);
        }
        spawned => spawned.map_err(report),
    };
    process::release_streams().map(|()| spawned)
}

/// Returns the status of a command that could not be executed.
fn report(error: Error) -> u8 {
    log::error(&error);
    if error.cause.is_missing_file() {
        127
    } else {
        126
    }
}

impl Standby {
    /// Starts a program of the session's own. Returns its pid, and its output and errors.
    pub fn launch(run: &Run, input: &OwnedFd) -> Result<(Pid, OwnedFd)> {
        let mut standby = Self::fork(input, None)?;
        standby.orders.send(run)?;
        Ok((standby.pid, standby.outputs.swap_remove(0)))
    }

    pub fn fork(input: &OwnedFd, terminal: Option<ConsoleSize>) -> Result<Self> {
        let (streams, outputs) = match terminal {
            Some(size) => {
                // It becomes this session's, so that the command is a job that ^Z can stop.
                let (master, slave) = keyboard::open_terminal(size)?;
                let streams = [slave.try_clone()?, slave.try_clone()?, slave];
                (streams, vec![master])
            }
            None => {
                let (from_output, output) = pipe()?;
                let (from_errors, errors) = pipe()?;
                let streams = [input.try_clone()?, output, errors];
                (streams, vec![from_output, from_errors])
            }
        };
        let (orders, theirs) = Channel::pair()?;
        let become_command = || {
            let ready = prepare(&streams, terminal.is_some()).and_then(|()| {
                let run = theirs.receive()?.context("its session has ended")?;
                sys::process::reset_own_signals().context("reset the signals")?;
                enter(&run).and_then(|()| program(&run))
            });
            match ready {
                Ok(program) => {
                    let Err(error) = program.find().and_then(|path| program.execute(&path));
                    report(error)
                }
                Err(error) => report(error).min(126),
            }
        };
        // The watchdog may be about to make room.
        let fork = || sys::process::plain_fork(become_command);
        let pause = |_: &_| std::thread::sleep(Duration::from_millis(10));
        let forked = (0..100).find_map(|_| fork().inspect_err(pause).ok());
        let pid = forked.map_or_else(fork, Ok).context(NO_ROOM)?;
        Ok(Self {
            pid,
            orders,
            outputs,
        })
    }

    /// Returns it if it is `wanted`, and no command has stopped or killed it meanwhile.
    pub fn keep_if(self, wanted: bool) -> Option<Self> {
        let untouched = WaitIdOptions::EXITED
            | WaitIdOptions::STOPPED
            | WaitIdOptions::NOHANG
            | WaitIdOptions::NOWAIT;
        if wanted && matches!(rustix::process::waitid(WaitId::All, untouched), Ok(None)) {
            return Some(self);
        }
        let _ = sys::process::kill(self.pid, libc::SIGKILL).map(|()| process::wait(self.pid));
        None
    }
}

pub fn look_up(name: &str) -> Result<Reply> {
    let read = |path: &str| {
        let text = input::read_regular(path.as_ref(), Passwd::SIZE_LIMIT);
        Passwd::from(text.unwrap_or_default().into_bytes())
    };
    let found = read("/etc/passwd").resolve(&read("/etc/group"), name)?;
    let (uid, gid, groups) = (found.uid, found.gid, found.groups);
    Ok(Reply::User(Account { uid, gid, groups }, found.home))
}

/// Takes this process to a user and a folder.
pub fn act_as(actor: &Actor) -> Result<()> {
    if let Some(Account { uid, gid, groups }) = &actor.user {
        let groups = Vec::from_iter(groups.iter().map(|&it| Gid::from_raw(it)));
        let set_groups = || rustix::thread::set_thread_groups(&groups).context("set the groups");
        if (*uid, *gid) != (geteuid().as_raw(), getegid().as_raw()) {
            set_groups()?;
            credentials::set_ids(*uid, *gid)?;
        } else if *uid == 0 && rustix::process::getgroups()? != groups {
            // Only a contained root can. Any other has the groups that the policy gave this init.
            unless(&[libc::EPERM], set_groups())?;
        }
    }
    let enter = |it| std::env::set_current_dir(it).with_context(|| format!("enter {it:?}"));
    actor.cwd.iter().try_for_each(enter)
}

fn enter(run: &Run) -> Result<()> {
    if run.is_merged {
        sys::fd::place(stdout(), 2)?;
    }
    if run.has_callers_terminal {
        terminal::add_no_returns(stdin())?;
    }
    let uid = run.actor.user.as_ref().map(|it| Uid::from_raw(it.uid));
    if uid.is_some_and(|it| it != geteuid()) {
        // Only opening /dev/stdout and its like depends on it.
        let _ = [stdin(), stdout(), stderr()].map(|it| nix::unistd::fchown(it, uid, None));
    }
    act_as(&run.actor)
}

/// It starts from this process's own environment.
pub fn program(run: &Run) -> Result<Program> {
    let string = |word: &OsString| {
        CString::new(word.as_bytes())
            .ok()
            .context("a word has a NUL")
    };
    let args = run.args.iter().map(string).collect::<Result<Vec<_>>>()?;
    ensure!(!args.is_empty(), "the command is empty");
    let env = [&variables::own()[..], &run.env].concat();
    let env = Result::from_iter(variables::last_of_each(&env).map(string))?;
    Ok(Program { args, env })
}

pub fn take_streams(streams: &Stdio) -> Result<()> {
    let mut numbered = (0..).zip(streams);
    Ok(numbered.try_for_each(|(number, stream)| sys::fd::place(stream.as_fd(), number))?)
}

fn prepare(streams: &Stdio, has_terminal: bool) -> Result<()> {
    rustix::process::setpgid(None, None)?;
    if has_terminal {
        termios::tcsetpgrp(&streams[0], rustix::process::getpid())?;
    }
    take_streams(streams)?;
    // Without this the OOM killer still takes the largest process, which is seldom the init.
    let _ = prctl::set_dumpable(true).map(|()| fs::write("/proc/self/oom_score_adj", "1000"));
    Ok(prctl::set_dumpable(false)?)
}
