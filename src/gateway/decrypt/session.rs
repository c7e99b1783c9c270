//! Sets up one decrypted connection. It has its own connection to the host, in the protocol that both ends agree on.

use std::io;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use hyper::client::conn::{http1, http2};
use hyper::server::conn as server;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use rustls::Error::{AlertReceived, InvalidCertificate};
use rustls::pki_types::ServerName;
use rustls::server::Accepted;
use tokio::task::spawn_local;
use tokio::time::timeout;
use tokio_rustls::{StartHandshake, TlsConnector};

use super::ends::Lenient;
use super::exchange::Sender;
use super::{Rewriter, Session};
use crate::inspect::LONGEST;
use crate::socket::{CHUNK, Socket};
use egress::DECRYPTED_HOST;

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
/// The buffer has to hold a whole head. Its size is also how much may wait to be written.
const HTTP1_BUFFER: usize = LONGEST + (8 << 10);

type ToClient = TokioIo<tokio_rustls::server::TlsStream<Socket>>;
type ToHost = TokioIo<Lenient<tokio_rustls::client::TlsStream<Socket>>>;

#[derive(Clone)]
struct LocalExecutor;

impl<F: Future + 'static> hyper::rt::Executor<F> for LocalExecutor {
    fn execute(&self, task: F) {
        spawn_local(task);
    }
}

fn tls_error(error: &io::Error) -> Option<&rustls::Error> {
    error.get_ref()?.downcast_ref()
}

impl<R: Rewriter> Session<R> {
    /// The client's handshake succeeds only once the host's has, so a bad certificate looks as it would with no gateway.
    pub async fn serve(self: Rc<Self>, [client, host]: [Socket; 2], hello: Accepted) -> Option<()> {
        let offered = Vec::from_iter(hello.client_hello().alpn().into_iter().flatten());
        let known = offered.iter().filter(|it| PROTOCOLS.contains(it));
        let known = Vec::from_iter(known.map(|it| it.to_vec()));
        if known.is_empty() && !offered.is_empty() {
            let reason = format!("it asks {DECRYPTED_HOST} for something other than HTTP");
            self.deny(reason);
            return None;
        }

        let connector = TlsConnector::from(self.decryptor.roots.borrow_mut().client(known)?);
        let handshake = connector.connect(ServerName::try_from(self.name.to_string()).ok()?, host);
        let host = timeout(HANDSHAKE, handshake).await.ok()?;
        let mut host = host.map_err(|it| self.note_host_failure(it)).ok()?;
        host.get_mut().1.set_buffer_limit(Some(2 * CHUNK));

        let protocol = host.get_ref().1.alpn_protocol();
        let is_h2 = protocol == Some(H2);
        let own = self.decryptor.authority.server(&self.name, protocol)?;
        let handshake = StartHandshake::from_parts(hello, client).into_stream(own);
        let client = timeout(HANDSHAKE, handshake).await.ok()?;
        let mut client = client.map_err(|it| self.note_client_failure(it)).ok()?;
        client.get_mut().1.set_buffer_limit(Some(2 * CHUNK));

        let (client, host) = (TokioIo::new(client), TokioIo::new(Lenient(host)));
        // In both protocols, once the host has gone, what it sent is delivered, and then the client sees the end too.
        match is_h2 {
            true => self.serve_http2(client, host).await,
            false => self.serve_http1(client, host).await,
        }
    }

    fn note_host_failure(&self, error: io::Error) {
        self.deny(match tls_error(&error) {
            Some(InvalidCertificate(why)) => {
                format!("its certificate does not hold by the node's roots and ca_file: {why}")
            }
            _ => format!("TLS with {DECRYPTED_HOST} failed: {error}"),
        });
    }

    fn note_client_failure(&self, error: io::Error) {
        if let Some(AlertReceived(why)) = tls_error(&error) {
            let reason = format!("the client does not take the gateway's certificate ({why:?})");
            self.deny(reason);
        }
    }

    async fn serve_http2(self: Rc<Self>, client: ToClient, host: ToHost) -> Option<()> {
        let wide = self.decryptor.wide.try_acquire();
        let [from_host, from_client] = if wide.is_ok() { WIDE } else { NARROW };
        let handshake = http2::Builder::new(LocalExecutor)
            .initial_stream_window_size(from_host)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_header_list_size(LONGEST as u32)
            .max_send_buf_size(CHUNK)
            .handshake(host);
        let (sender, upstream) = handshake.await.ok()?;
        let sender = Rc::new(Sender::Http2(sender));
        let service = service_fn(|request| self.clone().forward(sender.clone(), request));
        let served = server::http2::Builder::new(LocalExecutor)
            .initial_stream_window_size(from_client)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_concurrent_streams(MOST_STREAMS)
            .max_send_buf_size(CHUNK)
            .max_header_list_size(LONGEST as u32)
            .auto_date_header(false)
            .serve_connection(client, service);
        let mut served = pin!(served);
        tokio::select! {
            _ = &mut served => return None,
            _ = upstream => served.as_mut().graceful_shutdown(),
        }
        served.await.ok()
    }

    async fn serve_http1(self: Rc<Self>, client: ToClient, host: ToHost) -> Option<()> {
        let handshake = http1::Builder::new()
            .preserve_header_case(true)
            .max_buf_size(HTTP1_BUFFER)
            .handshake(host);
        let (sender, upstream) = handshake.await.ok()?;
        let sender = Rc::new(Sender::Http1(sender.into()));
        let service = service_fn(|request| self.clone().forward(sender.clone(), request));
        let served = server::http1::Builder::new()
            .preserve_header_case(true)
            .max_buf_size(HTTP1_BUFFER)
            .half_close(true)
            .auto_date_header(false)
            .serve_connection(client, service);
        let mut served = pin!(served.with_upgrades());
        tokio::select! {
            ended = &mut served => if ended.is_err_and(|it| it.is_parse()) {
                self.deny(format!("it sends {DECRYPTED_HOST} something other than well-formed HTTP"));
            },
            _ = upstream.with_upgrades() => {
                if !self.is_upgrading.get() {
                    served.as_mut().graceful_shutdown();
                }
                served.await.ok()?;
            }
        }
        // A WebSocket counts as a decrypted connection for as long as it lasts.
        self.websocket.take()?.await.ok()?
    }
}
