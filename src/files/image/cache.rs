//! The unpacked images.
//!
//! | In the cache | |
//! |---|---|
//! | `DIGEST/rootfs`, `DIGEST/config.json` | An image. Whoever uses it holds a shared lock on its folder |
//! | `DIGEST/image.json` | Its size, and the name that it came by |
//! | `DIGEST/rootfs.erofs` | The same files in one, once gVisor has needed that. It is made under a lock on `image.json` |
//! | `engine-ID` | A link to the image that an engine knows by that id |
//! | `partial` | One that is being unpacked or removed, under the lock on the cache |

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{FlockOperation, Mode, OFlags, flock};
use rustix::io::retry_on_intr;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::engine::Found;
use super::layers::{ImageJob, Layer};
use super::progress::Progress;
use super::source::{Config, Manifest, Source};
use super::{Image, hex};
use crate::archive::copy::widen;
use crate::jail::Unpacking;
use base::error::{Context, Result, ensure, unless};
use base::input::{self, MIB};
use linux::host;

const PARTIAL: &str = "partial";
const LISTED: &str = "image.json";
const PACKED: &str = "rootfs.erofs";
const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct Listed {
    version: u32,
    pub digest: String,
    pub name: String,
    pub size: u64,
    #[serde(default)]
    pub in_use: bool,
}

impl Listed {
    fn of(folder: &Path) -> Result<Self> {
        Ok(serde_json::from_str(&input::read_path(
            &folder.join(LISTED),
            MIB,
        )?)?)
    }
}

impl Image {
    /// Where it is as one file, or would be.
    pub fn packed(&self) -> PathBuf {
        self.root.with_file_name(PACKED)
    }

    /// Has `make` fill a file with it, unless that has been done or would take more than half of the disk's room.
    /// `make` gets the file's path, and the most that it may write.
    pub fn pack(&self, make: impl FnOnce(&Path, u64) -> Result<()>) -> Result<()> {
        let (packed, draft) = (self.packed(), self.packed().with_extension("new"));
        if packed.exists() {
            return Ok(());
        }
        let turn = File::open(packed.with_file_name(LISTED))?;
        retry_on_intr(|| flock(&turn, FlockOperation::LockExclusive))?;
        let most = host::room(&turn)? / 2;
        if packed.exists() || Listed::of(&packed.with_file_name(""))?.size > most {
            return Ok(());
        }
        let file = File::create(&draft)?;
        file.set_permissions(Permissions::from_mode(0o600))?;
        let made = make(&draft, most).and_then(|()| Ok(file.sync_all()?));
        made.inspect_err(|_| drop(fs::remove_file(&draft)))?;
        Ok(fs::rename(draft, packed)?)
    }
}

pub struct Cache(PathBuf);

impl Cache {
    /// The caller's, whether it exists or not.
    pub fn place() -> PathBuf {
        let own = host::xdg_folder("XDG_CACHE_HOME", Some(".cache"));
        own.unwrap_or(host::DATA.into()).join("images")
    }

    /// It is closed to others, since an image may hold setuid programs.
    pub fn open() -> Result<Self> {
        let folder = Self::place();
        let make = || {
            fs::create_dir_all(folder.with_file_name(""))?;
            let mut closed = DirBuilder::new();
            closed.mode(0o700).recursive(true).create(&folder)?;
            folder.canonicalize()
        };
        let cache = Self(make().with_context(|| format!("make {}", folder.display()))?);
        // Unless somebody is at work there, it is what a killed command has left.
        let lock = File::open(&cache.0)?;
        if flock(&lock, FlockOperation::NonBlockingLockExclusive).is_ok() {
            cache.clear()?;
        }
        Ok(cache)
    }

    /// Also removes what a killed command has left.
    fn lock(&self) -> Result<File> {
        let lock = File::open(&self.0)?;
        retry_on_intr(|| flock(&lock, FlockOperation::LockExclusive)).context("lock the cache")?;
        self.clear().map(|()| lock)
    }

    fn clear(&self) -> Result<()> {
        unless(&[libc::ENOENT], fs::remove_dir_all(self.0.join(PARTIAL)))
            .map(drop)
            .with_context(|| format!("clear {}", self.0.display()))
    }

    fn find(&self, name: &str) -> Result<Option<Image>> {
        let Some(folder) = unless(&[libc::ENOENT], self.0.join(name).canonicalize())? else {
            return Ok(None);
        };
        let Some(lock) = unless(&[libc::ENOENT], File::open(&folder))? else {
            return Ok(None);
        };
        retry_on_intr(|| flock(&lock, FlockOperation::LockShared))?;
        // It may have been pruned meanwhile, and even unpacked again.
        let now = rustix::fs::stat(&folder).map(|it| it.st_ino);
        if now != Ok(rustix::fs::fstat(&lock)?.st_ino) {
            return Ok(None);
        }
        let config: Config =
            serde_json::from_str(&input::read_path(&folder.join("config.json"), 4 * MIB)?)?;
        Ok(Some(Image {
            root: folder.join("rootfs"),
            settings: config.config.unwrap_or_default(),
            lock,
        }))
    }

