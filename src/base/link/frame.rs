//! Frames, which are all that crosses a link after the greeting.
//!
//! A frame is a header of [`HEADER`] bytes, and for [`Frame::Data`] a payload.
//!
//! | Bytes | Field |
//! |---|---|
//! | 0 | kind |
//! | 1 | lane |
//! | 2 to 5 | session, little-endian |
//! | 6 to 9 | the payload's length or the credit, little-endian |

use crate::error::{Context, Result, bail, ensure};

pub const HEADER: usize = 10;
pub const MAX_PAYLOAD: usize = 64 * 1024;

pub type SessionId = u32;

/// One of the five one-way streams of a session.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    Requests,
    Stdin,
    Replies,
    Stdout,
    Stderr,
}

impl Lane {
    pub const ALL: [Self; 5] = [
        Self::Requests,
        Self::Stdin,
        Self::Replies,
        Self::Stdout,
        Self::Stderr,
    ];

    /// Whether it runs from the guest to the host.
    pub fn is_output(self) -> bool {
        matches!(self, Self::Replies | Self::Stdout | Self::Stderr)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Frame<'a> {
    /// Begins a session. Only the host may.
    Open,
    /// Ends a session.
    Close,
    Data(Lane, &'a [u8]),
    /// The receiver has room for this many more bytes.
    Credit(Lane, u32),
    /// The sender reached the end of its input.
    End(Lane),
    /// The receiver's reader is gone.
    Reset(Lane),
}

impl<'a> Frame<'a> {
    pub fn encode(self, session: SessionId, out: &mut Vec<u8>) {
        let (kind, lane, value) = match self {
            Self::Open => (1, Lane::Requests, 0),
            Self::Close => (2, Lane::Requests, 0),
            Self::Data(lane, payload) => (3, lane, payload.len() as u32),
            Self::Credit(lane, bytes) => (4, lane, bytes),
            Self::End(lane) => (5, lane, 0),
            Self::Reset(lane) => (6, lane, 0),
        };
        out.extend_from_slice(&[kind, lane as u8]);
        out.extend_from_slice(&session.to_le_bytes());
        out.extend_from_slice(&value.to_le_bytes());
        if let Self::Data(_, payload) = self {
            out.extend_from_slice(payload);
        }
    }

    /// The first frame of `input` and the bytes after it, or `None` while it is incomplete.
    ///
    /// A bad header fails before its payload is awaited, so a peer can't make us buffer more than
    /// one frame.
    pub fn decode(input: &'a [u8]) -> Result<Option<(SessionId, Self, &'a [u8])>> {
        let Some((header, rest)) = input.split_first_chunk::<HEADER>() else {
            return Ok(None);
        };
        let [kind, lane, s0, s1, s2, s3, v0, v1, v2, v3] = *header;
        let session = u32::from_le_bytes([s0, s1, s2, s3]);
        let value = u32::from_le_bytes([v0, v1, v2, v3]);
        let lane = *Lane::ALL
            .get(usize::from(lane))
            .with_context(|| format!("a frame names the unknown lane {lane}"))?;
        let frame = match (kind, lane, value) {
            (1, Lane::Requests, 0) => Self::Open,
            (2, Lane::Requests, 0) => Self::Close,
            (3, _, _) => {
                let length = value as usize;
                ensure!(
                    (1..=MAX_PAYLOAD).contains(&length),
                    "a frame has {length} bytes, and 1 to {MAX_PAYLOAD} are allowed"
                );
                let split = rest.split_at_checked(length);
                return Ok(split.map(|(payload, rest)| (session, Self::Data(lane, payload), rest)));
            }
            (4, _, _) => Self::Credit(lane, value),
            (5, _, 0) => Self::End(lane),
            (6, _, 0) => Self::Reset(lane),
            _ => bail!("a frame has the invalid header {header:02x?}"),
        };
        Ok(Some((session, frame, rest)))
    }
}
