//! One decrypted connection. It has one to the host for itself, in the protocol that the host and the client agree on.

use std::cell::Cell;
use std::rc::{Rc, Weak};
use std::time::Duration;

use http_body_util::combinators::InspectFrame;
use http_body_util::{BodyExt, Either};
use hyper::body::{Bytes, Frame, Incoming};
use hyper::client::conn::{TrySendError, http1, http2};
use hyper::header::CONTENT_TYPE;
use hyper::server::conn as server;
use hyper::service::service_fn;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use rustls::server::{Accepted, Acceptor};
use tokio::net::TcpStream;
use tokio::sync::Mutex;
use tokio::task::spawn_local;
use tokio::time::timeout;
use tokio_rustls::{StartHandshake, TlsConnector};

use super::ends::{Ends, Lenient};
use super::request::{self, LONGEST, Refusal, Rewritten};
use super::response::{self, Answer, Failure};
use super::vault::Watch;
use super::{MOST_CONNECTIONS, Secrets, websocket};
use crate::egress::tally::Misplaced;
use crate::egress::{Attempt, Name, Verdict};
use crate::gateway::stream;
use crate::secret::Place;

const HANDSHAKE: Duration = Duration::from_secs(30);
const H2: &[u8] = b"h2";
const PROTOCOLS: [&[u8]; 3] = [H2, b"http/1.1", b"http/1.0"];
/// What HTTP/2 lets one peer send ahead, on a stream and on the connection, and how many streams a client may open.
const WINDOWS: (u32, u32) = (512 << 10, 2 << 20);
const MOST_STREAMS: u32 = 100;

pub enum Opening {
    /// TLS for the host that was dialled.
    Hello(Box<Accepted>),
    /// TLS that can't be decrypted. Relayed, it would bring the host's answers unmasked.
    Unusable,
    /// It is judged and relayed as any other connection.
    Other,
}

/// Reads into `held` until it is clear what the connection is.
pub async fn open(
    client: &TcpStream,
    server: &TcpStream,
    held: &mut Vec<u8>,
    name: &Name,
) -> Opening {
    if held.is_empty() {
        let mut byte = [0];
        tokio::select! {
            biased;
            _ = stream::read(client, held) => {}
            _ = server.peek(&mut byte) => {}
        }
    }
    if held.first() != Some(&0x16) {
        return Opening::Other;
    }
    let (mut acceptor, mut given) = (Acceptor::default(), 0);
    let hello = async {
        loop {
            while given < held.len() {
                given += acceptor
                    .read_tls(&mut &held[given..])
                    .ok()
                    .filter(|&count| count > 0)?;
            }
            match acceptor.accept().ok()? {
                Some(accepted) => return Some(accepted),
                None => stream::read(client, held)
                    .await
                    .ok()
                    .filter(|&more| more && held.len() <= LONGEST)?,
            };
        }
    };
    match hello.await {
        None => Opening::Unusable,
        Some(hello)
            if hello
                .client_hello()
                .server_name()
                .is_none_or(|it| Name::parse(it).as_ref() == Ok(name)) =>
        {
            Opening::Hello(hello.into())
        }
        Some(_) => Opening::Other,
    }
}

#[derive(Clone)]
struct Local;

impl<F: Future + 'static> hyper::rt::Executor<F> for Local {
    fn execute(&self, task: F) {
        spawn_local(task);
    }
}

type Watcher = Box<dyn FnMut(&Frame<Bytes>)>;
type Watched = InspectFrame<Incoming, Watcher>;

enum Sender {
    One(Mutex<http1::SendRequest<Watched>>),
    Two(http2::SendRequest<Watched>),
}

struct Session {
    secrets: &'static Secrets,
    place: Place,
    sender: Sender,
    uploads: Weak<()>,
    /// From a request for a WebSocket on, unless that is turned down.
    is_upgrading: Cell<bool>,
    websocket: Cell<Option<tokio::task::JoinHandle<Option<()>>>>,
}

impl Secrets {
    pub fn deny(&self, place: &Place, reason: String) {
        self.state.record(
            Attempt {
                name: Some(&place.name),
                port: place.port,
                ..Attempt::default()
            },
            &Verdict::Denied(reason),
        );
    }

    pub async fn decrypt(
        &'static self,
        client: TcpStream,
        host: TcpStream,
        hello: Accepted,
        place: Place,
    ) {
        let Ok(_place) = self.room.try_acquire() else {
            return self.deny(
                &place,
                format!("{MOST_CONNECTIONS} decrypted connections are open already"),
            );
        };
        if let Ok(ends) = Ends::of(&client, &host) {
            ends.around(self.serve([client, host], hello, place, Rc::downgrade(&ends.uploads)))
                .await;
        }
    }

