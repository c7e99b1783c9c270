//! The `linux.resources` object of `config.json`, which is also the file that `update` takes.

use std::collections::BTreeMap;

objects! {
    pub struct Resources {
        pub devices: Vec<DeviceRule>,
        pub memory: Memory,
        pub cpu: Cpu,
        pub pids: Pids,
        #[serde(rename = "blockIO")]
        pub block_io: BlockIo,
        pub hugepage_limits: Vec<HugepageLimit>,
        pub network: Network,
        pub rdma: BTreeMap<String, Rdma>,
        pub unified: BTreeMap<String, String>,
    }

    /// Later rules override earlier ones. An absent or negative number matches any.
    pub struct DeviceRule {
        pub allow: bool,
        /// `c`, `b`, or `a` (also when empty) for all.
        #[serde(rename = "type")]
        pub kind: String,
        pub major: Option<i64>,
        pub minor: Option<i64>,
        pub access: String,
    }

    pub struct Memory {
        pub limit: Option<i64>,
        pub reservation: Option<i64>,
        /// Memory and swap together.
        pub swap: Option<i64>,
        pub kernel: Option<i64>,
        #[serde(rename = "kernelTCP")]
        pub kernel_tcp: Option<i64>,
        pub swappiness: Option<u64>,
        #[serde(rename = "disableOOMKiller")]
        pub disable_oom_killer: Option<bool>,
        pub use_hierarchy: Option<bool>,
        pub check_before_update: Option<bool>,
    }

    pub struct Cpu {
        pub shares: Option<u64>,
        pub quota: Option<i64>,
        pub burst: Option<u64>,
        pub period: Option<u64>,
        pub realtime_runtime: Option<i64>,
        pub realtime_period: Option<u64>,
        pub cpus: String,
        pub mems: String,
        pub idle: Option<i64>,
    }

    pub struct Pids {
        pub limit: Option<i64>,
    }

    pub struct BlockIo {
        pub weight: Option<u16>,
        pub leaf_weight: Option<u16>,
        pub weight_device: Vec<WeightDevice>,
        pub throttle_read_bps_device: Vec<ThrottleDevice>,
        pub throttle_write_bps_device: Vec<ThrottleDevice>,
        #[serde(rename = "throttleReadIOPSDevice")]
        pub throttle_read_iops_device: Vec<ThrottleDevice>,
        #[serde(rename = "throttleWriteIOPSDevice")]
        pub throttle_write_iops_device: Vec<ThrottleDevice>,
    }

    pub struct WeightDevice {
        pub major: i64,
        pub minor: i64,
        pub weight: Option<u16>,
        pub leaf_weight: Option<u16>,
    }

    pub struct ThrottleDevice {
        pub major: i64,
        pub minor: i64,
        pub rate: u64,
    }

    pub struct HugepageLimit {
        pub page_size: String,
        pub limit: u64,
    }

    pub struct Network {
        #[serde(rename = "classID")]
        pub class_id: Option<u32>,
        pub priorities: Vec<InterfacePriority>,
    }

    pub struct InterfacePriority {
        pub name: String,
        pub priority: u32,
    }

    pub struct Rdma {
        pub hca_handles: Option<u32>,
        pub hca_objects: Option<u32>,
    }
}

impl DeviceRule {
    pub fn allowing(kind: &str, major: Option<u32>, minor: Option<u32>, access: &str) -> Self {
        Self {
            allow: true,
            kind: kind.into(),
            major: major.map(i64::from),
            minor: minor.map(i64::from),
            access: access.into(),
        }
    }
}

impl Resources {
    /// The limits that are really asked for, without the device rules. Engines send zero for
    /// "unset" in `create` and for "unchanged" in `update`.
    pub fn limits(&self) -> Self {
        let mut limits = Self::default();
        limits.merge(self);
        limits
    }

    /// Takes over each limit that `changes` sets. Device rules never change.
    pub fn merge(&mut self, changes: &Self) {
        self.memory.merge(&changes.memory);
        self.cpu.merge(&changes.cpu);
        take_nonzero(&mut self.pids.limit, changes.pids.limit);
        self.block_io.merge(&changes.block_io);
        let size = |it: &HugepageLimit| it.page_size.clone();
        take_each(&mut self.hugepage_limits, &changes.hugepage_limits, size);
        take_nonzero(&mut self.network.class_id, changes.network.class_id);
        let changed = &changes.network.priorities;
        take_each(&mut self.network.priorities, changed, |it| it.name.clone());
        self.rdma.extend(changes.rdma.clone());
        self.unified.extend(changes.unified.clone());
    }
}

