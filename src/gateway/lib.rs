//! `stockade-gateway`: the one way out of a filtered network. Nothing in `stockade` calls this module.
//!
//! Stockade gives it its descriptors and its jail: see `egress::orders`. It takes every byte for hostile,
//! holds a bounded amount of each thing, and leaves each decision to `Egress::decide`. It has one thread.

mod connections;
mod datagrams;
mod decrypt;
mod denied;
mod dial;
mod dns;
pub mod fuzz;
mod inspect;
mod memory;
mod names;
mod own_address;
mod packet;
mod relay;
mod resolver;
mod secrets;
mod socket;
mod state;
mod survey;

use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, UdpSocket, UnixListener, UnixStream};
use tokio::task::{LocalSet, spawn_local};
use tokio::time::sleep;

use self::connections::Connections;
use self::datagrams::Datagrams;
use self::dns::Dns;
use self::packet::{Kind, Packet};
use self::secrets::Secrets;
use self::state::State;
use base::error::{Context, Result, ensure};
use base::log;
use egress::dns::PORT;
use egress::orders::{self, Orders};
use egress::tally::Seen;
use egress::{Attempt, Protocol};

/// How long decisions are gathered before they are reported.
const REPORT_DELAY: Duration = Duration::from_millis(200);

pub fn main() -> u8 {
    if std::env::args_os().len() > 1 || !sys::fd::is_inherited(orders::TUN) {
        let version = env!("CARGO_PKG_VERSION");
        eprintln!(
            "stockade-gateway {version}: Stockade starts this program for each workload that has an egress list."
        );
        return 2;
    }
    run().map_err(log::error).is_err().into()
}

fn run() -> Result<()> {
    let orders: serde_json::Value =
        serde_json::from_reader(std::io::stdin().lock()).context("read the orders")?;
    ensure!(
        orders["version"] == orders::VERSION,
        "stockade and stockade-gateway are of different releases"
    );
    let orders = serde_json::from_value(orders).context("read the orders")?;
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let tasks = LocalSet::new();
    let served = tasks.block_on(&runtime, serve(orders));
    // The kernel closes what is left, sooner than the tasks would.
    std::mem::forget((tasks, runtime));
    served
}

fn adopt<T: From<OwnedFd>>(number: i32) -> Result<T> {
    let fd = sys::fd::adopt(number).with_context(|| format!("take descriptor {number}"))?;
    rustix::io::ioctl_fionbio(&fd, true)?;
    Ok(fd.into())
}

/// Makes `part` live as long as the program, so that every task may use it.
fn shared<T>(part: T) -> &'static T {
    Box::leak(Box::new(part))
}

async fn serve(orders: Orders) -> Result<()> {
    let state = shared(State::new(orders, adopt(orders::TUN)?)?);
    let dns = shared(Dns::new(state));
    let secrets = shared(Secrets::new(state));
    spawn_local(secrets.take_deposits(UnixListener::from_std(adopt(orders::DEPOSITS)?)?));
    let connections = shared(Connections::new(state, dns, secrets));
    let engines_socket = shared(UdpSocket::from_std(adopt(orders::ENGINE_DNS)?)?);
    spawn_local(dns.serve_engines_address(engines_socket));
    let listeners = orders::LISTENERS.into_iter();
    for number in listeners.filter(|&it| sys::fd::is_inherited(it)) {
        spawn_local(connections.accept(TcpListener::from_std(adopt(number)?)?));
    }
    let keeper = rustix::stdio::stdout().as_fd().try_clone_to_owned()?;
    rustix::io::ioctl_fionbio(&keeper, true)?;
    let (mut from_keeper, mut to_keeper) = UnixStream::from_std(keeper.into())?.into_split();
    to_keeper.write_all(b"\n").await?;
    let packets = spawn_local(read_packets(state, dns, connections));
    // The keeper sends a byte to ask for all decisions so far. An empty line ends the answer.
    let is_asked = tokio::sync::Notify::new();
    let listen = async {
        while from_keeper.read_u8().await.is_ok() {
            is_asked.notify_one();
        }
    };
    let mut end = std::pin::pin!(async {
        tokio::select! {
            () = listen => connections.deliver_the_rest().await,
            failed = packets => log::error(format_args!("{failed:?}")),
        }
    });
    loop {
        let due = async {
            state.news.notified().await;
            sleep(REPORT_DELAY).await;
        };
        tokio::select! {
            () = due => report(state, &mut to_keeper).await?,
            () = is_asked.notified() => {
                report(state, &mut to_keeper).await?;
                to_keeper.write_all(b"\n").await?;
            }
            () = &mut end => return report(state, &mut to_keeper).await,
        }
    }
}

async fn report(state: &State, keeper: &mut (impl AsyncWrite + Unpin)) -> Result<()> {
    let mut lines = Vec::new();
    let mut tally = state.tally.take();
    let destinations = tally.take().into_iter().map(Seen::Destination);
    for seen in destinations.chain(tally.take_uses().into_iter().map(Seen::Secret)) {
        serde_json::to_writer(&mut lines, &seen)?;
        lines.push(b'\n');
    }
    keeper.write_all(&lines).await.context("report to Stockade")
}

async fn read_packets(
    state: &'static State,
    dns: &'static Dns,
    connections: &'static Connections,
) -> Result<()> {
    let datagrams = shared(Datagrams::new(state, dns));
    let mut buffer = vec![0; u16::MAX.into()];
    loop {
        // A flood must not starve the connections.
        tokio::task::coop::consume_budget().await;
        state.tun.readable().await?;
        let read = || Ok(rustix::io::read(&state.tun, &mut buffer[..])?);
        let length = match state.tun.try_io(read) {
            Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => continue,
            read => read.context("read the tun")?,
        };
        let Some(mut packet) = Packet::parse(&buffer[..length]) else {
            continue;
        };
        match packet.kind {
            Kind::Syn(_) => connections.open(packet),
            Kind::Datagram(ref mut payload) => match (std::mem::take(payload), packet.to.port()) {
                (query, PORT) => dns.answer_packet(packet, query),
                (payload, _) => datagrams.send(packet, payload),
            },
            Kind::Other => {
                let name = dns.names.borrow().behind(packet.to.ip());
                let mut attempt = Attempt::to(Protocol::Other, name.as_ref(), packet.to);
                attempt.port = None;
                state.record(attempt, &state.decide(attempt));
                state.send(packet.refusal());
            }
        }
    }
}
