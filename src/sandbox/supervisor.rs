//! The parent of a sandbox that lasts. It holds the root's mounts, reserves the disk's room, listens on the published
//! ports and keeps the time. It parses nothing that the sandbox sends.

use std::ffi::OsString;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::time::{Duration, Instant};

use nix::sys::signal::SigSet;
use rustix::process::WaitOptions;
use serde::{Deserialize, Serialize};

use crate::boot::Prepared;
use crate::disk::Reserver;
use crate::home::{self, Call, Made, Notice};
use crate::publish::Published;
use crate::{Description, Home, Options, Recipe, format};
use base::error::{Context, Result};
use base::mirror::Mirror;
use base::process::{
    Channel, Ending, Given, Helper, How, Job, ProcessId, Running, Signals, descriptors, helpers,
    null, release_streams,
};
use base::{poll, socket};
use files::image::{Contents, Image};
use linux::host;
use runtime::backend::protocol::init::MANY;
use runtime::container::{self, Attach, Launched, Runtime};
use runtime::store::Kind;

/// How often it makes sure that its folder is still there.
const SECOND_LOOK: Duration = Duration::from_secs(60);
/// A user is Stockade itself, and sends each call whole.
const USER_PATIENCE: Duration = Duration::from_secs(10);

const DELETED: &str = "the sandbox was deleted";
const IDLE: &str = "the sandbox was idle for too long";
const OUT_OF_MEMORY: &str =
    "the sandbox ran out of memory. Its processes are gone, and its files are kept";
const UNRESPONSIVE: &str =
    "the sandbox stopped answering. Its processes are gone, and its files are kept";
const LOST: &str = "the sandbox ran out of memory or stopped answering. Its root was in the guest, so its files are gone too";

/// Returns once the sandbox takes commands. `description` has what the caller asks for, and `pool` is the folder of
/// the pool that it is claimed from.
pub fn create(
    runtime: &Runtime,
    options: &Options,
    description: Description,
    pool: Option<&Path>,
) -> Result<()> {
    home::sweep(&runtime.store);
    let image = options.obtain_image(&runtime.policy()?)?;
    let label = runtime.store.root().join(&description.id);
    let describe = |it: &Image| (it.folder.clone().into(), it.contents.clone());
    let job = SupervisorJob {
        runtime: runtime.clone(),
        policy: runtime.policy_source(),
        options: Mirror::of(options),
        image: image.as_ref().map(describe),
        description,
        pool: pool.map(Into::into),
    };
    let lock = image.as_ref().map(|it| it.lock.as_fd());
    let starting = job.spawn(&label.to_string_lossy(), Given::default(), lock.as_slice())?;
    starting.ready()?.release();
    Ok(())
}

/// With an image, its descriptor is that image's lock.
#[derive(Serialize, Deserialize)]
pub struct SupervisorJob {
    runtime: Runtime,
    /// As its maker read it, since a path such as `/dev/fd/7` means nothing in another process.
    policy: Result<Option<String>>,
    options: format::Options,
    image: Option<(OsString, Contents)>,
    description: Description,
    pool: Option<OsString>,
}

impl Job for SupervisorJob {
    const NAME: &str = "supervisor";

    fn helper(&self) -> Helper {
        helpers::SUPERVISOR
    }

    fn run(self, descriptors: Vec<OwnedFd>, maker: Channel) -> Option<u8> {
        let mut maker = Some(maker);
        // A failure is told only once all that was made has been removed.
        let served = self.supervise(descriptors, &mut maker);
        maker.map_or(Some(()), |it| it.conclude(served)).map(|()| 0)
    }
}

