//! `stockade do`.

use std::ffi::OsString;

use super::Global;
use super::request::{self, CommandFlags, SandboxFlags};
use base::error::Result;
use bundle::Spec;
use sandbox::{Caller, Description, Invocation, Options, Sandbox, pool};

pub const STATUSES: &str = "Exits with the command's status, or 124 (timed out), 125 (Stockade failed or refused), \
    126 (not executable) or 127 (not found).";

#[derive(clap::Args)]
#[command(after_help = STATUSES)]
pub struct Args {
    #[command(flatten)]
    options: SandboxFlags,
    #[command(flatten)]
    running: CommandFlags,
    /// Take a sandbox that is booted already from this pool
    #[arg(long, value_name = "POOL", conflicts_with_all = request::FIXED)]
    from_pool: Option<String>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn run(args: Args, global: &Global) -> Result<u8> {
    let id = &sandbox::new_id("do");
    let invocation = Invocation {
        is_alone: true,
        ..args.running.invocation(args.command)
    };
    args.running.report(false, || {
        let runtime = &global.runtime(&args.options.selection)?;
        let policy = &runtime.policy_for(id, &Spec::default())?;
        let options = &Options {
            is_throwaway: true,
            ..args.options.resolve()?
        };
        let Some(pool) = &args.from_pool else {
            return sandbox::run_once(runtime, policy, options, id, invocation);
        };
        let mut description = Description::new(id);
        description.tie_to(nix::unistd::getpid())?;
        pool::claim(runtime, policy, pool, options, description)?;
        Sandbox::open(&runtime.store, id, None)?.exec(invocation, Caller::this_process(None)?)
    })
}
