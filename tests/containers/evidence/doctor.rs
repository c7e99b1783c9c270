use super::*;

fn doctor(runtime: &Runtime) -> Cmd {
    runtime.cmd(["doctor"])
}

fn trial<'a>(report: &'a Value, runtime: &Runtime) -> &'a Value {
    match runtime.target.has_guest() {
        true => item(&report["tiers"], "backend", runtime.target.backend()),
        false => item(&report["tiers"], "tier", runtime.target.tier()),
    }
}

/// Keeps the test from starting guests that it is not about.
const NO_RUNSC: &str = "[runsc]\npath = \"/absent/runsc\"\n[microvm]\nimage = \"/absent\"";

/// Puts a shell script in runsc's place.
fn fake_runsc(runtime: &Runtime, script: &str) {
    let (draft, path) = (runtime.path("draft"), runtime.path("runsc"));
    host::write(&draft, format!("#!/bin/sh\n{script}\n"), 0o755);
    programs::copy_program(&draft, &path);
    runtime.policy(&format!("[runsc]\npath = {path:?}"));
}

#[on(standard, runsc, microvm)]
fn the_canary_is_denied_what_it_is_allowed_in_trusted(runtime: &Runtime) {
    let report = findings(doctor(runtime), 0);
    assert_eq!(report["tier"], runtime.target.tier());
    assert_eq!(report["backend"], runtime.target.backend());
    let probes = trial(&report, runtime)["probes"].as_array().unwrap();
    let required: Vec<_> = probes
        .iter()
        .filter(|probe| probe["required"] == true)
        .collect();
    assert!(
        required.len() >= 8 && required.iter().all(|probe| probe["result"] == "denied"),
        "{report:#}"
    );
    let control = item(&report["tiers"], "tier", "trusted")["probes"]
        .as_array()
        .unwrap();
    assert!(
        control.len() >= 7 && control.iter().all(|probe| probe["result"] == "allowed"),
        "{report:#}"
    );
}

#[on(runsc)]
fn doctor_fails_without_runsc_only_if_that_tier_is_selected(runtime: &Runtime) {
    runtime.policy(NO_RUNSC);
    let report = findings(
        runtime
            .called("stockade")
            .args(["doctor", "--tier", "untrusted"]),
        1,
    );
    assert_mentions(
        &trial(&report, runtime)["problem"],
        "/absent/runsc does not exist",
    );
    assert_mentions(&trial(&report, runtime)["fix"], "Install gVisor");
    assert_contains(
        &runtime.called("stockade").arg("doctor").run().ok(),
        "/absent/runsc does not exist",
    );
}

#[on(runsc)]
fn a_runsc_that_calls_runc_fails_doctor_and_runs_no_workload(runtime: &Runtime) {
    require!(
        Target::Runc.obstacle().is_none(),
        "no runc: run scripts/setup"
    );
    fake_runsc(
        runtime,
        &format!("exec {:?} \"$@\"", programs::tool("bin/runc")),
    );
    let report = findings(doctor(runtime), 1);
    assert_mentions(
        &trial(&report, runtime)["problem"],
        "is not gVisor: its --version says \"runc version",
    );
    runtime
        .run(&Bundle::new(["echo", "ran"]))
        .refused("untrusted", "is not gVisor");
    assert_mentions(
        &logged(runtime, "refusal").last().unwrap()["reason"],
        "is not gVisor",
    );
}

#[on(runsc)]
fn a_runsc_that_lies_about_its_version_runs_no_workload_either(runtime: &Runtime) {
    require!(
        Target::Runc.obstacle().is_none(),
        "no runc: run scripts/setup"
    );
    let script = format!(
        "[ \"$1\" = --version ] && exec echo runsc version 1\n\
             while [ \"${{1#--}}\" != \"$1\" ]; do shift; done\n\
             exec {:?} --root \"$PWD/runc\" \"$@\"",
        programs::tool("bin/runc")
    );
    fake_runsc(runtime, &script);
    assert_eq!(
        trial(&findings(doctor(runtime), 1), runtime)["enforceable"],
        false
    );
    runtime
        .run(&Bundle::new(["echo", "ran"]))
        .refused("untrusted", "can't be enforced");
}

#[on(standard)]
fn doctor_lists_relaxations_and_sees_their_effect(runtime: &Runtime) {
    runtime.tier_policy(&format!(
        "root_user = \"keep\"\nlandlock = \"off\"\n{NO_RUNSC}"
    ));
    let report = findings(doctor(runtime), 0);
    assert_eq!(report["relaxations"].as_array().unwrap().len(), 2);
    for layer in ["user", "landlock"] {
        let probe = item(&trial(&report, runtime)["probes"], "layer", layer);
        assert_eq!(
            (&probe["result"], &probe["required"]),
            (&json!("allowed"), &json!(false))
        );
    }
}

