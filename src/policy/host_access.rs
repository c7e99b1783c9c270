//! Refuses a bundle that asks for a way into the host.

use std::fmt::Display;
use std::path::Path;

use super::DeviceId::{Block, Character};
use super::{Confiner, DeviceId, Facts, Owner, Peer, host_paths, protected};
use base::error::{Result, ensure};
use bundle::{DEFAULT_DEVICES, Device, DeviceRule, Mount, NamespaceKind, Spec};

/// The kernel's filesystems that a container may have, each at its usual place.
const KERNEL_FILESYSTEMS: [(&str, &str); 6] = [
    ("proc", "/proc"),
    ("sysfs", "/sys"),
    ("cgroup", "/sys/fs/cgroup"),
    ("cgroup2", "/sys/fs/cgroup"),
    ("devpts", "/dev/pts"),
    ("mqueue", "/dev/mqueue"),
];

const UNSHARE: &str = "Make it private or a slave";

/// In every tier. A restart or a pool's refill binds a named path again, and a workload may have put a link on its
/// way since.
pub(super) fn refuse_new_links(facts: &Facts) -> Result<()> {
    for path in &facts.named_paths {
        let real = facts.real(path);
        ensure!(
            real == path,
            "{path:?} has become a link, or lies behind one, to {real:?}"
        );
    }
    Ok(())
}

pub(super) fn refuse(confiner: &Confiner, spec: &Spec, facts: &Facts) -> Result<()> {
    let (check, linux) = (Check { confiner, facts }, &spec.linux);
    check.namespaces(spec)?;
    if facts.no_pivot {
        let what = "--no-pivot leaves the host's mounts within reach";
        return check.deny(what, "Drop that flag");
    }
    if linux.rootfs_propagation.ends_with("shared") {
        return check.deny("the root has shared propagation", UNSHARE);
    }
    if let Some(name) = linux.net_devices.keys().next() {
        let what = format!("it takes the host's network device {name:?}");
        return check.deny(what, "Remove it");
    }
    for root in facts.beneath.iter().chain([&spec.root.path]) {
        check.root(root)?;
    }
    for mount in &spec.mounts {
        check.second_view(mount, &spec.root.path)?;
    }
    spec.mounts.iter().try_for_each(|it| check.mount(it))?;
    linux.devices.iter().try_for_each(|it| check.device(it))?;
    let mut rules = linux.resources.devices.iter();
    rules.try_for_each(|rule| check.device_rule(rule))
}

/// Docker allows 5:1 to every container. That is the host's console, which a node in the image would
/// reach, and not the container's own `/dev/console`.
pub(super) fn drop_console_rule(confiner: &mut Confiner, spec: &mut Spec, facts: &Facts) {
    let console = Character(5, 1);
    let is_console = |rule: &mut DeviceRule| {
        rule.allow && rule.kind == "c" && (rule.major, rule.minor) == (Some(5), Some(1))
    };
    let is_allowed = Check { confiner, facts }.is_allowed_device(console);
    let rules = &mut spec.linux.resources.devices;
    if !is_allowed && rules.extract_if(.., is_console).count() > 0 {
        let rule = "has no use of the host's console";
        confiner.changed("linux.resources.devices", "the rule for 5:1 removed", rule);
    }
}

struct Check<'a> {
    confiner: &'a Confiner<'a>,
    facts: &'a Facts,
}

