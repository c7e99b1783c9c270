//! `put`, `get` and `ls`, on the host. Inside, the sandbox's own user does the reading and the writing.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, ErrorKind, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use crate::Sandbox;
use base::error::{Context, Result, bail, ensure, unless};
use base::input::{self, MIB};
use base::process::Postponed;
use base::{fd, log, poll, text};
use files::archive::copy::{CHUNK, Receiver, Sender, Side, Source, stream};
use runtime::backend::protocol::{Files, Listed, Reply, Request, Session};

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
        let content = match found.is_dir() || found.is_file() && source.is_some() {
            true => Source::Named(file),
            false => Source::Stream(file),
        };
        let name = source.and_then(name_of);
        let (input, pipe) = io::pipe()?;
        let request = Request::Files(self.actor(), Files::Put { path, name });
        let channel = self.begin(&request, [Some(input.into()), None, None])?;
        let mut skips = Skips::default();
        let sent = {
            let sink = &mut stream::Writer(BufWriter::with_capacity(CHUNK, pipe));
            Sender::new(sink, &mut |it: String| skips.add(&it)).send(content)
        };
        let written = self.hear_end(&channel, &mut skips);
        // If the sandbox stopped reading, it says why.
        unless(&[libc::EPIPE], sent)
            .with_context(|| format!("read {:?}", source.unwrap_or("-".as_ref())))?;
        written.and_then(|()| skips.ensure_none())
    }

    /// With no `target` it goes to standard output, a folder as a tar archive.
    pub fn get(&self, path: OsString, target: Option<&Path>, only_file: bool) -> Result<()> {
        let order = if target.is_none() {
            Files::Read
        } else {
            Files::Get
        };
        let (channel, mut pipe) = self.fetch(order(path.clone()))?;
        let Reply::Sending { is_folder } = self.hear(&channel)? else {
            bail!("the sandbox sent no file")
        };
        if only_file && is_folder {
            return Err(rustix::io::Errno::ISDIR).with_context(|| format!("read {path:?}"));
        }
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
            stream::read(input, receiver).context(failed)?
        };
        self.hear_end(&channel, &mut skips)?;
        ensure!(is_whole, "read {path:?}: the copy was cut short");
        skips.ensure_none()
    }

    fn hear_end(&self, channel: &Session, skips: &mut Skips) -> Result<()> {
        while let Reply::Skipped(entry) = self.hear(channel)? {
            skips.add(&entry.distrust().to_string());
        }
        Ok(())
    }

    pub fn list(&self, path: OsString) -> Result<Vec<Listed>> {
        let (channel, stream) = self.fetch(Files::List(path))?;
        let bytes = input::read_bytes(stream, 64 * MIB).context("read the sandbox's list")?;
        self.hear(&channel)?;
        serde_json::from_slice(&bytes)
            .ok()
            .context("the sandbox's list is malformed")
    }

    fn fetch(&self, order: Files) -> Result<(Session, File)> {
        let (pipe, output) = io::pipe()?;
        let session = self.begin(
            &Request::Files(self.actor(), order),
            [None, Some(output.into()), None],
        )?;
        Ok((session, OwnedFd::from(pipe).into()))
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
