//! The init of a sandbox that lasts. It only moves bytes, reaps, and keeps one command from ending the rest.
//!
//! It has the workload's confinement and no more rights, so a command needs only a fork. Each gets a session
//! process, which adopts all that the command leaves behind, and so knows what is that command's.

mod command;
mod files;
mod tree;
mod watchdog;

use std::convert::Infallible;
use std::net::TcpStream;
use std::os::fd::{AsFd, OwnedFd};

use nix::sys::prctl;
use nix::sys::signal::SigSet;
use rustix::stdio::{stderr, stdin, stdout};

use self::watchdog::Watchdog;
use super::protocol::{Errand, Order, Reply};
use crate::enforce::credentials;
use crate::enforce::passwd::Passwd;
use crate::enforce::program::Program;
use crate::error::{Context, Failure, Result, ensure};
use crate::input;
use crate::link::{Channel, Mux, Side, sessions};
use crate::process::{self, Signals};
use crate::pump::{Flow, Pumps};

/// `base` has the environment that commands start from.
pub fn main(base: Program) -> Result<Infallible> {
    ensure!(
        rustix::process::getpid().is_init(),
        "this is the first process of a sandbox, and can't be run by hand"
    );
    // No command can trace it now, or open the link through /proc.
    prctl::set_dumpable(false)?;
    let mut mux = Mux::between(
        Side::Guest,
        stdin().try_clone_to_owned()?,
        stdout().try_clone_to_owned()?,
    )?;
    process::release_streams()?;
    let (signals, mut watchdog) = (Signals::catch(SigSet::all())?, Watchdog::new());
    loop {
        mux.tick = watchdog.period(mux.has_sessions());
        let mut accept = || {
            let begin = || sessions::begin(|channel, stdio| serve(&base, channel, stdio));
            let (ends, pid) = begin().or_else(|_| watchdog.make_room(begin))?;
            watchdog.sessions.insert(pid);
            Ok(ends)
        };
        if !mux.turn(&[signals.as_fd()], Some(&mut accept))?.is_empty() {
            signals.next()?;
            watchdog.reap();
        }
        watchdog.look();
    }
}

fn serve(base: &Program, channel: Channel, stdio: [OwnedFd; 3]) -> Result<()> {
    let Some(Order { user, cwd, errand }) = channel.receive()? else {
        return Ok(());
    };
    let is_command = matches!(errand, Errand::Run(_));
    let enter = || {
        if user
            != (
                nix::unistd::geteuid().as_raw(),
                nix::unistd::getegid().as_raw(),
            )
        {
            if is_command {
                // Only opening /dev/stdout and its like depends on it.
                let _ = [stdin(), stdout(), stderr()]
                    .map(|it| nix::unistd::fchown(it, Some(user.0.into()), None));
            }
            rustix::thread::set_thread_groups(&[]).context("drop the groups")?;
            credentials::set_ids(user.0, user.1)?;
        }
        cwd.iter().try_for_each(|it| {
            std::env::set_current_dir(it).with_context(|| format!("enter {it:?}"))
        })
    };
    let reply = match errand {
        Errand::Run(run) => return command::run(base, run, channel, stdio, enter),
        Errand::Lookup(name) => lookup(&name),
        Errand::Connect(port) => connect(port, &channel, stdio),
        Errand::Put { path, name, shape } => {
            enter().and_then(|()| files::put(path.as_ref(), name, shape, stdio))
        }
        Errand::Get(path) => enter().and_then(|()| files::get(path.as_ref(), &channel, stdio)),
        Errand::List(path) => enter().and_then(|()| files::list(path.as_ref(), stdio)),
    };
    channel.send(&reply.unwrap_or_else(|error| Reply::Failed(Failure::from(&error))))
}

fn lookup(name: &str) -> Result<Reply> {
    let read = |path: &str| {
        Passwd::from(
            input::read_regular(path.as_ref(), Passwd::SIZE_LIMIT)
                .unwrap_or_default()
                .into_bytes(),
        )
    };
    read("/etc/passwd")
        .resolve(&read("/etc/group"), name)
        .map(|(uid, gid, home)| Reply::User(uid, gid, home))
}

fn connect(port: u16, channel: &Channel, [input, output, _]: [OwnedFd; 3]) -> Result<Reply> {
    let (server, mut pumps) = (
        TcpStream::connect(("127.0.0.1", port)).or_else(|_| TcpStream::connect(("::1", port)))?,
        Pumps::default(),
    );
    pumps.join(input.as_fd(), server.as_fd(), Flow::Socket)?;
    pumps.join(server.as_fd(), output.as_fd(), Flow::Input)?;
    drop((input, output, server));
    while !pumps.is_empty() && !pumps.turn(&[channel.as_fd()], None)?[0] {}
    Ok(Reply::Done)
}

/// Every Linux has this file, and gVisor has not.
fn is_gvisor() -> bool {
    std::fs::exists("/proc/self/personality").is_ok_and(|it| !it)
}
