//! The gateway's parent. The gateway may have been broken into, so this alone writes to the audit log,
//! and decides how much. It reads the gateway's reports in a jail that holds nothing but the log's folder.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::denials::Commands;
use super::{orders, program, secrets};
use crate::audit::{Entry, Event};
use crate::backend::console::Console;
use crate::container::network::Namespace;
use crate::store::{Container, Record, Store};
use base::error::{Context, Error, Result, ensure};
use base::process::{self, Channel, Helper, Job, Running, TARGET, helpers};
use base::{fd, log, poll};
use bundle::NamespaceKind::{Network, User};
use egress::tally::{Seen, Tally};
use linux::enforce::cgroup::Cgroup;
use linux::enforce::namespaces::Handle;

/// Audit lines are at least `PAUSE` apart. Once they have held `ALLOWANCE` destinations, they are `LONG_PAUSE` apart.
const PAUSE: Duration = Duration::from_secs(1);
const ALLOWANCE: usize = 2000;
const LONG_PAUSE: Duration = Duration::from_secs(3600);
/// What a line counts for, besides its destinations.
const LINE_COST: usize = 4;
const LONGEST_REPORT: usize = 4096;
const START: Duration = Duration::from_secs(60);
const LAST_BYTES: Duration = Duration::from_secs(12);

/// For the container with this id. Its descriptors are the container's network namespace and any user namespace.
#[derive(Serialize, Deserialize)]
pub struct KeeperJob(pub Store, pub String);

impl Job for KeeperJob {
    const NAME: &str = "keeper";

    fn helper(&self) -> Helper {
        helpers::KEEPER
    }

    fn run(self, descriptors: Vec<OwnedFd>, maker: Channel) -> Option<u8> {
        let started = self.0.get(&self.1).and_then(|container| {
            let init = container.expect_running()?;
            Ok((Keeper::start(container, descriptors, &maker)?, init))
        });
        let (keeper, init) = maker.conclude(started)?;
        drop(maker);
        keeper.serve(&init).map_err(log::error).ok().map(|()| 0)
    }
}

struct Keeper {
    record: Record,
    gateway: Running,
    reports: UnixStream,
    /// Part of a line.
    unread: Vec<u8>,
    tally: Tally,
    commands: Commands,
}

/// Puts this process in its jail, and returns the log's path there. A file can be rotated, so it comes with its folder.
fn enter_jail(log: Option<&Path>) -> Result<Option<PathBuf>> {
    let log = log.map(|it| it.canonicalize().unwrap_or(it.into()));
    let (target, inside) = match log.as_deref() {
        Some(log) if log.exists() && !log.is_file() => (Some(log), Some(TARGET.into())),
        Some(log) => log
            .parent()
            .zip(log.file_name().map(|it| Path::new(TARGET).join(it)))
            .unzip(),
        None => (None, None),
    };
    helpers::KEEPER.enter_jail_with(target).map(|()| inside)
}

impl Keeper {
    /// Returns once the gateway is ready.
    fn start(container: Container, namespaces: Vec<OwnedFd>, maker: &Channel) -> Result<Self> {
        let open = |(fd, kind)| Handle::open(kind, fd::path(fd).as_ref());
        let mut handles = namespaces.iter().zip([Network, User]).map(open);
        let namespace = &Namespace {
            network: handles.next().context("it got no network")??,
            user: handles.next().transpose()?,
        };
        let record = &container.record;
        let own = record.decision().egress.as_ref();
        let own = own.context("the container has no egress list")?;
        let (orders, mut ends) = orders::gather(&record.confined, own, namespace)?;
        ends.insert(0, secrets::listen(&container)?.into());
        maker.await_answer()?;
        record.gateway_cgroup.iter().try_for_each(Cgroup::join)?;
        let (mut reports, theirs) = UnixStream::pair()?;
        let console = Console::new()?;
        let gateway = program::run(&container, namespace, orders, ends, theirs, &console)?;
        let commands = Commands::of(&container)?;
        let mut record = container.record;
        // Through this descriptor, `..` would lead out of the jail.
        drop(container.folder);
        record.audit_log = enter_jail(record.audit_log.as_deref())?;
        reports.set_read_timeout(Some(START))?;
        let ready = reports.read_exact(&mut [0]);
        ready.map_err(|_| console.explain(Error::new("it did not become ready")))?;
        Ok(Self {
            record,
            gateway,
            reports,
            unread: Vec::new(),
            tally: Tally::default(),
            commands,
        })
    }

