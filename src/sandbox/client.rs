//! A lasting sandbox, as a command that uses it holds it.

use std::ffi::OsString;

use crate::command::{self, Parent, Streams};
use crate::format::SANDBOX_VERSION;
use crate::home::{self, Call, Notice};
use crate::{Description, Home};
use base::error::{Context, Result, bail};
use base::process::{Channel, Running};
use runtime::backend::protocol::{Account, Actor, Reply, Request, Session};
use runtime::container::{self, Runtime, Status};
use runtime::store::Container;

/// What it takes to start a sandbox that has stopped.
#[derive(Clone, Copy)]
pub struct Visit<'a> {
    pub runtime: &'a Runtime,
    /// The caller's environment, which has the values of its secrets.
    pub callers: &'a [OsString],
    pub(crate) only_reads: bool,
}

impl<'a> Visit<'a> {
    pub fn new(runtime: &'a Runtime, callers: &'a [OsString]) -> Self {
        Self {
            runtime,
            callers,
            only_reads: false,
        }
    }

    /// For `get` and `ls`, which work even if no command may run.
    pub fn to_read(self) -> Self {
        Self {
            only_reads: true,
            ..self
        }
    }
}

/// It does not count as idle while this is held.
pub struct Sandbox {
    pub(crate) home: Home,
    pub(crate) description: Description,
    supervisor: Channel,
    pub(crate) container: Container,
    init: Running,
    /// Another user than its own, and that one's `HOME`.
    pub(crate) acting: Option<(Account, Option<OsString>)>,
}

impl Sandbox {
    /// With a `user`, it acts as the one who has that name in the sandbox's own files, if the policy lets it.
    pub fn open(visit: Visit, name: &str, user: Option<String>) -> Result<Self> {
        let store = &visit.runtime.store;
        let missing = || {
            home::sweep(store);
            Home::missing(name)
        };
        let home = Home::get(store, name)?;
        let description = home.description()?.ok_or_else(missing)?;
        if let Some((pool, _)) = &description.pool {
            bail!("{name} waits in the pool {pool}. Claim it with --from-pool");
        }
        if description.version < SANDBOX_VERSION && home.folder.is_busy() {
            bail!("an earlier release made {name}, and that release's binary can't be opened");
        }
        let (supervisor, container, init) = loop {
            let supervisor = home.call(&Call::Use).map_err(|_| missing())?;
            let hear = || supervisor.receive().context("wait for the sandbox");
            if let Notice::Ended(_) = hear()?.ok_or_else(missing)? {
                continue;
            }
            let container = store.find(&home.id)?.ok_or_else(missing)?;
            match container::status(&container)? {
                (Status::Paused, _) => bail!("the sandbox {name} is paused"),
                (_, Some(init)) => break (supervisor, container, init),
                // The supervisor is about to notice, and may start it again.
                _ => drop(hear()?),
            }
        };
        let mut sandbox = Self {
            home,
            description,
            supervisor,
            container,
            init,
            acting: None,
        };
        sandbox.acting = user.map(|it| sandbox.look_up(it)).transpose()?;
        Ok(sandbox)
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
