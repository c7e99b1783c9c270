//! Runs one command in a lasting sandbox, and passes on its streams and its signals.

mod ending;

use std::ffi::OsString;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nix::sys::signal::SigSet;
use rustix::stdio::{stderr, stdout};
use rustix::termios;

use super::client::{self, Sandbox};
use super::home;
use super::report::{Ending, Report};
use super::watcher;
use crate::protocol::{Ended, Errand, Nudge, Order, Reply, Run};
use base::error::{Context, Result, bail};
use base::link::Channel;
use base::process::{Running, Signals, status_after};
use base::pump::{LAST_CALL, Pumps};
use bundle::{ConsoleSize, Process, User};
use runtime::container::{self, Denials, Job, JobControl, NOT_FORWARDED};

use base::{fd, log};

/// How long a sandbox's init gets to kill a command, before all of the sandbox's processes are.
const KILL_PATIENCE: Duration = Duration::from_secs(20);

/// And to start one.
const START_PATIENCE: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Invocation {
    pub command: Vec<OsString>,
    pub env: Vec<OsString>,
    pub workdir: Option<PathBuf>,
    /// Its end is like the timeout.
    pub owner: Option<Running>,
    pub terminal: bool,
    pub job: Job,
    /// It takes a word with the gateway.
    pub counts_denials: bool,
}

/// A command that is under way.
struct Attended<'a> {
    sandbox: &'a Sandbox,
    channel: Channel,
    signals: Signals,
    pumps: Pumps,
    job_control: JobControl,
    owner: Option<Running>,
    has_started: bool,
    ended: Option<Ended>,
    is_late: bool,
    /// The status that it has if it died of a signal that was passed on.
    if_obeyed: Option<u8>,
}

fn window() -> ConsoleSize {
    termios::tcgetwinsize(stdout())
        .map(|it| ConsoleSize {
            height: it.ws_row,
            width: it.ws_col,
        })
        .unwrap_or_default()
}

impl Sandbox {
    pub fn exec(&self, invocation: Invocation) -> Result<Report> {
        let Invocation {
            command,
            workdir,
            terminal,
            job,
            ..
        } = invocation;
        let [command, own] = container::conceal(&self.container, command, invocation.env)?;
        let (user, home) = self.acting.clone().map_or_else(
            || self.admit(self.description.user()).map(|it| (it, None)),
            Ok,
        )?;
        let env = [
            self.description.env.clone(),
            Vec::from_iter(
                home.into_iter()
                    .chain(terminal.then(|| "TERM=xterm".into())),
            ),
            own,
        ]
        .concat();
        let reservation = self.reserve();
        let (cgroup, started) = (&self.container.record.cgroup, Instant::now());
        let kills = cgroup.oom_kills();
        let denials = invocation
            .counts_denials
            .then(|| Denials::watch(&self.container))
            .flatten();

        let signals = Signals::catch(SigSet::all())?;
        let mut pumps = Pumps::default();
        let mut job_control = JobControl::default();
        if terminal {
            job_control.take_terminal()?;
        }
        let streams = pumps.interpose(|_, _| true)?;
        let run = Run {
            args: command,
            env,
            terminal: terminal.then(window),
            is_merged: fd::is_same(stdout(), stderr())?,
        };
        let cwd = workdir
            .map(|it| {
                Path::new(self.description.cwd.as_deref().unwrap_or_default())
                    .join(it)
                    .into()
            })
            .or(self.description.cwd.clone());
        let channel = client::begin(
            &self.home,
            &Order {
                user: (user.uid, user.gid),
                groups: user.additional_gids,
                cwd,
                errand: Errand::Run(run),
            },
            streams,
        )?;
        let mut attended = Attended {
            sandbox: self,
            channel,
            signals,
            pumps,
            job_control,
            owner: invocation.owner,
            has_started: false,
            ended: None,
            is_late: false,
            if_obeyed: None,
        };
        let is_delivered = attended.follow(job, terminal)?;

        let was_killed = cgroup.oom_kills() > kills;
        if was_killed && attended.ended.is_some() {
            // It may have ended since.
            let _ = self.watcher.signal(watcher::SURVIVED);
        }
        let mut report = attended.report(job, was_killed)?;
        self.note_full_host(reservation.as_ref(), &mut report);
        if let Err(error) = is_delivered
            && !attended.is_late
            && attended.if_obeyed != Some(report.own_status())
        {
            (report.ended, report.reason) = (Ending::Failed, Some(error.to_string()));
        }
        report.wall_seconds = Some(started.elapsed().as_secs_f64());
        report.sandbox = Some(self.home.id.clone());
        report.deny(
            &denials
                .map(Denials::take)
                .transpose()
                .map_err(log::warn)
                .ok()
                .flatten()
                .unwrap_or_default(),
        );
        Ok(report)
    }

    /// Ends a sandbox that was made or claimed for one command, and records how that ended.
    pub fn conclude(&self, report: &Report, waits: bool) -> Result<()> {
        if let (Ending::Timeout, Some(reason)) = (report.ended, &report.reason) {
            container::note_reclaim(&self.container.record, reason.clone());
        }
        // It is only for the audit log, and the sandbox may be gone.
        let _ = self.home.folder.write(
            home::STATUS,
            report.own_status().to_string().as_bytes(),
            0o600,
        );
        self.home.delete(waits)
    }

