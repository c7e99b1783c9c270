//! The options of `sandbox exec`.

use std::ffi::OsString;
use std::path::PathBuf;

use crate::Invocation;
use crate::environment::Variables;
use crate::flags::TimeLimit;
use base::error::Result;

#[derive(clap::Args)]
#[group(id = "command-flags")]
pub struct Exec {
    #[command(flatten)]
    variables: Variables,
    /// The working folder [default: the sandbox's]
    #[arg(short, long, value_name = "DIR")]
    workdir: Option<PathBuf>,
    #[command(flatten)]
    pub time: TimeLimit,
}

impl Exec {
    pub fn invocation(self, command: Vec<OsString>, callers: &[OsString]) -> Result<Invocation> {
        Ok(Invocation {
            env: self.variables.gather(&[], callers)?,
            workdir: self.workdir,
            ..self.time.invocation(command)
        })
    }
}
