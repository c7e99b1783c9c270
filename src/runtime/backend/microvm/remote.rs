//! A workload in the VM, as its monitor drives it.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rustix::termios::{self, OptionalActions, Winsize};

use super::machine::Machine;
use super::size::{self, Size};
use super::translate;
use crate::backend::console::Console;
use crate::backend::monitor::{Guest, Stdio, hop};
use crate::backend::protocol::{Reply, Request, Session};
use crate::store::Container;
use base::error::{Context, Error, Result, bail};
use base::input::MIB;
use base::mirror::Mirror;
use base::process::{KILLED, Running};
use base::{fd, log};
use bundle::ConsoleSize;
use linux::network::hop::{Hop, has_network};
use linux::network::{dns, taps};
use policy::Confined;

#[derive(Clone, Copy)]
pub enum Purpose<'a> {
    /// The first process of a container that boots a VM.
    Owner(Size),
    /// The first process of a container in another's VM.
    Member,
    Exec(&'a Confined),
}

pub struct Remote<'a> {
    container: &'a Container,
    machine: Machine,
    purpose: Purpose<'a>,
    session: Option<Session>,
    console: Option<Console>,
    qemu: Option<Running>,
    awaits_network: bool,
    hop: Option<Hop>,
    status: Option<u8>,
    out_of_memory: bool,
}

impl<'a> Remote<'a> {
    pub fn new(container: &'a Container, purpose: Purpose<'a>) -> Result<Self> {
        Ok(Self {
            container,
            machine: Machine::of(container)?,
            purpose,
            session: None,
            console: None,
            qemu: None,
            awaits_network: false,
            hop: None,
            status: None,
            out_of_memory: false,
        })
    }

    fn boot(&mut self, size: Size) -> Result<()> {
        let console = self.console.insert(Console::new()?);
        let hop = self.hop.insert(hop::begin()?);
        let boot = || self.machine.boot(self.container, size, console);
        let qemu = hop.0.visit(boot);
        self.qemu = Some(qemu.map_err(|error| console.explain(error))?);
        // CNI and older Dockers have set up the network by now, and the bundle's sysctls may name its interfaces.
        self.awaits_network = self.container.record.decision().egress.is_some() || !has_network()?;
        if !self.awaits_network {
            self.connect()?;
        }
        Ok(())
    }

    /// Gives the guest its network. Docker 28 sets that up only before `start`, which is also when a gateway starts.
    /// Docker then writes its resolver into a `resolv.conf` that is mounted already, so that address must work in the guest.
    fn connect(&self) -> Result<()> {
        let hop = self.hop.as_ref().context("the microVM was never booted")?;
        if !hop::connect(self.container, hop)? {
            return Ok(());
        }
        let asks_docker = dns::resolv_conf(self.container.record.spec())?.is_some();
        let tell = |request| {
            self.machine
                .tell(&request)
                .context("set up the guest's network")
        };
        tell(Request::Network(Box::new(hop.0.visit(taps::join)?)))?;
        if asks_docker {
            tell(Request::Resolver)?;
        }
        Ok(())
    }

    fn share(&self) -> Result<Request> {
        let mut workload = translate::first(self.container)?;
        let server = self.machine.facts()?.virtiofsd.back().find()?;
        let server = server.or_not_running("its microVM has ended")?;
        let confined = &self.container.record.confined;
        let export = self.machine.export()?;
        export.add(&workload.id, &mut workload.spec, confined, &server)?;
        Ok(Request::Create(Box::new(workload)))
    }

    fn session(&self) -> Result<&Session> {
        let session = self.session.as_ref();
        session.context("the workload has not been created")
    }

    fn ask(&self, request: &Request) -> Result<Reply> {
        self.session()?.send(request)?;
        let reply = self.session()?.receive()?;
        let reply = reply.or_not_running("its microVM hung up");
        reply.map_err(|error| self.explain(error))
    }

