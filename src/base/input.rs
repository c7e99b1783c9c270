//! Reading what people and engines write: bounded in size, and tolerant of how it was saved.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};

use crate::error::{Context, Error, Result, ensure};

pub const MIB: u64 = 1 << 20;

/// Reads a text file of at most `limit` bytes.
pub fn read_path(path: &Path, limit: u64) -> Result<String> {
    let file = File::open(path).with_context(|| format!("open {}", path.display()))?;
    read_text(file, limit).with_context(|| format!("read {}", path.display()))
}

/// Like `read_path`, for a file that the caller did not name: a FIFO in its place can't hang us.
pub fn read_regular(path: &Path, limit: u64) -> Result<String> {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = rustix::fs::open(path, flags, Mode::empty());
    let file = File::from(file.with_context(|| format!("open {}", path.display()))?);
    let read = || {
        ensure!(file.metadata()?.is_file(), "it is not a regular file");
        read_text(&file, limit)
    };
    read().with_context(|| format!("read {}", path.display()))
}

/// Reads at most `limit` bytes of UTF-8, or of UTF-16 with a byte-order mark, without the mark.
pub fn read_text(source: impl Read, limit: u64) -> Result<String> {
    let bytes = read_bytes(source, limit)?;
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        let units: Vec<u16> = rest.as_chunks().0.iter().map(|&pair| unit(pair)).collect();
        String::from_utf16(&units).map_err(|_| Error::new("it is not valid UTF-16"))
    };
    let mut text = match bytes.as_slice() {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes)?,
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes)?,
        _ => String::from_utf8(bytes).map_err(|error| {
            let offset = error.utf8_error().valid_up_to();
            Error::new(format!("byte {offset} is not valid UTF-8"))
        })?,
    };
    if text.starts_with('\u{feff}') {
        text.remove(0);
    }
    Ok(text)
}

pub fn read_bytes(source: impl Read, limit: u64) -> Result<Vec<u8>> {
    // Room for a typical config.json, so that it takes one read.
    let mut bytes = Vec::with_capacity(32 << 10);
    source.take(limit + 1).read_to_end(&mut bytes)?;
    let fits = bytes.len() as u64 <= limit;
    ensure!(fits, "it is larger than the limit of {} KiB", limit >> 10);
    Ok(bytes)
}

/// A sentence that points from a mistyped word to the nearest valid one, or lists them all.
pub fn suggest(word: &str, valid: &[&str]) -> String {
    let word: String = word.chars().take(64).flat_map(char::to_lowercase).collect();
    let distance = |name: &str| strsim::damerau_levenshtein(&word, &name.to_lowercase());
    match valid.iter().min_by_key(|name| distance(name)) {
        Some(name) if distance(name) <= name.len() / 2 => format!("Did you mean {name}?"),
        _ => format!("Use one of: {}.", valid.join(", ")),
    }
}

/// The paths in a folder, in no order.
pub fn list(folder: impl AsRef<Path>) -> std::io::Result<Vec<PathBuf>> {
    std::fs::read_dir(folder)?
        .map(|entry| Ok(entry?.path()))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_byte_order_mark_is_not_part_of_the_text() {
        for bytes in [&b"\xef\xbb\xbfab"[..], b"\xff\xfea\0b\0", b"\xfe\xff\0a\0b"] {
            assert_eq!(read_text(bytes, 10).unwrap(), "ab");
        }
    }

    #[test]
    fn an_endless_source_is_refused() {
        let error = read_text(std::io::repeat(b'a'), MIB).unwrap_err();
        assert!(error.to_string().contains("limit of 1024 KiB"));
    }

    #[test]
    fn only_a_near_word_is_suggested() {
        let suggest = |word| suggest(word, &["trusted", "standard"]);
        assert_eq!(suggest("Standrad"), "Did you mean standard?");
        assert_eq!(suggest("x"), "Use one of: trusted, standard.");
    }
}
