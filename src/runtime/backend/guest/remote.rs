//! A workload in a guest, as its monitor drives it.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::time::Duration;

use rustix::termios::{self, OptionalActions, OutputModes, Winsize};

use super::{Boot, Export, Held, MEMORY_OF_MONITORS, Machine, translate};
use crate::backend;
use crate::backend::console::Console;
use crate::backend::monitor::{Guest, Role, Stdio};
use crate::backend::protocol::{Reply, Request, Session};
use crate::store::{Container, Kind};
use base::error::{Context, Error, Result, bail};
use base::input::MIB;
use base::process::{Channel, KILLED, helpers};
use base::{fd, log};
use bundle::ConsoleSize;
use linux::enforce::cgroup::OomCounter;
use linux::network::hop::own_network;

pub struct Remote<'a> {
    container: &'a Container,
    role: Role<'a>,
    machine: Box<dyn Machine + 'a>,
    /// Only the monitor of the guest's owner has these three.
    boot: Option<Box<dyn Boot + 'a>>,
    booted: Option<(Held, Console)>,
    /// They are kept until `start`, at which the container may have to be created again.
    stdio: Option<Stdio>,
    session: Option<Session>,
    /// How many OOM kills the guest's cgroup on the host had before this workload, and their counter.
    oom: Option<(u64, OomCounter)>,
    status: Option<u8>,
    out_of_memory: bool,
}

impl<'a> Remote<'a> {
    pub fn boxed(
        container: &'a Container,
        role: Role<'a>,
        machine: impl Machine + 'a,
        boot: Option<impl Boot + 'a>,
    ) -> Result<Box<dyn Guest + 'a>> {
        Ok(Box::new(Self {
            container,
            role,
            machine: Box::new(machine),
            boot: boot.map(|it| Box::new(it) as Box<dyn Boot>),
            booted: None,
            stdio: None,
            session: None,
            oom: None,
            status: None,
            out_of_memory: false,
        }))
    }

    fn export(&self) -> Result<Export> {
        let export = Export::lock(self.machine.folder())?;
        export.or_not_running(format_args!("its {} has ended", self.machine.title()))
    }

    /// Takes the workload as far as its gate in the guest.
    fn open(&mut self, stdio: Stdio) -> Result<()> {
        let container = self.container;
        let mut workload = match self.role {
            Role::First(_) => translate::first(container)?,
            Role::Exec(exec) => translate::exec(&container.record, exec.confined),
        };
        workload.is_merged = fd::is_same(&stdio[1], &stdio[2])?;
        let settings = termios::tcgetattr(&stdio[0]);
        workload.has_callers_terminal =
            settings.is_ok_and(|it| !it.output_modes.contains(OutputModes::ONLCR));
        self.machine.adapt(container, &mut workload)?;
        let request = match self.role {
            Role::Exec(_) => Request::Exec(Box::new(workload)),
            Role::First(_) => {
                let found;
                let server = match self.booted.as_ref().and_then(|(it, _)| it.server.as_ref()) {
                    Some(own) => own,
                    None => {
                        found = self.machine.file_server()?;
                        &found
                    }
                };
                let views = self.machine.views(container, &workload);
                self.export()?
                    .add(container, &mut workload.spec, views, server)?;
                Request::Create(Box::new(workload))
            }
        };
        self.session = Some(self.machine.session(Some(stdio))?);
        self.ask(&request).map(drop)
    }

    fn session(&self) -> Result<&Session> {
        let session = self.session.as_ref();
        session.context("the workload has not been created")
    }

    fn ask(&self, request: &Request) -> Result<Reply> {
        let reply = self.session()?.ask(request)?;
        let reply = reply.or_not_running(format_args!("its {} hung up", self.machine.title()));
        reply.map_err(|error| self.explain(error))
    }

    /// A guest that no longer listens shows as the end of the session.
    fn notify(&self, request: &Request) {
        let _ = self.session().and_then(|session| session.send(request));
    }

    fn explain(&self, error: Error) -> Error {
        match &self.booted {
            Some((_, console)) => console.explain(error),
            None => error,
        }
    }

    fn has_host_killed(&self) -> bool {
        matches!(&self.oom, Some((before, counter)) if counter.kills() > *before)
    }
}

