//! The files on the host's disk that back the roots whose changes stay in the guest.
//!
//! gVisor gets such a file only when it boots, as a tmpfs that a mount hint describes. A spare guest therefore has
//! one of each kind. None keeps a name, except a pod's, which has to lie where the kubelet measures it.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Mode, OFlags};

use crate::audit::Pod;
use crate::store::{Container, Kind, Layer, Record};
use base::error::{Context, Result, ensure, unless};
use base::input::{self, MIB};
use base::process::ProcessId;
use base::units::show_size;
use base::{fd, log};
use bundle::Spec;
use linux::host;

/// Where the guest has a sandbox's layer, and where it has those of a pod's containers.
pub const OF_SANDBOX: &str = "/layers";
pub const OF_POD: &str = "/pod-layers";

/// What runsc calls the file that it makes in a hint's folder.
const FILE: &str = ".gvisor.filestore.sandbox";
/// In the guest's folder: a link to the folder in which those files are made.
const STAGE: &str = "stage";
/// In the state folder of a pod's first container: a link to the pod's file.
const PODS_FILE: &str = "pod-layers";
const UNBOUNDED: u64 = 1 << 50;

/// A tmpfs at `point` in the guest, which is backed by a file in `folder`.
pub struct Hint {
    pub point: &'static str,
    pub folder: PathBuf,
    pub size: u64,
}

/// The hints for the guest that `record` is about to boot in the folder `guest`.
pub fn hints(record: &Record, guest: &Path) -> Result<Vec<Hint>> {
    let mut hints = Vec::new();
    let mut add = |point, folder, size| {
        hints.push(Hint {
            point,
            folder,
            size,
        })
    };
    match record.options.layer {
        Some(Layer::BesideRoot) => add(OF_SANDBOX, record.spec().root.path.clone(), UNBOUNDED),
        Some(Layer::Bounded(most)) => add(
            OF_SANDBOX,
            stage(guest, OF_SANDBOX)?,
            host::disk_size(most)?,
        ),
        None => {}
    }
    if record.options.kind == Kind::Spare || log_folder(record.spec()).is_some() {
        add(OF_POD, stage(guest, OF_POD)?, UNBOUNDED);
    }
    Ok(hints)
}

/// Makes the folder for one hint. Its path tells the host's boot, so that a later one can remove what is left.
fn stage(guest: &Path, point: &str) -> Result<PathBuf> {
    let (all, link) = (host::data_folder().join("guest-layers"), guest.join(STAGE));
    let make = || -> Result<PathBuf> {
        if !link.is_symlink() {
            let now = all.join(ProcessId::of(nix::unistd::getpid())?.boot);
            let earlier = unless(&[libc::ENOENT], input::list(&all))?.unwrap_or_default();
            // Another start may be removing it too.
            earlier
                .iter()
                .filter(|it| **it != now)
                .for_each(|it| drop(fs::remove_dir_all(it)));
            let name = format!("{:x}", u64::from_ne_bytes(host::random()?));
            symlink(now.join(name), &link)?;
        }
        let folder = fs::read_link(&link)?.join(&point[1..]);
        fs::create_dir_all(host::data_folder())?;
        DirBuilder::new()
            .mode(0o700)
            .recursive(true)
            .create(&folder)?;
        Ok(folder.canonicalize()?)
    };
    make().with_context(|| format!("make a folder in {}", all.display()))
}

/// The kubelet counts each file in this folder as the pod's ephemeral storage.
fn log_folder(spec: &Spec) -> Option<&Path> {
    let pod = Pod::of(spec).filter(|_| spec.is_pod_placeholder() && !host::is_rootless())?;
    let folder = match spec.pinned_pod() {
        Some(_) => Path::new(spec.annotation("io.kubernetes.cri-o.LogPath")?).parent()?,
        None => spec
            .annotation("io.kubernetes.cri.sandbox-log-directory")?
            .as_ref(),
    };
    let name = format!("{}_{}_{}", pod.namespace?, pod.name, pod.uid?);
    (folder.is_absolute() && folder.file_name()? == name.as_str()).then_some(folder)
}

/// The files that have no name. gVisor keeps to their sizes, but a guest that was broken into would not.
#[derive(Default)]
pub struct Unnamed(Vec<Watched>);

