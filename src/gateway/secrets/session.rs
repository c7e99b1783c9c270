//! One decrypted connection. It has one to the host for itself, in the protocol that the host and the client agree on.

use std::rc::{Rc, Weak};
use std::time::Duration;

use hyper::client::conn::{http1, http2};
use hyper::server::conn as server;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use rustls::server::{Accepted, Acceptor};
use tokio::task::spawn_local;
use tokio::time::timeout;
use tokio_rustls::{StartHandshake, TlsConnector};

use super::ends::{Ends, Lenient};
use super::exchange::{Sender, Session};
use super::request::LONGEST;
use super::{MOST_CONNECTIONS, Secrets};
use crate::socket::{CHUNK, Socket};
use crate::stream;
use egress::secret::Place;
use egress::{Attempt, Name, Verdict};

const HANDSHAKE: Duration = Duration::from_secs(30);
const H2: &[u8] = b"h2";
const PROTOCOLS: [&[u8]; 3] = [H2, b"http/1.1", b"http/1.0"];
/// What HTTP/2 lets the host and the client send ahead on a stream. Wide windows for all would not fit in memory.
const WIDE: [u32; 2] = [512 << 10, 256 << 10];
const NARROW: [u32; 2] = [64 << 10, 48 << 10];
/// The same on a connection. With less, a few stalled streams would stop the rest, and a burst of short frames would be
/// taken for an attack.
const CONNECTION_WINDOW: u32 = 2 << 20;
const MOST_STREAMS: u32 = 100;
/// It has to hold a whole head, and is also how much may wait to be written.
const HTTP1_BUFFER: usize = LONGEST + (8 << 10);

pub enum Opening {
    /// TLS for the host that was dialled.
    Hello(Box<Accepted>),
    /// TLS that can't be decrypted. Relayed, it would bring the host's answers unmasked.
    Unusable,
    /// It is judged and relayed as any other connection.
    Other,
}

/// Reads into `held` until it is clear what the connection is.
pub async fn open(client: &Socket, server: &Socket, held: &mut Vec<u8>, name: &Name) -> Opening {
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
        client: Socket,
        host: Socket,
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
        [client, host]: [Socket; 2],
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
        let mut host = host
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
        let is_h2 = protocol == Some(H2);
        let own = self.authority.get()?.server(&place.name, protocol).ok()?;
        let client = timeout(
            HANDSHAKE,
            StartHandshake::from_parts(hello, client).into_stream(own),
        )
        .await
        .ok()?;
        let mut client = client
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
        client.get_mut().1.set_buffer_limit(Some(2 * CHUNK));
        host.get_mut().1.set_buffer_limit(Some(2 * CHUNK));
        let (client, host) = (TokioIo::new(client), TokioIo::new(Lenient(host)));
        let session = |sender| Session::new(self, place, sender, uploads);
        let service =
            |session: Rc<Session>| service_fn(move |request| session.clone().forward(request));
        // Once the host has gone, what it sent is delivered, and then the client sees the end too.
        if is_h2 {
            let wide = self.wide.try_acquire();
            let [from_host, from_client] = if wide.is_ok() { WIDE } else { NARROW };
            let (sender, upstream) = http2::Builder::new(Local)
                .initial_stream_window_size(from_host)
                .initial_connection_window_size(CONNECTION_WINDOW)
                .max_header_list_size(LONGEST as u32)
                .max_send_buf_size(CHUNK)
                .handshake(host)
                .await
                .ok()?;
            let mut builder = server::http2::Builder::new(Local);
            builder
                .initial_stream_window_size(from_client)
                .initial_connection_window_size(CONNECTION_WINDOW)
                .max_concurrent_streams(MOST_STREAMS)
                .max_send_buf_size(CHUNK)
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
            .max_buf_size(HTTP1_BUFFER)
            .handshake(host)
            .await
            .ok()?;
        let session = session(Sender::One(sender.into()));
        let mut builder = server::http1::Builder::new();
        builder
            .preserve_header_case(true)
            .max_buf_size(HTTP1_BUFFER)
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