    /// Runs until the gateway has ended. The gateway is told to end once `init` has.
    fn serve(mut self, init: &Running) -> Result<()> {
        let served = self.listen(init);
        self.commands.answer(true);
        let _ = self.gateway.signal(libc::SIGKILL);
        let status = process::wait(self.gateway.pid)?;
        let is_early = !init.exits_within(Duration::ZERO)?;
        let fault = served.err().map(|it| it.to_string());
        let fault = fault.or(is_early.then(|| format!("it ended with status {status}")));
        if !self.tally.is_empty() || fault.is_some() {
            self.write(fault.map(|it| format!("the gateway is gone, and nothing gets out: {it}")))?;
        }
        Ok(())
    }

    fn listen(&mut self, init: &Running) -> Result<()> {
        let mut due = Instant::now();
        let mut spent = 0;
        let mut deadline = None;
        loop {
            let wake = deadline.or((!self.tally.is_empty()).then_some(due));
            let mut watched = vec![self.reports.as_fd()];
            if deadline.is_none() {
                watched.push(init.as_fd());
                watched.extend(self.commands.descriptors());
            }
            let ready = poll::ready(watched.into_iter().map(poll::input), wake.map(poll::until))?;
            // First, so that a command has been taken on before its denials are heard.
            self.ask(ready.get(2..).unwrap_or_default());
            if ready[0] && !self.hear()? || deadline.is_some_and(|it| it <= Instant::now()) {
                return Ok(());
            }
            if ready.get(1) == Some(&true) {
                self.reports.shutdown(Shutdown::Write)?;
                deadline = Some(Instant::now() + LAST_BYTES);
            }
            // One report may come in several reads, and belongs on one line.
            if !ready[0] && !self.tally.is_empty() && due <= Instant::now() {
                let written = self.write(None).map_err(log::warn);
                spent += LINE_COST + written.unwrap_or(0);
                due = Instant::now() + if spent < ALLOWANCE { PAUSE } else { LONG_PAUSE };
            }
        }
    }

    fn ask(&mut self, ready: &[bool]) {
        if self.commands.hear(ready) {
            // If the gateway has ended, the commands are answered when this process ends.
            let _ = self.reports.write_all(&[0]);
        }
    }

    /// Reads the gateway's reports. Returns false once it has closed its end.
    fn hear(&mut self) -> Result<bool> {
        let mut bytes = [0; LONGEST_REPORT];
        let count = self.reports.read(&mut bytes).context("hear from it")?;
        self.unread.extend(&bytes[..count]);
        while let Some(end) = self.unread.iter().position(|&byte| byte == b'\n') {
            let line = Vec::from_iter(self.unread.drain(..=end));
            if end == 0 {
                self.commands.answer(false);
                self.ask(&[]);
                continue;
            }
            let seen = serde_json::from_slice(&line).ok();
            match seen.context("its report can't be read")? {
                Seen::Secret(seen) => self.tally.add_use(seen),
                Seen::Destination(seen) => {
                    self.commands.count(&seen);
                    self.tally.add(seen);
                }
            }
        }
        ensure!(
            self.unread.len() <= LONGEST_REPORT,
            "its report is too long"
        );
        Ok(count > 0)
    }

    /// Returns how many destinations the line has. If it can't be written, they wait for the next.
    fn write(&mut self, reason: Option<String>) -> Result<usize> {
        let mut entry = Entry::about(Event::Egress, &self.record).reaching(self.tally.take());
        entry.reason = reason;
        entry.secrets = self.tally.take_uses();
        let Err(error) = entry.require(self.record.audit_log.as_deref()) else {
            return Ok(entry.destinations.len() + entry.secrets.len());
        };
        let tally = &mut self.tally;
        entry.secrets.into_iter().for_each(|it| tally.add_use(it));
        entry.destinations.into_iter().for_each(|it| tally.add(it));
        Err(error)
    }
}