    pub(super) fn of_source(&self, source: &Source, name: &str) -> Result<Image> {
        let manifest = source.manifest()?;
        let digest = hex(Sha256::new_with_prefix(&manifest.config));
        if let Some(image) = self.find(&digest)? {
            return Ok(image);
        }
        let _turn = self.lock()?;
        if !self.0.join(&digest).exists() {
            self.unpack(source, &manifest, &digest, name)
                .inspect_err(|_| drop(self.clear()))?;
        }
        self.find(&digest)?.context("it is not in the cache")
    }

    pub(super) fn of_engine(&self, found: &Found, name: &str) -> Result<Image> {
        let link = format!("engine-{}", found.id);
        if let Some(image) = self.find(&link)? {
            return Ok(image);
        }
        let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
        let archive = File::from(rustix::fs::open(&self.0, flags, Mode::RUSR)?);
        let mut progress = Progress::default();
        progress.show(format_args!("Copying {name} from its engine"));
        found.save(&archive)?;
        let image = self.of_source(&Source::of_archive(archive)?, name)?;
        let digest = image.root.parent().and_then(Path::file_name);
        let linked = symlink(digest.unwrap_or_default(), self.0.join(link));
        unless(&[libc::EEXIST], linked).map(|_| image)
    }

    fn unpack(&self, source: &Source, manifest: &Manifest, digest: &str, name: &str) -> Result<()> {
        let folder = self.0.join(PARTIAL);
        let listed = Listed {
            version: VERSION,
            digest: format!("sha256:{digest}"),
            name: name.into(),
            size: unpack_layers(source, manifest, folder.join("rootfs"))?,
            in_use: false,
        };
        fs::write(folder.join("config.json"), &manifest.config)?;
        fs::write(folder.join(LISTED), serde_json::to_vec(&listed)?)?;
        // Or a crash of the machine could leave it whole in name only.
        rustix::fs::syncfs(File::open(&folder)?)?;
        Ok(fs::rename(folder, self.0.join(digest))?)
    }

    /// Each image, with a lock that keeps others from it unless it is in use.
    fn each(&self) -> Result<Vec<(PathBuf, Listed, File)>> {
        let mut paths = input::list(&self.0)?;
        paths.retain(|it| it.file_name().is_some_and(|name| name.len() == 64));
        paths.sort();
        let describe = |path: PathBuf| {
            let mut listed = Listed::of(&path)?;
            listed.size += path.join(PACKED).metadata().map_or(0, |it| it.len());
            let lock = File::open(&path)?;
            listed.in_use = flock(&lock, FlockOperation::NonBlockingLockExclusive).is_err();
            Ok((path, listed, lock))
        };
        paths.into_iter().map(describe).collect()
    }

    pub fn list(&self) -> Result<Vec<Listed>> {
        let _turn = self.lock()?;
        Ok(self.each()?.into_iter().map(|it| it.1).collect())
    }

    /// Removes those that are not in use, and returns them.
    pub fn prune(&self) -> Result<Vec<Listed>> {
        let (_turn, mut removed) = (self.lock()?, Vec::new());
        for (path, listed, _lock) in self.each()?.into_iter().filter(|(_, it, _)| !it.in_use) {
            fs::rename(path, self.0.join(PARTIAL))?;
            self.clear()?;
            removed.push(listed);
        }
        for link in input::list(&self.0)?.iter().filter(|it| !it.exists()) {
            fs::remove_file(link)?;
        }
        Ok(removed)
    }
}

/// Returns their size. They go through a pipe, since the jailed process could change the owner of a file.
fn unpack_layers(source: &Source, manifest: &Manifest, root: PathBuf) -> Result<u64> {
    let open = |name: &str| (source.member(name)?).context(format!("it lacks the layer {name:?}"));
    let mut layers = Vec::new();
    for (name, digest) in &manifest.layers {
        let (size, digest) = (open(name)?.limit(), digest.clone());
        layers.push(Layer { size, digest });
    }
    let (input, mut pipe) = io::pipe()?;
    widen(&pipe);
    let unpacking = Unpacking::start(ImageJob::Layers(root.into(), layers), &[input.as_fd()])?;
    drop(input);
    let (mut progress, count) = (Progress::default(), manifest.layers.len());
    let feed = |(number, (name, _)): (u32, &(String, _))| {
        let mut layer = open(name)?;
        let size = layer.limit();
        while layer.limit() > 0 {
            let done = 100 * u128::from(size - layer.limit()) / u128::from(size);
            progress.show(format_args!("Unpacking layer {number} of {count}: {done}%"));
            let copied = io::copy(&mut layer.by_ref().take(MIB), &mut pipe)?;
            ensure!(copied > 0, "the archive ends within layer {number}");
        }
        Ok(())
    };
    let fed = (1..).zip(&manifest.layers).try_for_each(feed);
    drop(pipe);
    // If it stopped reading, it says why.
    unless(&[libc::EPIPE], fed)?;
    unpacking.finish()
}
