//! The jailed processes that read and write a tree which a workload has made: the changes to a root, or all of it.

use std::ffi::OsString;
use std::io::{BufReader, BufWriter};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use libc::*;
use rustix::thread::CapabilitySet as Caps;
use serde::{Deserialize, Serialize};

use crate::archive::copy::{CHUNK, widen};
use crate::archive::pack::{self, Tree};
use crate::archive::{Unpacker, Usage};
use crate::jail::{self, Unpacking};
use crate::layers::Draft;
use base::error::{Context, Failure, Result};
use base::process::{Channel, Helper, Job, TARGET, helpers};

const READING_CALLS: &[i64] = &[
    SYS_openat,
    SYS_getdents64,
    SYS_fstat,
    SYS_newfstatat,
    SYS_readlinkat,
    SYS_fgetxattr,
];

pub(crate) const LAYER_CALLS: &[i64] = &[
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
    SYS_pwrite64,
    SYS_ftruncate,
];

#[derive(Serialize, Deserialize)]
pub enum TreeJob {
    /// Writes this folder to its one file, in at most so many bytes.
    Pack(OsString, Tree, u64),
    /// Fills the draft in this folder with changes to these layers. They come from its first file. Any second one
    /// then brings their sender's failure.
    Unpack(OsString, Vec<OsString>),
}

impl Job for TreeJob {
    const NAME: &str = "tree";

    /// An ordinary user gets these rights too, over their own files, since a workload may have left any mode.
    fn helper(&self) -> Helper {
        let (more_calls, capabilities) = match self {
            Self::Pack(..) => (READING_CALLS, Caps::DAC_READ_SEARCH),
            Self::Unpack(..) => (LAYER_CALLS, jail::WRITING | Caps::CHOWN),
        };
        Helper {
            more_calls,
            capabilities,
            ..helpers::UNPACKER
        }
    }

    fn run(self, descriptors: Vec<OwnedFd>, maker: Channel) -> Option<u8> {
        let enter = || {
            // The answer is kept, and can't be found in the jail.
            linux::host::is_rootless();
            let target = match &self {
                Self::Pack(top, ..) => top.into(),
                Self::Unpack(draft, lowers) => Draft::lay_over(draft.as_ref(), lowers)?,
            };
            self.helper().enter_jail_with(Some(&target))
        };
        jail::run(descriptors, maker, enter, |caller, files| {
            let stream = files.next()?;
            caller.conclude(match &self {
                Self::Pack(_, tree, most) => pack::write(
                    TARGET.as_ref(),
                    *tree,
                    linux::host::is_rootless(),
                    *most,
                    BufWriter::with_capacity(CHUNK, stream),
                ),
                Self::Unpack(..) => unpack(stream, files.next().map(OwnedFd::from)),
            })
        })
    }
}

fn unpack(stream: std::fs::File, sender: Option<OwnedFd>) -> Result<()> {
    let mut unpacker = Unpacker::new(std::fs::File::open(TARGET)?.into(), Usage::default())?;
    unpacker.tree = Tree::Changes;
    unpacker.unpack(BufReader::with_capacity(CHUNK, stream))?;
    let Some(sender) = sender else {
        return Ok(());
    };
    let heard = Channel::from(UnixStream::from(sender)).receive::<Option<Failure>>()?;
    heard
        .context("the guest has ended")?
        .map_or(Ok(()), |it| Err(it.distrust()))
}

/// A tree that is being written as a tar archive. Dropping this ends that.
pub struct Packing(Unpacking);

impl Packing {
    /// Also returns the archive, which is whole only if [`Self::finish`] says so.
    pub fn start(top: &Path, tree: Tree, most: u64) -> Result<(Self, OwnedFd)> {
        let (archive, output) = std::io::pipe()?;
        widen(&output);
        let started = Unpacking::start(TreeJob::Pack(top.into(), tree, most), &[output.as_fd()])?;
        Ok((Self(started), archive.into()))
    }

    pub fn finish(self) -> Result<()> {
        self.0.finish()
    }
}

/// Makes `draft` the layer that has these `changes` to `lowers`. A guest that sends them says on `sender` how that went.
pub fn fill(
    draft: &Draft,
    lowers: &[PathBuf],
    changes: OwnedFd,
    sender: Option<BorrowedFd>,
) -> Result<()> {
    let job = TreeJob::Unpack(
        draft.folder.clone().into(),
        lowers.iter().map(Into::into).collect(),
    );
    let unpacking = Unpacking::start(
        job,
        &Vec::from_iter([changes.as_fd()].into_iter().chain(sender)),
    )?;
    drop(changes);
    unpacking.finish::<()>()?;
    draft.clear_scratch()?;
    Ok(rustix::fs::syncfs(std::fs::File::open(&draft.folder)?)?)
}
