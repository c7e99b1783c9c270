//! A cgroup's statistics, in the shape of the data of `runc events --stats`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use cgroups_rs::fs::MaxValue;
use cgroups_rs::fs::blkio::{BlkIoController, IoService, IoStat};
use cgroups_rs::fs::cpu::CpuController;
use cgroups_rs::fs::cpuacct::CpuAcctController;
use cgroups_rs::fs::cpuset::CpuSetController;
use cgroups_rs::fs::hugetlb::HugeTlbController;
use cgroups_rs::fs::memory::MemController;
use cgroups_rs::fs::pid::PidController;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{Cgroup, Hierarchy, files};
use base::error::{Context, Result};

/// A controller that the container lacks gives an empty object.
#[derive(Debug, Serialize, Deserialize)]
pub struct Stats {
    cpu: Value,
    cpuset: Value,
    memory: Value,
    pids: Value,
    blkio: Value,
    hugetlb: Value,
}

impl Stats {
    pub fn cpu_time(&self) -> Option<std::time::Duration> {
        self.cpu["usage"]["total"]
            .as_u64()
            .map(std::time::Duration::from_nanos)
    }

    /// For a guest, whose processes the host's cgroup does not count.
    pub fn set_pids(&mut self, current: usize, limit: Option<i64>) {
        self.pids = json!({"current": current, "limit": limit});
    }
}

impl Cgroup {
    pub fn stats(&self) -> Result<Stats> {
        let primary = self.primary().context("the container has no cgroup")?;
        // The crate reads a missing file as zero.
        files::open_folder(&primary.path)?;
        let section = |controller, read: &dyn Fn(&Hierarchy) -> Value| {
            self.tree_of(controller).map_or(json!({}), read)
        };
        let mut stats = Stats {
            cpu: section("cpu", &|it| cpu(it, self.v1("cpuacct"))),
            cpuset: section("cpuset", &cpuset),
            memory: section("memory", &memory),
            pids: section("pids", &pids),
            blkio: section("blkio", &block_io),
            hugetlb: section("hugetlb", &huge_pages),
        };
        for (section, file) in [
            (&mut stats.cpu, "cpu.pressure"),
            (&mut stats.memory, "memory.pressure"),
            (&mut stats.blkio, "io.pressure"),
        ] {
            if let Some(Ok(text)) = self.pure_v2().map(|it| files::try_read(&it.path, file)) {
                section["psi"] = pressure(&text);
            }
        }
        Ok(stats)
    }
}

fn open<T>(hierarchy: &Hierarchy, new: fn(PathBuf, PathBuf, bool) -> T) -> T {
    new(hierarchy.path.clone(), hierarchy.root(), hierarchy.v2)
}

/// Times are in nanoseconds.
fn cpu(hierarchy: &Hierarchy, accounting: Option<&Hierarchy>) -> Value {
    let stat = open(hierarchy, CpuController::new).cpu().stat;
    let field = |key| files::field(&stat, key).unwrap_or(0);
    let usage = match accounting {
        Some(it) => {
            let usage = CpuAcctController::new(it.path.clone(), it.root()).cpuacct();
            let each =
                |text: &str| Vec::<u64>::from_iter(text.split_whitespace().flat_map(str::parse));
            json!({
                "total": usage.usage, "kernel": usage.usage_sys, "user": usage.usage_user,
                "percpu": each(&usage.usage_percpu),
                "percpu_kernel": each(&usage.usage_percpu_sys),
                "percpu_user": each(&usage.usage_percpu_user),
            })
        }
        None => json!({
            "total": field("usage_usec") * 1000,
            "kernel": field("system_usec") * 1000,
            "user": field("user_usec") * 1000,
        }),
    };
    let throttled = hierarchy.pick(field("throttled_time"), field("throttled_usec") * 1000);
    json!({
        "usage": usage,
        "throttling": {
            "periods": field("nr_periods"),
            "throttledPeriods": field("nr_throttled"),
            "throttledTime": throttled,
        },
    })
}

fn cpuset(hierarchy: &Hierarchy) -> Value {
    let set = open(hierarchy, CpuSetController::new).cpuset();
    let each = |ranges: &[(u64, u64)]| Vec::from_iter(ranges.iter().flat_map(|it| it.0..=it.1));
    json!({
        "cpus": each(&set.cpus),
        "mems": each(&set.mems),
        "cpu_exclusive": u8::from(set.cpu_exclusive),
        "mem_exclusive": u8::from(set.mem_exclusive),
        "mem_hardwall": u8::from(set.mem_hardwall),
        "memory_migrate": u8::from(set.memory_migrate),
        "memory_spread_page": u8::from(set.memory_spread_page),
        "memory_spread_slab": u8::from(set.memory_spread_slab),
        "memory_pressure": set.memory_pressure,
        "sched_load_balance": u8::from(set.sched_load_balance),
        "sched_relax_domain_level":
            files::number(&hierarchy.path, "cpuset.sched_relax_domain_level").unwrap_or(0),
    })
}

