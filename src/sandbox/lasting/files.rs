//! `put`, `get` and `ls`, on the host. Inside, the sandbox's own user does the reading and the writing.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufWriter, ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use rustix::fs::{AtFlags, CWD, Mode, OFlags};
use rustix::pipe::{PipeFlags, pipe_with};

use super::client::{self, Sandbox};
use crate::archive::{self, Kind, Unpacker};
use crate::error::{Context, Result, bail, ensure, unless};
use crate::fd;
use crate::input::{self, MIB};
use crate::link::Channel;
use crate::sandbox::protocol::{Errand, Listed, Reply, Shape};

impl Sandbox {
    /// With no `source` it is standard input.
    pub fn put(&self, source: Option<&Path>, path: OsString) -> Result<()> {
        let open = |it: &Path| {
            fd::open_unlinked(it, OFlags::RDONLY, Mode::empty())
                .map(File::from)
                .with_context(|| format!("open {it:?}"))
        };
        let mut file = source.map_or_else(
            || Ok(io::stdin().as_fd().try_clone_to_owned()?.into()),
            open,
        )?;
        let found = file.metadata()?;
        let shape = if found.is_dir() {
            Shape::Folder
        } else {
            Shape::File(
                source
                    .filter(|_| found.is_file())
                    .map(|_| found.permissions().mode()),
            )
        };
        let name = source.and_then(name_of);
        let (input, pipe) = pipe_with(PipeFlags::CLOEXEC)?;
        let channel = client::begin(
            &self.home,
            &self.order(Errand::Put { path, name, shape }),
            [Some(input), None, None],
        )?;
        let sent = match shape {
            Shape::Folder => {
                archive::pack(file, BufWriter::with_capacity(64 << 10, File::from(pipe)))
            }
            _ => io::copy(&mut file, &mut File::from(pipe))
                .map(drop)
                .map_err(Into::into),
        };
        // If the sandbox stopped reading, it says why.
        unless(&[libc::EPIPE], sent)
            .and_then(|_| self.hear(&channel))
            .map(drop)
    }

    /// With no `target` it goes to standard output, a folder as a tar archive.
    pub fn get(&self, path: OsString, target: Option<&Path>, only_file: bool) -> Result<()> {
        let name = name_of(path.as_ref());
        let (channel, mut stream) = self.fetch(Errand::Get(path.clone()))?;
        let Reply::Sending(shape) = self.hear(&channel)? else {
            bail!("the sandbox sent no file")
        };
        ensure!(
            !only_file || matches!(shape, Shape::File(_)),
            "read {path:?}: is a directory"
        );
        let Some(target) = target else {
            let copied = io::copy(
                &mut stream,
                &mut File::from(io::stdout().as_fd().try_clone_to_owned()?),
            );
            return match copied {
                Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
                copied => copied
                    .context("write to standard output")
                    .and_then(|_| self.hear(&channel))
                    .map(drop),
            };
        };
        let is_whole = || self.hear(&channel).map(drop);
        let is_into = target.is_dir() || target.as_os_str().as_encoded_bytes().ends_with(b"/");
        let target = name
            .filter(|_| is_into)
            .map_or(target.into(), |name| target.join(name));
        match shape {
            Shape::File(mode) => receive_file(stream, &target, mode.unwrap_or(0o644), is_whole),
            Shape::Folder => receive_folder(stream, &target).and_then(|()| is_whole()),
        }
    }

    pub fn list(&self, path: OsString) -> Result<Vec<Listed>> {
        let (channel, stream) = self.fetch(Errand::List(path))?;
        let bytes = input::read_bytes(stream, 64 * MIB).context("read the sandbox's list")?;
        self.hear(&channel)?;
        serde_json::from_slice(&bytes)
            .ok()
            .context("the sandbox's list is malformed")
    }

    fn fetch(&self, errand: Errand) -> Result<(Channel, File)> {
        let (pipe, output) = pipe_with(PipeFlags::CLOEXEC)?;
        Ok((
            client::begin(&self.home, &self.order(errand), [None, Some(output), None])?,
            pipe.into(),
        ))
    }
}

/// As for `cp`, one that ends in `/.` has none, and stands for what it holds.
fn name_of(path: &Path) -> Option<OsString> {
    path.file_name()
        .filter(|_| !path.as_os_str().as_encoded_bytes().ends_with(b"/."))
        .map(Into::into)
}

/// It has no name until it is whole, and then replaces the target, which may be a link that a workload made.
fn receive_file(
    stream: File,
    target: &Path,
    mode: u32,
    is_whole: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let failed = || format!("write {target:?}");
    let (folder, target) = fd::beside(target).with_context(failed)?;
    let is_replaceable = target.symlink_metadata().ok().is_none_or(|it| it.is_file());
    ensure!(
        is_replaceable,
        "{}: it is a link, a folder or a device, and not a file to replace. - is standard output",
        failed()
    );
    let draft = rustix::fs::openat(
        &folder,
        ".",
        OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC,
        Mode::from(mode & 0o755),
    );
    let mut draft = File::from(draft.with_context(failed)?);
    let disk = rustix::fs::fstatvfs(&draft)?;
    let room = disk.f_bavail.saturating_mul(disk.f_frsize) / 2;
    let written = io::copy(&mut stream.take(room + 1), &mut draft).with_context(failed)?;
    ensure!(
        written <= room,
        "{}: it is larger than half of the room that is left there",
        failed()
    );
    draft.flush()?;
    is_whole()?;
    unless(&[libc::ENOENT], fs::remove_file(&target)).with_context(failed)?;
    rustix::fs::linkat(CWD, fd::path(&draft), CWD, &target, AtFlags::SYMLINK_FOLLOW)
        .with_context(failed)
}

fn receive_folder(stream: File, target: &Path) -> Result<()> {
    let receive = || -> Result<()> {
        if !target.is_dir() {
            let (_parent, through) = fd::beside(target)?;
            unless(&[libc::EEXIST], fs::create_dir(through))?;
        }
        let folder = fd::open_unlinked(target, OFlags::DIRECTORY, Mode::empty())?;
        Unpacker::new(folder, Kind::Copy)?.unpack(io::BufReader::with_capacity(64 << 10, stream))
    };
    receive().with_context(|| format!("write {target:?}"))
}
