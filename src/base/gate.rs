//! Where a created container waits for `start`, and says whether starting worked.
//!
//! The waiting side needs only `read` and `write`, so it can wait fully confined.

use std::fs::File;
use std::io::{ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};

use rustix::fs::{FileType, Mode, OFlags};
use rustix::io::Errno;
use rustix::pipe::{PipeFlags, pipe_with};

use crate::error::{Context, Error, Failure, Result, ensure, unless};

const PENDING: &str = "start.pending";
const START: &str = "start.fifo";
const REPORT: &str = "report.fifo";

/// The container's side. Dropping it, as `execve` does, reports success.
#[derive(Debug)]
pub struct Gate {
    start: File,
    report: File,
}

/// The side that starts the container.
#[derive(Debug)]
pub struct Starter {
    start: File,
    report: File,
    is_released: bool,
}

impl Gate {
    /// A gate for a caller that starts the process itself. If the caller dies, `wait` fails.
    pub fn direct() -> Result<(Self, Starter)> {
        let pipe = || pipe_with(PipeFlags::CLOEXEC).context("make a pipe");
        let ((wait, start), (outcome, report)) = (pipe()?, pipe()?);
        let starter = Starter::new(start.into(), outcome.into());
        Ok(([wait, report].into(), starter))
    }

    /// A gate in a container's state folder. Nobody can open it until it is published.
    pub fn in_folder(folder: BorrowedFd) -> Result<Self> {
        let make = |name: &str| {
            rustix::fs::mknodat(folder, name, FileType::Fifo, Mode::RUSR | Mode::WUSR, 0)
                .and_then(|()| open(folder, name, OFlags::RDWR))
                .with_context(|| format!("make {name}"))
        };
        Ok(Self {
            start: make(PENDING)?,
            report: make(REPORT)?,
        })
    }

    /// The last step of `create`, so that a container whose `create` was killed can never start.
    pub fn publish(folder: BorrowedFd) -> Result<()> {
        rustix::fs::renameat(folder, PENDING, folder, START).context("publish the container")
    }

    /// Makes sure that nobody opens it again. A process that executes its program lets go of its
    /// two ends one after the other, and in between would still seem to be waiting.
    pub fn retire(folder: BorrowedFd) -> Result<()> {
        rustix::fs::unlinkat(folder, START, rustix::fs::AtFlags::empty()).context("remove the gate")
    }

    pub fn is_pending(folder: BorrowedFd) -> bool {
        rustix::fs::statat(folder, PENDING, rustix::fs::AtFlags::empty()).is_ok()
    }

    pub fn wait(&self) -> Result<()> {
        let opened = (&self.start).read_exact(&mut [0]).ok();
        opened.context("the container was never started")
    }

    pub fn fail(&self, error: &Error) {
        let mut report = serde_json::to_vec(&Failure::from(error)).unwrap_or_default();
        // Nobody may be reading, and a longer write could block.
        if report.len() > libc::PIPE_BUF {
            report = serde_json::to_vec(&Failure::from(error).abridged()).unwrap_or_default();
        }
        // The process is about to exit with a failure, which tells the same story.
        let _ = (&self.report).write_all(&report);
    }

    /// The first is readable once the gate is open.
    pub fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        [self.start.as_fd(), self.report.as_fd()]
    }

    /// Moves the descriptors to numbers from `floor` up.
    pub fn renumber(&mut self, floor: RawFd) -> Result<()> {
        for file in [&mut self.start, &mut self.report] {
            *file = rustix::io::fcntl_dupfd_cloexec(&*file, floor)?.into();
        }
        Ok(())
    }
}

/// From [`Gate::descriptors`].
impl From<[OwnedFd; 2]> for Gate {
    fn from(descriptors: [OwnedFd; 2]) -> Self {
        let [start, report] = descriptors.map(File::from);
        Self { start, report }
    }
}

impl Starter {
    fn new(start: File, report: File) -> Self {
        Self {
            start,
            report,
            is_released: false,
        }
    }

    /// The starter of a container that is waiting at its gate. This is what "created" means.
    pub fn in_folder(folder: BorrowedFd) -> Result<Option<Self>> {
        let ends = open(folder, START, OFlags::WRONLY | OFlags::NONBLOCK).and_then(|start| {
            let report = open(folder, REPORT, OFlags::RDONLY | OFlags::NONBLOCK)?;
            Ok(Self::new(start, report))
        });
        unless(&[libc::ENOENT, libc::ENXIO], ends).context("open the container's gate")
    }

    /// Lets the process through, and does not wait for the outcome.
    pub fn release(&mut self) -> Result<()> {
        if !self.is_released {
            self.is_released = match (&self.start).write_all(&[0]) {
                // It has died, and may have said why. After any other failure it still waits.
                Err(error) if error.kind() == ErrorKind::BrokenPipe => false,
                written => written.map(|()| true).context("start the container")?,
            };
        }
        Ok(())
    }

    /// Returns once the workload has been executed, or with the reason why it was not.
    pub fn start(mut self) -> Result<()> {
        self.release()?;
        rustix::fs::fcntl_setfl(&self.report, OFlags::empty()).context("wait for the container")?;
        let (mut pipe, mut report) = ((&self.report).take(libc::PIPE_BUF as u64), Vec::new());
        let read = pipe.read_to_end(&mut report);
        read.context("wait for the container")?;
        if !report.is_empty() {
            let failure: Failure =
                serde_json::from_slice(&report).context("read the container's report")?;
            return Err(failure.believe());
        }
        ensure!(
            self.is_released,
            "the container's process died before it was started"
        );
        Ok(())
    }
}

fn open(folder: BorrowedFd, name: &str, flags: OFlags) -> Result<File, Errno> {
    let flags = flags | OFlags::CLOEXEC | OFlags::NOFOLLOW;
    rustix::fs::openat(folder, name, flags, Mode::empty()).map(|fd: OwnedFd| fd.into())
}
