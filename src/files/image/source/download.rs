//! One compressed layer on its way from a registry. It can be read while it arrives.
//!
//! Its file has the name of its digest, so a later pull goes on where a killed one stopped.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use rustix::fs::{FlockOperation, OFlags, flock};
use sha2::{Digest, Sha256};

use super::orders::Request;
use super::puller::Puller;
use crate::image::hex;
use base::error::{Context, Result, ensure};
use base::input::MIB;

/// No reader gets a layer's end before the digest is checked.
const HELD_BACK: u64 = MIB;

pub struct Download {
    /// Its digest, in hexadecimal.
    pub digits: String,
    pub size: u64,
    file: File,
    /// `None` if another pull is fetching the same layer. Waiting for that could deadlock.
    path: Option<PathBuf>,
    state: Mutex<State>,
    has_changed: Condvar,
}

#[derive(Clone, Default)]
pub struct State {
    pub stored: u64,
    /// How many of the stored bytes may be read.
    pub readable: u64,
    pub end: Option<Result<()>>,
}

impl Download {
    pub fn open(folder: &Path, digits: &str, size: u64) -> Result<Self> {
        let (path, mut options) = (folder.join(digits), File::options());
        options.read(true).write(true).mode(0o600);
        let named = options.clone().create(true).open(&path);
        let named = named.with_context(|| format!("open {}", path.display()))?;
        let (file, path) = match flock(&named, FlockOperation::NonBlockingLockExclusive) {
            Ok(()) => (named, Some(path)),
            Err(_) => {
                let nameless = options.custom_flags(OFlags::TMPFILE.bits() as i32);
                (nameless.open(folder)?, None)
            }
        };
        let state = State {
            stored: file.metadata()?.len(),
            ..State::default()
        };
        Ok(Self {
            digits: digits.into(),
            size,
            file,
            path,
            state: state.into(),
            has_changed: Condvar::new(),
        })
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.lock());
        self.has_changed.notify_all();
    }

    /// Returns once `is_enough` holds, or the download has ended.
    pub fn wait(&self, is_enough: impl Fn(&State) -> bool) -> State {
        let is_early = |state: &mut State| state.end.is_none() && !is_enough(state);
        let state = self.has_changed.wait_while(self.lock(), is_early);
        state.unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub fn missing(&self) -> u64 {
        self.size.saturating_sub(self.lock().stored)
    }

    /// Its readers get the result.
    pub fn fetch(&self, puller: &Puller) {
        let fetch = || {
            let kept = self.lock().stored;
            // A power cut may have damaged what an earlier pull left.
            if kept == 0 || kept > self.size || !self.fetch_from(kept, puller)? {
                let is_right = self.fetch_from(0, puller)?;
                if !is_right {
                    self.remove_name();
                }
                ensure!(
                    is_right,
                    "the registry sent bytes that do not have its digest"
                );
            }
            Ok(())
        };
        let end = fetch().with_context(|| format!("fetch sha256:{}", self.digits));
        self.change(|state| {
            if end.is_ok() {
                state.readable = self.size;
            }
            state.end = Some(end);
        });
    }

    /// Returns whether the file then has the right size and digest.
    fn fetch_from(&self, from: u64, puller: &Puller) -> Result<bool> {
        let (mut hash, mut buffer) = (Sha256::new(), vec![0; MIB as usize]);
        let (mut kept, mut stored) = ((&self.file).take(from), from);
        self.file.set_len(from)?;
        while let count @ 1.. = kept.read(&mut buffer)? {
            hash.update(&buffer[..count]);
        }
        let (digest, size) = (format!("sha256:{}", self.digits), self.size);
        let keep = |bytes: &[u8]| {
            self.file.write_all_at(bytes, stored).context("store it")?;
            hash.update(bytes);
            stored += bytes.len() as u64;
            // What a reader has had can't be taken back if the download has to start over.
            let sure = if from == 0 { size } else { 0 };
            let readable = stored.min(sure.saturating_sub(HELD_BACK));
            self.change(|state| (state.stored, state.readable) = (stored, readable));
            Ok(())
        };
        if from < size {
            puller.fetch(&Request::Blob { digest, from, size }, size - from, keep)?;
        }
        Ok(stored == size && hex(hash) == self.digits)
    }

    /// Writes all of it, as fast as it arrives. Returns false if the reader stops first.
    pub fn copy_to(&self, reader: &mut io::PipeWriter) -> Result<bool> {
        let (mut buffer, mut done) = (vec![0; 1 << 18], 0);
        while done < self.size {
            let state = self.wait(|it| it.readable > done);
            state.end.transpose()?;
            let count = (state.readable - done).min(buffer.len() as u64);
            let piece = &mut buffer[..count as usize];
            self.file.read_exact_at(piece, done)?;
            if reader.write_all(piece).is_err() {
                return Ok(false);
            }
            done += count;
        }
        Ok(true)
    }

    /// Frees its room, and spares the disk what has not been written yet.
    pub fn discard(&self) {
        self.remove_name();
        let _ = self.file.set_len(0);
    }

    fn remove_name(&self) {
        let is_own = |path: &&PathBuf| {
            File::open(path).is_ok_and(|it| base::fd::is_same(it, &self.file) == Ok(true))
        };
        // `image prune` removes what this leaves.
        let _ = self.path.as_ref().filter(is_own).map(fs::remove_file);
    }
}

impl Drop for Download {
    fn drop(&mut self) {
        if self.lock().stored == 0 {
            self.remove_name();
        }
    }
}
