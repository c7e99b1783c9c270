//! Work on stored files that takes mounts, and so a process of its own: settling a stopped sandbox's, and `image save`.

use std::ffi::OsString;
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::kept::Kept;
use crate::stack::Stack;
use base::error::{Context, Result, bail, ensure};
use base::fd;
use base::process::{Channel, Given, Helper, Job, Life, helpers};
use files::archive::Draft;
use files::archive::pack::Tree;
use files::image::{self, Beneath, Cache, Contents};
use files::layers::{self, Layers};
use files::tree::Packing;
use linux::host;
use runtime::store::Store;

#[derive(Serialize, Deserialize)]
pub enum StorageJob {
    /// Settles the sandbox of this name. With a folder, it also seals it and lists its layers there.
    Settle(Store, String, Option<OsString>),
    /// Writes an image, under this name, to its one file.
    Save(Contents, Option<String>),
}

impl Job for StorageJob {
    const NAME: &str = "storage";

    fn helper(&self) -> Helper {
        Helper {
            life: Life::Tied,
            ..helpers::ERRAND
        }
    }

    fn run(self, mut descriptors: Vec<OwnedFd>, maker: Channel) -> Option<u8> {
        // What is mounted there shows only to this process.
        let done = layers::own_folder("mounts").and_then(|place| match self {
            Self::Settle(store, name, owner) => settle(&store, &name, owner, &place),
            Self::Save(contents, name) => {
                let file = descriptors.pop().context("it got no file")?;
                save(&contents, name.as_deref(), &file.into(), &place).map(|()| true)
            }
        });
        maker.give_result(done)
    }
}

impl StorageJob {
    /// Returns false if the sandbox is no longer stopped.
    pub(crate) fn settle(store: &Store, name: &str, owner: Option<&Path>) -> Result<bool> {
        let job = Self::Settle(store.clone(), name.into(), owner.map(Into::into));
        job.spawn(name, Given::default(), &[])?.result()
    }
}

fn settle(store: &Store, name: &str, owner: Option<OsString>, place: &Path) -> Result<bool> {
    let Some(kept) = Kept::find(store, name)? else {
        return Ok(false);
    };
    if !kept.folder.take()? || !kept.is_stored() {
        return Ok(false);
    }
    layers::enter_own_place(place)?;
    match owner {
        Some(owner) => {
            kept.note_use()?;
            Layers::open()?.list_for(owner.as_ref(), &kept.seal(place)?)?
        }
        None => _ = kept.settle(place)?,
    }
    Ok(true)
}

fn save(contents: &Contents, name: Option<&str>, file: &File, place: &Path) -> Result<()> {
    let mut stack = Stack::new(place)?;
    match &contents.beneath {
        Some(Beneath::HostPrograms) => bail!(
            "it has this host's programs, and no files for them. Only a snapshot of a sandbox with --image or --rootfs can be saved"
        ),
        Some(Beneath::Folder(root)) => stack.lowers.push(root.clone()),
        None => {}
    }
    stack.add_layers(&contents.layers)?;
    let room = host::room(file)?.saturating_sub(host::SPARED);
    let (packing, layer) = Packing::start(&stack.merged()?, Tree::Layer, room)?;
    let now = humantime::format_rfc3339_seconds(std::time::SystemTime::now()).to_string();
    image::export(
        file,
        File::from(layer),
        contents.config.as_deref(),
        name,
        &now,
    )?;
    packing.finish()?;
    Ok(file.sync_all()?)
}

/// Writes an image of the cache's as an archive. `target` gets its name only once it is whole.
pub fn save_image(reference: &str, target: &Path) -> Result<()> {
    let save = || {
        ensure!(
            target != Path::new("-"),
            "it needs a file, since the start of the archive is written last"
        );
        let cache = Cache::open()?;
        let image = cache.get(reference)?;
        let is_named =
            cache.named(reference).is_ok_and(|it| it.is_some()) && !reference.contains('@');
        let name = is_named.then(|| image::canonical(reference)).transpose()?;
        let (folder, through) = fd::beside(target, fd::Links::Systems)?;
        let is_other = through.symlink_metadata().is_ok_and(|it| !it.is_file());
        ensure!(!is_other, "that is there already, and is no file");
        let mut draft = Draft::new(folder, 0o600)?;
        let job = StorageJob::Save(image.contents.clone(), name);
        job.spawn(reference, Given::default(), &[draft.file.as_fd()])?
            .result::<bool>()?;
        draft.publish(through.file_name().context("it names no file")?)
    };
    save().with_context(|| format!("save {reference} as {}", target.display()))
}
