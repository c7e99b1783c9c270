//! Pools of booted sandboxes, each of which is used once. A pool of guests also keeps as many spare guests, for the
//! claims that no member can serve.
//!
//! A pool is the folder `NAME@pool`, with its [`Pool`] in `pool.json`. Whoever claims a member holds the lock on
//! that folder, and whoever fills or drains it the lock on `filling`.

use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use rustix::fs::{FlockOperation, flock};
use rustix::io::retry_on_intr;
use serde::{Deserialize, Serialize};

use crate::format::{self, POOL_VERSION};
use crate::home::{self, Call, Notice};
use crate::{Base, Description, Home, Options};
use base::error::{Cause, Context, Error, Result, bail, ensure};
use base::log;
use base::mirror::Mirror;
use base::process::{Channel, Given, Helper, Job, helpers, release_streams};
use files::image::Cache;
use policy::{Forecast, Handler, Policy};
use runtime::audit::{self, Entry, Event};
use runtime::container::spares::{self, HEAD_START, PoolsJob};
use runtime::container::{self, Runtime, fingerprint};
use runtime::store::{Folder, Record, Store};

const KIND: &str = "pool";
const FILE: &str = "pool.json";
const DRAINED: &str = "the pool was drained";
const NO_WORKSPACE: &str = "a pool's members share no workspace. Give --workspace to each claim";

pub struct Pool {
    pub name: String,
    pub size: u32,
    pub handler: Handler,
    pub options: Options,
    pub idle_timeout: Option<Duration>,
}

/// The name of a secret that `options` gives a value. Every table counts, since the value would be stored.
fn secret_in<'a>(policy: &'a Policy, options: &'a Options) -> Option<&'a str> {
    let listed = policy.secret_in(options.env.iter().map(|it| it.as_bytes()));
    options.secrets.first().or(listed).map(|it| &*it.name)
}

fn missing(name: &str) -> Error {
    let problem = format!("there is no pool {name:?}. `stockade pool fill` makes one");
    Cause::NotFound(problem).into()
}

fn folder_of(store: &Store, name: &str) -> Result<Folder> {
    store.side_folder(name, KIND)?.ok_or_else(|| missing(name))
}

fn open(store: &Store, name: &str) -> Result<(Folder, Pool)> {
    let folder = folder_of(store, name)?;
    let stored = folder.read(FILE)?.ok_or_else(|| missing(name))?;
    let pool = Pool::parse(&stored).with_context(|| format!("read the pool {name}"))?;
    Ok((folder, pool))
}

fn filling(folder: &Folder) -> Result<File> {
    let lock = File::create(folder.path().join("filling")).context(DRAINED)?;
    retry_on_intr(|| flock(&lock, FlockOperation::LockExclusive))?;
    Ok(lock)
}

/// Those that wait in it.
fn members(store: &Store, name: &str) -> Result<impl Iterator<Item = (Home, Description)>> {
    let (ids, prefix) = (store.side_folders(crate::kept::KIND)?, format!("{name}."));
    let ids = ids.into_iter().filter(move |id| id.starts_with(&prefix));
    Ok(ids.filter_map(move |id| {
        let home = Home::find(store, &id).ok()??;
        let description = home.description().ok()??;
        (description.pool.as_ref()?.0 == name).then_some((home, description))
    }))
}

impl Pool {
    pub(crate) fn parse(bytes: &[u8]) -> Result<Self> {
        let stored: format::Pool = serde_json::from_slice(bytes)?;
        let version = stored.version;
        ensure!(
            version == POOL_VERSION,
            "it has format {version}, which is not this Stockade's. Drain it"
        );
        Ok(Self {
            name: stored.name,
            size: stored.size,
            handler: stored.handler.back(),
            options: stored.options.back(),
            idle_timeout: stored.idle_timeout,
        })
    }

