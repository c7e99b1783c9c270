//! `stockade create` and `stockade run`, and the options that they share with `exec`.

use std::env;
use std::path::PathBuf;

use super::Global;
use base::error::Result;
use bundle::Bundle;
use runtime::container::{self, Attach, Create};
use runtime::store::RunOptions;

#[derive(clap::Args)]
pub struct Args {
    /// The folder that holds config.json
    #[arg(short, long, value_name = "DIR", default_value = ".")]
    bundle: PathBuf,
    #[command(flatten)]
    attach: AttachArgs,
    /// Enter the root without pivot_root, on a host that runs from a ramdisk (trusted tier only)
    #[arg(long)]
    no_pivot: bool,
    /// Keep the caller's session keyring
    #[arg(long)]
    no_new_keyring: bool,
    /// A name for the container, unique under this root
    id: String,
}

#[derive(clap::Args)]
pub struct RunArgs {
    #[command(flatten)]
    create: Args,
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

#[derive(clap::Args)]
pub struct AttachArgs {
    /// Send the terminal's master to this Unix socket
    #[arg(long, value_name = "PATH")]
    console_socket: Option<PathBuf>,
    /// Send a pidfd of the process to this Unix socket
    #[arg(long, value_name = "PATH")]
    pidfd_socket: Option<PathBuf>,
    /// Write the pid of the process to this file
    #[arg(long, value_name = "FILE")]
    pid_file: Option<PathBuf>,
    /// Pass on this many descriptors after standard error
    #[arg(long, value_name = "N", default_value_t = 0)]
    preserve_fds: u16,
}

impl AttachArgs {
    pub fn attach(self, detach: bool) -> Attach {
        Attach {
            detach,
            console_socket: self.console_socket,
            pidfd_socket: self.pidfd_socket,
            pid_file: self.pid_file,
            preserve_fds: self.preserve_fds.into(),
            ..Attach::default()
        }
    }
}

pub fn create(args: Args, global: &Global) -> Result<u8> {
    let id = args.id.clone();
    let is_from_engine = args.attach.pid_file.is_some();
    match args.with_request(global, true, container::create) {
        Err(error) if is_from_engine => Err(super::why::hint(error, &id, global)),
        created => created.map(|()| 0),
    }
}

pub fn run(args: RunArgs, global: &Global) -> Result<u8> {
    let run = |request: Create| container::run(request, args.keep);
    args.create.with_request(global, args.detach, run)
}

impl Args {
    fn with_request<T>(
        self,
        global: &Global,
        detach: bool,
        act: impl FnOnce(Create) -> Result<T>,
    ) -> Result<T> {
        let runtime = &global.usual_runtime()?;
        let mut bundle = Bundle::load(&self.bundle)?;
        let policy = &runtime.policy_for(&self.id, &bundle.spec)?;
        let mut attach = self.attach.attach(detach);
        pass_activated_sockets(&mut bundle, &mut attach);
        let options = RunOptions {
            no_pivot: self.no_pivot,
            no_new_keyring: self.no_new_keyring,
            notifies: container::is_awaited(),
            ..RunOptions::default()
        };
        act(Create {
            runtime,
            policy,
            id: &self.id,
            bundle,
            options,
            attach,
            add_files: &|_| Ok(()),
        })
    }
}

/// systemd's socket activation: sockets meant for this process go on to the container.
fn pass_activated_sockets(bundle: &mut Bundle, attach: &mut Attach) {
    let number = |name| env::var(name).ok()?.parse::<u32>().ok();
    let count = number("LISTEN_FDS").filter(|&count| {
        count <= u16::MAX.into() && number("LISTEN_PID") == Some(std::process::id())
    });
    if let (Some(count), Some(process)) = (count, &mut bundle.spec.process) {
        attach.preserve_fds += count;
        process.set_var("LISTEN_FDS", &count.to_string());
        process.set_var("LISTEN_PID", "1");
    }
}
