//! Types into a terminal of gVisor's, whose handling of five keys differs from Linux's.
//!
//! gVisor sends the signal for ^C, ^\ and ^Z even in raw mode, leaves those keys in the input as well, and does not
//! know ^U or ^V. So the session handles them itself.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::buffer::spare_capacity;
use rustix::fs::{Mode, OFlags};
use rustix::process::{Signal, kill_process_group};
use rustix::termios::{self, LocalModes, OptionalActions, SpecialCodeIndex as Key, Termios};

use base::error::{Context, Result};
use base::pump;
use bundle::ConsoleSize;
use linux::enforce::terminal;

const KEYS: [(Key, Option<Signal>); 5] = [
    (Key::VINTR, Some(Signal::INT)),
    (Key::VQUIT, Some(Signal::QUIT)),
    (Key::VSUSP, Some(Signal::TSTP)),
    (Key::VKILL, None),
    (Key::VLNEXT, None),
];
/// The most that a line holds.
const LINE: usize = 4096;

const FLAGS: OFlags = OFlags::RDWR.union(OFlags::NOCTTY).union(OFlags::CLOEXEC);

/// Makes a terminal for the caller's session, and returns its master and its slave.
pub fn open_terminal(size: ConsoleSize) -> Result<(OwnedFd, OwnedFd)> {
    let open = || -> Result<_> {
        let master = rustix::fs::open("/dev/ptmx", FLAGS, Mode::empty())?;
        rustix::pty::unlockpt(&master)?;
        let slave = open_slave(&master)?;
        rustix::process::ioctl_tiocsctty(&slave)?;
        terminal::resize(master.as_fd(), size)?;
        Ok((master, slave))
    };
    open().context("make a terminal")
}

/// By its name, since gVisor has no quicker way.
pub fn open_slave(master: &OwnedFd) -> Result<OwnedFd> {
    let path = rustix::pty::ptsname(master, Vec::new())?;
    Ok(rustix::fs::open(path, FLAGS, Mode::empty())?)
}

pub struct Keyboard {
    /// Until it has ended.
    input: Option<OwnedFd>,
    master: OwnedFd,
    /// If the terminal controls another session than this process's. It does not block.
    slave: Option<OwnedFd>,
    /// What the terminal had no room for.
    pending: Vec<u8>,
    /// The bytes since the last end of a line.
    typed: usize,
    /// Whether the last key was ^V.
    is_quoted: bool,
}

impl Keyboard {
    pub fn new(input: OwnedFd, master: OwnedFd, slave: Option<OwnedFd>) -> Self {
        Self {
            input: Some(input),
            master,
            slave,
            pending: Vec::with_capacity(LINE),
            typed: 0,
            is_quoted: false,
        }
    }

    pub fn event(&self) -> Option<BorrowedFd<'_>> {
        let input = self.input.as_ref().map(AsFd::as_fd);
        input.filter(|_| self.pending.is_empty())
    }

    pub fn due(&self) -> Option<Duration> {
        (!self.pending.is_empty()).then_some(Duration::from_millis(5))
    }

    /// An error means that the terminal has no room for now, or is gone.
    pub fn advance(&mut self, has_input: bool) -> Result<()> {
        let mut has_ended =
            |it: &mut OwnedFd| pump::read(it.as_fd(), spare_capacity(&mut self.pending)).is_none();
        self.input.take_if(|it| has_input && has_ended(it));
        while !self.pending.is_empty() {
            let settings = termios::tcgetattr(&self.master)?;
            let key = |byte: u8| {
                KEYS.into_iter()
                    .find(|(key, _)| byte != 0 && settings.special_codes[*key] == byte)
            };
            let count = match key(self.pending[0]) {
                Some((key, signal)) => self.press(key, signal, &settings).map(|()| 1)?,
                None => {
                    let plain = self.pending.split(|&byte| key(byte).is_some()).next();
                    let plain = plain.unwrap_or_default();
                    let written = &plain[..rustix::io::write(&self.master, plain)?];
                    let line = written.iter().rposition(|byte| b"\r\n".contains(byte));
                    self.typed =
                        line.map_or(self.typed + written.len(), |end| written.len() - end - 1);
                    self.is_quoted = false;
                    written.len()
                }
            };
            self.pending.drain(..count);
        }
        Ok(())
    }

    fn press(&mut self, key: Key, signal: Option<Signal>, settings: &Termios) -> Result<()> {
        let has = |mode| settings.local_modes.contains(mode);
        let byte = settings.special_codes[key];
        let mode = signal.map_or(LocalModes::ICANON, |_| LocalModes::ISIG);
        if std::mem::take(&mut self.is_quoted) || !has(mode) {
            // It is an ordinary byte now, which gVisor has to be made to see.
            let mut without = settings.clone();
            without.special_codes[key] = 0;
            termios::tcsetattr(&self.master, OptionalActions::Now, &without)?;
            let written = rustix::io::write(&self.master, &[byte]);
            termios::tcsetattr(&self.master, OptionalActions::Now, settings)?;
            return Ok(written.map(drop)?);
        }
        self.is_quoted = key == Key::VLNEXT;
        if has(LocalModes::ICANON) && self.typed > 0 && !self.is_quoted {
            let count = std::mem::take(&mut self.typed).min(LINE);
            let erasures = vec![settings.special_codes[Key::VERASE]; count];
            rustix::io::write(&self.master, &erasures)?;
        }
        match (signal, &self.slave) {
            (None, _) => Ok(()),
            (Some(_), Some(slave)) => self.have_gvisor_signal(byte, slave, settings),
            (Some(signal), None) => {
                // Only the slave knows which job is in the foreground. There may be none.
                let foreground = termios::tcgetpgrp(open_slave(&self.master)?);
                let _ = foreground.and_then(|group| kill_process_group(group, signal));
                Ok(())
            }
        }
    }

    /// No process outside a terminal's session can ask which job is in the foreground. So the key is typed after all,
    /// and erased in the same write, which works only while the terminal edits lines.
    fn have_gvisor_signal(&self, key: u8, slave: &OwnedFd, settings: &Termios) -> Result<()> {
        // As on Linux, input that has not been read is thrown away.
        while matches!(rustix::io::read(slave, &mut [0; LINE]), Ok(1..)) {}
        if settings.local_modes.contains(LocalModes::ECHO) {
            let _ = rustix::io::write(slave, &[b'^', key ^ 0x40]);
        }
        let mut editing = settings.clone();
        editing.local_modes.insert(LocalModes::ICANON);
        editing.local_modes.remove(LocalModes::ECHO);
        termios::tcsetattr(&self.master, OptionalActions::Now, &editing)?;
        let written = rustix::io::write(&self.master, &[key, settings.special_codes[Key::VERASE]]);
        // The job may have answered the signal with settings of its own already.
        if termios::tcgetattr(&self.master)?.local_modes == editing.local_modes {
            termios::tcsetattr(&self.master, OptionalActions::Now, settings)?;
        }
        Ok(written.map(drop)?)
    }
}
