//! Passes a decrypted response on as it comes, with a placeholder for each value.

use http_body_util::{BodyExt, Empty};
use hyper::body::{Body, Incoming};
use hyper::ext::ReasonPhrase;
use hyper::http::response::Parts;
use hyper::{Response, StatusCode, header};

use super::body::{Masked, Source, mask_headers};
use super::encoding::Decoder;
use super::range::{self, Cut};
use super::request::Notes;
use crate::decrypt::{Answer, Failure, Refusal};

/// A body of up to this length is masked before its head goes, so that both its length and its placeholders are right.
const SHORT: u64 = 32 << 10;

const UNSEARCHABLE: &str =
    "a secret's host answered in an encoding that can't be searched for the value";
const CUT: &str =
    "a secret's host answered with a part of a body that could hold a piece of the value";

fn refusal(why: &str) -> Refusal {
    Refusal(StatusCode::BAD_GATEWAY, why.into())
}

fn without_body(head: Parts) -> Answer {
    Response::from_parts(head, Box::pin(Empty::new().map_err(Failure::from)))
}

/// A compressed body is passed on decoded.
pub async fn mask(response: Response<Incoming>, notes: Notes) -> Result<Answer, Failure> {
    let Notes { masks, wanted } = notes;
    let (mut head, body) = response.into_parts();
    if let Some(reason) = head.extensions.remove::<ReasonPhrase>()
        && let Ok(masked) = ReasonPhrase::try_from(masks.hide(reason.as_bytes()))
    {
        head.extensions.insert(masked);
    }
    mask_headers(&mut head.headers, &masks).map_err(refusal)?;
    if body.is_end_stream() {
        return Ok(without_body(head));
    }
    let decoder = Decoder::of(&head.headers).ok_or_else(|| refusal(UNSEARCHABLE))?;
    let is_encoded = !matches!(decoder, Decoder::None);
    let length = body.size_hint().exact().filter(|_| !is_encoded);
    let cut = range::narrow(&mut head, wanted, masks.reach() as u64, length, is_encoded);
    let has_same_lengths = masks.all().iter().all(|it| it.from.len() == it.to.len());
    let mut source = Source::new(body, decoder, masks);
    match cut.ok_or_else(|| refusal(CUT))? {
        Cut::Nothing => {
            head.extensions.remove::<ReasonPhrase>();
            head.headers.remove(header::TRANSFER_ENCODING);
            return Ok(without_body(head));
        }
        Cut::Part(part) => source.keep_only(part),
        Cut::Whole => {
            let measured = match length {
                Some(length @ ..=SHORT) => source.measure(length as usize).await?,
                _ => None,
            };
            match measured {
                Some(length) => _ = head.headers.insert(header::CONTENT_LENGTH, length.into()),
                None if length.is_some() && has_same_lengths => source.keep_length(),
                None => _ = head.headers.remove(header::CONTENT_LENGTH),
            }
        }
    }
    if is_encoded {
        head.headers.remove(header::CONTENT_ENCODING);
    }
    Ok(Response::from_parts(head, Box::pin(Masked::from(source))))
}
