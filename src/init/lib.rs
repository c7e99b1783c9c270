//! Stockade's init: the first process of a guest, and of every sandbox. It serves `backend::protocol`.
//!
//! The init itself only moves bytes and reaps. Each session gets a process of its own, which may block, and which is
//! the parent of what it starts. A guest's init has every right in its guest, and makes containers. A sandbox's
//! has the workload's confinement and no more, so a command needs only a fork.

mod command;
mod files;
mod gvisor;
mod keyboard;
mod leftovers;
mod mailbox;
mod microvm;
mod process;
mod remains;
mod rest;
mod session;
mod shell;
mod switchboard;
mod tree;
mod watchdog;

use std::ffi::OsStr;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};
use rustix::event::PollFd;
use rustix::stdio::{stderr, stdin, stdout};

pub use self::mailbox::main as of_gvisor;
use self::session::Session;
use self::switchboard::{Job, Switchboard};
use self::watchdog::Watchdog;
use base::error::{Result, ensure};
use base::flood;
use base::link::{Mux, Side};
use base::poll;
use base::process::{Signals, declare_free_of_secrets, descriptors, release_streams};
use base::pump::{Background, Pumps};
use runtime::backend::protocol::init::{DIRECT, ONE, PORTER};

/// With a lower cap on processes, two would be missed.
const ROOM_FOR_SPARE: u64 = 64;
/// For the last command's caller to finish, before the next one's processes take the CPU.
const RESPITE: Duration = Duration::from_millis(10);

/// Returns only on failure. The kernel then panics, which ends the VM.
pub fn of_microvm() -> Result<u8> {
    // RAMFS_MAGIC or TMPFS_MAGIC: being pid 1 is not enough, since a container's init is that too.
    let in_initramfs = matches!(rustix::fs::statfs("/")?.f_type, 0x8584_58f6 | 0x0102_1994);
    let has_modules = std::path::Path::new("/modules").is_dir();
    ensure!(
        rustix::process::getpid().is_init() && in_initramfs && has_modules,
        "guest-init is the first process of a microVM, and can't be run by hand"
    );
    declare_free_of_secrets();
    let mux = Mux::new(Side::Guest, microvm::boot()?.into())?;
    serve(mux, Watchdog::of_microvm(), None)
}

/// `mode` is one of those in `protocol::init`. With one command, it returns that command's status.
pub fn of_sandbox(mode: &OsStr) -> Result<u8> {
    if mode == PORTER {
        return shell::porter::main();
    }
    ensure!(
        rustix::process::getpid().is_init(),
        "this is the first process of a sandbox, and can't be run by hand"
    );
    // No command can trace it now, or open its descriptors through /proc.
    prctl::set_dumpable(false)?;
    SigSet::all().thread_block()?;
    flood::IS_WORTH_IT.store(is_gvisor(), Ordering::Relaxed);
    let [input, output, errors] = [stdin(), stdout(), stderr()].map(|it| it.try_clone_to_owned());
    if mode == DIRECT {
        let channel = UnixStream::from(sys::fd::adopt(3)?).into();
        return Session::new(channel, [input?, output?, errors?]).serve(&mut Pumps::default());
    }
    let mux = Mux::between(Side::Guest, input?, output?)?;
    drop(errors);
    release_streams()?;
    match mode == ONE {
        true => serve_one(mux),
        false => serve(mux, Watchdog::of_sandbox(), Some(Switchboard::open()?)),
    }
}

/// gVisor has always given this date for its kernel's build, and newer releases add their name.
fn is_gvisor() -> bool {
    let kernel = rustix::system::uname();
    kernel.version() == c"#1 SMP Sun Jan 10 15:06:54 PST 2016"
        || kernel.release().to_bytes().ends_with(b"-gvisor")
}

fn serve(mut mux: Mux, mut watchdog: Watchdog, mut switchboard: Option<Switchboard>) -> Result<u8> {
    let signals = Signals::catch(SigSet::all())?;
    let limit = descriptors::raise_limit();
    let begin = |is_spare| Session::begin(is_spare, limit);
    // Under gVisor a new process takes ten milliseconds, and a command needs two. So those of the next are made ahead.
    let keeps_spare = is_gvisor() && watchdog::process_cap().is_none_or(|it| it >= ROOM_FOR_SPARE);
    let (mut spare, mut due) = (None, keeps_spare.then(Instant::now));
    loop {
        spare.take_if(|(_, pid)| !watchdog.sessions.contains(pid));
        let mut count = |job| switchboard.as_mut().map_or(0, |it| it.count(job));
        // What a command has left behind may sleep for hours, and must let the sandbox be idle.
        let commands = mux.count().saturating_sub(count(Job::Leftover));
        if commands > count(Job::Background) {
            due = keeps_spare.then(|| Instant::now() + RESPITE);
        } else if due.take_if(|it| *it <= Instant::now()).is_some() && spare.is_none() {
            spare = begin(true).ok();
            watchdog
                .sessions
                .extend(spare.as_ref().map(|(_, pid)| *pid));
        }
        let period = watchdog.period(commands > 0, spare.is_some());
        let time = period.into_iter().chain(due.map(|_| RESPITE)).min();
        let mut accept = || {
            let waiting = spare.take().inspect(|_| watchdog.reap());
            let (ends, pid) = match waiting.filter(|(_, pid)| watchdog.sessions.contains(pid)) {
                Some(waiting) => waiting,
                None => begin(false).or_else(|_| watchdog.make_room(|| begin(false)))?,
            };
            watchdog.sessions.insert(pid);
            Ok(ends)
        };
        let mut watched = vec![poll::input(signals.as_fd())];
        watched.extend(switchboard.as_ref().map(|it| poll::input(it.as_fd())));
        let ready = mux.turn(watched, time, Some(&mut accept))?;
        if ready[0] {
            signals.next()?;
            watchdog.reap();
        }
        if let Some(switchboard) = switchboard.as_mut().filter(|_| ready[1]) {
            // The session that dialled sees its line close.
            let _ = switchboard.connect();
        }
        watchdog.look();
    }
}

/// Serves the first session in this very process, so that its command costs the sandbox no other.
fn serve_one(mut mux: Mux) -> Result<u8> {
    let mut first = None;
    let session = loop {
        let mut accept = || {
            let (session, ends) = Session::with_ends()?;
            first = Some(session);
            Ok(ends)
        };
        mux.turn(Vec::new(), None, Some(&mut accept))?;
        if let Some(session) = first.take() {
            break session;
        }
    };
    let mut pumps = Pumps::default();
    pumps.background = Some(Box::new(Link(mux)));
    let status = session.serve(&mut pumps)?;
    // The host sends this once it has all of the output.
    let dismissal = Signals::catch(Signal::SIGTERM.into())?;
    while !pumps.turn(&[dismissal.as_fd()], None)?[0] {}
    Ok(status)
}

/// The init's end of a link, while the init serves a session.
struct Link(Mux);

impl Background for Link {
    fn wait(&mut self, watched: Vec<PollFd>, time: Option<Duration>) -> Result<Vec<bool>> {
        self.0.turn(watched, time, None)
    }
}
