//! The helpers on the host, as the kernel reports them.

use std::fs;
use std::io::ErrorKind;

use super::{export, helper};
use crate::support::*;

const NAMESPACES: [&str; 6] = ["mnt", "pid", "net", "ipc", "uts", "cgroup"];

fn mask(pid: u32, field: &str) -> u64 {
    u64::from_str_radix(&host::status_field(pid, field).unwrap(), 16).unwrap()
}

fn words(pid: u32, field: &str) -> Vec<String> {
    host::status_field(pid, field)
        .unwrap()
        .split_whitespace()
        .map(String::from)
        .collect()
}

fn names(folder: impl AsRef<std::path::Path>) -> Vec<String> {
    let entries = host::entries(folder.as_ref());
    let mut names: Vec<_> = entries
        .iter()
        .map(|path| path.file_name().unwrap().to_str().unwrap().to_owned())
        .collect();
    names.sort();
    names
}

#[on(microvm)]
fn qemu_and_virtiofsd_are_jailed(runtime: &Runtime) {
    let container = runtime.start(&Bundle::idle());
    let (qemu, virtiofsd) = (helper(&container, "qemu"), helper(&container, "virtiofsd"));
    for thread in names(format!("/proc/{qemu}/task")) {
        let thread = thread.parse().unwrap();
        // One of QEMU's workers may have ended since the listing.
        let Some(filtering) = host::status_field(thread, "Seccomp") else {
            continue;
        };
        assert_eq!(filtering, "2");
    }
    assert_eq!(words(qemu, "Uid"), ["65533"; 4]);
    assert_eq!(words(qemu, "Gid"), ["65533"; 4]);
    assert_eq!(words(qemu, "Groups"), [""; 0]);
    for set in ["CapInh", "CapPrm", "CapEff", "CapBnd", "CapAmb"] {
        assert_eq!(mask(qemu, set), 0, "{set}");
    }
    // CHOWN, DAC_OVERRIDE, FOWNER, FSETID, SETGID and SETUID.
    assert_eq!(mask(virtiofsd, "CapPrm"), 0b1101_1011);

    let filters = |pid| {
        host::status_field(pid, "Seccomp_filters")
            .unwrap()
            .parse::<u32>()
            .unwrap()
    };
    for (pid, other) in [(qemu, virtiofsd), (virtiofsd, qemu)] {
        assert_eq!(words(pid, "NoNewPrivs"), ["1"]);
        assert!(filters(pid) > filters(std::process::id()));
        for kind in NAMESPACES {
            for outsider in [std::process::id(), container.pid, other] {
                assert_ne!(host::namespace(pid, kind), host::namespace(outsider, kind));
            }
        }
    }
    let root = format!("/proc/{qemu}/root");
    assert_eq!(names(&root), ["dev", "etc", "guest", "lib", "lib64", "usr"]);
    assert_eq!(names(format!("{root}/etc")), ["ld.so.cache"]);
    for folder in ["", "dev", "usr"] {
        let error = fs::write(format!("{root}/{folder}/new"), "").unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ReadOnlyFilesystem, "/{folder}");
    }
}

/// Root on the host writes through virtiofsd's own view, as a guest's kernel could make it do.
#[on(microvm)]
fn the_export_holds_only_the_bundle_and_is_read_only_on_the_host(runtime: &Runtime) {
    let bundle = Bundle::idle()
        .set("/root/readonly", true)
        .set("/process/cwd", "/made/here");
    let bundle = bundle.volume("open", &[]).volume("closed", &["ro"]);
    fs::create_dir(bundle.path("closed/beneath")).unwrap();
    let _beneath = host::Mount::tmpfs(bundle.path("closed/beneath"));
    host::write(bundle.path("setting"), "on", 0o666);
    let bundle = {
        let file = bundle.path("setting");
        bundle.bind(file, "/etc/new/setting", &["ro"])
    };
    fs::create_dir(bundle.path("open/fenced")).unwrap();
    let bundle = {
        let folder = bundle.path("open/fenced");
        bundle.bind(folder, "/open/fenced", &["ro"])
    };
    let container = runtime.start(&bundle);
    assert_eq!(
        container
            .sh("pwd; cat /etc/new/setting; touch /open/file")
            .ok(),
        "/made/here\non"
    );

    container
        .sh("chmod 755 /open/file && chmod u+s /open/file")
        .fails("not permitted");

    let export = export(&container);
    assert_eq!(names(&export), ["containers", "volumes"]);
    assert_eq!(names(export.join("containers")), [container.id.as_str()]);
    let volumes = host::entries(&export.join("volumes"));
    let volume = |with| {
        volumes
            .iter()
            .find(|volume| volume.join(with).exists())
            .unwrap()
    };
    // The root, the three folders and the setting, and the user and group files that Stockade adds.
    let files = volumes.iter().filter(|it| it.is_file()).count();
    assert_eq!((volumes.len() - files, files), (4, 3), "{volumes:?}");
    fs::write(volume("file").join("new"), "").unwrap();

    let home = export.join("containers").join(&container.id);
    let setting = volumes
        .iter()
        .find(|file| fs::read(file).is_ok_and(|text| text == b"on"));
    let folders = [
        export.clone(),
        home.clone(),
        volume("made").join("tmp"),
        volume("file").join("fenced"),
        volume("beneath").clone(),
        volume("beneath").join("beneath"),
    ];
    for path in folders
        .map(|folder| folder.join("new"))
        .into_iter()
        .chain([setting.unwrap().clone()])
    {
        assert_eq!(
            fs::write(&path, "").unwrap_err().kind(),
            ErrorKind::ReadOnlyFilesystem,
            "{path:?}"
        );
    }
}

#[on(microvm)]
fn the_vm_follows_the_bundles_limits(runtime: &Runtime) {
    let limits =
        json!({"memory": {"limit": 300 << 20}, "cpu": {"quota": 90_000, "period": 100_000}});
    let container = runtime.start(&Bundle::idle().set("/linux/resources", limits));
    let seen = container
        .sh("nproc; awk '/MemTotal/ {print $2}' /proc/meminfo; uname -r; date +%s")
        .ok();
    let [cpus, memory, kernel, time] = seen.lines().collect::<Vec<_>>()[..] else {
        panic!("{seen}")
    };
    assert_eq!(cpus, "1");
    assert!(
        (300..500).contains(&(memory.parse::<u64>().unwrap() >> 10)),
        "{memory} KiB"
    );
    assert!(
        kernel.starts_with("6.12.") && kernel.contains("cloud"),
        "{kernel}"
    );
    let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
    assert!(now.abs_diff(time.parse().unwrap()) < patience().as_secs());

    let on_host = container.cgroup_value("memory.limit_in_bytes", "memory.max");
    assert!(
        (400..700).contains(&(on_host.parse::<u64>().unwrap() >> 20)),
        "{on_host}"
    );
    let in_guest = || {
        container.call("events", &["--stats"]).json()["data"]["memory"]["usage"]["limit"].clone()
    };
    assert_eq!(in_guest(), 300 << 20);
    container.call("update", &["--memory", "100m"]).ok();
    container
        .call("update", &["--memory", "301m"])
        .fails("booted with room for 300");
    assert_eq!(in_guest(), 100 << 20);
}
