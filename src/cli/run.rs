//! `stockade run`.

use super::{Global, create};
use base::error::Result;
use runtime::container;

#[derive(clap::Args)]
#[group(id = "run")]
pub struct Args {
    #[command(flatten)]
    create: create::Args,
    /// Return once the container has started
    #[arg(short, long)]
    detach: bool,
    /// Do not delete the container when it exits
    #[arg(long)]
    keep: bool,
    /// Accepted as by runc. Stockade never becomes a subreaper
    #[arg(long)]
    no_subreaper: bool,
}

pub fn run(args: Args, global: &Global) -> Result<u8> {
    let outcome = args.create.with_request(global, args.detach, |request| {
        container::run(request, args.keep, container::Job::default())
    });
    outcome.map(container::Outcome::status)
}
