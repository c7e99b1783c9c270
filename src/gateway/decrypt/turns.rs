//! When a decrypted request may be sent. Each connection can have one under way, and more while there is memory.

use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Mutex, Notify, OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use crate::memory;

/// What is set aside for a request: until it is answered, enough for a compressed body, and then for its window.
const UNANSWERED: usize = 192 << 10;
const ANSWERED: usize = 64 << 10;
/// How often a waiting request looks again, since nothing tells it when the heap shrinks.
const RECHECK: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Turns {
    promised: Cell<usize>,
    line: Mutex<()>,
    freed: Notify,
}

pub struct Turn {
    turns: &'static Turns,
    promised: usize,
    _own: Option<OwnedSemaphorePermit>,
}

impl Turns {
    /// `own` is the one turn that a connection always has. Returns `None` if there is no memory even to wait in.
    pub async fn take(&'static self, own: Arc<Semaphore>, can_wait: bool) -> Option<Turn> {
        let room = async {
            let _first = self.line.lock().await;
            while memory::is_busy(self.promised.get()) {
                let _ = timeout(RECHECK, self.freed.notified()).await;
            }
        };
        let own = match own.clone().try_acquire_owned() {
            Ok(own) => Some(own),
            Err(_) if memory::is_crowded(self.promised.get()) => return None,
            Err(_) if !can_wait => None,
            Err(_) => tokio::select! {
                own = own.acquire_owned() => own.ok(),
                () = room => None,
            },
        };
        self.promised.update(|it| it + UNANSWERED);
        Some(Turn {
            turns: self,
            promised: UNANSWERED,
            _own: own,
        })
    }
}

impl Turn {
    pub fn note_answer(&mut self) {
        self.shrink_to(ANSWERED);
    }

    fn shrink_to(&mut self, promised: usize) {
        let freed = std::mem::replace(&mut self.promised, promised) - promised;
        self.turns.promised.update(|it| it - freed);
        self.turns.freed.notify_one();
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}
