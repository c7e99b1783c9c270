//! The jailed process that parses an image or a copy from a sandbox, and its caller's end.
//!
//! What it parses may take it over. So it holds no descriptor of a host folder, it can change only its target, and
//! its caller trusts its reports no more than a guest's.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use libc::*;
use rustix::thread::CapabilitySet as Caps;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::archive::copy::{Skipped, Target, host};
use crate::image::{layers, source};
use base::error::{Context, Error, Failure, Result, bail};
use base::poll;
use base::process::{Channel, Child, Given, Helper, Job, Postponed, TARGET, helpers};

/// Its descriptors are the socket to its caller, its input, and for `File` the draft.
#[derive(Serialize, Deserialize)]
pub enum UnpackJob {
    /// Finds the members of an image's archive.
    Index,
    /// Makes this folder, and unpacks the layers there. They come one after another.
    Layers(OsString, Vec<layers::Layer>),
    /// Writes the bytes of a copy of one file.
    File,
    /// Writes a copy of a folder.
    Folder(Target),
}

const LAYER_CALLS: &[i64] = &[
    SYS_openat,
    SYS_openat2,
    SYS_getdents64,
    SYS_fstat,
    SYS_newfstatat,
    SYS_fstatfs,
    SYS_readlinkat,
    SYS_mkdirat,
    SYS_mknodat,
    SYS_symlinkat,
    SYS_linkat,
    SYS_unlinkat,
    SYS_fchownat,
    SYS_fchmodat,
    SYS_utimensat,
];

const FOLDER_CALLS: &[i64] = &[
    SYS_openat,
    SYS_fstat,
    SYS_newfstatat,
    SYS_fstatfs,
    SYS_pwrite64,
    SYS_ftruncate,
    SYS_mkdirat,
    SYS_linkat,
    SYS_renameat2,
    SYS_unlinkat,
    SYS_fchmod,
    SYS_fchmodat,
    SYS_utimensat,
    SYS_getrandom,
    SYS_sendmsg,
];

#[derive(Serialize, Deserialize)]
enum Report<T = ()> {
    Skipped(Failure),
    /// Asks for a symbolic link with this name and this target, in the folder that comes with the report.
    Link(OsString, OsString),
    Done(T),
    Failed(Failure),
}

impl Job for UnpackJob {
    const NAME: &str = "unpack";

    fn helper(&self) -> Helper {
        // Root writes in others' folders, and keeps the setgid bit of a group that it is not in.
        let writing = Caps::DAC_OVERRIDE | Caps::FOWNER | Caps::FSETID;
        let (more_calls, wanted): (&[_], _) = match self {
            Self::Index => (&[SYS_lseek], Caps::empty()),
            Self::Layers(..) => (LAYER_CALLS, writing | Caps::CHOWN),
            Self::File => (&[SYS_fstatfs, SYS_pwrite64], Caps::empty()),
            Self::Folder(_) => (FOLDER_CALLS, writing),
        };
        // An ordinary user must gain no right from the jail's user namespace.
        let own = rustix::thread::capabilities(None).map_or(Caps::empty(), |it| it.effective);
        Helper {
            more_calls,
            capabilities: wanted & own,
            ..helpers::UNPACKER
        }
    }

    fn run(self, descriptors: Vec<OwnedFd>, maker: Channel) -> Option<u8> {
        let mut descriptors = descriptors.into_iter();
        let caller = &Caller(UnixStream::from(descriptors.next()?).into());
        let input = File::from(descriptors.next()?);
        // A signal for the whole process group must leave it the time to clean up. Its caller stops it.
        let _signals =
            maker.conclude(Postponed::begin().and_then(|it| self.enter().map(|()| it)))?;
        drop(maker);
        match self {
            Self::Index => caller.conclude(source::index(&input)),
            Self::Layers(_, all) => caller.conclude(layers::unpack(input, &all, TARGET)),
            Self::File => caller.conclude(host::fill(input, descriptors.next()?.into(), caller)),
            Self::Folder(target) => caller.conclude(host::fill_folder(input, target, caller)),
        }
    }
}

impl UnpackJob {
    fn enter(&self) -> Result<()> {
        let helper = self.helper();
        match self {
            Self::Index | Self::File => helper.enter_jail(),
            Self::Layers(root, _) => {
                rustix::process::umask(0o022.into());
                fs::create_dir_all(root)?;
                // The answer is kept, and can't be found in the jail.
                linux::host::is_rootless();
                helper.enter_jail_with(Some(root.as_ref()))
            }
            Self::Folder(target) => {
                host::enter_folder(target)?;
                helper.enter_jail_with(Some(".".as_ref()))
            }
        }
    }

    /// Returns once it is in its jail. `files` are its input and the draft.
    pub(crate) fn start(&self, files: &[BorrowedFd]) -> Result<Unpacking> {
        let (channel, theirs) = Channel::pair()?;
        // With /dev/null for a stream, it could change the mode of the host's.
        let (nothing, _) = std::io::pipe()?;
        let given = Given {
            streams: [Some(nothing.as_fd()); 3],
            ..Given::default()
        };
        let starting = self.spawn("-", given, &[&[theirs.as_fd()], files].concat())?;
        let child = starting.ready()?;
        Ok(Unpacking { child, channel })
    }
}

/// The jailed process's end of the socket. It turns readable when the caller wants it to stop.
pub(crate) struct Caller(pub Channel);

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

    fn conclude(&self, result: Result<impl Serialize>) -> Option<u8> {
        let report = result.map_or_else(|it| Report::Failed((&it).into()), Report::Done);
        self.0.send(&report).ok().map(|()| 0)
    }
}

/// The caller's end. Dropping it kills the jailed process.
pub(crate) struct Unpacking {
    child: Child,
    channel: Channel,
}

impl Unpacking {
    /// Waits for the job's result, or until `stop` is readable.
    pub fn finish<T: DeserializeOwned>(
        self,
        stop: Option<BorrowedFd>,
        skipped: Skipped,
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
                    channel.send(&host::make_link(folder.as_fd(), &name, &target))?
                }
                Some((Report::Done(result), _)) => return Ok(result),
                Some((Report::Failed(failure), _)) => return Err(failure.distrust()),
                None => bail!("the unpacker ended with status {}", child.wait()?),
            }
        }
    }
}
