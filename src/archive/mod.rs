//! Tar archives: packing a folder, and unpacking one that is taken to be hostile.

mod unpack;

use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags};
use std::ffi::OsStr;
use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

pub use unpack::{Kind, Unpacker};

use crate::error::{Context, Result, ensure};

/// Writes the folders, files and links in `folder`, with names from there. It follows no link, even one that
/// appears meanwhile.
pub fn pack(folder: File, out: impl Write) -> Result<()> {
    let mut archive = tar::Builder::new(out);
    add_all(&mut archive, &folder, Path::new(""))?;
    Ok(archive.into_inner()?.flush()?)
}

fn add_all(archive: &mut tar::Builder<impl Write>, folder: &File, prefix: &Path) -> Result<()> {
    ensure!(
        prefix.components().count() < unpack::DEEPEST,
        "{prefix:?} lies too deep"
    );
    for entry in Dir::read_from(folder)? {
        let name = OsStr::from_bytes(entry?.file_name().to_bytes()).to_owned();
        if name == "." || name == ".." {
            continue;
        }
        let path = prefix.join(&name);
        if let Some(inner) =
            add(archive, folder, &name, &path).with_context(|| format!("copy {path:?}"))?
        {
            add_all(archive, &inner, &path)?;
        }
    }
    Ok(())
}

/// Returns it open if it is a folder.
fn add(
    archive: &mut tar::Builder<impl Write>,
    folder: &File,
    name: &OsStr,
    path: &Path,
) -> Result<Option<File>> {
    let (mut header, found) = (
        tar::Header::new_gnu(),
        rustix::fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW)?,
    );
    match FileType::from_raw_mode(found.st_mode) {
        FileType::Directory | FileType::RegularFile => {}
        FileType::Symlink => {
            let target = rustix::fs::readlinkat(folder, name, Vec::new())?;
            header.set_entry_type(tar::EntryType::Symlink);
            header.set_size(0);
            header.set_mode(0o777);
            header.set_uid(0);
            header.set_gid(0);
            header.set_mtime(found.st_mtime.try_into().unwrap_or(0));
            archive.append_link(&mut header, path, OsStr::from_bytes(target.as_bytes()))?;
            return Ok(None);
        }
        _ => return Ok(None),
    }
    let flags =
        OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::openat(folder, name, flags, Mode::empty())?);
    let found = file.metadata()?;
    ensure!(
        found.is_dir() || found.is_file(),
        "it has changed meanwhile"
    );
    header.set_metadata(&found);
    let mut content = (&file).take(if found.is_dir() { 0 } else { found.len() });
    archive.append_data(&mut header, path, &mut content)?;
    ensure!(content.limit() == 0, "it has shrunk meanwhile");
    Ok(Some(file).filter(|_| found.is_dir()))
}