impl SupervisorJob {
    fn supervise(self, mut lock: Vec<OwnedFd>, maker: &mut Option<Channel>) -> Result<()> {
        let (runtime, mut description) = (&self.runtime, self.description);
        let signals = Signals::catch(SigSet::all())?;
        rustix::process::umask(0o022.into());
        let (policy, options) = (&runtime.policy_of(self.policy)?, &self.options.back());
        let image = self.image.zip(lock.pop());
        let image = image.map(|((folder, contents), lock)| Image {
            folder: folder.into(),
            contents,
            lock: lock.into(),
        });
        let home = &Home::make(&runtime.store, &description.id)?;
        let listener = socket::listen(home.folder.path(), home::SOCKET)?;
        let published = Published::listen(&mut description.ports)?;
        let recipe = Recipe {
            runtime,
            policy,
            options,
            id: &home.id,
            adjust: None,
        };
        recipe.pack(image.as_ref());
        let mut prepared = Prepared::new(recipe, Some(home), image.as_ref())?;
        // What the sandbox has written down must still work after a restart.
        prepared.seed = Some(host::random()?);
        std::env::set_current_dir("/")?;
        prepared.pool = self.pool.map(Into::into);
        let launched = launch(&prepared)?;
        prepared.pool = None;
        prepared.describe(&launched, &mut description)?;
        let mut reserver = prepared.layout.reserver.take();
        reserver.iter_mut().try_for_each(Reserver::await_ballast)?;
        description.supervisor = Some(Mirror::of(&ProcessId::of(nix::unistd::getpid())?));
        let lifetime = launched.container.record.max_lifetime();
        let mut supervisor = Supervisor {
            home,
            prepared,
            reserver,
            description,
            signals,
            listener,
            published,
            owner: None,
            users: Vec::new(),
            used: Instant::now(),
            has_been_used: true,
            deadline: lifetime.map(|it| Instant::now() + it),
            survived: 0,
        };
        home.note_use()?;
        home.describe(&supervisor.description)?;
        release_streams()?;
        let is_heard = maker.take().and_then(|it| it.conclude(Ok(())));
        is_heard.map_or(Ok(()), |()| supervisor.serve(launched))
    }
}

fn launch(prepared: &Prepared) -> Result<Launched> {
    let attach = Attach {
        streams: [Some(null()?), Some(null()?), Some(null()?)],
        has_link: true,
        ..Attach::default()
    };
    prepared.launch(Kind::Supervised, MANY, attach)
}

struct Supervisor<'a> {
    home: &'a Made,
    prepared: Prepared<'a>,
    reserver: Option<Reserver>,
    description: Description,
    signals: Signals,
    listener: UnixListener,
    published: Published,
    /// The process that its description ties it to, once that has been found.
    owner: Option<Running>,
    /// The sandbox is not idle while any is connected.
    users: Vec<Channel>,
    used: Instant,
    /// Since its container last ended.
    has_been_used: bool,
    /// The end of its `max_lifetime`, which a new container does not move.
    deadline: Option<Instant>,
    /// The OOM kills that its init is known to have outlived.
    survived: u64,
}

/// Why a container has ended, and whether the sandbox gets a new one on the same files.
type End = (Ending, bool);

fn is_over(time: Option<Instant>) -> bool {
    time.is_some_and(|it| it <= Instant::now())
}

fn for_good(how: How, reason: &str) -> Option<End> {
    Some((Ending::new(how, reason), false))
}

