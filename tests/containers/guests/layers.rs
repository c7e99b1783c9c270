//! Where the changes to a root live under gVisor.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use tar::EntryType;

use super::MIB;
use super::pods::{member, sandbox};
use crate::sandboxes::images::{layer, layout};
use crate::support::*;

fn named(bundle: Bundle) -> Bundle {
    let key = |name| format!("io.kubernetes.cri.sandbox-{name}");
    let bundle = bundle
        .annotate(&key("namespace"), "team")
        .annotate(&key("name"), "web");
    bundle.annotate(&key("uid"), "123")
}

pub fn kubelets_pod(logs: &Path) -> Bundle {
    fs::create_dir_all(logs).unwrap();
    named(sandbox()).annotate(
        "io.kubernetes.cri.sandbox-log-directory",
        logs.to_str().unwrap(),
    )
}

/// On the filesystem of Stockade's own data.
pub fn log_folder(runtime: &Runtime) -> PathBuf {
    Path::new("/var/lib")
        .join(runtime.new_id())
        .join("team_web_123")
}

pub fn writer(pod: &Container, script: &str) -> Bundle {
    let bundle = member(pod, named(Bundle::sh(script))).set("/root/readonly", false);
    bundle.without_mount("/tmp")
}

pub fn taken_in(folder: &Path) -> u64 {
    let files = fs::read_dir(folder).unwrap();
    files
        .map(|it| it.unwrap().metadata().unwrap().blocks() * 512)
        .sum()
}

#[on(runsc)]
fn a_pods_files_stay_in_its_guest_where_the_kubelet_counts_them_and_are_not_memory(
    runtime: &Runtime,
) {
    let logs = log_folder(runtime);
    host::write(logs.join(".before-the-reboot.layers"), "", 0o600);
    let pod = runtime.start(
        &kubelets_pod(&logs).annotate("io.kubernetes.cri.sandbox-memory", &(128 * MIB).to_string()),
    );
    let script = "dd if=/dev/zero of=/tmp/big bs=1M count=400 2>/dev/null && wc -c </tmp/big; exec sleep 3600";
    let bundle = writer(&pod, script).set("/linux/resources/memory/limit", 96 * MIB);
    let app = runtime.start(&bundle);
    app.wait_for(&(400 * MIB).to_string());
    assert!(!bundle.in_image("/tmp/big").exists());
    assert!(taken_in(&logs) >= 400 * MIB);
    assert_eq!(runtime.run(&writer(&pod, "ls /tmp")).ok(), "");
    assert_eq!(app.status(), "running");

    drop(app);
    wait_until("the room is given back", || taken_in(&logs) < 100 * MIB);
    drop(pod);
    assert!(host::entries(&logs).is_empty());
}

#[on(runsc)]
fn a_pods_files_stay_on_the_host_where_the_kubelet_would_not_count_them(runtime: &Runtime) {
    let misnamed = log_folder(runtime).with_file_name("other");
    let _apart = host::Mount::tmpfs(runtime.path("apart"));
    for logs in [misnamed, runtime.path("apart/team_web_123")] {
        let pod = runtime.start(&kubelets_pod(&logs));
        let bundle = writer(&pod, "echo text >/tmp/file");
        runtime.run(&bundle).ok();
        assert_eq!(host::read(bundle.in_image("/tmp/file")), "text");
        assert!(host::entries(&logs).is_empty());
    }
}

#[on(runsc)]
fn the_files_of_one_command_are_bounded_as_a_disk_is_and_are_not_memory(runtime: &Runtime) {
    runtime.tier_policy("disk_max = '300m'");
    let (data, image) = (log_folder(runtime), layout(runtime, json!({}), &[]));
    let write = |count: u32| {
        let script = format!("dd if=/dev/zero of=/tmp/big bs=1M count={count} && wc -c </tmp/big");
        let command = runtime
            .with_data(&data)
            .args(["do", "--memory", "96m", "--image"]);
        command.arg(&image).args(["sh", "-c", &script]).run()
    };
    assert_eq!(write(280).ok(), (280 * MIB).to_string());
    write(320).fails("No space left");
    let left = Cmd::new("find")
        .arg(data.join("guest-layers"))
        .args(["-mindepth", "2"]);
    assert_eq!(left.run().ok(), "");
}

#[on(runsc)]
fn only_a_fast_root_keeps_its_files_from_the_host(runtime: &Runtime) {
    for (options, is_on_host) in [("", true), ("--fast-root", false)] {
        let sandbox = runtime.sandbox(options);
        assert_eq!(
            sandbox.sh("echo text >/work/file; cat /work/file").ok(),
            "text"
        );
        let state = runtime.cmd(["state", &sandbox.name]).run().json();
        let root = state["rootfs"].as_str().unwrap();
        let file = format!(
            "/proc/{}/root{root}/work/file",
            runtime.supervisor_of(&sandbox)
        );
        assert_eq!(Path::new(&file).exists(), is_on_host);
    }
}

#[on(runsc)]
fn a_packed_image_shows_what_the_file_server_would_and_is_packed_once(runtime: &Runtime) {
    let entries = [
        ("data", EntryType::Directory, ""),
        ("data/file", EntryType::Regular, "text"),
        ("data/empty", EntryType::Regular, ""),
        ("data/hard", EntryType::Link, "data/file"),
        ("data/soft", EntryType::Symlink, "file"),
        ("etc/hosts", EntryType::Regular, "the builder's"),
    ];
    let (data, image) = (
        log_folder(runtime),
        layout(runtime, json!({}), &[layer(&entries)]),
    );
    let stockade = runtime.with_data(&data);
    let look = "stat -c '%n %F %a %u:%g %h %s %Y' /data/*; stat -c '%a %u' / /tmp /work; cat /data/soft /etc/hosts; ls -A /";
    let served = Sandbox::create(
        stockade.clone(),
        runtime.new_id(),
        &format!("--image {}", image.display()),
    );
    let expected = served.cmd("exec", ["--", "sh", "-c", look]).run().ok();
    let packs = || {
        Cmd::new("find")
            .arg(&data)
            .args(["-name", "rootfs.*", "-printf", "%f %i\n"])
            .run()
            .ok()
    };
    assert_eq!(packs(), "");

    let once = |script: &str| {
        stockade
            .clone()
            .args(["do", "--image"])
            .arg(&image)
            .args(["sh", "-c", script])
    };
    for mut running in [(); 3].map(|()| once(look).spawn()) {
        let output = running.wait();
        assert_eq!((output.ok(), &*output.stderr), (expected.clone(), ""));
    }
    let pack = packs();
    assert!(
        pack.starts_with("rootfs.erofs ") && pack.lines().count() == 1,
        "{pack}"
    );

    runtime.tier_policy("root_user = 'contain'");
    let change = "echo more >>/data/file; rm /data/empty; mv /data/soft /data/moved; cat /data/moved; ls /data";
    assert_eq!(once(change).run().ok(), "textmore\nfile\nhard\nmoved");
    assert_eq!(once("cat /data/file").run().ok(), "text");
    assert_eq!(packs(), pack);
    let packed = Cmd::new("find")
        .arg(&data)
        .args(["-name", "rootfs.erofs"])
        .run()
        .ok();
    fs::write(packed, [0; 8192]).unwrap();
    once("true").run().fails("rootfs.erofs");
}
