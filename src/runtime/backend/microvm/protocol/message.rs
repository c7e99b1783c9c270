//! Requests and replies.
//!
//! `Create` or `Exec` begins a session that lasts as long as its process, and takes `Start`,
//! `Signal` and `Resize`. Each of the other requests is a session by itself.

use serde::{Deserialize, Serialize};

use crate::store::format::Layers;
use base::error::{Error, Failure};
use bundle::{ConsoleSize, NamespaceKind, Resources, Spec};
use linux::enforce::cgroup::Stats;
use linux::network::format::Carried;

/// A confined process in its container, with the paths that the guest knows.
#[derive(Debug, Serialize, Deserialize)]
pub struct Workload {
    pub id: String,
    pub spec: Spec,
    pub layers: Layers,
    /// The namespaces to join, and the container that has each.
    pub joins: Vec<(NamespaceKind, String)>,
    /// Whether its output and errors end in one place. Only one stream keeps their order.
    #[serde(default)]
    pub is_merged: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    Create(Box<Workload>),
    Exec(Box<Workload>),
    Start,
    /// This and `Resize` get no reply.
    Signal(i32),
    Resize(ConsoleSize),

    SetClock(std::time::Duration),
    Network(Box<Carried>),
    /// Answers at 127.0.0.11 from now on.
    Resolver,
    Kill {
        id: String,
        signal: i32,
        all: bool,
    },
    Freeze {
        id: String,
        frozen: bool,
    },
    Update {
        id: String,
        changes: Box<Resources>,
    },
    Stats {
        id: String,
    },
    Delete {
        id: String,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Done,
    Failed(Failure),
    Stats(Box<Stats>),
    /// The last message of a process's session.
    Exited {
        status: u8,
        out_of_memory: bool,
    },
}

impl Reply {
    pub fn failed(error: Error) -> Self {
        Self::Failed(Failure::from(&error))
    }
}
