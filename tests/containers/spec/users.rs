//! User namespaces and idmapped mounts.

use std::os::unix::fs::{MetadataExt, chown};

use crate::support::{host::Mount, *};

const BASE: u32 = 100_000;

fn mapping(from: u32, to: u32) -> Value {
    json!([{"containerID": from, "hostID": to, "size": 65536}])
}

/// Binds a folder at `/data` with `file` and `inner/file`, which is on a mount of its own. Both
/// belong to 1:2. The workload prints their owners.
fn owners(bundle: Bundle, options: &[&str], map: Option<Value>) -> (Bundle, Mount) {
    let inner = Mount::tmpfs(bundle.path("data/inner"));
    for file in ["data/file", "data/inner/file"] {
        host::write(bundle.path(file), "", 0o644);
        chown(bundle.path(file), Some(1), Some(2)).unwrap();
    }
    let options = [&["rbind"], options].concat();
    let mut mount = json!({"source": "data", "destination": "/data", "options": options});
    if let Some(map) = map {
        (mount["uidMappings"], mount["gidMappings"]) = (map.clone(), map);
    }
    let args = ["stat", "-c", "%u:%g", "/data/file", "/data/inner/file"];
    (bundle.args(args).push("/mounts", mount), inner)
}

#[on(trusted, standard, runc)]
fn root_in_a_user_namespace_is_an_ordinary_user_outside(runtime: &Runtime) {
    let container = runtime.start(&Bundle::idle().user_namespace(BASE));
    let on_host = host::status_field(container.pid, "Uid").unwrap();
    assert!(on_host.starts_with("100000\t"), "{on_host}");
    let report = container.exec(["probe", "report"]).report();
    report.has(&[("uid", "0"), ("gid", "0"), ("uid_map", "0 100000 65536")]);
    container
        .sh("echo >/dev/null && echo >/dev/stdout && touch /etc/new")
        .ok();
}

/// Pods do this. The mappings need not be repeated.
#[on(trusted, standard, runc)]
fn a_user_namespace_is_joined_by_path_along_with_others(runtime: &Runtime) {
    let first = runtime.start(&Bundle::idle().user_namespace(BASE));
    let bundle = Bundle::probe("report")
        .user_namespace(BASE)
        .unset("/linux/uidMappings")
        .unset("/linux/gidMappings")
        .user(5, 5)
        .join("user", first.namespace("user"))
        .join("network", first.namespace("net"))
        .join("pid", first.namespace("pid"));
    let report = runtime.run(&bundle).report();
    report.has(&[("uid", "5"), ("uid_map", "0 100000 65536")]);
    assert_ne!(&report["pid"], "1");
}

#[on(trusted, standard, runc)]
fn a_bind_source_need_not_be_within_the_mapped_roots_reach(runtime: &Runtime) {
    let bundle = Bundle::new(["cat", "/data/file"]).user_namespace(BASE);
    host::write(bundle.path("private/data/file"), "text", 0o644);
    host::set_mode(bundle.path("private"), 0o700);
    let source = bundle.path("private/data");
    assert_eq!(runtime.run(&bundle.bind(source, "/data", &[])).ok(), "text");
}

#[on(trusted, standard, runc)]
fn what_is_written_through_an_idmapped_mount_belongs_to_the_unmapped_user(runtime: &Runtime) {
    let (bundle, _inner) = owners(
        Bundle::idle().user_namespace(BASE),
        &[],
        Some(mapping(0, BASE)),
    );
    let bundle = bundle.args(["touch", "/data/new"]);
    runtime.run(&bundle).ok();
    assert_eq!(bundle.path("data/new").metadata().unwrap().uid(), 0);
}

#[on(trusted, runc)]
fn an_idmapped_mount_shifts_owners_and_ridmap_goes_all_the_way_down(runtime: &Runtime) {
    let mapped = || Bundle::idle().user_namespace(BASE);
    for (bundle, options, map, expected) in [
        (mapped(), &[][..], None, "65534:65534\n65534:65534"),
        (
            mapped(),
            &[],
            Some(mapping(0, BASE + 10)),
            "11:12\n65534:65534",
        ),
        (mapped(), &["idmap"], None, "1:2\n65534:65534"),
        (mapped(), &["ridmap"], None, "1:2\n1:2"),
        (
            Bundle::idle(),
            &["idmap"],
            Some(mapping(0, 500)),
            "501:502\n1:2",
        ),
        (
            Bundle::idle(),
            &["ridmap"],
            Some(mapping(1, 500)),
            "500:501\n500:501",
        ),
    ] {
        let (bundle, _inner) = owners(bundle, options, map);
        assert_eq!(runtime.run(&bundle).ok(), expected, "{options:?}");
    }
}

#[on(trusted, runc)]
fn an_idmapped_mount_takes_the_mappings_of_a_joined_namespace(runtime: &Runtime) {
    let first = runtime.start(&Bundle::idle().user_namespace(BASE));
    let bundle = Bundle::idle()
        .user_namespace(BASE)
        .join("user", first.namespace("user"));
    let bundle = bundle
        .unset("/linux/uidMappings")
        .unset("/linux/gidMappings");
    let (bundle, _inner) = owners(bundle, &["ridmap"], None);
    assert_eq!(runtime.run(&bundle).ok(), "1:2\n1:2");
}

#[on(trusted, runc)]
fn a_joined_network_namespace_need_not_belong_to_the_user_namespace(runtime: &Runtime) {
    let network = runtime.start(&Bundle::idle());
    let users = runtime.start(&Bundle::idle().user_namespace(BASE));
    let bundle = || Bundle::idle().user_namespace(BASE).without_mount("/sys");
    for bundle in [bundle(), bundle().join("user", users.namespace("user"))] {
        let container = runtime.start(&bundle.join("network", network.namespace("net")));
        let seen = container.exec(["readlink", "/proc/self/ns/net"]).ok();
        assert_eq!(seen, host::namespace(network.pid, "net"));
    }
}

#[on(trusted, runc)]
fn mappings_that_cannot_work_are_errors(runtime: &Runtime) {
    let bundle = || Bundle::sh("true");
    runtime
        .run(&bundle().new_namespace("user"))
        .fails("mapping");
    runtime
        .run(&bundle().user_namespace(BASE).user(70_000, 0))
        .exits(1);
    runtime
        .run(&bundle().volume("data", &["idmap"]))
        .fails("map");
}

#[on(trusted)]
fn a_user_namespace_need_not_map_root(runtime: &Runtime) {
    let map = json!([{"containerID": 1000, "hostID": BASE, "size": 1}]);
    let bundle = Bundle::idle()
        .user_namespace(BASE)
        .user(1000, 1000)
        .without_mount("/dev/pts");
    let bundle = bundle
        .set("/linux/uidMappings", map.clone())
        .set("/linux/gidMappings", map);
    assert_eq!(runtime.start(&bundle).sh("id -u; id -g").ok(), "1000\n1000");
}