struct Watched {
    file: File,
    most: u64,
    /// What it took at the last look.
    taken: u64,
}

impl Unnamed {
    /// Puts each file of a guest that has booted in its place, now that `owner` is known to be its container.
    pub fn settle(owner: &Container, guest: &Path) -> Result<Self> {
        let (record, mut unnamed) = (&owner.record, Vec::new());
        if record.options.layer == Some(Layer::BesideRoot) {
            fs::remove_file(record.spec().root.path.join(FILE))
                .context("hide the file that holds the root's changes")?;
        }
        let staged = |point: &str| guest.join(STAGE).join(&point[1..]).join(FILE);
        if let Some(logs) = log_folder(record.spec())
            && let Err(error) = give_to_kubelet(owner, &staged(OF_POD), logs)
        {
            unless(
                &[libc::ENOENT],
                fs::remove_file(owner.folder.path().join(PODS_FILE)),
            )?;
            log::warn(format_args!(
                "the pod's files stay on the host, which is slower: move their store to {}: {error}",
                logs.display()
            ));
        }
        for point in [OF_SANDBOX, OF_POD] {
            let most = match (point, record.options.layer) {
                // gVisor takes its time to give back what a removed file had.
                (OF_SANDBOX, Some(Layer::Bounded(most))) => 2 * most,
                _ => MIB,
            };
            let file = unless(&[libc::ENOENT], File::open(staged(point)))?;
            unnamed.extend(file.map(|file| Watched {
                file,
                most,
                taken: 0,
            }));
        }
        remove_stage(guest).map(|()| Self(unnamed))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Fails if the guest has to end for what it writes.
    pub fn look(&mut self) -> Result<()> {
        for Watched { file, most, taken } in &mut self.0 {
            let before =
                std::mem::replace(taken, rustix::fs::fstat(&*file)?.st_blocks as u64 * 512);
            ensure!(
                taken <= most,
                "it has taken {} of the host's disk",
                show_size(*taken)
            );
            let has_room = *taken <= before || host::room(&*file)? >= host::SPARED;
            ensure!(has_room, "it has filled the host's disk");
        }
        Ok(())
    }
}

fn give_to_kubelet(owner: &Container, file: &Path, logs: &Path) -> Result<()> {
    let flags = OFlags::PATH | OFlags::DIRECTORY;
    let folder = File::from(fd::open_following(
        logs,
        flags,
        Mode::empty(),
        fd::Links::Roots,
    )?);
    ensure!(folder.metadata()?.uid() == 0, "that folder is not root's");
    // A guest that the pod had before a reboot has left its file, which would count against the pod.
    for earlier in input::list(fd::path(&folder))? {
        if earlier.extension().is_some_and(|it| it == "layers") {
            unless(&[libc::ENOENT], fs::remove_file(earlier))?;
        }
    }
    let name = format!(".{}.layers", owner.record.id);
    let linked = symlink(logs.join(&name), owner.folder.path().join(PODS_FILE));
    unless(&[libc::EEXIST], linked)?;
    rustix::fs::chmod(file, Mode::RUSR | Mode::WUSR)?;
    Ok(rustix::fs::renameat(CWD, file, folder, name)?)
}

/// Where the changes to the container's root go, if they stay in the guest of `owner`.
pub fn place_of(record: &Record, owner: &Container) -> Option<&'static str> {
    let is_in_pod = Pod::of(record.spec()).is_some() && owner.folder.has(PODS_FILE);
    match record.options.layer {
        _ if record.spec().root.readonly => None,
        Some(_) => Some(OF_SANDBOX),
        None => is_in_pod.then_some(OF_POD),
    }
}

pub fn remove_stage(guest: &Path) -> Result<()> {
    let removed = fs::read_link(guest.join(STAGE)).and_then(fs::remove_dir_all);
    unless(&[libc::ENOENT], removed)
        .map(drop)
        .context("remove the folder of the guest's layers")
}

pub fn remove_pods_file(owner: &Container) -> Result<()> {
    let removed = fs::read_link(owner.folder.path().join(PODS_FILE)).and_then(fs::remove_file);
    unless(&[libc::ENOENT], removed)
        .map(drop)
        .context("remove the pod's layers")
}
