//! Looks up the names in `egress_deny`, so that their addresses are known before a connection is judged.
//!
//! The names are the operator's, so the queries carry nothing of the workload's. None is sent while it is idle.

use std::time::{Duration, Instant};

use hickory_proto::op::ResponseCode;
use tokio::sync::watch;
use tokio::task::{JoinSet, spawn_local};
use tokio::time::timeout;

use super::resolver::Resolver;
use egress::Name;

/// A round of lookups stays fresh for `FRESH_FOR_EACH` for each name, and at least for `FRESH`. That spares the resolvers.
const FRESH: Duration = Duration::from_secs(1);
const FRESH_FOR_EACH: Duration = Duration::from_millis(100);
/// How long a connection waits for a round other than the first.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Default)]
struct Rounds {
    is_under_way: bool,
    /// When the last one ended, and whether each name was answered.
    last: Option<(Instant, bool)>,
}

pub struct Survey {
    names: Vec<Name>,
    rounds: watch::Sender<Rounds>,
}

impl Survey {
    pub fn new(names: Vec<Name>) -> Self {
        let rounds = watch::Sender::default();
        Self { names, rounds }
    }

    /// Returns once the addresses are as fresh as they can be had.
    pub async fn refresh(&'static self, resolver: &'static Resolver) {
        let last = self.rounds.borrow().last;
        let fresh = FRESH_FOR_EACH * self.names.len() as u32;
        if self.names.is_empty() || last.is_some_and(|(end, _)| end.elapsed() < fresh.max(FRESH)) {
            return;
        }
        if !self.rounds.borrow().is_under_way {
            self.rounds.send_modify(|it| it.is_under_way = true);
            spawn_local(self.round(resolver));
        }
        let mut rounds = self.rounds.subscribe();
        let ended = rounds.wait_for(|it| !it.is_under_way);
        match last {
            None => drop(ended.await),
            Some((_, true)) => drop(timeout(PATIENCE, ended).await),
            // A name whose servers are down must not slow every connection.
            Some((_, false)) => {}
        }
    }

    async fn round(&'static self, resolver: &'static Resolver) {
        let mut lookups = JoinSet::new();
        for name in &self.names {
            lookups.spawn_local(resolver.addresses(name));
        }
        let answers = lookups.join_all().await;
        let is_answered = !answers.contains(&Err(ResponseCode::ServFail));
        self.rounds.send_replace(Rounds {
            is_under_way: false,
            last: Some((Instant::now(), is_answered)),
        });
    }
}
