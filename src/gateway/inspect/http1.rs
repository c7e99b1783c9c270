//! The requests of HTTP/1. Where two servers could disagree about where one ends, it is unreadable.

use httparse::{EMPTY_HEADER, Header, Request, Status};

use super::{Step, Unreadable, authority};

const MOST_HEADERS: usize = 128;
const MALFORMED: Unreadable = "its request is malformed";
const AMBIGUOUS: Unreadable = "its request's length or host is ambiguous";

pub struct Requests {
    next: Part,
    /// Whether the current request asks for another protocol.
    upgrades: bool,
}

enum Part {
    /// With the bytes of its first line that have passed already.
    Head(Vec<u8>),
    ChunkSize,
    ChunkEnd,
    Trailers,
}

/// Whether even a lenient server could take `line` for a request.
pub fn is_request_line(line: &[u8]) -> bool {
    let line = line.trim_ascii();
    let has_version = line.windows(6).any(|it| {
        (it[0].is_ascii_whitespace() || it[0] == 0x0b) && it[1..].eq_ignore_ascii_case(b"HTTP/")
    });
    // HTTP/0.9 has no version.
    let target = line.strip_prefix(b"GET ").unwrap_or_default().trim_ascii();
    has_version || target.starts_with(b"/") || target.windows(3).any(|it| it == b"://")
}

pub fn may_begin_request(bytes: &[u8]) -> bool {
    let is_token = |it: &&u8| it.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(it);
    let after_method = bytes.trim_ascii_start().iter().find(|it| !is_token(it));
    after_method.is_none_or(u8::is_ascii_whitespace)
}

/// Whether some of the lines end in a bare LF, and whether some end in CRLF.
fn line_ends(bytes: &[u8]) -> (bool, bool) {
    let all = bytes.iter().filter(|&&it| it == b'\n').count();
    let whole = bytes.windows(2).filter(|it| it == b"\r\n").count();
    (all > whole, whole > 0)
}

/// The value of a field that may come only once.
fn field<'a>(fields: &[Header<'a>], name: &str) -> Result<Option<&'a [u8]>, Unreadable> {
    let has_name = |field: &&Header| field.name.eq_ignore_ascii_case(name);
    let mut found = fields.iter().filter(has_name);
    let first = found.next().map(|it| it.value);
    found.next().map_or(Ok(first), |_| Err(AMBIGUOUS))
}

fn content_length(digits: &[u8]) -> Option<u64> {
    let is_plain = digits.len() <= 18 && digits.iter().all(u8::is_ascii_digit);
    let text = str::from_utf8(digits).ok().filter(|_| is_plain)?;
    text.parse().ok()
}

impl Requests {
    pub fn after(gone: Vec<u8>) -> Self {
        Self {
            next: Part::Head(gone),
            upgrades: false,
        }
    }

    pub fn has_upgraded(&self) -> bool {
        self.upgrades && self.is_at_head()
    }

    pub fn is_at_head(&self) -> bool {
        matches!(self.next, Part::Head(_))
    }

    pub fn step(&mut self, held: &[u8]) -> Result<Step, Unreadable> {
        let mut headers = [EMPTY_HEADER; MOST_HEADERS];
        let (length, unread, next) = match &self.next {
            Part::Head(gone) => return self.head(&[gone, held].concat(), gone.len()),
            Part::ChunkSize if !held[0].is_ascii_hexdigit() => return Err(MALFORMED),
            Part::ChunkSize => match httparse::parse_chunk_size(held).map_err(|_| MALFORMED)? {
                Status::Partial => return Ok(Step::More),
                Status::Complete((length, 0)) => (length, 0, Part::Trailers),
                Status::Complete((length, size)) => (length, size, Part::ChunkEnd),
            },
            Part::ChunkEnd => match held {
                [b'\r'] => return Ok(Step::More),
                [b'\r', b'\n', ..] => (2, 0, Part::ChunkSize),
                _ => return Err(MALFORMED),
            },
            Part::Trailers => {
                match httparse::parse_headers(held, &mut headers).map_err(|_| MALFORMED)? {
                    Status::Partial => return Ok(Step::More),
                    Status::Complete((length, fields)) => match field(fields, "host")? {
                        Some(_) => return Err(AMBIGUOUS),
                        None => (length, 0, Part::Head(Vec::new())),
                    },
                }
            }
        };
        if line_ends(&held[..length]).0 {
            return Err(AMBIGUOUS);
        }
        self.next = next;
        let count = unread.checked_add(length as u64).filter(|&it| it < 1 << 62);
        Ok(Step::Pass(count.ok_or(MALFORMED)?, Vec::new()))
    }

    fn head(&mut self, bytes: &[u8], gone: usize) -> Result<Step, Unreadable> {
        let mut headers = [EMPTY_HEADER; MOST_HEADERS];
        let mut request = Request::new(&mut headers);
        let Status::Complete(length) = request.parse(bytes).map_err(|_| MALFORMED)? else {
            return Ok(Step::More);
        };
        if line_ends(bytes[..length].trim_ascii_start()) == (true, true) {
            return Err(AMBIGUOUS);
        }
        let field = |name| field(request.headers, name);
        let is_chunked = |it: &[u8]| it.eq_ignore_ascii_case(b"chunked");
        let next_head = Part::Head(Vec::new());
        let (body, next) = match (field("content-length")?, field("transfer-encoding")?) {
            (None, None) => (0, next_head),
            (Some(digits), None) => (content_length(digits).ok_or(AMBIGUOUS)?, next_head),
            (None, Some(it)) if is_chunked(it) && request.version == Some(1) => {
                (0, Part::ChunkSize)
            }
            _ => return Err(AMBIGUOUS),
        };
        // A server believes the target over the Host field.
        let target = request.path.unwrap_or_default();
        let in_target = match target.split_once("://") {
            _ if target.starts_with('/') || target == "*" => None,
            Some((_, rest)) => rest.split(['/', '?']).next(),
            None => Some(target),
        };
        let named = [in_target.map(str::as_bytes), field("host")?];
        let hosts = Result::from_iter(named.into_iter().flatten().map(authority))?;
        self.upgrades = field("upgrade")?.is_some() || request.method == Some("CONNECT");
        self.next = next;
        Ok(Step::Pass((length - gone) as u64 + body, hosts))
    }
}
