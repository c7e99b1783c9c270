//! A ClientHello of any version of TLS, in however many records. With ECH, its name is the outer one.

use tls_parser::{TlsExtension, TlsExtensionType, TlsRecordType};

use super::{ALL_THE_REST, Step, Unreadable};
use egress::Host;

const BROKEN: Unreadable = "its ClientHello can't be read";
const CLIENT_HELLO: u8 = 1;

#[derive(Default)]
pub struct Hello {
    message: Vec<u8>,
    /// How much of what is held is in that.
    taken: usize,
}

impl Hello {
    pub fn step(&mut self, held: &[u8]) -> Result<Step, Unreadable> {
        loop {
            let (rest, record) = match tls_parser::parse_tls_raw_record(&held[self.taken..]) {
                Err(error) if error.is_incomplete() => return Ok(Step::More),
                parsed => parsed
                    .ok()
                    .filter(|(_, it)| it.hdr.record_type == TlsRecordType::Handshake)
                    .ok_or(BROKEN)?,
            };
            self.taken = held.len() - rest.len();
            self.message.extend(record.data);
            match self.message[..] {
                [CLIENT_HELLO, a, b, c, ref body @ ..] => {
                    let length = u32::from_be_bytes([0, a, b, c]) as usize;
                    if body.len() >= length {
                        return hosts(body)
                            .filter(|_| body.len() == length)
                            .map(|it| Step::Pass(ALL_THE_REST, it))
                            .ok_or(BROKEN);
                    }
                }
                [CLIENT_HELLO, ..] => {}
                _ => return Err(BROKEN),
            }
        }
    }
}

/// Every byte has to be accounted for, or a server could find a name that was not seen here.
fn hosts(body: &[u8]) -> Option<Vec<Host>> {
    let ([], hello) = tls_parser::parse_tls_handshake_client_hello(body).ok()? else {
        return None;
    };
    let (mut rest, mut hosts) = (hello.ext.unwrap_or_default(), Vec::new());
    while !rest.is_empty() {
        let extension;
        (rest, extension) = tls_parser::parse_tls_extension_unknown(rest).ok()?;
        if let TlsExtension::Unknown(TlsExtensionType::ServerName, data) = extension {
            let (_, TlsExtension::SNI(names)) =
                tls_parser::parse_tls_extension_sni_content(data).ok()?
            else {
                return None;
            };
            // Before the one name come the list's length, the name's type and its length.
            let name = names
                .first()
                .map(|it| it.1)
                .filter(|it| it.len() + 5 == data.len() && it.is_ascii())?;
            hosts.push(Host::parse(str::from_utf8(name).ok()?).ok()?);
        }
    }
    Some(hosts)
}
