//! The helper that keeps room on the host reserved ahead of what a sandbox writes, and gives back what it no longer needs.
//!
//! Only the [`Ballast`] keeps data safe. If this helper is late or dead, a write fails early with ENOSPC.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::{Duration, Instant};

use super::ballast::Ballast;
use base::error::{Context, Result};
use base::input::MIB;
use base::process::{Channel, Given, Running, Starting, descriptors, helpers};
use base::{log, poll, socket};

/// In the sandbox's folder. A command stays connected while it runs, and is sent a byte once its room is there.
const SOCKET: &str = "disk.sock";

/// What a sandbox has before its first command, and what it keeps however full the host is.
pub const LEAST: u64 = 32 * MIB;
/// What is left to the host, whose audit log may lie there too.
pub const SPARED: u64 = 16 * MIB;
/// A sandbox counts as busy for this long after a command, or after a job has written much.
const BUSY_FOR: Duration = Duration::from_secs(10);
/// Bytes in a millisecond, which is more than a workload writes to the cache.
const FASTEST: u64 = 4 * MIB;
const PATIENCE: Duration = Duration::from_secs(30);

/// Dropping it ends the helper.
pub struct Reserver {
    running: Running,
    starting: Option<Starting>,
}

impl Reserver {
    /// For the new filesystem at `disk`, which `backing` holds. The ballast is laid while the sandbox boots, so
    /// no workload may write until [`Self::await_ballast`] has returned.
    pub fn spawn(disk: &Path, backing: File, folder: &Path) -> Result<Self> {
        let listener = socket::listen_privately(folder, SOCKET)?;
        let given = Given::only(&[backing.as_fd(), listener.as_fd()]);
        let life = |channel: Channel| {
            let ballast = channel.conclude(Ballast::lay(disk, backing, LEAST))?;
            drop(channel);
            serve(&ballast, &listener).ok().map(|()| 0)
        };
        let starting = helpers::RESERVER.fork(given, life)?;
        Ok(Self {
            running: Running::open(starting.child.pid())?,
            starting: Some(starting),
        })
    }

    pub fn await_ballast(&mut self) -> Result<()> {
        if let Some(starting) = self.starting.take() {
            let laid = starting.finish(|(), _, _| Ok(None));
            laid.context("make the sandbox's disk")?.0.release();
        }
        Ok(())
    }
}

impl Drop for Reserver {
    /// The host has its room back only once nothing holds the disk.
    fn drop(&mut self) {
        if self.running.signal(libc::SIGKILL).is_ok() {
            let _ = self.running.exits_within(PATIENCE);
        }
    }
}

/// While it is held, the sandbox's disk has the room of a busy one.
pub struct Reservation {
    _connection: Option<UnixStream>,
}

impl Reservation {
    /// `None` if the sandbox in `folder` has no reserver, as when its root is in memory.
    pub fn ask(folder: &Path) -> Option<Self> {
        let ask = || -> Result<UnixStream> {
            let mut connection = socket::connect(&folder.join(SOCKET))?;
            connection.set_read_timeout(Some(PATIENCE))?;
            connection.read_exact(&mut [0])?;
            Ok(connection)
        };
        folder.join(SOCKET).exists().then(|| Self {
            _connection: ask()
                .context("the sandbox's disk may fill early, since its reserver does not answer")
                .map_err(log::warn)
                .ok(),
        })
    }
}

#[derive(Clone, Copy)]
enum Pace {
    Resting,
    /// It may begin to write at any moment.
    Busy,
    /// It has used an eighth of its room between two looks.
    Quick,
}

/// How much a sandbox should have free. `room` is what the host would have if it had none. That is a share, so
/// that many sandboxes divide the host's room and never take all of it. A share as large as a half would still
/// let a few dozen idle commands fill the host, so only a sandbox that is seen to need it gets that.
fn wanted(room: u64, pace: Pace) -> u64 {
    match pace {
        Pace::Quick => (room / 16).clamp((room / 2).min(1024 * MIB), 4096 * MIB),
        Pace::Busy => (room / 16).clamp((room / 4).min(256 * MIB), 4096 * MIB),
        Pace::Resting => (room / 64).clamp((room / 4).min(128 * MIB), 512 * MIB),
    }
}

/// Returns what the sandbox then has free.
fn adjust(ballast: &Ballast, free: u64, pace: Pace) -> Result<u64> {
    let host = ballast.host_room()?.saturating_sub(SPARED);
    let wanted = wanted(host.saturating_add(free), pace).max(LEAST);
    if free < wanted - wanted / 8 && ballast.size()? > 0 {
        ballast.release(host.min(wanted - free))?;
    } else if free > wanted + wanted / 4 {
        ballast.reclaim(free - wanted)?;
    }
    ballast.free()
}

fn serve(ballast: &Ballast, listener: &UnixListener) -> Result<()> {
    nix::sys::prctl::set_name(c"stockade-disk")?;
    std::env::set_current_dir("/")?;
    descriptors::raise_limit();
    let (mut commands, mut busy_until) = (Vec::<UnixStream>::new(), Instant::now());
    let mut quick_until = busy_until;
    // Nothing writes before the first command, so a pool's member never wakes.
    let (mut pause, mut before) = (None, 0);
    loop {
        let watched = commands.iter().map(AsFd::as_fd).chain([listener.as_fd()]);
        let mut ready = poll::ready(watched.map(poll::input), pause)?.into_iter();
        commands.retain(|_| ready.next() == Some(false));
        let new = (ready.next() == Some(true))
            .then(|| listener.accept().ok())
            .flatten();
        let free = ballast.free()?;
        if new.is_some() || !commands.is_empty() || free + MIB < before {
            busy_until = Instant::now() + BUSY_FOR;
        }
        if free < before - before / 8 {
            quick_until = busy_until;
        }
        let pace = match Instant::now() {
            now if now < quick_until => Pace::Quick,
            now if now < busy_until => Pace::Busy,
            _ => Pace::Resting,
        };
        // If something else took the host's room meanwhile, the next round asks for less.
        before = adjust(ballast, free, pace).unwrap_or(free);
        commands.extend(new.and_then(|(mut it, _)| it.write_all(&[0]).ok().map(|()| it)));
        pause = Some(Duration::from_millis(match ballast.size()? {
            0 => 500,
            _ => (before / FASTEST).clamp(10, 250),
        }));
    }
}
