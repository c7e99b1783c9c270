//! The device nodes that a container gets, and the cgroup rules that go with them.

use rustix::fs::{FileType, Mode, makedev};

use base::error::{Result, bail};
use bundle::{ContainerPath, DEFAULT_DEVICES, Device, DeviceRule, Spec};
use linux::enforce::rootfs::Node;

/// The bundle's devices, and each default one that they don't replace.
pub(super) fn nodes(spec: &Spec) -> Result<Vec<Node>> {
    let devices = &spec.linux.devices;
    let is_replaced = |path: &str| devices.iter().any(|device| device.path == *path);
    let defaults = DEFAULT_DEVICES
        .iter()
        .filter(|(path, ..)| !is_replaced(path));
    let defaults = defaults.map(|&(path, major, minor)| Node {
        path: ContainerPath::new(path),
        kind: FileType::CharacterDevice,
        device: makedev(major, minor),
        mode: Mode::from(0o666),
        uid: 0,
        gid: 0,
    });
    // /dev/ptmx is always a link into the container's own devpts.
    let asked = devices
        .iter()
        .filter(|device| device.path != *"/dev/ptmx")
        .map(node);
    defaults.map(Ok).chain(asked).collect()
}

fn node(device: &Device) -> Result<Node> {
    let (kind, number) = match device.kind.as_str() {
        "c" | "u" => (
            FileType::CharacterDevice,
            makedev(device.major, device.minor),
        ),
        "b" => (FileType::BlockDevice, makedev(device.major, device.minor)),
        "p" => (FileType::Fifo, 0),
        other => bail!(
            "linux.devices: {} has the invalid type {other:?}",
            device.path
        ),
    };
    Ok(Node {
        path: device.path.clone(),
        kind,
        device: number,
        mode: Mode::from(device.file_mode.unwrap_or(0o666) & 0o7777),
        uid: device.uid.unwrap_or(0),
        gid: device.gid.unwrap_or(0),
    })
}

/// Nothing, then what the bundle says, then the default devices, which always work.
pub fn rules(spec: &Spec) -> Vec<DeviceRule> {
    let rule = DeviceRule::allowing;
    let mut rules = vec![rule("a", None, None, "rwm")];
    rules[0].allow = false;
    rules.extend(spec.linux.resources.devices.iter().cloned());
    rules.extend(["c", "b"].map(|kind| rule(kind, None, None, "m")));
    rules.extend(
        DEFAULT_DEVICES.map(|(_, major, minor)| rule("c", Some(major), Some(minor), "rwm")),
    );
    // The terminals of devpts, and their multiplexer.
    rules.extend([
        rule("c", Some(136), None, "rwm"),
        rule("c", Some(5), Some(2), "rwm"),
    ]);
    rules
}
