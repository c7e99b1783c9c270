//! Masks what a secret's host sends on a WebSocket, message by message. What the workload sends goes as it is.

use std::io::Cursor;
use std::rc::Rc;

use tungstenite::protocol::frame::FrameHeader;
use tungstenite::protocol::frame::coding::{Data, OpCode};

use egress::secret::{Mask, Masker, Masks};

/// A longer frame is passed on in parts, as the protocol lets anybody on the way do.
const LONGEST: usize = 256 << 10;
const LONGEST_CONTROL: usize = 125;

pub struct Frames {
    masker: Masker,
    /// The frame that is under way, and how much of it is to come.
    current: Option<(FrameHeader, u64)>,
}

impl Frames {
    pub fn new(masks: Rc<Masks>) -> Self {
        Self {
            masker: Masker::new(masks),
            current: None,
        }
    }

    /// Takes what it can from `held`, and adds it to `out`. Returns `None` for what no server may send.
    pub fn step(&mut self, held: &mut Vec<u8>, out: &mut Vec<u8>) -> Option<()> {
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
            let is_extended = header.rsv1 || header.rsv2 || header.rsv3;
            // No extension was offered, and only a client masks its frames in the protocol's sense.
            if is_extended || header.mask.is_some() || is_control && *left > LONGEST_CONTROL as u64
            {
                return None;
            }
            let Some(part) = rest.split_off(..(*left).min(LONGEST as u64) as usize) else {
                break;
            };
            *left -= part.len() as u64;
            let mut outgoing = header.clone();
            outgoing.is_final &= *left == 0;
            let masks = &self.masker.masks;
            let payload = match is_control {
                true => Vec::from_iter(masks.hide(part).into_iter().take(LONGEST_CONTROL)),
                false => self.masker.push(part, outgoing.is_final),
            };
            outgoing.format(payload.len() as u64, out).ok()?;
            out.reserve_exact(payload.len());
            out.extend(payload);
            header.opcode = OpCode::Data(Data::Continue);
            self.current.take_if(|(_, left)| *left == 0);
        }
        held.drain(..held.len() - rest.len());
        Some(())
    }
}

/// However a server's frames are cut, the same ones come out.
pub fn fuzz(bytes: &[u8]) {
    let replay = |piece: usize| {
        let mask = Mask::new("sesame".into(), "placeholder".into());
        let mut frames = Frames::new(Masks::new(vec![mask.into()]).into());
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
