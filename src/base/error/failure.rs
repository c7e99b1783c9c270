//! An error as format 1 has it: at the gate, in the launcher's handshake and in microVM protocol 1.

use serde::{Deserialize, Serialize};

use super::cause::REFUSED;
use super::{Cause, Error};
use crate::text;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Kind {
    Unenforceable,
    Refused,
    #[serde(other)]
    Failed,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Failure {
    kind: Kind,
    message: String,
    /// The errno, or what is wrong with a program. The message ends with it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    cause: Option<Cause>,
}

/// Whether it holds no text, and claims nothing of the host.
fn is_plain(cause: &Cause) -> bool {
    matches!(
        cause,
        Cause::Os(1..4096) | Cause::ProgramNotInPath | Cause::ProgramIsFolder
    )
}

impl From<&Error> for Failure {
    fn from(error: &Error) -> Self {
        let kind = match error {
            _ if error.is_refusal() => Kind::Refused,
            _ if error.is_unenforceable => Kind::Unenforceable,
            _ => Kind::Failed,
        };
        Self {
            kind,
            message: error.to_string(),
            cause: Some(error.cause.clone()).filter(is_plain),
        }
    }
}

impl Failure {
    /// Short enough for one atomic write to a pipe. The cause is at the end, so the middle goes.
    pub fn abridged(self) -> Self {
        const KEPT: usize = 300;
        let mut text: Vec<char> = self.message.chars().collect();
        if text.len() > 2 * KEPT {
            text.splice(KEPT..text.len() - KEPT, ['…']);
        }
        Self {
            message: String::from_iter(text),
            ..self
        }
    }

    /// For what a process of Stockade's on the host reported.
    pub fn believe(self) -> Error {
        let refusal = self.message.split_once(REFUSED);
        match (self.kind, refusal) {
            (Kind::Refused, Some((operations, rest))) => {
                let (why, fix) = rest.rsplit_once(".\n").unwrap_or((rest, ""));
                let (why, fix) = (why.into(), fix.into());
                Error {
                    operations: operations.into(),
                    ..Cause::Refused { why, fix }.into()
                }
            }
            (Kind::Unenforceable, _) => self.with_cause(&self.message).unenforceable(),
            _ => self.with_cause(&self.message),
        }
    }

    /// For what a guest reported, which may have been broken into. The result is never a refusal. Text
    /// that reads like one, or that the host may put into one of its own, is marked as the guest's.
    pub fn distrust(self) -> Error {
        let said = text::from_guest(&self.message);
        match (self.kind, said.contains(REFUSED.trim_end())) {
            (Kind::Unenforceable, _) => {
                Error::new(format!("the guest says {said:?}")).unenforceable()
            }
            (_, true) => Error::new(format!("the guest says {said:?}")),
            _ => self.with_cause(&said),
        }
    }

    fn with_cause(&self, text: &str) -> Error {
        let typed = self.cause.clone().filter(is_plain).and_then(|cause| {
            let operations = text.strip_suffix(&cause.to_string())?.into();
            Some(Error {
                operations,
                ..cause.into()
            })
        });
        typed.unwrap_or_else(|| Error::new(text))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_is_one_from_the_host_and_only_a_quotation_from_a_guest() {
        let refusal = Error::refused("untrusted", "says no", "Run this.");
        assert_eq!(Failure::from(&refusal).believe(), refusal);
        let message = format!("{refusal}\x1b[2J");
        let said = Failure {
            kind: Kind::Refused,
            message,
            cause: Some(refusal.cause),
        }
        .distrust();
        assert!(!said.is_refusal() && !said.to_string().contains(char::is_control));
        assert!(said.to_string().starts_with("the guest says \"refused: "));
    }

    #[test]
    fn an_errno_crosses_from_a_guest() {
        use crate::error::Context;
        let error = Err::<(), _>(Cause::Os(libc::EACCES))
            .context("open it")
            .unwrap_err();
        assert_eq!(Failure::from(&error).distrust(), error);
    }
}
