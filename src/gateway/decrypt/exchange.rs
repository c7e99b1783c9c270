//! One request on a decrypted connection, and its response.

use std::io::ErrorKind;
use std::rc::Rc;

use http_body_util::combinators::InspectFrame;
use http_body_util::{BodyExt, Full};
use hyper::body::{Body, Bytes, Frame, Incoming};
use hyper::client::conn::{TrySendError, http1, http2};
use hyper::header::{ALT_SVC, CONTENT_TYPE, HOST, HeaderValue, UPGRADE};
use hyper::http::request::Parts;
use hyper::upgrade::{self, OnUpgrade};
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWriteExt, copy, split};
use tokio::sync::Mutex;
use tokio::task::spawn_local;

use super::turns::Turn;
use super::{Answer, Failure, Refusal, Rewriter, Session, words};
use crate::socket::CHUNK;
use crate::{inspect, memory};
use egress::{DECRYPTED_HOST, Host, Verdict};

/// A request with a longer body can't wait for its turn: it would fill the window that those under way need.
const LONGEST_WAITING_BODY: u64 = 512;
static WEBSOCKET: HeaderValue = HeaderValue::from_static("websocket");

type Watcher = Box<dyn FnMut(&Frame<Bytes>)>;
type Watched = InspectFrame<Incoming, Watcher>;

/// Sends requests to the host.
pub enum Sender {
    Http1(Mutex<http1::SendRequest<Watched>>),
    Http2(http2::SendRequest<Watched>),
}

impl Sender {
    async fn send(&self, request: Request<Watched>) -> Result<Response<Incoming>, Failure> {
        match self {
            Self::Http2(it) => it.clone().try_send_request(request).await.map_err(unsent),
            Self::Http1(sender) => {
                let mut sender = sender.lock().await;
                sender.ready().await?;
                Ok(sender.send_request(request).await?)
            }
        }
    }
}

/// If a host that is going away has not begun a request, the client is told so, and may then send it again.
fn unsent(mut failure: TrySendError<Request<Watched>>) -> Failure {
    let is_returned = failure.take_message().is_some();
    let error = failure.into_error();
    let cause = std::error::Error::source(&error).and_then(|it| it.downcast_ref());
    let is_goodbye = |it: &h2::Error| it.is_go_away() && it.reason() == Some(h2::Reason::NO_ERROR);
    match is_returned || cause.is_some_and(is_goodbye) {
        true => h2::Error::from(h2::Reason::REFUSED_STREAM).into(),
        false => error.into(),
    }
}

/// Each host that a request names. A name that is malformed, missing or in a repeated `Host` field is `None`.
pub fn claims(head: &Parts) -> Vec<Option<Host>> {
    let mut texts = Vec::from_iter(head.headers.get_all(HOST).iter().map(HeaderValue::as_bytes));
    let is_repeated = texts.len() > 1;
    texts.extend(head.uri.authority().map(|it| it.as_str().as_bytes()));
    match texts.is_empty() || is_repeated {
        true => vec![None],
        false => Vec::from_iter(texts.iter().map(|it| inspect::authority(it).ok())),
    }
}

async fn join_websocket(
    [client, host]: [OnUpgrade; 2],
    mut rewrite: impl FnMut(&mut Vec<u8>) -> Option<Vec<u8>>,
) -> Option<()> {
    let (mut from_client, mut to_client) = split(TokioIo::new(client.await.ok()?));
    let (mut from_host, mut to_host) = split(TokioIo::new(host.await.ok()?));
    let outward = async {
        copy(&mut from_client, &mut to_host).await?;
        to_host.shutdown().await
    };
    let inward = async {
        let mut held = Vec::with_capacity(CHUNK);
        while from_host.read_buf(&mut held).await? > 0 {
            let out = rewrite(&mut held).ok_or(ErrorKind::InvalidData)?;
            // A client that is slow to take a long frame must not cost its room twice.
            if !out.is_empty() {
                held.shrink_to(CHUNK);
            }
            to_client.write_all(&out).await?;
            to_client.flush().await?;
        }
        to_client.shutdown().await
    };
    tokio::try_join!(outward, inward).ok().map(drop)
}

