//! `stockade spec`.

use std::fs::File;
use std::io::{ErrorKind, Write};
use std::path::PathBuf;

use serde_json::{Value, json};

use base::error::{Context, Result, bail};
use base::fd;
use bundle::OCI_VERSION;
use linux::enforce::program::DEFAULT_PATH;
use policy::{MASKED_PATHS, READ_ONLY_PATHS};

#[derive(clap::Args)]
pub struct Args {
    /// The folder to write config.json in
    #[arg(short, long, value_name = "DIR", default_value = ".")]
    bundle: PathBuf,
    /// Write one that an ordinary user can run in the trusted tier
    #[arg(long)]
    rootless: bool,
}

pub fn run(args: Args) -> Result<u8> {
    let path = args.bundle.join("config.json");
    let text = serde_json::to_string_pretty(&example(args.rootless))? + "\n";
    let failed = || format!("write {}", path.display());
    let (_folder, through) = fd::beside(&path, fd::Links::Roots).with_context(failed)?;
    match File::create_new(through).and_then(|mut file| file.write_all(text.as_bytes())) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            bail!("File {} exists. Remove it first", path.display())
        }
        result => result.map(|()| 0).with_context(failed),
    }
}

/// The same choices as runc's example, since scripts edit it by position and by value.
pub(super) fn example(rootless: bool) -> Value {
    let capabilities = ["CAP_AUDIT_WRITE", "CAP_KILL", "CAP_NET_BIND_SERVICE"];
    let mut namespaces = vec!["pid", "network", "ipc", "uts", "mount"];
    if linux::host::has_only_cgroup_v2() {
        namespaces.push("cgroup");
    }
    let mut linux = json!({"maskedPaths": MASKED_PATHS, "readonlyPaths": READ_ONLY_PATHS});
    if rootless {
        namespaces.retain(|&kind| kind != "network");
        namespaces.push("user");
        let own = |id: u32| json!([{"containerID": 0, "hostID": id, "size": 1}]);
        linux["uidMappings"] = own(rustix::process::geteuid().as_raw());
        linux["gidMappings"] = own(rustix::process::getegid().as_raw());
    } else {
        linux["resources"] = json!({"devices": [{"allow": false, "access": "rwm"}]});
    }
    linux["namespaces"] = namespaces.iter().map(|it| json!({"type": it})).collect();
    json!({
        "ociVersion": OCI_VERSION,
        "process": {
            "terminal": true,
            "user": {"uid": 0, "gid": 0},
            "args": ["sh"],
            "env": [format!("PATH={DEFAULT_PATH}"), "TERM=xterm"],
            "cwd": "/",
            "capabilities": {"bounding": capabilities, "effective": capabilities, "permitted": capabilities},
            "rlimits": [{"type": "RLIMIT_NOFILE", "hard": 1024, "soft": 1024}],
            "noNewPrivileges": true,
        },
        "root": {"path": "rootfs", "readonly": true},
        "hostname": "stockade",
        "mounts": mounts(rootless),
        "linux": linux,
    })
}

fn mounts(rootless: bool) -> Vec<Value> {
    // An ordinary user has no group 5, and may mount sysfs only in a network namespace of their own.
    let tty_group = if rootless { "" } else { ",gid=5" };
    let sysfs = match rootless {
        true => ["/sys", "none", "/sys", "rbind,nosuid,noexec,nodev,ro"],
        false => ["/sys", "sysfs", "sysfs", "nosuid,noexec,nodev,ro"],
    };
    let terminals = format!("nosuid,noexec,newinstance,ptmxmode=0666,mode=0620{tty_group}");
    let devices = "nosuid,strictatime,mode=755,size=65536k";
    let shared = "nosuid,noexec,nodev,mode=1777,size=65536k";
    let cgroups = "nosuid,noexec,nodev,relatime,ro";
    let others = [
        ["/dev", "tmpfs", "tmpfs", devices],
        ["/dev/pts", "devpts", "devpts", &terminals],
        ["/dev/shm", "tmpfs", "shm", shared],
        ["/dev/mqueue", "mqueue", "mqueue", "nosuid,noexec,nodev"],
        sysfs,
        ["/sys/fs/cgroup", "cgroup", "cgroup", cgroups],
    ];
    let mut mounts = vec![json!({"destination": "/proc", "type": "proc", "source": "proc"})];
    for [at, kind, source, options] in others {
        let options = Vec::from_iter(options.split(','));
        mounts.push(json!({"destination": at, "type": kind, "source": source, "options": options}));
    }
    mounts
}

#[cfg(test)]
mod tests {
    #[test]
    fn another_implementation_reads_both_examples() {
        for rootless in [false, true] {
            let parsed: oci_spec::runtime::Spec =
                serde_json::from_value(super::example(rootless)).unwrap();
            let mappings = parsed.linux().as_ref().unwrap().uid_mappings();
            assert_eq!(mappings.is_some(), rootless);
        }
    }
}
