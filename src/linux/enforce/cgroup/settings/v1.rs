//! The files of the v1 controllers.

use super::{History, IfMissing, Writes, files, swap_limit};
use base::error::{Result, bail};
use base::log;
use bundle::Resources;

pub fn memory(writes: &mut Writes, resources: &Resources) -> Result<()> {
    let memory = &resources.memory;
    let (swap, if_missing) = swap_limit(memory)?;
    // After each write, the limit on memory must not exceed the one on memory and swap.
    let in_use = writes.history == History::InUse;
    let current = || files::number::<i64>(writes.folder, "memory.limit_in_bytes");
    let swap_first = in_use && (swap == Some(-1) || swap > current());
    let limit_if = |is_now: bool| memory.limit.filter(|_| is_now);
    writes.set("memory.limit_in_bytes", limit_if(!swap_first));
    writes.set_or("memory.memsw.limit_in_bytes", swap, if_missing);
    writes.set("memory.limit_in_bytes", limit_if(swap_first));

    writes.set("memory.soft_limit_in_bytes", memory.reservation);
    writes.set("memory.kmem.tcp.limit_in_bytes", memory.kernel_tcp);
    writes.set("memory.swappiness", memory.swappiness);
    let disable_killer = memory.disable_oom_killer.map(u8::from);
    writes.set("memory.oom_control", disable_killer);
    if memory.kernel > Some(0) {
        log::warn("memory.kernel has no effect: Linux counts it in the memory limit");
    }
    Ok(())
}

pub fn cpu(writes: &mut Writes, resources: &Resources) -> Result<()> {
    let cpu = &resources.cpu;
    // The kernel would clamp the value without a word.
    if let Some(shares) = cpu.shares.filter(|it| !(2..=262_144).contains(it)) {
        bail!("cpu.shares is {shares}, and must be between 2 and 262144");
    }
    writes.set_cpu_weight("cpu.shares", cpu.shares, cpu.idle);

    // After each write, the burst must fit in the quota, and quota over period in the parent's.
    let in_use = writes.history == History::InUse;
    let quota_first = in_use && cpu.period < files::number(writes.folder, "cpu.cfs_period_us");
    writes.set_optional("cpu.cfs_burst_us", cpu.burst.filter(|_| in_use).map(|_| 0));
    writes.set("cpu.cfs_quota_us", cpu.quota.filter(|_| quota_first));
    writes.set("cpu.cfs_period_us", cpu.period);
    writes.set("cpu.cfs_quota_us", cpu.quota.filter(|_| !quota_first));
    writes.set_optional("cpu.cfs_burst_us", cpu.burst);

    let runtime_first =
        in_use && cpu.realtime_period < files::number(writes.folder, "cpu.rt_period_us");
    let runtime_if = |is_now: bool| cpu.realtime_runtime.filter(|_| is_now);
    writes.set("cpu.rt_runtime_us", runtime_if(runtime_first));
    writes.set("cpu.rt_period_us", cpu.realtime_period);
    writes.set("cpu.rt_runtime_us", runtime_if(!runtime_first));
    Ok(())
}

pub fn block_io(writes: &mut Writes, resources: &Resources) -> Result<()> {
    let io = &resources.block_io;
    // The weights belong to the I/O scheduler: BFQ, or CFQ on kernels that still have it.
    if let Some(weight) = io.weight {
        let cfq = IfMissing::Write("blkio.weight", weight.to_string());
        writes.set_or("blkio.bfq.weight", Some(weight), cfq);
    }
    writes.set("blkio.leaf_weight", io.leaf_weight);
    for device in &io.weight_device {
        let line = |weight: u16| format!("{}:{} {weight}", device.major, device.minor);
        if let Some(line) = device.weight.map(line) {
            let cfq = IfMissing::Write("blkio.weight_device", line.clone());
            writes.set_or("blkio.bfq.weight_device", Some(line), cfq);
        }
        writes.set("blkio.leaf_weight_device", device.leaf_weight.map(line));
    }
    let names = ["read_bps", "write_bps", "read_iops", "write_iops"];
    for (name, devices) in names.into_iter().zip(io.throttles()) {
        for device in devices {
            let line = format!("{}:{} {}", device.major, device.minor, device.rate);
            writes.set(format!("blkio.throttle.{name}_device"), Some(line));
        }
    }
    Ok(())
}

pub fn network_class(writes: &mut Writes, resources: &Resources) -> Result<()> {
    writes.set("net_cls.classid", resources.network.class_id);
    Ok(())
}

pub fn network_priorities(writes: &mut Writes, resources: &Resources) -> Result<()> {
    for interface in &resources.network.priorities {
        let line = format!("{} {}", interface.name, interface.priority);
        writes.set("net_prio.ifpriomap", Some(line));
    }
    Ok(())
}
