//! `stockade exec`.

use std::path::PathBuf;

use super::Global;
use super::create::AttachArgs;
use base::error::{Context, Result, ensure};
use bundle::Process;
use runtime::container;

#[derive(clap::Args)]
pub struct Args {
    /// Read the whole process from this JSON file, in place of the options that describe it
    #[arg(short, long, value_name = "FILE")]
    process: Option<PathBuf>,
    /// The working folder
    #[arg(long, value_name = "DIR")]
    cwd: Option<String>,
    /// Set an environment variable
    #[arg(short, long, value_name = "NAME=VALUE")]
    env: Vec<String>,
    /// Give the process a terminal
    #[arg(short, long)]
    tty: bool,
    /// The user, and optionally the group, in numbers
    #[arg(short, long, value_name = "UID[:GID]", value_parser = user)]
    user: Option<(u32, Option<u32>)>,
    /// Add a supplementary group
    #[arg(short = 'g', long, value_name = "GID", value_parser = id)]
    additional_gids: Vec<u32>,
    /// Add a capability, if the tier allows it
    #[arg(short, long, value_name = "NAME")]
    cap: Vec<String>,
    /// Set no_new_privs
    #[arg(long)]
    no_new_privs: bool,
    /// The SELinux label
    #[arg(long, value_name = "LABEL")]
    process_label: Option<String>,
    /// The AppArmor profile
    #[arg(long, value_name = "PROFILE")]
    apparmor: Option<String>,
    /// Run in this existing cgroup beneath the container's
    #[arg(long, value_name = "[CONTROLLER:]PATH")]
    cgroup: Vec<String>,
    /// In a paused container, wait until it is resumed
    #[arg(long)]
    ignore_paused: bool,
    /// Return once the process has started
    #[arg(short, long)]
    detach: bool,
    #[command(flatten)]
    attach: AttachArgs,
    /// The container's id, and then the command
    #[arg(required = true, trailing_var_arg = true, value_name = "ID [COMMAND]")]
    words: Vec<String>,
}

/// As in runc, an id is at most 2^31 - 1, so that none can wrap round to root.
fn id(text: &str) -> Result<u32> {
    let signed = text.parse::<i32>().ok();
    let number = signed.and_then(|it| u32::try_from(it).ok());
    number.with_context(|| format!("{text:?} is not a number from 0 to {}", i32::MAX))
}

fn user(text: &str) -> Result<(u32, Option<u32>)> {
    match text.split_once(':') {
        Some((uid, gid)) => Ok((id(uid)?, Some(id(gid)?))),
        None => Ok((id(text)?, None)),
    }
}

pub fn run(args: Args, global: &Global) -> Result<u8> {
    let split = args.words.split_first();
    let (id, command) = split.context("container id cannot be empty")?;
    let container = global.store()?.get(id)?;
    if let Some(earlier) = super::earlier_release(&container)? {
        return earlier.take_over();
    }
    let first = &container.record.spec().process;
    let process = match &args.process {
        Some(path) => Process::load(path)?,
        None => args.describe(first.clone().unwrap_or_default(), command)?,
    };
    let attach = args.attach.attach(args.detach);
    let (cgroups, when_paused) = (&args.cgroup, args.ignore_paused);
    container::exec(&container, process, cgroups, when_paused, attach).context("exec failed")
}

impl Args {
    /// The container's first process, changed as the options say.
    fn describe(&self, mut process: Process, command: &[String]) -> Result<Process> {
        let unmarked = command.strip_prefix(&["--".to_owned()]);
        process.args = unmarked.unwrap_or(command).to_vec();
        ensure!(!process.args.is_empty(), "exec args cannot be empty");
        process.terminal = self.tty;
        process.no_new_privileges |= self.no_new_privs;
        process.env.extend(self.env.iter().cloned());
        process.user.additional_gids.extend(&self.additional_gids);
        if let Some((uid, gid)) = self.user {
            (process.user.uid, process.user.gid) = (uid, gid.unwrap_or(process.user.gid));
        }
        let texts = [
            (&mut process.cwd, &self.cwd),
            (&mut process.selinux_label, &self.process_label),
            (&mut process.apparmor_profile, &self.apparmor),
        ];
        for (field, value) in texts {
            if let Some(value) = value.as_ref().filter(|value| !value.is_empty()) {
                field.clone_from(value);
            }
        }
        let sets = process.capabilities.get_or_insert_default();
        for set in [&mut sets.bounding, &mut sets.effective, &mut sets.permitted] {
            set.extend_from_slice(&self.cap);
        }
        // The inheritable set is never added to (CVE-2022-29162).
        let ambient = self.cap.iter().filter(|it| sets.inheritable.contains(it));
        sets.ambient.extend(ambient.cloned());
        Ok(process)
    }
}
