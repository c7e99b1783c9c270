//! What a container's writable binds are on the host, however they are spelled or mounted.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, FileType, StatxFlags};

use crate::store::Record;
use crate::store::writers::{Identity, Place};
use base::error::{Context, Result};
use base::{fd, system_folders};
use bundle::{ContainerPath, Mount};
use linux::enforce::mount_table::{self, Entry};
use linux::enforce::rootfs::open_source;

/// Call it before the workload runs, so that no link which it leaves there passes for the operator's.
pub(super) fn mark_workspace(record: &Record) -> Result<()> {
    let is_workspace = |it: &&Mount| record.options.workspace.as_ref() == Some(&it.destination);
    let sources = policy::volumes::of(record.spec()).filter(is_workspace);
    // Only `trusted` or the operator's word gives it a system folder, whose mark would cover the whole host.
    let sources = sources.map(|it| Path::new(&it.source));
    let mut sources = sources.filter(|it| !system_folders::is_systems(it));
    sources.try_for_each(|source| {
        let mark = |folder| fd::mark_as_workloads(&Path::new(&fd::path(&folder)).join("."));
        open_source(None, source, true)
            .and_then(mark)
            .with_context(|| format!("mark {} as a workspace", source.display()))
    })
}

pub(super) struct Bind {
    /// As the spec has it.
    pub source: PathBuf,
    pub destination: ContainerPath,
    /// Each path of the host's that leads to it with no link.
    pub names: Vec<PathBuf>,
    /// Itself, and what is mounted beneath it. A bind that shows no data has none.
    pub places: Vec<Place>,
}

/// The host's mounts.
pub(super) struct Mounts(Vec<Entry>);

impl Mounts {
    pub fn read() -> Result<Self> {
        mount_table::read("self").map(Self)
    }

    /// `None` if the source can't be opened, which is for the mount to report.
    pub fn examine(&self, mount: &Mount) -> Result<Option<Bind>> {
        let source = PathBuf::from(&mount.source);
        let Ok(file) = open_source(None, &source, false) else {
            return Ok(None);
        };
        let (table, real) = (&self.0, std::fs::read_link(fd::path(&file))?);
        let holder = mount_table::holding(table, &file)?;
        let (names, own) = locate(table, holder, &real).unzip();
        let is_data = matches!(
            fd::kind(&file)?,
            FileType::Directory | FileType::RegularFile
        );
        let mut places = Vec::new();
        if is_data && !is_whole_node(&real) {
            let is_open = |it: &Entry| !it.has("ro");
            places.extend(own.filter(|_| holder.is_none_or(is_open)));
            let is_beneath = |it: &Entry| it.point != real && it.point.starts_with(&real);
            let is_recursive = mount.has_option("rbind");
            let beneath = table
                .iter()
                .filter(|it| is_recursive && is_beneath(it) && is_open(it));
            places.extend(beneath.filter_map(|it| Some(locate(table, Some(it), &it.point)?.1)));
        }
        Ok(Some(Bind {
            source,
            destination: mount.destination.clone(),
            names: names.unwrap_or_default(),
            places,
        }))
    }

    /// Whether `path` may have anything in common with one of `binds`, going by its text. To examine a path on any other
    /// filesystem could hang on its dead server.
    pub fn may_meet(&self, path: &Path, binds: &[Bind]) -> bool {
        let device = |path: &Path| {
            let above = self.0.iter().filter(|it| path.starts_with(&it.point));
            Some(&above.max_by_key(|it| it.point.as_os_str().len())?.device)
        };
        let meets = |name: &PathBuf| {
            name.starts_with(path) || path.starts_with(name) || device(name) == device(path)
        };
        binds.iter().flat_map(|it| &it.names).any(meets)
    }
}

/// Whether it shows every container's volumes, as the bind of a storage driver or a node's agent does.
fn is_whole_node(real: &Path) -> bool {
    // The operator may have moved an engine's folder, and left a link.
    let holds = |folder: &Path| {
        folder.starts_with(real) || folder.canonicalize().is_ok_and(|it| it.starts_with(real))
    };
    policy::whole_node_folders().any(holds)
}

/// The names of `real`, which is on the mount `holder`, and its place beneath all of them.
fn locate(table: &[Entry], holder: Option<&Entry>, real: &Path) -> Option<(Vec<PathBuf>, Place)> {
    let own = identity(real)?;
    let views = holder.into_iter().flat_map(|it| it.views(table, real));
    // Something else may be mounted over another view.
    let mut names = Vec::from_iter(views.map(|(name, _)| name));
    names.retain(|it| it != real && identity(it) == Some(own));
    names.push(real.into());
    let folders = BTreeSet::from_iter(names.iter().flat_map(|it| it.ancestors().skip(1)));
    let above = Vec::from_iter(folders.into_iter().filter_map(identity));
    Some((names, Place { own, above }))
}

fn identity(path: &Path) -> Option<Identity> {
    let flags = AtFlags::STATX_DONT_SYNC | AtFlags::NO_AUTOMOUNT | AtFlags::SYMLINK_NOFOLLOW;
    let stat = rustix::fs::statx(CWD, path, flags, StatxFlags::INO).ok()?;
    let device = rustix::fs::makedev(stat.stx_dev_major, stat.stx_dev_minor);
    Some((device, stat.stx_ino))
}
