//! Passes a decrypted response on as it comes, with a placeholder for each value.

use std::rc::Rc;

use http_body_util::{Either, Full};
use hyper::body::{Body, Bytes, Incoming};
use hyper::ext::ReasonPhrase;
use hyper::{Response, StatusCode, header};

use super::body::{Failure, Masked, Source};
use super::encoding::Decoder;
use super::headers;
use super::range::{self, Cut, Wanted};
use super::request::Refusal;
use super::turns::Turn;
use egress::secret::Masks;

/// A body of up to this length is masked before its head goes, so that both its length and its placeholders are right.
const SHORT: u64 = 32 << 10;

const UNSEARCHABLE: Refusal = Refusal(
    StatusCode::BAD_GATEWAY,
    "a secret's host answered in an encoding that can't be searched for the value",
);
const CUT: Refusal = Refusal(
    StatusCode::BAD_GATEWAY,
    "a secret's host answered with a part of a body that could hold a piece of the value",
);

pub type Answer = Response<Either<Full<Bytes>, Masked>>;

/// A compressed body is passed on decoded.
pub async fn mask(
    response: Response<Incoming>,
    masks: Rc<Masks>,
    wanted: Wanted,
    turn: Turn,
) -> Result<Result<Answer, Refusal>, Failure> {
    let (mut head, body) = response.into_parts();
    if let Some(reason) = head
        .extensions
        .remove::<ReasonPhrase>()
        .and_then(|it| ReasonPhrase::try_from(masks.hide(it.as_bytes())).ok())
    {
        head.extensions.insert(reason);
    }
    // It would send the client to where nothing is decrypted.
    head.headers.remove(header::ALT_SVC);
    if let Err(refusal) = headers::mask(&mut head.headers, &masks) {
        return Ok(Err(refusal));
    }
    let empty = |head| {
        Ok(Ok(Response::from_parts(
            head,
            Either::Left(Full::default()),
        )))
    };
    if body.is_end_stream() {
        return empty(head);
    }
    let Some(decoder) = Decoder::of(&head.headers) else {
        return Ok(Err(UNSEARCHABLE));
    };
    let is_encoded = !matches!(decoder, Decoder::None);
    let length = body.size_hint().exact().filter(|_| !is_encoded);
    let Some(cut) = range::narrow(&mut head, wanted, masks.reach() as u64, length, is_encoded)
    else {
        return Ok(Err(CUT));
    };
    let has_same_lengths = masks.all().iter().all(|it| it.from.len() == it.to.len());
    let mut source = Source::new(body, decoder, masks, turn);
    match cut {
        Cut::Nothing => {
            head.extensions.remove::<ReasonPhrase>();
            head.headers.remove(header::TRANSFER_ENCODING);
            return empty(head);
        }
        Cut::Part { kept, length } => source.keep_only(kept, length),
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
    Ok(Ok(Response::from_parts(head, Either::Right(source.into()))))
}
