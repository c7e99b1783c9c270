//! The options of `sandbox exec`.

use std::ffi::OsString;
use std::path::PathBuf;

use crate::Invocation;
use crate::environment::Variables;
use crate::flags::TimeLimit;
use base::error::Result;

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
