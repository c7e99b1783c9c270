//! The one place where a secret's value is while a workload runs.
//!
//! A connection to a secret's host is decrypted. Each request is rewritten by `request`, and all that comes back
//! goes through the masks. No other connection is, so no other can carry a value out.

mod authority;
mod body;
mod encoding;
mod ends;
mod exchange;
mod headers;
mod range;
mod request;
mod response;
mod session;
mod turns;
mod vault;
mod websocket;

use std::cell::{OnceCell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::Semaphore;
use tokio::task::spawn_local;
use tokio::time::sleep;

use self::authority::{Authority, Roots};
pub use self::session::{Opening, open};
use self::turns::Turns;
pub use self::vault::Watch;
use self::vault::{Entry, Vault};
pub use self::{request::fuzz as fuzz_request, websocket::fuzz as fuzz_frames};
use super::state::State;
use base::error::{Context, Result, ensure};
use egress::tally::Misplaced;

use egress::secret::deposit::{Answer, Request, VERSION};

/// Each that is decrypted has buffers that no other has.
const MOST_CONNECTIONS: usize = 256;
/// So many of them get wide windows in HTTP/2.
const MOST_WIDE: usize = 8;
const LONGEST_REQUEST: u64 = 16 << 20;

pub struct Secrets {
    state: &'static State,
    /// A request keeps the one that it began with.
    vault: RefCell<Rc<Vault>>,
    /// Made at the first deposit.
    authority: OnceCell<Authority>,
    roots: RefCell<Roots>,
    room: Semaphore,
    wide: Semaphore,
    turns: Turns,
}

impl Secrets {
    pub fn new(state: &'static State) -> Self {
        let (vault, authority, roots) = Default::default();
        Self {
            state,
            vault,
            authority,
            roots,
            room: Semaphore::new(MOST_CONNECTIONS),
            wide: Semaphore::new(MOST_WIDE),
            turns: Turns::default(),
        }
    }

    fn vault(&self) -> Rc<Vault> {
        self.vault.borrow().clone()
    }

    /// For a connection that is not decrypted.
    pub fn watch(&self, host: impl FnOnce() -> String) -> Option<Watch> {
        let vault = self.vault();
        (!vault.entries.is_empty())
            .then(|| Watch::new(self.state, vault, host(), Misplaced::Unencrypted))
    }

    /// Only Stockade can connect there.
    pub async fn take_deposits(&'static self, listener: UnixListener) {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => drop(spawn_local(self.answer(stream))),
                Err(_) => sleep(Duration::from_millis(10)).await,
            }
        }
    }

    async fn answer(&self, mut stream: UnixStream) -> Option<()> {
        // Room for a node's usual roots.
        let mut bytes = Vec::with_capacity(512 << 10);
        (&mut stream)
            .take(LONGEST_REQUEST)
            .read_to_end(&mut bytes)
            .await
            .ok()?;
        let answer: Answer = self.obey(bytes).map_err(|it| it.to_string());
        stream
            .write_all(&serde_json::to_vec(&answer).ok()?)
            .await
            .ok()
    }

    fn obey(&self, mut roots: Vec<u8>) -> Result<String> {
        let line =
            Vec::from_iter(roots.drain(..memchr::memchr(b'\n', &roots).map_or(0, |end| end + 1)));
        // The parser's own error could quote a value.
        let request = serde_json::from_slice(&line)
            .ok()
            .filter(|it: &Request| it.version == VERSION);
        let Request {
            container,
            add,
            remove,
            ..
        } = request.context("the gateway is of another release. Start the pod anew")?;
        let mut entries = self.vault().entries.clone();
        entries.retain(|it| !remove.contains(&it.placeholder));
        entries.extend(add.into_iter().map(|it| Entry::new(&container, it)));
        ensure!(
            entries.len() <= vault::MOST,
            "a network has at most {} secrets",
            vault::MOST
        );
        let authority = match self.authority.get() {
            Some(authority) => authority,
            None => Authority::new().map(|it| self.authority.get_or_init(|| it))?,
        };
        if !roots.is_empty() {
            self.roots.replace(Roots::new(roots));
        }
        self.state.secret_hosts.replace(Vec::from_iter(
            entries.iter().flat_map(|it| it.grant.hosts.clone()),
        ));
        self.vault.replace(Vault { entries }.into());
        Ok(authority.certificate())
    }
}
