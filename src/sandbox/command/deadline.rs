//! The steps by which a command is ended once its time is up.

use std::time::{Duration, Instant};

use runtime::backend::protocol::Request;

pub(crate) struct Deadline {
    /// When to take the next step.
    pub next: Option<Instant>,
    /// Until SIGTERM has been sent.
    grace: Duration,
    /// Whether the init has been sent `End`.
    pub is_ending: bool,
}

impl Deadline {
    pub fn new(next: Option<Instant>, grace: Duration) -> Self {
        Self {
            next,
            grace,
            is_ending: false,
        }
    }

    pub fn is_over(&self) -> bool {
        self.next.is_some_and(|it| it <= Instant::now())
    }

    /// SIGTERM, and then the end of all that it started. `None` once the init has had its `patience` for that too.
    pub fn escalate(&mut self, patience: Duration) -> Option<Request> {
        let (request, time) = match std::mem::take(&mut self.grace) {
            _ if self.is_ending => return None,
            Duration::ZERO => (Request::End, patience),
            grace => (Request::Terminate, grace),
        };
        self.is_ending = matches!(request, Request::End);
        self.next = Some(Instant::now() + time);
        Some(request)
    }
}
