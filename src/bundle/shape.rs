//! Limits on the shape of a JSON text, checked before parsing allocates anything. A few bytes of
//! text can stand for hundreds in memory, so a limit on size alone does not bound that.

use base::error::{Result, bail};

/// The deepest field of the specification is six levels down.
const NESTING_LIMIT: usize = 64;
const COLLECTION_LIMIT: usize = 65_536;
/// Room for the 65,536 groups that the kernel takes, and for a long command line.
const ENTRY_LIMIT: usize = 262_144;

/// Malformed text passes, and is left to the parser.
pub fn check(text: &str) -> Result<()> {
    // For each open list or object, the key that it belongs to.
    let mut open: Vec<&str> = Vec::new();
    let (mut string, mut key) = ("", "");
    let (mut collections, mut entries) = (0, 0);
    let mut bytes = text.bytes().enumerate();
    while let Some((start, byte)) = bytes.next() {
        match byte {
            b'"' => string = &text[start + 1..end_of_string(&mut bytes).unwrap_or(text.len())],
            b':' => key = string,
            b',' => (entries, key) = (entries + 1, ""),
            b'{' | b'[' => {
                open.push(std::mem::take(&mut key));
                (collections, entries) = (collections + 1, entries + 1);
                if open.len() > NESTING_LIMIT {
                    return exceeds(&open, NESTING_LIMIT, "levels of nesting");
                }
                if collections > COLLECTION_LIMIT {
                    return exceeds(&open, COLLECTION_LIMIT, "lists and objects");
                }
            }
            b'}' | b']' => drop(open.pop()),
            _ => continue,
        }
        if entries > ENTRY_LIMIT {
            return exceeds(&open, ENTRY_LIMIT, "entries");
        }
    }
    Ok(())
}

fn end_of_string(bytes: &mut impl Iterator<Item = (usize, u8)>) -> Option<usize> {
    loop {
        match bytes.next()? {
            (end, b'"') => return Some(end),
            (_, b'\\') => drop(bytes.next()),
            _ => {}
        }
    }
}

fn exceeds(open: &[&str], limit: usize, what: &str) -> Result<()> {
    let keys = open.iter().filter(|key| !key.is_empty());
    let keys = keys.flat_map(|key| key.escape_debug().chain(['.']));
    let field: String = keys.take(100).collect();
    match field.trim_end_matches('.') {
        "" => bail!("the file has more than the limit of {limit} {what}"),
        field => bail!("{field}: the file has more than the limit of {limit} {what}"),
    }
}
