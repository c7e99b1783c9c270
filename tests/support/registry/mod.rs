//! Debian's `docker-registry`, on loopback or in the test internet. The script beside this file runs it.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU16, Ordering};

use super::{Cmd, Internet, Running, Value, host, programs};

pub const USER: &str = "ada";
pub const PASSWORD: &str = "open-sesame";
pub const IDENTITY_TOKEN: &str = "refresh-me";

/// What it asks of a client.
#[derive(Clone, Copy, Debug)]
pub enum Login {
    Open,
    Password,
    /// A token from its token server, which gives anybody one for `public/`.
    Token,
}

pub struct Registry {
    _servers: Running,
    name: String,
    folder: PathBuf,
}

fn script(folder: &Path) -> Cmd {
    Cmd::new(programs::repository().join("tests/support/registry/registry")).arg(folder)
}

/// A layer with these files, each a path and its contents.
pub fn layer(files: &[(&str, &[u8])]) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for &(path, contents) in files {
        let mut header = tar::Header::new_gnu();
        header.set_mode(0o755);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(0);
        header.set_size(contents.len() as u64);
        archive.append_data(&mut header, path, contents).unwrap();
    }
    archive.into_inner().unwrap()
}

/// A layer with busybox as `/bin/sh`, which knows its other programs by itself.
pub fn shell_layer() -> Vec<u8> {
    layer(&[("bin/sh", &std::fs::read(&programs::busybox().0).unwrap())])
}

impl Registry {
    /// It speaks plain HTTP, on an address of its own.
    pub fn on_loopback(login: Login) -> Self {
        static COUNT: AtomicU16 = AtomicU16::new(1);
        let [high, low] = COUNT.fetch_add(1, Ordering::Relaxed).to_be_bytes();
        let address = format!("127.5.{high}.{low}");
        Self::start(&address, &address, login, |it| it)
    }

    /// It speaks TLS. Clients need [`Internet::node`].
    pub fn on_internet(internet: &Internet, login: Login) -> Self {
        let place = |it: Cmd| internet.network.outside(it.arg(&internet.folder));
        Self::start("api.example.com", "203.0.113.10", login, place)
    }

    fn start(name: &str, address: &str, login: Login, place: impl Fn(Cmd) -> Cmd) -> Self {
        let folder = programs::scratch().join(host::unique_name());
        let login = format!("{login:?}").to_lowercase();
        let servers = place(script(&folder).args(["serve", address, &login])).spawn();
        servers.stdout.wait_for("ready");
        Self {
            _servers: servers,
            name: name.into(),
            folder,
        }
    }

    /// The first part of a reference to one of its images.
    pub fn host(&self) -> String {
        format!("{}:5000", self.name)
    }

    /// The same, by way of a server that keeps the [log](Self::log) and has the [faults](Self::fault).
    pub fn front(&self) -> String {
        format!("{}:5001", self.name)
    }

    /// An HTTP proxy that leads to it.
    pub fn proxy(&self) -> String {
        format!("http://{}:5003", self.name)
    }

    /// Stores tar archives as `NAME:TAG`. Returns the descriptors `manifest`, `config` and `layers`.
    pub fn push(&self, name: &str, settings: Value, layers: &[Vec<u8>]) -> Value {
        let store = |bytes| {
            let file = self.folder.join(host::unique_name());
            host::write(&file, bytes, 0o644);
            file
        };
        let push = script(&self.folder).args(["push", name, &settings.to_string()]);
        push.args(layers.iter().map(store)).run().json()
    }

    /// Stores an index of manifests that were pushed to the same repository.
    pub fn push_index(&self, name: &str, descriptors: Value) -> Value {
        let push = script(&self.folder).args(["index", name, &descriptors.to_string()]);
        push.run().json()
    }

    /// The file in which it keeps what a descriptor describes.
    pub fn file(&self, descriptor: &Value) -> PathBuf {
        let digits = &descriptor["digest"].as_str().unwrap()[7..];
        let blobs = self.folder.join("docker/registry/v2/blobs/sha256");
        blobs.join(&digits[..2]).join(digits).join("data")
    }

    /// `front.py` lists them, and the empty one is none.
    pub fn fault(&self, fault: &str) {
        host::write(self.folder.join("fault"), fault, 0o644);
    }

    /// A line for each request: its method, its path, and its headers Host, Range and Authorization or a dash.
    pub fn log(&self) -> String {
        host::read(self.folder.join("log"))
    }
}
