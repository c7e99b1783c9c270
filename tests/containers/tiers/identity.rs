//! The user, capabilities and no_new_privs.

use super::{Batch, assert_refused, control, witness};
use crate::support::*;

const POWERLESS: [(&str, &str); 6] = [
    ("cap.bounding", "0"),
    ("cap.effective", "0"),
    ("cap.permitted", "0"),
    ("cap.inheritable", "0"),
    ("cap.ambient", "0"),
    ("no_new_privs", "1"),
];

const MOVED: [(&str, &str); 2] = [
    ("resuid", "65532 65532 65532"),
    ("resgid", "65532 65532 65532"),
];

#[on(standard, runsc, microvm)]
fn all_five_capability_sets_are_empty_and_no_new_privs_is_on(runtime: &Runtime) {
    let bundle = Bundle::probe("report capabilities")
        .push("/process/capabilities/inheritable", "CAP_KILL")
        .push("/process/capabilities/ambient", "CAP_KILL");
    let trusted = control(&bundle).report();
    for (key, value) in POWERLESS {
        assert_ne!(&trusted[key], value, "{key}");
    }
    runtime.run(&bundle).report().has(&POWERLESS);
}

#[on(standard, runsc, microvm)]
fn root_becomes_65532_and_loses_its_group_and_its_files(runtime: &Runtime) {
    let bundle = Bundle::sh("probe report ids; probe try write:/etc/group setuid:0")
        .set("/process/user/additionalGids", json!([0, 44]));
    control(&bundle)
        .report()
        .has(&[("uid", "0"), ("groups", "0 44"), ("write:/etc/group", "ok")]);
    let report = runtime.run(&bundle).report();
    report.has(&MOVED).has(&[("groups", "44")]);
    report.has(&[("write:/etc/group", "EACCES"), ("setuid:0", "EPERM")]);
}

#[on(standard, runsc, microvm)]
fn any_other_user_stays_but_not_in_group_0(runtime: &Runtime) {
    let report = runtime.run(&Bundle::probe("report").user(1000, 0)).report();
    report.has(&[
        ("uid", "1000"),
        ("gid", "65532"),
        ("env.HOME", "/home/user"),
    ]);
}

#[on(standard, runsc, microvm)]
fn the_moved_user_has_a_name_and_a_home_where_programs_run(runtime: &Runtime) {
    let script = "whoami >/dev/null && grep -c ^user: /etc/passwd && cd && pwd && \
                      cp /bin/busybox ./echo && ./echo ran";
    let bundle = Bundle::sh(script)
        .push("/process/env", "HOME=/root")
        .set("/root/readonly", true);
    let passwd = host::read(bundle.in_image("etc/passwd"));
    assert_eq!(runtime.run(&bundle).ok(), "1\n/home/stockade\nran");
    assert_eq!(host::read(bundle.in_image("etc/passwd")), passwd);
    assert!(!bundle.in_image("home/stockade/echo").exists());
}

#[on(standard, runsc, microvm)]
fn an_image_without_a_passwd_gets_one_for_the_moved_user(runtime: &Runtime) {
    let bundle = Bundle::new(["whoami"]);
    std::fs::remove_dir_all(bundle.in_image("etc")).unwrap();
    assert_ne!(runtime.run(&bundle).ok(), "");
}

#[on(standard, runsc, microvm)]
fn home_stays_where_the_bundle_has_a_writable_mount(runtime: &Runtime) {
    let batch = Batch::on(runtime);
    for (options, expected) in [(&[][..], "/data/me"), (&["ro"], "/home/stockade")] {
        let bundle = Bundle::sh("echo $HOME").push("/process/env", "HOME=/data/me");
        assert_eq!(batch.run(&bundle.volume("data", options)).ok(), expected);
    }
}

