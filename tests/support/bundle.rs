//! Bundles like an engine's: root with a few capabilities, in a writable busybox image.

use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use serde_json::{Value, json};

use super::{host, programs};

/// A folder with a rootfs, and a config that is written each time the bundle is used.
/// Settings are addressed by JSON pointer, and missing objects on the way are made.
/// A clone has a config of its own, and the same folder.
#[derive(Clone)]
#[must_use]
pub struct Bundle {
    pub config: Value,
    folder: PathBuf,
}

impl Bundle {
    pub fn new(args: impl IntoIterator<Item: AsRef<str>>) -> Self {
        let folder = programs::scratch().join(host::unique_name());
        make_rootfs(&folder.join("rootfs"));
        let config = default_config();
        Self { config, folder }.args(args)
    }

    pub fn sh(script: &str) -> Self {
        Self::new(["sh", "-c", script])
    }

    /// Runs the prober, which every image has as `/bin/probe`: `Bundle::probe("try io_uring")`.
    pub fn probe(words: &str) -> Self {
        Self::new(["probe"].into_iter().chain(words.split_whitespace()))
    }

    /// One process that waits to be killed. As pid 1 it ignores SIGTERM.
    pub fn idle() -> Self {
        Self::new(["sleep", "3600"])
    }

    pub fn args(self, args: impl IntoIterator<Item: AsRef<str>>) -> Self {
        let args = args.into_iter().map(|arg| json!(arg.as_ref()));
        self.set("/process/args", args.collect::<Value>())
    }

    pub fn set(mut self, pointer: &str, value: impl Into<Value>) -> Self {
        *self.slot(pointer) = value.into();
        self
    }

    /// Appends to a list.
    pub fn push(mut self, pointer: &str, value: impl Into<Value>) -> Self {
        match self.slot(pointer) {
            Value::Array(list) => list.push(value.into()),
            other => *other = json!([value.into()]),
        }
        self
    }

    pub fn unset(mut self, pointer: &str) -> Self {
        let (parent, key) = pointer.rsplit_once('/').unwrap();
        self.slot(parent).as_object_mut().unwrap().remove(key);
        self
    }

    pub fn annotate(mut self, key: &str, value: &str) -> Self {
        self.config["annotations"][key] = value.into();
        self
    }

    pub fn user(self, uid: u32, gid: u32) -> Self {
        self.set("/process/user", json!({"uid": uid, "gid": gid}))
    }

    /// Adds capabilities to the bounding, effective and permitted sets.
    pub fn grant(mut self, capabilities: &[&str]) -> Self {
        for set in ["bounding", "effective", "permitted"] {
            for capability in capabilities {
                self = self.push(&format!("/process/capabilities/{set}"), *capability);
            }
        }
        self
    }

    /// A profile shaped like the ones that engines send: a long allowlist, and ENOSYS for clone3.
    pub fn engine_seccomp(self) -> Self {
        let profile = include_str!("engine-seccomp.json");
        self.set("/linux/seccomp", profile.parse::<Value>().unwrap())
    }

    pub fn mount(self, kind: &str, destination: &str, options: &[&str]) -> Self {
        self.push("/mounts", mount(kind, kind, destination, options))
    }

    /// `options` follow `rbind`.
    pub fn bind(self, source: impl AsRef<Path>, destination: &str, options: &[&str]) -> Self {
        let source = source.as_ref().to_str().unwrap();
        let options = [&["rbind"], options].concat();
        self.push("/mounts", mount("bind", source, destination, &options))
    }

    /// Binds a new folder that anyone can write at `/NAME`. On the host it is `path(NAME)`.
    pub fn volume(self, name: &str, options: &[&str]) -> Self {
        let source = self.path(name);
        fs::create_dir_all(&source).unwrap();
        host::set_mode(&source, 0o777);
        self.bind(source, &format!("/{name}"), options)
    }

    /// Shows the host's `/usr`, with what its programs need to start.
    pub fn host_programs(self) -> Self {
        let folders = ["/usr", "/lib", "/lib64"].into_iter();
        let present = folders.filter(|it| Path::new(it).exists());
        present.fold(self, |bundle, it| bundle.bind(it, it, &["ro"]))
    }

    pub fn without_mount(self, destination: &str) -> Self {
        self.without("/mounts", "destination", destination)
    }

    pub fn without_namespace(self, kind: &str) -> Self {
        self.without("/linux/namespaces", "type", kind)
    }

    pub fn new_namespace(self, kind: &str) -> Self {
        self.push("/linux/namespaces", json!({"type": kind}))
    }

    pub fn join(self, kind: &str, path: impl AsRef<Path>) -> Self {
        let entry = json!({"type": kind, "path": path.as_ref()});
        self.without_namespace(kind)
            .push("/linux/namespaces", entry)
    }

    /// A new user namespace whose 65536 ids start at `host_id`, which also gets the image.
    pub fn user_namespace(self, host_id: u32) -> Self {
        // Not the programs: they are hard links that all bundles share.
        for folder in ["", "etc", "root", "var"] {
            let owner = Some(host_id);
            std::os::unix::fs::chown(self.rootfs().join(folder), owner, owner).unwrap();
        }
        let map = json!([{"containerID": 0, "hostID": host_id, "size": 65536}]);
        self.new_namespace("user")
            .set("/linux/uidMappings", map.clone())
            .set("/linux/gidMappings", map)
    }