    /// From now on it acts as the user that `name` has in the sandbox's own files, if the policy lets it.
    pub fn act_as(&mut self, name: String) -> Result<()> {
        let asked = client::begin(
            &self.home,
            &self.order(Errand::Lookup(name)),
            Default::default(),
        )?;
        let Reply::User(uid, gid, home, additional_gids) = self.hear(&asked).context("--user")?
        else {
            bail!("the sandbox named no user")
        };
        let user = self.admit(User {
            uid,
            gid,
            additional_gids,
            ..User::default()
        })?;
        let home = home.filter(|_| user.uid != self.description.user.0);
        self.acting = Some((user, home.map(|it| format!("HOME={it}").into())));
        Ok(())
    }

    /// Has the policy judge and record a process of this user's, and returns who it is to be.
    fn admit(&self, user: User) -> Result<User> {
        let mut process: Process = self
            .container
            .record
            .spec()
            .process
            .clone()
            .unwrap_or_default();
        process.user = user;
        container::admit(&self.container, process)
    }
}

impl Attended<'_> {
    /// One that comes too late shows as the end of the session.
    fn nudge(&self, nudge: Nudge) {
        let _ = self.channel.send(&nudge);
    }

    fn signal(&self, signal: i32, to_group: bool) {
        self.nudge(Nudge::Signal {
            signal,
            to_group,
            is_final: false,
        });
    }

    /// Until the session is over. Returns whether all of its output was delivered.
    fn follow(&mut self, job: Job, has_terminal: bool) -> Result<Result<()>> {
        let mut deadline = job.timeout.map(|it| Instant::now() + it);
        let (mut is_told, start_by) = (false, Instant::now() + START_PATIENCE);
        let mut is_hurried = false;
        let mut steps = [
            (!job.grace.is_zero()).then_some((
                Nudge::Signal {
                    signal: libc::SIGTERM,
                    to_group: false,
                    is_final: true,
                },
                job.grace,
            )),
            Some((Nudge::End, KILL_PATIENCE)),
        ]
        .into_iter()
        .flatten();
        loop {
            let left = deadline.map(|it| it.saturating_duration_since(Instant::now()));
            if left == Some(Duration::ZERO) {
                // Once the command has ended, only a reader that has stalled is waited for.
                if self.ended.is_some() && !std::mem::replace(&mut is_hurried, true) {
                    // Its session may be waiting for late output, and stops that at any signal.
                    self.signal(0, false);
                    deadline = Some(Instant::now() + LAST_CALL);
                    continue;
                }
                if self.ended.is_some() {
                    self.is_late |= !is_told;
                    return Ok(Err(base::error::Error::new(
                        "write the workload's output: its reader has stalled",
                    )));
                }
                self.is_late = true;
                let Some((nudge, time)) = steps.next() else {
                    return self.sandbox.watcher.signal(watcher::RESTART).map(Ok);
                };
                self.nudge(nudge);
                deadline = Some(Instant::now() + time);
                continue;
            }
            let to_start = start_by.saturating_duration_since(Instant::now());
            if !self.has_started && to_start.is_zero() {
                return self.sandbox.watcher.signal(watcher::RESTART).map(Ok);
            }
            let left = if self.has_started {
                left
            } else {
                Some(left.map_or(to_start, |it| it.min(to_start)))
            };
            let watched = [self.channel.as_fd(), self.signals.as_fd()]
                .into_iter()
                .chain(self.owner.as_ref().map(AsFd::as_fd));
            let ready = self.pumps.turn(&Vec::from_iter(watched), left)?;
            if ready.get(2) == Some(&true) {
                (self.owner, deadline) = (None, Some(Instant::now()));
            }
            match ready[0]
                .then(|| self.channel.receive())
                .transpose()
                .context("hear from the sandbox")?
            {
                Some(None) => break,
                Some(Some(Reply::Started)) => self.has_started = true,
                Some(Some(Reply::Stopped)) if has_terminal => self.suspend(deadline)?,
                Some(Some(Reply::Ended(ended))) if self.ended.is_none() => {
                    is_told = self.is_late
                        || self.if_obeyed == Some(base::process::exit_status(ended.status));
                    deadline = if is_told {
                        Some(Instant::now() + LAST_CALL)
                    } else {
                        deadline.map(|it| it.max(Instant::now() + LAST_CALL))
                    };
                    self.ended = Some(ended);
                }
                Some(Some(Reply::Failed(failure))) => return Err(failure.distrust()),
                _ => {}
            }
            let Some(info) = ready[1].then(|| self.signals.next()).transpose()? else {
                continue;
            };
            match info.ssi_signo as i32 {
                libc::SIGALRM => deadline = Some(Instant::now()),
                libc::SIGWINCH if has_terminal => self.nudge(Nudge::Resize(window())),
                libc::SIGTSTP => {
                    self.signal(libc::SIGSTOP, true);
                    self.suspend(deadline)?;
                }
                signal if self.ended.is_some() && status_after(signal).is_some() => {
                    deadline = Some(Instant::now())
                }
                signal if !NOT_FORWARDED.contains(&signal) => {
                    self.if_obeyed = status_after(signal).or(self.if_obeyed);
                    self.signal(signal, info.ssi_code == libc::SI_KERNEL);
                }
                _ => {}
            }
        }
        self.pumps.patience =
            deadline.map(|it| it.saturating_duration_since(Instant::now()).max(LAST_CALL));
        Ok(std::mem::take(&mut self.pumps).finish(Some(&self.signals)))
    }

    fn suspend(&mut self, deadline: Option<Instant>) -> Result<()> {
        self.pumps.turn(&[], Some(Duration::ZERO))?;
        let stopped = self.job_control.stop(deadline);
        self.signal(libc::SIGCONT, true);
        stopped
    }
}
