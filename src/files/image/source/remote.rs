//! An image in a registry. Its layers are fetched side by side, while the first is already being read.

use std::fs::File;
use std::io::{self, Read, Take};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, JoinHandle};

use super::download::Download;
use super::manifests::{self, Parts};
use super::puller::Puller;
use super::reference::Reference;
use crate::archive::copy::widen;
use crate::image::progress::Progress;
use base::error::{Cause, Context, Error, Result};
use base::input::MIB;
use base::process::Child;
use base::units::show_size;
use linux::host;

const SIDE_BY_SIDE: usize = 4;

pub struct Remote {
    pub parts: Parts,
    folder: PathBuf,
    program: Option<Child>,
    shared: Arc<Shared>,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

/// What the threads work on.
struct Shared {
    puller: Puller,
    /// In the order in which they are read. A layer that recurs is here once.
    downloads: OnceLock<Vec<Download>>,
    next: AtomicUsize,
    /// How many of the layers that are wanted have not been read to their end.
    unread: AtomicUsize,
    /// Why a layer that was being read could not be fetched.
    failure: OnceLock<Error>,
}

impl Shared {
    fn downloads(&self) -> &[Download] {
        self.downloads.get().map_or(&[], Vec::as_slice)
    }

    fn fetch_in_turn(&self) {
        let next = || self.next.fetch_add(1, Ordering::Relaxed);
        while let Some(download) = self.downloads().get(next()) {
            download.fetch(&self.puller);
        }
    }

    fn feed(&self, index: usize, mut reader: io::PipeWriter) {
        match self.downloads()[index].copy_to(&mut reader) {
            // The cache is about to sync its filesystem, which would write these files out too.
            Ok(true) if self.unread.fetch_sub(1, Ordering::Relaxed) == 1 => {
                self.downloads().iter().for_each(Download::discard)
            }
            Ok(_) => {}
            Err(error) => drop(self.failure.set(error)),
        }
    }
}

impl Remote {
    /// Fetches its manifest and its configuration. `folder` is where downloads are kept.
    pub fn open(reference: &Reference, folder: PathBuf) -> Result<Self> {
        let (puller, program) = Puller::start(reference)?;
        let mut progress = Progress::default();
        progress.show(format_args!("Pulling {reference}"));
        Ok(Self {
            parts: manifests::resolve(&puller, &reference.version)?,
            folder,
            program: Some(program),
            shared: Arc::new(Shared {
                puller,
                downloads: OnceLock::new(),
                next: 0.into(),
                unread: 0.into(),
                failure: OnceLock::new(),
            }),
            threads: Mutex::default(),
        })
    }

    fn spawn(&self, work: impl FnOnce(&Shared) + Send + 'static) -> Result<()> {
        let shared = self.shared.clone();
        let mut threads = self.threads.lock().ok().context("a fetch has failed")?;
        let thread = thread::Builder::new().spawn(move || work(&shared));
        threads.push(thread.context("start a thread")?);
        Ok(())
    }

    /// Starts to fetch these layers. Call it once.
    pub fn want(&self, wanted: &[&str]) -> Result<()> {
        let mut downloads = Vec::<Download>::new();
        for &digits in wanted {
            let layer = self.parts.layers.iter().find(|it| it.0 == digits);
            let &(_, size) = layer.context("its manifest lacks a layer")?;
            if !downloads.iter().any(|it| it.digits == digits) {
                downloads.push(Download::open(&self.folder, digits, size)?);
            }
        }
        let missing = (downloads.iter().map(Download::missing)).fold(0, u64::saturating_add);
        // The other half is the least that they unpack to.
        let room = host::room(File::open(&self.folder)?)?.saturating_sub(host::SPARED) / 2;
        if missing > room {
            let [missing, room] = [missing, room].map(|it| show_size(it / MIB * MIB));
            let problem = format!("it has {missing} to fetch, and may take {room} here");
            return Err(Cause::Os(libc::ENOSPC)).context(problem);
        }
        let count = downloads.len().min(SIDE_BY_SIDE);
        self.shared.unread.store(wanted.len(), Ordering::Relaxed);
        self.shared.downloads.get_or_init(|| downloads);
        (0..count).try_for_each(|_| self.spawn(Shared::fetch_in_turn))
    }

    /// Returns once the layer can be read. If the rest of it fails, the stream ends early.
    pub fn layer(&self, digits: &str) -> Result<Option<Take<File>>> {
        let downloads = self.shared.downloads();
        let Some(index) = downloads.iter().position(|it| it.digits == digits) else {
            return Ok(None);
        };
        let (download, mut progress) = (&downloads[index], Progress::default());
        let mut state = download.wait(|_| true);
        while state.readable == 0 && state.end.is_none() {
            let (done, all) = (state.stored / MIB, download.size.div_ceil(MIB));
            progress.show(format_args!("Fetching a layer: {done} of {all} MiB"));
            state = download.wait(|it| it.stored != state.stored || it.readable > 0);
        }
        let note = |error: &Error| drop(self.shared.failure.set(error.clone()));
        state.end.transpose().inspect_err(note)?;
        let (reader, writer) = io::pipe()?;
        widen(&writer);
        self.spawn(move |shared| shared.feed(index, writer))?;
        Ok(Some(File::from(OwnedFd::from(reader)).take(download.size)))
    }

    /// Takes the result of reading it. What has been fetched stays only if another try could use it.
    pub fn conclude<T>(mut self, result: Result<T>) -> Result<T> {
        let failure = self.shared.failure.get().cloned();
        self.stop();
        let is_full = |error: &Error| matches!(error.errno(), Some(libc::ENOSPC | libc::EDQUOT));
        if result.is_ok() || failure.as_ref().is_none_or(is_full) {
            self.shared.downloads().iter().for_each(Download::discard);
        }
        result.map_err(|error| failure.unwrap_or(error))
    }

    /// Without the program every fetch fails at once. The caller may go on to fork, so no thread may stay.
    fn stop(&mut self) {
        drop(self.program.take());
        for thread in self.threads.get_mut().into_iter().flat_map(std::mem::take) {
            let _ = thread.join();
        }
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        self.stop();
    }
}