    /// The client's handshake succeeds only once the host's has, so a bad certificate looks as it would without this.
    async fn serve(
        &'static self,
        [client, host]: [TcpStream; 2],
        hello: Accepted,
        place: Place,
        uploads: Weak<()>,
    ) -> Option<()> {
        let offered = Vec::from_iter(
            hello
                .client_hello()
                .alpn()
                .into_iter()
                .flatten()
                .map(Vec::from),
        );
        let known = Vec::from_iter(
            offered
                .iter()
                .filter(|it| PROTOCOLS.contains(&&it[..]))
                .cloned(),
        );
        if known.is_empty() && !offered.is_empty() {
            self.deny(
                &place,
                "it asks a secret's host for something other than HTTP".into(),
            );
            return None;
        }
        let connector = TlsConnector::from(self.roots.borrow_mut().client(known)?);
        let host = timeout(
            HANDSHAKE,
            connector.connect(ServerName::try_from(place.name.to_string()).ok()?, host),
        )
        .await
        .ok()?;
        let host = host
            .map_err(
                |error| match error.get_ref().and_then(|it| it.downcast_ref()) {
                    Some(rustls::Error::InvalidCertificate(why)) => self.deny(
                        &place,
                        format!(
                            "its certificate does not hold by the node's roots and ca_file: {why}"
                        ),
                    ),
                    _ => self.deny(&place, format!("TLS with a secret's host failed: {error}")),
                },
            )
            .ok()?;
        let protocol = host.get_ref().1.alpn_protocol();
        let (is_h2, own) = (
            protocol == Some(H2),
            self.authority.get()?.server(&place.name, protocol).ok()?,
        );
        let client = timeout(
            HANDSHAKE,
            StartHandshake::from_parts(hello, client).into_stream(own),
        )
        .await
        .ok()?;
        let client = client
            .map_err(|error| {
                if let Some(rustls::Error::AlertReceived(why)) =
                    error.get_ref().and_then(|it| it.downcast_ref())
                {
                    self.deny(
                        &place,
                        format!("the client does not take the gateway's certificate ({why:?})"),
                    );
                }
            })
            .ok()?;
        let (client, host) = (TokioIo::new(client), TokioIo::new(Lenient(host)));
        let session = |sender| {
            Rc::new(Session {
                secrets: self,
                place,
                sender,
                uploads,
                is_upgrading: Cell::default(),
                websocket: Cell::default(),
            })
        };
        let service =
            |session: Rc<Session>| service_fn(move |request| session.clone().forward(request));
        // Once the host has gone, what it sent is delivered, and then the client sees the end too.
        if is_h2 {
            let (sender, upstream) = http2::Builder::new(Local)
                .initial_stream_window_size(WINDOWS.0)
                .initial_connection_window_size(WINDOWS.1)
                .max_header_list_size(LONGEST as u32)
                .max_send_buf_size(LONGEST)
                .handshake(host)
                .await
                .ok()?;
            let mut builder = server::http2::Builder::new(Local);
            builder
                .initial_stream_window_size(WINDOWS.0)
                .initial_connection_window_size(WINDOWS.1)
                .max_concurrent_streams(MOST_STREAMS)
                .max_send_buf_size(LONGEST)
                .max_header_list_size(LONGEST as u32)
                .auto_date_header(false);
            let mut served = std::pin::pin!(
                builder.serve_connection(client, service(session(Sender::Two(sender))))
            );
            tokio::select! {
                _ = &mut served => return None,
                _ = upstream => served.as_mut().graceful_shutdown(),
            }
            return served.await.ok();
        }
        let (sender, upstream) = http1::Builder::new()
            .preserve_header_case(true)
            .max_buf_size(2 * LONGEST)
            .handshake(host)
            .await
            .ok()?;
        let (session, mut builder) = (
            session(Sender::One(sender.into())),
            server::http1::Builder::new(),
        );
        builder
            .preserve_header_case(true)
            .max_buf_size(2 * LONGEST)
            .half_close(true)
            .auto_date_header(false);
        let mut served = std::pin::pin!(
            builder
                .serve_connection(client, service(session.clone()))
                .with_upgrades()
        );
        tokio::select! {
            ended = &mut served => if ended.is_err_and(|it| it.is_parse()) { self.deny(&session.place, "it sends a secret's host something other than well-formed HTTP".into()) },
            _ = upstream.with_upgrades() => {
                if !session.is_upgrading.get() {
                    served.as_mut().graceful_shutdown();
                }
                served.await.ok()?;
            }
        }
        // It counts as a connection for as long as that lasts.
        session.websocket.take()?.await.ok()?
    }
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
    /// An error ends the connection or the stream with no answer, as the host's own failure would.
    async fn forward(self: Rc<Self>, request: Request<Incoming>) -> Result<Answer, Failure> {
        let Refusal(status, why) = match self.exchange(request).await? {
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
    ) -> Result<Result<Answer, Refusal>, Failure> {
        let (state, vault, client) = (
            self.secrets.state,
            self.secrets.vault(),
            hyper::upgrade::on(&mut request),
        );
        let (mut head, body) = request.into_parts();
        let Rewritten {
            uses,
            masks,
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
        Ok(response::mask(response, masks))
    }
}
