//! An error as format 1 has it: at the gate, in the launcher's handshake and in microVM protocol 1.

use serde::{Deserialize, Serialize};

use super::cause::REFUSED;
use super::{Cause, Error};
use crate::text;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Kind {
    Failed,
    Unenforceable,
    Refused,
    ProgramMissing,
    ProgramNotExecutable,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Failure {
    kind: Kind,
    message: String,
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
            (Kind::Unenforceable, _) => Error::new(self.message).unenforceable(),
            _ => Error::new(self.message),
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
            _ => Error::new(said),
        }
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
        }
        .distrust();
        assert!(!said.is_refusal() && !said.to_string().contains(char::is_control));
        assert!(said.to_string().starts_with("the guest says \"refused: "));
    }
}
