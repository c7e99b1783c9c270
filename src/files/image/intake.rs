//! Brings an image into the cache. Only the layers that the cache lacks are read.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use rustix::fs::{FlockOperation, Mode, OFlags, flock};
use rustix::io::retry_on_intr;
use sha2::{Digest, Sha256};

use super::cache::Draft;
use super::engine::Found;
use super::format::{Facts, IMAGE_VERSION};
use super::layers::{ImageJob, Layer, Order};
use super::progress::Progress;
use super::source::{Manifest, Source};
use super::{Cache, Image, hex};
use crate::archive::Usage;
use crate::archive::copy::widen;
use crate::jail::Unpacking;
use crate::layers::FILES;
use base::error::{Context, Result, ensure, unless};
use base::input::{self, MIB};
use base::log;

/// In a layer's folder: the [`Usage`] of the image up to and with it.
const USAGE: &str = "usage.json";

/// What a layer unpacks to depends on those beneath it, so its id covers them all.
fn ids(manifest: &Manifest) -> Vec<String> {
    let mut chain = Sha256::new();
    let next = |(_, digest): &(String, String)| {
        chain.update(Sha256::digest(digest));
        hex(chain.clone())
    };
    manifest.layers.iter().map(next).collect()
}

impl Cache {
    pub(super) fn of_source(&self, source: &Source, name: &str) -> Result<Image> {
        let manifest = source.manifest()?;
        let digest = hex(Sha256::new_with_prefix(&manifest.config));
        if let Some(image) = self.find(&digest)? {
            return Ok(image);
        }
        let take_in = || {
            let draft = self.draft()?;
            let facts = Facts {
                version: IMAGE_VERSION,
                digest: format!("sha256:{digest}"),
                name: name.into(),
                size: self.unpack(source, &manifest, &draft)?.bytes,
                is_snapshot: false,
                beneath: None,
            };
            self.publish(draft, &facts, Some(&manifest.config))
        };
        let image = take_in();
        self.tidy(image.is_err()).unwrap_or_else(log::warn);
        image
    }

    pub(super) fn of_engine(&self, found: &Found, name: &str) -> Result<Image> {
        let link = format!("engine-{}", found.id);
        if let Some(image) = self.find(&link)? {
            return Ok(image);
        }
        let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
        let archive = File::from(rustix::fs::open(&self.folder, flags, Mode::RUSR)?);
        let mut progress = Progress::default();
        progress.show(format_args!("Copying {name} from its engine"));
        found.save(&archive)?;
        let image = self.of_source(&Source::of_archive(archive)?, name)?;
        self.link(&image, &link).map(|()| image)
    }

    /// Makes the layers that are missing, and lists all of them for `image`.
    fn unpack(&self, source: &Source, manifest: &Manifest, image: &Draft) -> Result<Usage> {
        let (layers, ids) = (&self.layers, ids(manifest));
        // Two commands that want one image would each do all of the work.
        let _turn = ids
            .last()
            .map(|it| Turn::take(&self.downloads()?, it))
            .transpose()?;
        let held = layers.hold()?;
        let present = ids
            .iter()
            .take_while(|it| layers.folder(it).exists())
            .count();
        layers.list_for(&image.folder, &ids[..present])?;
        drop(held);
        let mut lowers = Vec::from_iter(ids[..present].iter().map(|it| layers.folder(it)));
        let read = |it: &PathBuf| -> Result<Usage> {
            Ok(serde_json::from_str(&input::read_path(
                &it.join(USAGE),
                MIB,
            )?)?)
        };
        let mut usage = lowers.last().map_or(Ok(Usage::default()), read)?;
        let missing = &manifest.layers[present..];
        source.want(&Vec::from_iter(missing.iter().map(|it| it.0.as_str())))?;
        let (mut drafts, mut progress) = (Vec::new(), Progress::default());
        for (number, (member, digest)) in (present + 1..).zip(missing) {
            let draft = layers.draft()?;
            let stream = source.member(member)?;
            let stream = stream.context(format!("it lacks the layer {member:?}"))?;
            let order = Order {
                folder: draft.folder.clone().into(),
                lowers: Vec::from_iter(lowers.iter().map(|it| it.join(FILES).into())),
                layer: Layer {
                    size: stream.limit(),
                    digest: digest.clone(),
                },
                before: usage,
            };
            let show = |done| {
                progress.show(format_args!(
                    "Unpacking layer {number} of {}: {done}%",
                    ids.len()
                ))
            };
            usage = feed(order, stream, show).with_context(|| format!("layer {number}"))?;
            draft.clear_scratch()?;
            std::fs::write(draft.folder.join(USAGE), serde_json::to_vec(&usage)?)?;
            lowers.push(draft.folder.clone());
            drafts.push(draft);
        }
        // Or a crash of the machine could leave a layer whole in name only.
        rustix::fs::syncfs(File::open(&self.folder)?)?;
        let _held = layers.hold()?;
        for (draft, id) in drafts.into_iter().zip(&ids[present..]) {
            layers.publish(draft, id)?;
        }
        layers.list_for(&image.folder, &ids).map(|()| usage)
    }
}

/// A lock for one image. Two that still get one at once only do the same work twice.
struct Turn {
    path: PathBuf,
    _lock: File,
}

impl Turn {
    fn take(folder: &Path, id: &str) -> Result<Self> {
        let path = folder.join(format!("turn-{id}"));
        let lock = File::create(&path)?;
        retry_on_intr(|| flock(&lock, FlockOperation::LockExclusive))?;
        Ok(Self { path, _lock: lock })
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        // `prune` removes one that is left.
        let _ = std::fs::remove_file(&self.path);
    }
}

/// The layer goes through a pipe, since the jailed process could change the owner of a file.
fn feed(order: Order, mut layer: io::Take<File>, mut show: impl FnMut(u128)) -> Result<Usage> {
    let ((input, mut pipe), size) = (io::pipe()?, layer.limit());
    widen(&pipe);
    let unpacking = Unpacking::start(ImageJob::Layer(order), &[input.as_fd()])?;
    drop(input);
    let mut feed = || {
        while layer.limit() > 0 {
            show(100 * u128::from(size - layer.limit()) / u128::from(size));
            let copied = io::copy(&mut layer.by_ref().take(MIB), &mut pipe)?;
            ensure!(copied > 0, "the archive ends within it");
        }
        Ok(())
    };
    let fed = feed();
    drop(pipe);
    // If it stopped reading, it says why.
    unless(&[libc::EPIPE], fed)?;
    unpacking.finish()
}
