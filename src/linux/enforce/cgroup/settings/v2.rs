//! The files of the v2 controllers. A bundle speaks in v1's units, which are converted here.

use std::num::NonZero;

use super::{History, IfMissing, Writes, files, or_max, swap_limit};
use base::error::{Context, Result, bail, ensure};
use base::log;
use bundle::{Cpu, Resources};

/// These act on processes and limit nothing. The first two would pull in any process of the host.
const NOT_LIMITS: [&str; 4] = [
    "cgroup.procs",
    "cgroup.threads",
    "cgroup.kill",
    "cgroup.freeze",
];

pub fn memory(writes: &mut Writes, resources: &Resources) -> Result<()> {
    let memory = &resources.memory;
    if let (Some(true), Some(limit @ 1..)) = (memory.check_before_update, memory.limit) {
        let usage = files::number(writes.folder, "memory.current").unwrap_or(0);
        let fits = limit > usage;
        ensure!(fits, "rejecting memory limit {limit} <= usage {usage}");
    }
    // A bundle limits memory and swap together, and v2 limits swap alone.
    let (together, if_missing) = swap_limit(memory)?;
    let swap = match together {
        Some(together @ 0..) => {
            let current = || files::number(writes.folder, "memory.max");
            let limit = memory.limit.or_else(current);
            let limit = limit.context("a swap limit needs a memory limit")?;
            ensure!(
                together >= limit,
                "the memory+swap limit {together} is below the memory limit {limit}"
            );
            Some(together - limit)
        }
        unlimited_or_unset => unlimited_or_unset,
    };
    writes.set_or("memory.swap.max", swap.map(or_max), if_missing);
    writes.set("memory.max", memory.limit.map(or_max));
    writes.set("memory.low", memory.reservation.map(or_max));
    // Engines send these to any host, and the container stays within its limit without them.
    for (name, set) in [
        ("kernel", memory.kernel > Some(0)),
        ("kernelTCP", memory.kernel_tcp > Some(0)),
        ("swappiness", memory.swappiness.is_some()),
        ("disableOOMKiller", memory.disable_oom_killer.is_some()),
    ] {
        if set {
            log::warn(format_args!("memory.{name} has no effect on cgroup v2"));
        }
    }
    Ok(())
}

pub fn cpu(writes: &mut Writes, resources: &Resources) -> Result<()> {
    let cpu = &resources.cpu;
    let has_realtime = cpu.realtime_runtime.is_some() || cpu.realtime_period.is_some();
    ensure!(!has_realtime, "cgroup v2 has no real-time CPU limits");
    writes.set_cpu_weight("cpu.weight", cpu.shares.map(weight_of_shares), cpu.idle);
    let in_use = writes.history == History::InUse;
    if cpu.quota.is_some() || cpu.period.is_some() {
        // One file holds both, and the one that isn't given keeps its value.
        let current = in_use.then(|| files::read(writes.folder, "cpu.max"));
        let current = current.transpose()?.unwrap_or_default();
        let default = Cpu::DEFAULT_PERIOD.to_string();
        let (quota, period) = current.split_once(' ').unwrap_or(("max", &default));
        let quota = cpu.quota.map_or(quota.into(), or_max);
        let period = cpu.period.map_or(period.into(), |it| it.to_string());
        // After each write, the burst must fit in the quota.
        writes.set_optional("cpu.max.burst", cpu.burst.filter(|_| in_use).map(|_| 0));
        writes.set("cpu.max", Some(format!("{quota} {period}")));
    }
    writes.set_optional("cpu.max.burst", cpu.burst);
    Ok(())
}

/// The curve that runc and crun use. It is quadratic between the logarithms, and maps v1's least,
/// default and greatest shares (2, 1024, 262144) to v2's weights (1, 100, 10000).
fn weight_of_shares(shares: u64) -> u64 {
    let log = (shares.clamp(2, 262_144) as f64).log2();
    let exponent = (log - 1.0) * (log + 126.0) / 612.0;
    10_f64.powf(exponent).ceil() as u64
}

pub fn block_io(writes: &mut Writes, resources: &Resources) -> Result<()> {
    let io = &resources.block_io;
    let devices = io.weight_device.iter();
    let has_leaf = io.leaf_weight.is_some() || devices.clone().any(|it| it.leaf_weight.is_some());
    ensure!(!has_leaf, "cgroup v2 has no leaf weights for block I/O");
    let weights = devices.map(|it| (format!("{}:{} ", it.major, it.minor), it.weight));
    for (device, weight) in [(String::new(), io.weight)].into_iter().chain(weights) {
        let Some(weight) = weight else { continue };
        // BFQ keeps v1's range of 10 to 1000. The cost model's is 1 to 10000.
        let scaled = 1 + u32::from(weight).saturating_sub(10) * 9999 / 990;
        let cost_model = IfMissing::Write("io.weight", format!("{device}{scaled}"));
        let line = format!("{device}{weight}");
        writes.set_or("io.bfq.weight", Some(line), cost_model);
    }
    let keys = ["rbps", "wbps", "riops", "wiops"];
    for (key, devices) in keys.into_iter().zip(io.throttles()) {
        for device in devices {
            let rate = NonZero::new(device.rate).map_or("max".into(), |it| it.to_string());
            let line = format!("{}:{} {key}={rate}", device.major, device.minor);
            writes.set("io.max", Some(line));
        }
    }
    Ok(())
}

pub fn network(_: &mut Writes, _: &Resources) -> Result<()> {
    bail!("linux.resources.network needs the net_cls and net_prio controllers of cgroup v1")
}

pub fn unified(writes: &mut Writes, resources: &Resources) -> Result<()> {
    for (key, value) in &resources.unified {
        let named = key.find('.') > Some(0);
        ensure!(
            named && !key.contains(['/', '\0']),
            "unified resource {key:?} must be a file name in the form CONTROLLER.PARAMETER"
        );
        let is_limit = !NOT_LIMITS.contains(&key.as_str());
        ensure!(is_limit, "unified resource {key:?} is not a limit");
        // The kernel reads one line from each write, and never sees an empty write.
        let lines = Some(value.trim()).filter(|it| !it.is_empty());
        for line in lines.unwrap_or("\n").split_inclusive('\n') {
            writes.set(key, Some(line));
        }
    }
    Ok(())
}
