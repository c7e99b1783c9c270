//! The options of `sandbox exec`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use crate::Invocation;
use crate::environment::Variables;
use base::error::Result;
use base::units;

const LONGEST_NAME: usize = 64;

#[derive(clap::Args)]
#[group(id = "command-flags")]
pub struct Exec {
    #[command(flatten)]
    variables: Variables,
    /// The working folder [default: the sandbox's]
    #[arg(short, long, value_name = "DIR")]
    workdir: Option<PathBuf>,
    /// Run the command as text in this shell session, which keeps its folder, variables and functions
    #[arg(long, value_name = "SESSION", value_parser = session_name)]
    shell: Option<String>,
    #[command(flatten)]
    pub time: TimeLimit,
}

impl Exec {
    pub fn invocation(self, command: Vec<OsString>, callers: &[OsString]) -> Result<Invocation> {
        Ok(Invocation {
            env: self.variables.gather(&[], callers)?,
            workdir: self.workdir,
            shell: self.shell,
            ..self.time.invocation(command)
        })
    }
}

/// It becomes part of a file's name.
fn session_name(text: &str) -> Result<String, String> {
    let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "_-.".contains(letter);
    match (1..=LONGEST_NAME).contains(&text.len()) && text.chars().all(is_plain) {
        true => Ok(text.into()),
        false => Err(format!(
            "expected up to {LONGEST_NAME} letters, digits, _, - and ."
        )),
    }
}

#[derive(clap::Args)]
pub struct TimeLimit {
    /// Kill all that the command started after this long, such as 90s
    #[arg(long, value_name = "TIME", value_parser = units::duration)]
    pub timeout: Option<Duration>,
    /// At the timeout send SIGTERM, and kill only this much later
    #[arg(long, value_name = "TIME", default_value = "0", value_parser = grace, requires = "timeout")]
    grace: Duration,
}

impl TimeLimit {
    pub(crate) fn invocation(&self, command: Vec<OsString>) -> Invocation {
        Invocation {
            command,
            timeout: self.timeout,
            grace: self.grace,
            ..Invocation::default()
        }
    }
}

fn grace(text: &str) -> Result<Duration> {
    match humantime::parse_duration(text) {
        Ok(Duration::ZERO) => Ok(Duration::ZERO),
        _ if text == "0" => Ok(Duration::ZERO),
        _ => units::duration(text),
    }
}
