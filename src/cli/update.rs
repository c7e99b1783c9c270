//! `stockade update`.

use std::path::PathBuf;

use super::Global;
use base::error::{Context, Result};
use base::{log, units};
use bundle::{IntelRdt, Resources};
use runtime::container;

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct Args {
    /// Read the limits as JSON from this file, or from standard input for "-"
    #[arg(short, long, value_name = "FILE")]
    resources: Option<PathBuf>,
    /// The memory limit, or -1 for none
    #[arg(long, value_name = "SIZE", value_parser = limit)]
    memory: Option<i64>,
    /// The soft memory limit
    #[arg(long, value_name = "SIZE", value_parser = limit)]
    memory_reservation: Option<i64>,
    /// The limit on memory and swap together, or -1 for none
    #[arg(long, value_name = "SIZE", value_parser = limit)]
    memory_swap: Option<i64>,
    /// The most processes and threads, or -1 for any number
    #[arg(long, value_name = "N")]
    pids_limit: Option<i64>,
    /// The CPU time in each period, in microseconds, or -1 for no limit
    #[arg(long, value_name = "N")]
    cpu_quota: Option<i64>,
    /// The period of the quota, in microseconds
    #[arg(long, value_name = "N")]
    cpu_period: Option<u64>,
    /// How much unused quota may be saved up, in microseconds
    #[arg(long, value_name = "N")]
    cpu_burst: Option<u64>,
    /// The weight against other containers' CPU use
    #[arg(long, value_name = "N")]
    cpu_share: Option<u64>,
    /// 1 to run only when the CPU is otherwise idle
    #[arg(long, value_name = "N")]
    cpu_idle: Option<i64>,
    /// The real-time CPU time in each period, in microseconds
    #[arg(long, value_name = "N")]
    cpu_rt_runtime: Option<i64>,
    /// The real-time period, in microseconds
    #[arg(long, value_name = "N")]
    cpu_rt_period: Option<u64>,
    /// The CPUs to run on
    #[arg(long, value_name = "LIST")]
    cpuset_cpus: Option<String>,
    /// The memory nodes to use
    #[arg(long, value_name = "LIST")]
    cpuset_mems: Option<String>,
    /// The weight against other containers' block I/O, from 10 to 1000
    #[arg(long, value_name = "N")]
    blkio_weight: Option<u16>,
    /// The Intel RDT schema for the L3 cache
    #[arg(long, value_name = "SCHEMA")]
    l3_cache_schema: Option<String>,
    /// The Intel RDT schema for memory bandwidth
    #[arg(long, value_name = "SCHEMA")]
    mem_bw_schema: Option<String>,
    #[arg(long, alias = "kernel-memory-tcp", hide = true)]
    kernel_memory: Option<String>,
    /// The container's id
    id: String,
}

fn limit(text: &str) -> Result<i64> {
    match text {
        "-1" => Ok(-1),
        _ => units::size(text).map(|bytes| bytes as i64),
    }
}

pub fn run(args: Args, global: &Global) -> Result<u8> {
    let store = global.store()?;
    if let Some(earlier) = super::earlier_release(&store.get(&args.id)?)? {
        return earlier.take_over();
    }
    if args.kernel_memory.is_some() {
        log::warn("limits on kernel memory are obsolete, and are ignored");
    }
    // As in runc, a file replaces the options.
    let changes = match &args.resources {
        Some(path) if path.as_os_str() == "-" => {
            Resources::read(std::io::stdin()).context("standard input")?
        }
        Some(path) => base::fd::open_input(path, base::fd::Links::Roots)
            .and_then(Resources::read)
            .with_context(|| path.display())?,
        None => args.changes(),
    };
    let rdt = (args.l3_cache_schema.is_some() || args.mem_bw_schema.is_some()).then(|| IntelRdt {
        l3_cache_schema: args.l3_cache_schema.unwrap_or_default(),
        mem_bw_schema: args.mem_bw_schema.unwrap_or_default(),
        ..IntelRdt::default()
    });
    container::update(&store, &args.id, changes, rdt).map(|()| 0)
}

impl Args {
    fn changes(&self) -> Resources {
        let mut changes = Resources::default();
        let (memory, cpu) = (&mut changes.memory, &mut changes.cpu);
        memory.limit = self.memory;
        memory.reservation = self.memory_reservation;
        memory.swap = self.memory_swap;
        (cpu.quota, cpu.period, cpu.burst) = (self.cpu_quota, self.cpu_period, self.cpu_burst);
        (cpu.shares, cpu.idle) = (self.cpu_share, self.cpu_idle);
        (cpu.realtime_runtime, cpu.realtime_period) = (self.cpu_rt_runtime, self.cpu_rt_period);
        cpu.cpus = self.cpuset_cpus.clone().unwrap_or_default();
        cpu.mems = self.cpuset_mems.clone().unwrap_or_default();
        changes.pids.limit = self.pids_limit;
        changes.block_io.weight = self.blkio_weight;
        changes
    }
}
