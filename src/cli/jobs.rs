//! The commands of `stockade sandbox` that are about a sandbox's jobs.

use std::time::{Duration, SystemTime};

use super::output::{self, Cell, Listing, row};
use base::error::{Context, Result, unless};
use base::log;
use base::process::Ending;
use base::units::show_size;
use runtime::store::Store;
use sandbox::jobs::{Handle, Jobs, Kind, Row};

const COLUMNS: [&str; 6] = ["JOB", "KIND", "STARTED", "STATUS", "OUTPUT", "COMMAND"];

#[derive(clap::Subcommand)]
pub enum Command {
    /// List a sandbox's jobs
    Jobs {
        name: String,
        #[command(flatten)]
        listing: Listing,
    },
    /// Print a job's output
    Logs {
        #[command(flatten)]
        job: Named,
        /// Go on until the job has ended
        #[arg(short, long)]
        follow: bool,
    },
    /// Wait for a job, and exit with its status
    Wait(Named),
    /// Send a signal to a job
    Kill {
        #[command(flatten)]
        job: Named,
        /// A name or a number. KILL ends all that the job has started
        #[arg(short, long, default_value = "TERM")]
        signal: String,
    },
}

#[derive(clap::Args)]
pub struct Named {
    name: String,
    job: String,
}

impl Named {
    fn open(&self, store: &Store) -> Result<Handle> {
        Jobs::of(store, &self.name)?.get(&self.job)
    }
}

pub fn run(command: Command, store: &Store) -> Result<u8> {
    match command {
        Command::Jobs { name, listing } => output::print_list(
            listing.format,
            Jobs::of(store, &name)?.list()?,
            &COLUMNS,
            cells,
        )?,
        Command::Logs { job, follow } => {
            let printed = job.open(store)?.logs(&mut std::io::stdout(), follow, None);
            if let Some(dropped @ 1..) = unless(&[libc::EPIPE], printed)? {
                log::warn(format_args!(
                    "{dropped} bytes of earlier output were not kept"
                ));
            }
        }
        Command::Wait(job) => return Ok(wait(&job, store)),
        Command::Kill { job, signal } => {
            let number = super::kill::parse(&signal);
            job.open(store)?
                .kill(number.with_context(|| format!("unknown signal {signal:?}"))?)?
        }
    }
    Ok(0)
}

/// A failure of Stockade's own must differ from the job's.
fn wait(job: &Named, store: &Store) -> u8 {
    let waited = job.open(store).and_then(|it| it.wait(None));
    let status = waited.map_err(log::error).ok().and_then(|row| {
        row.ending
            .and_then(|it| it.reason)
            .inspect(|it| log::error(it));
        row.status
    });
    status.unwrap_or(Ending::FAILED)
}

fn cells(job: &Row) -> Vec<Cell> {
    let kind = match job.kind {
        Kind::Background => "background",
        Kind::Leftover => "leftover",
    };
    let started = SystemTime::UNIX_EPOCH + Duration::from_secs(job.started);
    let started = humantime::format_rfc3339_seconds(started);
    let status = job
        .status
        .map_or("running".into(), |it| format!("ended ({it})"));
    row![
        &job.id,
        kind,
        started,
        status,
        show_size(job.output_bytes),
        job.command.join(" ")
    ]
}
