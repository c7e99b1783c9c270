//! What a container's writable binds are on the host, however they are spelled or mounted.

use std::cell::OnceCell;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, FileType, StatxFlags};

use crate::store::Record;
use crate::store::writers::{Identity, Place};
use base::error::{Context, Result};
use base::{fd, system_folders};
use bundle::{ContainerPath, Mount, Spec};
use linux::enforce::mount_table::{self, Entry};
use linux::enforce::rootfs::open_source;

/// The files that engines bind into every container of a pod.
const ENGINES_FILES: [&str; 5] = [
    "/dev/termination-log",
    "/etc/hostname",
    "/etc/hosts",
    "/etc/resolv.conf",
    "/run/.containerenv",
];

/// The same for folders, which have the same last name on the host.
const ENGINES_FOLDERS: [&str; 2] = ["/dev/shm", "/run/secrets"];

pub(super) fn is_writable(mount: &Mount) -> bool {
    mount.is_bind() && !mount.is_read_only()
}

pub(super) fn is_engines(mount: &Mount) -> bool {
    let at = mount.destination.as_str();
    ENGINES_FILES.contains(&at)
        || ENGINES_FOLDERS.contains(&at)
            && Path::new(&mount.source).file_name() == Path::new(at).file_name()
}

/// Its writable binds, but for an engine's own.
pub(super) fn volumes(spec: &Spec) -> impl Iterator<Item = &Mount> {
    spec.mounts
        .iter()
        .filter(|it| is_writable(it) && !is_engines(it))
}

/// Call it before the workload runs, so that no link which it leaves there passes for the operator's.
pub(super) fn mark_workspace(record: &Record) -> Result<()> {
    let is_workspace = |it: &&Mount| record.options.workspace.as_ref() == Some(&it.destination);
    let sources = volumes(record.spec()).filter(is_workspace);
    // Only `trusted` or the operator's word gives it a system folder, whose mark would cover the whole host.
    let mut sources = sources
        .map(|it| Path::new(&it.source))
        .filter(|it| !system_folders::is_systems(it));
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

/// The host's mounts, which are read only once they are needed.
#[derive(Default)]
pub(super) struct Mounts(OnceCell<Vec<Entry>>);

impl Mounts {
    fn table(&self) -> Result<&[Entry]> {
        if self.0.get().is_none() {
            let _ = self.0.set(mount_table::read("self")?);
        }
        Ok(self.0.get().map_or(&[], Vec::as_slice))
    }

    /// `None` if the source can't be opened, which is for the mount to report.
    pub fn examine(&self, mount: &Mount) -> Result<Option<Bind>> {
        let source = PathBuf::from(&mount.source);
        let Ok(file) = open_source(None, &source, false) else {
            return Ok(None);
        };
        let (table, real) = (self.table()?, std::fs::read_link(fd::path(&file))?);
        let holder = mount_table::holding(table, &file)?;
        let (names, own) = locate(table, holder, &real).unzip();
        let is_data = matches!(
            fd::kind(&file)?,
            FileType::Directory | FileType::RegularFile
        ) && !is_whole_node(&real);
        let mut places = Vec::new();
        if is_data {
            let is_open = |it: &Entry| !it.options.iter().any(|option| option == "ro");
            places.extend(own.filter(|_| holder.is_none_or(is_open)));
            let beneath = table.iter().filter(|it| {
                mount.has_option("rbind")
                    && it.point != real
                    && it.point.starts_with(&real)
                    && is_open(it)
            });
            places.extend(beneath.filter_map(|it| Some(locate(table, Some(it), &it.point)?.1)));
        }
        Ok(Some(Bind {
            source,
            destination: mount.destination.clone(),
            names: names.unwrap_or_default(),
            places,
        }))
    }

    /// Whether `path` may have anything in common with `bind`, going by its text. To examine a path on any other
    /// filesystem could hang on its dead server.
    pub fn may_meet(&self, path: &Path, bind: &Bind) -> Result<bool> {
        let table = self.table()?;
        let device = |path: &Path| {
            let above = table.iter().filter(|it| path.starts_with(&it.point));
            above
                .max_by_key(|it| it.point.as_os_str().len())
                .map(|it| &it.device)
        };
        let meets = |name: &PathBuf| {
            name.starts_with(path) || path.starts_with(name) || device(name) == device(path)
        };
        Ok(bind.names.iter().any(meets))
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
    let others = views
        .map(|(name, _)| name)
        .filter(|it| it != real && identity(it) == Some(own));
    let names = Vec::from_iter(others.chain([real.into()]));
    let folders =
        std::collections::BTreeSet::from_iter(names.iter().flat_map(|it| it.ancestors().skip(1)));
    let above = Vec::from_iter(folders.into_iter().filter_map(identity));
    Some((names, Place { own, above }))
}

fn identity(path: &Path) -> Option<Identity> {
    let flags = AtFlags::STATX_DONT_SYNC | AtFlags::NO_AUTOMOUNT | AtFlags::SYMLINK_NOFOLLOW;
    let stat = rustix::fs::statx(CWD, path, flags, StatxFlags::INO).ok()?;
    Some((
        rustix::fs::makedev(stat.stx_dev_major, stat.stx_dev_minor),
        stat.stx_ino,
    ))
}