    pub(crate) fn encode(&self) -> Result<Vec<u8>> {
        Ok(serde_json::to_vec(&format::Pool {
            version: POOL_VERSION,
            name: self.name.clone(),
            size: self.size,
            handler: Mirror::of(&self.handler),
            options: Mirror::of(&self.options),
            idle_timeout: self.idle_timeout,
        })?)
    }

    /// A member is good only for the pool as it is now, under the policy as it is now.
    fn stamp(&self, policy: &Policy) -> Result<(String, u64)> {
        let mut hasher = DefaultHasher::new();
        let options = serde_json::to_vec(&(&self.handler, format::Options::of(&self.options)))?;
        (fingerprint(policy)?, options).hash(&mut hasher);
        Ok((self.name.clone(), hasher.finish()))
    }

    fn runtime(&self, callers: &Runtime) -> Runtime {
        Runtime {
            handler: self.handler.clone(),
            ..callers.clone()
        }
    }

    /// The policy may have made a secret of one of its variables since it was filled.
    fn ensure_no_secret(&self, policy: &Policy) -> Result<()> {
        let Some(secret) = secret_in(policy, &self.options) else {
            return Ok(());
        };
        let fix = format!("Fill {} without it, and give it to each claim", self.name);
        bail!("a pool's options are stored, so it takes no secret, and {secret} is one. {fix}")
    }

    /// Makes the pool or replaces its settings, and returns once it is full.
    pub fn fill(&self, runtime: &Runtime, policy: &Policy) -> Result<()> {
        let (store, name) = (&runtime.store, &self.name);
        ensure!(
            name.len() <= 100,
            "a pool's name has at most 100 characters"
        );
        ensure!(self.options.workspace.is_none(), "{NO_WORKSPACE}");
        self.handler.choose(policy)?;
        self.ensure_no_secret(policy)?;
        let made = store.make_side_folder(name, KIND)?;
        let is_new = made.is_some();
        let existing = || store.side_folder(name, KIND)?.context(DRAINED);
        let folder = made.map_or_else(existing, Ok)?;
        let (_turn, before) = (filling(&folder)?, folder.read(FILE)?);
        if let Some(old) = before.as_ref().and_then(|it| Self::parse(it).ok()) {
            policy.admit_refill(name, &old.handler, &self.handler)?;
        }
        let now = self.encode()?;
        folder.replace(FILE, &now)?;
        folder.unlock()?;
        let is_changed = before.as_ref().is_some_and(|it| *it != now);
        let drained = is_changed.then(|| spares::drain(folder.path())).transpose();
        drained
            .and_then(|_| self.top_up(runtime, policy, &folder))
            .inspect_err(|_| {
                let undone = match before {
                    Some(before) if !is_new => folder.replace(FILE, &before),
                    _ => empty(store, name, &folder),
                };
                undone.unwrap_or_else(log::warn)
            })
    }

    /// Call it with the lock on `filling` held.
    fn top_up(&self, runtime: &Runtime, policy: &Policy, folder: &Folder) -> Result<()> {
        let (stamp, runtime) = (self.stamp(policy)?, self.runtime(runtime));
        loop {
            ensure!(folder.lock()?, "{DRAINED}");
            let (mut good, mut bad): (Vec<_>, Vec<_>) = members(&runtime.store, &self.name)?
                .partition(|(home, it)| is_good(home, it, &stamp));
            bad.extend(good.drain((self.size as usize).min(good.len())..));
            let cleared = bad.iter().try_for_each(|(home, _)| home.delete());
            folder.unlock().and(cleared)?;
            if good.len() == self.size as usize {
                break;
            }
            let description = Description {
                pool: Some(stamp.clone()),
                ..Description::new(&crate::new_name(&format!("{}.", self.name))?)
            };
            crate::create(&runtime, policy, &self.options, description, None)?;
        }
        // A root with a layer needs a guest that was booted with its disk.
        let layer = (self.options).layer(&Forecast::of(&runtime.handler, policy, false));
        if layer.is_some()
            || self.options.wants_root
            || !runtime.handler.choose(policy)?.backend.is_guest()
        {
            return Ok(());
        }
        let job = PoolsJob {
            policy: runtime.policy_source(),
            runtime,
            pool: folder.path().into(),
            size: self.size,
            limits: self.options.limits(),
        };
        job.spawn(&self.name, Given::default(), &[])?
            .ready()
            .map(drop)
    }
}

