//! Starts a container's first process, in a new guest or in its pod's.

use std::fs::{self, DirBuilder, File};
use std::os::fd::AsFd;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Mode};

use super::control::Task;
use super::guest_limits::GuestLimits;
use super::handshake::{Handshake, REPORTS, REQUEST, Setup};
use super::program::{self, Program, locate, refuse_impostor};
use super::served::Served;
use super::workload::{Origin, Tie, Watched};
use super::{STARTED, config, connect, folder, guest_id, guest_root, launcher, process_cap};
use crate::backend::monitor::{Stdio, hop};
use crate::plan::Plan;
use crate::store::Container;
use base::error::{Context, Error, Result};
use base::input;
use bundle::Mount;
use linux::host;
use linux::network::dns;
use linux::network::hop::has_network;

/// Among the served files: the folder with the launcher and its pipes.
const LAUNCHER: &str = "launcher";
/// runsc passes a descriptor for each bind, and keeps the numbers from 256 up for itself.
const MANY_BINDS: usize = 220;

pub struct FirstProcess<'a> {
    container: &'a Container,
    plan: &'a Plan,
    runsc: PathBuf,
    folder: PathBuf,
    /// Where the container has the launcher's folder.
    inside: String,
    served: Option<Served>,
}

impl<'a> FirstProcess<'a> {
    pub fn new(container: &'a Container, plan: &'a Plan) -> Result<Self> {
        let runsc = locate(container.record.decision())?;
        // With a name that it could predict, an image could have a volume mounted over the launcher.
        let inside = format!("/dev/.stockade-{:x}", u64::from_ne_bytes(host::random()?));
        // Since May 2026, runsc refuses a path that passes through a link, such as /var/run.
        let state = container.store()?.real_path(&container.record.id)?;
        Ok(Self {
            inside,
            container,
            plan,
            runsc,
            folder: state.join(super::FOLDER),
            served: None,
        })
    }

    fn write_config(&self, served: &mut Served) -> Result<()> {
        let record = &self.container.record;
        // Docker rewrites the file when it connects the network, after `create`.
        if let Some(text) = dns::resolv_conf(record.spec())? {
            let path = served.path("resolv.conf");
            let written = fs::write(&path, text)
                .and_then(|()| fs::set_permissions(&path, fs::Permissions::from_mode(0o644)));
            written.context("write the guest's resolv.conf")?;
            served.bind("resolv.conf", dns::RESOLV_CONF, &["ro"]);
        }
        served.bind(LAUNCHER, &self.inside, &[]);
        let command = [launcher::command(&self.inside), vec![self.inside.clone()]].concat();
        let config = config::of(record, self.plan, served, &command);
        fs::write(self.folder.join("config.json"), config.to_string())
            .context("write runsc's config.json")
    }

    fn program<'b>(&'b self, stdio: &'b Stdio, networked: bool) -> Program<'b> {
        let record = &self.container.record;
        // An engine copies files into a writable root while the container runs. Nobody does so to a sandbox's.
        let is_exclusive = record.spec().root.readonly || record.options.kind.is_sandbox();
        let access = if is_exclusive { "exclusive" } else { "shared" };
        // Writes must reach the root filesystem, where an engine keeps them, unless the root ends with the guest.
        let is_kept = !record.has_root_in_guest();
        let overlay = if is_kept { "none" } else { "root:self" };
        let memory = record.resources().binding().memory;
        let flags = vec![
            format!("--platform={:?}", record.decision().runsc.platform).to_lowercase(),
            format!("--file-access={access}"),
            format!("--overlay2={overlay}"),
            // Without directfs the guest's kernel runs as nobody and can't open the host's files. That takes a
            // second id, which an ordinary user lacks.
            format!("--directfs={}", record.confined.is_rootless_guest()),
            format!("--network={}", if networked { "sandbox" } else { "none" }),
        ];
        Program {
            path: &self.runsc,
            folder: &self.folder,
            flags,
            stdio,
            memory: memory.filter(|_| !record.is_member()),
        }
    }

    fn boot(&self, id: &str, stdio: &Stdio) -> Result<()> {
        let container = self.container;
        let alone = || self.program(stdio, false).run(&["run", "--detach", id]);
        let runsc = self.program(stdio, true);
        let networked = || {
            runsc.run(&["create", id])?;
            runsc.start_networked(id)
        };
        if !has_network()? {
            return alone();
        }
        super::check_network(&container.record, |_| Ok(true))?;
        let hop = hop::begin()?;
        match hop::connect(container, &hop)? {
            true => hop.0.visit(networked),
            false => alone(),
        }
    }

    fn join_pod(&self, id: &str, stdio: &Stdio) -> Result<()> {
        let guest = self.container.guest_owner()?;
        let guest = guest.context("the container has no guest")?;
        borrow_state(&folder(&guest), &self.folder).or_not_running("find its guest")?;
        let runsc = self.program(stdio, true);
        let control = connect(self.container)?;
        runsc.run(&["create", id])?;
        if self.plan.process.terminal.is_some() {
            // runsc would only take a terminal that it made itself, and the engine has ours already.
            control.remove(id)?;
            control.add_with_terminal(id, stdio[0].as_fd())?;
        }
        runsc.run(&["start", id])
    }

