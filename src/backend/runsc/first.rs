//! Starts a container's first process, in a new sandbox or in its pod's.

use std::fs::{self, DirBuilder, File};
use std::io::Read;
use std::os::fd::AsFd;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use nix::sys::stat::Mode;
use nix::unistd::Pid;

use super::control::{Delivery, Task};
use super::guest_limits::GuestLimits;
use super::handshake::{Handshake, REPORTS, REQUEST, Setup};
use super::program::{Program, locate, unmask};
use super::stage::Stage;
use super::undertaker::Remains;
use super::workload::{Origin, Watched};
use super::{
    STARTED, config, connect, folder, guest_id, is_member, launcher, network, process_cap,
};
use crate::backend::dns;
use crate::backend::monitor::Stdio;
use crate::bundle::NamespaceKind;
use crate::error::{Context, Result};
use crate::plan::Plan;
use crate::process::Running;
use crate::store::{Container, Record};
use crate::{host, input};

/// On the stage: the folder with the launcher and its pipes.
const LAUNCHER: &str = "launcher";
const PID_FILE: &str = "sandbox.pid";

pub struct First<'a> {
    container: &'a Container,
    plan: &'a Plan,
    runsc: PathBuf,
    folder: PathBuf,
    /// Where the container has the launcher's folder.
    inside: String,
    stage: Option<Stage>,
}

impl<'a> First<'a> {
    pub fn new(container: &'a Container, plan: &'a Plan) -> Result<Self> {
        let runsc = locate(container.record.decision())?;
        // With a name that it could predict, an image could have a volume mounted over the launcher.
        let inside = format!("/dev/.stockade-{:x}", random()?);
        Ok(Self {
            inside,
            container,
            plan,
            runsc,
            folder: folder(container),
            stage: None,
        })
    }

    /// Returns whether the guest is to ask the relay for names.
    fn write_config(&self, stage: &mut Stage) -> Result<bool> {
        let record = &self.container.record;
        // Docker rewrites the file when it connects the network, after `create`.
        let resolv_conf = dns::resolv_conf(record.spec(), dns::ADDRESS)?;
        if let Some(text) = &resolv_conf {
            let path = stage.path("resolv.conf");
            let written = fs::write(&path, text)
                .and_then(|()| fs::set_permissions(&path, fs::Permissions::from_mode(0o644)));
            written.context("write the guest's resolv.conf")?;
            stage.bind("resolv.conf", dns::RESOLV_CONF, &["ro"]);
        }
        stage.bind(LAUNCHER, &self.inside, &[]);
        let command = [launcher::command(&self.inside), vec![self.inside.clone()]].concat();
        let config = config::of(record, self.plan, stage, &command);
        fs::write(self.folder.join("config.json"), config.to_string())
            .context("write runsc's config.json")?;
        Ok(resolv_conf.is_some())
    }

    fn program<'b>(&'b self, stdio: &'b Stdio, networked: bool) -> Program<'b> {
        let record = &self.container.record;
        // An engine copies files into a writable root while the container runs.
        let access = if record.spec().root.readonly {
            "exclusive"
        } else {
            "shared"
        };
        let flags = vec![
            format!("--platform={:?}", record.decision().runsc.platform).to_lowercase(),
            format!("--file-access={access}"),
            format!("--network={}", if networked { "sandbox" } else { "none" }),
        ];
        Program {
            path: &self.runsc,
            folder: &self.folder,
            flags,
            stdio,
        }
    }

    fn boot(&self, id: &str, stdio: &Stdio, relays_dns: bool) -> Result<Remains> {
        // The sandbox outlives the command that makes it, and then becomes this process's child.
        nix::sys::prctl::set_child_subreaper(true).context("become a subreaper")?;
        let pid_file = format!("--pid-file={PID_FILE}");
        if network::has_interfaces()? {
            let record = &self.container.record;
            let joined = record.spec().joined(NamespaceKind::Network);
            if joined.is_some_and(|path| path.starts_with("/proc")) {
                super::refuse(
                    record,
                    "share a network with a process outside its sandbox",
                    "Give it a network of its own",
                )?;
            }
            let settings = network::Settings::save(self.container)?;
            let link = relays_dns
                .then(|| network::ResolverLink::add(settings))
                .transpose()?;
            let runsc = self.program(stdio, true);
            runsc.run(&["create", &pid_file, id])?;
            runsc.start_networked(id)?;
            link.map_or(Ok(()), network::ResolverLink::serve)?;
        } else {
            self.program(stdio, false)
                .run(&["run", "--detach", &pid_file, id])?;
        }
        let pid = input::read_path(&self.folder.join(PID_FILE), 32)
            .ok()
            .and_then(|text| text.parse().ok());
        let pid =
            pid.with_context(|| format!("{} started no gVisor sandbox", self.runsc.display()))?;
        Running::open(Pid::from_raw(pid))
            .map(Remains::Sandbox)
            .context("find the gVisor sandbox")
    }

