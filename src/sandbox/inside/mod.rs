//! The init of a sandbox that lasts. It only moves bytes, reaps, and keeps one command from ending the rest.
//!
//! It has the workload's confinement and no more rights, so a command needs only a fork. Each gets a session
//! process, which adopts all that the command leaves behind, and so knows what is that command's.

mod command;
mod files;
mod watchdog;

use std::convert::Infallible;
use std::net::TcpStream;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use nix::sys::prctl;
use nix::sys::signal::SigSet;
use rustix::stdio::{stdin, stdout};

use self::command::Standby;
use self::watchdog::Watchdog;
use super::protocol::{Errand, Order, Reply, Run};

use super::is_gvisor;
use base::error::{Failure, Result, ensure};
use base::input;
use base::link::{Channel, Mux, Side, sessions, tunnel};
use base::process::{self, Signals, descriptors};
use base::pump::{Flow, Pumps};
use linux::enforce::passwd::Passwd;
use linux::enforce::program::Program;

/// With a lower cap on processes, two would be missed.
const ROOM_FOR_SPARE: u64 = 64;
/// For the last command's caller to finish, before the next one's processes take the CPU.
const RESPITE: Duration = Duration::from_millis(10);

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
    let limit = descriptors::raise_limit();
    let begin = |is_spare| {
        sessions::begin(|channel, stdio| {
            descriptors::restore_limit(limit)?;
            serve(&base, is_spare, channel, stdio)
        })
    };
    // Under gVisor a new process takes ten milliseconds, and a command needs two. So those of the next are made ahead.
    let keeps_spare = is_gvisor() && watchdog::process_cap().is_none_or(|it| it >= ROOM_FOR_SPARE);
    let mut spare = None;
    let mut due = keeps_spare.then(Instant::now);
    loop {
        spare.take_if(|(_, pid)| !watchdog.sessions.contains(pid));
        if mux.has_sessions() {
            due = keeps_spare.then(|| Instant::now() + RESPITE);
        } else if due.take_if(|it| *it <= Instant::now()).is_some() && spare.is_none() {
            spare = begin(true)
                .inspect(|(_, pid)| _ = watchdog.sessions.insert(*pid))
                .ok();
        }
        mux.tick = watchdog
            .period(mux.has_sessions(), spare.is_some())
            .into_iter()
            .chain(due.map(|_| RESPITE))
            .min();
        let mut accept = || {
            let waiting = spare
                .take()
                .inspect(|_| watchdog.reap())
                .filter(|(_, pid)| watchdog.sessions.contains(pid));
            let (ends, pid) = waiting.map_or_else(
                || begin(false).or_else(|_| watchdog.make_room(|| begin(false))),
                Ok,
            )?;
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

fn serve(base: &Program, is_spare: bool, channel: Channel, stdio: [OwnedFd; 3]) -> Result<()> {
    prctl::set_child_subreaper(true)?;
    rustix::process::setsid()?;
    let standby = is_spare
        .then(|| Standby::fork(base, &stdio[0], None).ok())
        .flatten();
    let order: Option<Order> = channel.receive()?;
    let is_plain = matches!(
        &order,
        Some(Order {
            errand: Errand::Run(Run { terminal: None, .. }),
            ..
        })
    );
    let (standby, Some(order)) = (standby.and_then(|it| it.keep_if(is_plain)), order) else {
        return Ok(());
    };
    let reply = match &order.errand {
        Errand::Run(run) => return command::run(base, &order, run, standby, channel, stdio),
        Errand::Lookup(name) => lookup(name),
        Errand::Tunnel(port) => {
            let [input, output, _] = stdio;
            tunnel::serve([input, output], *port).map(|()| Reply::Done)
        }
        Errand::Connect(port) => connect(*port, &channel, stdio),
        Errand::CopyIn { path, name } => order
            .enter()
            .and_then(|()| files::put(path.as_ref(), name.clone(), None, &channel, stdio)),
        Errand::Put { path, name, shape } => order
            .enter()
            .and_then(|()| files::put(path.as_ref(), name.clone(), Some(*shape), &channel, stdio)),
        Errand::CopyOut(path) => order
            .enter()
            .and_then(|()| files::get(path.as_ref(), false, &channel, stdio)),
        Errand::Get(path) => order
            .enter()
            .and_then(|()| files::get(path.as_ref(), true, &channel, stdio)),
        Errand::List(path) => order
            .enter()
            .and_then(|()| files::list(path.as_ref(), stdio)),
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
        .map(|it| Reply::User(it.uid, it.gid, it.home, it.groups))
}

fn connect(port: u16, channel: &Channel, [input, output, _]: [OwnedFd; 3]) -> Result<Reply> {
    let server =
        TcpStream::connect(("127.0.0.1", port)).or_else(|_| TcpStream::connect(("::1", port)))?;
    let mut pumps = Pumps::default();
    pumps.join(input.as_fd(), server.as_fd(), Flow::Socket)?;
    pumps.join(server.as_fd(), output.as_fd(), Flow::Input)?;
    drop((input, output, server));
    while !pumps.is_empty() && !pumps.turn(&[channel.as_fd()], None)?[0] {}
    Ok(Reply::Done)
}
