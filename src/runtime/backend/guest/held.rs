//! What the monitor of a guest's owner holds of that guest, and how a spare guest's monitor hands it over.
//!
//! A spare's monitor stays the parent of its guest. It serves one taker, and exits when that one's connection ends.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::time::Duration;

use super::FileServer;
use crate::backend::console::Console;
use base::error::{Context, Result, bail, ensure};
use base::poll;
use base::process::{Channel, Running};
use bundle::NamespaceKind::{Mount, Network};
use linux::enforce::namespaces::Handle;
use linux::network::hop::Hop;

pub struct Held {
    /// These two are let go of before the monitor enters its jail.
    pub hop: Option<Hop>,
    pub(super) server: Option<FileServer>,
    /// A pidfd of the file server, and one of the kernel unless that is an earlier release's.
    processes: Vec<OwnedFd>,
    /// The connection to the spare's monitor, if the guest was a spare.
    spare: Option<Channel>,
}

impl Held {
    pub fn new(hop: Option<Hop>, server: Running, kernel: Option<Running>) -> Result<Self> {
        let processes = [&server].into_iter().chain(&kernel);
        Ok(Self {
            hop,
            server: Some(FileServer::of(&server)?),
            processes: std::io::Result::from_iter(
                processes.map(|it| it.as_fd().try_clone_to_owned()),
            )?,
            spare: None,
        })
    }

    pub(super) fn is_running(&self) -> bool {
        let all = self.processes.iter().map(|it| poll::input(it.as_fd()));
        poll::ready(all, Some(Duration::ZERO)).is_ok_and(|it| !it.contains(&true))
    }

    /// Ends the guest, and waits for that.
    pub fn end(&mut self, patience: Duration) -> Result<()> {
        // A spare's processes are in a pid namespace to which no signal goes from here.
        let is_own = self.spare.take().is_none();
        for process in self.processes.drain(..) {
            if is_own {
                // It may have ended with the other.
                let _ = sys::pidfd::send_signal(&process, libc::SIGKILL);
            }
            let has_ended = poll::ready([poll::input(process.as_fd())], Some(patience))?[0];
            ensure!(has_ended, "the guest survives SIGKILL");
        }
        Ok(())
    }

    /// In a spare's monitor, whose network namespace is `parking`. Returns once the guest is of no more use.
    pub(super) fn offer(
        self,
        console: &Console,
        parking: Handle,
        listener: UnixListener,
    ) -> Result<()> {
        let (Some(hop), Some(server), [first, second]) =
            (self.hop, self.server, &self.processes[..])
        else {
            bail!("the guest is not whole");
        };
        let watched = [listener.as_fd(), first.as_fd(), second.as_fd()];
        if poll::ready(watched.map(poll::input), None)?[1..].contains(&true) {
            return Ok(());
        }
        let taker = Channel::from(listener.accept()?.0);
        drop(listener);
        taker.send(&())?;
        let parts = [
            console.0.as_fd(),
            hop.namespace.as_fd(),
            parking.as_fd(),
            server.top.as_fd(),
            server.mounts.as_fd(),
            first.as_fd(),
            second.as_fd(),
        ];
        taker.send_with(&hop.parked, &parts)?;
        drop((hop, server));
        taker.receive::<()>().map(drop)
    }

    /// In the taker's monitor. The first message on `spare` has been read.
    pub(super) fn take(spare: Channel) -> Result<(Self, Console)> {
        let (parked, parts) = spare.receive_with()?.context("the spare guest has ended")?;
        let parts = <[OwnedFd; 7]>::try_from(parts).ok();
        let [console, network, parking, top, mounts, processes @ ..] =
            parts.context("the spare guest is not whole")?;
        let held = Self {
            hop: Some(Hop {
                namespace: Handle::adopt(Network, network),
                parked,
                parking: Some(Handle::adopt(Network, parking)),
            }),
            server: Some(FileServer {
                top: top.into(),
                mounts: Handle::adopt(Mount, mounts),
            }),
            processes: processes.into(),
            spare: Some(spare),
        };
        Ok((held, Console(console.into())))
    }
}
