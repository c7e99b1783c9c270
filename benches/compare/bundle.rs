//! The bundles that every runtime is given: what Docker would send, with pids and memory limits.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};

use serde_json::{Value, json};

use crate::Result;
use crate::runtime::succeed;

pub const SCRATCH: &str = "/tmp/compare";
const TEMPLATE: &str = include_str!("config.json");
const PROFILE: &str = include_str!("../../tests/support/engine-seccomp.json");

/// The root filesystem: busybox, and the programs in this folder.
pub fn rootfs() -> Result<PathBuf> {
    let root = Path::new(SCRATCH).join("rootfs");
    if root.exists() {
        return Ok(root);
    }
    for folder in ["bin", "dev", "etc", "proc", "sys", "data"] {
        fs::create_dir_all(root.join(folder))?;
    }
    fs::set_permissions(root.join("data"), Permissions::from_mode(0o1777))?;
    fs::write(root.join("etc/passwd"), "root:x:0:0::/root:/bin/sh\n")?;
    fs::copy("/bin/busybox", root.join("bin/busybox"))?;
    for applet in ["true", "sleep", "sh"] {
        symlink("busybox", root.join("bin").join(applet))?;
    }
    for program in ["floor", "work", "traffic"] {
        let source = format!("{}/benches/compare/{program}.c", env!("CARGO_MANIFEST_DIR"));
        succeed(
            Command::new("cc")
                .args(["-static", "-O2", &source, "-o"])
                .arg(root.join("bin").join(program)),
        )?;
    }
    Ok(root)
}

/// An archive such as `docker save` makes, of an image with these files.
pub fn image_of(root: &Path) -> Result<String> {
    let script = r#"cd "$(mktemp -d "$1.XXXX")"; tar -C "$1" -cf layer.tar .
        id=sha256:$(sha256sum <layer.tar | cut -c-64)
        echo '{"rootfs": {"type": "layers", "diff_ids": ["'$id'"]}}' >config.json
        echo '[{"Config": "config.json", "Layers": ["layer.tar"]}]' >manifest.json
        tar -cf "$1.tar" --remove-files *"#;
    succeed(Command::new("sh").args(["-ec", script, "sh"]).arg(root))?;
    Ok(format!("{}.tar", root.display()))
}

pub struct Bundle(pub Value);

impl Bundle {
    pub fn new(command: &[&str]) -> Result<Self> {
        let mut config: Value = serde_json::from_str(TEMPLATE)?;
        config["root"]["path"] = json!(rootfs()?);
        config["process"]["args"] = json!(command);
        Ok(Self(config))
    }

    pub fn with_profile(mut self) -> Result<Self> {
        self.0["linux"]["seccomp"] = serde_json::from_str(PROFILE)?;
        Ok(self)
    }

    /// As containerd annotates a pod's first container, or with `pod` one that joins the pod with that id and pid.
    pub fn in_pod(mut self, pod: Option<(&str, &str)>) -> Result<Self> {
        const LOGS: &str = "/var/lib/pods/team_bench_1";
        fs::create_dir_all(LOGS)?;
        for (key, value) in [
            ("container-type", pod.map_or("sandbox", |_| "container")),
            ("sandbox-id", pod.map_or("", |(id, _)| id)),
            ("sandbox-namespace", "team"),
            ("sandbox-name", "bench"),
            ("sandbox-uid", "1"),
            ("sandbox-log-directory", LOGS),
        ] {
            self.0["annotations"][format!("io.kubernetes.cri.{key}")] = value.into();
        }
        if let Some((_, pid)) = pod {
            let joined =
                |kind, name| json!({"type": kind, "path": format!("/proc/{pid}/ns/{name}")});
            self.0["hostname"] = "".into();
            self.0["linux"]["namespaces"] = json!([
                {"type": "mount"}, {"type": "pid"}, joined("network", "net"), joined("ipc", "ipc"), joined("uts", "uts"),
            ]);
        }
        Ok(self)
    }

    /// Writes it to a folder of its own.
    pub fn write(&self) -> Result<PathBuf> {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let folder = PathBuf::from(format!(
            "{SCRATCH}/bundle-{}",
            COUNT.fetch_add(1, Ordering::Relaxed)
        ));
        fs::create_dir_all(&folder)?;
        fs::write(folder.join("config.json"), self.0.to_string())?;
        Ok(folder)
    }
}
