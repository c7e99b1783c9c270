//! A session that makes a container or an exec in gVisor, and stays with it.

use std::fs::{self, File};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use nix::sched::{CloneFlags, setns, unshare};
use nix::unistd::Pid;
use rustix::fs::{FlockOperation, flock};
use serde::{Deserialize, Serialize};

use super::cgroup::Cgroup;
use super::newborn::{News, Order};
use super::nursery::{self, Nursery};
use super::process_cap::ProcessCap;
use super::{root, settings};
use crate::process::{Process, Scope, Stdio, Ward, pipe};
use base::error::{Cause, Context, Error, Result, ensure, unless};
use base::gate::{Gate, Starter};
use base::mirror::Mirror;
use base::process::Channel;
use base::{input, poll};
use bundle::NamespaceKind::{self, Ipc, Mount, Uts};
use runtime::backend::protocol::{Reply, Workload};
use runtime::plan::Plan;

/// It has a small file for each container.
const CONTAINERS: &str = "/run/containers";
/// No workload fills memory faster, in bytes a second. The nearer it is to its limit, the sooner it is looked at again.
const FASTEST_GROWTH: f64 = 2e9;
const SOONEST_LOOK: Duration = Duration::from_millis(10);
const LATEST_LOOK: Duration = Duration::from_secs(1);

/// What the other sessions know of a container.
#[derive(Default, Serialize, Deserialize)]
pub struct Container {
    session: i32,
    pub first: i32,
    /// The session that made its pid namespace. `None` if it has the init's.
    nursery: Option<i32>,
    /// Its places in the export.
    shares: Vec<PathBuf>,
    pub layer: Option<PathBuf>,
}

impl Container {
    fn find(id: &str) -> Result<Option<Self>> {
        let bytes = unless(&[libc::ENOENT], fs::read(format!("{CONTAINERS}/{id}")));
        let bytes = bytes.context("read the container's record in the guest")?;
        Ok(bytes.map(|it| serde_json::from_slice(&it)).transpose()?)
    }

    /// Fails unless it is running. With no id, it stands for the init's own namespaces.
    pub fn get(id: &str) -> Result<Self> {
        if id.is_empty() {
            let first = Pid::parent().as_raw();
            return Ok(Self {
                first,
                ..Self::default()
            });
        }
        let is_running = |it: &Self| it.cgroup().processes().contains(&Pid::from_raw(it.first));
        Ok(Self::find(id)?
            .filter(is_running)
            .ok_or(Cause::NotRunning(None))?)
    }

    pub fn cgroup(&self) -> Cgroup {
        Cgroup::of_session(Pid::from_raw(self.session))
    }

    pub fn kill(&self, signal: i32, all: bool) {
        match all {
            true => drop(self.cgroup().signal(signal)),
            // It may have just ended.
            false => drop(sys::process::kill(Pid::from_raw(self.first), signal)),
        }
    }

    /// The host has taken its shares out of the export.
    pub fn delete(id: &str) -> Result<()> {
        let Some(container) = Self::find(id)? else {
            return Ok(());
        };
        // A later container's session may have the same pid, and so the same cgroup.
        let is_later = |other: &PathBuf| {
            let other = other.file_name().and_then(|it| it.to_str());
            let other = other
                .filter(|it| *it != id)
                .and_then(|it| Self::get(it).ok());
            other.is_some_and(|it| it.session == container.session)
        };
        if !input::list(CONTAINERS)?.iter().any(is_later) {
            ensure!(
                container.cgroup().kill_all(),
                "its processes survive SIGKILL"
            );
        }
        // A session removes the layer as it ends, unless it is killed.
        if let Some(layer) = container.layer
            && nix::sys::signal::kill(Pid::from_raw(container.session), None).is_err()
        {
            unless(&[libc::ENOENT], fs::remove_dir_all(layer)).context("remove its layer")?;
        }
        // The file server holds a share open until gVisor has seen that it is gone.
        for share in &container.shares {
            let _ = share.metadata();
        }
        fs::remove_file(format!("{CONTAINERS}/{id}")).context("forget the container in the guest")
    }

    /// Returns the connection to a new process in its pid namespace.
    fn fork(&self) -> Result<Channel> {
        (self.nursery.map(Pid::from_raw)).map_or_else(nursery::fork_here, nursery::fork_in)
    }

    fn namespace(&self, kind: NamespaceKind) -> Result<File> {
        root::namespace_of(self.first, kind)
    }
}

