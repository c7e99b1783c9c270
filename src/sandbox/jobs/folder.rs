//! All the jobs of one sandbox, and the bounds on what they take of the host.

use std::ffi::OsString;
use std::fs::{self, DirBuilder, File};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustix::fs::{CWD, FileType, FlockOperation, Mode};

use super::format::{self, END, END_SIZE, Kind, OUTPUT, RECORD, Record, SIGNALS, VERSION};
use super::handle::{Handle, Row};
use super::ring::{KEPT, Ring};
use crate::Home;
use base::error::{Cause, Context, Result, ensure, unless};
use base::input::{self, MIB};
use base::log;
use runtime::store::Store;

/// Each has a keeper. A workload decides what it leaves behind, so that has a bound of its own.
const MOST_IN_BACKGROUND: usize = 64;
const MOST_LEFTOVERS: usize = 16;
/// Beyond these, the oldest of the jobs that have ended are forgotten.
const MOST_ENDED: usize = 200;
const MOST_ENDED_OUTPUT: u64 = 128 * MIB;
/// Beyond this, the shell sessions that have gone longest without a call are forgotten.
const MOST_SHELLS: usize = 1024;
const MARKER: &str = ".shell";
/// Of a command that is stored, in characters.
const LONGEST_COMMAND: usize = 4096;

pub struct Jobs {
    sandbox: String,
    path: PathBuf,
}

/// The files that a new job's keeper gets.
pub(super) struct NewJob {
    pub id: String,
    pub output: Ring,
    pub end: File,
    pub signals: File,
}

impl Jobs {
    pub fn of(store: &Store, sandbox: &str) -> Result<Self> {
        Ok(Self {
            path: Home::jobs(store, sandbox)?,
            sandbox: sandbox.into(),
        })
    }

    pub fn get(&self, id: &str) -> Result<Handle> {
        let found = id.parse().ok().map(|number| self.find(number));
        let missing = || Cause::NotFound(format!("{} has no job {id:?}", self.sandbox));
        Ok(found.transpose()?.flatten().ok_or_else(missing)?)
    }

    fn find(&self, number: u64) -> Result<Option<Handle>> {
        let id = number.to_string();
        let opened = unless(&[libc::ENOENT], Handle::open(&self.path.join(&id), &id));
        opened.with_context(|| format!("read the job {id}"))
    }

    /// The oldest comes first.
    pub fn list(&self) -> Result<Vec<Row>> {
        let row = |number| self.find(number)?.as_ref().map(Handle::row).transpose();
        let rows = self.numbers()?.into_iter().map(row);
        Ok(rows.filter_map(|it| it.map_err(log::warn).ok()?).collect())
    }

    fn numbers(&self) -> Result<Vec<u64>> {
        let number = |path: &PathBuf| path.file_name()?.to_str()?.parse().ok();
        let mut all = Vec::from_iter(input::list(&self.path)?.iter().filter_map(number));
        all.sort();
        Ok(all)
    }

    /// The job counts as running for as long as its `signals` are open.
    pub(super) fn add(&self, kind: Kind, command: &[OsString]) -> Result<NewJob> {
        let lock = File::open(&self.path)?;
        rustix::io::retry_on_intr(|| rustix::fs::flock(&lock, FlockOperation::LockExclusive))?;
        let numbers = self.numbers()?;
        self.make_room(&numbers, kind)?;
        let id = numbers.last().map_or(1, |it| it + 1).to_string();
        let mut room = LONGEST_COMMAND;
        let shorten = |word: &OsString| {
            let word = String::from_iter(word.to_string_lossy().chars().take(room));
            room = room.checked_sub(1)?.saturating_sub(word.chars().count());
            Some(word)
        };
        let record = Record {
            version: VERSION,
            kind,
            command: command.iter().map_while(shorten).collect(),
            started: format::now(),
        };
        let made = make(&self.path.join(&id), &id, &record);
        made.inspect_err(|_| self.remove(&id))
            .context("store the job")
    }

