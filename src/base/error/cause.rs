//! Why something failed, in the words that engines look for.
//!
//! containerd stops retrying on "container not running" and "does not exist". Docker and podman
//! choose 126 or 127 by the words for a program and an errno. Kubernetes shows "OOM-killed".

use std::{fmt, io};

use serde::{Deserialize, Serialize};

use crate::text::printable;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cause {
    /// An errno.
    Os(i32),
    /// The tier does not allow the request, or can't be enforced here. `fix` may be empty.
    Refused {
        why: String,
        fix: String,
    },
    /// A sandbox, a pool or an image does not exist. With the sentence that says which.
    NotFound(String),
    /// The name for a new sandbox is in use. With the sentence that says which.
    NameTaken(String),
    NoSuchContainer(String),
    IdTaken(String),
    /// With how that showed.
    NotRunning(Option<String>),
    /// With the status that it has instead.
    NotPaused(String),
    ProgramNotInPath,
    ProgramIsFolder,
    /// The process of this name died of a SIGKILL that was not Stockade's.
    Killed(String),
    Other(String),
}

impl Cause {
    /// Whether a shell would answer 127 rather than 126.
    pub fn is_missing_file(&self) -> bool {
        matches!(
            self,
            Self::ProgramNotInPath | Self::Os(libc::ENOENT | libc::ENOTDIR)
        )
    }
}

pub(super) const REFUSED: &str = "refused: ";

impl fmt::Display for Cause {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            // As Go words it: in lower case, and with no number.
            Self::Os(errno) => {
                let text = io::Error::from_raw_os_error(*errno).to_string();
                let words = text.split(" (os error").next().unwrap_or_default();
                let (first, rest) = words.split_at_checked(1).unwrap_or_default();
                write!(out, "{}{rest}", first.to_ascii_lowercase())
            }
            Self::Refused { why, fix } if fix.is_empty() => {
                write!(out, "{REFUSED}{}", printable(why))
            }
            Self::Refused { why, fix } => {
                write!(out, "{REFUSED}{}.\n{}", printable(why), printable(fix))
            }
            Self::NoSuchContainer(id) => write!(out, "container does not exist: {id}"),
            Self::IdTaken(id) => write!(out, "container with given ID already exists: {id}"),
            Self::NotRunning(sign) => {
                out.write_str("container not running")?;
                sign.iter()
                    .try_for_each(|sign| write!(out, ": {}", printable(sign)))
            }
            Self::NotPaused(status) => write!(out, "container not paused: it is {status}"),
            Self::ProgramNotInPath => out.write_str("executable file not found in $PATH"),
            Self::ProgramIsFolder => out.write_str("is a directory: permission denied"),
            Self::Killed(name) => write!(
                out,
                "{name} was OOM-killed (memory limit too low?), or killed from outside"
            ),
            Self::NotFound(text) | Self::NameTaken(text) | Self::Other(text) => {
                out.write_str(&printable(text))
            }
        }
    }
}