    /// Adds a hook that runs shell code.
    pub fn hook(self, stage: &str, script: &str) -> Self {
        let hook = json!({"path": "/bin/sh", "args": ["sh", "-c", script]});
        self.push(&format!("/hooks/{stage}"), hook)
    }

    /// Writes a file into the image.
    pub fn file(self, path: &str, content: &str, mode: u32) -> Self {
        host::write(self.in_image(path), content, mode);
        self
    }

    /// Makes a symlink in the image, in place of any file or empty folder.
    pub fn link(self, path: &str, target: impl AsRef<Path>) -> Self {
        let path = self.in_image(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        let _ = fs::remove_file(&path).or_else(|_| fs::remove_dir(&path));
        symlink(target, path).unwrap();
        self
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// A path in the bundle's folder, outside the image.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    pub fn rootfs(&self) -> PathBuf {
        self.path("rootfs")
    }

    /// Where the host sees one of the image's paths.
    pub fn in_image(&self, path: &str) -> PathBuf {
        self.rootfs().join(path.trim_start_matches('/'))
    }

    /// Writes `config.json` for one container. Its cgroup is named after `id`, unless the test
    /// has set `/linux/cgroupsPath` (null asks for the runtime's default).
    pub fn write(&self, id: &str) -> &Path {
        let mut config = self.config.clone();
        if let Some(linux) = config["linux"].as_object_mut() {
            let parent = if host::uses_systemd() {
                "system.slice:test:"
            } else {
                "/"
            };
            linux
                .entry("cgroupsPath")
                .or_insert(format!("{parent}{id}").into());
        }
        host::write(self.path("config.json"), config.to_string(), 0o644);
        &self.folder
    }

    fn without(mut self, list: &str, key: &str, value: &str) -> Self {
        let list = self.slot(list).as_array_mut().unwrap();
        list.retain(|entry| entry[key] != value);
        self
    }

    fn slot(&mut self, pointer: &str) -> &mut Value {
        let keys = pointer.split('/').skip(1);
        keys.fold(&mut self.config, |value, key| match key.parse::<usize>() {
            Ok(index) if value.is_array() => &mut value[index],
            _ => &mut value[key],
        })
    }
}

fn make_rootfs(root: &Path) {
    for folder in ["bin", "dev", "proc", "root", "sys", "tmp", "var/tmp"] {
        fs::create_dir_all(root.join(folder)).unwrap();
    }
    host::set_mode(root.join("tmp"), 0o1777);
    let (busybox, applets) = programs::busybox();
    fs::hard_link(busybox, root.join("bin/busybox")).unwrap();
    fs::hard_link(programs::probe(), root.join("bin/probe")).unwrap();
    for applet in applets {
        symlink("busybox", root.join("bin").join(applet)).unwrap();
    }
    let users = "root:x:0:0::/root:/bin/sh\nuser:x:1000:1000::/home/user:/bin/sh\n";
    host::write(root.join("etc/passwd"), users, 0o644);
    host::write(root.join("etc/group"), "root:x:0:\nuser:x:1000:\n", 0o644);
}

fn mount(kind: &str, source: &str, destination: &str, options: &[&str]) -> Value {
    json!({"type": kind, "source": source, "destination": destination, "options": options})
}

fn default_config() -> Value {
    let capabilities = [
        "CHOWN",
        "DAC_OVERRIDE",
        "KILL",
        "SETGID",
        "SETUID",
        "NET_BIND_SERVICE",
    ];
    let capabilities = capabilities.map(|name| format!("CAP_{name}"));
    let namespaces = ["mount", "pid", "network", "ipc", "uts"].map(|kind| json!({"type": kind}));
    let kernel = |kind, destination, options: &str| {
        mount(
            kind,
            kind,
            destination,
            &options.split(',').collect::<Vec<_>>(),
        )
    };
    json!({
        "ociVersion": "1.2.0",
        "root": {"path": "rootfs"},
        "process": {
            "user": {"uid": 0, "gid": 0},
            "cwd": "/",
            "env": ["PATH=/bin"],
            "capabilities": {
                "bounding": capabilities, "effective": capabilities, "permitted": capabilities,
            },
        },
        "mounts": [
            kernel("proc", "/proc", "nosuid,noexec,nodev"),
            kernel("tmpfs", "/dev", "nosuid,strictatime,mode=755,size=65536k"),
            kernel("devpts", "/dev/pts", "nosuid,noexec,newinstance,ptmxmode=0666,mode=0620,gid=5"),
            kernel("tmpfs", "/dev/shm", "nosuid,noexec,nodev,mode=1777,size=65536k"),
            kernel("mqueue", "/dev/mqueue", "nosuid,noexec,nodev"),
            kernel("sysfs", "/sys", "nosuid,noexec,nodev,ro"),
        ],
        "linux": {
            "namespaces": namespaces,
            "resources": {"devices": [{"allow": false, "access": "rwm"}]},
        },
    })
}
