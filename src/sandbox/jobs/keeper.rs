//! The process that stands for a job's caller: it stores the output and the ending, keeps the time and passes signals on.
//!
//! It reads a workload's bytes for as long as that likes, so it is jailed, and has only descriptors.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::format::{self, END_SIZE, End};
use super::ring::{PIECE, Ring};
use crate::PATIENCE;
use crate::command::{Deadline, Heard, KILL_PATIENCE, START_PATIENCE, cut_short};
use crate::home::{Call, Notice};
use base::error::{Context, Result};
use base::process::{Channel, Ending, Helper, How, Job, Life, helpers};
use base::{poll, pump};
use bundle::Binding;
use linux::enforce::cgroup::OomCounter;
use runtime::backend::protocol::{Reply, Request, Session};
use runtime::store::Store;

/// For the supervisor to say why the sandbox has ended.
const MOMENT: Duration = Duration::from_secs(1);
/// In characters, so that an ending fits the room that was taken for it.
const LONGEST_REASON: usize = 600;

const STOPPED: &str = "the sandbox was stopped, or has ended";
const UNKNOWN: &str =
    "its processes have ended, and only the shell that started them has seen their status";

/// Its descriptors are the session, the pipe with the output, and the job's three files. A job that keeps its
/// sandbox from being idle also has a connection to the supervisor.
#[derive(Serialize, Deserialize)]
pub struct KeepJob {
    pub(super) request: Request,
    pub(super) timeout: Option<Duration>,
    pub(super) grace: Duration,
    pub(super) store: Store,
    /// That of the sandbox's container.
    pub(super) id: String,
}

impl Job for KeepJob {
    const NAME: &str = "job";

    fn helper(&self) -> Helper {
        Helper {
            name: "the job's keeper",
            title: Some(c"stockade-job"),
            life: Life::Own,
            own_session: true,
            jail: Some(&[libc::SYS_pread64, libc::SYS_pwrite64, libc::SYS_fdatasync]),
            ..helpers::RELAY
        }
    }

    fn run(self, descriptors: Vec<OwnedFd>, maker: Channel) -> Option<u8> {
        let mut keeper = maker.conclude(self.begin(descriptors))?;
        drop(maker);
        let ending = keeper.keep().unwrap_or_else(|it| Ending::of_error(&it));
        let finished = format::now();
        keeper.record(ending.clone(), finished).ok()?;
        keeper.keep_late_output(ending, finished).ok().map(|()| 0)
    }
}

impl KeepJob {
    fn begin(self, mut descriptors: Vec<OwnedFd>) -> Result<Keeper> {
        let channel = |socket: OwnedFd| Channel::from(UnixStream::from(socket));
        let supervisor = descriptors.split_off(5).pop().map(channel);
        let own = descriptors
            .try_into()
            .ok()
            .context("a descriptor is missing")?;
        let [session, pipe, output, end, signals]: [OwnedFd; 5] = own;
        let session = Session::new(channel(session), PATIENCE)?;
        rustix::io::ioctl_fionbio(&pipe, true)?;
        let record = self.store.get(&self.id)?.record;
        let oom = record.cgroup.oom_counter();
        self.helper().enter_jail()?;
        let kills_before = oom.as_ref().map_or(0, OomCounter::kills);
        session.send(&self.request)?;
        let is_command = matches!(self.request, Request::Run(_));
        Ok(Keeper {
            session: Some(session),
            supervisor,
            pipe: Some(pipe),
            output: Ring(output.into()),
            end: end.into(),
            signals,
            piece: vec![0; PIECE],
            count: 0,
            stored: 0,
            lost: None,
            own_output: None,
            is_complete: false,
            start_by: Instant::now() + START_PATIENCE,
            deadline: Deadline::new(self.timeout.map(|it| Instant::now() + it), self.grace),
            limits: record.spec().linux.resources.binding(),
            oom,
            heard: Heard {
                timeout: self.timeout,
                has_started: !is_command,
                kills_before,
                ..Heard::default()
            },
        })
    }
}

struct Keeper {
    /// Until it is over.
    session: Option<Session>,
    supervisor: Option<Channel>,
    /// Until its end.
    pipe: Option<OwnedFd>,
    output: Ring,
    end: File,
    signals: OwnedFd,
    piece: Vec<u8>,
    /// The bytes that have come, and those of them that were stored.
    count: u64,
    stored: u64,
    /// Why those differ.
    lost: Option<String>,
    /// How many of the bytes are the command's own, if it has left something that writes more.
    own_output: Option<u64>,
    is_complete: bool,
    start_by: Instant,
    deadline: Deadline,
    limits: Binding,
    oom: Option<OomCounter>,
    heard: Heard,
}

impl Keeper {
    /// Returns once the job has ended, and all of its output is stored.
    fn keep(&mut self) -> Result<Ending> {
        while self.session.is_some() && self.own_output.is_none_or(|it| self.count < it) {
            let start_by = Some(self.start_by).filter(|_| !self.heard.has_started);
            let times = [self.deadline.next, start_by].into_iter().flatten();
            self.turn(times.min())
                .inspect_err(|_| self.session = None)?;
            if self.heard.exit.is_some() {
                self.deadline.next = None;
            } else if self.deadline.is_over() {
                self.heard.is_late = true;
                match self.deadline.escalate(KILL_PATIENCE) {
                    Some(request) => self.send(&request),
                    None => self.ask_for_restart(),
                }
            } else if !self.heard.has_started && self.start_by <= Instant::now() {
                self.ask_for_restart();
            }
        }
        Ok(self.ending())
    }

