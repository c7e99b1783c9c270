//! The device nodes that a container gets, and the cgroup rules that go with them.

use rustix::fs::{FileType, Mode, makedev};

use base::error::{Result, bail};
use bundle::{ContainerPath, DEFAULT_DEVICES, Device, DeviceRule, Spec};
use linux::enforce::rootfs::Node;

/// The bundle's devices, and each default one that they don't replace.
pub(super) fn nodes(spec: &Spec) -> Result<Vec<Node>> {
    let devices = &spec.linux.devices;
    let is_replaced = |path: &str| devices.iter().any(|device| device.path == *path);
    let kept = DEFAULT_DEVICES.iter().filter(|it| !is_replaced(it.0));
    let defaults = kept.map(|&(path, major, minor)| Node {
        path: ContainerPath::new(path),
        kind: FileType::CharacterDevice,
        device: makedev(major, minor),
        mode: Mode::from(0o666),
        uid: 0,
        gid: 0,
    });
    // /dev/ptmx is always a link into the container's own devpts.
    let asked = devices.iter().filter(|it| it.path != *"/dev/ptmx");
    defaults.map(Ok).chain(asked.map(node)).collect()
}

fn node(device: &Device) -> Result<Node> {
    let (path, number) = (&device.path, makedev(device.major, device.minor));
    let (kind, number) = match device.kind.as_str() {
        "c" | "u" => (FileType::CharacterDevice, number),
        "b" => (FileType::BlockDevice, number),
        "p" => (FileType::Fifo, 0),
        other => bail!("linux.devices: {path} has the invalid type {other:?}"),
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

/// The rules deny everything, then allow what the bundle says, and then the default devices, which always work.
pub fn rules(spec: &Spec) -> Vec<DeviceRule> {
    let rule = DeviceRule::allowing;
    let mut rules = vec![rule("a", None, None, "rwm")];
    rules[0].allow = false;
    rules.extend(spec.linux.resources.devices.iter().cloned());
    rules.extend(["c", "b"].map(|kind| rule(kind, None, None, "m")));
    let character = |major, minor| rule("c", Some(major), minor, "rwm");
    rules.extend(DEFAULT_DEVICES.map(|(_, major, minor)| character(major, Some(minor))));
    // The terminals of devpts, and their multiplexer.
    rules.extend([character(136, None), character(5, Some(2))]);
    rules
}
