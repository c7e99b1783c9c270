//! How large a VM is, and how a container's limits are divided between guest and host.
//!
//! The guest's cgroup holds the workload to its limits. The host's holds the whole VM to those
//! limits plus its overhead, whatever becomes of the guest's kernel.

use nix::unistd::{SysconfVar, sysconf};

use super::image;
use crate::backend::guest::MEMORY_OF_MONITORS;
use crate::store::Record;
use base::error::{Context, Result};
use base::input::MIB;
use bundle::{Cpu, DeviceRule, Memory, Resources};
use policy::Accelerator;

/// The guest's kernel, init and their buffers.
const GUEST_OVERHEAD: u64 = 96 * MIB;
/// QEMU, virtiofsd, the relay and the monitors.
const HOST_OVERHEAD: u64 = 160 * MIB;
/// The threads of QEMU and virtiofsd. An exec's monitor is counted like the process in the guest.
const HOST_TASKS: i64 = 128;
/// The share of a CPU that devices and the guest's kernel get on top of the workload's quota.
const HOST_CPU: f64 = 0.25;
/// The most that the machine type takes.
const MAX_CPUS: usize = 255;

#[derive(Clone, Copy, Debug)]
pub struct Size {
    /// What the workloads may use, in bytes.
    pub memory: u64,
    pub initramfs: u64,
    pub cpus: usize,
}

impl Size {
    pub fn of(record: &Record) -> Result<Self> {
        let limits = record.spec().linux.resources.limits();
        let memory = limits.memory.limit.and_then(|it| u64::try_from(it).ok());
        let online = sysconf(SysconfVar::_NPROCESSORS_ONLN)?.unwrap_or(1) as usize;
        let settings = &record.decision().microvm;
        Ok(Self {
            memory: memory.context("a microVM needs a memory limit")?,
            initramfs: image::resident_bytes(&settings.image)?,
            cpus: cpus(limits.cpu.cpus(), online, settings.accelerator),
        })
    }

    /// The kernel spends about a fortieth of all memory on describing and mapping it.
    pub fn ram(self) -> u64 {
        let overhead = self.memory / 32 + self.initramfs + GUEST_OVERHEAD;
        let bytes = self.memory.saturating_add(overhead);
        bytes.min(i64::MAX as u64 / 2).next_multiple_of(2 * MIB)
    }
}

fn cpus(quota: Option<f64>, online: usize, accelerator: Accelerator) -> usize {
    let wanted = quota.map_or(online, |it| it.ceil() as usize);
    match accelerator {
        Accelerator::Kvm => wanted.min(online).clamp(1, MAX_CPUS),
        // With a thread for each, one emulated CPU can run code that another has just patched, and the kernel panics.
        Accelerator::Tcg => 1,
    }
}

/// The `unified` keys that are about the workload rather than about the host's devices.
fn is_guests(key: &str) -> bool {
    matches!(key.split_once('.'), Some(("memory" | "pids" | "cpu", _)))
}

/// The guest's part of some limits, or of a change to them. It has no swap and no disks.
pub fn for_guest(resources: &Resources) -> Resources {
    let mut limits = resources.limits();
    limits.unified.retain(|key, _| is_guests(key));
    let Resources { memory, cpu, .. } = limits;
    Resources {
        devices: resources.devices.clone(),
        memory: Memory {
            limit: memory.limit,
            swap: memory.limit,
            reservation: memory.reservation,
            ..Memory::default()
        },
        cpu: Cpu {
            shares: cpu.shares,
            quota: cpu.quota,
            period: cpu.period,
            burst: cpu.burst,
            idle: cpu.idle,
            ..Cpu::default()
        },
        pids: limits.pids,
        unified: limits.unified,
        ..Resources::default()
    }
}

/// The host's part of some limits, or of a change to them. Memory is left out: the VM keeps the
/// size that it was booted with.
pub fn for_host(record: &Record, resources: &Resources) -> Resources {
    let mut host = resources.limits();
    host.unified.retain(|key, _| !is_guests(key));
    host.memory = Memory::default();
    host.pids.limit = host.pids.limit.map(|it| it.saturating_add(HOST_TASKS));
    let mut cpu = host.cpu.clone();
    cpu.period = cpu.period.or(record.spec().linux.resources.cpu.period);
    if let Some(cpus) = cpu.cpus() {
        // cgroup v1 rejects a quota above the parent's.
        let most = record.cgroup.parent_cpu_limit().unwrap_or(f64::MAX);
        host.cpu.quota = Some(((cpus + HOST_CPU).min(most) * cpu.period() as f64) as i64);
    }
    host
}

/// The host's memory limit for a container that has a VM of this size, or is in another's.
pub fn host_memory(vm: Option<Size>) -> u64 {
    vm.map_or(MEMORY_OF_MONITORS, |size| size.ram() + HOST_OVERHEAD)
}

/// The host's cgroup at creation. `planned` has the container's limits and device rules.
pub fn host_cgroup(record: &Record, planned: &Resources, vm: Option<Size>) -> Resources {
    let bytes = Some(host_memory(vm) as i64);
    // /dev/net/tun and /dev/kvm.
    let device = |minor| DeviceRule::allowing("c", Some(10), Some(minor), "rw");
    let for_vm = [200, 232].map(device).into_iter().filter(|_| vm.is_some());
    Resources {
        devices: planned.devices.iter().cloned().chain(for_vm).collect(),
        memory: Memory {
            limit: bytes,
            swap: bytes,
            ..Memory::default()
        },
        ..for_host(record, planned)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_vm_has_its_quota_rounded_up_and_no_more_cpus_than_the_host() {
        for (quota, online, expected) in [
            (Some(0.9), 8, 1),
            (Some(2.1), 8, 3),
            (Some(16.0), 8, 8),
            (None, 8, 8),
            (None, 512, 255),
        ] {
            assert_eq!(cpus(quota, online, Accelerator::Kvm), expected);
            assert_eq!(cpus(quota, online, Accelerator::Tcg), 1);
        }
    }
}
