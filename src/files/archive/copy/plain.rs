//! A copy in the form that any program reads: a file as its bytes, and a folder as a tar archive of what it holds.

use std::io::{self, Read, Write};

use tar::EntryType;

use super::{Entry, Kind, Sink};
use base::error::Result;

const TAR_BLOCK: u64 = 512;

pub struct Writer<W> {
    out: W,
    is_archive: bool,
    /// How much of the present file is written, and how much its header has promised.
    written: u64,
    promised: u64,
}

impl<W: Write> Writer<W> {
    pub fn new(out: W) -> Self {
        Self {
            out,
            is_archive: false,
            written: 0,
            promised: u64::MAX,
        }
    }

    fn pad_to(&mut self, offset: u64) -> Result<()> {
        let mut zeros = io::repeat(0).take(offset.saturating_sub(self.written));
        self.written += io::copy(&mut zeros, &mut self.out)?;
        Ok(())
    }
}

impl<W: Write> Sink for Writer<W> {
    fn begin(&mut self, entry: &Entry) -> Result<()> {
        if entry.path.is_empty() {
            self.is_archive = matches!(entry.kind, Kind::Folder);
            return Ok(());
        }
        let (kind, size, target) = match &entry.kind {
            Kind::Folder => (EntryType::Directory, 0, None),
            Kind::File(size) => (EntryType::Regular, *size, None),
            Kind::Link(target) => (EntryType::Symlink, 0, Some(target)),
            Kind::HardLink(first) => (EntryType::Link, 0, Some(first)),
        };
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(kind);
        header.set_size(size);
        header.set_mode(entry.mode.unwrap_or(0));
        header.set_uid(entry.owner.0.into());
        header.set_gid(entry.owner.1.into());
        header.set_mtime(entry.modified.map_or(0, |it| it.0.max(0).unsigned_abs()));
        // Only for the headers, of which a long name takes several.
        let mut builder = tar::Builder::new(Vec::new());
        match target {
            Some(target) => builder.append_link(&mut header, &entry.path, target)?,
            None => builder.append_data(&mut header, &entry.path, io::empty())?,
        }
        (self.written, self.promised) = (0, size);
        Ok(self.out.write_all(builder.get_ref())?)
    }

    fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.pad_to(offset.min(self.promised))?;
        let count = (self.promised - self.written).min(bytes.len() as u64);
        self.written += count;
        Ok(self.out.write_all(&bytes[..count as usize])?)
    }

    fn end(&mut self, size: Option<u64>) -> Result<()> {
        self.pad_to(match self.is_archive {
            true => self.promised.next_multiple_of(TAR_BLOCK),
            false => size.unwrap_or(0),
        })
    }

    fn finish(&mut self) -> Result<()> {
        if self.is_archive {
            self.out.write_all(&[0; 2 * TAR_BLOCK as usize])?;
        }
        Ok(self.out.flush()?)
    }
}
