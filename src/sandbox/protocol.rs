//! Sandbox protocol 1: what a command says to a sandbox's init, over a `link` on that one's standard streams.
//!
//! A sandbox keeps the init that it started with, so these messages may only gain fields that have a default, and
//! errands that its description says that it knows. The init is confined as the workload is, and may have been taken
//! over: a reply is the workload's own word.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

use base::error::Failure;
use bundle::ConsoleSize;

/// The first message of a session.
#[derive(Serialize, Deserialize)]
pub struct Order {
    pub user: (u32, u32),
    /// The supplementary ones.
    #[serde(default)]
    pub groups: Vec<u32>,
    pub cwd: Option<OsString>,
    pub errand: Errand,
}

#[derive(Serialize, Deserialize)]
pub enum Errand {
    Run(Run),
    /// Answered with `User`.
    Lookup(String),
    /// A `copy::stream`, from standard input. With a `name`, it goes into `path` if that is a folder.
    CopyIn {
        path: OsString,
        name: Option<OsString>,
    },
    /// Answered with `Sending`, and then a `copy::stream` to standard output.
    CopyOut(OsString),
    /// Like `CopyIn`, as a `copy::plain`.
    Put {
        path: OsString,
        name: Option<OsString>,
        shape: Shape,
    },
    /// Like `CopyOut`, as a `copy::plain`.
    Get(OsString),
    /// To standard output, as a JSON list of [`Listed`].
    List(OsString),
    /// Serves a `link::tunnel` to this port of the loopback, on the standard streams.
    Tunnel(u16),
    /// Joins the standard streams to that port. A watcher of release 0.1 asks for this, and it gets today's init
    /// when it restarts its sandbox.
    Connect(u16),
}

#[derive(Serialize, Deserialize)]
pub struct Run {
    pub args: Vec<OsString>,
    /// Beside the init's own.
    pub env: Vec<OsString>,
    pub terminal: Option<ConsoleSize>,
    /// Standard error is standard output.
    pub is_merged: bool,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Shape {
    /// Its bytes. With no mode, an existing file keeps its own.
    File(Option<u32>),
    /// A tar archive.
    Folder,
}

#[derive(Serialize, Deserialize)]
pub struct Listed {
    pub name: String,
    /// `file`, `folder`, `link` or `other`.
    pub kind: String,
    pub size: u64,
}

/// What the host may say while a command runs. If it leaves, that counts as `End`.
#[derive(Serialize, Deserialize)]
pub enum Nudge {
    Signal {
        signal: i32,
        to_group: bool,
        /// Once the command has ended, all that it started is killed.
        #[serde(default)]
        is_final: bool,
    },
    Resize(ConsoleSize),
    /// Kill all that the command has started.
    End,
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    Started,
    /// The command has, on its terminal.
    Stopped,
    Ended(Ended),
    /// The uid, the gid, the home and the supplementary groups.
    User(u32, u32, Option<String>, #[serde(default)] Vec<u32>),
    Sending(Shape),
    /// What a copy has left out, and why. It comes after the copy's last byte.
    Skipped(String),
    Done,
    Failed(Failure),
}

#[derive(Serialize, Deserialize)]
pub struct Ended {
    /// As `wait` gives it.
    pub status: i32,
    pub excess: Option<Excess>,
    pub cpu_seconds: Option<f64>,
    pub peak_memory: u64,
}

/// What a command was killed for taking too much of.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Excess {
    Memory,
    Processes,
}