    /// A guest that no longer listens shows as the end of the session.
    fn notify(&self, request: &Request) {
        let _ = self.session().and_then(|session| session.send(request));
    }

    fn explain(&self, error: Error) -> Error {
        match &self.console {
            Some(console) => console.explain(error),
            None => error,
        }
    }
}

impl Guest for Remote<'_> {
    fn create(&mut self, stdio: Stdio) -> Result<()> {
        if let Ok(mut settings) = termios::tcgetattr(&stdio[0]) {
            // The terminal in the guest does the echoing, the line editing and the signals.
            settings.make_raw();
            termios::tcsetattr(&stdio[0], OptionalActions::Now, &settings)
                .context("make the terminal raw")?;
        }
        // A file server with leased ids has to find its way through the export.
        rustix::process::umask(0o022.into());
        let id = &self.container.record.id;
        let mut request = match self.purpose {
            Purpose::Owner(size) => self.boot(size).and_then(|()| self.share())?,
            Purpose::Member => self.share()?,
            Purpose::Exec(confined) => Request::Exec(Box::new(translate::exec(id, confined))),
        };
        if let Request::Create(workload) | Request::Exec(workload) = &mut request {
            workload.is_merged = fd::is_same(&stdio[1], &stdio[2])?;
        }
        self.session = Some(self.machine.session(Some(stdio))?);
        self.ask(&request).map(drop)
    }

    fn start(&mut self) -> Result<()> {
        if self.awaits_network {
            self.connect()?;
        }
        match self.ask(&Request::Start)? {
            Reply::Done => Ok(()),
            _ => bail!("the container's process died before it was started"),
        }
    }

    fn events(&self) -> BorrowedFd<'_> {
        self.lifeline().unwrap_or(self.container.folder.as_fd())
    }

    fn lifeline(&self) -> Option<BorrowedFd<'_>> {
        self.session.as_ref().map(AsFd::as_fd)
    }

    /// The relay ends the session only once all of its output has been delivered.
    fn status(&mut self, has_event: bool) -> Result<Option<u8>> {
        if !has_event {
            return Ok(None);
        }
        match (self.session()?.receive()?, self.status) {
            (Some(Reply::Exited(exit)), None) => {
                self.status = Some(exit.status);
                self.out_of_memory = exit.out_of_memory;
                Ok(None)
            }
            (Some(_), _) => bail!("the microVM sent a message that nobody asked for"),
            (None, Some(status)) => Ok(Some(status)),
            (None, None) => {
                if self.console.is_some() {
                    log::error(self.explain(Error::new("the microVM ended before its workload")));
                }
                Ok(Some(KILLED))
            }
        }
    }

    fn signal(&mut self, signal: i32, _from_terminal: bool) {
        self.notify(&Request::Signal(signal));
    }

    fn resize(&mut self, size: Winsize) {
        self.notify(&Request::Resize(ConsoleSize {
            height: size.ws_row,
            width: size.ws_col,
        }));
    }

    /// Engines learn of an OOM kill only from the host's cgroup, which knows nothing of the guest's.
    /// So the monitor runs its cgroup out of memory, and ends as its workload did.
    fn before_exit(&mut self) {
        let process = self.container.record.spec().process.as_ref();
        // Where nothing may be killed, the kernel would make us wait for memory without end.
        let is_immune = process.is_some_and(|it| it.oom_score_adj == Some(-1000));
        if !self.out_of_memory || is_immune {
            return;
        }
        let limit = match self.purpose {
            Purpose::Owner(size) => size::host_memory(Some(size)),
            Purpose::Member => size::host_memory(None),
            Purpose::Exec(_) => return,
        };
        let has_ended = |qemu: &Running| qemu.exits_within(Duration::ZERO) != Ok(false);
        for _ in 0..=limit / MIB {
            if self.qemu.as_ref().is_some_and(has_ended) {
                return;
            }
            std::hint::black_box(vec![1u8; MIB as usize].leak());
        }
    }
}