/// With less than half of its lifetime left, it would surprise whoever got it.
fn is_good(home: &Home, description: &Description, stamp: &(String, u64)) -> bool {
    let is_young = |it: &Record| {
        let is_within = |most| it.created.elapsed().is_ok_and(|age| age < most / 2);
        it.max_lifetime().is_none_or(is_within)
    };
    let container = home.store.find(&home.id).ok().flatten();
    let is_usable = container.is_some_and(|it| is_young(&it.record) && it.expect_running().is_ok());
    description.pool.as_ref() == Some(stamp) && is_usable && home.folder.is_busy()
}

/// `claim` has what is added, and `wanted` the name and the rest. If no member will do, it gets a new sandbox,
/// in one of the pool's spare guests if there is any.
pub fn claim(
    runtime: &Runtime,
    policy: &Policy,
    name: &str,
    claim: &Options,
    mut wanted: Description,
) -> Result<()> {
    let (folder, pool) = open(&runtime.store, name)?;
    pool.ensure_no_secret(policy)?;
    let own = (&pool.handler, pool.options.allow.as_deref());
    let admitted = policy.admit_claim(name, own, (&runtime.handler, claim.allow.as_deref()));
    let is_narrowed = admitted.inspect_err(|error| {
        let log = audit::path(&policy.node.audit_log);
        Entry::new(Event::Refusal, &wanted.id).note_if_refused(error, log.as_deref());
    })?;
    wanted.idle_timeout = wanted.idle_timeout.or(pool.idle_timeout);
    // A sandbox's mounts, ids, list and secrets are fixed before its first instruction.
    let needs_own = is_narrowed
        || secret_in(policy, claim).is_some()
        || claim.workspace.is_some()
        || !claim.volumes.is_empty()
        || !wanted.ports.is_empty();
    let refill = || {
        let job = RefillJob(runtime.clone(), name.into());
        match job.spawn(&folder.path().to_string_lossy(), Given::default(), &[]) {
            Ok(refilling) => _ = refilling.child.release(),
            Err(error) => log::warn(error),
        }
    };
    if !needs_own {
        let stamp = pool.stamp(policy)?;
        ensure!(folder.lock()?, "{DRAINED}");
        let member = members(&runtime.store, name)?.find(|(home, it)| is_good(home, it, &stamp));
        let taken = member.map(|(home, member)| take(&home, member, claim, &mut wanted));
        if folder.unlock().and(taken.transpose())?.is_some() {
            refill();
            return Ok(());
        }
    }
    let options = Options {
        env: [&pool.options.env[..], &claim.env].concat(),
        secrets: claim.secrets.clone(),
        volumes: [&pool.options.volumes[..], &claim.volumes].concat(),
        workspace: claim.workspace.clone(),
        workdir: claim.workdir.clone().or(pool.options.workdir.clone()),
        allow: claim.allow.clone().or(pool.options.allow.clone()),
        ..pool.options.clone()
    };
    let made = crate::create(
        &pool.runtime(runtime),
        policy,
        &options,
        wanted,
        Some(folder.path()),
    );
    refill();
    made
}

