//! A response's body on its way to the client. Nothing is read or decoded until the client has room for it.

use std::error::Error;
use std::ops::Range;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::HeaderMap;
use hyper::body::{Body, Bytes, Frame, Incoming};
use tokio::time::{sleep, timeout};

use super::encoding::Decoder;
use super::headers;
use super::turns::Turn;
use crate::memory;
use crate::socket::CHUNK;
use egress::secret::{Masker, Masks};

/// After this long without a byte, a stream has paused.
const PAUSE: Duration = Duration::from_millis(100);
/// How long a head waits for a short body.
const PATIENCE: Duration = Duration::from_secs(1);

pub type Failure = Box<dyn Error + Send + Sync>;
type Next = Option<Result<Frame<Bytes>, Failure>>;

/// Turns what the host sends into what the client gets.
pub struct Source {
    /// Until it has ended.
    body: Option<Incoming>,
    masks: Rc<Masks>,
    masker: Masker,
    decoder: Decoder,
    /// It has come, and has not been decoded.
    unread: Bytes,
    /// It has been decoded, and has not been masked.
    decoded: Bytes,
    /// It has been masked, and has not gone.
    ready: Vec<u8>,
    trailers: Option<HeaderMap>,
    is_empty: bool,
    part: Option<Part>,
    _turn: Turn,
}

/// Of `length` bytes only those that are `kept` go, and the masker has put out `seen`.
struct Part {
    kept: Range<u64>,
    length: u64,
    seen: u64,
}

impl Source {
    pub fn new(body: Incoming, decoder: Decoder, masks: Rc<Masks>, turn: Turn) -> Self {
        Self {
            body: Some(body),
            masker: Masker::new(masks.clone()),
            masks,
            decoder,
            unread: Bytes::new(),
            decoded: Bytes::new(),
            ready: Vec::new(),
            trailers: None,
            is_empty: true,
            part: None,
            _turn: turn,
        }
    }

    /// For a body whose length the client has been told.
    pub fn keep_length(&mut self) {
        self.masker.keeps_length = true;
    }

    pub fn keep_only(&mut self, kept: Range<u64>, length: u64) {
        self.keep_length();
        self.part = Some(Part {
            kept,
            length,
            seen: 0,
        });
    }

    /// Masks a short body that is not compressed ahead of time, and returns its new length. `None` if it is slow.
    pub async fn measure(&mut self, length: usize) -> Result<Option<usize>, Failure> {
        let (mut bytes, Some(body)) = (Vec::new(), &mut self.body) else {
            return Ok(None);
        };
        let gather = async {
            while bytes.len() < length {
                let frame = body.frame().await.ok_or("it ended early")??;
                bytes.extend(frame.data_ref().ok_or("it ended early")?.as_ref());
            }
            Ok::<_, Failure>(())
        };
        match timeout(PATIENCE, gather).await {
            Ok(gathered) => {
                gathered?;
                self.ready = self.masker.push(&bytes, true);
                Ok(Some(self.ready.len()))
            }
            Err(_) => {
                self.unread = bytes.into();
                Ok(None)
            }
        }
    }

    fn add(&mut self, mut masked: Vec<u8>) {
        if let Some(Part { kept, seen, .. }) = &mut self.part {
            let length = masked.len() as u64;
            let place = |at: u64| at.saturating_sub(*seen).min(length) as usize;
            masked.truncate(place(kept.end));
            masked.drain(..place(kept.start));
            *seen += length;
        }
        match self.ready.is_empty() {
            true => self.ready = masked,
            false => self.ready.extend(masked),
        }
    }

    async fn next(&mut self) -> Result<Option<Frame<Bytes>>, Failure> {
        loop {
            // With a part's last byte the client is done, and a margin left unread would end the host's connection.
            let is_in_margin =
                self.body.is_some() && self.part.as_ref().is_some_and(|it| it.seen >= it.kept.end);
            if !self.ready.is_empty() && !is_in_margin {
                return Ok(Some(Frame::data(std::mem::take(&mut self.ready).into())));
            }
            let Some(body) = &mut self.body else {
                return Ok(self.trailers.take().map(Frame::trailers));
            };
            if !self.decoded.is_empty() {
                let piece = self.decoded.split_to(self.decoded.len().min(CHUNK));
                let masked = self.masker.push(&piece, false);
                self.add(masked);
                continue;
            }
            if !self.unread.is_empty() {
                tokio::task::coop::consume_budget().await;
                memory::check()?;
                self.decoded = self.decoder.decode(&mut self.unread)?;
                continue;
            }
            // Even an empty one keeps the buffer that it was cut from.
            (self.unread, self.decoded) = Default::default();
            let frame = tokio::select! {
                biased;
                frame = body.frame() => frame,
                () = sleep(PAUSE), if !self.masker.keeps_length && self.masker.can_release() => {
                    self.ready = self.masker.release();
                    continue;
                }
            };
            match frame.transpose()?.map(Frame::into_data) {
                Some(Ok(data)) => {
                    self.is_empty &= data.is_empty();
                    self.unread = data;
                }
                Some(Err(frame)) => self.trailers = frame.into_trailers().ok(),
                None => self.finish()?,
            }
        }
    }

    fn finish(&mut self) -> Result<(), Failure> {
        self.body = None;
        let rest = match std::mem::replace(&mut self.decoder, Decoder::None) {
            _ if self.is_empty => Vec::new(),
            decoder => decoder.finish()?,
        };
        let masked = self.masker.push(&rest, true);
        self.add(masked);
        if self.part.as_ref().is_some_and(|it| it.seen != it.length) {
            return Err("the part is not as long as its host said".into());
        }
        if let Some(trailers) = &mut self.trailers {
            headers::mask(trailers, &self.masks).map_err(|it| it.1)?;
        }
        Ok(())
    }
}

type Step = Pin<Box<dyn Future<Output = (Box<Source>, Next)>>>;

pub struct Masked(Step);

fn step(mut source: Box<Source>) -> Step {
    Box::pin(async {
        let next = source.next().await.transpose();
        // The client is told that it was cut short, once what came before has been sent.
        if matches!(next, Some(Err(_))) {
            tokio::task::yield_now().await;
        }
        (source, next)
    })
}

impl From<Source> for Masked {
    fn from(source: Source) -> Self {
        Self(step(source.into()))
    }
}

impl Body for Masked {
    type Data = Bytes;
    type Error = Failure;

    fn poll_frame(mut self: Pin<&mut Self>, task: &mut Context) -> Poll<Next> {
        let (source, next) = ready!(self.0.as_mut().poll(task));
        self.0 = step(source);
        Poll::Ready(next)
    }
}
