//! `process`, and the other settings that each process of a container gets.

use crate::support::*;

fn report() -> Bundle {
    Bundle::probe("report")
}

/// What the first process and an `exec` each find, given the same settings.
fn both(runtime: &Runtime, bundle: Bundle) -> [Report; 2] {
    let first = runtime.run(&bundle).report();
    let container = runtime.start(&bundle.args(["sleep", "3600"]));
    [first, container.exec(["probe", "report"]).report()]
}

#[on(trusted, standard, runsc, runc)]
fn the_user_folder_umask_and_limits_are_the_bundles(runtime: &Runtime) {
    let user = json!({"uid": 10, "gid": 20, "additionalGids": [30, 40], "umask": 0o27});
    let bundle = report()
        .set("/process/user", user)
        .set("/process/cwd", "/etc")
        .push(
            "/process/rlimits",
            json!({"type": "RLIMIT_NOFILE", "soft": 33, "hard": 44}),
        );
    let [first, exec] = both(runtime, bundle);
    first.has(&[("umask", "0027"), ("pid", "1")]);
    for found in [first, exec] {
        found.has(&[
            ("resuid", "10 10 10"),
            ("resgid", "20 20 20"),
            ("groups", "30 40"),
        ]);
        found.has(&[("cwd", "/etc"), ("rlimit.NOFILE", "33 44")]);
    }
}

#[on(trusted, standard, runsc, runc)]
fn home_comes_from_the_images_passwd_unless_it_is_given(runtime: &Runtime) {
    for (uid, env, expected) in [
        (1000, json!([]), "HOME=/home/user"),
        (1000, json!(["HOME=/first", "HOME="]), "HOME=/home/user"),
        (1000, json!(["HOME=/first", "HOME=/last"]), "HOME=/last"),
        (77, json!([]), "HOME=/"),
    ] {
        let bundle = Bundle::new(["/bin/env"])
            .user(uid, uid)
            .set("/process/env", env);
        let run = runtime.run_cmd(&bundle, &[]).env("LEAKED", "1");
        assert_eq!(run.run().ok(), expected);
    }
}

#[on(trusted, standard, runsc, runc)]
fn a_missing_working_folder_is_made(runtime: &Runtime) {
    assert_eq!(
        runtime
            .run(&Bundle::new(["pwd"]).set("/process/cwd", "/a/b"))
            .ok(),
        "/a/b"
    );
}

#[on(trusted, standard, runsc, runc)]
fn the_program_is_looked_up_on_the_bundles_path(runtime: &Runtime) {
    let bundle = Bundle::new(["tool", "", "two words"])
        .file("/first/tool", "not executable", 0o644)
        .file("/second/tool", "#!/bin/sh\necho $0 $# $2", 0o755)
        .set("/process/env", json!(["PATH=/absent:/first:/second"]));
    assert_eq!(runtime.run(&bundle).ok(), "/second/tool 2 two words");
}

#[on(trusted, runc)]
fn each_capability_set_is_the_bundles(runtime: &Runtime) {
    let sets = json!({
        "bounding": ["CAP_CHOWN", "CAP_KILL", "CAP_SETUID", "CAP_BPF"],
        "permitted": ["CAP_CHOWN", "CAP_KILL"], "effective": ["CAP_KILL"],
        "inheritable": ["CAP_CHOWN", "CAP_KILL"], "ambient": ["CAP_KILL"],
    });
    for found in both(
        runtime,
        report().user(1000, 1000).set("/process/capabilities", sets),
    ) {
        found.has(&[("cap.bounding", "80000000a1"), ("cap.inheritable", "21")]);
        found.has(&[
            ("cap.ambient", "20"),
            ("cap.effective", "20"),
            ("no_new_privs", "0"),
        ]);
    }
}

#[on(trusted, runc)]
fn a_capability_that_cannot_be_given_is_a_warning(runtime: &Runtime) {
    let output = runtime.run(&report().grant(&["CAP_NOVEL"]));
    output.report().has(&[("cap.effective", "4e3")]);
    assert_contains(&output.stderr, "CAP_NOVEL");

    let output = runtime.run(&report().push("/process/capabilities/ambient", "CAP_KILL"));
    output.report().has(&[("cap.ambient", "0")]);
    assert_contains(&output.stderr, "can't raise ambient capability CAP_KILL");
}

#[on(trusted, runc)]
fn a_capability_can_stand_in_for_the_execute_bit(runtime: &Runtime) {
    let mut bundle = Bundle::new(["/tool"])
        .file("/tool", "#!/bin/sh\n", 0o700)
        .user(1000, 100);
    runtime
        .run(&bundle.set("/process/capabilities", json!({})))
        .fails("permission denied");
    bundle = Bundle::new(["/tool"])
        .file("/tool", "#!/bin/sh\n", 0o700)
        .user(1000, 100);
    for set in ["inheritable", "ambient"] {
        bundle = bundle.push(&format!("/process/capabilities/{set}"), "CAP_DAC_OVERRIDE");
    }
    runtime.run(&bundle).ok();
}

#[on(trusted, runc)]
fn the_working_folder_may_be_one_that_only_the_runtime_can_enter(runtime: &Runtime) {
    let bundle = Bundle::idle().user(42, 42).set("/process/cwd", "/root");
    std::os::unix::fs::chown(bundle.in_image("root"), Some(42), None).unwrap();
    host::set_mode(bundle.in_image("root"), 0o700);
    let container = runtime.start(&bundle.set("/process/capabilities", json!({})));
    container
        .cmd("exec", &["--user", "0"])
        .arg("true")
        .run()
        .ok();
}

