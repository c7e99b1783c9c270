//! The parent of a lasting sandbox. It holds the root's mounts, and parses nothing that the sandbox sends.

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::time::{Duration, Instant, SystemTime};

use nix::sys::prctl;
use nix::sys::signal::SigSet;
use rustix::fs::{FlockOperation, flock};
use rustix::mount::UnmountFlags;
use rustix::pipe::{PipeFlags, pipe_with};

use super::home::{self, Description, Fate, Home};
use super::publish::Published;
use crate::footing::{Footing, Terms};
use crate::{Base, ROOT, Request, environment};
use base::error::{Context, Result};
use base::link::relay;
use base::mirror::Mirror;
use base::process::{self, Channel, Child, Given, ProcessId, Running, Signals, helpers};
use base::{log, socket};
use files::image::{self, Image};
use linux::host;
use policy::Policy;
use runtime::container::{self, Attach, Runtime};
use runtime::store::Container;

/// Its description has changed.
pub const RELOAD: i32 = libc::SIGUSR1;
/// Its init has outlived the OOM kills so far.
pub const SURVIVED: i32 = libc::SIGURG;
/// Its init does not answer.
pub const RESTART: i32 = libc::SIGUSR2;

/// How often it looks again at a sandbox that is in use or in a pool, whose user may have been killed.
const SECOND_LOOK: Duration = Duration::from_secs(60);

/// Returns once the sandbox takes commands. `description` has what the caller asks for.
pub fn create(
    runtime: &Runtime,
    policy: &Policy,
    request: &Request,
    mut description: Description,
) -> Result<Home> {
    home::sweep(&runtime.store);
    let image = match &request.base {
        Base::Image(reference) => Some(image::obtain(description.image.insert(reference.clone()))?),
        _ => None,
    };
    // What it has written down must still work after a restart.
    let request = &Request {
        seed: Some(host::random()?),
        ..request.clone()
    };
    let home = Home::make(&runtime.store, &description.id)?;
    let kept = Vec::from_iter(
        [home.folder.as_fd()]
            .into_iter()
            .chain(image.iter().map(|it| it.lock.as_fd())),
    );
    let life = |channel: Channel| {
        let started = Watcher::start(
            Plan {
                runtime,
                policy,
                request,
                home: &home,
            },
            image.as_ref(),
            description,
        );
        let mut watcher = channel.conclude(started)?;
        drop(channel);
        watcher.serve().ok().map(|()| 0)
    };
    let started = helpers::WATCHER
        .fork(Given::only(&kept), life)
        .and_then(|it| it.finish(|(), _, _| Ok(None)));
    started
        .inspect_err(|_| home.remove().unwrap_or_else(log::warn))?
        .0
        .release();
    // The lock is the watcher's now.
    Ok(Home {
        folder: home.folder.reopen()?,
        ..home
    })
}

#[derive(Clone, Copy)]
struct Plan<'a> {
    runtime: &'a Runtime,
    policy: &'a Policy,
    request: &'a Request,
    home: &'a Home,
}

/// A container, with the host's end of its link.
struct Life {
    container: Container,
    init: Running,
    relay: Running,
    _relay: Child,
}

/// Dropping it removes the sandbox.
struct Watcher<'a> {
    plan: Plan<'a>,
    description: Description,
    footing: Footing,
    signals: Signals,
    listener: UnixListener,
    activity: File,
    published: Published,
    life: Option<Life>,
}

