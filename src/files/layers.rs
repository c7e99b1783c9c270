//! The layers that images and sandboxes are made of. A layer never changes, so any number of owners share it.
//!
//! | In the data folder | |
//! |---|---|
//! | `layers/ID/upper` | A layer as a folder, with whiteouts as overlayfs has them |
//! | `layers/ID/disk` | A layer as an ext4 filesystem, which holds that folder |
//! | `layers/draft-*` | One that is being made or removed. It is locked meanwhile |
//! | `images/*/layers.json`, `sandboxes/*/layers.json` | An owner's layers, the lowest first |
//!
//! A layer stays for as long as an owner lists it. Whoever changes a list or renames an owner shares the lock on
//! `layers`, and [`Layers::collect`] has it alone.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::{self, DirBuilder, File};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::fs::{FlockOperation, Mode, OFlags, flock};
use rustix::io::retry_on_intr;
use rustix::mount::MountFlags;
use rustix::path::Arg;
use serde::{Deserialize, Serialize};

use base::error::{Context, Result, ensure, unless};
use base::input::{self, MIB};
use base::{fd, process, text};
use linux::host;

pub const FILES: &str = "upper";
pub const DISK: &str = "disk";
/// overlayfs takes 500, and Stockade adds a few of its own.
pub const MOST_LAYERS: usize = 490;

const OWNERS: [&str; 2] = ["images", "sandboxes"];
const LIST: &str = "layers.json";
const DRAFT: &str = "draft-";
const VERSION: u32 = 1;

/// `layers.json`.
#[derive(Serialize, Deserialize)]
struct List {
    version: u32,
    layers: Vec<String>,
}

pub struct Layers(PathBuf);

/// A layer that is being made. If it is not published, the next [`Layers::collect`] removes it.
pub struct Draft {
    pub folder: PathBuf,
    _lock: File,
}

/// What an overlay leaves in a draft beside its files.
const SCRATCH: [&str; 2] = ["mounts", "work"];

impl Draft {
    /// In the process that fills the draft in `folder`: returns a view of `lowers` whose changes become the layer. The
    /// kernel then makes its whiteouts.
    pub(crate) fn lay_over(folder: &Path, lowers: &[OsString]) -> Result<PathBuf> {
        rustix::process::umask(0o022.into());
        fs::create_dir(folder.join(FILES))?;
        if lowers.is_empty() {
            return Ok(folder.join(FILES));
        }
        let [place, work] = SCRATCH.map(|it| folder.join(it));
        fs::create_dir(work)?;
        enter_own_place(&place)?;
        overlay(
            &place,
            &Vec::from_iter(lowers.iter().map(Into::into)),
            Some(folder),
        )
    }

    pub(crate) fn clear_scratch(&self) -> Result<()> {
        let scratch = SCRATCH.iter().map(|it| self.folder.join(it));
        scratch
            .filter(|it| it.exists())
            .try_for_each(|it| remove_tree(&it))
    }
}

/// Makes a folder in the caller's data folder. It is closed to others, since a layer may hold setuid programs.
pub fn own_folder(name: &str) -> Result<PathBuf> {
    let folder = host::data_folder().join(name);
    let make = || {
        fs::create_dir_all(host::data_folder())?;
        let mut closed = DirBuilder::new();
        closed.mode(0o700).recursive(true).create(&folder)?;
        folder.canonicalize()
    };
    (folder.canonicalize().or_else(|_| make()))
        .with_context(|| format!("make {}", folder.display()))
}

/// A name that nothing else has.
pub fn new_id() -> Result<String> {
    Ok(format!("{:032x}", u128::from_ne_bytes(host::random()?)))
}

/// Replaces a private file so that it is the old one or all of the new one, even after a power cut.
pub fn write_durably(folder: &Path, name: &str, contents: &[u8]) -> Result<()> {
    let write = || {
        let draft = folder.join(format!("{name}.new"));
        let mut options = File::options();
        options.write(true).create(true).truncate(true).mode(0o600);
        let mut file = options.open(&draft)?;
        file.write_all(contents).and_then(|()| file.sync_all())?;
        fs::rename(draft, folder.join(name))?;
        File::open(folder)?.sync_all()
    };
    write().with_context(|| format!("write {}", folder.join(name).display()))
}

