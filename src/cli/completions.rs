//! `stockade completions`: shell completions and manual pages, made from the command line's definition.

use std::fs::File;
use std::path::{Path, PathBuf};

use clap::{Command, CommandFactory};
use clap_complete::Shell;
use rustix::fs::{Mode, OFlags};

use super::{Cli, output};
use base::error::{Context, Result};
use base::fd;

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
        output::whole(&script)?;
    }
    if let Some(folder) = args.manual {
        write_manual(command, &folder)
            .with_context(|| format!("write the manual pages to {}", folder.display()))?;
    }
    Ok(0)
}

fn write_manual(command: Command, folder: &Path) -> Result<()> {
    let folder = fd::real_path_to_be(folder, fd::Links::Roots)?;
    std::fs::create_dir_all(&folder)?;
    let mut command = command.disable_help_subcommand(true);
    command.build();
    write_pages(&command, &folder)
}

/// The generator's own way to write them would follow a link in a page's place.
fn write_pages(command: &Command, folder: &Path) -> Result<()> {
    let page = clap_mangen::Man::new(command.clone());
    let path = folder.join(page.get_filename());
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC | OFlags::NONBLOCK;
    let file = fd::open_following(&path, flags, Mode::from(0o666), fd::Links::Roots)?;
    page.render(&mut File::from(file))?;
    let mut public = command.get_subcommands().filter(|it| !it.is_hide_set());
    public.try_for_each(|it| write_pages(it, folder))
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
