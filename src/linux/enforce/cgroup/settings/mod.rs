//! Translates a bundle's resources to the values of cgroup files, in the order to write them.

mod v1;
mod v2;

use std::fmt::Display;
use std::path::Path;

use rustix::io::Errno;
use rustix::system::sysinfo;

use super::{Cgroup, files};
use base::error::{Context, Result, bail, ensure};
use base::log;
use bundle::{BlockIo, Cpu, Memory, Resources};

/// Whether the files may hold earlier limits, which constrain the order of writing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum History {
    Unused,
    InUse,
}

#[derive(Debug)]
pub struct Setting<'a> {
    pub folder: &'a Path,
    pub file: String,
    pub value: String,
    if_missing: IfMissing,
}

/// What to do when this kernel has no such file.
#[derive(Debug)]
enum IfMissing {
    Fail,
    /// The value asks for what a kernel without the feature does anyway.
    Skip,
    /// The value forbids swapping, which a host without swap can't do.
    SkipWithoutSwap,
    Write(&'static str, String),
}

impl IfMissing {
    fn skip_if(is_default: bool) -> Self {
        if is_default { Self::Skip } else { Self::Fail }
    }
}

/// Collects settings, in the order to write them.
struct Writes<'a> {
    /// Where the next setting goes.
    folder: &'a Path,
    history: History,
    settings: Vec<Setting<'a>>,
}

impl Writes<'_> {
    fn set(&mut self, file: impl Into<String>, value: Option<impl Display>) {
        self.set_or(file, value, IfMissing::Fail);
    }

    fn set_or(&mut self, file: impl Into<String>, value: Option<impl Display>, or: IfMissing) {
        self.settings.extend(value.map(|value| Setting {
            folder: self.folder,
            file: file.into(),
            value: value.to_string(),
            if_missing: or,
        }));
    }

    /// For a file that newer kernels added, whose default is zero.
    fn set_optional<T: Display + Default + PartialEq>(&mut self, file: &str, value: Option<T>) {
        let if_missing = IfMissing::skip_if(value == Some(T::default()));
        self.set_or(file, value, if_missing);
    }

    /// The kernel takes no weight while a cgroup is idle.
    fn set_cpu_weight(&mut self, file: &str, weight: Option<u64>, idle: Option<i64>) {
        self.set_optional("cpu.idle", idle.filter(|it| *it == 0));
        self.set(file, weight);
        self.set("cpu.idle", idle.filter(|it| *it != 0));
    }
}

type Translate = fn(&mut Writes, &Resources) -> Result<()>;

struct Controller {
    v1_name: &'static str,
    v2_name: &'static str,
    is_asked_for: fn(&Resources) -> bool,
    v1: Translate,
    v2: Translate,
}

#[rustfmt::skip]
const CONTROLLERS: [Controller; 9] = [
    Controller { v1_name: "pids", v2_name: "pids", v1: pids, v2: pids,
        is_asked_for: |it| it.pids.limit.is_some() },
    Controller { v1_name: "memory", v2_name: "memory", v1: v1::memory, v2: v2::memory,
        is_asked_for: |it| it.memory != Memory::default() },
    Controller { v1_name: "cpu", v2_name: "cpu", v1: v1::cpu, v2: v2::cpu,
        is_asked_for: |it| Cpu { cpus: String::new(), mems: String::new(), ..it.cpu } != Cpu::default() },
    Controller { v1_name: "cpuset", v2_name: "cpuset", v1: cpuset, v2: cpuset,
        is_asked_for: |it| !it.cpu.cpus.is_empty() || !it.cpu.mems.is_empty() },
    Controller { v1_name: "blkio", v2_name: "io", v1: v1::block_io, v2: v2::block_io,
        is_asked_for: |it| it.block_io != BlockIo::default() },
    Controller { v1_name: "hugetlb", v2_name: "hugetlb", v1: |writes, it| huge_pages(writes, it, "limit_in_bytes"),
        v2: |writes, it| huge_pages(writes, it, "max"),
        is_asked_for: |it| !it.hugepage_limits.is_empty() },
    Controller { v1_name: "rdma", v2_name: "rdma", v1: rdma, v2: rdma,
        is_asked_for: |it| !it.rdma.is_empty() },
    Controller { v1_name: "net_cls", v2_name: "net_cls", v1: v1::network_class, v2: v2::network,
        is_asked_for: |it| it.network.class_id.is_some() },
    Controller { v1_name: "net_prio", v2_name: "net_prio", v1: v1::network_priorities, v2: v2::network,
        is_asked_for: |it| !it.network.priorities.is_empty() },
];

