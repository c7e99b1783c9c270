//! The frames of HTTP/2 without TLS, as gRPC speaks it inside a cluster. Only headers are read.

use loona_hpack::Decoder;

use super::{LONGEST, Step, Unreadable, authority};

pub const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
const MALFORMED: Unreadable = "its HTTP/2 is malformed";

const HEADERS: u8 = 1;
const PUSH_PROMISE: u8 = 5;
const CONTINUATION: u8 = 9;
const END_HEADERS: u8 = 0x04;
const PADDED: u8 = 0x08;
const PRIORITY: u8 = 0x20;
const FRAME_HEAD: usize = 9;

pub struct Frames {
    /// The part of the preface that is still to come.
    preface: &'static [u8],
    decoder: Decoder<'static>,
    /// The last headers were a request's, and not its trailers.
    pub has_begun_request: bool,
}

/// A frame's whole length, its type and its flags.
fn head(bytes: &[u8]) -> Option<(usize, u8, u8)> {
    let &[high, middle, low, kind, flags, ..] = bytes.first_chunk::<FRAME_HEAD>()?;
    let length = u32::from_be_bytes([0, high, middle, low]) as usize;
    Some((FRAME_HEAD + length, kind, flags))
}

/// The part of a HEADERS frame's payload that holds headers.
fn fragment(mut payload: &[u8], flags: u8) -> Option<&[u8]> {
    if flags & PADDED != 0 {
        let (&padding, rest) = payload.split_first()?;
        payload = rest.get(..rest.len().checked_sub(padding.into())?)?;
    }
    payload.get(if flags & PRIORITY != 0 { 5 } else { 0 }..)
}

impl Frames {
    /// `gone` bytes of the preface have passed.
    pub fn after(gone: usize) -> Self {
        let mut decoder = Decoder::new();
        decoder.set_max_allowed_table_size(LONGEST);
        Self {
            preface: &PREFACE[gone..],
            decoder,
            has_begun_request: false,
        }
    }

    pub fn step(&mut self, held: &[u8]) -> Result<Step, Unreadable> {
        if !self.preface.is_empty() {
            let count = held.len().min(self.preface.len());
            self.preface = self.preface.strip_prefix(&held[..count]).ok_or(MALFORMED)?;
            return Ok(Step::Pass(count as u64, Vec::new()));
        }
        let (mut block, mut end) = (Vec::new(), 0);
        loop {
            let Some((length, kind, flags)) = head(&held[end..]) else {
                return Ok(Step::More);
            };
            match (end, kind) {
                (0, HEADERS) | (1.., CONTINUATION) => {}
                (1.., _) | (0, CONTINUATION | PUSH_PROMISE) => return Err(MALFORMED),
                (0, _) => return Ok(Step::Pass(length as u64, Vec::new())),
            }
            let Some(payload) = held.get(end + FRAME_HEAD..end + length) else {
                return Ok(Step::More);
            };
            block.extend(match kind {
                HEADERS => fragment(payload, flags).ok_or(MALFORMED)?,
                _ => payload,
            });
            end += length;
            if flags & END_HEADERS != 0 {
                break;
            }
        }
        // One byte can repeat a field from the table, so no more are kept than a request may have.
        let mut hosts = Vec::new();
        let decoded = self.decoder.decode_with_cb(&block, |name, value| {
            self.has_begun_request |= name.starts_with(b":");
            if (*name == *b":authority" || name.eq_ignore_ascii_case(b"host")) && hosts.len() < 3 {
                hosts.push(authority(&value));
            }
        });
        decoded.ok().filter(|()| hosts.len() < 3).ok_or(MALFORMED)?;
        Ok(Step::Pass(end as u64, Result::from_iter(hosts)?))
    }
}
