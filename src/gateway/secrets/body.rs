//! A response's body on its way to the client. Nothing is read or decoded until the client has room for it.

use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::body::{Body, Bytes, Frame, Incoming};
use hyper::header::{HeaderMap, HeaderValue};
use tokio::time::{sleep, timeout};

use super::encoding::Decoder;
use super::range::Part;
use crate::decrypt::Failure;
use crate::memory;
use crate::socket::CHUNK;
use egress::secret::{Masker, Masks};

/// After this long without a byte, a stream has paused.
const PAUSE: Duration = Duration::from_millis(100);
/// How long a head waits for a short body.
const PATIENCE: Duration = Duration::from_secs(1);

type Next = Option<Result<Frame<Bytes>, Failure>>;

/// Masks a response's headers or trailers. The error is the reason for not passing the response on.
pub fn mask_headers(headers: &mut HeaderMap, masks: &Rc<Masks>) -> Result<(), &'static str> {
    // A name has lost its case here, and gets it back on the way out, so case must not count.
    let has_value = |name: &[u8]| {
        let has = |it: &[u8]| name.windows(it.len()).any(|at| at.eq_ignore_ascii_case(it));
        masks.hide(name) != name || masks.all().iter().any(|it| has(&it.from))
    };
    let names = headers.keys().filter(|name| has_value(name.as_ref()));
    for name in Vec::from_iter(names.cloned()) {
        headers.remove(name);
    }
    for value in headers.values_mut() {
        let masked = HeaderValue::from_bytes(&masks.hide(value.as_bytes()));
        *value = masked.or(Err("a header from a secret's host can't be masked"))?;
    }
    Ok(())
}

/// Turns what the host sends into what the client gets.
pub struct Source {
    /// `None` once the host has sent all of it.
    body: Option<Incoming>,
    masker: Masker,
    decoder: Decoder,
    /// Bytes that have come, and have not been decoded.
    unread: Bytes,
    /// Bytes that have been decoded, and have not been masked.
    decoded: Bytes,
    /// Bytes that have been masked, and have not gone.
    ready: Vec<u8>,
    trailers: Option<HeaderMap>,
    is_empty: bool,
    /// The part that the client asked for, and how many bytes the masker has put out.
    part: Option<(Part, u64)>,
}

impl Source {
    pub fn new(body: Incoming, decoder: Decoder, masks: Rc<Masks>) -> Self {
        Self {
            body: Some(body),
            masker: Masker::new(masks),
            decoder,
            unread: Bytes::new(),
            decoded: Bytes::new(),
            ready: Vec::new(),
            trailers: None,
            is_empty: true,
            part: None,
        }
    }

    /// Call it for a body whose length the client has been told.
    pub fn keep_length(&mut self) {
        self.masker.keeps_length = true;
    }

    pub fn keep_only(&mut self, part: Part) {
        self.keep_length();
        self.part = Some((part, 0));
    }

    /// Masks a short body that is not compressed ahead of time, and returns its new length. `None` if it is slow.
    pub async fn measure(&mut self, length: usize) -> Result<Option<usize>, Failure> {
        let body = self.body.as_mut().ok_or("it ended early")?;
        let mut bytes = Vec::new();
        let gather = async {
            while bytes.len() < length {
                let frame = body.frame().await.ok_or("it ended early")??;
                bytes.extend(frame.data_ref().ok_or("it ended early")?.as_ref());
            }
            Ok::<_, Failure>(())
        };
        let Ok(gathered) = timeout(PATIENCE, gather).await else {
            self.unread = bytes.into();
            return Ok(None);
        };
        gathered?;
        self.ready = self.masker.push(&bytes, true);
        Ok(Some(self.ready.len()))
    }

    fn add(&mut self, mut masked: Vec<u8>) {
        if let Some((Part { kept, .. }, seen)) = &mut self.part {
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
            let is_past_part = matches!(&self.part, Some((part, seen)) if *seen >= part.kept.end);
            let is_in_margin = self.body.is_some() && is_past_part;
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
            // Even an empty `Bytes` keeps the buffer that it was cut from.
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
        if matches!(&self.part, Some((part, seen)) if *seen != part.length) {
            return Err("the part is not as long as its host said".into());
        }
        if let Some(trailers) = &mut self.trailers {
            mask_headers(trailers, &self.masker.masks)?;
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