impl Cgroup {
    pub(super) fn settings(&self, given: &Resources, history: History) -> Result<Vec<Setting<'_>>> {
        let resources = given.limits();
        let mut writes = Writes {
            folder: Path::new(""),
            history,
            settings: Vec::new(),
        };
        for controller in asked_for(&resources) {
            let name = controller.v1_name;
            let Some(hierarchy) = self.tree_of(name) else {
                bail!("cannot set {name} limit: container could not join or create cgroup");
            };
            writes.folder = &hierarchy.path;
            hierarchy.pick(controller.v1, controller.v2)(&mut writes, &resources)?;
        }
        if !resources.unified.is_empty() {
            let v2 = self.pure_v2().context(
                "invalid configuration: linux.resources.unified needs a cgroup on a cgroup v2 host",
            )?;
            writes.folder = &v2.path;
            v2::unified(&mut writes, &resources)?;
        }
        Ok(writes.settings)
    }

    /// The controllers that `resources` needs in the v2 hierarchy.
    pub(super) fn v2_controllers(&self, resources: &Resources) -> Vec<String> {
        let resources = resources.limits();
        let on_v2 = asked_for(&resources).filter(|it| self.v1(it.v1_name).is_none());
        let named = on_v2.map(|it| it.v2_name);
        let unified = (resources.unified.keys())
            .filter_map(|key| Some(key.split_once('.')?.0))
            .filter(|name| *name != "cgroup" && self.pure_v2().is_some());
        unified.chain(named).map(String::from).collect()
    }
}

fn asked_for(resources: &Resources) -> impl Iterator<Item = &Controller> {
    CONTROLLERS.iter().filter(|it| (it.is_asked_for)(resources))
}

pub fn write(settings: &[Setting]) -> Result<()> {
    settings.iter().try_for_each(Setting::write)
}

/// Writes them and then calls `confirm` with the old values, which after a failure are put back.
pub fn write_or_undo(
    settings: &[Setting],
    confirm: impl FnOnce(&[Setting]) -> Result<()>,
) -> Result<()> {
    let mut written = Vec::new();
    let result = settings.iter().try_for_each(|setting| {
        let old = setting.current();
        setting.write().map(|()| written.extend(old))
    });
    result.and_then(|()| confirm(&written)).inspect_err(|_| {
        for old in written.iter().rev() {
            // The kernel ignores an empty write, and an empty value is a cpuset's default.
            files::write(old.folder, &old.file, &format!("{}\n", old.value))
                .unwrap_or_else(log::warn);
        }
    })
}

impl Setting<'_> {
    /// The setting that would restore the file which this one changes. There is none for a file that
    /// has a line for each device.
    fn current(&self) -> Option<Self> {
        let (file, text) = match (files::try_read(self.folder, &self.file), &self.if_missing) {
            (Err(_), IfMissing::Write(file, _)) => (*file, files::try_read(self.folder, file)),
            (text, _) => (self.file.as_str(), text),
        };
        let text = text.ok()?;
        let value = match file {
            "memory.oom_control" => files::field(&text, "oom_kill_disable")?.to_string(),
            _ => Some(text).filter(|text| !text.contains('\n'))?,
        };
        Some(Self {
            folder: self.folder,
            file: file.into(),
            value,
            if_missing: IfMissing::Fail,
        })
    }

    fn write(&self) -> Result<()> {
        let (folder, file, value) = (self.folder, &self.file, &self.value);
        match (files::try_write(folder, file, value), &self.if_missing) {
            (Err(Errno::NOENT), IfMissing::Skip) => Ok(()),
            (Err(Errno::NOENT), IfMissing::SkipWithoutSwap) if sysinfo().totalswap == 0 => Ok(()),
            (Err(Errno::NOENT | Errno::OPNOTSUPP), IfMissing::Write(file, value)) => {
                files::write(folder, file, value)
            }
            (Err(Errno::NOENT), _) => bail!(
                "cannot set {file}: the cgroup {} has no such file, so the kernel lacks the \
                 feature or its controller is not available there",
                folder.display()
            ),
            (Err(Errno::BUSY), _) if file.ends_with("limit_in_bytes") => {
                bail!("unable to set memory limit to {value}: more than that is in use")
            }
            (Ok(()), _) if file == "memory.soft_limit_in_bytes" => {
                // Recent kernels accept the value and ignore it. A kernel that obeys never rounds it up.
                let asked = value.parse::<u64>().ok();
                if asked.is_some() && files::number::<u64>(folder, file) > asked {
                    let why = "this kernel ignores it on cgroup v1";
                    log::warn(format_args!("memory.reservation has no effect: {why}"));
                }
                Ok(())
            }
            (result, _) => result.with_context(|| files::writing(folder, file, value)),
        }
    }
}

