//! The one error type. Its text is an interface: engines match parts of it.

use std::{fmt, io};

use serde::{Deserialize, Serialize};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What a caller may need to tell apart. Everything else is only shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    /// The operation failed.
    Failed,
    /// A layer of confinement could not be applied, and no tier has been named yet.
    Unenforceable,
    /// The tier does not allow the request, or can't be enforced here.
    Refused,
    /// The workload's program does not exist.
    ProgramMissing,
    /// The workload's program exists and can't be executed.
    ProgramNotExecutable,
}

/// A message that names the operation, its target and the cause. It can cross a process boundary.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Error {
    pub kind: Kind,
    message: String,
}

impl Error {
    pub fn new(message: impl Into<String>) -> Self {
        Self {
            kind: Kind::Failed,
            message: message.into(),
        }
    }

    /// `cause` completes the sentence "tier X ...", and `fix` is a sentence of its own.
    pub fn refused(
        tier: impl fmt::Display,
        cause: impl fmt::Display,
        fix: impl fmt::Display,
    ) -> Self {
        Self::new(format!("refused: tier {tier} {cause}.\n{fix}")).with_kind(Kind::Refused)
    }

    /// Short enough for one atomic write to a pipe. The cause is at the end, so the middle goes.
    pub fn abridged(&self) -> Self {
        const KEPT: usize = 300;
        let text: Vec<char> = self.message.chars().collect();
        if text.len() <= 2 * KEPT {
            return self.clone();
        }
        let parts = [&text[..KEPT], &['…'], &text[text.len() - KEPT..]];
        Self::new(parts.concat().into_iter().collect::<String>()).with_kind(self.kind)
    }

    pub fn with_kind(self, kind: Kind) -> Self {
        Self { kind, ..self }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl From<io::Error> for Error {
    /// Words an errno as Go does, in lower case: Docker picks its exit codes by that text.
    fn from(error: io::Error) -> Self {
        let text = error.to_string();
        if error.raw_os_error().is_none() {
            return Self::new(text);
        }
        let mut words = text
            .split(" (os error")
            .next()
            .unwrap_or_default()
            .to_owned();
        if let Some(first) = words.get_mut(..1) {
            first.make_ascii_lowercase();
        }
        Self::new(words)
    }
}

impl From<nix::Error> for Error {
    fn from(errno: nix::Error) -> Self {
        io::Error::from(errno).into()
    }
}

impl From<rustix::io::Errno> for Error {
    fn from(errno: rustix::io::Errno) -> Self {
        io::Error::from(errno).into()
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Self::new(error.to_string())
    }
}

/// Puts the operation in front of an error's cause.
pub trait Context<T>: Sized {
    fn with_context<D: fmt::Display>(self, operation: impl FnOnce() -> D) -> Result<T>;

    fn context(self, operation: impl fmt::Display) -> Result<T> {
        self.with_context(|| operation)
    }
}

impl<T, E: Into<Error>> Context<T> for Result<T, E> {
    fn with_context<D: fmt::Display>(self, operation: impl FnOnce() -> D) -> Result<T> {
        self.map_err(|error| {
            let Error { kind, message } = error.into();
            Error {
                kind,
                message: format!("{}: {message}", operation()),
            }
        })
    }
}

impl<T> Context<T> for Option<T> {
    fn with_context<D: fmt::Display>(self, problem: impl FnOnce() -> D) -> Result<T> {
        self.ok_or_else(|| Error::new(problem().to_string()))
    }
}

/// Returns an [`Error`] with a formatted message.
macro_rules! bail {
    ($($format:tt)+) => { return Err($crate::error::Error::new(format!($($format)+))) };
}

/// Returns an [`Error`] with a formatted message unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($format:tt)+) => { if !$condition { $crate::error::bail!($($format)+) } };
}

pub(crate) use {bail, ensure};
