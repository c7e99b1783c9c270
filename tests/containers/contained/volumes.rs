//! Whose rights it has on each kind of bind, and what the next container finds there.

use std::fs;

use super::*;

const FIRST: &str = "echo a >/data/roots && chown user:user /data && chmod 700 /data && su user -c 'umask 77; echo b >/data/users'";
const NEXT: &str = "cat /data/roots && su user -c 'cat /data/users' && echo $(stat -c %u /data/*)";

/// A folder in an engine's, on a filesystem that is only the engine's.
fn engines(path: &str) -> host::Mount {
    host::Mount::tmpfs(path.replace("NAME", &host::unique_name()))
}

fn keeps_data(runtime: &Runtime, data: &Path) {
    let bundle = |script| as_docker(Bundle::sh(script)).bind(data, "/data", &[]);
    runtime.run(&bundle(FIRST)).ok();
    assert_eq!(runtime.run(&bundle(NEXT)).ok(), "a\nb\n0 1000");
}

fn in_pod(bundle: Bundle, uid: &str) -> Bundle {
    bundle
        .annotate("io.kubernetes.cri.sandbox-name", "pod")
        .annotate("io.kubernetes.cri.sandbox-uid", uid)
}

#[on(standard, runsc, microvm)]
fn an_engines_volume_stores_the_ids_as_the_image_does(runtime: &Runtime) {
    let volume = engines("/var/lib/docker/volumes/NAME/_data");
    keeps_data(runtime.tier_policy(CONTAIN), &volume.0);
    assert_eq!(
        [owner(volume.0.join("roots")), owner(volume.0.join("users"))],
        [(0, 0), (1000, 1000)]
    );
}

#[on(standard, runsc, microvm)]
fn in_an_owned_folder_root_is_the_owner_and_the_rest_are_reserved(runtime: &Runtime) {
    let top = folder(1234, 0o755);
    let data = top.join("data");
    fs::create_dir(&data).unwrap();
    give(&data, 1234, 0o755);
    runtime
        .tier_policy(CONTAIN)
        .run(&Bundle::sh(FIRST).bind(&data, "/data", &[]))
        .fails("Permission denied");
    let id = runtime.audit()[0]["id"].as_str().unwrap().to_owned();
    assert_contains(
        &runtime.cmd(["why", &id]).run().ok(),
        "above that volume to owned_host_paths",
    );
    keeps_data(
        runtime.tier_policy(&format!("{CONTAIN}\nowned_host_paths = [{top:?}]")),
        &data,
    );
    assert_eq!(
        [owner(data.join("roots")), owner(data.join("users"))],
        [(1234, 1234), (STORED + 1000, STORED + 1000)]
    );
}

#[on(standard, runsc, microvm)]
fn on_any_other_bind_it_is_65532(runtime: &Runtime) {
    let bundle = Bundle::sh("mkdir /data/a && echo a >/data/a/b && (chown 1000 /data/a/b; true)")
        .volume("data", &[]);
    runtime.tier_policy(CONTAIN).run(&bundle).ok();
    assert_eq!(owner(bundle.path("data/a/b")), (65532, 65532));
}

#[on(standard, runsc, microvm)]
fn the_user_that_root_becomes_reads_its_pods_secret(runtime: &Runtime) {
    let volume = engines("/var/lib/kubelet/pods/1/volumes/kubernetes.io~secret/NAME");
    file(volume.0.join("key"), 0, 0o400);
    let bundle = Bundle::new(["cat", "/secret/key"]).bind(&volume.0, "/secret", &["ro"]);
    assert_eq!(runtime.run(&in_pod(bundle.clone(), "1")).ok(), "canary");
    runtime.run(&in_pod(bundle, "2")).fails("Permission denied");

    let other = engines("/var/lib/kubelet/pods/1/volumes/kubernetes.io~csi/NAME");
    file(other.0.join("key"), 0, 0o400);
    runtime
        .run(&in_pod(
            Bundle::new(["cat", "/data/key"]).bind(&other.0, "/data", &["ro"]),
            "1",
        ))
        .fails("Permission denied");
}

#[on(standard)]
fn a_hosts_folder_in_the_place_of_a_volume_is_not_the_engines(runtime: &Runtime) {
    let data = folder(0, 0o755);
    file(data.join("key"), 0, 0o600);
    let volume = engines("/var/lib/kubelet/pods/1/volumes/kubernetes.io~empty-dir/NAME");
    file(volume.0.join("key"), 0, 0o600);
    let read_through = |source: &Path, place: &str, pod: &str| {
        let place = place.replace("NAME", &host::unique_name());
        fs::create_dir_all(&place).unwrap();
        let part = host::Mount::new(&["--bind", source.to_str().unwrap()], place);
        let bundle = Bundle::new(["cat", "/data/key"]).bind(&part.0, "/data", &[]);
        let keys = format!("{CONTAIN}\nallowed_host_paths = ['/var/lib']");
        runtime.tier_policy(&keys).run(&if pod.is_empty() {
            bundle
        } else {
            in_pod(bundle, pod)
        })
    };
    let part = "/var/lib/kubelet/pods/1/volume-subpaths/NAME/main/0";
    assert_eq!(read_through(&volume.0, part, "1").ok(), "canary");
    read_through(&volume.0, part, "2").fails("Permission denied");
    read_through(&data, part, "1").fails("Permission denied");
    read_through(&data, "/var/lib/docker/volumes/NAME/_data", "").fails("Permission denied");
}
