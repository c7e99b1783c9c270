//! `put`, `get` and `ls`, on the host. Inside, the sandbox's own user does the reading and the writing.
//!
//! Any thread may call these. Each entry that a copy leaves out is a warning, and the copy then fails.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use crate::Sandbox;
use base::error::{Context, Error, Result, bail, ensure, unless};
use base::input::{self, MIB};
use base::process::Postponed;
use base::{fd, log};
use files::archive::copy::{CHUNK, Sender, Source, Target, host, stream, widen};
use runtime::backend::protocol::{Files, Listed, Reply, Request, Session};

impl Sandbox {
    pub fn put(&self, source: &Path, path: OsString) -> Result<()> {
        let opened = fd::open_input(source, fd::Links::Systems);
        let mut file = opened.with_context(|| format!("open {source:?}"))?;
        let found = file.metadata()?;
        let content = match found.is_dir() || found.is_file() {
            true => Source::Named(file),
            false => Source::Stream(&mut file),
        };
        let name = name_of(source);
        self.send(content, source, Files::Put { path, name })
    }

    /// If `input` fails, the old file stays.
    pub fn put_from(&self, input: &mut dyn Read, path: OsString) -> Result<()> {
        let order = Files::Put { path, name: None };
        self.send(Source::Stream(input), "-".as_ref(), order)
    }

    fn send(&self, content: Source, source: &Path, order: Files) -> Result<()> {
        let (input, pipe) = io::pipe()?;
        widen(&pipe);
        let request = Request::Files(self.actor(), order);
        let session = self.begin(&request, [Some(input.into()), None, None])?;
        let mut skips = Skips::default();
        let sent = {
            let sink = &mut stream::Writer(BufWriter::with_capacity(CHUNK, pipe));
            Sender::new(sink, &mut |it| skips.add(it)).send(content)
        };
        let written = self.hear_end(&session, &mut skips);
        // If the sandbox stopped reading, it says why.
        unless(&[libc::EPIPE], sent).with_context(|| format!("read {source:?}"))?;
        written.and_then(|()| skips.ensure_none())
    }

    /// With `heeds_signals`, a signal that would end this process waits until the copy has stopped and has removed
    /// the file that is half written.
    pub fn get(
        &self,
        path: OsString,
        target: &Path,
        only_file: bool,
        heeds_signals: bool,
    ) -> Result<()> {
        let (session, pipe) = self.fetch(Files::Get(path.clone()))?;
        let is_folder = self.hear_kind(&session, &path, only_file)?;
        let target = Target::new(target, name_of(path.as_ref()));
        let mut skips = Skips::default();
        let is_whole = {
            let signals = heeds_signals.then(Postponed::begin).transpose()?;
            let writing = format!("write {:?}", target.path());
            let stop = signals.as_ref().map(AsFd::as_fd);
            host::receive(pipe, target, is_folder, stop, &mut |it| skips.add(it))
                .context(writing)?
        };
        self.hear_end(&session, &mut skips)?;
        ensure!(is_whole, "read {path:?}: the copy was cut short");
        skips.ensure_none()
    }

    /// Writes a file's bytes, or a folder as a tar archive. A reader that leaves early is no failure.
    pub fn get_into(&self, path: OsString, output: &mut impl Write, only_file: bool) -> Result<()> {
        let (session, pipe) = self.fetch(Files::Read(path.clone()))?;
        self.hear_kind(&session, &path, only_file)?;
        let copied = io::copy(&mut BufReader::with_capacity(CHUNK, pipe), output);
        let Some(_) = unless(&[libc::EPIPE], copied).context("write the output")? else {
            return Ok(());
        };
        let mut skips = Skips::default();
        self.hear_end(&session, &mut skips)?;
        skips.ensure_none()
    }

    /// Returns whether a folder is on its way.
    fn hear_kind(&self, session: &Session, path: &OsString, only_file: bool) -> Result<bool> {
        let Reply::Sending { is_folder } = self.hear(session)? else {
            bail!("the sandbox sent no file")
        };
        if only_file && is_folder {
            return Err(rustix::io::Errno::ISDIR).with_context(|| format!("read {path:?}"));
        }
        Ok(is_folder)
    }

    fn hear_end(&self, session: &Session, skips: &mut Skips) -> Result<()> {
        while let Reply::Skipped(entry) = self.hear(session)? {
            skips.add(entry.distrust());
        }
        Ok(())
    }

    pub fn list(&self, path: OsString) -> Result<Vec<Listed>> {
        let (channel, stream) = self.fetch(Files::List(path))?;
        let bytes = input::read_bytes(stream, 64 * MIB).context("read the sandbox's list")?;
        self.hear(&channel)?;
        let listed = serde_json::from_slice(&bytes).ok();
        listed.context("the sandbox's list is malformed")
    }

    fn fetch(&self, order: Files) -> Result<(Session, File)> {
        let (pipe, output) = io::pipe()?;
        widen(&pipe);
        let request = Request::Files(self.actor(), order);
        let session = self.begin(&request, [None, Some(output.into()), None])?;
        Ok((session, OwnedFd::from(pipe).into()))
    }
}

/// As for `cp`, one that ends in `/.` has none, and stands for what it holds.
fn name_of(path: &Path) -> Option<OsString> {
    let means_contents = path.as_os_str().as_encoded_bytes().ends_with(b"/.");
    path.file_name().filter(|_| !means_contents).map(Into::into)
}

/// What a copy has left out, at either end.
#[derive(Default)]
struct Skips {
    count: u64,
    first: Option<Error>,
}

impl Skips {
    fn add(&mut self, entry: Error) {
        log::warn(format_args!("skipped {entry}"));
        self.count += 1;
        self.first.get_or_insert(entry);
    }

    /// The error has the first entry's cause, so that a caller gets an errno.
    fn ensure_none(self) -> Result<()> {
        let first = self.first.map_or(Ok(()), Err);
        first.with_context(|| format!("all was copied but {}, starting with", self.count))
    }
}
