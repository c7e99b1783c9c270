//! A lasting sandbox, as a command that uses it holds it.

use std::ffi::OsString;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use crate::command::{self, Parent, Streams};
use crate::format::{SANDBOX_VERSION, Stored};
use crate::home::{Call, Notice};
use crate::kept::{self, Kept};
use crate::{Description, Home, PATIENCE, Visit, start};
use base::error::{Context, Result, bail, ensure, unless};
use base::poll;
use base::process::{Channel, Running};
use runtime::backend::protocol::{Account, Actor, Reply, Request, Session};
use runtime::container::{self, Status};
use runtime::store::{Container, Store};

/// What there is of a sandbox just now.
pub(crate) enum State {
    /// It has a supervisor, which may not be ready yet.
    Running(Home),
    Stopped(Kept, Box<Stored>),
    /// Another command is at work on it.
    Changing,
}

impl State {
    pub fn of(store: &Store, name: &str) -> Result<Self> {
        if let Some(home) = Home::find(store, name)?
            && !home.clear()?
        {
            return Ok(Self::Running(home));
        }
        Kept::expire(store, name)?;
        let kept = Kept::find(store, name)?.ok_or_else(|| kept::missing(name))?;
        Ok(match kept.stored()?.filter(|_| !kept.folder.is_busy()) {
            Some(stored) => Self::Stopped(kept, stored.into()),
            None => Self::Changing,
        })
    }
}

/// Repeats an attempt that finds the sandbox between two states.
pub(crate) fn retry<T>(name: &str, mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let started = Instant::now();
    for round in 0u32.. {
        if let Some(done) = attempt()? {
            return Ok(done);
        }
        if started.elapsed() > PATIENCE {
            break;
        }
        std::thread::sleep(Duration::from_millis(round.min(50).into()));
    }
    bail!("the sandbox {name} is busy with another command")
}

/// It does not count as idle while this is held.
pub struct Sandbox {
    pub(crate) home: Home,
    pub(crate) description: Description,
    supervisor: Channel,
    /// Whether this visit has started it without changes that its guest had not saved.
    pub(crate) has_lost_changes: bool,
    pub(crate) container: Container,
    init: Running,
    /// Another user than its own, and that one's `HOME`.
    pub(crate) acting: Option<(Account, Option<OsString>)>,
}

impl Sandbox {
    /// With a `user`, it acts as the one who has that name in the sandbox's own files, if the policy lets it.
    pub fn open(visit: Visit, name: &str, user: Option<String>) -> Result<Self> {
        let sandbox = Self::reach(visit, name)?;
        if let (Status::Paused, _) = container::status(&sandbox.container)? {
            bail!("the sandbox {name} is paused");
        }
        let acting = user.map(|it| sandbox.look_up(it)).transpose()?;
        Ok(Self { acting, ..sandbox })
    }

    /// Starts it if it is stopped. It may be paused.
    pub(crate) fn reach(visit: Visit, name: &str) -> Result<Self> {
        let store = &visit.runtime.store;
        let mut has_lost_changes = false;
        let sandbox =
            retry(name, || match State::of(store, name)? {
                State::Running(home) => Ok(Self::connect(home)?
                    .filter(|it| visit.only_reads || !it.description.is_read_only)),
                State::Changing => Ok(None),
                State::Stopped(kept, stored) => {
                    has_lost_changes |= kept.is(kept::UNSAVED);
                    match start::again(visit, &kept, &stored) {
                        Err(error) if !kept::is_taken(&error) => Err(error),
                        _ => Ok(None),
                    }
                }
            })?;
        Ok(Self {
            has_lost_changes,
            ..sandbox
        })
    }

    /// `None` if its container is ending.
    pub(crate) fn connect(home: Home) -> Result<Option<Self>> {
        if let Some(it) = home.description()? {
            let name = &it.name;
            if let Some((pool, _)) = &it.pool {
                bail!("{name} waits in the pool {pool}. Claim it with --from-pool");
            }
            let is_ours = it.version >= SANDBOX_VERSION;
            ensure!(
                is_ours,
                "an earlier release made {name}, and only that release's commands work on it. Copy its files out with `get`, or delete it"
            );
        }
        let Ok(supervisor) = home.call(&Call::Use) else {
            return Ok(None);
        };
        let heard =
            unless(&[libc::ECONNRESET], supervisor.receive()).context("wait for the sandbox")?;
        let Some(Notice::Done(admitted)) = heard.flatten() else {
            return Ok(None);
        };
        admitted?;
        let Some((description, container)) = home.description()?.zip(home.store.find(&home.id)?)
        else {
            return Ok(None);
        };
        let init = container::status(&container)?.1;
        Ok(init.map(|init| Self {
            home,
            description,
            supervisor,
            container,
            init,
            acting: None,
            has_lost_changes: false,
        }))
    }

    /// Makes a call that its supervisor may take long over. `None` if that has ended instead.
    pub(crate) fn ask(&self, call: &Call) -> Result<Option<Notice>> {
        self.supervisor.send(call)?;
        poll::ready([poll::input(self.supervisor.as_fd())], None)?;
        Ok(unless(&[libc::ECONNRESET], self.supervisor.receive())?.flatten())
    }

    fn look_up(&self, name: String) -> Result<(Account, Option<OsString>)> {
        let asked = self.begin(&Request::Lookup(name), Default::default())?;
        let Reply::User(account, home) = self.hear(&asked).context("--user")? else {
            bail!("the sandbox named no user")
        };
        let account = container::admit(&self.container, account)?;
        let home = home.filter(|_| account.uid != self.description.user.0);
        Ok((account, home.map(|it| format!("HOME={it}").into())))
    }

    pub(crate) fn account(&self) -> Account {
        let ((uid, gid), groups) = (self.description.user, self.description.groups.clone());
        let acting = self.acting.clone();
        acting.map_or(Account { uid, gid, groups }, |(account, _)| account)
    }

    pub(crate) fn actor(&self) -> Actor {
        Actor {
            user: Some(self.account()),
            cwd: self.description.cwd.clone(),
        }
    }

    pub(crate) fn parent(&self) -> Parent<'_> {
        Parent::Supervisor(&self.supervisor, &self.container, &self.init)
    }

    /// Opens a session. A stream that is not given is empty, or goes nowhere.
    pub(crate) fn begin(&self, request: &Request, streams: Streams) -> Result<Session> {
        let session = command::open_session(&self.container, streams)?;
        session.send(request).map(|()| session)
    }

    /// The next reply. A failure inside is an error, and so is silence.
    pub(crate) fn hear(&self, session: &Session) -> Result<Reply> {
        match session.receive()? {
            // That reply may have overtaken output, which only the end of the session vouches for.
            Some(Reply::Done) if session.receive()?.is_some() || !session.is_complete() => {}
            Some(reply) => return Ok(reply),
            None => {}
        }
        let reason = self.parent().ending()?.and_then(|it| it.reason);
        bail!("{}", reason.as_deref().unwrap_or(command::NO_SESSION))
    }
}
