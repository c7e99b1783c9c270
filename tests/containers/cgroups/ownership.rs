//! Two containers can name one cgroup. Neither ever shares it, or harms the other.

use crate::support::{cgroups::*, *};

fn at(path: &str, bundle: Bundle) -> Bundle {
    bundle.set("/linux/cgroupsPath", path)
}

#[on(trusted)]
fn a_cgroup_in_use_is_refused_and_its_container_is_unharmed(runtime: &Runtime) {
    let path = path_named(&runtime.new_id());
    let first = runtime.start(&limited(
        at(&path, Bundle::idle()),
        json!({"pids": {"limit": 30}}),
    ));
    let second = limited(
        at(&path, Bundle::sh("echo ran")),
        json!({"pids": {"limit": 5}}),
    );
    runtime
        .run(&second)
        .fails("container's cgroup is not empty");
    assert_eq!(first.sh("echo alive").ok(), "alive");
    assert_eq!(first.pids_limit(), "30");
}

#[on(trusted)]
fn the_same_id_under_another_state_root_does_not_share_the_cgroup(runtime: &Runtime) {
    let bundle = Bundle::idle().set("/linux/cgroupsPath", Value::Null);
    let first = runtime.start(&bundle);
    let elsewhere = Runtime::new(Target::Trusted);
    let second = elsewhere
        .cmd(["run", "--bundle"])
        .arg(bundle.folder())
        .arg(&first.id);
    second.run().fails("container's cgroup is not empty");
    assert_eq!(first.status(), "running");
}

#[on(trusted)]
fn a_stopped_container_spares_the_successor_in_its_cgroup(runtime: &Runtime) {
    let path = path_named(&runtime.new_id());
    let stopped = runtime.start(&limited(
        at(&path, Bundle::sh("true")),
        json!({"pids": {"limit": 3}}),
    ));
    stopped.wait().ok();
    let successor = runtime.start(&at(&path, Bundle::idle()));
    stopped.cmd("kill", &["--all"]).arg("KILL").run();
    stopped.call("delete", &[]).ok();
    successor
        .exec(["probe", "fork", "5"])
        .report()
        .has(&[("forked", "5")]);
}

#[on(trusted)]
fn a_scopes_name_is_a_scope_or_an_error_even_without_the_flag(runtime: &Runtime) {
    let id = runtime.new_id();
    let bundle = at(
        &format!("pods-a.slice:test:{id}"),
        Bundle::new(["cat", "/proc/self/cgroup"]),
    );
    let output = runtime
        .with_bundle(runtime.cmd(["--systemd-cgroup=false", "run"]), &bundle)
        .run();
    match host::uses_systemd() {
        true => assert_eq!(
            output.ok(),
            format!("0::/pods.slice/pods-a.slice/test-{id}.scope")
        ),
        false => assert_eq!(output.fails("names a systemd scope").stdout, ""),
    }
}

#[on(trusted)]
fn a_cgroup_path_cannot_leave_its_tree(runtime: &Runtime) {
    let path = path_named(&format!("../{}", runtime.new_id()));
    let output = runtime.run(&at(&path, Bundle::sh("echo ran")));
    assert_eq!(output.fails("..").stdout, "");
}
