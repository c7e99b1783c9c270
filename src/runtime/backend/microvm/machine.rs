//! One VM, which belongs to the container that booted it and lives in that container's folder.
//!
//! | In `vm/` | |
//! |---|---|
//! | `machine.json` | its size, and which process is virtiofsd |
//! | `link.sock` | the relay's socket |
//! | `export/` | the mount points of what is shared |
//! | `qemu/`, `virtiofsd/` | the roots of the jails |

use std::fs::{self, DirBuilder};
use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use serde::{Deserialize, Serialize};

use super::qemu::Qemu;
use super::size::{self, Size};
use super::virtiofsd;
use crate::backend::console::Console;
use crate::backend::guest::{self, Boot, Connected, Export, FileServer, Held, Machine, View};
use crate::backend::monitor::{Stdio, hop};
use crate::backend::protocol::{LINK, Request, Session, Workload};
use crate::store::{Container, format};
use base::error::{Context, Error, Result, bail, ensure};
use base::link::greeting;
use base::link::relay::RelayJob;
use base::mirror::{Mirror, mirror};
use base::process::{self, Given, Job, ProcessId, Running};
use base::socket;
use linux::network::hop::has_network;
use linux::network::{dns, taps};
use policy::Accelerator;

pub const FOLDER: &str = "vm";
const FACTS: &str = "machine.json";
const EXPORT_SOCKET: &str = "export.sock";

#[derive(Serialize, Deserialize)]
pub struct Facts {
    /// The version of the protocol that its relay and its guest speak, and of this file.
    protocol: u32,
    pub size: StoredSize,
    pub virtiofsd: format::ProcessId,
}

mirror! { StoredSize for Size { memory: u64, initramfs: u64, cpus: usize } }

pub struct Vm {
    folder: PathBuf,
    /// How long the guest may take over booting or over one request.
    patience: Duration,
}

impl Vm {
    pub fn owned_by(owner: &Container) -> Self {
        let settings = &owner.record.decision().microvm;
        let seconds = match settings.accelerator {
            Accelerator::Kvm => 30,
            Accelerator::Tcg => 180,
        };
        let usual = Duration::from_secs(seconds);
        Self {
            folder: owner.folder.path().join(FOLDER),
            patience: settings.boot_timeout.unwrap_or(usual),
        }
    }

    /// The VM that a container runs in.
    pub fn of(container: &Container) -> Result<Self> {
        let owner = container.guest_owner()?;
        Ok(Self::owned_by(owner.as_ref().unwrap_or(container)))
    }

    /// Boots it in the caller's cgroup and network namespace, and returns virtiofsd and QEMU. It dies with
    /// the caller.
    fn boot(&self, owner: &Container, size: Size, console: &Console) -> Result<[Running; 2]> {
        let made = DirBuilder::new().mode(0o700).create(&self.folder);
        made.context("make the microVM's folder")?;
        let files = Export::make(&self.folder)?;
        let listener = socket::listen(&self.folder, EXPORT_SOCKET)?;
        let export = socket::connect(&self.folder.join(EXPORT_SOCKET))?;
        let virtiofsd = virtiofsd::start(
            &self.folder.join("virtiofsd"),
            &files,
            listener,
            &owner.record.decision().ids,
            console,
        )
        .context("start virtiofsd")?;
        let facts = Facts {
            protocol: greeting::VERSION,
            size: Mirror::of(&size),
            virtiofsd: Mirror::of(&ProcessId::of(virtiofsd.pid)?),
        };
        fs::write(self.folder.join(FACTS), serde_json::to_vec(&facts)?)
            .context("record the microVM")?;

        let (link, far_end) = UnixStream::pair().context("make the link")?;
        let qemu = Qemu {
            settings: &owner.record.decision().microvm,
            size,
            landlock: owner.record.confined.layers().landlock,
            link: far_end.into(),
            export: export.into(),
            taps: taps::make()?,
        };
        let qemu = qemu.start(&self.folder.join("qemu"), console);
        let qemu = qemu.context("start QEMU")?;
        self.greet(&link).context("boot the microVM")?;

        let listener = socket::listen(&self.folder, LINK)?;
        let console = console.writer()?;
        let given = Given {
            streams: [Some(console.as_fd()); 3],
            ..Given::default()
        };
        let descriptors = [
            link.as_fd(),
            link.as_fd(),
            listener.as_fd(),
            qemu.as_fd(),
            virtiofsd.as_fd(),
        ];
        let relay = RelayJob(vec!["QEMU".into(), "virtiofsd".into()]);
        let starting = relay.spawn(&owner.record.id, given, &descriptors)?;
        starting.ready()?.release();
        // The guest's own clock chip counts whole seconds.
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        self.tell(&Request::SetClock(now))?;
        Ok([virtiofsd, qemu])
    }

