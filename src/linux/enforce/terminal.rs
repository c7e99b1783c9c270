//! A terminal from the container's own devpts.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{OFlags, makedev};
use rustix::process::Uid;
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, OptionalActions, OutputModes, Winsize};

use super::rootfs::{self, Root};
use base::error::{Context, Result, ensure};
use bundle::{ConsoleSize, ContainerPath};

pub struct Terminal {
    master: OwnedFd,
    slave: OwnedFd,
}

impl Terminal {
    /// The container controls `/dev`, so the master is verified by descriptor, and the slave is
    /// asked of the master rather than looked up by name.
    pub fn open(root: &Root, size: ConsoleSize) -> Result<Self> {
        let path = ContainerPath::new("/dev/pts/ptmx");
        let master = root.open_as(&path, OFlags::RDWR | OFlags::NOCTTY);
        let master = master.context("make a terminal")?;
        let is_real = rustix::fs::fstatfs(&master)?.f_type == libc::DEVPTS_SUPER_MAGIC
            && rustix::fs::fstat(&master)?.st_rdev == makedev(5, 2);
        ensure!(
            is_real,
            "make a terminal: {path} is not the multiplexer of a devpts mount"
        );
        pty::unlockpt(&master).context("unlock the terminal")?;
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let slave = pty::ioctl_tiocgptpeer(&master, flags).context("open the terminal's slave")?;
        if size != ConsoleSize::default() {
            resize(master.as_fd(), size).context("set the terminal's size")?;
        }
        Ok(Self { master, slave })
    }

    /// Makes it the container's `/dev/console`.
    pub fn bind_console(&self, root: &Root) -> Result<()> {
        let console = root.create_file(&ContainerPath::new("/dev/console"))?;
        rootfs::bind(self.slave.as_fd(), console.as_fd()).context("mount /dev/console")
    }

    /// Makes it the stdio and controlling terminal of this session leader. Returns the master.
    pub fn attach(self, owner: u32) -> Result<OwnedFd> {
        rustix::process::ioctl_tiocsctty(&self.slave).context("take the controlling terminal")?;
        rustix::fs::fchown(&self.slave, Some(Uid::from_raw(owner)), None)
            .with_context(|| format!("give the terminal to uid {owner}"))?;
        rustix::stdio::dup2_stdin(&self.slave)
            .and_then(|()| rustix::stdio::dup2_stdout(&self.slave))
            .and_then(|()| rustix::stdio::dup2_stderr(&self.slave))
            .context("make the terminal stdio")?;
        Ok(self.master)
    }
}

/// Stops a terminal from putting a carriage return before each newline.
pub fn add_no_returns(terminal: BorrowedFd) -> rustix::io::Result<()> {
    let mut settings = termios::tcgetattr(terminal)?;
    settings.output_modes.remove(OutputModes::ONLCR);
    termios::tcsetattr(terminal, OptionalActions::Now, &settings)
}

pub fn resize(terminal: BorrowedFd, size: ConsoleSize) -> rustix::io::Result<()> {
    let size = Winsize {
        ws_row: size.height,
        ws_col: size.width,
        ws_xpixel: 0,
        ws_ypixel: 0,
    };
    termios::tcsetwinsize(terminal, size)
}
