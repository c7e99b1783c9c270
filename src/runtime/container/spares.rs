//! Keeps guests booted that have never run a workload, and gives each to one container.
//!
//! A spare's id is `KEEPER.STAMP.TABLE.RANDOM`. Its keeper is a policy file or a pool, and its stamp tells the policy
//! and the binary that it was booted under.

use std::ffi::OsString;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use rustix::fs::{FlockOperation, flock};
use rustix::io::retry_on_intr;
use serde::{Deserialize, Serialize};

use super::{Runtime, Status, decide, delete, fingerprint, ids, status};
use crate::backend::{self, Io, Spare};
use crate::store::{Container, Folder, Kind, Layer, Record, RunOptions, spares};
use base::error::{Context, Result, ensure, unless};
use base::gate::Gate;
use base::log;
use base::process::{Channel, Given, Helper, Job, helpers, null};
use bundle::{Bundle, Namespace, NamespaceKind, OCI_VERSION, Process, Resources, Spec};
use linux::host;
use policy::{Choice, Forecast, Handler, Policy, Reach, Tier};

/// A replacement would otherwise compete with the command that took its forerunner.
pub const HEAD_START: Duration = Duration::from_millis(100);
/// A spare that does not answer within this is passed over.
const PATIENCE: Duration = Duration::from_secs(2);

/// The spare guests that one keeper has for one table of the policy, on one backend.
pub(super) struct Reserve {
    /// Its handler leads to that table and backend.
    runtime: Runtime,
    keeper: String,
    stamp: String,
    table: String,
    size: u32,
    /// The limits that a guest is booted for. Those that are unset are the table's.
    limits: Resources,
    /// A pool's guests are for what its members can't be given, which is most often a workspace.
    expects_workspace: bool,
}

/// The start of the ids of a keeper's spares.
fn name_of(keeper: &Path) -> String {
    let mut hasher = DefaultHasher::new();
    keeper.hash(&mut hasher);
    format!("{:x}.", hasher.finish())
}

fn ids_of(prefix: &str) -> Result<Vec<String>> {
    let mut ids = spares::store().ids()?;
    ids.retain(|id| id.starts_with(prefix));
    Ok(ids)
}

impl Reserve {
    /// The policy's own. `None` where there is no guest, and for an ordinary user.
    fn of(runtime: &Runtime, policy: &Policy, choice: &Choice) -> Result<Option<Self>> {
        if !choice.backend.is_guest() || host::is_rootless() {
            return Ok(None);
        }
        let (name, profile) = choice.own_profile(policy).unzip();
        let handler = Handler {
            backends: vec![choice.backend.to_string()],
            profiles: name.into_iter().cloned().collect(),
            ..Handler::default()
        };
        Ok(Some(Self {
            runtime: Runtime {
                store: spares::store(),
                handler,
                ..runtime.clone()
            },
            keeper: name_of(&policy.path),
            stamp: format!("{:x}.", fingerprint(policy)?),
            table: format!("{}+{}.", name.map_or("untrusted", |it| it), choice.backend),
            size: profile.map_or(&policy.guest, |it| &it.guest).spare_guests,
            limits: Resources::default(),
            expects_workspace: false,
        }))
    }

    /// `None` too for a container that boots no guest.
    pub(super) fn for_start(
        runtime: &Runtime,
        policy: &Policy,
        record: &Record,
    ) -> Result<Option<Self>> {
        // To a policy that was adjusted for one sandbox, every spare would look outdated.
        match record.is_member() || policy.is_adjusted {
            true => Ok(None),
            false => Self::of(runtime, policy, record.choice()),
        }
    }

    fn prefix(&self, keeper: &str) -> String {
        [keeper, &self.stamp, &self.table].concat()
    }

