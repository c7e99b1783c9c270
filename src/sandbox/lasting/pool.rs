//! Pools of booted sandboxes, each of which is used once.
//!
//! A pool is the folder `NAME@pool`, with its [`Pool`] in `pool.json`. Whoever claims a member holds the lock on
//! that folder, and whoever fills or drains it the lock on `filling`.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, symlink};
use std::time::{Duration, SystemTime};

use rustix::fs::{FlockOperation, flock};
use rustix::io::retry_on_intr;
use serde::{Deserialize, Serialize};

use super::home::{self, Description, Home};
use super::watcher;
use crate::footing::Terms;
use crate::{self as sandbox, Request};
use base::error::{Context, Error, Result, bail, ensure};
use base::log;
use base::process::{Child, Given, helpers};
use egress::Egress;
use linux::host;
use policy::{Handler, Policy, Reach};
use runtime::audit::{Entry, Event};
use runtime::container::{self, Runtime};
use runtime::store::{Folder, Store};

const KIND: &str = "pool";
const FILE: &str = "pool.json";
const VERSION: u32 = 1;

/// A replacement would otherwise compete with the command that took its forerunner.
const HEAD_START: Duration = Duration::from_millis(100);

#[derive(Serialize, Deserialize)]
pub struct Pool {
    version: u32,
    pub name: String,
    pub size: u32,
    pub handler: Handler,
    pub request: Request,
    pub idle_timeout: Option<Duration>,
}

/// Changes with the policy, with the seccomp profiles that it names, and with Stockade itself.
fn fingerprint(policy: &Policy) -> Result<u64> {
    let (mut hasher, binary) = (DefaultHasher::new(), host::own_binary()?.metadata()?);
    (format!("{policy:?}"), binary.ino(), binary.mtime()).hash(&mut hasher);
    let tables = policy
        .profiles
        .values()
        .map(|it| &it.rules)
        .chain([&policy.standard, &policy.untrusted]);
    tables
        .flat_map(|it| &it.seccomp_profile)
        .for_each(|path| fs::read(path).ok().hash(&mut hasher));
    Ok(hasher.finish())
}

/// The name of a secret that `request` gives a value. Every table counts, since the value would be stored.
fn secret_in<'a>(policy: &'a Policy, request: &'a Request) -> Option<&'a str> {
    let listed = policy.secret_in(request.env.iter().map(|it| it.as_bytes()));
    request.secrets.first().or(listed).map(|it| &*it.name)
}

fn open(store: &Store, name: &str) -> Result<(Folder, Pool)> {
    let missing = || format!("there is no pool {name:?}. `stockade pool fill` makes one");
    let folder = store.annex(name, KIND)?.with_context(missing)?;
    let pool: Pool = serde_json::from_slice(&folder.read(FILE)?.with_context(missing)?)
        .with_context(|| format!("read the pool {name}"))?;
    ensure!(
        pool.version == VERSION,
        "the pool {name} has format {}, which is not this Stockade's. Drain it",
        pool.version
    );
    Ok((folder, pool))
}

fn filling(folder: &Folder) -> Result<File> {
    let lock = File::create(folder.path().join("filling")).context("the pool was drained")?;
    retry_on_intr(|| flock(&lock, FlockOperation::LockExclusive))?;
    Ok(lock)
}

/// Those that wait in it.
fn members(store: &Store, name: &str) -> Result<impl Iterator<Item = (Home, Description)>> {
    let (store, name, prefix) = (store.clone(), name.to_owned(), format!("{name}."));
    let ids = store
        .annexes(home::KIND)?
        .into_iter()
        .filter(move |id| id.starts_with(&prefix));
    Ok(ids.filter_map(move |id| {
        let home = Home::find(&store, &id).ok()??;
        let description = home
            .description()
            .ok()?
            .filter(|it| it.pool.as_ref().is_some_and(|(pool, _)| *pool == name))?;
        Some((home, description))
    }))
}

impl Pool {
    pub fn new(
        name: &str,
        size: u32,
        handler: Handler,
        request: Request,
        idle_timeout: Option<Duration>,
    ) -> Self {
        Self {
            version: VERSION,
            name: name.into(),
            size,
            handler,
            request,
            idle_timeout,
        }
    }

    /// A member is good only for the pool as it is now, under the policy as it is now.
    fn stamp(&self, policy: &Policy) -> Result<(String, u64)> {
        let mut hasher = DefaultHasher::new();
        (
            fingerprint(policy)?,
            serde_json::to_vec(&(&self.handler, &self.request))?,
        )
            .hash(&mut hasher);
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
        secret_in(policy, &self.request).map_or(Ok(()), |secret| {
            bail!(
                "a pool's options are stored, so it takes no secret, and {secret} is one. Fill {} without it, and give it to each claim",
                self.name
            )
        })
    }

