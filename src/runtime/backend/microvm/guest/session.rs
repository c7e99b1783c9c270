//! Serves one session of the host's.

use std::os::fd::OwnedFd;

use rustix::time::{ClockId, Timespec, clock_settime};

use super::super::protocol::{Reply, Request};
use super::boot;
use super::containers::Container;
use super::workload::Attended;
use base::error::{Context, Result, bail};
use base::link::Channel;
use linux::network::dns::{self, DnsRelay};
use linux::network::taps;

pub fn serve(channel: Channel, stdio: [OwnedFd; 3]) -> Result<()> {
    let process = match channel.receive()? {
        None => return Ok(()),
        Some(Request::Create(workload)) => Attended::create(*workload, stdio),
        Some(Request::Exec(workload)) => Attended::exec(*workload, stdio),
        Some(Request::Resolver) => return host_resolver(channel),
        Some(request) => return channel.send(&answer(request).unwrap_or_else(Reply::failed)),
    };
    match process {
        Ok(process) => process.attend(&channel),
        Err(error) => channel.send(&Reply::failed(error)),
    }
}

/// The relay lives as long as this process does.
fn host_resolver(channel: Channel) -> Result<()> {
    let spawned = DnsRelay::spawn(dns::RESOLVER, dns::RELAY);
    channel.send(&spawned.map_or_else(Reply::failed, |()| Reply::Done))?;
    drop(channel);
    rustix::process::wait(rustix::process::WaitOptions::empty())
        .map(drop)
        .context("wait for the DNS relay")
}

fn answer(request: Request) -> Result<Reply> {
    match request {
        Request::SetClock(now) => {
            let now = Timespec::try_from(now)
                .ok()
                .context("the host's time is out of range")?;
            clock_settime(ClockId::Realtime, now).context("set the clock")?;
        }
        Request::Network(layout) => {
            boot::load_network_drivers()?;
            taps::configure(*layout)?;
        }
        Request::Kill { id, signal, all } => Container::get(&id)?.kill(signal, all)?,
        Request::Freeze { id, frozen: true } => Container::get(&id)?.cgroup.freeze()?,
        Request::Freeze { id, frozen: false } => Container::get(&id)?.cgroup.thaw()?,
        Request::Update { id, changes } => {
            Container::get(&id)?.cgroup.update(&changes, || Ok(()))?
        }
        Request::Stats { id } => {
            return Ok(Reply::Stats(Box::new(Container::get(&id)?.cgroup.stats()?)));
        }
        Request::Delete { id } => Container::delete(&id)?,
        _ => bail!("that request needs a process"),
    }
    Ok(Reply::Done)
}