    /// Returns a guest that can hold the container whose folder is `taker`, with the first of that guest's leased ids.
    pub(super) fn take(
        &self,
        record: &Record,
        taker: &Folder,
    ) -> Result<Option<(Spare, Option<u32>)>> {
        let (ids, backend) = (&record.decision().ids, backend::of(record));
        // A guest can't be moved to another's lease, nor thread by thread to a class of service.
        if ids.first.is_some() || record.resctrl.is_some() {
            return Ok(None);
        }
        let of_pool = record.options.pool.as_deref().map(name_of);
        for keeper in of_pool.iter().chain([&self.keeper]) {
            for id in ids_of(&self.prefix(keeper))? {
                if let Ok(Some(spare)) = self.runtime.store.find(&id)
                    && spare.record.decision().ids.range == ids.range
                    && backend.fits(record, &spare)
                    && !backend.is_outdated(&spare)
                    && let Some(connection) = ask_for(&spare)
                {
                    spares::mark_taken(&spare, taker)?;
                    let lease = spare.record.decision().ids.first;
                    let cgroup = spare.record.cgroup;
                    return Ok(Some((Spare { connection, cgroup }, lease)));
                }
            }
        }
        Ok(None)
    }

    /// Has a process that outlives this one fill it, and throw away what an earlier policy left.
    pub(super) fn top_up_later(&self) {
        let is_stale = |id: &String| !id[self.keeper.len()..].starts_with(&self.stamp);
        if self.size == 0 && !ids_of(&self.keeper).is_ok_and(|it| it.iter().any(is_stale)) {
            return;
        }
        // Through a go-between, since this process may last and would never reap it.
        let spawned = helpers::ERRAND.call(Given::default(), || {
            let null = null()?;
            let given = Given {
                streams: [Some(null.as_fd()); 3],
                ..Given::default()
            };
            let job = TopUpJob(self.runtime.clone());
            job.spawn(&self.table, given, &[])
                .map(|it| _ = it.child.release())
        });
        spawned
            .context("top up the spare guests")
            .unwrap_or_else(log::warn)
    }

    fn await_turn(&self) -> Result<std::fs::File> {
        let turn = spares::lock_file(&format!("{}{}filling", self.keeper, self.table))?;
        retry_on_intr(|| flock(&turn, FlockOperation::LockExclusive))?;
        Ok(turn)
    }

    /// Boots as many as it lacks. Only one process at a time may call it.
    ///
    /// It looks only once, since a process that has read another version of the policy throws these away.
    fn fill(&self, policy: &Policy) -> Result<()> {
        let (own, current) = (
            self.prefix(&self.keeper),
            [&*self.keeper, &self.stamp].concat(),
        );
        let waiting = sweep(&self.keeper, |id| id.starts_with(&current))?;
        for _ in waiting.iter().filter(|id| id.starts_with(&own)).count()..self.size as usize {
            let id = format!("{own}{:x}", u32::from_ne_bytes(host::random()?));
            self.boot(policy, &id).context("boot a spare guest")?;
        }
        Ok(())
    }

    fn boot(&self, policy: &Policy, id: &str) -> Result<()> {
        let (runtime, path) = (&self.runtime, self.runtime.store.real_path(id)?);
        let forecast = Forecast::of(&runtime.handler, policy, false);
        let options = RunOptions {
            kind: Kind::Spare,
            layer: forecast
                .is_gvisor
                .then(|| Layer::Bounded(forecast.usual_disk())),
            builds_root: true,
            reach: Reach::Loopback,
            ..RunOptions::default()
        };
        let bundle = Bundle {
            spec: self.spec(&forecast, id, &path)?,
            path,
        };
        let decided = decide(runtime, policy, id, bundle, options, |_, _| {});
        let mut decided = decided.map_err(|it| it.error)?;
        // Its taker has the lines, as for a cold start.
        decided.record.audit_log = None;
        if self.expects_workspace {
            decided.record.confined.expect_workspace();
        }
        let folder = runtime.store.reserve(id)?;
        let plan = ids::lease(&mut decided.record, &folder, None).and_then(|()| decided.plan());
        let container = Container {
            folder,
            record: decided.record,
        };
        let boot = || -> Result<()> {
            container.save()?;
            let io = Io {
                stdio: [Some(null()?), Some(null()?), Some(null()?)],
                ..Io::default()
            };
            let spawned =
                backend::of(&container.record).create(&container, &plan?, io, Gate::direct()?.0)?;
            spawned.child.release();
            container.folder.unlock()
        };
        boot().inspect_err(|_| delete::discard(&container).unwrap_or_else(log::warn))
    }