#[on(standard)]
fn doctor_fails_on_a_kernel_without_landlock(runtime: &Runtime) {
    runtime.policy(NO_RUNSC);
    let without = Cmd::new(programs::probe()).args(["without", "444"]);
    let report = findings(doctor(runtime).under(without), 1);
    assert_mentions(&trial(&report, runtime)["problem"], "Landlock");
}

#[on(standard)]
fn doctor_fails_for_a_bad_policy_or_an_unwritable_log(runtime: &Runtime) {
    runtime.policy("colour = 1");
    assert_mentions(
        &item(&findings(doctor(runtime), 1)["checks"], "name", "policy")["detail"],
        "colour",
    );
    runtime.policy(&format!("audit_log = '/dev/full'\n{NO_RUNSC}"));
    assert_eq!(
        item(&findings(doctor(runtime), 1)["checks"], "name", "audit log")["result"],
        "failed"
    );
}

#[on(standard)]
fn a_class_gets_its_label_only_if_its_canary_held_and_its_handler_is_right(runtime: &Runtime) {
    runtime.policy(&format!(
        "{NO_RUNSC}\n[profiles.web]\ntier = 'standard'\n[profiles.api]\ntier = 'standard'"
    ));
    let bare =
        "version = 3\n[plugins.'io.containerd.cri.v1.runtime'.containerd.runtimes.stockade-web]";
    host::write(
        runtime.path("containerd/config.toml"),
        "version = 3\nimports = ['*.toml']",
        0o644,
    );
    host::write(runtime.path("containerd/more.toml"), bare, 0o644);
    let whole = |name: &str| {
        let head = bare.replace("version = 3", "").replace("web", name);
        format!(
            "{head}\npod_annotations = ['dev.stockade.*']\noptions.BinaryName = {:?}",
            programs::stockade_as(&format!("stockade-{name}"))
        )
    };
    host::write(
        runtime.path("containerd/right.toml"),
        ["standard", "untrusted", "api"].map(whole).concat(),
        0o644,
    );
    let script = format!(
        "mkdir -p /etc/containerd && mount --bind {:?} /etc/containerd",
        runtime.path("containerd")
    );
    let output = with_mounts(doctor(runtime).arg("--labels"), &script).run();
    assert_eq!(
        output.ok().replace("dev.stockade.", ""),
        "trusted-\nstandard=true\nuntrusted-\nmicrovm-\napi=true\nweb-"
    );
    assert_contains(&output.stderr, "handler stockade-web names no binary");
}

#[on(standard)]
fn doctor_follows_each_engines_handlers_to_their_binary(runtime: &Runtime) {
    runtime.policy(NO_RUNSC);
    let check = |engine: &str, file: &str, text: String| {
        let folder = runtime.path(engine);
        host::write(folder.join(file), text, 0o644);
        let script = format!("mkdir -p /etc/{engine} && mount --bind {folder:?} /etc/{engine}");
        item(
            &findings(with_mounts(doctor(runtime), &script), 0)["checks"],
            "name",
            engine,
        )
        .clone()
    };
    let docker = |path: Value| {
        check(
            "docker",
            "daemon.json",
            json!({"runtimes": {"stockade-untrusted": {"path": path}}}).to_string(),
        )
    };
    assert_eq!(
        docker(json!(programs::stockade_as("stockade-untrusted")))["result"],
        "ok"
    );
    assert_mentions(
        &docker(json!("/bin/true"))["detail"],
        "is not this Stockade",
    );
    assert_mentions(
        &docker(json!(programs::stockade()))["detail"],
        "does not select that tier",
    );
    assert_mentions(
        &check("docker", "daemon.json", "{}".into())["fix"],
        "stockade setup docker",
    );
    let bare = "version = 2\n[plugins.\"io.containerd.grpc.v1.cri\".containerd.runtimes.stockade]";
    assert_mentions(
        &check("containerd", "config.toml", bare.into())["detail"],
        "may run runc",
    );
    let binary = programs::stockade_as("stockade");
    let forwarding = |what: &str| {
        format!("{bare}\npod_annotations = [{what:?}]\noptions.BinaryName = {binary:?}")
    };
    assert_mentions(
        &check("containerd", "config.toml", forwarding("dev.stockade.tier"))["detail"],
        "would drop the annotation",
    );
    assert_eq!(
        check("containerd", "config.toml", forwarding("dev.stockade.*"))["result"],
        "ok"
    );
}
