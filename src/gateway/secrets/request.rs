//! Judges a decrypted request's head, and puts values in the places of placeholders. Pure.

use std::rc::Rc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_PAD_INDIFFERENT as BASE64;
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::http::request::Parts;
use hyper::{Method, StatusCode};
use memchr::memmem;

use super::range::{self, Wanted};
use super::vault::{Entry, Vault};
use egress::Host;
use egress::secret::{self, Mask, Masks, Place, Swap};
use egress::tally::{Misplaced, SecretUse};

/// Of a request's head, as it comes and as it goes.
pub const LONGEST: usize = 64 << 10;

/// The answer to a request that is not sent, or whose response is not passed on. It quotes neither.
#[derive(Debug, PartialEq)]
pub struct Refusal(pub StatusCode, pub &'static str);

pub struct Rewritten {
    pub uses: Vec<SecretUse>,
    /// For its response.
    pub masks: Rc<Masks>,
    pub wanted: Wanted,
    pub is_websocket: bool,
}

/// After an error, `head` must not be sent.
pub fn rewrite(head: &mut Parts, vault: &Vault, place: &Place) -> Result<Rewritten, Refusal> {
    judge(head, place)?;
    let (host, url, mut uses) = (place.name.as_str(), head.uri.to_string(), Vec::new());
    let (mut swaps, mut masks) = (Vec::new(), Vec::new());
    let texts =
        Vec::from_iter(head.headers.values().map(|it| {
            basic(it).map_or_else(|| it.as_bytes().into(), |(_, credentials)| credentials)
        }));
    let is_sent = |entry: &Entry| {
        texts
            .iter()
            .any(|it| memmem::find(it, entry.placeholder.as_bytes()).is_some())
    };
    for entry in &vault.entries {
        uses.extend(
            entry
                .has_placeholder_in(url.as_bytes())
                .then(|| entry.sent_to(host, Some(Misplaced::Url))),
        );
        match (is_sent(entry), entry.grant.covers(place)) {
            (false, _) => {}
            (true, false) => uses.push(entry.sent_to(host, Some(Misplaced::OtherHost))),
            (true, true) => {
                uses.push(entry.sent_to(host, None));
                swaps.push(Swap {
                    from: entry.placeholder.clone().into(),
                    to: entry.value().into(),
                });
                // Two containers may have one value, and each is to see its own placeholder.
                masks.extend(entry.masks());
            }
        }
    }
    for value in head.headers.values_mut() {
        substitute(value, &swaps, &mut masks)?;
    }
    if head
        .headers
        .iter()
        .map(|(name, value)| name.as_str().len() + value.len())
        .sum::<usize>()
        > LONGEST
    {
        return Err(Refusal(
            StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE,
            "a request to a secret's host has more than 64 KiB of headers",
        ));
    }
    // What is masked can be guessed at, so no other host gets to try.
    let known = vault
        .entries
        .iter()
        .filter(|it| it.grant.hosts.iter().any(|host| host.name == place.name));
    masks.extend(
        known
            .filter(|it| !is_sent(it) || !it.grant.covers(place))
            .flat_map(Entry::masks),
    );
    let masks = Rc::new(Masks::new(masks));
    let wanted = range::widen(&head.method, &mut head.headers, masks.reach() as u64);
    Ok(Rewritten {
        uses,
        is_websocket: ask_for_what_can_be_masked(&mut head.headers, wanted),
        masks,
        wanted,
    })
}

fn judge(head: &Parts, place: &Place) -> Result<(), Refusal> {
    let fields = Vec::from_iter(
        head.headers
            .get_all(header::HOST)
            .iter()
            .map(|it| it.to_str().unwrap_or_default()),
    );
    let named = Vec::from_iter(
        fields
            .iter()
            .copied()
            .chain(head.uri.authority().map(|it| it.as_str())),
    );
    let is_own =
        |text: &&str| Host::with_port(text).is_ok_and(|(host, _)| host.name() == Some(&place.name));
    if head.method == Method::CONNECT {
        Err(Refusal(
            StatusCode::METHOD_NOT_ALLOWED,
            "it asks a secret's host for a tunnel",
        ))
    } else if named.is_empty() || fields.len() > 1 || !named.iter().all(is_own) {
        Err(Refusal(
            StatusCode::MISDIRECTED_REQUEST,
            "a request on a connection to a secret's host names another host, or none",
        ))
    } else {
        Ok(())
    }
}

/// Basic credentials, in whichever header: as they are encoded, and decoded.
fn basic(value: &HeaderValue) -> Option<(&[u8], Vec<u8>)> {
    let (scheme, encoded) = value.as_bytes().split_at_checked("Basic ".len())?;
    let encoded = scheme
        .eq_ignore_ascii_case(b"Basic ")
        .then(|| encoded.trim_ascii())?;
    BASE64
        .decode(encoded)
        .ok()
        .filter(|it| it.contains(&b':'))
        .map(|it| (encoded, it))
}

fn substitute(
    value: &mut HeaderValue,
    swaps: &[Swap],
    masks: &mut Vec<Rc<Mask>>,
) -> Result<(), Refusal> {
    let bytes = match basic(value) {
        None => secret::swap(swaps, value.as_bytes()),
        Some((encoded, credentials)) => {
            let user = credentials
                .split(|&it| it == b':')
                .next()
                .unwrap_or_default();
            if secret::swap(swaps, user).contains(&b':') {
                return Err(Refusal(
                    StatusCode::BAD_REQUEST,
                    "a value with a colon can't be the user in Basic credentials for a secret's host",
                ));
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
        *value = HeaderValue::from_bytes(&bytes).map_err(|_| {
            Refusal(
                StatusCode::BAD_REQUEST,
                "a header for a secret's host can't hold the value",
            )
        })?;
        value.set_sensitive(true);
    }
    Ok(())
}

/// Takes out each offer to receive something in which a value could not be found. Returns whether it asks for a
/// WebSocket.
fn ask_for_what_can_be_masked(headers: &mut HeaderMap, wanted: Wanted) -> bool {
    let has = |name, word: &str| {
        headers
            .get_all(name)
            .iter()
            .flat_map(|it| it.to_str().unwrap_or_default().split(','))
            .any(|it| it.trim().eq_ignore_ascii_case(word))
    };
    // A part of a compressed body can't be decoded.
    let takes_gzip = has(header::ACCEPT_ENCODING, "gzip") && wanted == Wanted::All;
    let is_websocket = has(header::UPGRADE, "websocket");
    let takes_trailers = has(header::TE, "trailers");
    for (name, kept) in [
        (
            "accept-encoding",
            Some(if takes_gzip { "gzip" } else { "identity" }),
        ),
        ("upgrade", is_websocket.then_some("websocket")),
        ("te", takes_trailers.then_some("trailers")),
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
    is_websocket
}

/// Lines of `NAME:VALUE`, after one with the target. In a request that may be sent, the value is only in headers, and
/// its masks cover each.
pub fn fuzz(bytes: &[u8]) {
    let mut lines = bytes.split(|&it| it == b'\n');
    let target = hyper::Request::builder().uri(lines.next().unwrap_or_default());
    let fields = lines.filter_map(|it| Some(it.split_at(it.iter().position(|&it| it == b':')?)));
    let Ok(request) = fields
        .fold(target, |all, (name, value)| all.header(name, &value[1..]))
        .body(())
    else {
        return;
    };
    let (value, mut head) = (b"\\~open-sesame~\\", request.into_parts().0);
    let (Ok(mut grants), Ok(own)) = (
        secret::list(["K@a.test"]),
        secret::Value::new("\\~open-sesame~\\"),
    ) else {
        unreachable!()
    };
    let (place, grant) = (grants[0].hosts[0].clone(), grants.remove(0));
    let entries = vec![Entry::new(
        "c",
        secret::deposit::Deposit {
            grant,
            placeholder: "stockade_placeholder".into(),
            value: own,
        },
    )];
    if let Ok(Rewritten { masks, .. }) = rewrite(&mut head, &Vault { entries }, &place) {
        assert!(
            head.headers
                .values()
                .all(|it| memmem::find(&masks.hide(it.as_bytes()), value).is_none())
        );
    }
}
