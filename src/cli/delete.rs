//! `stockade delete`.

use super::Global;
use base::error::Result;
use runtime::container;

#[derive(clap::Args)]
pub struct Args {
    /// Kill it if it is running, and succeed if it does not exist
    #[arg(short, long)]
    force: bool,
    /// The container's id
    id: String,
}

pub fn run(args: Args, global: &Global) -> Result<u8> {
    container::delete(&global.store()?, &args.id, args.force).map(|()| 0)
}
