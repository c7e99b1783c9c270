//! Decompresses, unpacks and checks an image's layers. It runs in a jail.

use std::io::{self, BufRead, BufReader, Read};

use rustix::fs::{CWD, Mode, OFlags};
use ruzstd::decoding::errors::{FrameDecoderError, ReadFrameHeaderError};
use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::hex;
use crate::archive::Unpacker;
use base::error::{Context, Result, bail, ensure};

#[derive(Serialize, Deserialize)]
pub struct Layer {
    /// As it is stored.
    pub size: u64,
    /// Of its contents when they are not compressed.
    pub digest: String,
}

/// Returns the size of what it has made beneath `root`.
pub fn unpack(mut input: impl Read, layers: &[Layer], root: &str) -> Result<u64> {
    let root = rustix::fs::openat(CWD, root, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    let mut unpacker = Unpacker::new(root)?;
    for (number, layer) in (1..).zip(layers) {
        let mut hash = Sha256::new();
        let stream = decompressed(input.by_ref().take(layer.size));
        let unpacked = stream.and_then(|it| unpacker.unpack(Hashed(it, &mut hash)));
        unpacked.with_context(|| format!("layer {number}"))?;
        ensure!(
            format!("sha256:{}", hex(hash)) == layer.digest,
            "layer {number} does not have the digest that the image gives for it"
        );
    }
    Ok(unpacker.used)
}

struct Hashed<'a, R>(R, &'a mut Sha256);

impl<R: Read> Read for Hashed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        self.1.update(&buffer[..count]);
        Ok(count)
    }
}

/// A `docker save` archive does not say how a layer is compressed, so its first bytes have to.
fn decompressed<'a>(layer: impl Read + 'a) -> Result<Box<dyn Read + 'a>> {
    let mut layer = BufReader::with_capacity(1 << 16, layer);
    Ok(match layer.fill_buf()? {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(layer)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            let decoder = FrameDecoder::new();
            Box::new(Frames {
                source: layer,
                decoder,
            })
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
            Err(FrameDecoderError::ReadFrameHeaderError(ReadFrameHeaderError::SkipFrame {
                length,
                ..
            })) => {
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
