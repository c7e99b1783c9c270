//! Passing descriptors over a Unix socket.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};
use std::path::Path;
use std::time::Duration;

use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};

use crate::error::{Context, Result};
use crate::fd;

const MOST_DESCRIPTORS: usize = 16;

/// Sends up to [`MOST_DESCRIPTORS`] with the bytes. Returns how many of those a stream took.
pub fn send(socket: BorrowedFd, bytes: &[u8], fds: &[BorrowedFd]) -> Result<usize, Errno> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_DESCRIPTORS))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !fds.is_empty() && !control.push(SendAncillaryMessage::ScmRights(fds)) {
        return Err(Errno::TOOMANYREFS);
    }
    let bytes = [IoSlice::new(bytes)];
    retry_on_intr(|| rustix::net::sendmsg(socket, &bytes, &mut control, SendFlags::NOSIGNAL))
}

/// Returns the length of the message, which is 0 once the peer is gone.
pub fn receive(socket: BorrowedFd, buffer: &mut [u8]) -> Result<(usize, Vec<OwnedFd>), Errno> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_DESCRIPTORS))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut was_reset = false;
    let received = loop {
        match rustix::net::recvmsg(
            socket,
            &mut [IoSliceMut::new(buffer)],
            &mut control,
            RecvFlags::CMSG_CLOEXEC,
        ) {
            // A peer that closed with a message unread: what it sent before is still to come.
            Err(Errno::CONNRESET) if !was_reset => was_reset = true,
            // Linux says so once, and gVisor for ever.
            Err(Errno::CONNRESET) => return Ok((0, Vec::new())),
            Err(Errno::INTR) => {}
            result => break result?,
        }
    };
    let fds = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(fds) => Some(Vec::from_iter(fds)),
        _ => None,
    });
    Ok((received.bytes, fds.unwrap_or_default()))
}

/// Connects to a socket, even one whose path is too long for an address.
pub fn connect(path: &Path) -> Result<UnixStream> {
    let connect = || -> Result<UnixStream> {
        let file = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        Ok(UnixStream::connect(fd::path(&file))?)
    };
    connect().with_context(|| format!("connect to {}", path.display()))
}

/// Listens at `name` in a folder, whose path may be too long for an address.
pub fn listen(folder: &Path, name: &str) -> Result<UnixListener> {
    let bind = |folder: std::fs::File| UnixListener::bind(fd::path(&folder) + "/" + name);
    std::fs::File::open(folder)
        .and_then(bind)
        .with_context(|| format!("make the socket {name}"))
}

/// The same, for a socket that only its maker's user can connect to.
pub fn listen_privately(folder: &Path, name: &str) -> Result<UnixListener> {
    let umask = rustix::process::umask(0o077.into());
    let listener = listen(folder, name);
    rustix::process::umask(umask);
    listener
}

/// Connects to `path`, and sends one message with one descriptor.
pub fn deliver(path: &Path, bytes: &[u8], fd: BorrowedFd) -> Result<()> {
    send(connect(path)?.as_fd(), bytes, &[fd])
        .map(drop)
        .with_context(|| format!("send to {}", path.display()))
}

/// Makes a socket at `name` in a folder, from which a process that can't listen takes what [`post`] sends.
pub fn mailbox(folder: &Path, name: &str) -> Result<UnixDatagram> {
    let bind = |folder: std::fs::File| UnixDatagram::bind(fd::path(&folder) + "/" + name);
    let socket = std::fs::File::open(folder).and_then(bind);
    // Whoever holds it could otherwise send to any socket of the host's that it can name.
    let closed = socket.and_then(|it| it.shutdown(std::net::Shutdown::Write).map(|()| it));
    closed.with_context(|| format!("make the socket {name}"))
}

/// Sends descriptors to a [`mailbox`], which may be full for as long as `patience`.
pub fn post(path: &Path, fds: &[BorrowedFd], patience: Duration) -> Result<()> {
    let post = || -> Result<()> {
        let file = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        let socket = UnixDatagram::unbound()?;
        socket.connect(fd::path(&file))?;
        socket.set_write_timeout(Some(patience))?;
        Ok(send(socket.as_fd(), &[0], fds).map(drop)?)
    };
    post().with_context(|| format!("send to {}", path.display()))
}