impl Guest for Remote<'_> {
    fn create(&mut self, stdio: Stdio, spare: Option<Channel>) -> Result<()> {
        if let Ok(mut settings) = termios::tcgetattr(&stdio[0]) {
            // The terminal in the guest does the echoing, the line editing and the signals.
            settings.make_raw();
            termios::tcsetattr(&stdio[0], OptionalActions::Now, &settings)
                .context("make the terminal raw")?;
        }
        // A file server with leased ids has to find its way through the export.
        rustix::process::umask(0o022.into());
        let owner = self
            .container
            .guest_owner()
            .or_not_running("find its guest")?;
        let counter = owner
            .as_ref()
            .unwrap_or(self.container)
            .record
            .cgroup
            .oom_counter();
        let before = counter.as_ref().map(OomCounter::kills);
        self.oom = before.zip(counter);
        if let Some(guest) = &mut self.boot {
            let (spare, console) = spare.map(Held::take).transpose()?.unzip();
            let console = console.map_or_else(Console::new, Ok)?;
            let held = guest.boot(spare, &console);
            self.booted = Some((held.map_err(|error| console.explain(error))?, console));
            let [input, output, errors] = stdio.each_ref().map(OwnedFd::try_clone);
            self.stdio = Some([input?, output?, errors?]);
        }
        match self.container.record.options.kind {
            Kind::Spare => Ok(()),
            _ => self.open(stdio),
        }
    }

    fn offer(&mut self, listener: UnixListener) -> Result<()> {
        let (held, console) = self.booted.take().context("it has no guest")?;
        let parking = own_network()?;
        helpers::MONITOR.enter_jail()?;
        held.offer(&console, parking, listener)
    }

    fn start(&mut self, size: Option<Winsize>) -> Result<()> {
        if let (Some(guest), Some((held, console)), Some(stdio)) =
            (&mut self.boot, &mut self.booted, self.stdio.take())
        {
            let connected = guest.connect(held, console)?;
            if connected.is_outdated {
                let id = self.container.record.id.clone();
                self.session = None;
                self.export()?.remove(&id)?;
                self.machine.tell(&Request::Delete { id })?;
                self.open(stdio)?;
            }
            if let Some(cards) = connected.cards {
                self.ask(&Request::Cards(cards))
                    .context("set up the guest's network")?;
            }
            self.booted
                .iter_mut()
                .for_each(|(held, _)| held.server = None);
        }
        size.into_iter().for_each(|it| self.resize(it));
        match self.ask(&Request::Start)? {
            Reply::Done => Ok(()),
            _ => bail!("the container's process died before it was started"),
        }
    }

    fn events(&self) -> BorrowedFd<'_> {
        (self.session.as_ref().map(AsFd::as_fd)).unwrap_or(self.container.folder.as_fd())
    }

    fn period(&self) -> Option<Duration> {
        self.boot.as_ref()?.period()
    }

    /// The session ends only once all of its output has been delivered. A guest that has to end does so with the monitor.
    fn status(&mut self, has_event: bool) -> Result<Option<u8>> {
        let title = self.machine.title();
        if !has_event {
            let failure = self.boot.as_mut().and_then(|it| it.look().err());
            let report = |why| log::error(format_args!("the {title} is ended, since {why}"));
            return Ok(failure.map(report).map(|()| KILLED));
        }
        match (self.session()?.receive()?, self.status) {
            (Some(Reply::Exited(exit)), None) => {
                let lost = backend::of(&self.container.record).status_after_oom_kill();
                let was_taken = Some(exit.status) == lost && self.has_host_killed();
                self.status = Some(if was_taken { KILLED } else { exit.status });
                self.out_of_memory = exit.out_of_memory || was_taken;
                Ok(None)
            }
            (Some(_), _) => bail!("the {title} sent a message that nobody asked for"),
            (None, Some(status)) => Ok(Some(status)),
            (None, None) => {
                if self.booted.is_some() && !self.has_host_killed() {
                    let error = Error::new(format!("the {title} ended before its workload"));
                    log::error(self.explain(error));
                }
                Ok(Some(KILLED))
            }
        }
    }

    fn signal(&mut self, signal: i32) {
        self.notify(&Request::Signal(signal));
    }

    fn resize(&mut self, size: Winsize) {
        self.notify(&Request::Resize(ConsoleSize {
            height: size.ws_row,
            width: size.ws_col,
        }));
    }

    /// Engines learn of an OOM kill only from the container's cgroup on the host, which knows nothing of the guest's.
    /// So the monitor runs its cgroup out of memory, and ends as its workload did.
    fn before_exit(&mut self) {
        let process = self.container.record.spec().process.as_ref();
        // Where nothing may be killed, the kernel would make us wait for memory without end.
        let is_immune = process.is_some_and(|it| it.oom_score_adj == Some(-1000));
        let limit = || match self.role {
            Role::Exec(_) => None,
            _ if self.container.record.is_member() => Some(MEMORY_OF_MONITORS),
            _ if !self.booted.as_ref()?.0.is_running() => None,
            _ => self.boot.as_ref()?.memory_on_host(),
        };
        let mut taken = 0;
        while self.out_of_memory && !is_immune && limit().is_some_and(|it| taken <= it) {
            std::hint::black_box(vec![1u8; MIB as usize].leak());
            taken += MIB;
        }
    }
}
