//! The parent of a sandbox that lasts. It holds the root's mounts, bounds its disk, listens on the published ports and
//! keeps the time. It parses nothing that the sandbox sends.
//!
//! A supervisor outlives its container: after some endings it starts another on the same files.

mod calls;
mod idle;
mod job;
mod save;
mod watch;

use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::time::SystemTime;

use rustix::process::WaitOptions;

pub use job::{Start, SupervisorJob};

use self::idle::Idleness;
use crate::boot::Prepared;
use crate::format::{Shown, Stored};
use crate::home::{Made, Notice, note_stop};
use crate::kept::{Kept, UNSAVED, UNSETTLED};
use crate::layout::{Layout, Source};
use crate::publish::Published;
use crate::terms::Terms;
use crate::{Description, Recipe, disk};
use base::error::{Result, ensure};
use base::log;
use base::mirror::Mirror;
use base::process::{
    Channel, Ending, ProcessId, Running, Signals, descriptors, null, release_streams,
};
use files::image::Image;
use files::layers::{self, DISK, Layers, MOST_LAYERS};
use runtime::backend::protocol::Session;
use runtime::backend::protocol::init::MANY;
use runtime::container::{self, Attach, Launched, Runtime};
use runtime::store::Kind;

const LOST: &str = "Its root was in the guest, so the changes since it was last saved are lost";

struct Supervisor<'a> {
    home: &'a Made,
    /// Only the sandbox of a `do` has none.
    kept: Option<Kept>,
    runtime: Runtime,
    /// The policy as it was last read.
    today: Result<Option<String>>,
    /// With its secrets' values.
    stored: Stored,
    description: Description,
    layers: Vec<String>,
    image: Option<Image>,
    /// For its first container: the folder of the pool whose spare guests it may take.
    pool: Option<PathBuf>,
    /// Until it has been told that the sandbox takes commands.
    maker: &'a mut Option<Channel>,
    signals: Signals,
    listener: UnixListener,
    published: Published,
    /// The process that its description ties it to, once that has been found.
    owner: Option<Running>,
    /// The sandbox is not idle while any is connected.
    users: Vec<Channel>,
    /// Whether nobody else has used it since the last of them came.
    is_undisturbed: bool,
    idleness: Idleness,
    /// Why its last container has ended, for the record of the next.
    interruption: Option<String>,
}

/// One container of the sandbox's.
struct Boot<'a> {
    launched: Launched,
    layout: &'a mut Layout,
    keeper: Option<Running>,
    has_been_used: bool,
    /// The OOM kills that its init is known to have outlived.
    survived: u64,
    /// Once its root has been saved for the last time, this keeps the guest from changing it.
    halt: Option<Session>,
}

/// What follows a container's end.
enum Next {
    Delete,
    Stop,
    Restart,
    /// Its own files become a layer first. This folder is to list the layers, and this user to be told.
    Seal(PathBuf, Channel),
}

/// Why a container has ended, and what follows.
type End = (Ending, Next);

