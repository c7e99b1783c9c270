//! A lasting sandbox, as a command that uses it holds it.

use std::ffi::OsString;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant, SystemTime};

use rustix::fs::{FlockOperation, flock};
use rustix::io::retry_on_intr;

use super::home::{self, Description, Fate, Home};
use crate::protocol::{Errand, Order, Reply};
use base::error::{Context, Result, bail, ensure};
use base::link::{Channel, relay};
use base::process::Running;
use bundle::User;
use runtime::container::{self, Status};
use runtime::store::{Container, Store};

const MAX_REPLY: usize = 64 << 10;
/// For one reply, or for a new container after the last has ended.
pub(super) const PATIENCE: Duration = Duration::from_secs(180);
const PAUSE: Duration = Duration::from_millis(10);

/// It does not count as idle while this is held.
pub struct Sandbox {
    pub home: Home,
    pub description: Description,
    pub(super) watcher: Running,
    pub(super) container: Container,
    pub(super) init: Running,
    /// Another user than its own, and that one's `HOME`.
    pub(super) acting: Option<(User, Option<OsString>)>,
    activity: File,
    /// How much of that file is about earlier containers.
    known: u64,
}

/// Opens a session. A stream that is not given is empty, or goes nowhere.
pub(super) fn begin(home: &Home, order: &Order, streams: [Option<OwnedFd>; 3]) -> Result<Channel> {
    let null = || {
        File::options()
            .read(true)
            .write(true)
            .open("/dev/null")
            .map(Into::into)
    };
    let [input, output, errors] = streams.map(|it| it.map_or_else(null, Ok));
    let control = relay::connect(
        &home.folder.path().join(home::LINK),
        Some([input?, output?, errors?]),
    )?;
    let channel = Channel::new(control, MAX_REPLY, Some(PATIENCE))?;
    channel.send(order).map(|()| channel)
}

impl Sandbox {
    pub fn open(store: &Store, name: &str) -> Result<Self> {
        let missing = || {
            home::sweep(store);
            Home::missing(name)
        };
        let home = Home::find(store, name)?.ok_or_else(|| Home::missing(name))?;
        let activity = home.activity(false).map_err(|_| missing())?;
        retry_on_intr(|| flock(&activity, FlockOperation::LockShared))?;
        activity.set_modified(SystemTime::now())?;
        let description = home.description()?.ok_or_else(missing)?;
        if let Some((pool, _)) = &description.pool {
            bail!("{name} waits in the pool {pool}. Claim it with --from-pool");
        }
        let watcher = home::find(&description.watcher)?.ok_or_else(missing)?;
        let started = Instant::now();
        loop {
            let known = activity.metadata()?.len();
            if let Some(container) = store.find(&home.id).ok().flatten() {
                match container::status(&container)? {
                    (Status::Running, Some(init)) if !container.folder.is_busy() => {
                        return Ok(Self {
                            home,
                            description,
                            watcher,
                            container,
                            init,
                            acting: None,
                            activity,
                            known,
                        });
                    }
                    (Status::Paused, _) => bail!("the sandbox {name} is paused"),
                    _ => {}
                }
            }
            if watcher.exits_within(PAUSE)? {
                return Err(missing());
            }
            ensure!(
                started.elapsed() < PATIENCE,
                "the sandbox {name} does not come back"
            );
        }
    }

    /// Its container's, once a session has ended without a word. `None` if that still runs.
    pub(super) fn fate(&self) -> Result<Option<Fate>> {
        let started = Instant::now();
        loop {
            let (is_gone, mut line) = (self.watcher.exits_within(PAUSE)?, [0; 32]);
            let length = self.activity.read_at(&mut line, self.known)?;
            let fate = line[..length]
                .split(|&byte| byte == b'\n')
                .next()
                .and_then(|it| serde_json::from_slice(it).ok());
            let has_ended = self.init.exits_within(Duration::ZERO)?;
            if fate.is_some()
                || is_gone
                || started.elapsed()
                    > if has_ended {
                        PATIENCE
                    } else {
                        Duration::from_secs(1)
                    }
            {
                return Ok(fate.or((is_gone || has_ended).then_some(Fate::Died)));
            }
        }
    }

    pub(super) fn order(&self, errand: Errand) -> Order {
        let acting = self.acting.as_ref().map(|(user, _)| user.clone());
        let user = acting.unwrap_or_else(|| self.description.user());
        Order {
            user: (user.uid, user.gid),
            groups: user.additional_gids,
            cwd: self.description.cwd.clone(),
            errand,
        }
    }

    /// The next reply. A failure inside is an error, and so is silence.
    pub(super) fn hear(&self, channel: &Channel) -> Result<Reply> {
        match channel.receive().context("hear from the sandbox")? {
            Some(Reply::Failed(failure)) => Err(failure.distrust()),
            Some(reply) => Ok(reply),
            None => bail!("{}", self.fate()?.map_or(NO_SESSION, Fate::sentence)),
        }
    }
}

pub(super) const NO_SESSION: &str =
    "the sandbox could start no process, as when it has as many as its cap allows";

impl Fate {
    pub(super) fn sentence(self) -> &'static str {
        match self {
            Self::Deleted => "the sandbox was deleted",
            Self::Idle => "the sandbox was idle for too long",
            Self::Lifetime => "the sandbox has reached the policy's max_lifetime",
            Self::OutOfMemory => {
                "the sandbox ran out of memory. Its processes are gone, and its files are kept"
            }
            Self::Unresponsive => {
                "the sandbox stopped answering. Its processes are gone, and its files are kept"
            }
            Self::Lost => {
                "the sandbox ran out of memory or stopped answering. With holds_root, its files are gone too"
            }
            Self::Died => "the sandbox has ended",
        }
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        // It would only be taken for idle somewhat sooner.
        let _ = self.activity.set_modified(SystemTime::now());
    }
}