    /// A bundle that the table accepts, and whose process never runs.
    fn spec(&self, forecast: &Forecast, id: &str, folder: &Path) -> Result<Spec> {
        use NamespaceKind::{Cgroup, Ipc, Mount, Network, Pid, Uts};
        let mut process = Process {
            args: vec!["/none".into()],
            cwd: "/".into(),
            ..Process::default()
        };
        (process.user.uid, process.user.gid) = forecast.user();
        let mut spec = Spec {
            oci_version: OCI_VERSION.into(),
            process: Some(process),
            ..Spec::default()
        };
        spec.root.path = folder.join("rootfs");
        spec.linux.namespaces = [Mount, Pid, Network, Ipc, Uts, Cgroup]
            .map(Namespace::new)
            .into();
        spec.linux.resources = self.limits.clone();
        // Beneath its caller's cgroup, it would count against that one's limits and keep it from being removed.
        if !self.runtime.systemd_cgroup {
            spec.linux.cgroups_path = format!("/stockade-spare-{id}");
        }
        // gVisor shows the memory that it was booted with, and programs take the lower of that and their limit.
        if forecast.is_gvisor {
            let machine = rustix::system::sysinfo();
            let all = i64::try_from(machine.totalram * u64::from(machine.mem_unit)).ok();
            let memory = &mut spec.linux.resources.memory;
            (memory.limit, memory.swap) = (all, all);
        }
        Ok(spec)
    }
}

/// Only the first to connect gets an answer.
fn ask_for(spare: &Container) -> Option<Channel> {
    let connection = Channel::connect(&spare.folder.path().join(spares::SOCKET)).ok()?;
    let connection = connection.bounded(usize::MAX, PATIENCE).ok()?;
    connection.receive::<()>().ok()?.map(|()| connection)
}

/// Removes the spares of `keeper` that have ended, and those that wait but are outdated or not wanted. Returns the
/// ids of the others that wait.
fn sweep(keeper: &str, is_wanted: impl Fn(&str) -> bool) -> Result<Vec<String>> {
    let (store, mut waiting) = (spares::store(), Vec::new());
    for id in ids_of(keeper)? {
        let Some(folder) = store.folder(&id)?.filter(|it| !it.is_busy()) else {
            continue;
        };
        let is_over = match store.find(&id) {
            // It may be a running container's guest.
            Err(_) => matches!(folder.running(), Ok(None)),
            Ok(Some(spare)) if status(&spare)?.0 != Status::Stopped => {
                let is_good = is_wanted(&id) && !backend::of(&spare.record).is_outdated(&spare);
                waiting.extend((is_good && !spares::is_taken(&spare)).then(|| id.clone()));
                // Asking for it makes sure that no container does at this moment.
                !is_good && ask_for(&spare).is_some()
            }
            Ok(_) => true,
        };
        if is_over {
            delete(&store, &id, true)?;
        }
    }
    Ok(waiting)
}