/// `ahead` is what [`Nursery::open`] has returned, if that was called before the request came.
pub fn create(
    workload: Workload,
    stdio: &Stdio,
    host: &Channel,
    ahead: Option<(Nursery, Channel)>,
) -> Result<Process> {
    let order = Order {
        workload,
        is_first: true,
    };
    let (workload, id, spec) = (&order.workload, &order.workload.id, &order.workload.spec);
    let owner_of = |kind| {
        let joined = workload.joins.iter().find(|(joined, _)| *joined == kind);
        joined.map(|(_, owner)| Container::get(owner)).transpose()
    };
    let mut ward = Tended::new(Cgroup::of_session(Pid::this()));
    ward.is_container = true;
    ward.next_look = workload.in_gvisor.is_member.then(Instant::now);
    // The process gets its order first, so that it and the mounts can each have a CPU.
    let (connection, nursery) = match owner_of(NamespaceKind::Pid)? {
        Some(owner) => (owner.fork()?, owner.nursery),
        None => {
            let (nursery, connection) = ahead.map_or_else(Nursery::open, Ok)?;
            ward.nursery = Some(nursery);
            (connection, Some(Pid::this().as_raw()))
        }
    };
    ward.is_child = ward.nursery.is_some() || nursery.is_none();
    // A pipe of the host's belongs to no user here. Either the workload could not open it again as /dev/stdout, or any
    // container that shares its pid namespace could.
    let streams = Some(stdio).filter(|_| workload.in_gvisor.is_sandbox);
    let ordered = Ordered::new(&order, connection, streams)?;
    let plan = Plan::unjudged(spec, &workload.layers.clone().back())?;
    for (kind, flag) in [
        (Ipc, CloneFlags::CLONE_NEWIPC),
        (Uts, CloneFlags::CLONE_NEWUTS),
    ] {
        let entered = match owner_of(kind)? {
            Some(owner) => setns(owner.namespace(kind)?, flag),
            None => unshare(flag),
        };
        entered.with_context(|| format!("enter the {kind} namespace"))?;
    }
    let warn = |text| host.send(&Reply::Warning(text));
    settings::apply(&plan, owner_of(Uts)?.is_none(), warn).map_err(Error::unenforceable)?;
    ward.cgroup.create(&spec.linux.resources)?;
    let layers = workload.in_gvisor.layers.as_deref();
    let make = |place| root::Layer::make(place, workload.in_gvisor.image.clone());
    ward.layer = layers.map(make).transpose()?;
    let mounts = root::build(&plan, ward.layer.as_ref(), ward.cgroup, &warn)?;
    let own = |kind| root::namespace_of("self", kind);

    let binds = spec.mounts.iter().filter(|it| it.is_bind());
    let shares = binds.map(|it| it.source.clone().into());
    let mut container = Container {
        session: Pid::this().as_raw(),
        first: 0,
        nursery,
        shares: shares.chain([spec.root.path.clone()]).collect(),
        layer: ward.layer.as_ref().map(|it| it.folder.clone()),
    };
    let process = ordered.start([mounts, own(Ipc)?, own(Uts)?], ward, host)?;
    container.first = process.pid.map_or(0, Pid::as_raw);
    let draft = format!("{CONTAINERS}-{}", container.session);
    fs::create_dir_all(CONTAINERS)
        .and_then(|()| fs::write(&draft, serde_json::to_vec(&container)?))
        .and_then(|()| fs::rename(draft, format!("{CONTAINERS}/{id}")))
        .context("record the container in the guest")?;
    Ok(process)
}

pub fn exec(workload: Workload, host: &Channel) -> Result<Process> {
    let container = Container::get(&workload.id)?;
    let cap = ProcessCap::of(workload.in_gvisor.process_cap);
    // Execs take turns, so that two can't both count the threads and then take the last place.
    let turn = File::create("/run/execs")?;
    flock(&turn, FlockOperation::LockExclusive).context("wait for another exec")?;
    cap.context("the guest has no process cap")?.ensure_room()?;
    let order = Order {
        workload,
        is_first: false,
    };
    let ordered = Ordered::new(&order, container.fork()?, None)?;
    let [mounts, ipc, uts] = [Mount, Ipc, Uts].map(|kind| container.namespace(kind));
    let mut ward = Tended::new(container.cgroup());
    ward.turn = Some(turn);
    ward.is_child = container.nursery.is_none();
    ordered.start([mounts?, ipc?, uts?], ward, host)
}

/// A process that has just been forked, and has its order.
struct Ordered {
    connection: Channel,
    starter: Starter,
    /// The session's ends of the pipes of its own, if it has any.
    input: Option<OwnedFd>,
    outputs: Vec<OwnedFd>,
}