    /// Makes the pool or replaces its settings, and returns once it is full.
    pub fn fill(&self, runtime: &Runtime, policy: &Policy) -> Result<()> {
        ensure!(
            self.name.len() <= 100,
            "a pool's name has at most 100 characters"
        );
        self.ensure_no_secret(policy)?;
        let (store, name) = (&runtime.store, &self.name);
        let made = store.make_annex(name, KIND)?;
        let is_new = made.is_some();
        let folder = made.map_or_else(
            || store.annex(name, KIND)?.context("the pool was drained"),
            Ok,
        )?;
        let (_turn, before) = (filling(&folder)?, folder.read(FILE)?);
        if let Some(old) = before.as_ref().and_then(|it| {
            serde_json::from_slice::<Self>(it)
                .ok()?
                .handler
                .choose(policy)
                .ok()
        }) {
            let new = self.handler.choose(policy)?;
            ensure!(
                new.tier >= old.tier && new.backend >= old.backend,
                "the pool {name} is {} on {}, and these options would replace its own with weaker ones. Repeat them, or drain it first",
                old.tier,
                old.backend
            );
        }
        folder.replace(FILE, &serde_json::to_vec(self)?)?;
        folder.unlock()?;
        self.top_up(runtime, policy, &folder).inspect_err(|_| {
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
        home::sweep(&runtime.store);
        loop {
            ensure!(folder.lock()?, "the pool was drained");
            let (mut good, mut bad): (Vec<_>, Vec<_>) = members(&runtime.store, &self.name)?
                .partition(|(home, it)| is_good(home, it, &stamp));
            bad.extend(good.drain((self.size as usize).min(good.len())..));
            let cleared = bad.iter().try_for_each(|(home, _)| home.delete(true));
            folder.unlock().and(cleared)?;
            if good.len() == self.size as usize {
                return Ok(());
            }
            let description = Description {
                pool: Some(stamp.clone()),
                ..Description::new(&sandbox::new_name(&format!("{}.", self.name))?)
            };
            watcher::create(&runtime, policy, &self.request, description)?;
        }
    }

    /// Refuses a claim that a new sandbox with the same options would be held to more strictly than a member is.
    fn judge(&self, runtime: &Runtime, policy: &Policy, claim: &Request) -> Result<bool> {
        let (own, handler) = (self.runtime(runtime), &runtime.handler);
        let (member, asked) = (own.handler.choose(policy)?, handler.choose(policy)?);
        let refuse = |why: String| {
            Err(Error::refused(
                member.tier,
                why,
                "Claim with the pool's own options, or fill a pool with these.",
            ))
        };
        let other_profile = asked
            .profile
            .as_ref()
            .filter(|&it| Some(it) != member.profile.as_ref());
        if asked.tier > member.tier || asked.backend > member.backend || other_profile.is_some() {
            let more = other_profile
                .map_or(format!("{} on {}", asked.tier, asked.backend), |name| {
                    format!("the profile {name}")
                });
            return refuse(format!(
                "on {} is what the pool {} has, and a new sandbox would get {more}",
                member.backend, self.name
            ));
        }
        let Some(narrower) = claim
            .allow
            .as_ref()
            .filter(|&it| Some(it) != self.request.allow.as_ref())
        else {
            return Ok(false);
        };
        let mut list = Terms::of(&own, policy)
            .rules
            .map(|it| it.all_egress())
            .unwrap_or_default();
        match self.request.reach(&own, policy) {
            Reach::Only(rules) => list.lists.push(rules),
            Reach::Profile if !list.lists.is_empty() => {}
            _ => {
                list = Egress {
                    lists: vec![Vec::new()],
                    ..list
                }
            }
        }
        match narrower.iter().find(|it| !list.grants(it)) {
            Some(rule) => refuse(format!(
                "reaches {list} in the pool {}, and --allow asks for {rule}",
                self.name
            )),
            None => Ok(list.lists.iter().all(|it| !it.is_empty())),
        }
    }
}

/// With less than half of its lifetime left, it would surprise whoever got it.
fn is_good(home: &Home, description: &Description, stamp: &(String, u64)) -> bool {
    let is_young = |it: &runtime::store::Record| {
        it.max_lifetime()
            .is_none_or(|most| it.created.elapsed().is_ok_and(|age| age < most / 2))
    };
    let container = home
        .store
        .find(&home.id)
        .ok()
        .flatten()
        .filter(|it| is_young(&it.record) && it.expect_running().is_ok());
    description.pool.as_ref() == Some(stamp) && container.is_some() && home.folder.is_busy()
}

/// `claim` has what is added, and `wanted` the name and the rest. If no member will do, it is a cold start.
pub fn claim(
    runtime: &Runtime,
    policy: &Policy,
    name: &str,
    claim: &Request,
    mut wanted: Description,
) -> Result<Home> {
    let (folder, pool) = open(&runtime.store, name)?;
    pool.ensure_no_secret(policy)?;
    let is_narrowed = pool.judge(runtime, policy, claim).inspect_err(|error| {
        Entry::new(Event::Refusal, &wanted.id).note_if_refused(
            error,
            runtime::audit::path(&policy.node.audit_log).as_deref(),
        );
    })?;
    wanted.idle_timeout = wanted
        .idle_timeout
        .or(pool.idle_timeout)
        .or(Some(sandbox::USUAL_IDLE_TIMEOUT));
    // A sandbox's mounts, ids, list and secrets are fixed before its first instruction.
    let needs_own = is_narrowed
        || secret_in(policy, claim).is_some()
        || claim.workspace.is_some()
        || !wanted.ports.is_empty();
    let taken = if needs_own {
        None
    } else {
        take(runtime, &folder, &pool.stamp(policy)?, claim, &mut wanted)?
    };
    if !needs_own {
        refill(runtime, name).unwrap_or_else(log::warn);
    }
    if let Some(home) = taken {
        return Ok(home);
    }
    let mut request = pool.request.clone();
    request.env.extend(claim.env.clone());
    request.secrets.clone_from(&claim.secrets);
    request.workspace = claim.workspace.clone();
    request.workdir = claim.workdir.clone().or(request.workdir);
    request.allow = claim.allow.clone().or(request.allow);
    watcher::create(&pool.runtime(runtime), policy, &request, wanted)
}

fn take(
    runtime: &Runtime,
    folder: &Folder,
    stamp: &(String, u64),
    claim: &Request,
    wanted: &mut Description,
) -> Result<Option<Home>> {
    let store = &runtime.store;
    ensure!(folder.lock()?, "the pool was drained");
    let mut take = || {
        let Some((home, member)) =
            members(store, &stamp.0)?.find(|(home, it)| is_good(home, it, stamp))
        else {
            return Ok(None);
        };
        let (before, container) = (serde_json::to_vec(&member)?, store.get(&home.id)?);
        // Its image may have given it a secret.
        let [_, env] = container::conceal(&container, Vec::new(), claim.env.clone())?;
        let claimed = Description {
            name: wanted.name.clone(),
            idle_timeout: wanted.idle_timeout,
            owner: wanted.owner.take(),
            pool: None,
            env,
            cwd: claim.workdir.as_ref().map(|it| it.as_str().into()),
            ..member
        };
        home.activity(false)?.set_modified(SystemTime::now())?;
        // First, so that no name ever leads to a member that another claim could get.
        home.describe(&claimed)?;
        if let Err(error) = symlink(&home.id, store.path(&claimed.name)?) {
            home.describe(&serde_json::from_slice(&before)?)?;
            return Err(if error.kind() == std::io::ErrorKind::AlreadyExists {
                Error::new(format!(
                    "there is a sandbox or a container called {} already",
                    claimed.name
                ))
            } else {
                error.into()
            });
        }
        let record = container.record;
        let mut entry = Entry::about(Event::Claim, &record);
        entry.name = Some(claimed.name.clone());
        entry
            .require(record.audit_log.as_deref())
            .inspect_err(|_| home.delete(true).unwrap_or_else(log::warn))?;
        home::find(&claimed.watcher)?.map_or(Ok(()), |it| it.signal(watcher::RELOAD))?;
        Ok(Some(home))
    };
    let taken = take();
    folder.unlock().and(taken)
}

fn refill(runtime: &Runtime, name: &str) -> Result<()> {
    let work = || {
        std::thread::sleep(HEAD_START);
        std::env::set_current_dir("/")?;
        let _turn = filling(&open(&runtime.store, name)?.0)?;
        let (folder, pool) = open(&runtime.store, name)?;
        pool.top_up(runtime, &runtime.policy()?, &folder)
    };
    helpers::REFILLER
        .start(Given::only(&[]), work)
        .map(Child::release)
        .map(|_| ())
}

/// Each pool, and how many members it has ready.
pub fn list(store: &Store) -> Result<Vec<(Pool, usize)>> {
    home::sweep(store);
    let read = |name: &String| {
        let folder = store.annex(name, KIND).ok()??;
        // What a `fill` left that was killed at once.
        if !folder.has(FILE) && folder.take().ok()? {
            return folder.remove().ok().and(None);
        }
        Some((
            open(store, name).map_err(log::warn).ok()?.1,
            members(store, name).ok()?.count(),
        ))
    };
    Ok(Vec::from_iter(store.annexes(KIND)?.iter().filter_map(read)))
}

/// Sandboxes that were claimed from it stay.
pub fn drain(store: &Store, name: &str) -> Result<()> {
    let folder = store
        .annex(name, KIND)?
        .with_context(|| format!("there is no pool {name:?}"))?;
    let _turn = filling(&folder)?;
    empty(store, name, &folder)
}

fn empty(store: &Store, name: &str, folder: &Folder) -> Result<()> {
    if !folder.lock()? {
        return Ok(());
    }
    home::sweep(store);
    members(store, name)?.try_for_each(|(home, _)| home.delete(true))?;
    folder.remove()
}