impl Supervisor<'_> {
    fn serve(&mut self, mut launched: Launched) -> Result<()> {
        loop {
            // Each user takes a descriptor, but a container gets the caller's limit.
            let limit = descriptors::raise_limit();
            let (ending, goes_on) = loop {
                if let Some(end) = self.turn(&mut launched)? {
                    break end;
                }
            };
            for user in self.users.drain(..) {
                // One that has left needs no reason.
                let _ = user.send(&Notice::Ended(ending.clone()));
            }
            if !goes_on {
                return Ok(());
            }
            self.published.disconnect();
            drop(launched);
            while let Ok(Some(_)) = rustix::process::wait(WaitOptions::NOHANG) {}
            (self.has_been_used, self.survived) = (false, 0);
            descriptors::restore_limit(limit)?;
            launched = launch(&self.prepared)?;
        }
    }

    /// Waits once, and serves what is ready.
    fn turn(&mut self, launched: &mut Launched) -> Result<Option<End>> {
        if self.owner.is_none() && self.description.owner.is_some() {
            self.owner = format::find(&self.description.owner)?;
            if self.owner.is_none() {
                return Ok(for_good(How::Failed, DELETED));
            }
        }
        let is_in_use = !self.users.is_empty() || !self.published.is_idle();
        let idle_timeout = self.description.idle_timeout.filter(|_| !is_in_use);
        let idle_end = idle_timeout.and_then(|it| self.used.checked_add(it));
        let disk_due = self.reserver.as_ref().and_then(|it| it.due);
        let times = [self.deadline, idle_end, disk_due].into_iter().flatten();
        let time = times.map(poll::until).fold(SECOND_LOOK, Duration::min);

        let init = launched.process.as_fd();
        let owner = self.owner.as_ref().map_or(init, AsFd::as_fd);
        let mut watched = vec![init, self.signals.as_fd(), owner, self.listener.as_fd()];
        watched.extend(self.users.iter().map(AsFd::as_fd));
        watched.extend(self.published.descriptors());
        let ready = poll::ready(watched.into_iter().map(poll::input), Some(time))?;

        if is_over(self.deadline) {
            // If this fails, removing the container kills it.
            let _ = container::reclaim(&launched.container, &launched.process, None);
            return Ok(for_good(How::Reclaimed, home::LIFETIME));
        }
        if ready[0] {
            let was_oom = launched.container.record.cgroup.oom_kills() > self.survived;
            return Ok(match was_oom {
                true => self.restart(launched, How::OutOfMemory, OUT_OF_MEMORY),
                false => for_good(How::Failed, home::DIED),
            });
        }
        let signal = ready[1].then(|| self.signals.next()).transpose()?;
        let is_told =
            signal.is_some_and(|it| matches!(it.ssi_signo as i32, libc::SIGTERM | libc::SIGINT));
        if is_told || ready[2] || time == SECOND_LOOK && !self.home.is_described() {
            return Ok(for_good(How::Failed, DELETED));
        }
        if ready[3..].contains(&true) {
            self.used = Instant::now();
            // It is only for `list`.
            let _ = self.home.note_use();
        } else if let Some(timeout) = idle_timeout.filter(|_| is_over(idle_end)) {
            let timeout = humantime::format_duration(timeout);
            let reason = format!("--idle-timeout of {timeout} is over");
            container::note_reclaim(&launched.container.record, reason);
            return Ok(for_good(How::Reclaimed, IDLE));
        }
        Ok(self.serve_users(ready[3], &ready[4..], launched))
    }

    /// `ready` is for the users, and then for the published ports.
    fn serve_users(
        &mut self,
        has_new: bool,
        ready: &[bool],
        launched: &mut Launched,
    ) -> Option<End> {
        let (users, ports) = ready.split_at(self.users.len());
        self.published.serve(ports, &launched.container);
        let mut speakers = (0..users.len()).rev().filter(|&it| users[it]);
        let end = speakers.find_map(|index| self.hear(index, launched));
        let bound = |user| Channel::from(user).bounded(usize::MAX, USER_PATIENCE);
        // A user who is still waiting gets the next container.
        match (has_new && end.is_none()).then(|| self.listener.accept()) {
            Some(Ok((user, _))) => self.users.extend(bound(user)),
            // It has no descriptor left, until a user leaves.
            Some(Err(_)) => std::thread::sleep(Duration::from_millis(10)),
            None => {}
        }
        if let Some(reserver) = self.reserver.as_mut().filter(|it| is_over(it.due)) {
            reserver.look(!self.users.is_empty());
        }
        end
    }

    fn hear(&mut self, index: usize, launched: &mut Launched) -> Option<End> {
        let done = match self.users[index].receive().ok().flatten() {
            None => {
                self.users.remove(index);
                return None;
            }
            Some(Call::Use) => {
                self.has_been_used = true;
                self.reserver.iter_mut().for_each(|it| it.look(true));
                Ok(())
            }
            Some(Call::Describe(description)) => {
                // A command is about to come, and the disk can grow while the claim goes on.
                let now = Some(Instant::now());
                self.reserver.iter_mut().for_each(|it| it.due = now);
                let described = self.home.describe(&description);
                described.map(|()| (self.description, self.owner) = (*description, None))
            }
            Some(Call::Survived) => {
                self.survived = launched.container.record.cgroup.oom_kills();
                return None;
            }
            Some(Call::Restart) => return self.restart(launched, How::Failed, UNRESPONSIVE),
            Some(Call::Delete(status)) => {
                launched.status = status;
                return for_good(How::Failed, DELETED);
            }
        };
        // If it has left, that shows next.
        let _ = self.users[index].send(&Notice::Done(done.context("the sandbox's supervisor")));
        None
    }

    fn restart(&self, launched: &Launched, how: How, reason: &str) -> Option<End> {
        match launched.container.record.options.layer.is_some() {
            true => for_good(how, LOST),
            // Something that ends it again with no command in between would do so for ever.
            false if !self.has_been_used => for_good(How::Failed, home::DIED),
            false => Some((Ending::new(how, reason), true)),
        }
    }
}
