//! Looks at the host paths that a confined bundle names, for the policy to judge.

use std::collections::BTreeMap;
use std::fs;
use std::os::fd::OwnedFd;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags, Stat};
use rustix::io::Errno;

use crate::store::RunOptions;
use base::error::{Context, Result, ensure};
use base::fd;
use bundle::Spec;
use policy::{DeviceId, HostFile, Rules};

/// A file on one of these is as good as the usual mount of it, wherever it is mounted.
const KERNEL_FILESYSTEMS: [(i64, &str); 9] = [
    (libc::PROC_SUPER_MAGIC, "/proc"),
    (libc::NSFS_MAGIC, "/proc"),
    (libc::SYSFS_MAGIC, "/sys"),
    (libc::CGROUP_SUPER_MAGIC, "/sys"),
    (libc::CGROUP2_SUPER_MAGIC, "/sys"),
    (libc::DEBUGFS_MAGIC, "/sys"),
    (libc::TRACEFS_MAGIC, "/sys"),
    (libc::BPF_FS_MAGIC, "/sys"),
    (libc::DEVPTS_SUPER_MAGIC, "/dev"),
];

type Identity = (u64, u64);

/// What a path is to the container.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    /// Only compared with.
    Named,
    Root,
    Bind,
}

/// The host's guarded paths and Stockade's own, as far as they exist.
#[derive(Default)]
struct Guarded {
    files: BTreeMap<PathBuf, HostFile>,
    /// Their real paths and the folders above those, by inode: a bind on the host gives them more names.
    landmarks: BTreeMap<PathBuf, Identity>,
}

impl Guarded {
    fn survey(own_files: &[PathBuf]) -> Self {
        let mut guarded = Self::default();
        let own_files = own_files.iter().map(PathBuf::as_path);
        for path in own_files.chain(policy::guarded_paths().map(|it| it as &Path)) {
            if let Ok(Some((file, identity))) = examine(path, Role::Named) {
                guarded.landmarks.insert(file.real.clone(), identity);
                guarded.mark_folders_above(&file.real);
                guarded.files.insert(path.into(), file);
            }
        }
        guarded
    }

    fn mark_folders_above(&mut self, real: &Path) {
        for folder in real.ancestors().skip(1) {
            if !self.landmarks.contains_key(folder)
                && let Ok(stat) = rustix::fs::stat(folder)
            {
                self.landmarks.insert(folder.into(), identity_of(&stat));
            }
        }
    }
}

pub(super) fn files(
    spec: &Spec,
    options: &RunOptions,
    tables: &[&Rules],
    own_files: &[PathBuf],
) -> Result<BTreeMap<PathBuf, HostFile>> {
    let Guarded {
        mut files,
        landmarks,
    } = Guarded::survey(own_files);
    let lists = tables.iter().flat_map(|it| {
        [
            &it.allowed_devices,
            &it.allowed_host_paths,
            &it.owned_host_paths,
        ]
    });
    for path in lists.flatten() {
        // A raised tier's grants go by their real paths.
        if let Some(file) = file(path)? {
            files.insert(file.real.clone(), file.clone());
            files.insert(path.clone(), file);
        }
    }
    let binds = spec.mounts.iter().filter(|mount| mount.is_bind());
    let binds = binds.map(|mount| (Path::new(&mount.source), Role::Bind));
    let roots = [&spec.root.path].into_iter().chain(&options.beneath);
    // A path that is both is judged as a bind, of which more is asked.
    for (path, role) in roots.map(|it| (&**it, Role::Root)).chain(binds) {
        let Some((mut file, identity)) = examine(path, role)? else {
            // It could come to exist before it is mounted, and lead anywhere.
            ensure!(
                options.builds_root && path == spec.root.path,
                "open {}: no such file or directory",
                path.display()
            );
            continue;
        };
        if file.real != path && !tables.is_empty() {
            file.planted_link = planted_link(path, &file.real);
        }
        let same = landmarks.iter().filter(|(_, known)| **known == identity);
        file.aliases.extend(same.map(|(name, _)| name.clone()));
        files.insert(path.into(), file);
    }
    for home in spec.mounts.iter().filter_map(policy::home_in) {
        if let Ok(Some(file)) = file(&home) {
            files.insert(home, file);
        }
    }
    Ok(files)
}