    /// The newest folder always stays, so that no id is given twice.
    fn make_room(&self, numbers: &[u64], kind: Kind) -> Result<()> {
        let (mut kept, mut ended, mut output) = (0, 0, 0);
        for (age, &number) in numbers.iter().rev().enumerate() {
            let job = self.find(number).ok().flatten();
            if let Some(job) = job.as_ref().filter(|it| it.has_keeper()) {
                kept += usize::from(job.kind() == kind);
                continue;
            }
            ended += 1;
            output += job.map_or(0, |it| it.written().unwrap_or(KEPT).min(KEPT));
            if age > 0 && (ended > MOST_ENDED || output > MOST_ENDED_OUTPUT) {
                self.remove(&number.to_string());
            }
        }
        let (most, what) = match kind {
            Kind::Background => (MOST_IN_BACKGROUND, "background jobs"),
            Kind::Leftover => (MOST_LEFTOVERS, "jobs that commands have left"),
        };
        let sandbox = &self.sandbox;
        ensure!(
            kept < most,
            "{sandbox} has {most} {what} with live processes, and can have no more"
        );
        Ok(())
    }

    pub(super) fn remove(&self, id: &str) {
        let folder = self.path.join(id);
        // The record goes first, so that no reader finds half of a job.
        let removed = [
            fs::remove_file(folder.join(RECORD)),
            fs::remove_dir_all(folder),
        ];
        for outcome in removed {
            let _ = unless(&[libc::ENOENT], outcome).map_err(log::warn);
        }
    }

    /// Notes that a shell has been started for this session, and returns whether one had been before.
    pub(super) fn note_shell(&self, name: &str) -> Result<bool> {
        let is_known = unless(&[libc::EEXIST], create(&self.marker(name)))?.is_none();
        match is_known {
            true => self.note_call(name)?,
            false => self.forget_shells()?,
        }
        Ok(is_known)
    }

    /// Makes this session the last to be forgotten.
    pub(super) fn note_call(&self, name: &str) -> Result<()> {
        let touched =
            File::open(self.marker(name)).and_then(|it| it.set_modified(SystemTime::now()));
        unless(&[libc::ENOENT], touched).map(drop)
    }

    fn marker(&self, name: &str) -> PathBuf {
        self.path.join(format!("{name}{MARKER}"))
    }

    fn forget_shells(&self) -> Result<()> {
        let mut markers = input::list(&self.path)?;
        markers.retain(|it| it.to_string_lossy().ends_with(MARKER));
        let excess = markers.len().saturating_sub(MOST_SHELLS);
        if excess > 0 {
            markers.sort_by_cached_key(|it| it.metadata().and_then(|it| it.modified()).ok());
        }
        let remove = |path| unless(&[libc::ENOENT], fs::remove_file(path)).map(drop);
        markers[..excess].iter().try_for_each(remove)
    }
}

fn create(path: &Path) -> std::io::Result<File> {
    File::options()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(path)
}

fn make(folder: &Path, id: &str, record: &Record) -> Result<NewJob> {
    DirBuilder::new().mode(0o700).create(folder)?;
    let (fifo, private) = (folder.join(SIGNALS), Mode::RUSR | Mode::WUSR);
    rustix::fs::mknodat(CWD, &fifo, FileType::Fifo, private, 0)?;
    let mut job = NewJob {
        id: id.into(),
        output: Ring(create(&folder.join(OUTPUT))?),
        end: create(&folder.join(END))?,
        signals: File::options().read(true).write(true).open(fifo)?,
    };
    job.output.set_count(0)?;
    job.end.write_all(&[b' '; END_SIZE])?;
    let draft = folder.join(format!("{RECORD}.new"));
    let mut file = create(&draft)?;
    file.write_all(&serde_json::to_vec(record)?)?;
    file.sync_data()?;
    fs::rename(draft, folder.join(RECORD))?;
    Ok(job)
}
