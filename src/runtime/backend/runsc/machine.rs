//! One gVisor guest, as a command or a monitor reaches it.
//!
//! | In `gvisor/` | |
//! |---|---|
//! | `machine.json` | its format's version, and which process is the file server |
//! | `init.sock` | the init's standard input, where it takes sessions |
//! | `export/` | the mount points of what is shared |
//! | `stage` | a link to the folder in which the files for its layers are made |
//! | the rest | runsc's bundle and state |

use std::fs;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::program::PATIENCE;
use super::{config, earlier, layers, packed, with_owner};
use crate::backend::guest::{FileServer, Machine, View};
use crate::backend::monitor::Stdio;
use crate::backend::protocol::{InGvisor, Session, Workload};
use crate::store::{Container, format};
use base::error::{Context, Result, ensure};
use base::mirror::Mirror;
use base::process::Channel;
use base::socket;
use bundle::Mount;
use linux::network::dns;

pub const FOLDER: &str = "gvisor";
pub const FACTS: &str = "machine.json";
pub const MAILBOX: &str = "init.sock";
/// Of [`Facts`], and of what the init speaks.
pub const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct Facts {
    pub version: u32,
    pub file_server: format::ProcessId,
}

pub struct Gvisor {
    pub folder: PathBuf,
    /// Whether the init is the container's own, in a guest that an earlier release booted.
    pub is_beside_earlier: bool,
}

impl Gvisor {
    /// The guest that a container runs in.
    pub fn of(container: &Container) -> Result<Self> {
        let (id, is_beside_earlier) =
            with_owner(container, |owner| match earlier::has_guest(owner) {
                true => (container.record.id.clone(), true),
                false => (owner.record.id.clone(), false),
            })?;
        // Since May 2026, runsc refuses a path that passes through a link, such as /var/run.
        let folder = container.store()?.real_path(&id)?.join(FOLDER);
        Ok(Self {
            folder,
            is_beside_earlier,
        })
    }

    fn facts(&self) -> Result<Facts> {
        let bytes = fs::read(self.folder.join(FACTS)).or_not_running("find its guest")?;
        let facts: Facts = serde_json::from_slice(&bytes).context("read the guest's record")?;
        let version = facts.version;
        ensure!(
            version == VERSION,
            "its guest has version {version}, and this Stockade knows {VERSION}. Use the release that booted it, or kill it"
        );
        Ok(facts)
    }
}

impl Machine for Gvisor {
    fn title(&self) -> &'static str {
        "gVisor guest"
    }

    fn folder(&self) -> &Path {
        &self.folder
    }

    /// gVisor takes descriptors from the host, so no relay stands between the two.
    fn session(&self, stdio: Option<Stdio>) -> Result<Session> {
        self.facts()?;
        let (ours, theirs) = Channel::pair()?;
        let streams = stdio.iter().flatten().map(AsFd::as_fd);
        let descriptors = Vec::from_iter([theirs.as_fd()].into_iter().chain(streams));
        let posted = socket::post(&self.folder.join(MAILBOX), &descriptors, PATIENCE);
        posted.or_not_running("its gVisor guest has ended")?;
        Session::new(ours, PATIENCE)
    }

    fn file_server(&self) -> Result<FileServer> {
        let server = self.facts()?.file_server.back().find()?;
        FileServer::of(&server.or_not_running("its gVisor guest has ended")?)
    }

    /// An engine copies files into a writable root while the container runs. Nobody does so to a sandbox's.
    fn views(&self, container: &Container, workload: &Workload) -> [View; 2] {
        let record = &container.record;
        let is_left_alone = record.spec().root.readonly || record.options.kind.is_sandbox();
        match workload.in_gvisor.layers {
            Some(_) => [View::Lower, View::Shared],
            None if is_left_alone => [View::Cached, View::Shared],
            None => [View::Shared; 2],
        }
    }

    fn adapt(&self, container: &Container, workload: &mut Workload) -> Result<()> {
        // `update` may have changed the limits since this monitor read them.
        let record = container.reload()?.context("the container was deleted")?;
        let limits = match record.is_member() {
            true => with_owner(container, |owner| owner.record.resources().clone())?,
            false => record.resources().clone(),
        };
        workload.spec.linux.resources = record.resources().limits();
        workload.in_gvisor = InGvisor {
            process_cap: limits.pids.limit.context("the guest has no process cap")?,
            cpus: limits.binding().cpus,
            is_member: record.is_member(),
            is_sandbox: record.options.kind.is_sandbox(),
            image: None,
            layers: with_owner(container, |owner| layers::place_of(&record, owner))?
                .map(Into::into),
        };
        // An exec has no root.
        if workload.spec.root.path.as_os_str().is_empty() {
            return Ok(());
        }
        if let Some(image) = record
            .options
            .packed
            .as_ref()
            .filter(|_| workload.in_gvisor.layers.is_some())
        {
            packed::mount(&self.folder, &image.file)?;
            workload.spec.root.path.clone_from(&image.additions);
            workload.in_gvisor.image = Some(config::IMAGE.into());
        }
        if self.is_beside_earlier {
            workload
                .joins
                .iter_mut()
                .for_each(|(_, owner)| owner.clear());
        }
        // Docker's resolver is on the loopback of the container's network namespace, and the guest has its own.
        if let Some(text) = dns::resolv_conf(record.spec())? {
            container
                .folder
                .write("resolv.conf", text.as_bytes(), 0o644)?;
            let path = container
                .store()?
                .real_path(&record.id)?
                .join("resolv.conf");
            let mount = Mount::new(dns::RESOLV_CONF, "bind", &path.to_string_lossy(), "bind,ro");
            workload.spec.mounts.push(mount);
        }
        Ok(())
    }
}