fn memory(hierarchy: &Hierarchy) -> Value {
    // The crate's counters share their fields and no trait. No limit, -1, is shown as the most.
    macro_rules! entry {
        ($counter:expr) => {{
            let it = &$counter;
            json!({
                "limit": it.limit_in_bytes as u64, "usage": it.usage_in_bytes,
                "max": it.max_usage_in_bytes, "failcnt": it.fail_cnt,
            })
        }};
    }
    let controller = open(hierarchy, MemController::new);
    let memory = controller.memory_stat();
    let raw: BTreeMap<_, _> = memory.stat.raw.iter().collect();
    let mut stats = json!({"usage": entry!(memory), "raw": raw});
    let mut swap = controller.memswap();
    if hierarchy.v2 {
        // As on v1, the figures for swap include memory.
        let limit = files::number::<i64>(&hierarchy.path, "memory.swap.max");
        let limit = limit.filter(|_| memory.limit_in_bytes >= 0);
        swap.limit_in_bytes = limit.map_or(-1, |it| it.saturating_add(memory.limit_in_bytes));
        swap.usage_in_bytes += memory.usage_in_bytes;
        swap.max_usage_in_bytes = 0;
        let failures = files::read_field(&hierarchy.path, "memory.events", "max");
        stats["usage"]["failcnt"] = failures.unwrap_or(0).into();
        stats["cache"] = memory.stat.raw.get("file").copied().unwrap_or(0).into();
    } else {
        stats["cache"] = memory.stat.cache.into();
        stats["kernel"] = entry!(controller.kmem_stat());
        stats["kernelTCP"] = entry!(controller.kmem_tcp_stat());
    }
    stats["swap"] = entry!(swap);
    stats
}

fn pids(hierarchy: &Hierarchy) -> Value {
    let controller = open(hierarchy, PidController::new);
    let mut stats = json!({});
    if let Ok(current) = controller.get_pid_current() {
        stats["current"] = current.into();
    }
    if let Ok(MaxValue::Value(limit)) = controller.get_pid_max() {
        stats["limit"] = limit.into();
    }
    stats
}

fn block_io(hierarchy: &Hierarchy) -> Value {
    let io = open(hierarchy, BlkIoController::new).blkio();
    let entries = |v1: &[IoService], of_v2: fn(&IoStat) -> [u64; 2]| {
        let of_v1 = |it: &IoService| (it.major, it.minor, [it.read, it.write]);
        let v2 = io.io_stat.iter().map(|it| (it.major, it.minor, of_v2(it)));
        let mut entries = Vec::new();
        for (major, minor, values) in v1.iter().map(of_v1).chain(v2) {
            for (op, value) in ["Read", "Write"].into_iter().zip(values) {
                entries.push(json!({"major": major, "minor": minor, "op": op, "value": value}));
            }
        }
        entries
    };
    json!({
        "ioServiceBytesRecursive":
            entries(&io.throttle.io_service_bytes_recursive, |it| [it.rbytes, it.wbytes]),
        "ioServicedRecursive": entries(&io.throttle.io_serviced_recursive, |it| [it.rios, it.wios]),
    })
}

fn huge_pages(hierarchy: &Hierarchy) -> Value {
    let controller = open(hierarchy, HugeTlbController::new);
    let of_size = |size: String| {
        let stats = json!({
            "usage": controller.usage_in_bytes(&size).ok()?,
            "max": controller.max_usage_in_bytes(&size).unwrap_or(0),
            "failcnt": controller.failcnt(&size).unwrap_or(0),
        });
        Some((size, stats))
    };
    let sizes = controller.get_sizes();
    Value::Object(sizes.into_iter().filter_map(of_size).collect())
}

/// Parses lines such as `some avg10=0.00 avg60=0.00 avg300=0.00 total=0`.
fn pressure(text: &str) -> Value {
    let figure = |pair: &str| {
        let (key, value) = pair.split_once('=')?;
        Some((key.to_owned(), Value::Number(value.parse().ok()?)))
    };
    let line = |line: &str| {
        let (kind, figures) = line.split_once(' ')?;
        let figures: Map<_, _> = figures.split(' ').filter_map(figure).collect();
        Some((kind.to_owned(), figures.into()))
    };
    Value::Object(text.lines().filter_map(line).collect())
}
