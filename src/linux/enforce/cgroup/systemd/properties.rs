//! Says in systemd's terms what is written to the cgroup's files.

use std::collections::BTreeMap;

use nix::unistd::Pid;
use zbus::zvariant::Value;

use super::{DevicePolicy, Property, Setting};
use crate::enforce::cgroup::{devices::Exception, files};
use base::error::{Context, Result, ensure};
use bundle::Cpu;

/// Files that hold one number, and the property that systemd writes them from.
const NUMBERS: [(&str, &str); 10] = [
    ("pids.max", "TasksMax"),
    ("memory.min", "MemoryMin"),
    ("memory.low", "MemoryLow"),
    ("memory.high", "MemoryHigh"),
    ("memory.max", "MemoryMax"),
    ("memory.swap.max", "MemorySwapMax"),
    ("memory.limit_in_bytes", "MemoryLimit"),
    ("cpu.weight", "CPUWeight"),
    ("cpu.shares", "CPUShares"),
    ("blkio.bfq.weight", "BlockIOWeight"),
];

const IO_LIMITS: [(&str, &str); 4] = [
    ("rbps", "IOReadBandwidthMax"),
    ("wbps", "IOWriteBandwidthMax"),
    ("riops", "IOReadIOPSMax"),
    ("wiops", "IOWriteIOPSMax"),
];

const INFINITY: u64 = u64::MAX;
/// The most CPUs that Linux can be built for.
const MOST_CPUS: usize = 8192;

fn property(name: &str, value: impl Into<Value<'static>>) -> Property {
    (name.to_owned(), value.into())
}

pub fn of_scope(slice: &str, pid: Pid, v2: bool) -> Vec<Property> {
    let io = if v2 { "IO" } else { "BlockIO" };
    vec![
        property("Description", "Stockade container"),
        property("Slice", slice.to_owned()),
        property("PIDs", vec![pid.as_raw().unsigned_abs()]),
        property("Delegate", true),
        property("DefaultDependencies", false),
        property("CPUAccounting", true),
        property("MemoryAccounting", true),
        property("TasksAccounting", true),
        property(&format!("{io}Accounting"), true),
    ]
}

pub fn of_limits(settings: &[Setting]) -> Result<Vec<Property>> {
    let current_period = |it: &Setting| files::number(it.folder, "cpu.cfs_period_us");
    let v1_period = || {
        let given = settings.iter().find(|it| it.file == "cpu.cfs_period_us");
        let given = given.and_then(|it| number(&it.value));
        given.or_else(|| settings.iter().find_map(current_period))
    };
    let mut properties = Vec::new();
    for setting in settings {
        let (file, value) = (&setting.file, setting.value.trim());
        let translated = of_file(file, value, v1_period);
        properties
            .extend(translated.with_context(|| format!("invalid value {value:?} for {file}"))?);
    }
    Ok(properties)
}

pub fn is_idle(it: &Property) -> bool {
    *it == idle()
}

/// systemd spells it as a weight of zero.
fn idle() -> Property {
    property("CPUWeight", 0_u64)
}

/// `None` if the value can't be read. A file that systemd doesn't manage gives no property.
fn of_file(file: &str, value: &str, v1_period: impl Fn() -> Option<u64>) -> Option<Vec<Property>> {
    if let Some((_, name)) = NUMBERS.iter().find(|(it, _)| *it == file) {
        return Some(vec![property(name, number(value)?)]);
    }
    Some(match file {
        "cpu.max" => match value.split_once(' ') {
            Some((quota, period)) => cpu_quota(quota, Some(number(period)?))?,
            None => cpu_quota(value, None)?,
        },
        "cpu.cfs_quota_us" => cpu_quota(value, v1_period())?,
        "cpu.cfs_period_us" => vec![property("CPUQuotaPeriodUSec", number(value)?)],
        "cpu.idle" if value == "1" => vec![idle()],
        "cpuset.cpus" => vec![property("AllowedCPUs", mask(value)?)],
        "cpuset.mems" => vec![property("AllowedMemoryNodes", mask(value)?)],
        "io.max" => io_limits(value)?,
        "io.weight" | "io.bfq.weight" => match value.trim_start_matches("default ").parse() {
            Ok(weight) => vec![property("IOWeight", io_weight(file, weight))],
            Err(_) => Vec::new(),
        },
        _ => Vec::new(),
    })
}

