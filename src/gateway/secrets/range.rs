//! Requests for a part of a body. Pure.
//!
//! A part can begin or end inside a value, where no mask would know it. So the host is asked for a margin on each side
//! that is as wide as any match. All of that is masked, and the client gets only what it asked for.

use std::ops::Range;

use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::http::response::Parts;
use hyper::{Method, StatusCode};

/// The second is Azure's, whose clients use it for every download.
const HEADERS: [&str; 2] = ["x-ms-range", "range"];
/// These headers may describe the wider part that the host sent, and so would be wrong for the client's.
const DIGESTS: [&str; 3] = ["content-md5", "content-digest", "x-ms-content-crc64"];

/// What a client asked for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Wanted {
    All,
    /// From the first byte to the last.
    Between(u64, u64),
    Last(u64),
    /// A range that is passed on unchanged, since it counts rows or says where to write.
    Other,
}

/// What to do with a response's body.
#[derive(Debug, PartialEq)]
pub enum Cut {
    Whole,
    Part(Part),
    /// Only the margin was within the file.
    Nothing,
}

/// Of a body's `length` bytes, only those that are `kept` go to the client.
#[derive(Debug, PartialEq)]
pub struct Part {
    pub kept: Range<u64>,
    pub length: u64,
}

fn number(digits: &str) -> Option<u64> {
    let digits = digits.trim();
    let is_number = !digits.is_empty() && digits.bytes().all(|it| it.is_ascii_digit());
    is_number.then(|| digits.parse().unwrap_or(u64::MAX))
}

fn one_range(text: &str) -> Option<Wanted> {
    match text.strip_prefix("bytes=")?.split_once('-')? {
        ("", count) => number(count).map(Wanted::Last),
        (first, "") => Some(Wanted::Between(number(first)?, u64::MAX)),
        (first, last) => {
            let (first, last) = (number(first)?, number(last)?);
            (first <= last).then_some(Wanted::Between(first, last))
        }
    }
}

fn lower_case(value: &HeaderValue) -> String {
    String::from_utf8_lossy(value.as_bytes()).to_ascii_lowercase()
}

/// Adds the margins to a request's range.
pub fn widen(method: &Method, headers: &mut HeaderMap, margin: u64) -> Wanted {
    let Some(name) = HEADERS.into_iter().find(|&it| headers.contains_key(it)) else {
        return Wanted::All;
    };
    let text = lower_case(&headers[name]);
    if method != Method::GET || !text.contains("bytes") {
        return Wanted::Other;
    }
    for name in HEADERS {
        headers.remove(name);
    }
    // Any server may answer several ranges, or a malformed one, with the whole.
    let wanted = one_range(&text).unwrap_or(Wanted::All);
    // Many servers take no larger number.
    let wider = |count: u64| i64::try_from(count.checked_add(margin)?).ok();
    let text = match wanted {
        Wanted::Between(first, last) => {
            let last = wider(last).map_or(String::new(), |it| it.to_string());
            format!("bytes={}-{last}", first.saturating_sub(margin))
        }
        Wanted::Last(count) => wider(count).map_or("bytes=0-".into(), |it| format!("bytes=-{it}")),
        Wanted::All | Wanted::Other => return wanted,
    };
    set(headers, name, text);
    wanted
}

fn set(headers: &mut HeaderMap, name: &'static str, text: String) {
    if let Ok(value) = HeaderValue::try_from(text) {
        headers.insert(name, value);
    }
}

/// A `Content-Range`: its unit, the part, and the size of the whole if the host knows that.
fn content_range(text: &str) -> Option<(&str, Range<u64>, Option<u64>)> {
    let (unit, rest) = text.split_at(text.find(|it: char| it.is_ascii_digit())?);
    let (span, size) = rest.split_once('/').unwrap_or((rest, "*"));
    let (first, last) = span.split_once('-')?;
    let (span, size) = (number(first)?..number(last)?.checked_add(1)?, number(size));
    (!span.is_empty() && size.is_none_or(|it| span.end <= it)).then_some((unit, span, size))
}

