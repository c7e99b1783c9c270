//! Terminals: one that a test makes for a foreground command, or one that a runtime sends.

use std::{
    io::IoSliceMut,
    mem::MaybeUninit,
    os::{fd::OwnedFd, unix::net::UnixListener},
    path::PathBuf,
};

use rustix::{
    net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags},
    pty::{self, OpenptFlags},
    termios::{self, Winsize},
};

use super::{Stream, host, patience, poll, programs};

const FLAGS: OpenptFlags = OpenptFlags::RDWR
    .union(OpenptFlags::NOCTTY)
    .union(OpenptFlags::CLOEXEC);

/// The master side of a pty.
pub struct Terminal {
    pub master: OwnedFd,
    pub screen: Stream,
    /// Reading the master fails while no slave is open.
    _slave: Option<OwnedFd>,
}

impl Terminal {
    pub fn open() -> Self {
        let master = pty::openpt(FLAGS).unwrap();
        pty::unlockpt(&master).unwrap();
        let slave = pty::ioctl_tiocgptpeer(&master, FLAGS).unwrap();
        Self::new(master, Some(slave))
    }

    fn new(master: OwnedFd, slave: Option<OwnedFd>) -> Self {
        Self {
            screen: Stream::new(master.try_clone().unwrap()),
            master,
            _slave: slave,
        }
    }

    pub fn open_slave(&self) -> OwnedFd {
        pty::ioctl_tiocgptpeer(&self.master, FLAGS).unwrap()
    }

    pub fn send(&self, keys: &str) {
        assert_eq!(
            rustix::io::write(&self.master, keys.as_bytes()),
            Ok(keys.len())
        );
    }

    pub fn resize(&self, rows: u16, columns: u16) {
        let size = Winsize {
            ws_row: rows,
            ws_col: columns,
            ws_xpixel: 0,
            ws_ypixel: 0,
        };
        termios::tcsetwinsize(&self.master, size).unwrap();
    }
}

/// A socket for `--console-socket` or `--pidfd-socket`.
pub struct ConsoleSocket {
    path: PathBuf,
    listener: UnixListener,
}

impl ConsoleSocket {
    pub fn listen() -> Self {
        let path = programs::scratch().join(host::unique_name());
        let listener = UnixListener::bind(&path).unwrap();
        listener.set_nonblocking(true).unwrap();
        Self { path, listener }
    }

    pub fn path(&self) -> &str {
        self.path.to_str().unwrap()
    }

    pub fn terminal(&self) -> Terminal {
        Terminal::new(self.descriptor(), None)
    }

    pub fn descriptor(&self) -> OwnedFd {
        let (stream, _) = poll(|| self.listener.accept().ok()).expect("nobody connected");
        stream.set_read_timeout(Some(patience())).unwrap();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let mut name = [0; 4096];
        let data = &mut [IoSliceMut::new(&mut name)];
        rustix::net::recvmsg(&stream, data, &mut control, RecvFlags::CMSG_CLOEXEC).unwrap();
        match control.drain().next() {
            Some(RecvAncillaryMessage::ScmRights(mut descriptors)) => descriptors.next().unwrap(),
            _ => panic!("the message carried no descriptor"),
        }
    }
}