    pub fn facts(&self) -> Result<Facts> {
        let bytes = fs::read(self.folder.join(FACTS)).context("read the microVM's record")?;
        let facts: Facts = serde_json::from_slice(&bytes).context("read the microVM's record")?;
        ensure!(
            facts.protocol == greeting::VERSION,
            "the microVM speaks protocol {}, and this Stockade speaks {}. Use the release that booted it, or kill it",
            facts.protocol,
            greeting::VERSION
        );
        Ok(facts)
    }

    fn greet(&self, mut link: &UnixStream) -> Result<()> {
        let mut theirs = greeting::Greeting::default();
        let deadline = Instant::now() + self.patience;
        let is_up = link.write_all(&greeting::ours()).is_ok()
            && match process::fill(link, &mut theirs, deadline) {
                Err(_) if deadline <= Instant::now() => bail!(
                    "it took longer than {}. Raise boot_timeout under [microvm] in the policy",
                    humantime::format_duration(self.patience)
                ),
                filled => filled?,
            };
        ensure!(is_up, "it ended before its init had started");
        greeting::check(theirs, "the guest image")
            .map_err(|error| Error::new(format!("{error}. Rebuild it with `make guest-image`")))
    }
}

impl Machine for Vm {
    fn title(&self) -> &'static str {
        "microVM"
    }

    fn folder(&self) -> &Path {
        &self.folder
    }

    fn session(&self, stdio: Option<Stdio>) -> Result<Session> {
        self.facts()?;
        Session::open(&self.folder, stdio, self.patience).or_not_running("its microVM has ended")
    }

    fn file_server(&self) -> Result<FileServer> {
        let server = self.facts()?.virtiofsd.back().find()?;
        FileServer::of(&server.or_not_running("its microVM has ended")?)
    }

    fn views(&self, _: &Container, _: &Workload) -> [View; 2] {
        [View::Virtiofs; 2]
    }

    fn adapt(&self, _: &Container, workload: &mut Workload) -> Result<()> {
        let resources = &mut workload.spec.linux.resources;
        *resources = size::for_guest(resources);
        Ok(())
    }
}

/// A VM in its owner's monitor.
pub struct Booted<'a> {
    pub owner: &'a Container,
    pub size: Size,
}

impl Boot for Booted<'_> {
    fn boot(&mut self, spare: Option<Held>, console: &Console) -> Result<Held> {
        let cold = || {
            let hop = hop::begin(0)?;
            let boot = || Vm::owned_by(self.owner).boot(self.owner, self.size, console);
            let [virtiofsd, qemu] = hop.namespace.visit(boot)?;
            Held::new(Some(hop), virtiofsd, Some(qemu))
        };
        let mut held = spare.map_or_else(cold, Ok)?;
        // CNI and older Dockers have set up the network by now, and the bundle's sysctls may name its interfaces.
        if self.owner.record.decision().egress.is_none() && has_network()? {
            self.connect(&mut held, console)?;
        }
        Ok(held)
    }

    /// Docker writes its resolver into a `resolv.conf` that is mounted already, so that address must work in the guest.
    fn connect(&mut self, held: &mut Held, _: &Console) -> Result<Connected> {
        let Some(hop) = held.hop.take() else {
            return Ok(Connected::default());
        };
        let vm = Vm::owned_by(self.owner);
        if !guest::connect(self.owner, &vm, &hop)?.is_empty() {
            let layout = Request::Network(Box::new(hop.namespace.visit(taps::join)?));
            let resolver = dns::resolv_conf(self.owner.record.spec())?.map(|_| Request::Resolver);
            let tell = |request| vm.tell(&request);
            let told = [layout].into_iter().chain(resolver).try_for_each(tell);
            told.context("set up the guest's network")?;
        }
        Ok(Connected::default())
    }

    fn memory_on_host(&self) -> Option<u64> {
        Some(size::host_memory(Some(self.size)))
    }
}