#[on(trusted, runc)]
fn scheduling_priorities_and_personality_reach_every_process(runtime: &Runtime) {
    let bundle = report()
        .set(
            "/process/scheduler",
            json!({"policy": "SCHED_BATCH", "nice": 7}),
        )
        .set(
            "/process/ioPriority",
            json!({"class": "IOPRIO_CLASS_BE", "priority": 5}),
        )
        .set("/process/oomScoreAdj", 321)
        .set("/linux/personality", json!({"domain": "LINUX32"}));
    for found in both(runtime, bundle) {
        found.has(&[("scheduler", "3"), ("nice", "7"), ("io_priority", "4005")]);
        found.has(&[("oom_score_adj", "321"), ("personality", "8")]);
    }
}

#[on(trusted, runc)]
fn a_scheduler_flag_is_applied(runtime: &Runtime) {
    let scheduler = json!({"policy": "SCHED_IDLE", "flags": ["SCHED_FLAG_RESET_ON_FORK"]});
    let container = runtime.start(&Bundle::idle());
    let process = json!({"args": ["/bin/probe", "report"], "cwd": "/", "scheduler": scheduler});
    let output = container.call("exec", &["-p", &container.process_file(&process)]);
    output.report().has(&[("scheduler", "40000005")]);
}

#[on(trusted, runc)]
fn a_deadline_scheduler_cannot_be_pinned(runtime: &Runtime) {
    require!(
        std::thread::available_parallelism().unwrap().get() > 1,
        "there is one CPU"
    );
    let scheduler = json!({"policy": "SCHED_DEADLINE", "runtime": 42_000, "deadline": 1_000_000});
    let bundle = report()
        .set("/process/scheduler", scheduler)
        .set("/linux/resources/cpu/cpus", "0");
    runtime
        .run(&bundle)
        .fails("process scheduler can't be used together with AllowedCPUs");
}

#[on(trusted, runc)]
fn the_memory_policy_reaches_every_process(runtime: &Runtime) {
    require!(
        std::path::Path::new("/proc/self/numa_maps").exists(),
        "the kernel has no NUMA"
    );
    let policy = json!({"mode": "MPOL_BIND", "nodes": "0", "flags": ["MPOL_F_STATIC_NODES"]});
    for found in both(runtime, report().set("/linux/memoryPolicy", policy)) {
        found.has(&[("memory_policy", "8002 1")]);
    }
}

#[on(trusted, runc)]
fn cpu_affinity_is_not_the_callers_and_exec_can_choose_its_own(runtime: &Runtime) {
    let all = Cmd::new(programs::probe()).arg("report").run().report();
    let first = all["cpus"].split(' ').next().unwrap();
    let pinned = runtime
        .run_cmd(&report(), &[])
        .under(Cmd::new("taskset").args(["-c", first]));
    pinned.run().report().has(&[("cpus", &all["cpus"])]);

    let affinity = json!({"initial": "", "final": first});
    let [init, exec] = both(runtime, report().set("/process/execCPUAffinity", affinity));
    assert_eq!((&init["cpus"], &exec["cpus"]), (&all["cpus"], first));
}

#[on(trusted, runc)]
fn a_setting_that_makes_no_sense_is_an_error_that_names_it(runtime: &Runtime) {
    let limit = |kind| json!([{"type": kind, "soft": 2, "hard": 1}]);
    for (field, value, words) in [
        ("/process/args", json!([]), "args"),
        ("/process/cwd", json!("relative"), "absolute"),
        ("/process/env", json!(["PATH=/bin", "NAMELESS"]), "env"),
        ("/process/rlimits", limit("RLIMIT_NOVEL"), "RLIMIT_NOVEL"),
        ("/process/rlimits", limit("RLIMIT_CORE"), "rlimit"),
        (
            "/process/scheduler",
            json!({"policy": "SCHED_OTHER", "nice": 99}),
            "nice",
        ),
        (
            "/process/scheduler",
            json!({"policy": "SCHED_NOVEL"}),
            "SCHED_NOVEL",
        ),
        (
            "/process/ioPriority",
            json!({"class": "IOPRIO_CLASS_BE", "priority": 8}),
            "riority",
        ),
        ("/linux/personality", json!({"domain": "NOVEL"}), "NOVEL"),
        (
            "/linux/memoryPolicy",
            json!({"nodes": "0"}),
            "invalid memory policy mode",
        ),
        (
            "/linux/memoryPolicy",
            json!({"mode": "MPOL_BIND", "nodes": "0-9876543210"}),
            "invalid memory policy node",
        ),
        (
            "/linux/memoryPolicy",
            json!({"mode": "MPOL_BIND", "flags": ["x"]}),
            "invalid memory policy flag",
        ),
    ] {
        runtime
            .run(&report().set(field, value))
            .exits(1)
            .fails(words);
    }
}

/// No host has these profiles, types or classes, whether or not it has the feature.
#[on(trusted)]
fn a_label_or_class_that_the_host_cannot_apply_is_never_dropped_silently(runtime: &Runtime) {
    let label = "absent_u:absent_r:absent_t:s0";
    for (field, value, words) in [
        (
            "/process/apparmorProfile",
            json!("absent-profile"),
            "apparmor",
        ),
        ("/process/selinuxLabel", json!(label), "selinux"),
        ("/linux/mountLabel", json!(label), "label"),
        ("/linux/intelRdt", json!({"closID": "absent-class"}), "rdt"),
    ] {
        let output = runtime.run(&Bundle::sh("true").set(field, value));
        assert_contains(&output.stderr.to_lowercase(), words);
    }
    let container = runtime.start(&Bundle::idle());
    for flags in [["--apparmor", "absent-profile"], ["--process-label", label]] {
        container.cmd("exec", &flags).arg("true").run().exits(255);
    }
}
