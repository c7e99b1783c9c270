//! What the jailed process does for an image: it finds an archive's members, and unpacks and checks the layers.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::os::fd::OwnedFd;

use libc::SYS_lseek;
use rustix::fs::{CWD, Mode, OFlags};
use rustix::thread::CapabilitySet as Caps;
use ruzstd::decoding::errors::FrameDecoderError::ReadFrameHeaderError;
use ruzstd::decoding::errors::ReadFrameHeaderError::SkipFrame;
use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};
use serde::{Deserialize, Serialize};

use super::hex;
use crate::archive::{Unpacker, Usage};
use crate::jail;
use crate::layers::Draft;
use crate::tree::LAYER_CALLS;
use base::error::{Context, Result, bail, ensure};
use base::process::{Channel, Helper, Job, TARGET};
use bundle::ContainerPath;

const MOST_MEMBERS: usize = 10_000;

/// Where each member lies in an archive, and its size.
pub type Index = BTreeMap<ContainerPath, (u64, u64)>;

/// Its one file is its input.
#[derive(Serialize, Deserialize)]
pub enum ImageJob {
    /// Finds the members of an image's archive.
    Index,
    Layer(Order),
}

/// Fills the draft in `folder`.
#[derive(Serialize, Deserialize)]
pub struct Order {
    pub folder: OsString,
    pub lowers: Vec<OsString>,
    pub layer: Layer,
    pub before: Usage,
}

#[derive(Serialize, Deserialize)]
pub struct Layer {
    /// As it is stored.
    pub size: u64,
    /// Of its contents when they are not compressed.
    pub digest: String,
}

impl Job for ImageJob {
    const NAME: &str = "unpack-image";

    fn helper(&self) -> Helper {
        match self {
            Self::Index => jail::helper(&[SYS_lseek], Caps::empty()),
            Self::Layer(_) => jail::helper(LAYER_CALLS, jail::WRITING | Caps::CHOWN),
        }
    }

    fn run(self, descriptors: Vec<OwnedFd>, maker: Channel) -> Option<u8> {
        let helper = self.helper();
        let enter = || match &self {
            Self::Index => helper.enter_jail(),
            Self::Layer(order) => {
                // The answer is kept, and can't be found in the jail.
                linux::host::is_rootless();
                helper.enter_jail_with(Some(&Draft::lay_over(
                    order.folder.as_ref(),
                    &order.lowers,
                )?))
            }
        };
        jail::run(descriptors, maker, enter, |caller, files| match &self {
            Self::Index => caller.conclude(index(&files.next()?)),
            Self::Layer(it) => caller.conclude(unpack(files.next()?, &it.layer, it.before, TARGET)),
        })
    }
}

fn index(mut archive: &File) -> Result<Index> {
    let (mut members, mut links) = (Index::new(), Vec::new());
    let mut read = || -> io::Result<()> {
        archive.rewind()?;
        let mut archive = tar::Archive::new(archive);
        // Raw, so that no header is read into memory. The names that matter are short.
        for member in archive.entries_with_seek()?.raw(true).take(MOST_MEMBERS) {
            let member = member?;
            let name = member.path()?.to_string_lossy().into_owned();
            let place = (member.raw_file_position(), member.size());
            match member.link_name()? {
                Some(target) => links.push((format!("{name}/../{}", target.display()), name)),
                None => drop(members.insert(ContainerPath::new(&name), place)),
            }
        }
        Ok(())
    };
    (read().ok()).context("it is not a tar archive. If it is compressed, decompress it first")?;
    // Docker stores a layer that recurs as a link.
    for (target, name) in links {
        let place = members.get(&ContainerPath::new(&target));
        members.extend(place.map(|&place| (ContainerPath::new(&name), place)));
    }
    Ok(members)
}

/// `before` is what the layers beneath it have made.
pub fn unpack(input: impl Read, layer: &Layer, before: Usage, root: &str) -> Result<Usage> {
    let root = rustix::fs::openat(CWD, root, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    let mut unpacker = Unpacker::new(root, before)?;
    let hash = unpacker.unpack(decompressed(input.take(layer.size))?)?;
    ensure!(
        format!("sha256:{}", hex(hash)) == layer.digest,
        "it does not have the digest that the image gives for it"
    );
    Ok(unpacker.used)
}

/// A `docker save` archive does not say how a layer is compressed, so its first bytes have to.
fn decompressed<'a>(layer: impl Read + 'a) -> Result<Box<dyn Read + 'a>> {
    let mut layer = BufReader::with_capacity(1 << 16, layer);
    Ok(match layer.fill_buf()? {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(layer)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            let (source, decoder) = (layer, FrameDecoder::new());
            Box::new(Frames { source, decoder })
        }
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] | [b'B', b'Z', b'h', _, b'1', b'A', b'Y', ..] => {
            bail!("it is compressed with xz or bzip2, and Stockade reads only gzip and zstd")
        }
        _ => Box::new(layer),
    })
}

/// Reads all the frames of a zstd stream. A `zstd:chunked` layer has one for each file, and skippable ones.
struct Frames<R> {
    source: R,
    decoder: FrameDecoder,
}

impl<R: BufRead> Frames<R> {
    /// Reads a frame's header, or all of a skippable frame.
    fn begin_frame(&mut self) -> io::Result<()> {
        match self.decoder.reset(&mut self.source) {
            Err(ReadFrameHeaderError(SkipFrame { length, .. })) => {
                let mut skipped = self.source.by_ref().take(length.into());
                io::copy(&mut skipped, &mut io::sink())?;
                match skipped.limit() {
                    0 => Ok(()),
                    _ => Err(io::Error::other("it ends within a skippable zstd frame")),
                }
            }
            begun => begun.map_err(io::Error::other),
        }
    }
}

impl<R: BufRead> Read for Frames<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.decoder.can_collect() == 0 {
            if !self.decoder.is_finished() {
                self.decoder
                    .decode_blocks(&mut self.source, BlockDecodingStrategy::UptoBlocks(1))
                    .map_err(io::Error::other)?;
            } else if self.source.fill_buf()?.is_empty() {
                return Ok(0);
            } else {
                self.begin_frame()?;
            }
        }
        self.decoder.read(buffer)
    }
}