/// Call it with the lock on the pool held.
fn take(home: &Home, member: Description, claim: &Options, wanted: &mut Description) -> Result<()> {
    let (name, container) = (&wanted.name, home.store.get(&home.id)?);
    // Its image may have given it a secret.
    let [_, env] = container::conceal(&container, Vec::new(), claim.env.clone())?;
    let claimed = Description {
        name: name.clone(),
        idle_timeout: wanted.idle_timeout,
        owner: wanted.owner.take(),
        pool: None,
        env: [&member.env[..], &env].concat(),
        cwd: claim.workdir.as_ref().map(|it| it.as_str().into()),
        ..member
    };
    let Some(Notice::Done(done)) = home.call(&Call::Claim(claimed.into()))?.receive()? else {
        bail!("the pool's member {} has just ended", home.id);
    };
    done?;
    let mut entry = Entry::about(Event::Claim, &container.record);
    entry.name = Some(name.clone());
    let recorded = entry.require(container.record.audit_log.as_deref());
    recorded.inspect_err(|_| home.delete().unwrap_or_else(log::warn))
}

/// Replaces the members that were taken from the pool of this name. Like their supervisors, it outlives the claim.
#[derive(Serialize, Deserialize)]
pub struct RefillJob(Runtime, String);

impl Job for RefillJob {
    const NAME: &str = "refill";

    fn helper(&self) -> Helper {
        helpers::SUPERVISOR
    }

    fn run(self, _: Vec<OwnedFd>, maker: Channel) -> Option<u8> {
        // The claim does not wait for it.
        log::stop_diverting();
        drop(maker);
        let Self(runtime, name) = &self;
        let refill = || {
            release_streams()?;
            std::thread::sleep(HEAD_START);
            std::env::set_current_dir("/")?;
            let _turn = filling(&open(&runtime.store, name)?.0)?;
            let (folder, pool) = open(&runtime.store, name)?;
            pool.top_up(runtime, &runtime.policy()?, &folder)
        };
        refill().map_err(log::error).ok().map(|()| 0)
    }
}

/// A row of `pool list`, under the names that its JSON has.
#[derive(Serialize)]
pub struct Summary {
    version: u32,
    pub name: String,
    pub size: u32,
    pub ready: usize,
    pub image: Option<String>,
}

pub fn list(store: &Store) -> Result<Vec<Summary>> {
    home::sweep(store);
    let read = |name: &String| {
        let folder = store.side_folder(name, KIND).ok()??;
        // What a `fill` left that was killed at once.
        if !folder.has(FILE) && folder.take().ok()? {
            return folder.remove().ok().and(None);
        }
        let (_, pool) = open(store, name).map_err(log::warn).ok()?;
        Some(Summary {
            version: 1,
            name: pool.name,
            size: pool.size,
            ready: members(store, name).ok()?.count(),
            image: match pool.options.base {
                Base::Image(name) => Some(name),
                _ => None,
            },
        })
    };
    Ok(store.side_folders(KIND)?.iter().filter_map(read).collect())
}

/// A pool makes each new member from its image, so that has to stay.
pub fn remove_image(store: &Store, reference: &str) -> Result<()> {
    let cache = Cache::open()?;
    if let Ok(image) = cache.get(reference) {
        let needs_it = |it: &Summary| {
            let own = it.image.as_deref().and_then(|name| cache.named(name).ok()?);
            own.is_some_and(|it| it.folder == image.folder)
        };
        if let Some(Summary { name, .. }) = list(store)?.into_iter().find(needs_it) {
            bail!("the pool {name} makes its members from {reference}. Drain it first");
        }
    }
    cache.remove(reference)
}

/// Sandboxes that were claimed from it stay.
pub fn drain(store: &Store, name: &str) -> Result<()> {
    let folder = folder_of(store, name)?;
    let _turn = filling(&folder)?;
    empty(store, name, &folder)
}

fn empty(store: &Store, name: &str, folder: &Folder) -> Result<()> {
    if !folder.lock()? {
        return Ok(());
    }
    home::sweep(store);
    members(store, name)?.try_for_each(|(home, _)| home.delete())?;
    spares::drain(folder.path())?;
    folder.remove()
}
