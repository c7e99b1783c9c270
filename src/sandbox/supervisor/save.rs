//! Makes a layer of what a running sandbox has changed in its root. There are three ways.
//!
//! | The changes | Become a layer by |
//! |---|---|
//! | Are in a guest | Coming from its init as an archive |
//! | Are on the host, and the sandbox is at rest | A rename between two containers, whatever their size |
//! | Are on the host otherwise | A copy, for which the sandbox is paused |

use std::fs::File;
use std::os::fd::AsFd;
use std::path::Path;

use super::{Boot, Supervisor};
use crate::disk;
use crate::kept::{Kept, UNSAVED, UNSETTLED};
use crate::layout::Layout;
use base::error::{Context, Result};
use base::process::{Given, helpers};
use base::{input, log, poll};
use files::archive::copy::widen;
use files::archive::pack::Tree;
use files::layers::{self, DISK, Draft, FILES, Layers};
use files::tree::{self, Packing};
use linux::host;
use runtime::backend::protocol::Session;
use runtime::backend::runsc;
use runtime::container::{self, Status};
use runtime::store::Container;

/// Each of its layers costs every start a mount. With so many of its own, a sandbox's files are copied instead.
const MOST_SEALED: usize = 32;

pub fn is_paused(container: &Container) -> bool {
    matches!(container::status(container), Ok((Status::Paused, _)))
}

impl Supervisor<'_> {
    fn kept(&self) -> Result<&Kept> {
        self.kept
            .as_ref()
            .context("it is the sandbox of a `do`, which keeps nothing")
    }

    /// Whether a new container would be the same as this one, whose init has said that it is at rest.
    pub(super) fn may_seal(&self, boot: &Boot) -> bool {
        let container = &boot.launched.container;
        let is_unchanged = container
            .reload()
            .is_ok_and(|now| now.is_some_and(|it| it.resources() == container.record.resources()));
        self.kept.is_some()
            && self.is_undisturbed
            && !self.description.is_read_only
            && boot.layout.layer.is_none()
            && boot.layout.is_writable()
            && self.layers.len() < self.stored.origin.layers + MOST_SEALED
            && is_unchanged
            && self.runtime.policy_source() == self.today
            // An ordinary user's overlay can't rename a layer's folders.
            && !host::is_rootless()
            && !disk::may_have_hard_links(&boot.layout.changes.join(FILES))
    }

    /// Settles a disk that is still mounted. The kernel takes a time to unmount it that grows with the files in its cache,
    /// so another process is left to wait for that.
    pub(super) fn settle_in_place(&self, kept: &Kept, layout: &Layout) -> Result<()> {
        disk::settle_mounted(&kept.own(&self.layers), &layout.changes)?;
        kept.mark(UNSETTLED, false)?;
        let (mounts, (unmounted, writer)) = (
            [File::open(&layout.root)?, File::open(&layout.changes)?],
            std::io::pipe()?,
        );
        let given = || Given::only(&[mounts[0].as_fd(), mounts[1].as_fd(), unmounted.as_fd()]);
        let hold = || poll::ready([poll::input(unmounted.as_fd())], None).map(drop);
        // As a grandchild, it is not left for this process to reap.
        helpers::ERRAND.call(given(), || {
            helpers::ERRAND
                .start(given(), hold)
                .map(|it| _ = it.release())
        })?;
        drop(mounts);
        self.home.unmount().map(|()| drop(writer))
    }

    pub(super) fn seal_for(&mut self, owner: &Path) -> Result<()> {
        let kept = self.kept()?;
        let sealed = self.in_fresh_place(|place| kept.seal(place));
        self.layers = kept.layers()?;
        self.list_for(owner, &sealed?)
    }

    pub(super) fn save_for(&self, owner: &Path, boot: &Boot) -> Result<()> {
        let kept = self.kept()?;
        if boot.layout.layer.is_some() {
            drop(self.save_from_guest(boot, false)?);
            return self.list_for(owner, &layers::listed_by(kept.path())?);
        }
        let (draft, own) = (Layers::open()?.draft()?, kept.own(&self.layers));
        let (container, store) = (&boot.launched.container, &self.runtime.store);
        let paused = (!is_paused(container)).then(|| container::pause(store, &self.home.id));
        // An ordinary user may have no freezer. Each file is then copied as it is at its turn.
        let pauses = paused
            .filter(|it| it.is_ok() || !host::is_rootless())
            .transpose()?
            .is_some();
        let copied = match host::is_rootless() {
            true => copy_folder(&own.join(FILES), &draft, boot),
            false => copy_disk(&own.join(DISK), &draft, boot),
        };
        let resumed = pauses
            .then(|| container::resume(store, &self.home.id))
            .transpose();
        let settled = copied
            .and(resumed)
            .and_then(|_| disk::settle(&draft.folder, &self.home.mounts()?));
        self.publish_layer(draft, settled.map(drop), owner)
    }

    /// Lists a draft for `owner`, above the layers that the container has. If it has not been `filled`, it is removed.
    fn publish_layer(&self, draft: Draft, filled: Result<()>, owner: &Path) -> Result<()> {
        let (layers, id) = (Layers::open()?, layers::new_id()?);
        let published = filled.and_then(|()| {
            if input::list(draft.folder.join(FILES)).is_ok_and(|it| it.is_empty()) {
                return layers.list_for(owner, &self.layers);
            }
            File::open(&draft.folder)?.sync_all()?;
            let _held = layers.hold()?;
            layers.publish(draft, &id)?;
            layers.list_for(owner, &[&self.layers[..], &[id]].concat())
        });
        layers.collect().unwrap_or_else(log::warn);
        published
    }

    /// Each save has all the changes since the container started, and so takes the place of the one before.
    fn save_from_guest(&self, boot: &Boot, is_last: bool) -> Result<Session> {
        let (kept, container, store) =
            (self.kept()?, &boot.launched.container, &self.runtime.store);
        let was_paused = is_paused(container);
        was_paused
            .then(|| container::resume(store, &self.home.id))
            .transpose()?;
        let save = || {
            let (draft, (changes, output)) = (Layers::open()?.draft()?, std::io::pipe()?);
            widen(&output);
            let session = runsc::ask_for_changes(container, output.into())?;
            let filled = tree::fill(
                &draft,
                &boot.layout.lowers,
                changes.into(),
                Some(session.as_fd()),
            );
            self.publish_layer(draft, filled, kept.path())
                .map(|()| session)
        };
        let saved = save().context("save the root that its guest holds");
        if was_paused && !(is_last && saved.is_ok()) {
            container::pause(store, &self.home.id)?;
        }
        saved
    }

    /// Call it before the container is ended on purpose. If it succeeds, the container does nothing more.
    pub(super) fn save_for_last(&self, boot: &mut Boot) -> Result<()> {
        let Some(kept) = self
            .kept
            .as_ref()
            .filter(|it| it.is_stored() && it.is(UNSAVED) && boot.layout.layer.is_some())
        else {
            return Ok(());
        };
        boot.halt = Some(self.save_from_guest(boot, true)?);
        kept.mark(UNSAVED, false)
    }
}

fn copy_folder(upper: &Path, draft: &Draft, boot: &Boot) -> Result<()> {
    let (packing, changes) = Packing::start(upper, Tree::Changes, u64::MAX)?;
    tree::fill(draft, &boot.layout.lowers, changes, None).and_then(|()| packing.finish())
}

fn copy_disk(file: &Path, draft: &Draft, boot: &Boot) -> Result<()> {
    rustix::fs::syncfs(File::open(&boot.layout.changes)?)?;
    disk::copy(file, &draft.folder.join(DISK))
}
