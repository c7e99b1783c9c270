//! The one error type: what was being done, and a [`Cause`] to match on.
//!
//! Callers match on the cause. Engines match on the text, so the words that they need are in `cause`.
//! Between two processes of one binary an error travels whole. To another release or from a guest
//! it travels as a [`Failure`].
//!
//! A message may quote an image, a bundle or a workload as it is. It is escaped when the error is shown.

mod cause;
mod failure;

use std::{fmt, io};

use serde::{Deserialize, Serialize};

pub use cause::Cause;
pub use failure::Failure;

use crate::text::printable;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Error {
    /// Each operation and its target, outermost first, and each followed by `: `.
    operations: String,
    pub cause: Cause,
    /// A layer of confinement could not be applied. In a confined tier, that becomes a refusal.
    pub is_unenforceable: bool,
    /// The caller gave a value that no machine and no policy would take.
    pub is_invalid: bool,
    /// A last line of Stockade's own.
    hint: Option<Box<str>>,
}

impl Error {
    pub fn new(message: impl Into<String>) -> Self {
        Cause::Other(message.into()).into()
    }

    /// `why` completes the sentence "tier X ...", and `fix` is a sentence of its own.
    pub fn refused(
        tier: impl fmt::Display,
        why: impl fmt::Display,
        fix: impl fmt::Display,
    ) -> Self {
        let (why, fix) = (format!("tier {tier} {why}"), fix.to_string());
        Cause::Refused { why, fix }.into()
    }

    pub fn errno(&self) -> Option<i32> {
        match self.cause {
            Cause::Os(errno) => Some(errno),
            _ => None,
        }
    }

    pub fn is_refusal(&self) -> bool {
        matches!(self.cause, Cause::Refused { .. })
    }

    pub fn unenforceable(mut self) -> Self {
        self.is_unenforceable = true;
        self
    }

    pub fn invalid(mut self) -> Self {
        self.is_invalid = true;
        self
    }

    pub fn with_hint(mut self, hint: &str) -> Self {
        self.hint = Some(hint.into());
        self
    }

    /// What went wrong, and the sentence that says what to do about it if there is one.
    pub fn problem_and_fix(&self) -> (String, &str) {
        match &self.cause {
            Cause::Refused { why, fix } => (format!("{}{why}", self.operations), fix),
            _ => (self.to_string(), ""),
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}{}", printable(&self.operations), self.cause)?;
        self.hint
            .iter()
            .try_for_each(|hint| write!(out, "\n{}", printable(hint)))
    }
}

impl std::error::Error for Error {}

impl From<Cause> for Error {
    fn from(cause: Cause) -> Self {
        Self {
            operations: String::new(),
            cause,
            is_unenforceable: false,
            is_invalid: false,
            hint: None,
        }
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        let other = || Cause::Other(error.to_string());
        error.raw_os_error().map_or_else(other, Cause::Os).into()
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

    /// For a failure that can only mean that the container has stopped. `sign` is how that showed.
    fn or_not_running(self, sign: impl fmt::Display) -> Result<T> {
        let stopped = |error: Error| Cause::NotRunning(Some(error.to_string())).into();
        self.context(sign).map_err(stopped)
    }
}

impl<T, E: Into<Error>> Context<T> for Result<T, E> {
    fn with_context<D: fmt::Display>(self, operation: impl FnOnce() -> D) -> Result<T> {
        self.map_err(|error| {
            let mut error: Error = error.into();
            error
                .operations
                .insert_str(0, &format!("{}: ", operation()));
            error
        })
    }
}

impl<T> Context<T> for Option<T> {
    fn with_context<D: fmt::Display>(self, problem: impl FnOnce() -> D) -> Result<T> {
        self.ok_or_else(|| Error::new(problem().to_string()))
    }
}

/// Takes a failure with one of these errnos for an answer.
pub fn unless<T>(errnos: &[i32], result: Result<T, impl Into<Error>>) -> Result<Option<T>> {
    match result.map_err(Into::into) {
        Err(error) if error.errno().is_some_and(|it| errnos.contains(&it)) => Ok(None),
        result => result.map(Some),
    }
}

/// Returns an [`Error`] with a formatted message.
#[macro_export]
macro_rules! bail {
    ($($format:tt)+) => { return Err($crate::error::Error::new(format!($($format)+))) };
}

/// Returns an [`Error`] with a formatted message unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($format:tt)+) => { if !$condition { $crate::error::bail!($($format)+) } };
}

pub use {bail, ensure};