#[on(standard, runsc, microvm)]
fn a_setuid_program_gains_nothing(runtime: &Runtime) {
    let bundle = Bundle::new(["/setuid", "report", "ids"]).user(1000, 1000);
    programs::copy_program(programs::probe(), &bundle.in_image("setuid"));
    host::set_mode(bundle.in_image("setuid"), 0o4755);
    control(&bundle).report().has(&[("uid", "0")]);
    runtime.run(&bundle).report().has(&[("uid", "1000")]);
}

#[on(standard, runsc, microvm)]
fn exec_is_confined_whatever_it_asks_for(runtime: &Runtime) {
    let container = runtime.start(&Bundle::idle());
    let script = "probe report; probe try userns";
    let all = json!(["CAP_SYS_ADMIN"]);
    let process = container.process_file(&json!({
        "args": ["sh", "-c", script], "cwd": "/", "env": ["PATH=/bin"],
        "user": {"uid": 0, "gid": 0, "additionalGids": [0]}, "noNewPrivileges": false,
        "capabilities": {"bounding": all, "effective": all, "permitted": all},
    }));
    let by_flags = container.cmd("exec", &["-u", "0:0", "-g", "0", "--cap", "CAP_SYS_ADMIN"]);
    for exec in [
        by_flags.args(["sh", "-c", script]),
        container.cmd("exec", &["-p", &process]),
    ] {
        let report = exec.run().report();
        report
            .has(&POWERLESS)
            .has(&MOVED)
            .has(&[("groups", ""), ("userns", "EPERM")]);
        report.has(&[("env.HOME", "/home/stockade")]);
    }
}

#[on(standard, runsc, microvm)]
fn the_start_hook_is_confined(runtime: &Runtime) {
    let hook = "(probe report; probe try userns) >/tmp/seen";
    let bundle = || Bundle::new(["cat", "/tmp/seen"]).hook("startContainer", hook);
    control(&bundle())
        .report()
        .has(&[("uid", "0"), ("userns", "ok")]);
    runtime
        .run(&bundle())
        .report()
        .has(&POWERLESS)
        .has(&MOVED)
        .has(&[("userns", "EPERM")]);
}

#[on(standard, runsc, microvm)]
fn the_policy_can_refuse_root_or_keep_it_or_name_its_replacement(runtime: &Runtime) {
    let id = Bundle::sh("echo $(id -u):$(id -g)");
    assert_refused(
        runtime.tier_policy("root_user = 'refuse'"),
        &witness(),
        "root",
    );
    let batch = Batch::on(runtime.policy(""));
    for (keys, bundle, expected) in [
        ("user = '700:800'", &id, "700:800"),
        ("root_user = 'keep'", &id, "0:0"),
        ("root_user = 'refuse'", &id.clone().user(5, 6), "5:6"),
    ] {
        runtime.tier_policy(keys);
        assert_eq!(batch.run(bundle).ok(), expected, "{keys}");
    }
}

#[on(standard, runsc, microvm)]
fn the_policy_keeps_only_capabilities_that_the_bundle_has_too(runtime: &Runtime) {
    runtime.tier_policy("keep_capabilities = ['CAP_NET_BIND_SERVICE', 'CAP_NET_RAW']");
    // gVisor has no ambient set, so there only root can hold a capability.
    if runtime.target == Target::Runsc {
        runtime.tier_policy("root_user = 'keep'\nkeep_capabilities = ['CAP_NET_BIND_SERVICE']");
    }
    let report = runtime.run(&Bundle::probe("report capabilities")).report();
    report.has(&[("cap.effective", "400"), ("cap.bounding", "400")]);
}

#[on(standard, runsc, microvm)]
fn a_user_namespace_that_maps_root_to_root_does_not_keep_it(runtime: &Runtime) {
    let bundle = Bundle::probe("report").user_namespace(0);
    control(&bundle).report().has(&[("uid", "0")]);
    if runtime.target.has_guest() {
        assert_refused(runtime, &bundle, "user namespace");
    } else {
        runtime.run(&bundle).report().has(&MOVED).has(&POWERLESS);
    }
}
