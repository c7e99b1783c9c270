//! `exec`: one more process, confined as the container was at `create`.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use super::refusal::refuse;
use super::{Attach, Status, status};
use crate::audit::{Entry, Event};
use crate::backend::protocol::Account;
use crate::backend::{self, Exec};
use crate::plan::ProcessPlan;
use crate::store::{Container, Record};
use base::error::{Cause, Context, Result, bail};
use base::gate::Gate;
use base::log;
use bundle::{Process, User};
use egress::secret::{self, Secret};
use linux::host;
use policy::Confined;

/// It takes no lock: in a paused container it waits, and `resume` has to get through.
pub fn exec(
    container: &Container,
    process: Process,
    cgroups: &[String],
    ignore_paused: bool,
    attach: Attach,
) -> Result<u8> {
    host::protect_binary()?;
    attach.check(process.terminal)?;
    match status(container)?.0 {
        Status::Stopped => {
            return Err(Cause::NotRunning(None)).context("cannot exec in a stopped container");
        }
        Status::Creating => bail!("cannot exec in a container that is still being created"),
        Status::Paused if !ignore_paused => {
            bail!("cannot exec in a paused container (use --ignore-paused to override)")
        }
        _ => {}
    }
    enter(container, process, cgroups, attach).map_err(|error| refuse(&container.record, error))
}

fn enter(
    container: &Container,
    mut process: Process,
    cgroups: &[String],
    attach: Attach,
) -> Result<u8> {
    let record = &container.record;
    super::guard::ensure_watched(container)?;
    inherit(&mut process, record);
    let confined = &record.confined.exec(process)?;
    let plan = ProcessPlan::new(confined)?;
    plan.warnings.iter().for_each(log::warn);
    let (gate, starter) = Gate::direct()?;
    let backend = backend::of(record);
    let exec = Exec {
        confined,
        plan: &plan,
        cgroups,
    };
    let spawn = |io| backend.exec(container, exec, io, gate);
    let attached = attach.spawn(container, &plan, "setns", spawn, || audit(record, confined))?;
    starter.start()?;
    attached.wait().map(|it| it.engine_status())
}

fn audit(record: &Record, exec: &Confined) -> Result<()> {
    let entry = Entry::about(Event::Exec, record).showing(exec, &exec.decision().changes);
    entry.require(record.audit_log.as_deref())
}

/// What a process file leaves out comes from the container's first process.
fn inherit(process: &mut Process, record: &Record) {
    let Some(first) = &record.spec().process else {
        return;
    };
    fn or<T: Clone + Default + PartialEq>(field: &mut T, inherited: &T) {
        if *field == T::default() {
            field.clone_from(inherited);
        }
    }
    or(&mut process.capabilities, &first.capabilities);
    or(&mut process.rlimits, &first.rlimits);
    or(&mut process.apparmor_profile, &first.apparmor_profile);
    or(&mut process.selinux_label, &first.selinux_label);
    or(&mut process.oom_score_adj, &first.oom_score_adj);
    or(&mut process.scheduler, &first.scheduler);
    or(&mut process.io_priority, &first.io_priority);
    or(&mut process.exec_cpu_affinity, &first.exec_cpu_affinity);
    or(&mut process.user.umask, &first.user.umask);
}

/// Replaces the container's secrets with their placeholders, in the arguments and variables of a process that the
/// container's own init is to start.
pub fn conceal(
    container: &Container,
    args: Vec<OsString>,
    env: Vec<OsString>,
) -> Result<[Vec<OsString>; 2]> {
    let confined = &container.record.confined;
    confined
        .admit_variables(env.iter().map(|it| it.as_bytes()))
        .map_err(|error| refuse(&container.record, error))?;
    let each = |words: Vec<OsString>, hide: fn(&[Secret], &[u8]) -> Vec<u8>| {
        let hide = |word: &OsString| OsString::from_vec(hide(confined.secrets(), word.as_bytes()));
        words.iter().map(hide).collect()
    };
    Ok([each(args, secret::hide), each(env, secret::hide_variable)])
}

/// Confines and records a process that the container's own init is to start, and returns its user.
pub fn admit(container: &Container, account: Account) -> Result<Account> {
    let record = &container.record;
    let admit = || {
        super::guard::ensure_watched(container)?;
        let mut user = User::default();
        (user.uid, user.gid, user.additional_gids) = (account.uid, account.gid, account.groups);
        let confined = record.confined.command_of(user)?;
        audit(record, &confined)?;
        let user = confined.spec().process.clone().unwrap_or_default().user;
        let (uid, gid, groups) = (user.uid, user.gid, user.additional_gids);
        Ok(Account { uid, gid, groups })
    };
    admit().map_err(|error| refuse(record, error))
}
