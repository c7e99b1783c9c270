//! `stockade do`.

use std::ffi::OsString;

use super::Global;
use super::request::Reporting;
use base::error::Result;
use base::variables;
use sandbox::{Caller, Sandbox, Visit, flags};

pub const STATUSES: &str = "Exits with the command's status, or 124 (timed out), 125 (Stockade failed or refused), \
    126 (not executable) or 127 (not found).";

#[derive(clap::Args)]
#[command(after_help = STATUSES)]
pub struct Args {
    #[command(flatten)]
    flags: flags::Do,
    #[command(flatten)]
    reporting: Reporting,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn run(args: Args, global: &Global) -> Result<u8> {
    let id = &sandbox::new_id("do");
    let mut invocation = args.flags.invocation(args.command);
    invocation.counts_denials = args.reporting.result.is_some();
    args.reporting.report(invocation.timeout, false, || {
        let (globals, callers) = (&|it: &_| global.runtime(it), &variables::own());
        if args.flags.from_pool.is_none() {
            return args.flags.run_once(globals, id, callers, invocation);
        }
        args.flags.make(globals, id, callers)?;
        Sandbox::open(Visit::new(&global.usual_runtime()?, callers), id, None)?
            .exec(invocation, Caller::this_process(None)?)
    })
}
