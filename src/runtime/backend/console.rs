//! What a jailed program or a guest's kernel prints, kept to explain a failure.

use std::fs::File;
use std::os::fd::OwnedFd;

use rustix::fs::SealFlags;

use base::error::{Context, Error, Result};
use base::{fd, text};

const CAPACITY: usize = 64 * 1024;
const LINES_SHOWN: usize = 8;

/// A file in memory that can't grow. Nobody has to drain it, and a guest can't fill a disk with it.
pub struct Console(pub(super) File);

impl Console {
    pub fn new() -> Result<Self> {
        let make = || -> Result<Self> {
            let file = fd::scratch()?;
            file.set_len(CAPACITY as u64)?;
            let seals = SealFlags::GROW | SealFlags::SHRINK | SealFlags::SEAL;
            rustix::fs::fcntl_add_seals(&file, seals)?;
            Ok(Self(file))
        };
        make().context("make a console")
    }

    pub fn writer(&self) -> Result<OwnedFd> {
        Ok(self.0.try_clone()?.into())
    }

    /// Adds the lines that say most about a failure: those from a kernel's oops on, those up to
    /// its panic, or else the last.
    pub fn explain(&self, error: Error) -> Error {
        let text = fd::text(&self.0, CAPACITY).unwrap_or_default();
        let text = text.split('\0').next().unwrap_or_default();
        let lines = text.lines().map(str::trim);
        let mut lines = Vec::from_iter(lines.filter(|line| !line.is_empty()));
        let first_with = |words| lines.iter().position(|line| line.contains(words));
        if let Some(oops) = first_with("Oops") {
            lines.truncate(oops + LINES_SHOWN);
        } else if let Some(panic) = first_with("Kernel panic") {
            lines.truncate(panic + 1);
        }
        let shown = lines[lines.len().saturating_sub(LINES_SHOWN)..].join(" | ");
        if shown.is_empty() || error.is_refusal() {
            return error;
        }
        let shown = text::from_guest(&shown);
        let mut explained = Error::new(format!("{error}. Its console says: {shown}"));
        explained.is_unenforceable = error.is_unenforceable;
        explained
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_guest_can_neither_grow_the_console_nor_send_escapes_through_it() {
        let console = Console::new().unwrap();
        let mut writer = File::from(console.writer().unwrap());
        writer.write_all(b"one\r\n\x1b[2Jtwo\n").unwrap();
        let explained = console.explain(Error::new("it failed")).to_string();
        assert_eq!(
            explained,
            "it failed. Its console says: one | \\u{1b}[2Jtwo"
        );
        assert!(writer.write_all(&[b'x'; CAPACITY]).is_err());
    }
}