impl Ordered {
    /// Without `streams`, it gets pipes of its own.
    fn new(order: &Order, connection: Channel, streams: Option<&Stdio>) -> Result<Self> {
        let (mut input, mut outputs, mut pipes) = (None, Vec::new(), Vec::<OwnedFd>::new());
        if streams.is_none() {
            let [
                (read, to_input),
                (from_output, output),
                (from_errors, errors),
            ] = [pipe()?, pipe()?, pipe()?];
            (input, outputs) = (Some(to_input), vec![from_output, from_errors]);
            pipes = vec![read, output, errors];
        }
        let mut given = Vec::from_iter(streams.map_or(&pipes[..], |it| it).iter().map(AsFd::as_fd));
        if order.workload.is_merged {
            given[2] = given[1];
        }
        let (gate, starter) = Gate::direct()?;
        given.extend(gate.descriptors());
        // If it can't be sent, the news says why.
        let _ = connection.send_with(order, &given);
        Ok(Self {
            connection,
            starter,
            input,
            outputs,
        })
    }

    /// Takes it as far as its gate.
    fn start(self, namespaces: [File; 3], mut ward: Tended, host: &Channel) -> Result<Process> {
        let _ = self
            .connection
            .send_with(&(), &namespaces.each_ref().map(AsFd::as_fd));
        let admit = |pid| ward.cgroup.admit(pid).map(|()| ward.turn = None);
        let (pid, mut terminal) = nursery::await_ready(&self.connection, host, admit)?;
        let slave = terminal.pop();
        ward.news = (!ward.is_child).then_some(self.connection);
        Ok(Process {
            pid: Ok(pid),
            start: Some(Box::new(|| self.starter.start())),
            has_terminal: slave.is_some(),
            input: self.input.filter(|_| slave.is_none()),
            outputs: if slave.is_some() {
                terminal
            } else {
                self.outputs
            },
            slave,
            scope: match ward.is_container {
                true => Scope::Container(Box::new(ward)),
                false => Scope::Exec(Box::new(ward)),
            },
        })
    }
}

/// A container's is removed when it is dropped.
struct Tended {
    cgroup: Cgroup,
    is_container: bool,
    nursery: Option<Nursery>,
    /// Whether this session forked the process. If not, its status comes with the `news`.
    is_child: bool,
    news: Option<Channel>,
    /// An exec holds it until it is counted.
    turn: Option<File>,
    layer: Option<root::Layer>,
    /// When to compare its memory with its limit. The host's cgroup holds only the guest's owner to a limit.
    next_look: Option<Instant>,
    is_out_of_memory: bool,
}

impl Tended {
    fn new(cgroup: Cgroup) -> Self {
        Self {
            cgroup,
            is_container: false,
            nursery: None,
            is_child: false,
            news: None,
            turn: None,
            layer: None,
            next_look: None,
            is_out_of_memory: false,
        }
    }

    fn look(&mut self) -> Result<()> {
        let started = Instant::now();
        let free = self.cgroup.free_memory()?;
        if free < 0 {
            self.is_out_of_memory = true;
            self.cgroup.signal(libc::SIGKILL);
        }
        let pause = Duration::from_secs_f64(free.max(0) as f64 / FASTEST_GROWTH);
        // In a large guest a look takes long, and the workload must keep most of the time.
        let soonest = SOONEST_LOOK.max(4 * started.elapsed());
        self.next_look = Some(Instant::now() + pause.min(LATEST_LOOK).max(soonest));
        Ok(())
    }
}

impl Ward for Tended {
    fn end(&self) {
        if self.is_container {
            self.cgroup.kill_all();
        }
    }

    fn is_out_of_memory(&self) -> bool {
        self.is_out_of_memory
    }

    fn event(&self) -> Option<BorrowedFd<'_>> {
        let news = self.news.as_ref().map(AsFd::as_fd);
        news.or(self.nursery.as_ref().map(AsFd::as_fd))
    }

    fn due(&self) -> Option<Duration> {
        self.next_look.map(poll::until)
    }

    fn advance(&mut self, has_event: bool) -> Result<Option<i32>> {
        if self.due() == Some(Duration::ZERO) {
            self.look()?;
        }
        match (&self.news, &mut self.nursery) {
            _ if !has_event => {}
            (Some(news), _) => {
                return Ok(Some(match news.receive()? {
                    Some(News::Exited(status)) => status,
                    // The pid namespace has ended.
                    _ => libc::SIGKILL,
                }));
            }
            (None, nursery) => nursery.iter_mut().for_each(Nursery::accept),
        }
        Ok(None)
    }

    fn reaped(&mut self, child: Pid, status: i32) {
        self.nursery
            .iter_mut()
            .for_each(|it| it.reaped(child, status));
    }
}

impl Drop for Tended {
    fn drop(&mut self) {
        if self.is_container {
            self.cgroup.remove();
        }
    }
}
