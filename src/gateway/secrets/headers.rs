//! Masks a response's headers or trailers.

use std::rc::Rc;

use hyper::StatusCode;
use hyper::header::{HeaderMap, HeaderValue};

use super::request::Refusal;
use egress::secret::Masks;

pub fn mask(headers: &mut HeaderMap, masks: &Rc<Masks>) -> Result<(), Refusal> {
    // A name has lost its case here, and gets it back on the way out.
    let names = headers.keys().map(|name| (name, name.as_str().as_bytes()));
    let names = names.filter(|&(_, name)| {
        let is_in_it = |from: &[u8]| {
            name.windows(from.len())
                .any(|it| it.eq_ignore_ascii_case(from))
        };
        masks.hide(name) != name || masks.all().iter().any(|it| is_in_it(&it.from))
    });
    for name in Vec::from_iter(names.map(|(name, _)| name.clone())) {
        headers.remove(name);
    }
    for value in headers.values_mut() {
        *value = HeaderValue::from_bytes(&masks.hide(value.as_bytes())).map_err(|_| {
            Refusal(
                StatusCode::BAD_GATEWAY,
                "a header from a secret's host can't be masked",
            )
        })?;
    }
    Ok(())
}