/// The layers that `owner` lists, the lowest first.
pub fn listed_by(owner: &Path) -> Result<Vec<String>> {
    let read = || {
        let text = input::read_path(&owner.join(LIST), MIB);
        let Some(text) = unless(&[libc::ENOENT, libc::ENOTDIR], text)? else {
            return Ok(Vec::new());
        };
        let List { version, layers } = serde_json::from_str(&text)?;
        ensure!(
            version == VERSION,
            "its format, {version}, is not this Stockade's"
        );
        Ok(layers)
    };
    read().with_context(|| format!("read {}", owner.join(LIST).display()))
}

impl Layers {
    pub fn open() -> Result<Self> {
        own_folder("layers").map(Self)
    }

    pub fn folder(&self, id: &str) -> PathBuf {
        self.0.join(id)
    }

    /// No layer is removed while this is held.
    pub fn hold(&self) -> Result<File> {
        self.lock(FlockOperation::LockShared)
    }

    /// Nobody holds the layers while this is held.
    pub fn hold_alone(&self) -> Result<File> {
        self.lock(FlockOperation::LockExclusive)
    }

    fn lock(&self, how: FlockOperation) -> Result<File> {
        let lock = File::open(&self.0)?;
        retry_on_intr(|| flock(&lock, how)).context("lock the layers")?;
        Ok(lock)
    }

    pub fn draft(&self) -> Result<Draft> {
        let (_held, folder) = (self.hold()?, self.folder(&format!("{DRAFT}{}", new_id()?)));
        fs::create_dir(&folder).with_context(|| format!("make {}", folder.display()))?;
        let lock = File::open(&folder)?;
        flock(&lock, FlockOperation::LockExclusive)?;
        Ok(Draft {
            folder,
            _lock: lock,
        })
    }

    /// Makes a draft the layer `id`, unless there is one. Its contents must be on the disk already. Hold the layers from
    /// before this until an owner lists it.
    pub fn publish(&self, draft: Draft, id: &str) -> Result<()> {
        let renamed = fs::rename(&draft.folder, self.folder(id));
        unless(&[libc::ENOTEMPTY, libc::EEXIST], renamed)?;
        Ok(File::open(&self.0)?.sync_all()?)
    }

    /// Makes these the layers of `owner`, which is a folder in `images` or `sandboxes`.
    pub fn list_for(&self, owner: &Path, layers: &[String]) -> Result<()> {
        let _held = self.hold()?;
        ensure!(
            layers.len() <= MOST_LAYERS,
            "it would have more than {MOST_LAYERS} layers"
        );
        for id in layers {
            ensure!(self.folder(id).exists(), "its layer {id} has been removed");
        }
        let (version, layers) = (VERSION, layers.into());
        write_durably(owner, LIST, &serde_json::to_vec(&List { version, layers })?)
    }

    /// Removes the layers that no owner lists, and what killed commands have left. If a list can't be read, it
    /// removes nothing.
    pub fn collect(&self) -> Result<()> {
        let turn = self.hold_alone()?;
        let (present, mut listed) = (input::list(&self.0)?, BTreeSet::new());
        for kind in OWNERS.iter().filter(|_| !present.is_empty()) {
            for owner in input::list(own_folder(kind)?)? {
                listed.extend(listed_by(&owner)?.iter().map(|id| self.folder(id)));
            }
        }
        let mut unwanted = Vec::new();
        for folder in present.into_iter().filter(|it| !listed.contains(it)) {
            // Another command may be about to finish removing it.
            let Some(lock) = unless(&[libc::ENOENT], File::open(&folder))? else {
                continue;
            };
            if flock(&lock, FlockOperation::NonBlockingLockExclusive).is_ok() {
                let draft = self.folder(&format!("{DRAFT}{}", new_id()?));
                let renamed = unless(&[libc::ENOENT], fs::rename(folder, &draft))?;
                unwanted.extend(renamed.map(|()| (draft, lock)));
            }
        }
        // Or a power cut could leave half of a layer under its name.
        if !unwanted.is_empty() {
            turn.sync_all()?;
        }
        drop(turn);
        unwanted
            .iter()
            .try_for_each(|(draft, _)| remove_tree(draft))
    }
}

