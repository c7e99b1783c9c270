//! Puts values in the places of placeholders in a request's head. Pure.

use std::rc::Rc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_PAD_INDIFFERENT as BASE64;
use hyper::StatusCode;
use hyper::header::{HeaderMap, HeaderName, HeaderValue};
use hyper::http::request::Parts;
use memchr::memmem;

use super::range::{self, Wanted};
use super::vault::Entry;
use crate::decrypt::{self, Refusal, words};
use crate::inspect::LONGEST;
use egress::secret::deposit::Deposit;
use egress::secret::{self, Mask, Masks, Place, Swap};
use egress::tally::{Misplaced, SecretUse};

const TOO_LONG: &str = "a request to a secret's host has more than 64 KiB of headers";
const COLON: &str =
    "a value with a colon can't be the user in Basic credentials for a secret's host";
const UNFIT: &str = "a header for a secret's host can't hold the value";

/// What is needed to mask the response to a request.
pub struct Notes {
    pub masks: Rc<Masks>,
    pub wanted: Wanted,
}

/// Also returns where placeholders were found. After an error, `head` must not be sent.
pub fn rewrite(
    head: &mut Parts,
    vault: &[Entry],
    place: &Place,
) -> Result<(Notes, Vec<SecretUse>), Refusal> {
    let host = place.name.as_str();
    let url = head.uri.to_string();
    let headers = &mut head.headers;
    let decoded = |it| basic(it).map_or_else(|| it.as_bytes().into(), |(_, text)| text);
    let texts = Vec::from_iter(headers.values().map(decoded));
    let mut uses = Vec::new();
    let mut swaps = Vec::new();
    // Two containers may have one value, and each is to see its own placeholder. So the masks of swapped values go first.
    let (mut masks, mut later_masks) = (Vec::new(), Vec::new());
    for entry in vault {
        if entry.count_placeholders(url.as_bytes(), 0) > 0 {
            uses.push(entry.sent_to(host, Some(Misplaced::Url)));
        }
        let placeholder = entry.placeholder.as_bytes();
        let has_placeholder = |text: &Vec<u8>| memmem::find(text, placeholder).is_some();
        let is_sent = texts.iter().any(has_placeholder);
        if is_sent && entry.grant.covers(place) {
            uses.push(entry.sent_to(host, None));
            swaps.push(Swap {
                from: placeholder,
                to: entry.value(),
            });
            masks.extend(entry.masks());
            continue;
        }
        uses.extend(is_sent.then(|| entry.sent_to(host, Some(Misplaced::OtherHost))));
        // A host could guess at a value by what gets masked, so only the secret's own hosts get its masks.
        if entry.grant.hosts.iter().any(|it| it.name == place.name) {
            later_masks.extend(entry.masks());
        }
    }
    for value in headers.values_mut() {
        let substituted = substitute(value, &swaps, &mut masks);
        substituted.map_err(|why| Refusal(StatusCode::BAD_REQUEST, why.into()))?;
    }
    let length = |(name, value): (&HeaderName, &HeaderValue)| name.as_str().len() + value.len();
    if headers.iter().map(length).sum::<usize>() > LONGEST {
        let status = StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE;
        return Err(Refusal(status, TOO_LONG.into()));
    }
    masks.extend(later_masks);
    let masks = Rc::new(Masks::new(masks));
    let wanted = range::widen(&head.method, headers, masks.reach() as u64);
    ask_for_what_can_be_masked(headers, wanted);
    Ok((Notes { masks, wanted }, uses))
}

/// Basic credentials, in whichever header: as they are encoded, and decoded.
fn basic(value: &HeaderValue) -> Option<(&[u8], Vec<u8>)> {
    let (scheme, encoded) = value.as_bytes().split_at_checked("Basic ".len())?;
    scheme.eq_ignore_ascii_case(b"Basic ").then_some(())?;
    let encoded = encoded.trim_ascii();
    let decoded = BASE64.decode(encoded).ok()?;
    decoded.contains(&b':').then_some((encoded, decoded))
}

/// Adds a mask for the credentials that it encodes. The error is the reason for refusing the request.
fn substitute(
    value: &mut HeaderValue,
    swaps: &[Swap],
    masks: &mut Vec<Rc<Mask>>,
) -> Result<(), &'static str> {
    let bytes = match basic(value) {
        None => secret::swap(swaps, value.as_bytes()),
        Some((encoded, credentials)) => {
            let user = credentials.split(|&it| it == b':').next();
            if secret::swap(swaps, user.unwrap_or_default()).contains(&b':') {
                return Err(COLON);
            }
            let real = secret::swap(swaps, &credentials);
            if real == credentials {
                return Ok(());
            }
            let from = Vec::from(BASE64.encode(real));
            masks.push(Mask::new(from.clone(), encoded.into()).into());
            [&b"Basic "[..], &from].concat()
        }
    };
    if bytes != value.as_bytes() {
        *value = HeaderValue::from_bytes(&bytes).or(Err(UNFIT))?;
        value.set_sensitive(true);
    }
    Ok(())
}

/// Takes out each offer to receive something in which a value could not be found.
fn ask_for_what_can_be_masked(headers: &mut HeaderMap, wanted: Wanted) {
    let has = |name, word: &str| words(headers, name).iter().any(|it| it == word);
    // A part of a compressed body can't be decoded.
    let takes_gzip = has("accept-encoding", "gzip") && wanted == Wanted::All;
    let encoding = if takes_gzip { "gzip" } else { "identity" };
    for (name, kept) in [
        ("accept-encoding", Some(encoding)),
        ("te", has("te", "trailers").then_some("trailers")),
        ("accept-charset", None),
        // It asks for a difference from an earlier version.
        ("a-im", None),
        ("sec-websocket-extensions", None),
        ("grpc-accept-encoding", None),
        ("connect-accept-encoding", None),
    ] {
        match kept.filter(|_| headers.contains_key(name)) {
            Some(value) => headers.insert(name, HeaderValue::from_static(value)),
            None => headers.remove(name),
        };
    }
}

/// `bytes` are a line with the target, and lines of `NAME:VALUE`. The masks have to cover each value put in a header.
pub fn fuzz(bytes: &[u8]) {
    const VALUE: &str = "\\~open-sesame~\\";
    let mut lines = bytes.split(|&it| it == b'\n');
    let target = hyper::Request::builder().uri(lines.next().unwrap_or_default());
    let fields = lines.filter_map(|it| Some(it.split_at(memchr::memchr(b':', it)?)));
    let request = fields.fold(target, |all, (name, value)| all.header(name, &value[1..]));
    let Ok((mut head, ())) = request.body(()).map(hyper::Request::into_parts) else {
        return;
    };
    decrypt::claims(&head);
    let deposit = Deposit {
        grant: secret::list(["K@a.test"]).expect("a valid grant").remove(0),
        placeholder: "stockade_placeholder".into(),
        value: secret::Value::new(VALUE).expect("a valid value"),
    };
    let vault = [Entry::new("c", deposit)];
    if let Ok((Notes { masks, .. }, _)) = rewrite(&mut head, &vault, &vault[0].grant.hosts[0]) {
        for masked in head.headers.values().map(|it| masks.hide(it.as_bytes())) {
            assert_eq!(memmem::find(&masked, VALUE.as_bytes()), None);
        }
    }
}
