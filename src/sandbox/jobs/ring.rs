//! A file that holds the end of a stream, and that can be read while it is written.
//!
//! It begins with the count of all bytes so far, twice, as eight little-endian bytes each. The stream's byte N is
//! N modulo [`SIZE`] bytes after that.

use std::fs::File;
use std::os::unix::fs::FileExt;

use base::error::{Result, bail};
use base::input::MIB;

pub const KEPT: u64 = 10 * MIB;
/// The most that is written at once.
pub const PIECE: usize = 64 << 10;
/// A piece that has not been counted yet overwrites nothing that is kept.
const SIZE: u64 = KEPT + PIECE as u64;
const HEADER: u64 = 16;

pub struct Ring(pub File);

impl Ring {
    /// `count` is that of the bytes so far.
    pub fn append(&self, count: u64, piece: &[u8]) -> Result<()> {
        let (first, rest) = piece.split_at(before_wrap(count, piece.len()));
        self.0.write_all_at(first, HEADER + count % SIZE)?;
        self.0.write_all_at(rest, HEADER)?;
        self.set_count(count + piece.len() as u64)
    }

    pub fn set_count(&self, count: u64) -> Result<()> {
        let header = [count.to_le_bytes(); 2];
        Ok(self.0.write_all_at(header.as_flattened(), 0)?)
    }

    pub fn count(&self) -> Result<u64> {
        // The two differ if the read has met a write.
        for _ in 0..100 {
            let mut header = [[0; 8]; 2];
            self.fill(header.as_flattened_mut(), 0)?;
            if header[0] == header[1] {
                return Ok(u64::from_le_bytes(header[0]));
            }
        }
        bail!("the job's output is damaged")
    }

    /// All that is kept from the byte `from` on, and the number of its first byte.
    pub fn read(&self, from: u64) -> Result<(u64, Vec<u8>)> {
        let end = self.count()?;
        let start = from.clamp(end.saturating_sub(KEPT), end);
        let mut bytes = vec![0; (end - start) as usize];
        let (first, rest) = bytes.split_at_mut(before_wrap(start, (end - start) as usize));
        self.fill(first, HEADER + start % SIZE)?;
        self.fill(rest, HEADER)?;
        let intact = self.count()?.saturating_sub(KEPT).clamp(start, end);
        bytes.drain(..(intact - start) as usize);
        Ok((intact, bytes))
    }

    /// After a power cut the file may be shorter than its count says, and what is missing reads as zeros.
    fn fill(&self, bytes: &mut [u8], offset: u64) -> Result<()> {
        match self.0.read_exact_at(bytes, offset) {
            Err(error) if error.kind() == std::io::ErrorKind::UnexpectedEof => Ok(()),
            read => Ok(read?),
        }
    }
}

fn before_wrap(start: u64, length: usize) -> usize {
    length.min((SIZE - start % SIZE) as usize)
}
