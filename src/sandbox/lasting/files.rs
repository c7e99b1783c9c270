//! `put`, `get` and `ls`, on the host. Inside, the sandbox's own user does the reading and the writing.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, ErrorKind, Read};
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use rustix::pipe::{PipeFlags, pipe_with};

use super::client::{self, Sandbox};
use crate::protocol::{Errand, Listed, Reply, Shape};
use base::error::{Context, Result, bail, ensure, unless};
use base::input::{self, MIB};
use base::link::Channel;
use base::process::Postponed;
use base::{fd, log, poll, text};
use files::archive::copy::{CHUNK, Receiver, Sender, Side, Sink, Source, plain, stream};

impl Sandbox {
    /// With no `source` it is standard input.
    pub fn put(&self, source: Option<&Path>, path: OsString) -> Result<()> {
        let open = |it: &Path| {
            fd::open_input(it, fd::Links::Systems).with_context(|| format!("open {it:?}"))
        };
        let file = source.map_or_else(
            || Ok(io::stdin().as_fd().try_clone_to_owned()?.into()),
            open,
        )?;
        let found = file.metadata()?;
        let (shape, content) = match source {
            _ if found.is_dir() => (Shape::Folder, Source::Named(file)),
            Some(_) if found.is_file() => (
                Shape::File(Some(found.permissions().mode())),
                Source::Named(file),
            ),
            _ => (Shape::File(None), Source::Stream(file)),
        };
        let (name, is_plain) = (source.and_then(name_of), !self.description.streams_copies);
        let errand = match is_plain {
            true => Errand::Put { path, name, shape },
            false => Errand::CopyIn { path, name },
        };
        let _reservation = self.reserve();
        let (input, pipe) = pipe_with(PipeFlags::CLOEXEC)?;
        let channel = client::begin(&self.home, &self.order(errand), [Some(input), None, None])?;
        let mut skips = Skips::default();
        let sent = {
            let pipe = BufWriter::with_capacity(CHUNK, File::from(pipe));
            let sink: &mut dyn Sink = match is_plain {
                true => &mut plain::Writer::new(pipe),
                false => &mut stream::Writer(pipe),
            };
            let skipped = &mut |it: String| skips.add(&it);
            let mut sender = Sender::new(sink, skipped);
            // The init that takes that form can't replace a file with one.
            sender.keeps_hard_links = !is_plain;
            sender.send(content)
        };
        let written = self.hear_end(&channel, &mut skips);
        // If the sandbox stopped reading, it says why.
        unless(&[libc::EPIPE], sent)
            .with_context(|| format!("read {:?}", source.unwrap_or("-".as_ref())))?;
        written.and_then(|()| skips.ensure_none())
    }

    /// With no `target` it goes to standard output, a folder as a tar archive.
    pub fn get(&self, path: OsString, target: Option<&Path>, only_file: bool) -> Result<()> {
        let is_plain = target.is_none() || !self.description.streams_copies;
        let errand = if is_plain {
            Errand::Get
        } else {
            Errand::CopyOut
        };
        let (channel, mut pipe) = self.fetch(errand(path.clone()))?;
        let Reply::Sending(shape) = self.hear(&channel)? else {
            bail!("the sandbox sent no file")
        };
        ensure!(
            !only_file || matches!(shape, Shape::File(_)),
            "read {path:?}: is a directory"
        );
        let mut skips = Skips::default();
        let Some(target) = target else {
            let output = &mut File::from(io::stdout().as_fd().try_clone_to_owned()?);
            match io::copy(&mut pipe, output) {
                Err(error) if error.kind() == ErrorKind::BrokenPipe => return Ok(()),
                copied => copied.context("write to standard output")?,
            };
            self.hear_end(&channel, &mut skips)?;
            return skips.ensure_none();
        };
        let is_whole = {
            let signals = Postponed::begin()?;
            let input = &mut BufReader::with_capacity(CHUNK, Interruptible(pipe, &signals));
            let skipped = &mut |it: String| skips.add(&it);
            let receiver = &mut Receiver::new(target, name_of(path.as_ref()), Side::Host, skipped);
            let failed = format!("write {:?}", receiver.target());
            match shape {
                _ if !is_plain => stream::read(input, receiver).context(failed)?,
                Shape::Folder => plain::read_folder(input, receiver)
                    .context(failed)
                    .map(|()| true)?,
                Shape::File(mode) => {
                    let ensure_whole = || self.hear(&channel).map(drop);
                    return plain::read_file(input, mode, ensure_whole, receiver).context(failed);
                }
            }
        };
        self.hear_end(&channel, &mut skips)?;
        ensure!(is_whole, "read {path:?}: the copy was cut short");
        skips.ensure_none()
    }

    fn hear_end(&self, channel: &Channel, skips: &mut Skips) -> Result<()> {
        while let Reply::Skipped(entry) = self.hear(channel)? {
            skips.add(&entry);
        }
        Ok(())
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

/// What a copy has left out, at either end.
#[derive(Default)]
struct Skips {
    count: u64,
    first: Option<String>,
}

impl Skips {
    fn add(&mut self, entry: &str) {
        let entry = text::from_guest(entry);
        log::error(format_args!("skipped {entry}"));
        self.count += 1;
        self.first.get_or_insert(entry);
    }

    /// The error ends with a cause, from which the SDK takes its errno.
    fn ensure_none(self) -> Result<()> {
        match self.first {
            None => Ok(()),
            Some(first) => bail!("all was copied but {}, starting with {first}", self.count),
        }
    }
}

/// Fails once a signal waits, so that a file that is half written is removed before the signal acts.
struct Interruptible<'a>(File, &'a Postponed);

impl Read for Interruptible<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let watched = [self.1.as_fd(), self.0.as_fd()].map(poll::input);
        match poll::ready(watched, None).map_err(io::Error::other)?[0] {
            true => Err(io::Error::other("it was interrupted")),
            false => self.0.read(buffer),
        }
    }
}