impl Check<'_> {
    fn deny(&self, what: impl Display, fix: impl Display) -> Result<()> {
        let why = format!("allows no host access, and {what}");
        let fix = format!("{fix}, or use the trusted tier.");
        self.confiner.refuse(why, fix)
    }

    fn deny_unless_listed(&self, what: impl Display, key: &str) -> Result<()> {
        let setting = self.confiner.setting(key);
        self.deny(what, format!("Remove it, list it in {setting}"))
    }

    fn namespaces(&self, spec: &Spec) -> Result<()> {
        use NamespaceKind::{Ipc, Mount, Network, Pid, Uts};
        for kind in [Mount, Pid, Network, Ipc, Uts] {
            let what = match self.facts.joins.namespaces.get(&kind) {
                _ if spec.creates(kind) => continue,
                // Its mounts, which the joiner would live with, were never held to this tier.
                Some(Owner::Container(Peer { id, tier, .. }))
                    if kind == Mount && *tier < self.confiner.tier =>
                {
                    format!("it joins the mounts of the {tier} container {id}")
                }
                Some(Owner::Container(_) | Owner::Vacant) => continue,
                Some(Owner::Stranger(pid)) => format!(
                    "the process {pid}, which is not its pod's, is in the {kind} namespace that it joins"
                ),
                Some(Owner::Other) if matches!(kind, Network | Uts) => continue,
                Some(Owner::Other) => {
                    format!("the {kind} namespace that it joins is no Stockade container's")
                }
                Some(Owner::Host) | None => {
                    format!("the bundle asks for the host's {kind} namespace")
                }
            };
            return self.deny(what, format!("Give it a {kind} namespace of its own"));
        }
        Ok(())
    }

    fn links(&self, path: &Path) -> Result<()> {
        let file = self.facts.files.get(path);
        if let Some(problem) = file.and_then(|it| it.planted_link.as_ref()) {
            let why = format!("does not mount {path:?}: {problem}");
            return self.confiner.refuse(why, "Only root's links are followed.");
        }
        Ok(())
    }

    fn root(&self, path: &Path) -> Result<()> {
        self.links(path)?;
        match host_paths::root_exposes(path, self.facts) {
            Some(exposed) if !self.is_allowed_path(path) => {
                let what = format!("its root {} exposes {exposed}", path.display());
                self.deny(what, "Give it a root filesystem of its own")
            }
            _ => Ok(()),
        }
    }

    /// By the time of a bind, these folders of the root hold the kernel's filesystems, unmasked.
    fn second_view(&self, mount: &Mount, root: &Path) -> Result<()> {
        let source = self.facts.real(Path::new(&mount.source));
        let root = self.facts.real(root);
        let is_kernel = |inside: &Path| ["proc", "sys"].iter().any(|name| inside.starts_with(name));
        if mount.is_bind() && source.strip_prefix(root).is_ok_and(is_kernel) {
            let at = &mount.destination;
            let what = format!("its bind at {at} shows its own /proc or /sys again, unmasked");
            return self.deny(what, "Remove that mount");
        }
        Ok(())
    }

    fn mount(&self, mount: &Mount) -> Result<()> {
        let (kind, at) = (mount.kind.as_str(), &mount.destination);
        if mount.has_option("shared") || mount.has_option("rshared") {
            let what = format!("the mount at {at} has shared propagation");
            return self.deny(what, UNSHARE);
        }
        if mount.has_option("remount") {
            return self.deny(format!("it remounts {at}"), "Remove that mount");
        }
        if mount.is_bind() {
            return self.bind(mount);
        }
        let is_usual = KERNEL_FILESYSTEMS.contains(&(kind, at.as_str()));
        if kind != "tmpfs" && !is_usual {
            let what = format!("it mounts a filesystem of type {kind:?} at {at}");
            return self.deny(what, "Mount it on the host and bind it");
        }
        if is_usual && at.is_within("/sys") && !mount.is_read_only() {
            let what =
                format!("its {kind} mount at {at} is writable, as a privileged container's is");
            return self.deny(what, "Mount it read-only");
        }
        Ok(())
    }

    fn bind(&self, mount: &Mount) -> Result<()> {
        let source = Path::new(&mount.source);
        self.links(source)?;
        let device = self.facts.files.get(source).and_then(|file| file.device);
        if self.is_allowed_path(source) || device.is_some_and(|id| self.is_allowed_device(id)) {
            return Ok(());
        }
        let binds = format!("it binds {} at {}", source.display(), mount.destination);
        let deny = |why: &str, key| self.deny_unless_listed(format!("{binds}, {why}"), key);
        if device.is_some() {
            return deny("which is a device", "allowed_devices");
        }
        if let Some(exposed) = host_paths::bind_exposes(source, self.facts) {
            return deny(&format!("exposing {exposed}"), "allowed_host_paths");
        }
        let Some(exposed) = protected::within_reach(mount, self.confiner.rules, self.facts) else {
            return Ok(());
        };
        let what = format!("{binds}, through which it could replace {exposed}");
        let setting = self.confiner.setting("allowed_host_paths");
        let fix =
            format!("Make that mount read-only, give it a folder of its own, list it in {setting}");
        self.deny(what, fix)
    }

    fn device(&self, device: &Device) -> Result<()> {
        let (path, major, minor) = (&device.path, device.major, device.minor);
        let id = match device.kind.as_str() {
            "b" => Block(major, minor),
            _ => Character(major, minor),
        };
        if device.kind == "p" || self.is_allowed_device(id) {
            return Ok(());
        }
        let what = format!("it asks for the device {path} ({major}:{minor})");
        self.deny_unless_listed(what, "allowed_devices")
    }

    fn device_rule(&self, rule: &DeviceRule) -> Result<()> {
        let number = |n: Option<i64>| n.and_then(|n| u32::try_from(n).ok());
        let (major, minor) = (number(rule.major), number(rule.minor));
        let harmless = match (rule.kind.as_str(), major, minor) {
            // The right to make a node is not the right to open it.
            _ if !rule.allow || rule.access == "m" => true,
            // The terminals, which come from the container's own devpts.
            ("c", Some(136), _) => true,
            ("b", Some(major), Some(minor)) => self.is_allowed_device(Block(major, minor)),
            ("c", Some(major), Some(minor)) => self.is_allowed_device(Character(major, minor)),
            _ => false,
        };
        if harmless {
            return Ok(());
        }
        let show = |n: Option<u32>| n.map_or("*".into(), |n| n.to_string());
        let what = format!("a rule allows the devices {}:{}", show(major), show(minor));
        self.deny_unless_listed(what, "allowed_devices")
    }

    fn is_allowed_path(&self, path: &Path) -> bool {
        let allowed = &self.confiner.rules.allowed_host_paths;
        self.facts.is_within(self.facts.real(path), allowed)
    }

    /// Devices are compared by number, since a bundle may give one any name.
    fn is_allowed_device(&self, id: DeviceId) -> bool {
        let defaults = DEFAULT_DEVICES.map(|(_, major, minor)| Character(major, minor));
        let listed = self.confiner.rules.allowed_devices.iter();
        let mut listed = listed.filter_map(|path| self.facts.files.get(path)?.device);
        defaults.contains(&id) || id == Character(5, 2) || listed.any(|it| it == id)
    }
}