/// Makes the head of a response with a body fit what the client asked for. `None` if it is a part that may have a
/// piece of a value at an end. `declared` is its `Content-Length`.
pub fn narrow(
    head: &mut Parts,
    wanted: Wanted,
    margin: u64,
    declared: Option<u64>,
    is_encoded: bool,
) -> Option<Cut> {
    let headers = &mut head.headers;
    let is_partial = head.status == StatusCode::PARTIAL_CONTENT;
    if !is_partial && (wanted == Wanted::All || head.status != StatusCode::OK) {
        return Some(Cut::Whole);
    }
    let text = headers.get(header::CONTENT_RANGE).map(lower_case);
    let Some((unit, got, size)) = text.as_deref().and_then(content_range) else {
        return (!is_partial).then_some(Cut::Whole);
    };
    let length = got.end - got.start;
    let is_whole = got.start == 0 && Some(got.end) == size;
    // Some APIs page their rows so.
    if !unit.contains("bytes") && (is_encoded || declared != Some(length)) {
        return Some(Cut::Whole);
    }
    let asked = match wanted {
        Wanted::All | Wanted::Other => return is_whole.then_some(Cut::Whole),
        // The places of compressed bytes mean nothing once they are decoded.
        _ if is_encoded => {
            head.status = StatusCode::OK;
            head.extensions.remove::<hyper::ext::ReasonPhrase>();
            headers.remove(header::CONTENT_RANGE);
            return is_whole.then_some(Cut::Whole);
        }
        Wanted::Between(first, last) => first..last.saturating_add(1),
        Wanted::Last(count) => size?.saturating_sub(count)..size?,
    };
    for name in DIGESTS {
        headers.remove(name);
    }
    if let Some(size) = size.filter(|&it| it <= asked.start) {
        head.status = StatusCode::RANGE_NOT_SATISFIABLE;
        set(headers, "content-range", format!("bytes */{size}"));
        set(headers, "content-length", "0".into());
        return Some(Cut::Nothing);
    }
    // A host may send less than it was asked for, and then so does the gateway.
    let end = asked.end.min(match Some(got.end) == size {
        true => got.end,
        false => got.end.saturating_sub(margin),
    });
    // With no size to tell it otherwise, the client would take that for the file's end.
    let would_mislead = size.is_none() && end < asked.end;
    if got.start > asked.start.saturating_sub(margin) || end <= asked.start || would_mislead {
        return None;
    }
    let size = size.map_or("*".into(), |it| it.to_string());
    let range = format!("bytes {}-{}/{size}", asked.start, end - 1);
    set(headers, "content-range", range);
    set(headers, "content-length", (end - asked.start).to_string());
    headers.remove(header::TRANSFER_ENCODING);
    let kept = asked.start - got.start..end - got.start;
    Some(Cut::Part(Part { kept, length }))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What the host is asked for, and what becomes of its answer, with a margin of 10.
    fn exchange(method: &str, range: &str, answer: &str) -> (String, Option<Cut>) {
        let mut headers = HeaderMap::from_iter([(header::RANGE, range.parse().unwrap())]);
        let wanted = widen(&method.parse().unwrap(), &mut headers, 10);
        let mut head = hyper::Response::new(()).into_parts().0;
        head.status = StatusCode::PARTIAL_CONTENT;
        set(&mut head.headers, "content-range", answer.into());
        let asked = headers.get("range").map(lower_case).unwrap_or_default();
        (asked, narrow(&mut head, wanted, 10, Some(5), false))
    }

    #[test]
    #[rustfmt::skip]
    fn a_part_passes_only_with_its_margins() {
        let part = |kept, length| Some(Cut::Part(Part { kept, length }));
        for (method, range, asked, answer, cut) in [
            ("GET", "bytes=20-29", "bytes=10-39", "bytes 10-39/100", part(10..20, 30)),
            ("GET", "Bytes=3-", "bytes=0-", "bytes 0-99/100", part(3..100, 100)),
            ("GET", "bytes=-5", "bytes=-15", "bytes 85-99/100", part(10..15, 15)),
            ("GET", "bytes=20-99999999999999999999", "bytes=10-", "bytes 10-49/100", part(10..30, 40)),
            ("GET", "bytes=20-", "bytes=10-", "bytes 10-49/*", None),
            ("GET", "bytes=100-", "bytes=90-", "bytes 90-99/100", Some(Cut::Nothing)),
            ("GET", "bytes=20-29", "bytes=10-39", "bytes 20-39/100", None),
            ("GET", "bytes=20-29", "bytes=10-39", "bytes 10-29/100", None),
            ("GET", "bytes=20-29", "bytes=10-39", "", None),
            ("GET", "bytes=0-1,5-6", "", "bytes 0-6/100", None),
            ("GET", "bytes=9-1", "", "bytes 0-99/100", Some(Cut::Whole)),
            ("POST", "bytes=20-29", "bytes=20-29", "bytes 20-29/100", None),
            ("GET", "items=0-4", "items=0-4", "bytes 0-4/100", None),
            ("GET", "0-4", "0-4", "0-4/100", None),
            ("GET", "items=0-1", "items=0-1", "items 0-1/100", Some(Cut::Whole)),
        ] {
            assert_eq!(exchange(method, range, answer), (asked.into(), cut), "{range}: {answer}");
        }
    }
}
