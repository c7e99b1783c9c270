//! What a filter does with a call, and which of two actions is the stricter.

use std::cmp::{Ordering, Reverse};
use std::fmt;

use nix::errno::Errno;

use base::error::{Result, bail, ensure};

pub const ACTIONS: &[&str] = &[
    "SCMP_ACT_ALLOW",
    "SCMP_ACT_ERRNO",
    "SCMP_ACT_KILL",
    "SCMP_ACT_KILL_PROCESS",
    "SCMP_ACT_KILL_THREAD",
    "SCMP_ACT_LOG",
    "SCMP_ACT_NOTIFY",
    "SCMP_ACT_TRACE",
    "SCMP_ACT_TRAP",
];

const EPERM: u16 = libc::EPERM as u16;
const MAX_ERRNO: u32 = 4095;

/// The greater action is the stricter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Allow,
    Log,
    Trace(u16),
    Notify,
    Errno(u16),
    Trap,
    KillThread,
    KillProcess,
}

impl Action {
    pub const NOT_IMPLEMENTED: Self = Self::Errno(libc::ENOSYS as u16);

    /// Like runc, ignores `errno` for actions that return none: engines leave it in.
    pub fn parse(name: &str, errno: Option<u32>) -> Result<Self> {
        let data = |most: u32| -> Result<u16> {
            let value = errno.unwrap_or(EPERM.into());
            let fits = value <= most;
            ensure!(fits, "{name} can't return {value}: the most is {most}");
            Ok(value as u16)
        };
        Ok(match name {
            "SCMP_ACT_ALLOW" => Self::Allow,
            "SCMP_ACT_LOG" => Self::Log,
            "SCMP_ACT_TRACE" => Self::Trace(data(u16::MAX.into())?),
            "SCMP_ACT_NOTIFY" => Self::Notify,
            "SCMP_ACT_ERRNO" => Self::Errno(data(MAX_ERRNO)?),
            "SCMP_ACT_TRAP" => Self::Trap,
            "SCMP_ACT_KILL" | "SCMP_ACT_KILL_THREAD" => Self::KillThread,
            "SCMP_ACT_KILL_PROCESS" => Self::KillProcess,
            _ => bail!("unknown action {name:?}; use one of {}", ACTIONS.join(", ")),
        })
    }

    /// Whether the call can't run, whatever a tracer or an agent says.
    pub fn denies(self) -> bool {
        self > Self::Notify
    }

    /// The filter's return value.
    pub fn code(self) -> u32 {
        match self {
            Self::Allow => libc::SECCOMP_RET_ALLOW,
            Self::Log => libc::SECCOMP_RET_LOG,
            Self::Trace(message) => libc::SECCOMP_RET_TRACE | u32::from(message),
            Self::Notify => libc::SECCOMP_RET_USER_NOTIF,
            Self::Errno(errno) => libc::SECCOMP_RET_ERRNO | u32::from(errno),
            Self::Trap => libc::SECCOMP_RET_TRAP,
            Self::KillThread => libc::SECCOMP_RET_KILL_THREAD,
            Self::KillProcess => libc::SECCOMP_RET_KILL_PROCESS,
        }
    }

    /// The kernel's order of precedence. Among errnos, ENOSYS is on top so that libc falls back,
    /// and one that a profile chose beats EPERM (1), which it gets by default.
    fn strictness(self) -> impl Ord {
        // The kernel reads the kind of action as a signed number, and the lowest wins.
        let kind = (self.code() & libc::SECCOMP_RET_ACTION_FULL).cast_signed();
        (Reverse(kind), self == Self::NOT_IMPLEMENTED, self.code())
    }
}

impl Ord for Action {
    fn cmp(&self, other: &Self) -> Ordering {
        self.strictness().cmp(&other.strictness())
    }
}

impl PartialOrd for Action {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl fmt::Display for Action {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Allow => out.write_str("allow"),
            Self::Log => out.write_str("log"),
            Self::Trace(_) => out.write_str("trace"),
            Self::Notify => out.write_str("notify"),
            Self::Errno(errno) => match Errno::from_raw(errno.into()) {
                Errno::UnknownErrno => write!(out, "errno {errno}"),
                name => write!(out, "errno {name:?}"),
            },
            Self::Trap => out.write_str("trap"),
            Self::KillThread => out.write_str("kill thread"),
            Self::KillProcess => out.write_str("kill process"),
        }
    }
}