impl Memory {
    fn merge(&mut self, changes: &Self) {
        // Lifting the limit on memory lifts the one on memory and swap with it.
        if changes.limit == Some(-1) {
            self.swap = None;
        }
        take_nonzero(&mut self.limit, changes.limit);
        take_nonzero(&mut self.reservation, changes.reservation);
        take_nonzero(&mut self.swap, changes.swap);
        take_nonzero(&mut self.kernel, changes.kernel);
        take_nonzero(&mut self.kernel_tcp, changes.kernel_tcp);
        take_nonzero(&mut self.disable_oom_killer, changes.disable_oom_killer);
        take_nonzero(&mut self.check_before_update, changes.check_before_update);
        // Zero is a real swappiness, so engines send an unsigned -1 for "unset".
        let swappiness = changes.swappiness.filter(|it| *it != u64::MAX);
        self.swappiness = swappiness.or(self.swappiness);
    }
}

impl Cpu {
    /// What the kernel uses where no period is given, in microseconds.
    pub const DEFAULT_PERIOD: u64 = 100_000;

    pub fn period(&self) -> u64 {
        let given = self.period.filter(|&period| period > 0);
        given.unwrap_or(Self::DEFAULT_PERIOD)
    }

    /// The quota, in CPUs.
    pub fn cpus(&self) -> Option<f64> {
        Some(self.quota.filter(|&quota| quota > 0)? as f64 / self.period() as f64)
    }

    fn merge(&mut self, changes: &Self) {
        take_nonzero(&mut self.shares, changes.shares);
        take_nonzero(&mut self.quota, changes.quota);
        take_nonzero(&mut self.period, changes.period);
        take_nonzero(&mut self.realtime_runtime, changes.realtime_runtime);
        take_nonzero(&mut self.realtime_period, changes.realtime_period);
        self.burst = changes.burst.or(self.burst);
        self.idle = changes.idle.or(self.idle);
        if !changes.cpus.is_empty() {
            self.cpus.clone_from(&changes.cpus);
        }
        if !changes.mems.is_empty() {
            self.mems.clone_from(&changes.mems);
        }
    }
}

impl BlockIo {
    /// Bytes read, bytes written, reads and writes, each per second.
    pub fn throttles(&self) -> [&Vec<ThrottleDevice>; 4] {
        [
            &self.throttle_read_bps_device,
            &self.throttle_write_bps_device,
            &self.throttle_read_iops_device,
            &self.throttle_write_iops_device,
        ]
    }

    fn merge(&mut self, changes: &Self) {
        take_nonzero(&mut self.weight, changes.weight);
        take_nonzero(&mut self.leaf_weight, changes.leaf_weight);
        let numbers = |it: &WeightDevice| (it.major, it.minor);
        take_each(&mut self.weight_device, &changes.weight_device, numbers);
        for device in &mut self.weight_device {
            device.weight.take_if(|it| *it == 0);
            device.leaf_weight.take_if(|it| *it == 0);
        }
        let throttles = [
            &mut self.throttle_read_bps_device,
            &mut self.throttle_write_bps_device,
            &mut self.throttle_read_iops_device,
            &mut self.throttle_write_iops_device,
        ];
        for (devices, changed) in throttles.into_iter().zip(changes.throttles()) {
            take_each(devices, changed, |it| (it.major, it.minor));
        }
    }
}

fn take_nonzero<T: Copy + Default + PartialEq>(value: &mut Option<T>, change: Option<T>) {
    *value = change.filter(|it| *it != T::default()).or(*value);
}

/// Replaces the entries that have the same key, and adds the others.
fn take_each<T: Clone, K: PartialEq>(list: &mut Vec<T>, changes: &[T], key: impl Fn(&T) -> K) {
    for change in changes {
        list.retain(|entry| key(entry) != key(change));
        list.push(change.clone());
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn an_update_changes_only_the_limits_that_it_sets() {
        let resources = |memory: i64, quota: i64, allow: bool| -> Resources {
            let value = json!({"memory": {"limit": memory}, "cpu": {"quota": quota}, "devices": [{"allow": allow}]});
            from_value(value).unwrap()
        };
        let mut stored = resources(4096, 1000, false);
        stored.merge(&resources(0, 2000, true));
        assert_eq!(stored, resources(4096, 2000, false));
    }
}