/// Removes a folder. An ordinary user's may hold what a workload has left: a tree of any depth, with any modes.
pub fn remove_tree(folder: &Path) -> Result<()> {
    let run = |words: &[&str]| {
        let program = host::find_program(words[0]).context("coreutils are missing")?;
        Ok::<_, base::error::Error>(
            Command::new(program)
                .args(&words[1..])
                .arg(folder)
                .output()?,
        )
    };
    let remove = || {
        if !host::is_rootless() {
            return unless(&[libc::ENOENT], fs::remove_dir_all(folder)).map(drop);
        }
        // If this fails, `rm` says what is in the way.
        run(&["chmod", "-R", "u+rwX"])?;
        let output = run(&["rm", "-rf", "--one-file-system"])?;
        let said = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{}", text::from_guest(said.trim()));
        Ok(())
    };
    remove().with_context(|| format!("remove {}", folder.display()))
}

/// Mounts an empty tmpfs at `place`, in a mount namespace that this process makes for itself at the first call.
pub fn enter_own_place(place: &Path) -> Result<()> {
    static HAS_OWN: AtomicBool = AtomicBool::new(false);
    let (uid, gid) = (rustix::process::geteuid(), rustix::process::getegid());
    if !HAS_OWN.load(Ordering::Relaxed) {
        if !uid.is_root() {
            process::enter_own_users(uid.as_raw(), gid.as_raw())?;
        }
        process::own_mounts()?;
        HAS_OWN.store(true, Ordering::Relaxed);
    }
    mount_tmpfs(place, 1 << 20)
}

/// Also makes the folder.
pub fn mount_tmpfs(place: &Path, size: u64) -> Result<()> {
    let mount = |it: &_| rustix::mount::mount("tmpfs", place, "tmpfs", MountFlags::empty(), it);
    fs::create_dir_all(place)?;
    let mounted = format!("mode=755,size={size}").into_with_c_str(mount);
    mounted.with_context(|| format!("mount a tmpfs on {}", place.display()))
}

/// Mounts an overlay at `place/root`, and returns that path. `lowers` has the lowest first. `changes` has the folders
/// `upper` and `work`, and without it the overlay is read-only. `place` must be within that of [`enter_own_place`].
pub fn overlay(place: &Path, lowers: &[PathBuf], changes: Option<&Path>) -> Result<PathBuf> {
    let lay = || -> Result<()> {
        fs::create_dir_all(place)?;
        std::env::set_current_dir(place)?;
        let bind = |source: &Path, name: &str| -> Result<()> {
            fs::create_dir_all(name)?;
            let source = fd::open_unlinked(source, OFlags::PATH, Mode::empty())?;
            Ok(rustix::mount::mount_bind(fd::path(&source), name)?)
        };
        let mut names = Vec::new();
        for (number, lower) in lowers.iter().enumerate().rev() {
            bind(lower, &number.to_string())?;
            names.push(number.to_string());
        }
        // With no upper folder, it takes two lower ones.
        names.extend((lowers.len() < 2).then(|| "empty".into()));
        ["empty", "root"].iter().try_for_each(fs::create_dir_all)?;
        let mut options = format!("lowerdir={},index=off,metacopy=off", names.join(":"));
        if let Some(changes) = changes {
            bind(changes, "changes")?;
            options += ",upperdir=changes/upper,workdir=changes/work";
        }
        // Without redirects, which only root may have, a folder of a layer's can't be renamed.
        options += if host::is_rootless() {
            ",userxattr"
        } else {
            ",redirect_dir=on"
        };
        let mount =
            |it: &_| rustix::mount::mount("overlay", "root", "overlay", MountFlags::NODEV, it);
        Ok(options.into_with_c_str(mount)?)
    };
    // Short relative names spare the options any comma in a path, and fit hundreds of layers in their one page.
    let before = rustix::fs::open(".", OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
    let laid = lay();
    // If that can't be entered, no path that is relative to it has worked before either.
    let _ = before.and_then(rustix::process::fchdir);
    laid.context("mount an overlay of its layers")?;
    Ok(place.join("root"))
}
