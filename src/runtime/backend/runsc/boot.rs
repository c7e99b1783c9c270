//! Boots a guest, in the monitor of the container that owns it.

use std::fs::{self, DirBuilder, File};
use std::os::fd::AsFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::time::Duration;

use nix::unistd::Pid;
use rustix::fs::{Mode, OFlags};
use serde::Deserialize;

use super::config::{self, Config};
use super::layers::{self, Unnamed};
use super::machine::{FACTS, Facts, Gvisor, MAILBOX, VERSION};
use super::program::{self, PATIENCE, Program, locate, refuse_impostor};
use super::stall::{self, Stall};
use super::{check_network, earlier};
use crate::backend::console::Console;
use crate::backend::guest::{self, Boot, Connected, Export, Held};
use crate::backend::monitor::hop;
use crate::plan::Plan;
use crate::store::{Container, Kind, lease};
use base::error::{Context, Result, ensure};
use base::gate::Gate;
use base::mirror::Mirror;
use base::process::{ProcessId, Running};
use base::{input, socket};
use bundle::NamespaceKind;
use linux::enforce::rootfs;
use linux::host;
use linux::network::dns;
use linux::network::hop::{count_interfaces, has_network};
use sys::mount::{Attributes, set_attributes};

pub struct Booted<'a> {
    owner: &'a Container,
    plan: &'a Plan,
    machine: Gvisor,
    /// The host's `/proc`, which the monitor covers with that of its own pid namespace. Its jail must not have it.
    hosts_proc: Option<File>,
    /// What the guest was given in the place of Docker's `resolv.conf`.
    resolv_conf: Option<String>,
    stall: Option<Stall>,
    layers: Unnamed,
}

/// The pids in runsc's state.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct State {
    gofer_pid: i32,
    sandbox: Sandbox,
}

#[derive(Deserialize)]
struct Sandbox {
    pid: i32,
}

impl<'a> Booted<'a> {
    pub fn new(owner: &'a Container, plan: &'a Plan) -> Result<Self> {
        Ok(Self {
            owner,
            plan,
            machine: Gvisor::of(owner)?,
            hosts_proc: Some(File::open("/proc").context("open /proc")?),
            resolv_conf: None,
            stall: None,
            layers: Unnamed::default(),
        })
    }

    /// With no `cards` the guest has only its loopback.
    fn boot_with(&self, cards: usize, console: &Console) -> Result<Held> {
        let runsc = locate(self.owner.record.decision())?;
        let hop = (cards > 0).then(|| hop::begin(cards)).transpose()?;
        let launch = || self.launch(&runsc, hop.is_some(), console);
        let launched = hop
            .as_ref()
            .map_or_else(launch, |it| it.namespace.visit(launch));
        let (server, kernel) = launched.map_err(|error| match error.is_refusal() {
            true => error,
            false => refuse_impostor(&runsc, self.owner.record.decision())
                .unwrap_or(error.unenforceable()),
        })?;
        Held::new(hop, server, kernel)
    }

    /// Returns the file server, and the kernel unless it is an earlier release's.
    fn launch(
        &self,
        runsc: &Path,
        has_cards: bool,
        console: &Console,
    ) -> Result<(Running, Option<Running>)> {
        let (record, folder) = (&self.owner.record, &self.machine.folder);
        // Whoever can reach the guest's sockets controls it.
        let made = DirBuilder::new().mode(0o700).create(folder);
        made.with_context(|| format!("make {}", folder.display()))?;
        let export = Export::make(folder)?;
        let points = config::FOLDERS.map(|it| export.join(&it[1..]));
        let made = points.iter().try_for_each(fs::create_dir);
        made.and_then(|()| File::create(export.join(config::BINARY)))
            .context("make the export")?;
        // An engine's state folder is closed to a file server that is not root.
        let served = self.plan.lease.map_or(export.clone(), lease::folder);
        let joins_pids = record.spec().joined(NamespaceKind::Pid).is_some();
        let config = Config {
            export: &served,
            lease: self.plan.lease,
            hints: &layers::hints(record, folder)?,
            beside_earlier: self.machine.is_beside_earlier.then_some(joins_pids),
        };
        fs::write(folder.join("config.json"), config.to_json().to_string())
            .context("write runsc's config.json")?;

        let (mailbox, output) = (socket::mailbox(folder, MAILBOX)?, console.writer()?);
        let has_network = has_cards || self.machine.is_beside_earlier;
        let program = Program {
            path: runsc,
            folder,
            flags: vec![
                format!("--platform={:?}", record.decision().runsc.platform).to_lowercase(),
                // Without directfs the guest's kernel runs as nobody and can't open the host's files. That takes a
                // second id, which an ordinary user lacks.
                format!(
                    "--directfs={}",
                    record.decision().runsc.direct_files || record.confined.is_rootless_guest()
                ),
                format!("--network={}", if has_network { "sandbox" } else { "none" }),
            ],
            streams: [mailbox.as_fd(), output.as_fd(), output.as_fd()],
            memory: record
                .resources()
                .binding()
                .memory
                .filter(|_| !record.is_member()),
            prepare: &|| serve(&export, &served),
        };
        let id = match self.machine.is_beside_earlier {
            true => earlier::add_init(self.owner, &program)?,
            false => program
                .run(&["run", "--detach", config::SANDBOX])
                .map(|()| config::SANDBOX.into())?,
        };
        let state = folder.join(format!("{id}_sandbox:{}.state", config::SANDBOX));
        let state: State = serde_json::from_str(&input::read_path(&state, input::MIB)?)?;
        let kernel = Some(state.sandbox.pid).filter(|_| !self.machine.is_beside_earlier);
        let open = |pid| Running::open(Pid::from_raw(pid)).context("find runsc's processes");
        let server = open(state.gofer_pid)?;
        let facts = Facts {
            version: VERSION,
            file_server: Mirror::of(&self.on_host(&server)?),
        };
        fs::write(folder.join(FACTS), serde_json::to_vec(&facts)?).context("record the guest")?;
        Ok((server, kernel.map(open).transpose()?))
    }

