//! What the host says to Stockade's init, in a guest or in a sandbox, and what that answers.
//!
//! A session begins with one [`Request`]. Those from `Create` to `Adopt` begin a session that lasts as long as its
//! process, and that takes the requests from `Cards` to `End`. Every other request is a session by itself.
//!
//! The host treats the init as hostile. Only the host makes requests, and no reply holds a path of the host's, a pid
//! or a descriptor. A guest image and a running sandbox keep the init that they were made with, so a message may
//! only gain fields that have a default.

use std::cell::Cell;
use std::ffi::OsString;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::store::format::Layers;
use base::error::{Context, Error, Failure, Result, bail};
use base::link::relay;
use base::process::Channel;
use base::{log, text};
use bundle::{ConsoleSize, NamespaceKind, Resources, Spec};
use linux::enforce::cgroup::Stats;
use linux::network::format::Carried;
use linux::network::hop::cards::Card;

/// The socket of a link's relay, in a sandbox's state folder or in a microVM's.
pub const LINK: &str = "link.sock";
/// The name of a microVM's serial port.
pub const PORT_NAME: &str = "stockade";
/// The name of the host's export, and where a guest mounts it.
pub const EXPORT_TAG: &str = "shared";
pub const SHARED: &str = "/shared";
/// The command of gVisor's init.
pub const GVISOR_INIT: &str = "gvisor-init";

/// The command line of a sandbox's init: [`init::COMMAND`], and one of three ways to get its sessions.
pub mod init {
    pub const COMMAND: &str = "sandbox-init";
    /// Any number, over a link on its standard input and output.
    pub const MANY: &str = "--serve";
    /// One, over such a link. It exits with the command's status once it gets SIGTERM.
    pub const ONE: &str = "--one";
    /// One, on descriptor 3 and its own standard streams. Only the host's kernel can give it those.
    pub const DIRECT: &str = "--direct";
    /// None: the init has started this process itself, to hold a shell's streams.
    pub const PORTER: &str = "--porter";
}

const LONGEST_REPLY: usize = 64 << 10;
const MOST_WARNINGS: usize = 256;

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Makes a container, whose process then waits for `Start`.
    Create(Box<Workload>),
    Exec(Box<Workload>),
    /// Runs a command with the init's own confinement.
    Run(Box<Run>),
    /// Runs text in a shell that lasts from one call to the next.
    Shell(Box<ShellCall>),
    /// Takes over the processes that a `Reply::Left` has named. All that they write comes on standard output.
    Adopt(u64),

    /// Gives gVisor its network, before its first container starts.
    Cards(Vec<Card>),
    Start,
    /// This and the next four get no reply. After the process has ended, each but `Resize` ends the wait for late output.
    Signal(i32),
    SignalGroup(i32),
    /// Sends SIGTERM. Once the process has ended, all that it started is killed.
    Terminate,
    Resize(ConsoleSize),
    /// Kills all that the process has started. If the host leaves, that counts as this.
    End,

    SetClock(Duration),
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

    /// Writes the changes to the container's root on standard output, as `archive::pack` does. Its processes are
    /// stopped from then until the session ends.
    Changes {
        id: String,
    },

    /// Fails if the sandbox has a process or a file that a restart would lose.
    AtRest,
    /// Finds `USER[:GROUP]` in the sandbox's own files. Answered with `User`.
    Lookup(String),
    Files(Actor, Files),
    /// Serves a `link::tunnel` to this port of the loopback, on the standard streams.
    Tunnel(u16),
    /// The same for all ports. After its reply, the session brings the guest's address and then each connection's port.
    Forward,
}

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
    /// As in [`Run`].
    #[serde(default)]
    pub has_callers_terminal: bool,
    /// For the state that a hook gets.
    #[serde(default)]
    pub bundle: PathBuf,
    #[serde(default)]
    pub in_gvisor: InGvisor,
}

/// What gVisor's init does in the place of a cgroup that enforces, and what only it can do.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct InGvisor {
    /// Those of the whole guest. The quota is a number of CPUs.
    pub process_cap: i64,
    pub cpus: Option<f64>,
    /// Whether the guest is another container's, so that no cgroup of the host's has this one's memory limit.
    pub is_member: bool,
    /// Whether its first process is a sandbox's init, whose streams are its link.
    pub is_sandbox: bool,
    /// Where the changes to its root go, if they stay in the guest: a filesystem that is backed by the host's disk.
    pub layers: Option<PathBuf>,
    /// Where an image is mounted that lies beneath such a root.
    pub image: Option<PathBuf>,
}

