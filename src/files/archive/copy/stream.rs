//! A copy on its way to or from a sandbox's init.
//!
//! Tar will not do. It gives a file's size before its bytes, so it can't take back a file that changed while it was
//! read, and a tar archive that is cut between two entries looks whole.
//!
//! A record is a byte for its kind, a number of eight bytes, a length of four, and that many bytes.
//! The numbers are little-endian.

use std::io::{ErrorKind, Read, Write};

use super::{CHUNK, Entry, Sink};
use base::error::{Context, Result, bail, ensure};

const HEADER: usize = 13;
/// More than the JSON of two of the longest paths.
const LONGEST: usize = 16 * CHUNK;

/// With an [`Entry`], as JSON.
const BEGIN: u8 = 1;
/// With an offset, and the bytes there.
const DATA: u8 = 2;
/// With the file's size.
const WHOLE: u8 = 3;
const ABANDONED: u8 = 4;
const FINISH: u8 = 5;

pub struct Writer<W>(pub W);

impl<W: Write> Writer<W> {
    fn record(&mut self, kind: u8, number: u64, bytes: &[u8]) -> Result<()> {
        let length = bytes.len() as u32;
        let header = [&[kind][..], &number.to_le_bytes(), &length.to_le_bytes()];
        self.0.write_all(&header.concat())?;
        Ok(self.0.write_all(bytes)?)
    }
}

impl<W: Write> Sink for Writer<W> {
    fn begin(&mut self, entry: &Entry) -> Result<()> {
        self.record(BEGIN, 0, &serde_json::to_vec(entry)?)
    }

    fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.record(DATA, offset, bytes)
    }

    fn end(&mut self, size: Option<u64>) -> Result<()> {
        self.record(size.map_or(ABANDONED, |_| WHOLE), size.unwrap_or(0), &[])
    }

    fn finish(&mut self) -> Result<()> {
        self.record(FINISH, 0, &[])?;
        Ok(self.0.flush()?)
    }
}

/// Returns whether the copy came to its end. If not, its sender has failed or is gone.
pub fn read(input: &mut dyn Read, sink: &mut dyn Sink) -> Result<bool> {
    let mut fill = |buffer: &mut [u8]| match input.read_exact(buffer) {
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => Ok(false),
        read => read.map(|()| true),
    };
    let (mut header, mut buffer) = ([0; HEADER], vec![0; LONGEST]);
    while fill(&mut header)? {
        let [kind, number @ .., l0, l1, l2, l3] = header;
        let number = u64::from_le_bytes(number);
        let length = u32::from_le_bytes([l0, l1, l2, l3]) as usize;
        ensure!(length <= LONGEST, "the copy has a record of {length} bytes");
        let bytes = &mut buffer[..length];
        if !fill(bytes)? {
            break;
        }
        match kind {
            BEGIN => {
                // The parser's own message would quote the sender's text.
                let entry = serde_json::from_slice(bytes).ok();
                sink.begin(&entry.context("the copy has a malformed entry")?)?
            }
            DATA => sink.write(number, bytes)?,
            WHOLE => sink.end(Some(number))?,
            ABANDONED => sink.end(None)?,
            FINISH => return sink.finish().map(|()| true),
            _ => bail!("the copy has a record of the unknown kind {kind}"),
        }
    }
    Ok(false)
}
