//! The init of a microVM, and the requests about the machine as a whole and about its containers.

mod boot;
mod containers;
mod workload;

use rustix::time::{ClockId, Timespec, clock_settime};

pub use self::boot::boot;
use self::containers::Container;
pub use self::workload::{create, exec};
use base::error::{Context, Result, bail};
use base::process::Channel;
use linux::network::dns::{self, DnsRelay};
use linux::network::taps;
use runtime::backend::protocol::{Reply, Request};

/// The relay lives as long as this process does.
pub fn host_resolver(channel: Channel) -> Result<u8> {
    let spawned = DnsRelay::spawn(dns::RESOLVER, dns::RELAY);
    channel.send(&spawned.map_or_else(Reply::failed, |()| Reply::Done))?;
    drop(channel);
    let waited = rustix::process::wait(rustix::process::WaitOptions::empty());
    waited.map(|_| 0).context("wait for the DNS relay")
}

pub fn answer(request: Request) -> Result<Reply> {
    match request {
        Request::SetClock(now) => {
            let now = Timespec::try_from(now).ok();
            let now = now.context("the host's time is out of range")?;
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
            return Ok(Reply::Stats(Container::get(&id)?.cgroup.stats()?.into()));
        }
        Request::Delete { id } => Container::delete(&id)?,
        _ => bail!("that request needs a process"),
    }
    Ok(Reply::Done)
}
