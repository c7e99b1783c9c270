//! Pulling images, from Debian's `docker-registry`.

mod choices;
mod credentials;
mod faults;
mod jail;
mod transport;

use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};

use crate::support::registry::{IDENTITY_TOKEN, PASSWORD, USER, layer, shell_layer};
use crate::support::user::User;
use crate::support::*;

/// Stockade with a cache of its own, Docker's configuration in `docker`, and no engine but those in `bin`.
fn stockade(runtime: &Runtime) -> Cmd {
    let path = format!("PATH={}", runtime.path("bin").display());
    let own = runtime.stockade().under(Cmd::new("env").arg(path));
    with_data(own, &runtime.path("data")).env("DOCKER_CONFIG", runtime.path("docker"))
}

fn with_data(command: Cmd, folder: &Path) -> Cmd {
    for folder in [folder, "/var/lib/stockade".as_ref()] {
        fs::create_dir_all(folder).unwrap();
    }
    let bind = format!("mount --bind {} /var/lib/stockade", folder.display());
    let private = Cmd::new("unshare").args(["--mount", "--propagation", "slave"]);
    without_proxy(command.after(&bind).under(private))
}

/// The machine's own proxy is out of reach here.
fn without_proxy(command: Cmd) -> Cmd {
    let proxies = [
        "HTTPS_PROXY",
        "https_proxy",
        "HTTP_PROXY",
        "http_proxy",
        "NO_PROXY",
        "no_proxy",
    ];
    proxies.iter().fold(command, |it, name| it.env(name, ""))
}

fn pull(runtime: &Runtime, name: &str) -> Cmd {
    stockade(runtime).args(["image", "pull", name])
}

/// Prints the image's `/note`.
fn read_note(stockade: Cmd, name: &str, options: &str) -> Cmd {
    let start = stockade.args(["do", "--image", name]);
    start
        .args(options.split_whitespace())
        .args(["--", "sh", "-c", "cat /note"])
}

fn push_note(registry: &Registry, name: &str, note: &str) -> Value {
    let layers = [shell_layer(), layer(&[("note", note.as_bytes())])];
    registry.push(name, json!({}), &layers)
}

/// A layer that does not shrink.
fn noise(mebibytes: usize) -> Vec<u8> {
    let mut bytes = vec![0; mebibytes << 20];
    fs::File::open("/dev/urandom")
        .unwrap()
        .read_exact(&mut bytes)
        .unwrap();
    layer(&[("noise", &bytes)])
}

fn names(runtime: &Runtime) -> Vec<String> {
    let listed = stockade(runtime)
        .args(["image", "list", "--format", "json"])
        .run()
        .json();
    let name = |row: &Value| row["name"].as_str().unwrap().to_owned();
    listed.as_array().unwrap().iter().map(name).collect()
}

fn downloads(runtime: &Runtime) -> Vec<PathBuf> {
    host::entries(&runtime.path("data/images/downloads"))
}

/// The header Range, or a dash, of each request for this blob.
fn ranges(registry: &Registry, descriptor: &Value) -> Vec<String> {
    let (log, digest) = (registry.log(), descriptor["digest"].as_str().unwrap());
    let lines = log.lines().filter(|it| it.contains(digest));
    lines
        .map(|it| it.split(' ').nth(3).unwrap().into())
        .collect()
}

fn configure(folder: &Path, config: Value) {
    host::write(folder.join("config.json"), config.to_string(), 0o644);
}

/// Docker's configuration after `docker login`.
fn logged_in(registry: &str, password: &str) -> Value {
    use base64::prelude::*;
    json!({"auths": {registry: {"auth": BASE64_STANDARD.encode(format!("{USER}:{password}"))}}})
}

/// Starts a pull of which the first layer stops half way, and returns once that half is stored.
fn stalled(runtime: &Runtime, registry: &Registry, name: &str, image: &Value) -> Running {
    registry.fault("stall");
    let (pulling, first) = (pull(runtime, name).spawn(), &image["layers"][0]);
    let half = first["size"].as_u64().unwrap() / 2;
    let has_half = |file: &PathBuf| file.metadata().is_ok_and(|it| it.len() == half);
    wait_until("half is stored", || downloads(runtime).iter().any(has_half));
    pulling
}

fn child_of(pid: u32) -> u32 {
    let children = host::read(format!("/proc/{pid}/task/{pid}/children"));
    let is_puller =
        |it: &u32| host::status_field(*it, "Name").is_some_and(|it| it == "stockade-pull");
    let mut children = children.split_whitespace().map(|it| it.parse().unwrap());
    children.find(is_puller).unwrap()
}