/// Why `path`, which has led to `real`, may have got there through a workload's link.
fn planted_link(path: &Path, real: &Path) -> Option<String> {
    match fd::real_path(path, fd::Links::Roots) {
        Ok(again) => (again != real).then(|| "a link on its way keeps changing".into()),
        Err(error) => Some(error.to_string()),
    }
}

pub(super) fn file(path: &Path) -> Result<Option<HostFile>> {
    Ok(examine(path, Role::Named)?.map(|(file, _)| file))
}

fn identity_of(stat: &Stat) -> Identity {
    (stat.st_dev, stat.st_ino)
}

/// A handle to what `path` leads to, and the path that leads there with no link.
fn locate(path: &Path) -> Result<Option<(OwnedFd, PathBuf)>> {
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    let open = |resolve| rustix::fs::openat2(CWD, path, flags, Mode::empty(), resolve);
    let is_plain = path.is_absolute() && path.components().all(|it| it != Component::ParentDir);
    // Most paths are their own answer, and asking `/proc` is slow.
    let (opened, is_real) = match open(ResolveFlags::NO_SYMLINKS) {
        Err(Errno::LOOP) => (open(ResolveFlags::empty()), false),
        opened => (opened, is_plain),
    };
    let handle = match opened {
        Err(Errno::NOENT) => return Ok(None),
        handle => handle?,
    };
    let real = match is_real {
        true => path.components().collect(),
        false => fs::read_link(fd::path(&handle))?,
    };
    Ok(Some((handle, real)))
}

fn examine(path: &Path, role: Role) -> Result<Option<(HostFile, Identity)>> {
    let examine = || -> Result<_> {
        let Some((handle, real)) = locate(path)? else {
            return Ok(None);
        };
        let stat = rustix::fs::fstat(&handle)?;
        let filesystem = (role != Role::Named).then(|| rustix::fs::fstatfs(&handle));
        let magic = filesystem.transpose()?.map(|it| it.f_type);
        let kernel = KERNEL_FILESYSTEMS.iter().filter(|it| Some(it.0) == magic);
        let kind = FileType::from_raw_mode(stat.st_mode);
        let (major, minor) = (
            rustix::fs::major(stat.st_rdev),
            rustix::fs::minor(stat.st_rdev),
        );
        let holds_socket = |name| {
            let entry = rustix::fs::statat(&handle, name, AtFlags::SYMLINK_NOFOLLOW);
            entry.is_ok_and(|entry| FileType::from_raw_mode(entry.st_mode).is_socket())
        };
        let file = HostFile {
            real,
            aliases: kernel.map(|(_, usual)| usual.into()).collect(),
            device: match kind {
                FileType::CharacterDevice => Some(DeviceId::Character(major, minor)),
                FileType::BlockDevice => Some(DeviceId::Block(major, minor)),
                _ => None,
            },
            is_socket: kind.is_socket(),
            owner: (stat.st_uid, stat.st_gid),
            holds_engine_socket: role == Role::Bind
                && kind.is_dir()
                && policy::engine_socket_names().any(holds_socket),
            ..HostFile::default()
        };
        Ok(Some((file, identity_of(&stat))))
    };
    examine().with_context(|| format!("examine {}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guarded_path_is_known_by_its_real_name_however_it_is_reached() {
        let folder = tempfile::tempdir().unwrap();
        let at = |name: &str| folder.path().join(name);
        fs::create_dir_all(at("real/inner")).unwrap();
        std::os::unix::fs::symlink("real", at("link")).unwrap();
        let names = [
            "",
            "gone",
            "gone/inner",
            "gone-too",
            "link/",
            "link/inner",
            "real",
            "real/inner",
            "real/..",
        ];
        let Guarded { files, landmarks } =
            Guarded::survey(&[&names.map(at)[..], &[PathBuf::new()]].concat());
        for path in names.map(at) {
            let real = path.canonicalize().ok();
            let found = files.get(&path).map(|it| &it.real);
            assert_eq!(found, real.as_ref(), "{path:?}");
            for name in real.iter().flat_map(|it| it.ancestors()) {
                let stat = rustix::fs::stat(name).unwrap();
                assert_eq!(landmarks[name], identity_of(&stat));
            }
        }
    }
}
