//! `stockade completions`: shell completions and manual pages, made from the command line's definition.

use std::io::Write;
use std::path::PathBuf;

use clap::{Command, CommandFactory};
use clap_complete::Shell;

use super::Cli;
use crate::error::{Context, Result};

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub struct Args {
    /// The shell to print a completion script for
    shell: Option<Shell>,
    /// Write the manual pages into this folder instead
    #[arg(long, value_name = "DIR")]
    manual: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<u8> {
    let mut command = public_commands();
    if let Some(shell) = args.shell {
        // The generator panics if it can't write, so it is given memory.
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut command, "stockade", &mut script);
        let written = std::io::stdout().write_all(&script);
        written.context("write to standard output")?;
    }
    if let Some(folder) = args.manual {
        std::fs::create_dir_all(&folder)
            .and_then(|()| clap_mangen::generate_to(command, &folder))
            .with_context(|| format!("write the manual pages to {}", folder.display()))?;
    }
    Ok(0)
}

/// The generators would also offer the commands that only Stockade itself calls.
fn public_commands() -> Command {
    let all = Cli::command();
    let public = all.get_subcommands().filter(|one| !one.is_hide_set());
    Command::new("stockade")
        .version(env!("CARGO_PKG_VERSION"))
        .about(all.get_about().cloned().unwrap_or_default())
        .disable_version_flag(true)
        .args(all.get_arguments())
        .subcommands(public)
}
