//! Finds the hosts that a client names in what it sends: in a ClientHello, and in each plain request.
//!
//! Pure. A message that names a host is held until it is whole and has been judged. Any other protocol
//! passes as it comes, and what a server says is never read.

mod hello;
mod http1;
mod http2;

use std::mem::take;
use std::ops::ControlFlow::{self, Break, Continue};

pub use self::hello::{HANDSHAKE, Hello};
use egress::Host;

/// The most bytes in a request's head, a ClientHello or a block of HTTP/2 headers.
pub const LONGEST: usize = 64 << 10;
const TOO_LONG: Unreadable = "its headers are longer than 64 KiB";
const NAMELESS: Unreadable = "it names no host, at an address that a name in egress_deny has";

/// Why a connection can't be judged, and so is denied.
pub type Unreadable = &'static str;

#[derive(Debug, PartialEq)]
pub enum Step {
    /// Nothing may go until more has come.
    More,
    /// This many bytes may go, if these hosts may be asked for. Some of them may be still to come.
    Pass(u64, Vec<Host>),
}

pub const ALL_THE_REST: u64 = u64::MAX;

pub struct Inspector {
    state: State,
    /// Whether a ClientHello or a request that names no host counts as unreadable.
    needs_host: bool,
}

enum State {
    /// The protocol is not known yet. These bytes of the first line have passed, since no server acts on half a line.
    Opening(Vec<u8>),
    Hello(Hello),
    Http1(http1::Requests),
    Http2(Box<http2::Frames>),
}

impl Inspector {
    pub fn new(needs_host: bool) -> Self {
        let state = State::Opening(Vec::new());
        Self { state, needs_host }
    }

    /// `held` is all that has come and not yet been passed.
    pub fn step(&mut self, held: &[u8]) -> Result<Step, Unreadable> {
        let mut is_head = false;
        let step = match &mut self.state {
            _ if held.is_empty() => Step::More,
            State::Opening(gone) => match opening(gone, held)? {
                Continue(step) => step,
                Break(protocol) => {
                    self.state = protocol;
                    return self.step(held);
                }
            },
            State::Hello(hello) => {
                is_head = true;
                hello.step(held)?
            }
            State::Http1(requests) => {
                is_head = requests.is_at_head();
                let step = requests.step(held)?;
                // The server may switch protocols. Whatever comes is judged as on a new connection.
                if requests.has_upgraded() {
                    self.state = State::Opening(Vec::new());
                }
                step
            }
            State::Http2(frames) => {
                let step = frames.step(held)?;
                is_head = take(&mut frames.has_begun_request);
                step
            }
        };
        match step {
            Step::More if held.len() > LONGEST => Err(TOO_LONG),
            Step::Pass(_, hosts) if self.needs_host && is_head && hosts.is_empty() => Err(NAMELESS),
            step => Ok(step),
        }
    }
}

/// Breaks with the protocol's own state once the protocol is known.
fn opening(gone: &mut Vec<u8>, held: &[u8]) -> Result<ControlFlow<State, Step>, Unreadable> {
    let pass = |count: u64| Ok(Continue(Step::Pass(count, Vec::new())));
    match held {
        _ if !gone.is_empty() => {}
        // Any TLS record, since some servers let an alert come before the ClientHello.
        [0x14..=0x18] => return Ok(Continue(Step::More)),
        // Some servers take any version for the first record.
        [0x15 | 0x16, 0..=2 | 4..=0x0f, ..] if held.len() < 6 => return Ok(Continue(Step::More)),
        [0x14..=0x18, 3, ..]
        | [0x16, 0..=0x0f, _, 1..=255, _, 1, ..]
        | [0x16, 0..=0x0f, _, _, 1..=255, 1, ..]
        | [0x15, 0..=0x0f, _, 0, 2, 1, ..] => return Ok(Break(State::Hello(Hello::default()))),
        _ => {}
    }
    let Some(end) = held.iter().position(|&byte| byte == b'\n') else {
        gone.extend(held);
        return match gone.len() > LONGEST {
            true if http1::may_begin_request(gone) => Err(TOO_LONG),
            true => pass(ALL_THE_REST),
            false => pass(held.len() as u64),
        };
    };
    let line = [&gone[..], &held[..=end]].concat();
    if line.trim_ascii().is_empty() {
        gone.clear();
        pass(end as u64 + 1)
    } else if http2::PREFACE.starts_with(&line) {
        Ok(Break(State::Http2(http2::Frames::after(gone.len()).into())))
    } else if http1::is_request_line(&line) {
        Ok(Break(State::Http1(http1::Requests::after(take(gone)))))
    } else {
        pass(ALL_THE_REST)
    }
}

/// The first host that a connection names, given all of its bytes so far. `None` asks for more.
pub fn first_host(mut bytes: &[u8]) -> Result<Option<Host>, Unreadable> {
    let mut inspector = Inspector::new(false);
    if bytes.len() > LONGEST {
        return Err(TOO_LONG);
    }
    while let Step::Pass(count, hosts) = inspector.step(bytes)? {
        if !hosts.is_empty() {
            return Ok(hosts.into_iter().next());
        }
        bytes = bytes.get(count as usize..).ok_or("it names no host")?;
    }
    Ok(None)
}

/// An authority as a request writes it. Its port is the server's business.
pub fn authority(bytes: &[u8]) -> Result<Host, Unreadable> {
    let text = str::from_utf8(bytes).ok().filter(|it| it.is_ascii());
    let host = text.and_then(|it| Host::with_port(it).ok());
    host.map(|(host, _)| host)
        .ok_or("its request names something that is not a host")
}

/// The hosts in `bytes` if they come `piece` at a time, and how many bytes had gone by the end or the denial.
pub fn replay(bytes: &[u8], piece: usize) -> (Result<Vec<String>, Unreadable>, usize) {
    let mut inspector = Inspector::new(false);
    let mut hosts = Vec::new();
    let (mut gone, mut come) = (0, 0);
    loop {
        match inspector.step(&bytes[gone..come]) {
            Err(why) => return (Err(why), gone),
            Ok(Step::More) if come == bytes.len() => return (Ok(hosts), gone),
            Ok(Step::More) => come = bytes.len().min(come + piece),
            Ok(Step::Pass(count, named)) => {
                assert!(count > 0);
                hosts.extend(named.iter().map(Host::to_string));
                gone = bytes.len().min(gone.saturating_add(count as usize));
                come = come.max(gone);
            }
        }
    }
}

#[cfg(test)]
mod tests;
