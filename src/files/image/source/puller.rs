//! Stockade's end of `stockade-pull`. A registry may take that program over, so all that it says is bounded and quoted.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::time::Duration;

use super::orders::{Orders, Outcome, Problem, RELEASE, Registry, Request};
use super::reference::Reference;
use base::error::{Cause, Context, Error, Result, bail, ensure, unless};
use base::process::{Channel, Child};
use base::{fd, text};
use linux::host;

/// Longer than the puller goes on trying when a registry is silent.
const PATIENCE: Duration = Duration::from_secs(600);
const LONGEST_OUTCOME: usize = 1 << 16;

pub struct Puller {
    registry: Registry,
    requests: Mutex<Channel>,
    /// Its standard error.
    said: File,
}

impl Puller {
    /// The program ends when the child is dropped, or the calling thread ends.
    pub fn start(reference: &Reference) -> Result<(Self, Child)> {
        let program = host::own_binary()?.with_file_name(host::PULLER);
        ensure!(
            program.is_file(),
            "pulling needs {}, which does not exist. Install it beside stockade, from the same release",
            program.display()
        );
        let ((requests, theirs), said) = (Channel::pair()?, fd::scratch()?);
        requests.send(&Orders {
            release: RELEASE.into(),
            registry: reference.registry.clone(),
            repository: reference.repository.clone(),
        })?;
        let mut command = Command::new(program);
        command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null());
        let child = Child::spawn(command.stderr(said.try_clone()?))?;
        let puller = Self {
            registry: reference.registry.clone(),
            requests: Mutex::new(requests.bounded(0, PATIENCE)?),
            said,
        };
        Ok((puller, child))
    }

    /// Gives each piece of the answer to `keep`, and fails if there are more than `most` bytes.
    pub fn fetch(
        &self,
        request: &Request,
        most: u64,
        mut keep: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let (mut bytes, outcome) = self.ask(request)?;
        let (mut buffer, mut total) = (vec![0; 1 << 18], 0);
        loop {
            let count = match bytes.read(&mut buffer) {
                Ok(0) => break,
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    bail!("the puller has fallen silent")
                }
                read => read.context("hear from the puller")?,
            };
            total += count as u64;
            ensure!(total <= most, "it has more than {most} bytes");
            keep(&buffer[..count])?;
        }
        let outcome: Option<Outcome> = outcome.receive().context("hear from the puller")?;
        let Some(outcome) = outcome else {
            // The channel ends with the process outside the jail, which has the last word.
            let _ = self.requests.lock().map(|it| it.receive::<()>());
            let said = fd::text(&self.said, LONGEST_OUTCOME)?;
            bail!("the puller has ended, and says {}", quoted(&said));
        };
        outcome.or_else(|problem| self.explain(problem))
    }

    fn ask(&self, request: &Request) -> Result<(UnixStream, Channel)> {
        let ((bytes, their_bytes), (outcome, theirs)) = (UnixStream::pair()?, Channel::pair()?);
        bytes.set_read_timeout(Some(PATIENCE))?;
        let requests = self.requests.lock().ok().context("a fetch has failed")?;
        let sent = requests.send_with(request, &[their_bytes.as_fd(), theirs.as_fd()]);
        // If it has ended, there is no outcome, and its last words say why.
        unless(&[libc::EPIPE, libc::ECONNRESET], sent).context("instruct the puller")?;
        Ok((bytes, outcome.bounded(LONGEST_OUTCOME, PATIENCE)?))
    }

    /// The result is never a refusal, since only the policy refuses.
    fn explain(&self, problem: Problem) -> Result<()> {
        let registry = &self.registry;
        match problem {
            Problem::NotFound(said) => {
                let text = format!("{registry} does not have it: {}", quoted(&said));
                Err(Cause::NotFound(text).into())
            }
            Problem::NotAllowed(said) => {
                let hint = format!(
                    "Log in with `docker login {registry}`. Some registries also say this of a name that does not exist."
                );
                Err(Error::from(Cause::Os(libc::EACCES)).with_hint(&hint))
                    .with_context(|| format!("{registry} does not allow it: {}", quoted(&said)))
            }
            Problem::RateLimit(said) => {
                bail!("{registry} limits the rate of pulls: {}", quoted(&said))
            }
            Problem::Other(said) => bail!("ask {registry}: {}", quoted(&said)),
        }
    }
}

fn quoted(said: &str) -> String {
    format!("\"{}\"", text::from_guest(said.trim()).replace('"', "'"))
}