    /// A pidfd tells the pid in the namespace of the `/proc` through which it is examined.
    fn on_host(&self, process: &Running) -> Result<ProcessId> {
        let path = base::fd::path(process).replace("/proc/self/fd", "self/fdinfo");
        let hosts_proc = self.hosts_proc.as_ref().context("it has started already")?;
        let info = rustix::fs::openat(hosts_proc, path, OFlags::CLOEXEC, Mode::empty())?;
        let info = input::read_text(File::from(info), input::MIB)?;
        let pid = info
            .lines()
            .find_map(|line| line.strip_prefix("Pid:")?.trim().parse().ok());
        Ok(ProcessId {
            pid: pid.context("the file server has no pid on the host")?,
            ..ProcessId::of(process.pid)?
        })
    }
}

/// Mounts the export at `place`, read-only and with this binary in it.
fn serve(export: &Path, place: &Path) -> Result<()> {
    let mount = || -> Result<()> {
        rustix::mount::mount_bind(export, place)?;
        rustix::mount::mount_bind(host::own_binary()?, place.join(config::BINARY))?;
        let top = rootfs::open_source(None, place, false)?;
        Ok(set_attributes(top.as_fd(), true, Attributes::READ_ONLY)?)
    };
    mount().context("mount the export for gVisor")
}

impl Boot for Booted<'_> {
    fn boot(&mut self, spare: Option<Held>, console: &Console) -> Result<Held> {
        let record = &self.owner.record;
        // The monitor has a pid namespace of its own, and runsc looks there for the processes that it makes.
        program::mount_proc("/proc".as_ref())?;
        // Otherwise the file server, which has leased ids, would keep the host's groups.
        if self.plan.lease.is_some() {
            rustix::thread::set_thread_groups(&[]).context("drop the host's groups")?;
        }
        if record.options.kind == Kind::Spare {
            return self
                .boot_with(1, console)
                .inspect(|_| self.hosts_proc = None);
        }
        self.resolv_conf = dns::resolv_conf(record.spec())?;
        if self.machine.is_beside_earlier {
            return self
                .boot_with(0, console)
                .inspect(|_| self.hosts_proc = None);
        }
        self.stall = Stall::watch(&record.cgroup);
        // Only while the gate is in the state folder can an engine or a hook add a network.
        let may_get_one =
            record.decision().egress.is_some() || Gate::is_pending(self.owner.folder.as_fd());
        let cold = || self.boot_with(count_interfaces()?.max(may_get_one.into()), console);
        let held = spare.map_or_else(cold, Ok)?;
        self.layers = Unnamed::settle(self.owner, &self.machine.folder)?;
        Ok(held)
    }

    fn connect(&mut self, held: &mut Held, console: &Console) -> Result<Connected> {
        if self.machine.is_beside_earlier {
            return Ok(Connected::default());
        }
        let is_networked = has_network()?;
        if is_networked {
            check_network(&self.owner.record, |_| Ok(true))?;
        }
        let needed = count_interfaces()?;
        let is_short = needed > held.hop.as_ref().map_or(0, |it| it.parked.len());
        if is_short {
            held.end(PATIENCE)?;
            fs::remove_dir_all(&self.machine.folder).context("remove the guest's folder")?;
            *held = self.boot_with(needed, console)?;
            self.layers = Unnamed::settle(self.owner, &self.machine.folder)?;
        }
        self.hosts_proc = None;
        let join = |hop| match is_networked {
            true => guest::connect(self.owner, &self.machine, &hop),
            false => Ok(Vec::new()),
        };
        Ok(Connected {
            cards: held.hop.take().map(join).transpose()?,
            // Docker rewrites the file when it connects the network, after `create`.
            is_outdated: is_short
                || dns::resolv_conf(self.owner.record.spec())? != self.resolv_conf,
        })
    }

    fn period(&self) -> Option<Duration> {
        (self.stall.is_some() || !self.layers.is_empty()).then_some(stall::PERIOD)
    }

    fn look(&mut self) -> Result<()> {
        let has_stalled = self.stall.as_mut().is_some_and(Stall::has_come);
        ensure!(!has_stalled, "it hangs after running out of memory");
        self.layers.look()
    }
}