impl<'a> Watcher<'a> {
    fn start(plan: Plan<'a>, image: Option<&Image>, mut description: Description) -> Result<Self> {
        let (signals, folder) = (Signals::catch(SigSet::all())?, plan.home.folder.path());
        prctl::set_name(c"stockade-watch")?;
        environment::hide_from_command_line()?;
        rustix::process::umask(0o022.into());
        let published = Published::listen(&mut description.ports)?;
        let terms = Terms::of(plan.runtime, plan.policy);
        let is_overlaid = matches!(plan.request.base, Base::Image(_) | Base::Folder(_));
        let footing = match plan.request.disk.is_some() || is_overlaid {
            true => Footing::own(
                plan.request,
                terms,
                image,
                &folder.canonicalize()?.join(home::MOUNTS),
            )?,
            false => Footing::plain(
                plan.request,
                terms,
                plan.runtime.store.real_path(&description.id)?.join(ROOT),
            )?,
        };
        std::env::set_current_dir("/")?;
        (description.user, description.disk) = (footing.commands, footing.disk.clone());
        description.groups.clone_from(&footing.groups);
        description.watcher = Some(Mirror::of(&ProcessId::of(nix::unistd::getpid())?));
        let listener = socket::listen(folder, home::LINK)?;
        let activity = plan.home.activity(true)?;
        let mut watcher = Self {
            plan,
            description,
            footing,
            signals,
            listener,
            activity,
            published,
            life: None,
        };
        watcher.boot()?;
        if let Some(reserver) = &mut watcher.footing.reserver {
            reserver.await_ballast()?;
        }
        watcher.activity.set_modified(SystemTime::now())?;
        plan.home.describe(&watcher.description)?;
        process::release_streams().map(|()| watcher)
    }

    fn boot(&mut self) -> Result<()> {
        let Plan {
            runtime,
            policy,
            request,
            home,
        } = self.plan;
        let (input, to_init) = pipe_with(PipeFlags::CLOEXEC)?;
        let (from_init, output) = pipe_with(PipeFlags::CLOEXEC)?;
        let streams: [OwnedFd; 3] = [
            input,
            output,
            File::options().write(true).open("/dev/null")?.into(),
        ];
        let attach = Attach {
            detach: true,
            streams: Some(streams),
            ..Attach::default()
        };
        request.launch(
            runtime,
            policy,
            &home.id,
            &self.footing,
            request.spec(&self.footing, true)?,
            attach,
        )?;
        let container = runtime.store.get(&home.id)?;
        let init = container.expect_running()?;
        let relay = relay::spawn([from_init, to_init], &self.listener, &[], None)?;
        self.life = Some(Life {
            container,
            init,
            relay: Running::open(relay.pid())?,
            _relay: relay,
        });
        Ok(())
    }

    fn serve(&mut self) -> Result<()> {
        // A new container must not get a new lifetime.
        let lifetime = self
            .footing
            .terms
            .rules
            .as_ref()
            .and_then(|it| it.max_lifetime);
        let deadline = lifetime.map(|it| Instant::now() + it);
        let mut restarted = None;
        loop {
            let has_root_in_guest = self
                .life
                .as_ref()
                .is_some_and(|it| it.container.record.has_root_in_guest());
            let fate = match self.watch(deadline)? {
                Fate::OutOfMemory | Fate::Unresponsive if has_root_in_guest => Fate::Lost,
                fate => fate,
            };
            // Something that ends it again with no command in between would do so for ever.
            let is_passing = matches!(fate, Fate::OutOfMemory | Fate::Unresponsive);
            let goes_on = is_passing && restarted < Some(self.last_used()?);
            let fate = if goes_on || !is_passing {
                fate
            } else {
                Fate::Died
            };
            restarted = Some(self.last_used()?);
            // A command that is under way reads this once its session is gone, so a full disk loses only a reason.
            let _ = writeln!(&self.activity, "{}", serde_json::to_string(&fate)?);
            if !goes_on {
                return Ok(());
            }
            self.life = None;
            self.published.disconnect();
            container::delete(&self.plan.home.store, &self.plan.home.id, true)?;
            while let Ok(Some(_)) = rustix::process::wait(rustix::process::WaitOptions::NOHANG) {}
            self.boot()?;
        }
    }

    fn last_used(&self) -> Result<SystemTime> {
        Ok(self.activity.metadata()?.modified()?)
    }

