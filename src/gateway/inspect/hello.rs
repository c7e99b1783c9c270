//! The one reader of the name in a ClientHello, of any version of TLS and in however many records.
//!
//! rustls can't serve here: it rejects old clients such as busybox's, and hides a name that is an address.
//! With ECH, the name is the outer one.

use super::{ALL_THE_REST, Step, Unreadable};
use egress::Host;

const BROKEN: Unreadable = "its ClientHello can't be read";
/// The type of a TLS record, and so the first byte of a connection in TLS.
pub const HANDSHAKE: u8 = 0x16;
const CLIENT_HELLO: u8 = 1;
const SERVER_NAME: [u8; 2] = [0, 0];
const LONGEST_RECORD: usize = (16 << 10) + 256;
const VERSION_AND_RANDOM: usize = 34;

#[derive(Default)]
pub struct Hello {
    message: Vec<u8>,
    /// How many of the held bytes have gone into `message`.
    taken: usize,
}

impl Hello {
    pub fn step(&mut self, held: &[u8]) -> Result<Step, Unreadable> {
        while let Some((&[kind, _, _, high, low], rest)) = held[self.taken..].split_first_chunk() {
            let length = usize::from(u16::from_be_bytes([high, low]));
            let record = match rest.get(..length) {
                _ if length > LONGEST_RECORD => return Err(BROKEN),
                None => break,
                Some(_) if kind != HANDSHAKE => return Err(BROKEN),
                Some(record) => record,
            };
            self.taken = held.len() - rest.len() + length;
            self.message.extend(record);
            let mut rest = self.message.strip_prefix(&[CLIENT_HELLO]).ok_or(BROKEN)?;
            if let Some(body) = field(&mut rest, 3) {
                let hosts = hosts(body).filter(|_| rest.is_empty()).ok_or(BROKEN)?;
                return Ok(Step::Pass(ALL_THE_REST, hosts));
            }
        }
        Ok(Step::More)
    }
}

/// Takes from `bytes` a length that is `width` bytes wide, and returns the field of that length which follows.
fn field<'a>(bytes: &mut &'a [u8], width: usize) -> Option<&'a [u8]> {
    let digits = bytes.split_off(..width)?.iter();
    bytes.split_off(..digits.fold(0, |sum, &digit| sum << 8 | usize::from(digit)))
}

/// The same for a field that nothing may follow. A server could find a name in bytes that were not read here.
fn last_field(mut bytes: &[u8], width: usize) -> Option<&[u8]> {
    field(&mut bytes, width).filter(|_| bytes.is_empty())
}

fn hosts(body: &[u8]) -> Option<Vec<Host>> {
    let mut rest = body.get(VERSION_AND_RANDOM..)?;
    let _session = field(&mut rest, 1).filter(|it| it.len() <= 32)?;
    let _ciphers = field(&mut rest, 2).filter(|it| it.len() % 2 == 0)?;
    let _compressions = field(&mut rest, 1)?;
    if !rest.is_empty() {
        rest = last_field(rest, 2)?;
    }
    let mut hosts = Vec::new();
    while !rest.is_empty() {
        let kind = rest.split_off(..2)?;
        let extension = field(&mut rest, 2)?;
        if kind == SERVER_NAME {
            // The list has to hold a single name, which follows a byte for its type.
            let name = last_field(last_field(extension, 2)?.get(1..)?, 2)?;
            let name = str::from_utf8(name).ok().filter(|it| it.is_ascii())?;
            hosts.push(Host::parse(name).ok()?);
        }
    }
    Some(hosts)
}
