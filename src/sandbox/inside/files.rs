//! `put`, `get` and `ls`, as the sandbox's user.

use std::ffi::OsString;
use std::fs::{self, File, Permissions};
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use crate::error::{Context, Result, ensure, unless};
use crate::link::Channel;
use crate::sandbox::protocol::{Listed, Reply, Shape};
use crate::{archive, input};

const BUFFER: usize = 64 << 10;

pub fn put(
    path: &Path,
    name: Option<OsString>,
    shape: Shape,
    [input, ..]: [OwnedFd; 3],
) -> Result<Reply> {
    let is_into = path.is_dir() || path.as_os_str().as_encoded_bytes().ends_with(b"/");
    let path = name
        .filter(|_| is_into)
        .map_or(path.into(), |name| path.join(name));
    let mut input = BufReader::with_capacity(BUFFER, File::from(input));
    let mut write = || -> Result<()> {
        path.parent()
            .filter(|it| !it.exists())
            .map_or(Ok(()), fs::create_dir_all)?;
        let Shape::File(mode) = shape else {
            fs::create_dir_all(&path)?;
            // The crate's own error hides the system's behind it.
            let cause = |error: io::Error| {
                std::iter::successors(Some(&error as &dyn std::error::Error), |it| it.source())
                    .map(ToString::to_string)
                    .collect::<Vec<_>>()
                    .join(": ")
            };
            return tar::Archive::new(&mut input)
                .unpack(&path)
                .map_err(|error| crate::error::Error::new(cause(error)));
        };
        put_file(&mut input, &path, mode)
    };
    write()
        .with_context(|| format!("write {path:?}"))
        .map(|()| Reply::Done)
}

/// A file that can't be replaced by an equal one is written in place, and any other only once it is whole.
fn put_file(input: &mut dyn Read, path: &Path, mode: Option<u32>) -> Result<()> {
    let mut options = File::options();
    options.write(true).custom_flags(libc::O_NONBLOCK);
    let old = unless(&[libc::ENOENT], options.open(path))?
        .map(|it| it.metadata())
        .transpose()?;
    ensure!(
        old.as_ref().is_none_or(|it| it.is_file()),
        "it is not a regular file"
    );
    let name = path.with_file_name(format!(".stockade-put-{}", std::process::id()));
    let is_equal = |draft: &File| match (draft.metadata(), path.symlink_metadata()) {
        (Ok(new), Ok(old)) => {
            old.is_file()
                && (old.dev(), old.uid(), old.gid(), old.nlink())
                    == (new.dev(), new.uid(), new.gid(), 1)
        }
        (_, old) => old.is_err(),
    };
    let mut fill = |mut file: &File, mode: Option<u32>| -> Result<()> {
        copy(input, &mut file)?;
        // Only now, since in a workspace it may be the very file that the host is reading.
        file.set_len(file.stream_position()?)?;
        Ok(mode.map_or(Ok(()), |mode| {
            file.set_permissions(Permissions::from_mode(mode & 0o777))
        })?)
    };
    let draft = File::create_new(&name).ok();
    let written = match draft.as_ref().filter(|it| is_equal(it)) {
        Some(draft) => fill(draft, mode.or(old.map(|it| it.mode())))
            .and_then(|()| Ok(fs::rename(&name, path)?)),
        None => options
            .create(true)
            .open(path)
            .map_err(Into::into)
            .and_then(|it| fill(&it, mode)),
    };
    draft
        .map_or(Ok(None), |_| {
            unless(&[libc::ENOENT], fs::remove_file(&name))
        })
        .and(written)
}

pub fn get(path: &Path, channel: &Channel, [_, output, _]: [OwnedFd; 3]) -> Result<Reply> {
    let mut output = BufWriter::with_capacity(BUFFER, File::from(output));
    let mut read = || -> Result<()> {
        let mut file = File::options()
            .read(true)
            .custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY)
            .open(path)?;
        let found = file.metadata()?;
        ensure!(
            found.is_dir() || found.is_file(),
            "it is neither a file nor a folder"
        );
        channel.send(&Reply::Sending(if found.is_dir() {
            Shape::Folder
        } else {
            Shape::File(Some(found.permissions().mode()))
        }))?;
        if found.is_dir() {
            return archive::pack(file, &mut output);
        }
        copy(&mut file, &mut output)
    };
    read()
        .with_context(|| format!("read {path:?}"))
        .map(|()| Reply::Done)
}

pub fn list(path: &Path, [_, output, _]: [OwnedFd; 3]) -> Result<Reply> {
    let mut paths = input::list(path).with_context(|| format!("list {path:?}"))?;
    paths.sort();
    // One may be gone by now.
    let describe = |path: &Path| {
        let found = path.symlink_metadata().ok()?;
        let kinds = [
            (found.is_file(), "file"),
            (found.is_dir(), "folder"),
            (found.is_symlink(), "link"),
        ];
        let kind = kinds
            .iter()
            .find(|it| it.0)
            .map_or("other", |it| it.1)
            .into();
        Some(Listed {
            name: path.file_name()?.to_string_lossy().into(),
            kind,
            size: found.len(),
        })
    };
    File::from(output).write_all(&serde_json::to_vec(&Vec::from_iter(
        paths.iter().filter_map(|it| describe(it)),
    ))?)?;
    Ok(Reply::Done)
}

/// `dyn` keeps the library from splicing, which under gVisor loses part of what goes from a pipe to a file.
fn copy(from: &mut dyn Read, to: &mut dyn Write) -> Result<()> {
    let mut to = BufWriter::with_capacity(BUFFER, to);
    Ok(io::copy(from, &mut to).and_then(|_| to.flush())?)
}