    fn watch(&mut self, deadline: Option<Instant>) -> Result<Fate> {
        let mut is_stale = true;
        let (mut owner, mut survived) = (None, 0);
        loop {
            if is_stale {
                self.description = self
                    .plan
                    .home
                    .description()?
                    .context("its folder is gone")?;
                owner = home::find(&self.description.owner)?;
                if owner.is_none() && self.description.owner.is_some() {
                    return Ok(Fate::Deleted);
                }
            }
            let left = deadline.map(|it| it.saturating_duration_since(Instant::now()));
            let Some(rest) = self.rest()? else {
                return self.reclaim(Fate::Idle);
            };
            if left == Some(Duration::ZERO) {
                return self.reclaim(Fate::Lifetime);
            }
            let life = self.life.as_ref().context("it has no container")?;
            let watched = Vec::from_iter(
                [self.signals.as_fd(), life.init.as_fd(), life.relay.as_fd()]
                    .into_iter()
                    .chain(owner.as_ref().map(AsFd::as_fd)),
            );
            let ready = self.published.turn(
                self.plan.home,
                &self.description,
                &watched,
                left.map_or(rest, |it| it.min(rest)),
            )?;
            is_stale = self.description.pool.is_some() || ready.get(3) == Some(&true);
            match ready[0]
                .then(|| self.signals.next())
                .transpose()?
                .map(|it| it.ssi_signo as i32)
            {
                Some(libc::SIGTERM | libc::SIGINT) => return Ok(Fate::Deleted),
                Some(RESTART) => return Ok(Fate::Unresponsive),
                Some(SURVIVED) if !ready[1] => survived = life.container.record.cgroup.oom_kills(),
                Some(signal) => is_stale |= signal == RELOAD,
                // A relay that has ended alone has been sent what is no frame.
                None if ready[1] || ready[2] => {
                    return Ok(match life.init.exits_within(Duration::from_secs(10))? {
                        _ if container::is_reclaimed(&life.container) => Fate::Lifetime,
                        _ if life.container.record.cgroup.oom_kills() > survived => {
                            Fate::OutOfMemory
                        }
                        true => Fate::Died,
                        false => Fate::Unresponsive,
                    });
                }
                None => {}
            }
        }
    }

    /// How long it is sure not to be idle. `None` if it is, and then no command can begin any more.
    fn rest(&self) -> Result<Option<Duration>> {
        let Some(timeout) = self.description.idle_timeout else {
            return Ok(Some(SECOND_LOOK));
        };
        let left = timeout.saturating_sub(self.last_used()?.elapsed().unwrap_or_default());
        if !left.is_zero() {
            return Ok(Some(left));
        }
        if self.published.is_idle()
            && flock(&self.activity, FlockOperation::NonBlockingLockExclusive).is_ok()
        {
            return Ok(None);
        }
        self.activity.set_modified(SystemTime::now())?;
        Ok(Some(timeout))
    }

    fn reclaim(&self, fate: Fate) -> Result<Fate> {
        let container = &self.life.as_ref().context("it has no container")?.container;
        let (name, time) = match fate {
            Fate::Idle => ("--idle-timeout", self.description.idle_timeout),
            _ => ("max_lifetime", container.record.max_lifetime()),
        };
        if !container::is_reclaimed(container) {
            container::note_reclaim(
                &container.record,
                format!(
                    "{name} of {} is over",
                    humantime::format_duration(time.unwrap_or_default())
                ),
            );
        }
        Ok(fate)
    }
}

impl Drop for Watcher<'_> {
    fn drop(&mut self) {
        let home = self.plan.home;
        let status = home
            .folder
            .read(home::STATUS)
            .ok()
            .flatten()
            .and_then(|it| serde_json::from_slice(&it).ok());
        if let Some((life, status)) = self.life.take().zip(status) {
            life.container.folder.exit_recorder()(status);
        }
        // A mount point can't be removed. The mounts themselves go with the container.
        let _ = rustix::mount::unmount(home.folder.path().join(home::MOUNTS), UnmountFlags::DETACH);
        home.remove().unwrap_or_else(log::warn);
    }
}