    fn join_pod(&self, id: &str, stdio: &Stdio) -> Result<Remains> {
        let sandbox = self
            .container
            .guest_owner()?
            .context("the container has no sandbox")?;
        borrow_state(&folder(&sandbox), &self.folder).or_not_running("find its sandbox")?;
        let (runsc, control) = (self.program(stdio, true), connect(self.container)?);
        runsc.run(&["create", id])?;
        if self.plan.process.terminal.is_some() {
            // runsc would only take a terminal that it made itself, and the engine has ours already.
            control.remove(id)?;
            control.add_with_terminal(id, stdio[0].as_fd())?;
        }
        runsc.run(&["start", id])?;
        Ok(Remains::Guest(
            control,
            Task::first(id.into()),
            Delivery::Container,
        ))
    }

    /// Brings the launcher up. No code of the workload has run yet.
    fn reach_launcher(&self, stage: &mut Stage, stdio: Stdio) -> Result<(Watched, Handshake)> {
        let (container, id) = (self.container, guest_id(&self.container.record));
        let relays_dns = self.write_config(stage)?;
        let handshake = open_pipes(&stage.path(LAUNCHER)).context("open the launcher's pipes")?;
        let remains = if is_member(&container.record) {
            self.join_pod(&id, &stdio)
        } else {
            self.boot(&id, &stdio, relays_dns)
        }?;
        drop(stdio);
        let watched = Watched::new(container, Task::first(id), remains)?;
        handshake.await_launcher(watched.ended())?;
        Ok((watched, handshake))
    }
}

impl Origin for First<'_> {
    fn prepare(&mut self) -> Result<()> {
        // Whoever can reach the sandbox's socket controls it.
        DirBuilder::new()
            .mode(0o700)
            .create(&self.folder)
            .with_context(|| format!("make {}", self.folder.display()))?;
        let stage = Stage::build(self.folder.join("stage"), self.plan)?;
        stage.expose_read_only(
            &format!("{LAUNCHER}/{}", launcher::BINARY),
            &host::own_binary()?,
        )?;
        for name in [REQUEST, REPORTS] {
            nix::unistd::mkfifo(
                &stage.path(LAUNCHER).join(name),
                Mode::S_IRUSR | Mode::S_IWUSR,
            )
            .context("make the launcher's pipes")?;
        }
        self.stage = Some(stage);
        Ok(())
    }

    fn launch(&mut self, stdio: Stdio) -> Result<Watched> {
        let record = &self.container.record;
        let mut stage = self
            .stage
            .take()
            .context("the container was never created")?;
        let reached = self.reach_launcher(&mut stage, stdio);
        let (watched, handshake) = reached.map_err(|error| {
            if error.is_refusal() {
                return error;
            }
            unmask(&self.runsc, record.decision()).unwrap_or(error.unenforceable())
        })?;
        // `update` may have changed them since `create`.
        let bytes = self
            .container
            .folder
            .record_bytes()?
            .context("the container was deleted")?;
        let limits = Record::parse(&bytes)?.spec().linux.resources.clone();
        let cap = process_cap(self.container, &limits)?;
        let setup = Setup {
            id: record.id.clone(),
            bundle: record.bundle.clone(),
            limits: GuestLimits::of(&limits),
            sysctls: self.plan.sysctls.clone(),
            mounts_tmp: stage
                .mounts
                .iter()
                .any(|mount| mount.destination == *"/tmp"),
        };

        handshake.send(
            &launcher::request(&record.confined, cap, Some(setup)),
            watched.ended(),
        )?;
        for name in [REQUEST, REPORTS] {
            fs::remove_file(stage.path(LAUNCHER).join(name))
                .context("remove the launcher's pipes")?;
        }
        self.container
            .folder
            .replace(STARTED, self.inside.as_bytes())?;
        Ok(watched)
    }
}

/// Opening a FIFO for both reading and writing does not wait for the launcher. One that has had no
/// writer yet does not poll as closed.
fn open_pipes(folder: &Path) -> std::io::Result<Handshake> {
    let open = |name, write| {
        File::options()
            .read(true)
            .write(write)
            .custom_flags(libc::O_NONBLOCK)
            .open(folder.join(name))
    };
    Ok(Handshake {
        request: open(REQUEST, true)?,
        reports: open(REPORTS, false)?,
    })
}

/// Gives a member a state root of its own that leads to the sandbox, so that nothing of the member
/// stays in the sandbox's. A hard link to the socket can never lead to a later sandbox with that id.
fn borrow_state(sandbox: &Path, member: &Path) -> std::io::Result<()> {
    for entry in fs::read_dir(sandbox)? {
        let entry = entry?;
        let (from, to) = (entry.path(), member.join(entry.file_name()));
        match from.extension().and_then(|extension| extension.to_str()) {
            Some("sock") => fs::hard_link(from, to)?,
            Some("state") => drop(fs::copy(from, to)?),
            _ => {}
        }
    }
    Ok(())
}

fn random() -> Result<u64> {
    let mut bytes = [0; 8];
    File::open("/dev/urandom")
        .and_then(|mut source| source.read_exact(&mut bytes))
        .context("read /dev/urandom")?;
    Ok(u64::from_ne_bytes(bytes))
}