/// Reads a number as the kernel does: `max`, or digits with an optional binary suffix.
fn number(text: &str) -> Option<u64> {
    if matches!(text, "max" | "-1") {
        return Some(INFINITY);
    }
    let digits = text.trim_end_matches(char::is_alphabetic);
    let suffixes = ["", "K", "M", "G", "T", "P", "E"];
    let power = (suffixes.iter()).position(|it| it.eq_ignore_ascii_case(&text[digits.len()..]))?;
    digits.parse::<u64>().ok()?.checked_mul(1 << (10 * power))
}

/// systemd stores a quota in whole percent, rounded down. Rounded up here, it never becomes zero.
fn cpu_quota(quota: &str, period: Option<u64>) -> Option<Vec<Property>> {
    let period = period.unwrap_or(Cpu::DEFAULT_PERIOD);
    let exact = |quota: u64| quota.checked_mul(1_000_000)?.checked_div(period);
    let per_second = match number(quota)? {
        INFINITY => INFINITY,
        quota => exact(quota)?.checked_next_multiple_of(10_000)?,
    };
    Some(vec![
        property("CPUQuotaPerSecUSec", per_second),
        property("CPUQuotaPeriodUSec", period),
    ])
}

/// The inverse of how systemd derives BFQ's weight: the same up to 100, then a tenth as steep.
fn io_weight(file: &str, weight: u64) -> u64 {
    match weight {
        101..=1000 if file == "io.bfq.weight" => 100 + (weight - 100) * 11,
        weight => weight,
    }
}

/// Turns a list such as `0-2,5` into a bit mask, lowest byte first.
fn mask(list: &str) -> Option<Vec<u8>> {
    let mut mask = Vec::new();
    for bit in base::units::indexes(list, MOST_CPUS).ok()? {
        mask.resize(bit / 8 + 1, 0);
        mask[bit / 8] |= 1 << (bit % 8);
    }
    Some(mask)
}

fn io_limits(line: &str) -> Option<Vec<Property>> {
    let mut words = line.split_whitespace();
    let device = format!("/dev/block/{}", words.next()?);
    let limit = |word: &str| {
        let (key, rate) = word.split_once('=')?;
        let (_, name) = IO_LIMITS.iter().find(|(it, _)| *it == key)?;
        Some(property(name, vec![(device.clone(), number(rate)?)]))
    };
    words.map(limit).collect()
}

/// On v2 systemd's filter runs beside Stockade's exact one, so it may allow more. On v1 a reload
/// replaces Stockade's list with systemd's, so it may only allow less.
pub fn of_devices(policy: &DevicePolicy, v2: bool) -> Result<Vec<Property>> {
    if policy.allow_by_default {
        ensure!(
            v2 || policy.allows_everything(),
            "on cgroup v1, systemd can't keep device rules that allow all devices but some"
        );
        return Ok(Vec::new());
    }
    // systemd keeps one entry for each name, so entries that meet are merged here.
    let mut allowed = BTreeMap::<String, Exception>::new();
    for exception in &policy.exceptions {
        let kind = if exception.block { "block" } else { "char" };
        let name = match (exception.major, exception.minor) {
            (Some(major), Some(minor)) => format!("/dev/{kind}/{major}:{minor}"),
            (Some(major), None) => format!("{kind}-{major}"),
            (None, Some(_)) if !v2 => continue,
            (None, _) => format!("{kind}-*"),
        };
        allowed.entry(name).or_insert(*exception).access |= exception.access;
    }
    let allowed = Vec::from_iter(allowed.into_iter().map(|(name, it)| (name, it.letters())));
    Ok(vec![
        property("DevicePolicy", "strict"),
        property("DeviceAllow", allowed),
    ])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_files_value_becomes_the_property_that_restores_it() {
        let first = |file, value| of_file(file, value, || None).unwrap().remove(0);
        let two_mib = property("MemoryHigh", 2_u64 << 20);
        assert_eq!(first("memory.high", "2M"), two_mib);
        assert_eq!(first("pids.max", "max"), property("TasksMax", INFINITY));
        let one_percent = property("CPUQuotaPerSecUSec", 10_000_u64);
        assert_eq!(first("cpu.max", "1500 300000"), one_percent);
        let mask = property("AllowedCPUs", vec![3_u8, 2]);
        assert_eq!(first("cpuset.cpus", "0-1,9"), mask);
    }

    #[test]
    fn a_value_out_of_range_is_an_error() {
        assert_eq!(of_file("cpu.max", "1 0", || None), None);
        assert_eq!(of_file("cpuset.cpus", "0-99999999999", || None), None);
        assert_eq!(of_file("memory.max", "99E", || None), None);
    }
}