impl<R: Rewriter> Session<R> {
    pub async fn forward(
        self: Rc<Self>,
        sender: Rc<Sender>,
        request: Request<Incoming>,
    ) -> Result<Answer, Failure> {
        let length = request.body().size_hint().upper();
        let can_wait = length.is_some_and(|it| it <= LONGEST_WAITING_BODY);
        let turn = self.decryptor.turns.take(self.own_turn.clone(), can_wait);
        let Refusal(status, why) = match turn.await {
            // Unboxed, this future would add its size to that of every request that waits.
            Some(turn) => match Box::pin(self.exchange(&sender, request, turn)).await {
                Ok(answer) => return Ok(answer),
                Err(failure) => *failure.downcast()?,
            },
            None => Refusal(StatusCode::SERVICE_UNAVAILABLE, memory::REASON.into()),
        };
        let body = Full::from(format!("stockade: denied: {why}\n")).map_err(Failure::from);
        self.deny(why);
        let head = Response::builder().header(CONTENT_TYPE, "text/plain");
        Ok(head.status(status).body(Box::pin(body) as _)?)
    }

    fn judge(&self, head: &Parts) -> Result<(), Refusal> {
        if head.method == Method::CONNECT {
            let why = format!("it asks {DECRYPTED_HOST} for a tunnel");
            return Err(Refusal(StatusCode::METHOD_NOT_ALLOWED, why));
        }
        for claim in claims(head) {
            let attempt = self.attempt().claiming(claim.as_ref());
            if let Verdict::Denied(why) = self.decryptor.state.decide(attempt) {
                return Err(Refusal(StatusCode::MISDIRECTED_REQUEST, why));
            }
        }
        Ok(())
    }

    async fn exchange(
        &self,
        sender: &Sender,
        mut request: Request<Incoming>,
        mut turn: Turn,
    ) -> Result<Answer, Failure> {
        let client = upgrade::on(&mut request);
        let (mut head, body) = request.into_parts();
        self.judge(&head)?;
        let notes = self.rewriter.request(&mut head, &self.name, self.port)?;
        // No other upgrade is passed on, since nothing here could read what follows it.
        let is_websocket = words(&head.headers, "upgrade").contains(&"websocket".into());
        match is_websocket {
            true => head.headers.insert(UPGRADE, WEBSOCKET.clone()),
            false => head.headers.remove(UPGRADE),
        };
        self.is_upgrading.set(is_websocket);
        let mut watch = self.rewriter.watch_body(&self.name);
        let upload = self.uploads.upgrade();
        let see: Watcher = Box::new(move |frame| {
            let _held_with_the_body = &upload;
            frame.data_ref().into_iter().for_each(|it| watch(it));
        });
        let request = Request::from_parts(head, body.inspect_frame(see));
        let mut response = sender.send(request).await?;
        if response.status() != StatusCode::SWITCHING_PROTOCOLS {
            self.is_upgrading.set(false);
        } else if is_websocket {
            let joined = join_websocket([client, upgrade::on(&mut response)], R::websocket(&notes));
            self.websocket.set(Some(spawn_local(joined)));
        } else {
            let why = format!("{DECRYPTED_HOST} switched to a protocol that was not asked for");
            return Err(Refusal(StatusCode::BAD_GATEWAY, why).into());
        }
        turn.note_answer();
        // This header would send the client to where nothing is decrypted.
        response.headers_mut().remove(ALT_SVC);
        let answer = R::response(notes, response).await?;
        // The turn lasts as long as the response's body.
        let hold_turn = move |_: &Frame<Bytes>| _ = &turn;
        Ok(answer.map(|body| Box::pin(body.inspect_frame(hold_turn)) as _))
    }
}
