//! One request on a decrypted connection, and its response.

use std::cell::Cell;
use std::rc::{Rc, Weak};
use std::sync::Arc;

use http_body_util::combinators::InspectFrame;
use http_body_util::{BodyExt, Either};
use hyper::body::{Body, Bytes, Frame, Incoming};
use hyper::client::conn::{TrySendError, http1, http2};
use hyper::header::CONTENT_TYPE;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::sync::{Mutex, Semaphore};
use tokio::task::spawn_local;

use super::body::Failure;
use super::request::{self, Refusal, Rewritten};
use super::response::{self, Answer};
use super::turns::Turn;
use super::vault::Watch;
use super::{Secrets, websocket};
use crate::memory;
use egress::secret::Place;
use egress::tally::Misplaced;

/// A request with a longer body can't wait for its turn: it would fill the window that those under way need.
const LONGEST_WAITING_BODY: u64 = 512;

type Watcher = Box<dyn FnMut(&Frame<Bytes>)>;
pub type Watched = InspectFrame<Incoming, Watcher>;

pub enum Sender {
    One(Mutex<http1::SendRequest<Watched>>),
    Two(http2::SendRequest<Watched>),
}

pub struct Session {
    secrets: &'static Secrets,
    pub place: Place,
    sender: Sender,
    uploads: Weak<()>,
    own_turn: Arc<Semaphore>,
    /// From a request for a WebSocket on, unless that is turned down.
    pub is_upgrading: Cell<bool>,
    pub websocket: Cell<Option<tokio::task::JoinHandle<Option<()>>>>,
}

/// A client may send again what a host that is going away has not begun, but only if it is told so.
fn unsent(mut failure: TrySendError<Request<Watched>>) -> Failure {
    let (is_returned, error) = (failure.take_message().is_some(), failure.into_error());
    let cause = std::error::Error::source(&error).and_then(|it| it.downcast_ref::<h2::Error>());
    match is_returned
        || cause.is_some_and(|it| it.is_go_away() && it.reason() == Some(h2::Reason::NO_ERROR))
    {
        true => h2::Error::from(h2::Reason::REFUSED_STREAM).into(),
        false => error.into(),
    }
}

impl Session {
    pub fn new(
        secrets: &'static Secrets,
        place: Place,
        sender: Sender,
        uploads: Weak<()>,
    ) -> Rc<Self> {
        Rc::new(Self {
            secrets,
            place,
            sender,
            uploads,
            own_turn: Semaphore::new(1).into(),
            is_upgrading: Cell::default(),
            websocket: Cell::default(),
        })
    }

    /// An error ends the connection or the stream with no answer, as the host's own failure would.
    pub async fn forward(self: Rc<Self>, request: Request<Incoming>) -> Result<Answer, Failure> {
        let length = request.body().size_hint().upper();
        let can_wait = length.is_some_and(|it| it <= LONGEST_WAITING_BODY);
        let exchanged = match self
            .secrets
            .turns
            .take(self.own_turn.clone(), can_wait)
            .await
        {
            // Unboxed, its size would be that of every request that waits.
            Some(turn) => Box::pin(self.exchange(request, turn)).await?,
            None => Err(Refusal(StatusCode::SERVICE_UNAVAILABLE, memory::REASON)),
        };
        let Refusal(status, why) = match exchanged {
            Ok(answer) => return Ok(answer),
            Err(refusal) => refusal,
        };
        self.secrets.deny(&self.place, why.into());
        let mut answer = Response::new(Either::Left(format!("stockade: denied: {why}\n").into()));
        *answer.status_mut() = status;
        answer.headers_mut().insert(
            CONTENT_TYPE,
            hyper::header::HeaderValue::from_static("text/plain"),
        );
        Ok(answer)
    }

    async fn exchange(
        &self,
        mut request: Request<Incoming>,
        mut turn: Turn,
    ) -> Result<Result<Answer, Refusal>, Failure> {
        let state = self.secrets.state;
        let vault = self.secrets.vault();
        let client = hyper::upgrade::on(&mut request);
        let (mut head, body) = request.into_parts();
        let Rewritten {
            uses,
            masks,
            wanted,
            is_websocket,
        } = match request::rewrite(&mut head, &vault, &self.place) {
            Ok(rewritten) => rewritten,
            Err(refusal) => return Ok(Err(refusal)),
        };
        uses.into_iter().for_each(|it| state.record_use(it));
        self.is_upgrading.set(is_websocket);
        let mut watch = Watch::new(state, vault, self.place.name.to_string(), Misplaced::Body);
        let upload = self.uploads.upgrade();
        let see: Watcher =
            Box::new(move |frame| _ = (&upload, frame.data_ref().map(|it| watch.see(it))));
        let request = Request::from_parts(head, body.inspect_frame(see));
        let mut response = match &self.sender {
            Sender::Two(sender) => sender
                .clone()
                .try_send_request(request)
                .await
                .map_err(unsent)?,
            Sender::One(sender) => {
                let mut sender = sender.lock().await;
                sender.ready().await?;
                sender.send_request(request).await?
            }
        };
        match (
            response.status() == StatusCode::SWITCHING_PROTOCOLS,
            is_websocket,
        ) {
            (false, _) => self.is_upgrading.set(false),
            (true, false) => {
                return Ok(Err(Refusal(
                    StatusCode::BAD_GATEWAY,
                    "a secret's host switched to a protocol that was not asked for",
                )));
            }
            (true, true) => {
                let (host, masks) = (hyper::upgrade::on(&mut response), masks.clone());
                let joined = async {
                    websocket::join(
                        TokioIo::new(client.await.ok()?),
                        TokioIo::new(host.await.ok()?),
                        masks,
                    )
                    .await
                    .ok()
                };
                self.websocket.set(Some(spawn_local(joined)));
            }
        }
        turn.note_answer();
        response::mask(response, masks, wanted, turn).await
    }
}
