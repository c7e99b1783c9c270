//! Writes a copy from a sandbox on the host. Only a jailed process reads the stream.
//!
//! For a folder, the jail holds that folder. For a file it holds nothing: the process fills a draft, and its caller
//! gives that its mode and its name.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufReader, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::Path;

use libc::*;
use rustix::fs::{CWD, Mode};
use rustix::thread::CapabilitySet as Caps;
use serde::{Deserialize, Serialize};

use super::incoming::describe;
use super::receive::{AS_FOLDER, Room, make_folder};
use super::{CHUNK, Entry, Kind, Receiver, Sink, Skipped, Target, stream};
use crate::archive::draft::{self, Draft, replace};
use crate::jail::{self, Caller, Unpacking};
use base::error::{Context, Result, ensure};
use base::fd::{self, Links};
use base::poll;
use base::process::{self, Channel, Helper, Job};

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

/// Its files are its input, and for `File` the draft.
#[derive(Serialize, Deserialize)]
pub enum CopyJob {
    /// Writes the bytes of a copy of one file.
    File,
    /// Writes a copy of a folder.
    Folder(Target),
}

impl Job for CopyJob {
    const NAME: &str = "unpack-copy";

    fn helper(&self) -> Helper {
        match self {
            Self::File => jail::helper(&[SYS_fstatfs, SYS_pwrite64], Caps::empty()),
            Self::Folder(_) => jail::helper(FOLDER_CALLS, jail::WRITING),
        }
    }

    fn run(self, descriptors: Vec<OwnedFd>, maker: Channel) -> Option<u8> {
        let helper = self.helper();
        let enter = || match &self {
            Self::File => helper.enter_jail(),
            Self::Folder(target) => {
                enter_folder(target)?;
                helper.enter_jail_with(Some(".".as_ref()))
            }
        };
        jail::run(descriptors, maker, enter, |caller, files| match &self {
            Self::File => caller.conclude(fill(files.next()?, files.next()?, caller)),
            Self::Folder(target) => caller.conclude(fill_folder(files.next()?, target, caller)),
        })
    }
}

/// Returns whether the copy came to its end. Once `stop` is readable, it removes what is half written and fails.
pub fn receive(
    input: File,
    target: Target,
    is_folder: bool,
    stop: Option<BorrowedFd>,
    skipped: Skipped,
) -> Result<bool> {
    if is_folder {
        let unpacking = Unpacking::start(CopyJob::Folder(target), &[input.as_fd()])?;
        return unpacking.attend(stop, skipped, &make_link);
    }
    let (folder, path) = fd::beside(target.path(), Links::Systems)?;
    ensure!(
        path.symlink_metadata().ok().is_none_or(|it| it.is_file()),
        "it is a link, a folder or a device, and not a file to replace. - is standard output"
    );
    let mut draft = Draft::new(folder, 0o600)?;
    let unpacking = Unpacking::start(CopyJob::File, &[input.as_fd(), draft.file.as_fd()])?;
    let filled: Option<(Entry, u64)> = unpacking.attend(stop, skipped, &make_link)?;
    let Some((entry, size)) = filled else {
        return Ok(false);
    };
    draft.file.set_len(size)?;
    describe(&draft.file, entry.mode, entry.modified)?;
    draft.publish(path.file_name().unwrap_or_default())?;
    Ok(true)
}

/// The jailed process can make no link, so that each one is marked. Marking takes `CAP_SYS_ADMIN`.
pub(super) fn make_link(folder: BorrowedFd, name: &OsStr, target: &OsStr) -> Result<()> {
    let is_plain = Path::new(name).file_name() == Some(name);
    ensure!(is_plain, "the copy has a name that leads out of it");
    replace(folder, name, |it| {
        rustix::fs::symlinkat(target, folder, it)?;
        fd::mark_as_workloads(&Path::new(&fd::path(folder)).join(it))
    })
}

/// Makes the target the working folder. Unlike a path, that can't be swapped before the jail holds it.
fn enter_folder(target: &Target) -> Result<()> {
    if !target.path().is_dir() {
        let (_parent, path) = fd::beside(target.path(), Links::Systems)?;
        make_folder(CWD, path.as_ref(), 0o700)?;
    }
    rustix::process::fchdir(fd::open_unlinked(target.path(), AS_FOLDER, Mode::empty())?)?;
    if !rustix::process::geteuid().is_root() {
        process::enter_own_users(0, 0)?;
    }
    process::own_mounts()?;
    draft::do_without_proc().context("keep the list of its own descriptors")
}

/// In the jail.
fn fill_folder(input: File, target: &Target, caller: &Caller) -> Result<bool> {
    let path = process::TARGET.into();
    let link = &|folder: BorrowedFd, name: &OsStr, to: &OsStr| caller.link(folder, name, to);
    let skipped = &mut |entry| caller.skip(entry);
    let receiver = &mut Receiver::on_host(Target { path, ..*target }, link, skipped);
    read(input, caller, receiver)
}

/// In the jail. Returns the file's entry and its size, if it came whole.
fn fill(input: File, draft: File, caller: &Caller) -> Result<Option<(Entry, u64)>> {
    let mut file = OneFile {
        room: Room::half_of(&draft)?,
        draft,
        entry: None,
        size: None,
    };
    let is_whole = read(input, caller, &mut file)?;
    Ok(file.entry.zip(file.size).filter(|_| is_whole))
}

fn read(input: File, caller: &Caller, sink: &mut dyn Sink) -> Result<bool> {
    let input = Interruptible(input, caller.0.as_fd());
    stream::read(&mut BufReader::with_capacity(CHUNK, input), sink)
}

/// Fails once the second descriptor is readable.
struct Interruptible<'a>(File, BorrowedFd<'a>);

impl Read for Interruptible<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let watched = [self.1, self.0.as_fd()].map(poll::input);
        match poll::ready(watched, None).map_err(io::Error::other)?[0] {
            true => Err(io::Error::other("it was interrupted")),
            false => self.0.read(buffer),
        }
    }
}

struct OneFile {
    draft: File,
    room: Room,
    entry: Option<Entry>,
    size: Option<u64>,
}

impl Sink for OneFile {
    fn begin(&mut self, entry: &Entry) -> Result<()> {
        let is_first = self.entry.replace(entry.clone()).is_none();
        let is_file = matches!(entry.kind, Kind::File(_));
        ensure!(is_first && is_file, "the copy is not one file");
        Ok(())
    }

    fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.room.take_for(offset, bytes)?;
        Ok(self.draft.write_all_at(bytes, offset)?)
    }

    fn end(&mut self, size: Option<u64>) -> Result<()> {
        self.size = size;
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        ensure!(self.size.is_some(), "the copy has ended too soon");
        Ok(())
    }
}
