//! Passes a decrypted response on as it comes, with a placeholder for each value.

use std::error::Error;
use std::io::{self, Write};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use flate2::write::{MultiGzDecoder, ZlibDecoder};
use http_body_util::{BodyExt, Either, Full};
use hyper::body::{Body, Bytes, Frame, Incoming};
use hyper::ext::ReasonPhrase;
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::{Response, StatusCode};
use memchr::memmem;
use tokio::sync::mpsc;
use tokio::task::spawn_local;
use tokio::time::sleep;

use super::request::Refusal;
use crate::secret::{self, Masker, Swap};

/// After this long without a byte, a stream has paused.
const PAUSE: Duration = Duration::from_millis(100);

pub type Failure = Box<dyn Error + Send + Sync>;
type Next = Result<Frame<Bytes>, Failure>;

pub type Answer = Response<Either<Full<Bytes>, Masked>>;

pub struct Masked(mpsc::Receiver<Next>);

impl Body for Masked {
    type Data = Bytes;
    type Error = Failure;

    fn poll_frame(mut self: Pin<&mut Self>, task: &mut Context) -> Poll<Option<Next>> {
        self.0.poll_recv(task)
    }
}

enum Decoder {
    None,
    Gzip(MultiGzDecoder<Vec<u8>>),
    Deflate(ZlibDecoder<Vec<u8>>),
}

impl Decoder {
    fn of(headers: &HeaderMap) -> Result<Self, Refusal> {
        let words = |name: &str, plain: &str| {
            let all = headers
                .get_all(name)
                .iter()
                .flat_map(|it| it.to_str().unwrap_or("?").split(','));
            Vec::from_iter(
                all.map(|it| it.trim().to_ascii_lowercase())
                    .filter(|it| !it.is_empty() && it != plain),
            )
            .join(",")
        };
        // gRPC and Connect compress message by message.
        let others = words("transfer-encoding", "chunked")
            + &words("grpc-encoding", "identity")
            + &words("connect-content-encoding", "identity");
        match (
            words("content-encoding", "identity").as_str(),
            others.as_str(),
        ) {
            ("", "") => Ok(Self::None),
            ("gzip" | "x-gzip", "") => Ok(Self::Gzip(MultiGzDecoder::new(Vec::new()))),
            ("deflate", "") => Ok(Self::Deflate(ZlibDecoder::new(Vec::new()))),
            _ => Err(Refusal(
                StatusCode::BAD_GATEWAY,
                "a secret's host answered in an encoding that can't be searched for the value",
            )),
        }
    }

    /// Takes from `bytes` only as much as fills a decoder's own buffer, however far the rest would grow.
    fn decode(&mut self, bytes: &mut &[u8]) -> io::Result<Vec<u8>> {
        let mut step = |decoder: &mut dyn Write| {
            let count = Some(decoder.write(bytes)?)
                .filter(|&it| it > 0)
                .ok_or(io::ErrorKind::InvalidData)?;
            *bytes = &bytes[count..];
            decoder.flush()
        };
        match self {
            Self::None => Ok(std::mem::take(bytes).into()),
            Self::Gzip(it) => step(it).map(|()| std::mem::take(it.get_mut())),
            Self::Deflate(it) => step(it).map(|()| std::mem::take(it.get_mut())),
        }
    }

    fn finish(self) -> io::Result<Vec<u8>> {
        match self {
            Self::None => Ok(Vec::new()),
            Self::Gzip(it) => it.finish(),
            Self::Deflate(it) => it.finish(),
        }
    }
}

fn mask_headers(headers: &mut HeaderMap, masks: &[Swap]) -> Result<(), Refusal> {
    // A name has lost its case here, and gets it back on the way out.
    let lowered = Vec::from_iter(masks.iter().map(|it| it.from.to_ascii_lowercase()));
    let names = headers.keys().filter(|name| {
        lowered
            .iter()
            .any(|it| memmem::find(name.as_ref(), it).is_some())
    });
    for name in Vec::from_iter(names.cloned()) {
        headers.remove(name);
    }
    for value in headers.values_mut() {
        *value = HeaderValue::from_bytes(&secret::swap(masks, value.as_bytes())).map_err(|_| {
            Refusal(
                StatusCode::BAD_GATEWAY,
                "a header from a secret's host can't be masked",
            )
        })?;
    }
    Ok(())
}

/// A compressed body is passed on decoded.
pub fn mask(response: Response<Incoming>, masks: Rc<[Swap]>) -> Result<Answer, Refusal> {
    let (mut head, body) = response.into_parts();
    if let Some(reason) = head
        .extensions
        .remove::<ReasonPhrase>()
        .and_then(|it| ReasonPhrase::try_from(secret::swap(&masks, it.as_bytes())).ok())
    {
        head.extensions.insert(reason);
    }
    // It would send the client to where nothing is decrypted.
    head.headers.remove(header::ALT_SVC);
    if body.is_end_stream() {
        return mask_headers(&mut head.headers, &masks)
            .map(|()| Response::from_parts(head, Either::Left(Full::default())));
    }
    let (decoder, is_stream) = (
        Decoder::of(&head.headers)?,
        !head.headers.contains_key(header::CONTENT_LENGTH),
    );
    let is_encoded = !matches!(decoder, Decoder::None);
    if is_encoded {
        head.headers.remove(header::CONTENT_ENCODING);
    }
    if is_encoded || masks.iter().any(|it| it.from.len() != it.to.len()) {
        head.headers.remove(header::CONTENT_LENGTH);
    }
    mask_headers(&mut head.headers, &masks)?;
    let (out, masked) = mpsc::channel(1);
    spawn_local(async move {
        tokio::select! {
            // The client is told that it was cut short.
            passed = pass(body, decoder, masks, is_stream, &out) => if let Err(error) = passed { _ = out.send(Err(error)).await },
            () = out.closed() => {}
        }
    });
    Ok(Response::from_parts(head, Either::Right(Masked(masked))))
}

async fn pass(
    mut body: Incoming,
    mut decoder: Decoder,
    masks: Rc<[Swap]>,
    is_stream: bool,
    out: &mpsc::Sender<Next>,
) -> Result<(), Failure> {
    let (mut masker, mut trailers, mut is_empty) = (Masker::new(masks.clone()), None, true);
    let send = async |bytes: Vec<u8>| {
        if bytes.is_empty() {
            Ok(())
        } else {
            out.send(Ok(Frame::data(bytes.into()))).await
        }
    };
    loop {
        let frame = tokio::select! {
            biased;
            frame = body.frame() => frame,
            () = sleep(PAUSE), if is_stream && masker.can_release() => {
                send(masker.release()).await?;
                continue;
            }
        };
        match frame.transpose()?.map(Frame::into_data) {
            Some(Ok(data)) => {
                is_empty &= data.is_empty();
                let mut rest = &data[..];
                while !rest.is_empty() {
                    send(masker.push(&decoder.decode(&mut rest)?, false)).await?;
                }
            }
            Some(Err(frame)) => trailers = frame.into_trailers().ok(),
            None => break,
        }
    }
    send(masker.push(
        &if is_empty {
            Vec::new()
        } else {
            decoder.finish()?
        },
        true,
    ))
    .await?;
    if let Some(mut trailers) = trailers {
        mask_headers(&mut trailers, &masks).map_err(|it| it.1)?;
        out.send(Ok(Frame::trailers(trailers))).await?;
    }
    Ok(())
}
