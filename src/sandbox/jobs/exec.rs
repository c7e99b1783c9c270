//! Starts a command in a lasting sandbox: for its caller, in a shell session, or as a job.

use std::ffi::OsString;
use std::os::fd::AsFd;
use std::path::Path;

use super::folder::Jobs;
use super::format::Kind;
use super::keeper::KeepJob;
use crate::command::{self, Parent};
use crate::home::Call;
use crate::report::ShellState;
use crate::{Caller, Invocation, Report, Sandbox, disk};
use base::error::{Result, ensure};
use base::process::{Given, Job};
use linux::host;
use runtime::backend::protocol::{Actor, Reply, Request, Run};
use runtime::container;

impl Sandbox {
    /// Has the policy judge a command. Returns who runs it and where, and the variables that go before its own.
    fn admit(&self, invocation: &mut Invocation) -> Result<(Actor, Vec<OsString>)> {
        let (mut actor, mut env) = (self.actor(), self.description.env.clone());
        if let Some(folder) = &mut invocation.workdir {
            *folder = Path::new(actor.cwd.as_deref().unwrap_or_default()).join(&folder);
            // A shell enters it by itself, and stays where it is if it can't.
            if invocation.shell.is_none() {
                actor.cwd = Some(folder.clone().into());
            }
        }
        match &self.acting {
            Some((_, home)) => env.extend(home.clone()),
            None => actor.user = Some(container::admit(&self.container, self.account())?),
        }
        Ok((actor, env))
    }

    /// Runs one command. If that is alone, the sandbox is then deleted, and nobody waits for that.
    pub fn exec(&self, mut invocation: Invocation, mut caller: Caller) -> Result<Report> {
        let (actor, env) = self.admit(&mut invocation)?;
        let (words, shell) = (invocation.command.clone(), invocation.shell.clone());
        let is_alone = invocation.is_alone;
        let (mut adopted, mut had_shell) = (None, None);
        // The init waits only briefly for an adoption, and this process may be killed before the command ends.
        let mut listener = |reply: &Reply| match (reply, &shell) {
            (&Reply::Left(key), _) if !is_alone && adopted.is_none() => {
                adopted = Some(self.adopt(key, words.clone()));
            }
            (Reply::NewShell, Some(name)) if had_shell.is_none() => {
                had_shell = Some(self.jobs().and_then(|it| it.note_shell(name)));
            }
            _ => {}
        };
        let (parent, caller) = (self.parent(), &mut caller);
        let mut report =
            command::run_with(parent, invocation, actor, env, None, caller, &mut listener)?;
        match report.left.and(adopted) {
            Some(Ok(id)) => report.job = Some(id),
            Some(Err(error)) => report.warnings.push(format!(
                "the output of what the command has left running is dropped: {error}"
            )),
            None => {}
        }
        if let Some(name) = shell {
            self.describe_shell(&name, had_shell, &mut report);
        }
        report.lost_changes = self.has_lost_changes;
        let ending = &mut report.ending;
        // Inside, a full host looks like a full disk, which a larger `--disk` would not mend.
        let is_unexplained = ending.own_status() != 0 && ending.reason.is_none();
        if is_unexplained && self.description.disk.is_some() && disk::is_host_full() {
            let data = host::DATA;
            ending.reason = Some(format!(
                "the host has no room left in {data}, so the sandbox's disk fills before it has its full size"
            ));
        }
        if is_alone {
            // It may be gone.
            let _ = self.home.call(&Call::Delete(Some(ending.own_status())));
        }
        Ok(report)
    }

    /// Starts a job, which keeps the sandbox from being idle. Returns its id.
    pub fn spawn(&self, mut invocation: Invocation) -> Result<String> {
        ensure!(
            invocation.shell.is_none(),
            "a job can't run in a shell session"
        );
        let (actor, env) = self.admit(&mut invocation)?;
        let [args, own] = container::conceal(&self.container, invocation.command, invocation.env)?;
        let request = Request::Run(Box::new(Run {
            actor,
            args: args.clone(),
            env: [env, own].concat(),
            terminal: None,
            has_callers_terminal: false,
            is_merged: true,
            is_alone: false,
            is_job: true,
        }));
        let keeper = KeepJob {
            timeout: invocation.timeout,
            grace: invocation.grace,
            ..self.keeper(request)
        };
        self.keep(Kind::Background, &args, keeper)
    }

    /// Makes a job of what the command `words` has left behind.
    fn adopt(&self, key: u64, words: Vec<OsString>) -> Result<String> {
        let [words, _] = container::conceal(&self.container, words, Vec::new())?;
        let kept = self.keep(Kind::Leftover, &words, self.keeper(Request::Adopt(key)));
        // Leaving at once tells the init not to wait. It gives up by itself too.
        kept.inspect_err(|_| drop(self.begin(&Request::Adopt(key), Default::default())))
    }

    fn keeper(&self, request: Request) -> KeepJob {
        KeepJob {
            request,
            timeout: None,
            grace: Default::default(),
            store: self.home.store.clone(),
            id: self.home.id.clone(),
        }
    }

    fn jobs(&self) -> Result<Jobs> {
        Jobs::of(&self.home.store, &self.description.name)
    }

    fn keep(&self, kind: Kind, words: &[OsString], keeper: KeepJob) -> Result<String> {
        let jobs = self.jobs()?;
        let job = jobs.add(kind, words)?;
        let start = || {
            let (pipe, output) = std::io::pipe()?;
            let session =
                command::open_session(&self.container, [None, Some(output.into()), None])?;
            let mut descriptors = vec![session.as_fd(), pipe.as_fd()];
            descriptors.extend([&job.output.0, &job.end, &job.signals].map(AsFd::as_fd));
            if let (Kind::Background, Parent::Supervisor(supervisor, ..)) = (kind, self.parent()) {
                descriptors.push(supervisor.as_fd());
            }
            let label = format!("{}/{}", self.description.name, job.id);
            keeper
                .spawn(&label, Given::default(), &descriptors)?
                .ready()
        };
        start().inspect_err(|_| jobs.remove(&job.id))?.release();
        Ok(job.id)
    }

    /// `had_shell` is what noting a new shell has returned.
    fn describe_shell(&self, name: &str, had_shell: Option<Result<bool>>, report: &mut Report) {
        let (new, ended) = (report.has_new_shell, report.has_ended_shell);
        let noted = had_shell.unwrap_or_else(|| self.jobs()?.note_call(name).map(|()| false));
        let unnoted = |error| {
            report
                .warnings
                .push(format!("note the shell session {name}: {error}"))
        };
        let lost = noted.map_err(unnoted) == Ok(true);
        let state = "folder, variables and functions";
        if lost {
            let warning =
                format!("the shell session {name} had ended, so this call ran without its {state}");
            report.warnings.push(warning);
        }
        if ended {
            let warning = format!("the shell session {name} has ended, and its {state} are gone");
            report.warnings.push(warning);
        }
        report.shell = Some(ShellState { new, lost, ended });
    }
}
