//! Changes an operator's file in one step, and keeps a copy of what it was.

use std::fs::{self, File, Metadata, OpenOptions};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use base::error::{Context, Result, ensure, unless};
use base::fd;
use base::input::{self, MIB};

#[derive(Debug, PartialEq, Eq)]
pub enum Written {
    Unchanged,
    Created,
    Replaced { backup: PathBuf },
}

/// Gives the file's text to `merge` and stores the result. A missing file reads as empty.
///
/// CRLF line ends are kept. A byte-order mark is dropped when the file is written.
pub fn update(path: &Path, merge: impl FnOnce(&str) -> Result<String>) -> Result<Written> {
    let path = follow_links(path)?;
    let shown = path.display();
    let not_a_file = || format!("{shown} is not a file");
    let folder = path.parent().with_context(not_a_file)?;
    let lock = lock(folder).with_context(|| format!("open the folder {}", folder.display()))?;
    let old = read(&path).with_context(|| format!("read {shown}"))?;

    let raw = old.as_ref().map_or("", |(text, _)| text);
    let text = raw.replace("\r\n", "\n");
    let mut merged = merge(&text).context(&shown)?;
    if merged == text {
        return Ok(Written::Unchanged);
    }
    if raw.contains("\r\n") {
        merged = merged.replace('\n', "\r\n");
    }

    let like = old.as_ref().map(|(_, metadata)| metadata);
    let staged = with_suffix(&path, ".stockade-new");
    let outcome = stage(&staged, &merged, like).and_then(|()| {
        let backup = like.map(|_| back_up(&path)).transpose()?;
        fs::rename(&staged, &path)?;
        lock.sync_all()?;
        Ok(backup.map_or(Written::Created, |backup| Written::Replaced { backup }))
    });
    if outcome.is_err() {
        // The first error is the one to report, and it may be that this file was never made.
        let _ = fs::remove_file(&staged);
    }
    outcome.with_context(|| format!("write {shown}"))
}

/// A symlink stays one: its target is what gets replaced.
fn follow_links(path: &Path) -> Result<PathBuf> {
    let failed = || format!("resolve {}", path.display());
    let real = fd::real_path_to_be(path, fd::Links::Roots).with_context(failed)?;
    ensure!(!real.is_symlink(), "{}: the link leads nowhere", failed());
    Ok(real)
}

/// Makes the folder if need be, and keeps a second `setup` out of it.
fn lock(folder: &Path) -> Result<File> {
    fs::create_dir_all(folder)?;
    let handle = File::open(folder)?;
    rustix::fs::flock(&handle, rustix::fs::FlockOperation::LockExclusive)?;
    Ok(handle)
}

fn read(path: &Path) -> Result<Option<(String, Metadata)>> {
    let Some(metadata) = unless(&[libc::ENOENT], fs::metadata(path))? else {
        return Ok(None);
    };
    ensure!(metadata.is_file(), "it is not a regular file");
    let text = input::read_text(File::open(path)?, 16 * MIB)?;
    Ok(Some((text, metadata)))
}

/// The text may hold a registry's password, so nobody else can read it before it has its mode.
fn stage(path: &Path, text: &str, like: Option<&Metadata>) -> Result<()> {
    unless(&[libc::ENOENT], fs::remove_file(path))?;
    let mut options = OpenOptions::new();
    options.write(true).create_new(true).mode(0o600);
    let mut file = options.open(path)?;
    file.write_all(text.as_bytes())?;
    if let Some(like) = like {
        fchown(&file, Some(like.uid()), Some(like.gid())).context("keep the owner")?;
    }
    file.set_permissions(like.map_or(PermissionsExt::from_mode(0o644), Metadata::permissions))?;
    Ok(file.sync_all()?)
}

/// Gives the old file a second name. An earlier backup is never overwritten.
fn back_up(path: &Path) -> Result<PathBuf> {
    // CRI-O reads every file among its drop-ins, whatever it is called, so that backup goes in the folder above.
    let stem = match (path.parent(), path.file_name()) {
        (Some(folder), Some(name)) if folder.ends_with("crio.conf.d") => {
            folder.with_file_name(name)
        }
        _ => path.into(),
    };
    let mut backup = with_suffix(&stem, ".bak");
    let mut number = 0;
    loop {
        match fs::hard_link(path, &backup) {
            Ok(()) => return Ok(backup),
            Err(error) if error.kind() == ErrorKind::AlreadyExists => number += 1,
            Err(error) => return Err(error).context(format!("make {}", backup.display())),
        }
        backup = with_suffix(&stem, &format!(".bak.{number}"));
    }
}

fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn add(path: &Path, line: &str) -> Result<Written> {
        update(path, |text| {
            assert!(!text.contains(['\r', '\u{feff}']));
            Ok(text.replace(line, "") + line)
        })
    }

    fn text(path: impl AsRef<Path>) -> String {
        fs::read_to_string(path).unwrap()
    }

    #[test]
    fn each_change_leaves_a_backup_and_a_repeat_changes_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("new/config");
        assert_eq!(add(&path, "a\n").unwrap(), Written::Created);
        add(&path, "b\n").unwrap();
        add(&path, "c\n").unwrap();
        assert_eq!(add(&path, "c\n").unwrap(), Written::Unchanged);
        assert_eq!(text(&path), "a\nb\nc\n");
        assert_eq!(text(with_suffix(&path, ".bak")), "a\n");
        assert_eq!(text(with_suffix(&path, ".bak.1")), "a\nb\n");
        assert_eq!(fs::read_dir(folder.path().join("new")).unwrap().count(), 3);
    }

    #[test]
    fn a_symlink_a_private_mode_and_crlf_are_kept() {
        let folder = tempfile::tempdir().unwrap();
        let (path, link) = (folder.path().join("real"), folder.path().join("link"));
        fs::write(&path, "\u{feff}a\r\n").unwrap();
        fs::set_permissions(&path, PermissionsExt::from_mode(0o640)).unwrap();
        std::os::unix::fs::symlink("real", &link).unwrap();
        add(&link, "b\n").unwrap();
        assert!(link.is_symlink());
        assert_eq!(text(&path), "a\r\nb\r\n");
        assert_eq!(fs::metadata(&path).unwrap().mode() & 0o777, 0o640);
        assert_eq!(add(&link, "b\n").unwrap(), Written::Unchanged);
    }

    #[test]
    fn a_failed_merge_names_the_file_and_leaves_it_alone() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("config");
        fs::write(&path, "a\n").unwrap();
        let error = update(&path, |_| Err(base::error::Error::new("junk"))).unwrap_err();
        assert!(error.to_string().ends_with("/config: junk"), "{error}");
        assert_eq!(text(&path), "a\n");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }

    #[test]
    fn a_fifo_is_an_error_and_not_a_hang() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("fifo");
        rustix::fs::mkfifoat(rustix::fs::CWD, &path, rustix::fs::Mode::RWXU).unwrap();
        let error = add(&path, "a\n").unwrap_err().to_string();
        assert!(error.contains("not a regular file"), "{error}");
    }
}