    /// The job has ended, so it no longer keeps the sandbox from being idle.
    fn keep_late_output(mut self, ending: Ending, finished: u64) -> Result<()> {
        self.supervisor = None;
        let mut whole = self.lost.is_none().then_some(ending);
        while self.session.is_some() {
            self.turn(None)?;
            if let Some(cause) = &self.lost
                && let Some(ending) = whole.take()
            {
                self.record(with_loss(ending, cause), finished)?;
            }
        }
        Ok(())
    }

    fn turn(&mut self, until: Option<Instant>) -> Result<()> {
        let Some(session) = &self.session else {
            return Ok(());
        };
        let mut watched = vec![session.as_fd(), self.signals.as_fd()];
        watched.extend(self.pipe.as_ref().map(AsFd::as_fd));
        let ready = poll::ready(watched.into_iter().map(poll::input), until.map(poll::until))?;
        match ready[0].then(|| session.receive()).transpose()? {
            Some(Some(Reply::Wrote(count))) => self.own_output = Some(count),
            Some(Some(reply)) => self.heard.note(reply),
            Some(None) => {
                self.is_complete = self.session.take().is_some_and(|it| it.is_complete());
                while self.store() {}
            }
            None => {}
        }
        let mut signal = [0];
        if ready[1] && pump::read(self.signals.as_fd(), &mut signal[..]) == Some(1) {
            self.send(&match signal[0].into() {
                libc::SIGKILL => Request::End,
                signal => Request::SignalGroup(signal),
            });
        }
        if ready.get(2) == Some(&true) {
            self.store();
        }
        Ok(())
    }

    /// Returns whether there was anything to read. On a full disk the job goes on, and its ending says what was lost.
    fn store(&mut self) -> bool {
        let read = |pipe: &OwnedFd| pump::read(pipe.as_fd(), &mut self.piece[..]);
        let Some(length) = self.pipe.as_ref().and_then(read) else {
            self.pipe = None;
            return false;
        };
        self.count += length as u64;
        match self.output.append(self.stored, &self.piece[..length]) {
            Ok(()) => self.stored += length as u64,
            Err(error) => self.lost = Some(error.to_string()),
        }
        length > 0
    }

    /// One that comes too late shows as the end of the session.
    fn send(&self, request: &Request) {
        let _ = self.session.as_ref().map(|it| it.send(request));
    }

    /// The init does not answer, so every process has to go, which ends the session. A paused sandbox is not
    /// restarted, and its init answers once it is resumed.
    fn ask_for_restart(&mut self) {
        let asked = self.supervisor.as_ref().map(|it| it.send(&Call::Restart));
        if !matches!(asked, Some(Ok(()))) {
            // If the sandbox has ended already, it has said why.
            self.session = None;
        }
        self.start_by = Instant::now() + KILL_PATIENCE;
        if self.deadline.is_ending {
            self.deadline.next = Some(self.start_by);
        }
    }

    /// How the sandbox has ended, if it has.
    fn sandbox(&self) -> Option<Ending> {
        let told = self.supervisor.as_ref().and_then(|supervisor| {
            poll::ready([poll::input(supervisor.as_fd())], Some(MOMENT)).ok()?[0].then_some(())?;
            match supervisor.receive() {
                Ok(Some(Notice::Ended(ending))) => Some(ending),
                _ => None,
            }
        });
        told.or((!self.is_complete).then(|| Ending::new(How::Failed, STOPPED)))
    }

    fn ending(&self) -> Ending {
        let was_killed = self
            .oom
            .as_ref()
            .is_some_and(|it| it.kills() > self.heard.kills_before);
        let Some(exit) = &self.heard.exit else {
            return self.heard.ending(self.sandbox(), was_killed, self.limits);
        };
        if let Some(supervisor) = self.supervisor.as_ref().filter(|_| was_killed) {
            // It may have ended since.
            let _ = supervisor.send(&Call::Survived);
        }
        let own = match exit.is_unknown {
            true => Ending::new(How::Exited, UNKNOWN),
            false => self.heard.ending(None, was_killed, self.limits),
        };
        match &self.lost {
            Some(cause) => with_loss(own, cause),
            None if self.session.is_none() && !self.is_complete => cut_short(own, self.sandbox()),
            None => own,
        }
    }

    fn record(&self, mut ending: Ending, finished: u64) -> Result<()> {
        let shorten = |text: String| String::from_iter(text.chars().take(LONGEST_REASON));
        ending.reason = ending.reason.map(shorten);
        let finished = Some(finished);
        let mut text = serde_json::to_vec(&End { ending, finished })?;
        // It may take the place of a longer one.
        text.resize(text.len().max(END_SIZE), b' ');
        // No ending is on the disk before the output is. If that fails, the ending is still worth having.
        let _ = self.output.0.sync_data();
        self.end.write_all_at(&text, 0)?;
        Ok(self.end.sync_data()?)
    }
}

fn with_loss(ending: Ending, cause: &str) -> Ending {
    let reason = format!("some of its output could not be stored: {cause}");
    ending.because(How::Failed, reason)
}