impl Supervisor<'_> {
    fn supervise(&mut self) -> Result<()> {
        let lived = loop {
            match self.live() {
                Ok(Next::Restart) => {}
                Ok(Next::Seal(owner, user)) => _ = user.send(&Notice::Done(self.seal_for(&owner))),
                other => break other,
            }
            if self.runtime.policy_file.is_none() || self.stored.policy_file.is_some() {
                self.today = self.runtime.policy_source();
            }
        };
        self.image = None;
        let put_away = match &self.kept {
            None => Ok(()),
            Some(kept) if matches!(lived, Ok(Next::Delete)) || !kept.is_stored() => {
                self.home.unmount().and_then(|()| kept.remove())
            }
            Some(_) if self.description.is_read_only => Ok(()),
            Some(kept) => self.in_fresh_place(|place| kept.settle(place)).map(drop),
        };
        lived.and(put_away)
    }

    /// Call it while the sandbox has no container.
    fn in_fresh_place<T>(&self, work: impl FnOnce(&std::path::Path) -> Result<T>) -> Result<T> {
        self.home.unmount()?;
        let place = self.home.mounts()?;
        let done = layers::enter_own_place(&place).and_then(|()| work(&place));
        self.home.unmount().and(done)
    }

    /// Brings its stored files into the shape that the next container needs. Returns its layers.
    fn ready_storage(&self, recipe: &Recipe) -> Result<Vec<String>> {
        let mut layers = self.layers.clone();
        self.home.unmount()?;
        let Some(kept) = &self.kept else {
            return Ok(layers);
        };
        if self.description.is_read_only {
            // A disk whose journal has not been replayed can't be mounted read-only. Any other can, whatever fails here.
            self.in_fresh_place(|place| kept.settle(place))
                .map_err(log::debug)
                .ok();
            return Ok(layers);
        }
        let (forecast, own) = (recipe.forecast(), kept.own(&layers));
        let is_in_guest = recipe.options.layer(&forecast).is_some();
        let is_too_large = own
            .join(DISK)
            .metadata()
            .is_ok_and(|it| it.len() > forecast.disk(recipe.options.disk));
        // A guest's changes are saved as a layer, which has to lie above these. A disk can't shrink.
        if is_too_large || is_in_guest && own.exists() {
            layers = self.in_fresh_place(|place| kept.seal(place))?;
        }
        ensure!(
            !is_in_guest || layers.len() < MOST_LAYERS,
            "it has {MOST_LAYERS} layers, so its changes could not be saved. Take a snapshot, save that, and use the archive as a new sandbox's image"
        );
        kept.mark(UNSETTLED, !linux::host::is_rootless())
            .map(|()| layers)
    }

    /// One container, from mounting its root until it has been removed.
    fn live(&mut self) -> Result<Next> {
        let (runtime, is_read_only) = (self.runtime.clone(), self.description.is_read_only);
        let Terms {
            runtime,
            policy,
            options,
        } = &match is_read_only {
            true => self.stored.terms_to_read(runtime)?,
            false => self.stored.terms(runtime, self.today.clone())?,
        };
        let home = self.home;
        let recipe = Recipe {
            runtime,
            policy,
            options,
            id: &home.id,
            adjust: None,
        };
        self.layers = self.ready_storage(&recipe)?;
        let own = self.kept.as_ref().map(|it| it.own(&self.layers));
        let source = Source {
            origin: &self.stored.origin,
            layers: &self.layers,
            image: self.image.as_ref(),
            own: own.as_deref(),
            is_new: self.stored.shown.is_none(),
            is_read_only,
        };
        let mut prepared = Prepared::new(recipe, Some(home), source)?;
        (prepared.seed, prepared.pool) = (Some(self.stored.seed), self.pool.take());
        std::env::set_current_dir("/")?;
        let attach = Attach {
            streams: [Some(null()?), Some(null()?), Some(null()?)],
            has_link: true,
            ..Attach::default()
        };
        let launched = prepared.launch(Kind::Supervised, MANY, attach)?;
        prepared.describe(&launched, &mut self.description)?;
        let mut boot = Boot {
            keeper: container::keeper(&launched.container)?,
            launched,
            layout: &mut prepared.layout,
            has_been_used: self.maker.is_some(),
            survived: 0,
            halt: None,
        };
        if !self.announce(&mut boot)? {
            return Ok(Next::Stop);
        }
        // Each user takes a descriptor, but a container gets the caller's limit.
        let limit = descriptors::raise_limit();
        let end = loop {
            if let Some(end) = self.turn(&mut boot)? {
                break end;
            }
        };
        let next = self.conclude(boot, end);
        if let (Next::Seal(..), Some(kept)) = (&next, &self.kept) {
            // Otherwise the seal takes the longer way.
            self.settle_in_place(kept, &prepared.layout)
                .unwrap_or_else(log::debug);
        }
        while let Ok(Some(_)) = rustix::process::wait(WaitOptions::NOHANG) {}
        if let Some(kept) = self.kept.as_ref().filter(|_| !matches!(next, Next::Delete)) {
            self.layers = kept.layers()?;
        }
        descriptors::restore_limit(limit).map(|()| next)
    }

    /// Records the new container. Returns false if the maker of a new sandbox is no longer there to be told of it.
    fn announce(&mut self, boot: &mut Boot) -> Result<bool> {
        let record = &boot.launched.container.record;
        self.interruption.take().inspect(|it| note_stop(record, it));
        let deadline = record.max_lifetime().map(|it| self.stored.born + it);
        self.stored.deadline = self.stored.deadline.into_iter().chain(deadline).min();
        self.stored.shown = Some(Shown::of(record, boot.layout.disk.clone()));
        self.description.ports.clone_from(&self.stored.ports);
        self.description.supervisor = Some(Mirror::of(&ProcessId::of(nix::unistd::getpid())?));
        self.idleness.busy_share = if boot.layout.forecast.is_guest {
            idle::IN_GUEST
        } else {
            idle::ON_HOST
        };
        let is_new = self.kept.as_ref().is_some_and(|it| !it.is_stored());
        if let Some(kept) = self.kept.as_ref().filter(|it| it.is(UNSAVED)) {
            log::warn(format_args!(
                "{} was not stopped in an orderly way. {LOST}",
                kept.name
            ));
            kept.mark(UNSAVED, self.description.is_read_only)?;
        }
        self.store(boot)?;
        boot.layout
            .bound
            .iter_mut()
            .try_for_each(disk::Bound::await_ready)?;
        self.note_use();
        self.home.describe(&self.description)?;
        let Some(maker) = self.maker.take() else {
            return Ok(true);
        };
        release_streams()?;
        let is_heard = maker.conclude(Ok(())).is_some();
        self.kept
            .iter()
            .filter(|_| is_new && !is_heard)
            .try_for_each(Kept::forget)?;
        Ok(is_heard)
    }

    /// A pool's member is nobody's yet, and that of a `do` ends with its command.
    fn store(&self, boot: &Boot) -> Result<()> {
        let it = &self.description;
        match &self.kept {
            Some(kept) if it.pool.is_none() && !it.is_read_only && kept.name == it.name => {
                kept.store(&self.stored.concealed(&boot.launched.container)?)
            }
            _ => Ok(()),
        }
    }

    fn note_use(&mut self) {
        self.idleness.note_use();
        // If the disk is full, it only looks idle for longer than it has been.
        let _ = self.kept.as_ref().map(Kept::note_use);
    }

    /// Tells the users, and removes the container.
    fn conclude(&mut self, boot: Boot, (mut ending, mut next): End) -> Next {
        if self.kept.is_none() {
            next = Next::Delete;
        }
        if !matches!(next, Next::Delete) {
            if self.kept.as_ref().is_some_and(|it| it.is(UNSAVED)) {
                ending.reason = ending.reason.map(|it| format!("{it}. {LOST}"));
            }
            note_stop(
                &boot.launched.container.record,
                ending.reason.as_deref().unwrap_or_default(),
            );
        }
        self.interruption = ending
            .reason
            .clone()
            .filter(|_| matches!(next, Next::Restart));
        for user in self.users.drain(..) {
            // One that has left needs no reason.
            let _ = user.send(&Notice::Ended(ending.clone()));
        }
        self.published.disconnect();
        let Boot {
            launched,
            halt,
            layout,
            ..
        } = boot;
        drop((launched, halt, layout.bound.take()));
        next
    }

    fn is_past_lifetime(&self) -> bool {
        self.stored
            .deadline
            .is_some_and(|it| it <= SystemTime::now())
    }

    fn list_for(&self, owner: &std::path::Path, layers: &[String]) -> Result<()> {
        Layers::open()?.list_for(owner, layers)
    }
}
