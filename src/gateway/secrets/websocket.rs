//! Masks what a secret's host sends on a WebSocket, message by message. What the workload sends goes as it is.

use std::io::{self, Cursor};
use std::rc::Rc;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tungstenite::protocol::frame::FrameHeader;
use tungstenite::protocol::frame::coding::{Data, OpCode};

use crate::socket::CHUNK;
use egress::secret::{Masker, Masks};

/// A longer frame is passed on in parts, as the protocol lets anybody on the way do.
const LONGEST: usize = 256 << 10;
const LONGEST_CONTROL: usize = 125;

struct Frames {
    masks: Rc<Masks>,
    masker: Masker,
    /// The frame that is under way, and how much of it is to come.
    current: Option<(FrameHeader, u64)>,
}

impl Frames {
    fn new(masks: Rc<Masks>) -> Self {
        Self {
            masker: Masker::new(masks.clone()),
            masks,
            current: None,
        }
    }

    /// Takes what it can from `held`, and adds it to `out`. Returns `None` for what no server may send.
    fn step(&mut self, held: &mut Vec<u8>, out: &mut Vec<u8>) -> Option<()> {
        let mut rest = &held[..];
        loop {
            if self.current.is_none() {
                let mut cursor = Cursor::new(rest);
                self.current = FrameHeader::parse(&mut cursor).ok()?;
                rest = &rest[cursor.position() as usize..];
            }
            let Some((header, left)) = &mut self.current else {
                break;
            };
            let is_control = matches!(header.opcode, OpCode::Control(_));
            // No extension was offered, and only a client masks.
            if header.rsv1
                || header.rsv2
                || header.rsv3
                || header.mask.is_some()
                || is_control && *left > LONGEST_CONTROL as u64
            {
                return None;
            }
            let Some((part, after)) = rest.split_at_checked((*left).min(LONGEST as u64) as usize)
            else {
                break;
            };
            (rest, *left) = (after, *left - part.len() as u64);
            let is_final = header.is_final && *left == 0;
            let mut payload = if is_control {
                self.masks.hide(part)
            } else {
                self.masker.push(part, is_final)
            };
            payload.truncate(if is_control {
                LONGEST_CONTROL
            } else {
                usize::MAX
            });
            FrameHeader {
                is_final,
                ..header.clone()
            }
            .format(payload.len() as u64, out)
            .ok()?;
            out.reserve_exact(payload.len());
            out.extend(payload);
            header.opcode = OpCode::Data(Data::Continue);
            self.current.take_if(|(_, left)| *left == 0);
        }
        held.drain(..held.len() - rest.len());
        Some(())
    }
}

pub async fn join(
    client: impl AsyncRead + AsyncWrite,
    server: impl AsyncRead + AsyncWrite,
    masks: Rc<Masks>,
) -> io::Result<()> {
    let (mut from_client, mut to_client) = tokio::io::split(client);
    let (mut from_server, mut to_server) = tokio::io::split(server);
    let outward = async {
        tokio::io::copy(&mut from_client, &mut to_server).await?;
        to_server.shutdown().await
    };
    let inward = async {
        let (mut frames, mut held) = (Frames::new(masks), Vec::with_capacity(CHUNK));
        while from_server.read_buf(&mut held).await? > 0 {
            let mut out = Vec::new();
            frames
                .step(&mut held, &mut out)
                .ok_or(io::ErrorKind::InvalidData)?;
            // A client that is slow to take a long frame must not cost its room twice.
            if !out.is_empty() {
                held.shrink_to(CHUNK);
            }
            to_client.write_all(&out).await?;
            to_client.flush().await?;
        }
        to_client.shutdown().await
    };
    tokio::try_join!(outward, inward).map(drop)
}

/// However a server's frames are cut, the same ones come out.
pub fn fuzz(bytes: &[u8]) {
    let replay = |piece: usize| {
        let mut frames = Frames::new(
            Masks::new(vec![
                egress::secret::Mask::new("sesame".into(), "placeholder".into()).into(),
            ])
            .into(),
        );
        let mut held = Vec::new();
        let mut out = Vec::new();
        let is_valid = bytes.chunks(piece).all(|it| {
            held.extend(it);
            frames.step(&mut held, &mut out).is_some()
        });
        (is_valid, out)
    };
    assert_eq!(replay(usize::MAX), replay(3));
}
