//! The one place where a secret's value is while a workload runs.
//!
//! It has the connections to a secret's host decrypted. `request` swaps each placeholder for its value, and `response`
//! and `websocket` mask all that comes back. No other connection is rewritten, so no other can carry a value out.

mod body;
mod encoding;
mod range;
mod request;
mod response;
mod vault;
mod websocket;

use std::cell::RefCell;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use hyper::Response;
use hyper::body::Incoming;
use hyper::http::request::Parts;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::task::spawn_local;
use tokio::time::sleep;

use self::request::Notes;
use self::vault::Entry;
pub use self::vault::Watch;
pub use self::{request::fuzz as fuzz_request, websocket::fuzz as fuzz_frames};
use super::decrypt::{Answer, Decryptor, Failure, Refusal, Rewriter, Roots};
use super::state::State;
use base::error::{Context, Result, ensure};
use egress::Name;
use egress::secret::Place;
use egress::secret::deposit::{self, Update, VERSION};
use egress::tally::Misplaced;

const MOST_SECRETS: usize = 128;
const LONGEST_UPDATE: u64 = 16 << 20;

pub struct Secrets {
    state: &'static State,
    pub decryptor: Decryptor,
    /// An update replaces the whole vault, so a request keeps the secrets that it began with.
    vault: RefCell<Rc<[Entry]>>,
}

impl Rewriter for Secrets {
    type Notes = Notes;

    fn request(&self, head: &mut Parts, host: &Name, port: u16) -> Result<Notes, Refusal> {
        let place = Place {
            name: host.clone(),
            port: Some(port),
        };
        let (notes, uses) = request::rewrite(head, &self.vault.borrow(), &place)?;
        uses.into_iter().for_each(|it| self.state.record_use(it));
        Ok(notes)
    }

    fn watch_body(&self, host: &Name) -> impl FnMut(&[u8]) + 'static {
        let mut watch = self.watch(host.to_string(), Misplaced::Body);
        move |piece| _ = watch.see(piece)
    }

    async fn response(notes: Notes, response: Response<Incoming>) -> Result<Answer, Failure> {
        response::mask(response, notes).await
    }

    fn websocket(notes: &Notes) -> impl FnMut(&mut Vec<u8>) -> Option<Vec<u8>> + 'static {
        let mut frames = websocket::Frames::new(notes.masks.clone());
        move |held| {
            let mut out = Vec::new();
            frames.step(held, &mut out).map(|()| out)
        }
    }
}

impl Secrets {
    pub fn new(state: &'static State) -> Self {
        Self {
            state,
            decryptor: Decryptor::new(state),
            vault: RefCell::default(),
        }
    }

    fn watch(&self, host: String, place: Misplaced) -> Watch {
        Watch {
            state: self.state,
            vault: self.vault.borrow().clone(),
            host,
            place,
            tail: Vec::new(),
        }
    }

    /// A watch for a connection that is not decrypted, if there is any secret to watch for.
    pub fn watch_unencrypted(&self, host: String) -> Option<Watch> {
        Some(self.watch(host, Misplaced::Unencrypted)).filter(|it| !it.vault.is_empty())
    }

    /// Only Stockade can connect to `listener`.
    pub async fn take_deposits(&'static self, listener: UnixListener) {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => drop(spawn_local(self.answer(stream))),
                Err(_) => sleep(Duration::from_millis(10)).await,
            }
        }
    }

    async fn answer(&self, mut stream: UnixStream) -> io::Result<()> {
        // Room for a node's usual roots.
        let mut bytes = Vec::with_capacity(512 << 10);
        let mut bounded = (&mut stream).take(LONGEST_UPDATE);
        bounded.read_to_end(&mut bytes).await?;
        let answer: deposit::Answer = self.update(bytes).map_err(|it| it.to_string());
        stream.write_all(&serde_json::to_vec(&answer)?).await
    }

    /// `bytes` are a line with an [`Update`], and then any roots. Returns the authority's certificate.
    fn update(&self, mut bytes: Vec<u8>) -> Result<String> {
        let length = memchr::memchr(b'\n', &bytes).map_or(0, |end| end + 1);
        // The parser's own error could quote a value.
        let update = serde_json::from_slice::<Update>(bytes.drain(..length).as_slice()).ok();
        let update = update.filter(|it| it.version == VERSION);
        let update = update.context("the gateway is of another release. Start the pod anew")?;
        let mut entries = self.vault.borrow().to_vec();
        entries.retain(|it| !update.remove.contains(&it.placeholder));
        for deposit in update.add {
            entries.push(Entry::new(&update.container, deposit));
        }
        ensure!(
            entries.len() <= MOST_SECRETS,
            "a network has at most {MOST_SECRETS} secrets"
        );
        let certificate = self.decryptor.authority.certificate()?;
        if !bytes.is_empty() {
            self.decryptor.roots.replace(Roots::new(bytes));
        }
        let hosts = entries.iter().flat_map(|it| it.grant.hosts.clone());
        self.state.decrypted_hosts.replace(hosts.collect());
        self.vault.replace(entries.into());
        Ok(certificate)
    }
}
