//! Pure: turns a confined spec into data that is ready to execute. Whatever can be found wrong with
//! a spec without touching the machine is found here, before anything is made.

mod devices;
pub mod ids;
mod mounts;
mod namespaces;
mod process;
mod tuning;

use std::collections::BTreeMap;

pub use devices::rules as device_rules;
pub use mounts::option_names;
pub use process::ProcessPlan;
pub use tuning::{MEMORY_POLICY_FLAGS, MEMORY_POLICY_MODES};

use base::error::{Result, ensure};
use bundle::{NamespaceKind, NetDevice, Resources, Spec};
use linux::enforce::namespaces::Namespaces;
use linux::enforce::rootfs::Rootfs;
use policy::{Confined, Layers};

#[derive(Clone, Debug)]
pub struct Plan {
    pub namespaces: Namespaces,
    /// `None` for a confined container that joins another's mount namespace, and so its root.
    pub rootfs: Option<Rootfs>,
    /// With the complete list of device rules.
    pub resources: Resources,
    /// Whether the container manages cgroups of its own.
    pub delegates_cgroup: bool,
    pub hostname: String,
    pub domainname: String,
    /// Paths beneath `/proc`, and their values.
    pub sysctls: Vec<(String, String)>,
    pub net_devices: BTreeMap<String, NetDevice>,
    /// The first of the host's ids that stand for its own.
    pub lease: Option<u32>,
    pub process: ProcessPlan,
}

impl Plan {
    pub fn new(confined: &Confined) -> Result<Self> {
        let mut plan = Self::unjudged(confined.spec(), confined.layers())?;
        ids::apply(&mut plan, confined)?;
        plan.process.host_uid += plan.lease.unwrap_or(0);
        Ok(plan)
    }

    /// For where there is no policy: in a guest, whose host has applied it, and for the jail of a helper.
    pub fn unjudged(spec: &Spec, layers: &Layers) -> Result<Self> {
        let namespaces = namespaces::plan(spec)?;
        let shares_root = layers.strict && namespaces.joins(NamespaceKind::Mount);
        let writable_cgroups = spec.mounts.iter().any(|mount| {
            mount.destination == *"/sys/fs/cgroup"
                && mount.kind.starts_with("cgroup")
                && !mount.is_read_only()
        });
        for (name, device) in &spec.linux.net_devices {
            check_interface_name(name)?;
            if !device.name.is_empty() {
                check_interface_name(&device.name)?;
            }
        }
        let rootfs = (!shares_root).then(|| mounts::plan(spec, layers.strict));
        Ok(Self {
            rootfs: rootfs.transpose()?,
            resources: Resources {
                devices: devices::rules(spec),
                ..spec.linux.resources.clone()
            },
            delegates_cgroup: writable_cgroups && namespaces.creates(NamespaceKind::Cgroup),
            hostname: spec.hostname.clone(),
            domainname: spec.domainname.clone(),
            sysctls: policy::sysctl::files(spec)?,
            net_devices: spec.linux.net_devices.clone(),
            lease: None,
            process: ProcessPlan::unjudged(spec, layers)?,
            namespaces,
        })
    }
}

fn check_interface_name(name: &str) -> Result<()> {
    let is_forbidden = |c: char| c == '/' || c == ':' || c.is_whitespace();
    let is_plain = name != "." && name != ".." && !name.contains(is_forbidden);
    ensure!(
        is_plain && (1..libc::IFNAMSIZ).contains(&name.len()),
        "linux.netDevices: invalid network device name {name:?}"
    );
    Ok(())
}
