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
use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

use serde::{Deserialize, Serialize};

use super::export::Export;
use super::qemu::Qemu;
use super::size::Size;
use super::virtiofsd;
use crate::backend::console::Console;
use crate::backend::monitor::Stdio;
use crate::backend::protocol::{LINK, Reply, Request, Session};
use crate::store::{Container, format};
use base::error::{Context, Error, Result, bail, ensure};
use base::link::greeting;
use base::link::relay::RelayJob;
use base::mirror::{Mirror, mirror};
use base::process::{self, Given, Job, ProcessId, Running};
use base::socket;
use linux::network::taps;
use policy::Accelerator;

const FOLDER: &str = "vm";
const FACTS: &str = "machine.json";
const EXPORT: &str = "export";
const EXPORT_SOCKET: &str = "export.sock";

#[derive(Serialize, Deserialize)]
pub struct Facts {
    /// The version of the protocol that its relay and its guest speak, and of this file.
    protocol: u32,
    pub size: StoredSize,
    pub virtiofsd: format::ProcessId,
}

mirror! { StoredSize for Size { memory: u64, initramfs: u64, cpus: usize } }

pub struct Machine {
    folder: PathBuf,
    /// How long the guest may take over booting or over one request.
    patience: Duration,
}

impl Machine {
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

    /// Boots it in the caller's cgroup and network namespace, and returns QEMU. It dies with the
    /// caller.
    pub fn boot(&self, owner: &Container, size: Size, console: &Console) -> Result<Running> {
        let made = DirBuilder::new().mode(0o700).create(&self.folder);
        made.context("make the microVM's folder")?;
        Export::make(&self.folder.join(EXPORT))?;
        let listener = socket::listen(&self.folder, EXPORT_SOCKET)?;
        let export = socket::connect(&self.folder.join(EXPORT_SOCKET))?;
        let virtiofsd = virtiofsd::start(
            &self.folder.join("virtiofsd"),
            &self.folder.join(EXPORT),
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
        Ok(qemu)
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

    pub fn has_export(&self) -> bool {
        self.folder.join(EXPORT).exists()
    }

    pub fn export(&self) -> Result<Export> {
        Export::lock(self.folder.join(EXPORT))
    }

    pub fn session(&self, stdio: Option<Stdio>) -> Result<Session> {
        self.facts()?;
        Session::open(&self.folder, stdio, self.patience).or_not_running("its microVM has ended")
    }

    pub fn ask(&self, request: &Request) -> Result<Reply> {
        let session = self.session(None)?;
        session.send(request)?;
        session.receive()?.or_not_running("its microVM has ended")
    }

    pub fn tell(&self, request: &Request) -> Result<()> {
        self.ask(request).map(drop)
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