/// Fills the reserve of each table, or only of the profile that the handler names. Returns once they are full.
pub fn top_up_all(runtime: &Runtime) -> Result<()> {
    ensure!(!host::is_rootless(), "only root has spare guests");
    let (policy, mut handler) = (runtime.policy()?, runtime.handler.clone());
    let tables = match handler.profile(&policy)? {
        Some(name) => vec![Some(name)],
        None => {
            let profiles = policy
                .profiles
                .iter()
                .filter(|(_, it)| it.tier == Tier::Untrusted);
            [None]
                .into_iter()
                .chain(profiles.map(|(name, _)| Some(name.clone())))
                .collect()
        }
    };
    handler.tiers.push(Tier::Untrusted.to_string());
    let mut wanted = 0;
    for profile in tables {
        handler.profiles = Vec::from_iter(profile);
        if let Some(reserve) = Reserve::of(runtime, &policy, &handler.choose(&policy)?)? {
            let _turn = reserve.await_turn()?;
            reserve.fill(&policy)?;
            wanted += reserve.size;
        }
    }
    if wanted == 0 {
        log::warn(format_args!(
            "{} asks for no spare_guests, so it has none now",
            policy.path.display()
        ));
    }
    Ok(())
}

/// Boots the spare guests of the pool that has this folder. A job does it, since the caller may have threads.
#[derive(Serialize, Deserialize)]
pub struct PoolsJob {
    pub runtime: Runtime,
    /// As its maker read it.
    pub policy: Result<Option<String>>,
    pub pool: OsString,
    pub size: u32,
    pub limits: Resources,
}

impl PoolsJob {
    fn fill(self) -> Result<()> {
        let policy = self.runtime.policy_of(self.policy)?;
        let choice = self.runtime.handler.choose(&policy)?;
        std::env::set_current_dir("/")?;
        let own = Reserve::of(&self.runtime, &policy, &choice)?.map(|of_table| Reserve {
            keeper: name_of(self.pool.as_ref()),
            size: self.size,
            limits: self.limits,
            expects_workspace: true,
            ..of_table
        });
        own.map_or(Ok(()), |it| it.fill(&policy))
    }
}

impl Job for PoolsJob {
    const NAME: &str = "pool-spares";

    fn helper(&self) -> Helper {
        helpers::ERRAND
    }

    fn run(self, _: Vec<OwnedFd>, maker: Channel) -> Option<u8> {
        maker.conclude(self.fill()).map(|()| 0)
    }
}

/// Throws away the spare guests of the pool that has this folder.
pub fn drain(pool: &Path) -> Result<()> {
    match host::is_rootless() {
        true => Ok(()),
        false => sweep(&name_of(pool), |_| false).map(drop),
    }
}

/// Fills the policy's reserve for its handler.
#[derive(Serialize, Deserialize)]
pub struct TopUpJob(Runtime);

impl TopUpJob {
    fn reserve(&self) -> Result<(Policy, Reserve)> {
        let policy = self.0.policy()?;
        let reserve = Reserve::of(&self.0, &policy, &self.0.handler.choose(&policy)?)?;
        Ok((policy, reserve.context("its table has no guests")?))
    }

    fn top_up(&self) -> Result<()> {
        let (_, reserve) = self.reserve()?;
        // One job that has yet to begin does the work of any number.
        let next = spares::lock_file(&format!("{}{}next", reserve.keeper, reserve.table))?;
        let locked = flock(&next, FlockOperation::NonBlockingLockExclusive);
        if unless(&[libc::EWOULDBLOCK], locked)?.is_none() {
            return Ok(());
        }
        std::thread::sleep(HEAD_START);
        let _turn = reserve.await_turn()?;
        drop(next);
        let (policy, reserve) = self.reserve()?;
        std::env::set_current_dir("/")?;
        reserve.fill(&policy)
    }
}

impl Job for TopUpJob {
    const NAME: &str = "spares";

    fn helper(&self) -> Helper {
        helpers::SUPERVISOR
    }

    fn run(self, _: Vec<OwnedFd>, maker: Channel) -> Option<u8> {
        // The start does not wait for it.
        log::stop_diverting();
        drop(maker);
        self.top_up().map_err(log::warn).ok().map(|()| 0)
    }
}