/// Who does something in a sandbox, and where. What is `None` is the init's own.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Actor {
    pub user: Option<Account>,
    pub cwd: Option<OsString>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Account {
    pub uid: u32,
    pub gid: u32,
    /// The supplementary ones.
    pub groups: Vec<u32>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Run {
    pub actor: Actor,
    pub args: Vec<OsString>,
    /// Beside the init's own.
    pub env: Vec<OsString>,
    pub terminal: Option<ConsoleSize>,
    /// The output goes on to a terminal of the caller's, which adds the carriage returns.
    pub has_callers_terminal: bool,
    /// Standard error is standard output.
    pub is_merged: bool,
    /// The sandbox exists for this one command, so there are no others to protect from it.
    pub is_alone: bool,
    /// The session goes on for as long as anything that the command leaves behind can write to it.
    #[serde(default)]
    pub is_job: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ShellCall {
    pub name: String,
    /// Its `args` are the text. Its folder and its variables count only if the shell has to be started.
    pub run: Run,
    /// What to enter and to export before the text runs.
    pub folder: Option<OsString>,
    pub exports: Vec<OsString>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Files {
    /// Reads a `copy::stream` from standard input. With a `name`, it goes into `path` if that is a folder.
    Put {
        path: OsString,
        name: Option<OsString>,
    },
    /// Answered with `Sending`, and then a `copy::stream` on standard output.
    Get(OsString),
    /// Like `Get`, as a file's bytes or a tar archive.
    Read(OsString),
    /// Writes a JSON list of [`Listed`] to standard output.
    List(OsString),
}

#[derive(Serialize, Deserialize)]
pub struct Listed {
    pub name: String,
    /// `file`, `folder`, `link` or `other`.
    pub kind: String,
    pub size: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    /// To a request for a process, it means that there is one.
    Done,
    Failed(Failure),
    /// The command was stopped from its terminal.
    Stopped,
    /// The session ends once the last output has been sent.
    Exited(Exit),
    /// After `Exited`: the command has left processes that can still write. This is the key for `Request::Adopt`.
    Left(u64),
    /// Instead of that, for a job: its own output has this many bytes, and the rest is from what it has left.
    Wrote(u64),
    /// A shell had to be started for this call.
    NewShell,
    Stats(Box<Stats>),
    /// gVisor's answer to `Stats`. The host has the other figures.
    Threads(usize),
    /// It may come before any other reply.
    Warning(String),
    /// With the user's home.
    User(Account, Option<String>),
    Sending {
        is_folder: bool,
    },
    /// What a copy has left out, and why. It comes after the copy's last byte.
    Skipped(Failure),
}

impl Reply {
    pub fn failed(error: Error) -> Self {
        Self::Failed(Failure::from(&error))
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Exit {
    /// As a shell would give it.
    pub status: u8,
    pub signal: Option<u8>,
    pub out_of_memory: bool,
    /// It was killed for holding most of the sandbox's processes.
    pub out_of_processes: bool,
    /// The shell has ended with this call.
    pub ends_shell: bool,
    /// `status` means nothing, since only a shell has seen it.
    pub is_unknown: bool,
    pub cpu_seconds: Option<f64>,
    pub peak_memory: Option<u64>,
}

/// The host's side of one session.
pub struct Session {
    control: Channel,
    is_complete: Cell<bool>,
}

impl Session {
    /// `patience` is how long the init may take over one message.
    pub fn new(control: Channel, patience: Duration) -> Result<Self> {
        Ok(Self {
            control: control.bounded(LONGEST_REPLY, patience)?,
            is_complete: Cell::new(false),
        })
    }

    /// Through the relay whose socket is in `folder`.
    pub fn open(folder: &Path, stdio: Option<[OwnedFd; 3]>, patience: Duration) -> Result<Self> {
        Self::new(relay::connect(&folder.join(LINK), stdio)?, patience)
    }

    pub fn send(&self, request: &impl Serialize) -> Result<()> {
        self.control.send(request).context("write to the init")
    }

    /// The next reply, or `None` once the session is over. A failure inside is an error.
    pub fn receive(&self) -> Result<Option<Reply>> {
        match self.control.receive().context("hear from the init")? {
            Some(Some(Reply::Failed(failure))) => Err(failure.distrust()),
            reply => {
                self.is_complete.set(matches!(reply, Some(None)));
                Ok(reply.flatten())
            }
        }
    }

    /// Sends a request, and returns the reply to it. The warnings that come first are logged.
    pub fn ask(&self, request: &Request) -> Result<Option<Reply>> {
        self.send(request)?;
        for _ in 0..MOST_WARNINGS {
            match self.receive()? {
                Some(Reply::Warning(words)) => log::warn(text::from_guest(&words)),
                reply => return Ok(reply),
            }
        }
        bail!("the init sent more than {MOST_WARNINGS} warnings")
    }

    /// Once it is over: whether the relay has delivered all of its output, rather than died with some.
    pub fn is_complete(&self) -> bool {
        self.is_complete.get()
    }
}

impl AsFd for Session {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.control.as_fd()
    }
}