    /// Brings the launcher up. No code of the workload has run yet.
    fn reach_launcher(&self, served: &mut Served, stdio: Stdio) -> Result<(Watched, Handshake)> {
        let container = self.container;
        let id = guest_id(&container.record);
        self.write_config(served)?;
        let handshake = open_pipes(&served.path(LAUNCHER)).context("open the launcher's pipes")?;
        let tie = if container.record.is_member() {
            self.join_pod(&id, &stdio).map(|()| Tie::Member)?
        } else {
            self.boot(&id, &stdio)?;
            Tie::Owner(program::processes()?)
        };
        drop(stdio);
        let watched = Watched::new(container, Task::first(id), tie)?;
        handshake.await_launcher(watched.ended())?;
        Ok((watched, handshake))
    }
}

impl Origin for FirstProcess<'_> {
    fn prepare(&mut self) -> Result<()> {
        // The monitor has a pid namespace of its own, and runsc looks there for the processes that it makes.
        program::mount_proc("/proc".as_ref())?;
        // Whoever can reach the guest's socket controls it.
        let made = DirBuilder::new().mode(0o700).create(&self.folder);
        made.with_context(|| format!("make {}", self.folder.display()))?;
        let served = Served::build(self.folder.join("stage"), self.plan)?;
        let binary = format!("{LAUNCHER}/{}", launcher::BINARY);
        served.expose_read_only(&binary, &host::own_binary()?)?;
        for name in [REQUEST, REPORTS] {
            let path = served.path(LAUNCHER).join(name);
            let owner = Some(served.owner);
            rustix::fs::mkfifoat(CWD, &path, Mode::RUSR | Mode::WUSR).context("make a pipe")?;
            std::os::unix::fs::chown(&path, owner, owner).context("give the launcher its pipe")?;
        }
        // Otherwise the file server, which has leased ids, would keep the host's groups.
        if self.plan.lease.is_some() {
            rustix::thread::set_thread_groups(&[]).context("drop the host's groups")?;
        }
        self.served = Some(served);
        Ok(())
    }

    fn launch(&mut self, stdio: Stdio) -> Result<Watched> {
        let record = &self.container.record;
        let served = self.served.take();
        let mut served = served.context("the container was never created")?;
        let reached = self.reach_launcher(&mut served, stdio);
        let (watched, handshake) = reached.map_err(|error| {
            if error.is_refusal() {
                return error;
            }
            let binds = served.mounts.iter().filter(|it| it.is_bind()).count();
            if binds > MANY_BINDS {
                let why = format!(
                    "runs on gVisor, which takes about 230 binds, and failed with {binds}: {error}"
                );
                let fix = "Bind a folder that holds several of them.";
                return Error::refused(record.choice().tier, why, fix);
            }
            refuse_impostor(&self.runsc, record.decision()).unwrap_or(error.unenforceable())
        })?;
        // `update` may have changed the limits since `create`.
        let now = self.container.reload()?;
        let now = now.context("the container was deleted")?;
        let limits = now.resources();
        let cap = process_cap(self.container, limits)?;
        let is_queues = |it: &Mount| it.kind == "mqueue" && it.destination == *guest_root::QUEUES;
        let places = || served.mounts.iter().map(|it| &it.destination);
        let setup = Setup {
            id: record.id.clone(),
            bundle: record.bundle.clone(),
            limits: GuestLimits::of(limits),
            sysctls: self.plan.sysctls.clone(),
            mounts_queues: record.spec().mounts.iter().any(is_queues),
            owns_proc: !places().any(|it| it.is_within("/proc")),
            mounts_tmp: places().any(|it| it == "/tmp"),
        };
        let order = launcher::request(&record.confined, cap, Some(setup));
        handshake.send(&order, watched.ended())?;
        for name in [REQUEST, REPORTS] {
            fs::remove_file(served.path(LAUNCHER).join(name))
                .context("remove the launcher's pipes")?;
        }
        let folder = &self.container.folder;
        folder.replace(STARTED, self.inside.as_bytes())?;
        Ok(watched)
    }
}

/// Opening a FIFO for both reading and writing does not wait for the launcher. A FIFO that has had no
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

/// Gives a member a state root of its own that leads to the guest, so that nothing of the member
/// stays in the guest's. A hard link to the socket can never lead to a later guest with that id.
fn borrow_state(guest: &Path, member: &Path) -> Result<()> {
    for entry in fs::read_dir(guest)? {
        let entry = entry?;
        let (from, to) = (entry.path(), member.join(entry.file_name()));
        match from.extension().and_then(|extension| extension.to_str()) {
            Some("sock") => fs::hard_link(from, to)?,
            Some("state") => {
                // The guest's pid means nothing in the member's pid namespace. runsc asks only that it lives.
                let mut state: serde_json::Value = input::read_path(&from, input::MIB)?.parse()?;
                let pid = state.pointer_mut("/sandbox/pid");
                *pid.context("runsc's state has no pid")? = 1.into();
                fs::write(to, state.to_string())?;
            }
            _ => {}
        }
    }
    Ok(())
}
