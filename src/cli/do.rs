//! `stockade do`.

use std::ffi::OsString;

use super::Global;
use super::request::{self, Options, Running};
use base::error::Result;
use base::{log, units};
use bundle::Spec;
use policy::Policy;
use runtime::container::{Outcome, Runtime};
use sandbox::lasting::{self, Description, Invocation, Report, Sandbox, pool};
use sandbox::{Base, Request};

pub const STATUSES: &str = "Exits with the command's status, or 124 (timed out), 125 (Stockade failed or refused), \
    126 (not executable) or 127 (not found).";

#[derive(clap::Args)]
#[command(after_help = STATUSES)]
pub struct Args {
    #[command(flatten)]
    options: Options,
    #[command(flatten)]
    running: Running,
    /// Take a sandbox that is booted already from this pool
    #[arg(long, value_name = "POOL", conflicts_with_all = request::FIXED)]
    from_pool: Option<String>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn run(args: Args, global: &Global) -> Result<u8> {
    let id = &sandbox::new_id("do");
    let invocation = args.running.invocation(args.command);
    let prepared = global.runtime(&args.options.selection).and_then(|runtime| {
        let policy = runtime.policy_for(id, &Spec::default())?;
        Ok((runtime, policy, args.options.request()?))
    });
    match prepared {
        // Only a watcher can hold the overlay on an image or a folder, and only an init that serves commands can tell how one ended.
        Ok((runtime, policy, request))
            if args.running.result.is_none()
                && args.from_pool.is_none()
                && matches!(request.base, Base::HostPrograms) =>
        {
            let Invocation {
                command,
                terminal,
                job,
                ..
            } = invocation;
            run_alone(
                &runtime,
                &policy,
                id,
                &Request {
                    command,
                    terminal,
                    job,
                    ..request
                },
            )
        }
        prepared => args.running.report(false, || {
            let (runtime, policy, request) = prepared?;
            let mut description = Description::new(id);
            description.tie_to(nix::unistd::getpid())?;
            match &args.from_pool {
                Some(name) => pool::claim(&runtime, &policy, name, &request, description),
                None => lasting::create(&runtime, &policy, &request, description),
            }?;
            let sandbox = Sandbox::open(&runtime.store, id)?;
            let report = sandbox
                .exec(invocation)
                .unwrap_or_else(|error| Report::of_error(&error));
            // Whoever uses a pool would rather not wait for a guest to end.
            sandbox
                .conclude(&report, args.from_pool.is_none())
                .unwrap_or_else(log::warn);
            Ok(report)
        }),
    }
}

fn run_alone(runtime: &Runtime, policy: &Policy, id: &str, request: &Request) -> Result<u8> {
    let (time, limit) = match request.run(runtime, policy, id, |_| ())? {
        Outcome::Exited(status) => return Ok(status),
        Outcome::OutputLost(_) => return Ok(Report::FAILED),
        Outcome::OutOfMemory(status, limit) => {
            let limit =
                limit.map(|it| format!(" at the limit of {} (--memory)", units::show_size(it)));
            log::error(format_args!(
                "out of memory: a process was killed{}",
                limit.unwrap_or_default()
            ));
            return Ok(status);
        }
        Outcome::TimedOut(_) => (request.job.timeout.unwrap_or_default(), "--timeout"),
        Outcome::Reclaimed(lifetime) => (lifetime, "the policy's max_lifetime"),
    };
    let time = humantime::format_duration(time);
    log::error(format_args!("timed out after {time} ({limit})"));
    Ok(Report::TIMED_OUT)
}
