//! One job, as any process can see it and steer it through its files.

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use rustix::fs::{Mode, OFlags};
use serde::Serialize;

use super::format::{END, END_SIZE, End, Kind, OUTPUT, RECORD, Record, SIGNALS, VERSION};
use super::ring::Ring;
use base::error::{Context, Result, ensure, unless};
use base::input::{self, MIB};
use base::process::{Ending, How};
use base::{fd, poll};

/// Between two looks at a running job.
const PERIOD: Duration = Duration::from_millis(50);

const NO_KEEPER: &str = "the process that kept this job was killed, or the machine has restarted";

/// Its files stay readable, even if its sandbox is deleted meanwhile.
pub struct Handle {
    id: String,
    record: Record,
    output: Ring,
    end: File,
    /// If it had a keeper when it was opened.
    signals: Option<OwnedFd>,
}

/// A row of `sandbox jobs`, under the names that its JSON has.
#[derive(Serialize)]
pub struct Row {
    version: u32,
    pub id: String,
    pub kind: Kind,
    pub command: Vec<String>,
    pub started: u64,
    finished: Option<u64>,
    running: bool,
    #[serde(flatten)]
    pub ending: Option<Ending>,
    /// What `sandbox wait` exits with.
    pub status: Option<u8>,
    /// All that it has written, kept or not.
    pub output_bytes: u64,
}

impl Handle {
    pub(super) fn open(folder: &Path, id: &str) -> Result<Self> {
        let record = input::read_bytes(File::open(folder.join(RECORD))?, MIB)?;
        let record: serde_json::Value = serde_json::from_slice(&record)?;
        let (version, fix) = (&record["version"], "Use the release that made it");
        ensure!(
            *version == VERSION,
            "its format, {version}, is not this Stockade's. {fix}"
        );
        let flags = OFlags::WRONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let signals = rustix::fs::open(folder.join(SIGNALS), flags, Mode::empty());
        Ok(Self {
            id: id.into(),
            record: serde_json::from_value(record)?,
            output: Ring(File::open(folder.join(OUTPUT))?),
            end: File::open(folder.join(END))?,
            signals: unless(&[libc::ENXIO, libc::ENOENT], signals)?,
        })
    }

    pub(super) fn kind(&self) -> Kind {
        self.record.kind
    }

    pub(super) fn written(&self) -> Result<u64> {
        self.output.count()
    }

    /// The writing end of a FIFO polls as ready once it has no reader.
    pub(super) fn has_keeper(&self) -> bool {
        let is_read = |fifo: &OwnedFd| {
            poll::ready([poll::input(fifo.as_fd())], Some(Duration::ZERO)).is_ok_and(|it| !it[0])
        };
        self.signals.as_ref().is_some_and(is_read)
    }

    fn end(&self) -> Result<Option<End>> {
        // First, since a keeper writes the end just before it exits.
        let has_keeper = self.has_keeper();
        let written = serde_json::from_str(&fd::text(&self.end, END_SIZE)?).ok();
        let unwritten = || End {
            ending: Ending::new(How::Failed, NO_KEEPER),
            finished: None,
        };
        Ok(written.or((!has_keeper).then(unwritten)))
    }

    pub fn row(&self) -> Result<Row> {
        let end = self.end()?;
        let status = |ending: &Ending| match (ending.how, ending.exit_status) {
            // Only a shell has seen it.
            (How::Exited, None) => Ending::FAILED,
            _ => ending.status(),
        };
        Ok(Row {
            version: 1,
            id: self.id.clone(),
            kind: self.record.kind,
            command: self.record.command.clone(),
            started: self.record.started,
            finished: end.as_ref().and_then(|it| it.finished),
            running: end.is_none(),
            status: end.as_ref().map(|it| status(&it.ending)),
            ending: end.map(|it| it.ending),
            output_bytes: self.written()?,
        })
    }

    /// It fails once `cancel` is readable.
    fn pause(&self, cancel: Option<BorrowedFd>) -> Result<()> {
        let watched = cancel
            .into_iter()
            .chain(self.signals.as_ref().map(AsFd::as_fd));
        let ready = poll::ready(watched.map(poll::input), Some(PERIOD))?;
        ensure!(cancel.is_none() || !ready[0], "it was cancelled");
        Ok(())
    }

    pub fn wait(&self, cancel: Option<BorrowedFd>) -> Result<Row> {
        while self.end()?.is_none() {
            self.pause(cancel)?;
        }
        self.row()
    }

    /// Writes what is kept, and if it `follows`, all that comes until the job has ended. Returns how many bytes
    /// were no longer there.
    pub fn logs(
        &self,
        to: &mut dyn Write,
        follows: bool,
        cancel: Option<BorrowedFd>,
    ) -> Result<u64> {
        let (mut next, mut dropped) = (0, 0);
        loop {
            let is_last = !follows || self.end()?.is_some();
            let (start, bytes) = self.output.read(next)?;
            dropped += start.saturating_sub(next);
            next = start + bytes.len() as u64;
            let written = to.write_all(&bytes).and_then(|()| to.flush());
            written.context("write the job's output")?;
            if is_last {
                return Ok(dropped);
            }
            if bytes.is_empty() {
                self.pause(cancel)?;
            }
        }
    }

    /// A job with no process left is no error, since it may end at any moment.
    pub fn kill(&self, signal: i32) -> Result<()> {
        ensure!(
            (1..=sys::process::LAST_SIGNAL).contains(&signal),
            "{signal} is not a signal"
        );
        let Some(fifo) = &self.signals else {
            return Ok(());
        };
        let sent = unless(&[libc::EPIPE], rustix::io::write(fifo, &[signal as u8]));
        sent.map(drop).context("signal the job")
    }
}
