//! Lets a new session find one that has stayed, such as a shell's, and hand its streams over.
//!
//! The names are kept by the init, behind a socket that only its own forks have. A socket with an address would
//! also be open to commands, and through it one user's command could reach another user's shell.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::sync::OnceLock;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use base::error::{Context, Result};
use base::process::Channel;
use base::{poll, socket};

const LONGEST_NAME: usize = 256;

/// The sessions' end.
static DOOR: OnceLock<UnixDatagram> = OnceLock::new();

/// What comes on a [`Line`].
#[derive(Serialize, Deserialize)]
pub enum Word {
    /// Nobody had the name, so this line has it now, until it is closed.
    Vacant,
    /// To the name's holder, with a visitor's line.
    Visitor,
    /// To a visitor: the holder is ready for it.
    Enter,
}

/// A session of the link that no caller waits for. The init counts them, and goes on as if they were not there.
#[derive(Clone, Copy, Debug)]
pub enum Job {
    Background,
    Leftover,
}

impl Job {
    /// This process serves one for as long as it holds the line. Without that, the init is only busier.
    pub fn declare(self) -> Option<Line> {
        Line::dial(&format!("{self:?} {}", std::process::id())).ok()
    }
}

/// The init's side.
pub struct Switchboard {
    socket: UnixDatagram,
    holders: BTreeMap<Vec<u8>, Channel>,
}

impl Switchboard {
    pub fn open() -> Result<Self> {
        let (socket, door) = UnixDatagram::pair().context("make a socket pair")?;
        DOOR.get_or_init(|| door);
        let holders = BTreeMap::new();
        Ok(Self { socket, holders })
    }

    /// Call it when this is readable. It never waits, and a line that it can't serve is closed.
    pub fn connect(&mut self) -> Result<()> {
        let mut name = [0; LONGEST_NAME];
        let (length, mut fds) = socket::receive(self.socket.as_fd(), &mut name)?;
        let line = fds.pop().context("no line came")?;
        self.forget_closed();
        if let Some(holder) = self.holders.get(&name[..length]) {
            return holder.send_with(&Word::Visitor, &[line.as_fd()]);
        }
        rustix::io::ioctl_fionbio(&line, true)?;
        let line = channel(line);
        line.send(&Word::Vacant)?;
        self.holders.insert(name[..length].into(), line);
        Ok(())
    }

    /// A holder says nothing, so its line is readable only once it has gone.
    fn forget_closed(&mut self) {
        let lines = self.holders.values().map(|it| poll::input(it.as_fd()));
        let mut are_closed = poll::ready(lines, Some(Duration::ZERO))
            .into_iter()
            .flatten();
        self.holders.retain(|_, _| are_closed.next() != Some(true));
    }

    pub fn count(&mut self, job: Job) -> usize {
        let prefix = format!("{job:?} ");
        let count = |board: &Self| {
            board
                .holders
                .keys()
                .filter(|it| it.starts_with(prefix.as_bytes()))
                .count()
        };
        if count(self) > 0 {
            self.forget_closed();
        }
        count(self)
    }
}

impl AsFd for Switchboard {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// What a fork has to keep, in order to dial.
pub fn door() -> Option<BorrowedFd<'static>> {
    DOOR.get().map(AsFd::as_fd)
}

fn channel(socket: OwnedFd) -> Channel {
    UnixStream::from(socket).into()
}

/// A session's side.
pub struct Line(Channel);

impl Line {
    pub fn dial(name: &str) -> Result<Self> {
        let door = door().context("only a lasting sandbox has jobs and shells")?;
        let (ours, theirs) = Channel::pair()?;
        socket::send(door, name.as_bytes(), &[theirs.as_fd()])?;
        Ok(Self(ours))
    }

    /// `None` if the holder has ended first, or has too many visitors.
    pub fn hear(&self) -> Result<Option<Word>> {
        self.0.receive()
    }

    /// For a visitor that has heard `Enter`.
    pub fn hand_over(
        self,
        errand: &impl Serialize,
        host: &Channel,
        stdio: &[OwnedFd; 3],
    ) -> Result<()> {
        let [input, output, errors] = stdio.each_ref().map(AsFd::as_fd);
        let fds = [input, output, errors, host.as_fd()];
        self.0.send_with(errand, &fds)
    }

    /// For the holder, when this is readable. `None` if no visitor was there, or it has given up.
    pub fn accept<T: DeserializeOwned>(&self) -> Result<Option<(T, Channel, [OwnedFd; 3])>> {
        let (_, mut fds): (Word, _) = self.0.receive_with()?.context("the init has hung up")?;
        let admit = |visitor: Channel| {
            visitor.send(&Word::Enter).ok()?;
            let (errand, mut fds) = visitor.receive_with().ok()??;
            Some((errand, channel(fds.pop()?), fds.try_into().ok()?))
        };
        Ok(fds.pop().map(channel).and_then(admit))
    }
}

impl AsFd for Line {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
