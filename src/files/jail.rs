//! The jailed process that parses an image or a copy from a sandbox, and its caller's end.
//! `ImageJob` and `CopyJob` say what it does.
//!
//! What it parses may take it over. So it holds no descriptor of a host folder, it can change only its target, and
//! its caller trusts its reports no more than a guest's.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::thread::CapabilitySet as Caps;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use base::error::{Context, Error, Failure, Result, bail};
use base::poll;
use base::process::{Channel, Child, Given, Helper, Job, Postponed, helpers};

/// Root writes in others' folders, and keeps the setgid bit of a group that it is not in.
pub const WRITING: Caps = Caps::DAC_OVERRIDE.union(Caps::FOWNER).union(Caps::FSETID);

/// Is told of each entry that is left out, as its path and the cause.
pub type Skipped<'a> = &'a mut dyn FnMut(Error);

/// Makes a symbolic link in a folder, with a name and a target.
pub type Linker<'a> = &'a dyn Fn(BorrowedFd, &OsStr, &OsStr) -> Result<()>;

#[derive(Serialize, Deserialize)]
enum Report<T = ()> {
    Skipped(Failure),
    /// Asks for a symbolic link with this name and this target, in the folder that comes with the report.
    Link(OsString, OsString),
    Done(T),
    Failed(Failure),
}

/// The unpacker, with what one kind of work needs.
pub fn helper(more_calls: &'static [i64], wanted: Caps) -> Helper {
    // An ordinary user must gain no right from the jail's user namespace.
    let own = rustix::thread::capabilities(None).map_or(Caps::empty(), |it| it.effective);
    Helper {
        more_calls,
        capabilities: wanted & own,
        ..helpers::UNPACKER
    }
}

/// The jailed process's whole life. Once it is jailed by `enter`, `work` gets the files of [`Unpacking::start`].
pub fn run(
    descriptors: Vec<OwnedFd>,
    maker: Channel,
    enter: impl FnOnce() -> Result<()>,
    work: impl FnOnce(&Caller, &mut dyn Iterator<Item = File>) -> Option<u8>,
) -> Option<u8> {
    let mut descriptors = descriptors.into_iter();
    let caller = Caller(UnixStream::from(descriptors.next()?).into());
    // A signal for the whole process group must leave it the time to clean up. Its caller stops it.
    let _signals = maker.conclude(Postponed::begin().and_then(|it| enter().map(|()| it)))?;
    drop(maker);
    work(&caller, &mut descriptors.map(File::from))
}

/// The jailed process's end of the socket. It turns readable when the caller wants it to stop.
pub struct Caller(pub Channel);

impl Caller {
    pub fn skip(&self, entry: Error) {
        // If the caller has gone, the next read fails.
        let _ = self.0.send(&<Report>::Skipped((&entry).into()));
    }

    pub fn link(&self, folder: BorrowedFd, name: &OsStr, target: &OsStr) -> Result<()> {
        let report = <Report>::Link(name.into(), target.into());
        self.0.send_with(&report, &[folder])?;
        self.0.receive()?.context("it was interrupted")?
    }

    pub fn conclude(&self, result: Result<impl Serialize>) -> Option<u8> {
        let report = result.map_or_else(|it| Report::Failed((&it).into()), Report::Done);
        self.0.send(&report).ok().map(|()| 0)
    }
}

/// The caller's end. Dropping it kills the jailed process.
pub struct Unpacking {
    child: Child,
    channel: Channel,
}

impl Unpacking {
    /// Returns once the process is in its jail.
    pub fn start(job: impl Job, files: &[BorrowedFd]) -> Result<Self> {
        let (channel, theirs) = Channel::pair()?;
        // With /dev/null for a stream, it could change the mode of the host's.
        let (nothing, _) = std::io::pipe()?;
        let given = Given {
            streams: [Some(nothing.as_fd()); 3],
            ..Given::default()
        };
        let starting = job.spawn("-", given, &[&[theirs.as_fd()], files].concat())?;
        let child = starting.ready()?;
        Ok(Self { child, channel })
    }

    /// Waits for the result of a job that needs nothing from its caller.
    pub fn finish<T: DeserializeOwned>(self) -> Result<T> {
        self.attend(None, &mut drop, &|_, _, _| bail!("it may ask for no link"))
    }

    /// Waits for the job's result, or until `stop` is readable.
    pub fn attend<T: DeserializeOwned>(
        self,
        stop: Option<BorrowedFd>,
        skipped: Skipped,
        link: Linker,
    ) -> Result<T> {
        let Self { child, channel } = self;
        loop {
            let watched = [channel.as_fd()].into_iter().chain(stop).map(poll::input);
            if poll::ready(watched, None)?.get(1) == Some(&true) {
                drop(channel);
                child.exits_within(Duration::from_secs(2))?;
                bail!("it was interrupted");
            }
            match channel.receive_with().context("hear from the unpacker")? {
                Some((Report::Skipped(entry), _)) => skipped(entry.distrust()),
                Some((Report::Link(name, target), folders)) => {
                    let folder = folders.first().context("a link has no folder")?;
                    channel.send(&link(folder.as_fd(), &name, &target))?
                }
                Some((Report::Done(result), _)) => return Ok(result),
                Some((Report::Failed(failure), _)) => return Err(failure.distrust()),
                None => bail!("the unpacker ended with status {}", child.wait()?),
            }
        }
    }
}