/// A number as the v2 files and `pids.max` spell it.
fn or_max(limit: i64) -> String {
    u64::try_from(limit).map_or("max".into(), |limit| limit.to_string())
}

fn pids(writes: &mut Writes, resources: &Resources) -> Result<()> {
    let limit = resources.pids.limit;
    let if_missing = IfMissing::skip_if(limit < Some(0));
    writes.set_or("pids.max", limit.map(or_max), if_missing);
    Ok(())
}

fn cpuset(writes: &mut Writes, resources: &Resources) -> Result<()> {
    let Cpu { cpus, mems, .. } = &resources.cpu;
    writes.set("cpuset.cpus", Some(cpus).filter(|it| !it.is_empty()));
    writes.set("cpuset.mems", Some(mems).filter(|it| !it.is_empty()));
    Ok(())
}

fn rdma(writes: &mut Writes, resources: &Resources) -> Result<()> {
    for (device, limits) in &resources.rdma {
        let handles = limits.hca_handles.map(|it| format!(" hca_handle={it}"));
        let objects = limits.hca_objects.map(|it| format!(" hca_object={it}"));
        let both = handles.into_iter().chain(objects).reduce(|a, b| a + &b);
        writes.set("rdma.max", both.map(|both| format!("{device}{both}")));
    }
    Ok(())
}

/// Sets the limit on huge pages in use and, where the kernel has it, on those reserved.
fn huge_pages(writes: &mut Writes, resources: &Resources, suffix: &str) -> Result<()> {
    for pages in &resources.hugepage_limits {
        let size = &pages.page_size;
        let is_plain = size.bytes().all(|it| it.is_ascii_alphanumeric());
        ensure!(is_plain, "invalid huge page size {size:?}");
        writes.set(format!("hugetlb.{size}.{suffix}"), Some(pages.limit));
        let reserved = format!("hugetlb.{size}.rsvd.{suffix}");
        writes.set_or(reserved, Some(pages.limit), IfMissing::Skip);
    }
    Ok(())
}

/// The limit on memory and swap together, and what to do on a kernel that doesn't count swap.
fn swap_limit(memory: &Memory) -> Result<(Option<i64>, IfMissing)> {
    let given = [memory.limit, memory.swap, memory.reservation];
    for value in given.into_iter().flatten() {
        ensure!(value >= -1, "invalid memory value {value}");
    }
    Ok(match (memory.limit, memory.swap) {
        (Some(-1), None) | (_, Some(-1)) => (Some(-1), IfMissing::Skip),
        (Some(limit), Some(swap)) if limit == -1 || swap < limit => {
            let limit = or_max(limit);
            bail!("the memory+swap limit {swap} is below the memory limit {limit}")
        }
        (limit, swap) if limit == swap => (swap, IfMissing::SkipWithoutSwap),
        (_, swap) => (swap, IfMissing::Fail),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn on_v2(resources: serde_json::Value) -> Result<Vec<String>> {
        let cgroup = Cgroup::imaginary("");
        let settings = cgroup.settings(&serde_json::from_value(resources)?, History::Unused)?;
        let line = |it: &Setting| format!("{}={}", it.file, it.value);
        Ok(settings.iter().map(line).collect())
    }

    #[test]
    fn the_zeroes_that_docker_sends_set_nothing() {
        let zeroes = json!({
            "memory": {"limit": 0, "reservation": 0, "swap": 0, "kernel": 0, "disableOOMKiller": false},
            "cpu": {"shares": 0, "quota": 0, "period": 0, "realtimeRuntime": 0},
            "pids": {"limit": 0}, "blockIO": {"weight": 0},
        });
        assert_eq!(on_v2(zeroes).unwrap(), [""; 0]);
    }

    #[test]
    fn v1_units_are_converted_for_v2() {
        let resources = json!({
            "memory": {"limit": 4096, "swap": 12288}, "cpu": {"shares": 1024, "quota": 5000},
        });
        let expected = [
            "memory.swap.max=8192",
            "memory.max=4096",
            "cpu.weight=100",
            "cpu.max=5000 100000",
        ];
        assert_eq!(on_v2(resources).unwrap(), expected);
    }

    #[test]
    fn no_name_from_the_bundle_leaves_the_folder_or_moves_a_process() {
        let outside = ["../pids.max", "a/pids.max", "..", "pids"];
        for key in [&outside[..], &["cgroup.procs", "cgroup.threads"]].concat() {
            assert!(on_v2(json!({"unified": {key: "1"}})).is_err(), "{key}");
        }
        let pages = json!({"hugepageLimits": [{"pageSize": "/../x", "limit": 1}]});
        assert!(on_v2(pages).is_err());
    }
}
