//! `stockade-gateway`: the one way out of a filtered network. Nothing in `stockade` calls this module.
//!
//! Stockade gives it its descriptors and its jail: see `egress::orders`. It takes every byte for hostile,
//! holds a bounded amount of each thing, and leaves each decision to `Egress::decide`. It has one thread.

mod connections;
mod datagrams;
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
mod stream;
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
use egress::orders::{self, Orders};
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

/// It lives as long as the program, and every task may use it.
fn shared<T>(part: T) -> &'static T {
    Box::leak(Box::new(part))
}

async fn serve(orders: Orders) -> Result<()> {
    let state = shared(State::new(orders, adopt(orders::TUN)?)?);
    let (dns, secrets) = (shared(Dns::new(state)), shared(Secrets::new(state)));
    spawn_local(secrets.take_deposits(UnixListener::from_std(adopt(orders::DEPOSITS)?)?));
    let connections = shared(Connections::new(state, dns, secrets));
    let datagrams = shared(Datagrams::new(state, dns));
    spawn_local(
        dns.serve_engines_address(shared(UdpSocket::from_std(adopt(orders::ENGINE_DNS)?)?)),
    );
    for number in orders::LISTENERS
        .into_iter()
        .filter(|&it| sys::fd::is_inherited(it))
    {
        spawn_local(connections.accept(TcpListener::from_std(adopt(number)?)?));
    }
    let keeper = rustix::stdio::stdout().as_fd().try_clone_to_owned()?;
    rustix::io::ioctl_fionbio(&keeper, true)?;
    let (mut heard, mut told) = UnixStream::from_std(keeper.into())?.into_split();
    told.write_all(b"\n").await?;
    let packets = spawn_local(read_packets(state, dns, connections, datagrams));
    // The keeper asks with a byte for all so far, and an empty line says that it has it.
    let is_asked = tokio::sync::Notify::new();
    let mut last_word = std::pin::pin!(async {
        tokio::select! {
            () = async { while heard.read_u8().await.is_ok() { is_asked.notify_one(); } } => connections.deliver_the_rest().await,
            failed = packets => log::error(format_args!("{failed:?}")),
        }
    });
    loop {
        let due = async {
            state.news.notified().await;
            sleep(REPORT_DELAY).await;
        };
        tokio::select! {
            () = due => report(state, &mut told).await?,
            () = is_asked.notified() => {
                report(state, &mut told).await?;
                told.write_all(b"\n").await?;
            }
            () = &mut last_word => return report(state, &mut told).await,
        }
    }
}

async fn report(state: &State, keeper: &mut (impl AsyncWrite + Unpin)) -> Result<()> {
    let mut lines = Vec::new();
    for seen in state.take_tally() {
        serde_json::to_writer(&mut lines, &seen)?;
        lines.push(b'\n');
    }
    keeper.write_all(&lines).await.context("report to Stockade")
}

async fn read_packets(
    state: &'static State,
    dns: &'static Dns,
    connections: &'static Connections,
    datagrams: &'static Datagrams,
) -> Result<()> {
    let mut buffer = vec![0; u16::MAX.into()];
    loop {
        // A flood must not starve the connections.
        tokio::task::coop::consume_budget().await;
        state.tun.readable().await?;
        let read = state
            .tun
            .try_io(|| Ok(rustix::io::read(&state.tun, &mut buffer[..])?));
        let length = match read {
            Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => continue,
            read => read.context("read the tun")?,
        };
        let Some(packet) = Packet::parse(&buffer[..length]) else {
            continue;
        };
        match packet.kind {
            Kind::Opening(_) => connections.open(packet),
            Kind::Datagram(_) if packet.to.port() == dns::PORT => dns.answer_packet(packet),
            Kind::Datagram(_) => datagrams.send(packet),
            Kind::Other => {
                let name = dns.names.borrow().behind(packet.to.ip());
                let attempt = Attempt {
                    protocol: Protocol::Other,
                    name: name.as_ref(),
                    address: Some(packet.to.ip()),
                    ..Attempt::default()
                };
                state.record(attempt, &state.decide(attempt));
                state.send(packet.refusal());
            }
        }
    }
}
