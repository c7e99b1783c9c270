//! What an earlier release stored still opens, and what a later one stored is left alone.
//!
//! `tests/fixtures/N` holds real files in format N. They are never edited: a new format gets a new
//! folder. `tests/fixtures/1/e8f69d3` has those of the release that added profiles and sandboxes.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::PathBuf;

use crate::support::*;

fn formats() -> Vec<PathBuf> {
    let folders = host::entries(&programs::repository().join("tests/fixtures"));
    assert!(!folders.is_empty());
    folders
}

/// A reader of the old line finds each field that it knows, with the type that it had.
fn assert_keeps_fields(old: &Value, new: &Value, place: &str) {
    let kind = std::mem::discriminant::<Value>;
    assert!(
        old.is_null() || kind(old) == kind(new),
        "{place}: {old} became {new}"
    );
    for (key, field) in old.as_object().into_iter().flatten() {
        assert_keeps_fields(field, &new[key], &format!("{place}.{key}"));
    }
}

#[on(standard)]
fn a_stored_container_of_each_backend_can_be_shown_and_deleted(runtime: &Runtime) {
    for format in formats() {
        for (id, tier) in [
            ("native", "standard"),
            ("runsc", "untrusted"),
            ("microvm", "untrusted"),
        ] {
            for file in ["state.json", "init.json"] {
                let stored = fs::read(format.join(id).join(file)).unwrap();
                host::write(runtime.root().join(id).join(file), stored, 0o600);
            }
            let state = runtime.cmd(["state", id]).run().json();
            assert_eq!(
                [&state["status"], &state["bundle"]],
                ["stopped", "/run/bundle"]
            );
            let annotations =
                json!({"owner": "fixture", "dev.stockade.tier": tier, "dev.stockade.backend": id});
            assert_eq!(state["annotations"], annotations);
            assert_eq!(runtime.cmd(["list", "--quiet"]).run().ok(), id);
            runtime.cmd(["delete", id]).run().ok();
        }
    }
}

#[on(standard)]
fn a_stored_policy_still_holds_and_the_audit_log_keeps_its_lines_and_fields(runtime: &Runtime) {
    for format in formats() {
        let (log, old) = (
            runtime.path("audit.jsonl"),
            host::read(format.join("audit.jsonl")),
        );
        host::write(&log, format!("{old}\n"), 0o600);
        let policy = host::read(format.join("policy.toml"));
        runtime.policy(&policy.replace("/var/log/stockade/audit.jsonl", log.to_str().unwrap()));
        let container = runtime.start(&Bundle::idle());
        assert_eq!(container.exec(["id", "-u"]).ok(), "7000");
        container.call("update", &["--pids-limit", "9999"]).ok();
        assert_eq!(container.cgroup_value("pids.max", "pids.max"), "600");
        drop(container);
        runtime
            .run_cmd(&Bundle::idle(), &["--no-pivot"])
            .run()
            .refused("standard", "--no-pivot");

        assert!(host::read(&log).starts_with(&old));
        let lines = runtime.audit();
        let (old, new) = lines.split_at(old.lines().count());
        for line in old.iter().filter(|line| line["backend"] == "native") {
            let same_event = new.iter().find(|it| it["event"] == line["event"]);
            assert_keeps_fields(line, same_event.unwrap(), line["event"].as_str().unwrap());
        }
    }
}

#[on(standard)]
fn a_newer_record_is_a_clear_error_and_is_left_untouched(runtime: &Runtime) {
    let container = runtime.start(&Bundle::idle());
    let file = runtime.root().join(&container.id).join("state.json");
    let ours = host::read(&file);
    let mut renumbered: Value = ours.parse().unwrap();
    renumbered["format"] = 999.into();
    for newer in [renumbered, json!({"format": 999, "spec": "another shape"})] {
        fs::write(&file, newer.to_string()).unwrap();
        for verb in ["state", "start", "kill", "pause", "ps", "update", "delete"] {
            container
                .call(verb, &[])
                .fails("999, is newer than this Stockade knows");
        }
        container.exec(["true"]).fails("is newer");
        container.call("delete", &["--force"]).fails("is newer");
        assert_contains(&runtime.cmd(["list"]).run().exits(0).stderr, "is newer");
        assert_eq!(host::read(&file), newer.to_string());
    }
    fs::write(&file, ours).unwrap();
    assert_eq!(container.status(), "running");
}

#[on(standard)]
fn a_policy_with_a_later_releases_key_is_refused_and_left_untouched(runtime: &Runtime) {
    runtime.tier_policy("network = \"none\"");
    let before = host::read(runtime.path("policy.toml"));
    runtime
        .run(&Bundle::idle())
        .fails("refused")
        .fails("unknown key tiers.standard.network");
    assert_eq!(host::read(runtime.path("policy.toml")), before);
}

/// A file that `scripts/write-fixtures` had the release e8f69d3 write.
fn released(path: &str) -> PathBuf {
    programs::repository()
        .join("tests/fixtures/1/e8f69d3")
        .join(path)
}

fn restore_state(runtime: &Runtime) {
    Cmd::new("cp")
        .arg("-rT")
        .arg(released("state"))
        .arg(runtime.root())
        .run()
        .ok();
}

/// The id of the pool's member that was claimed.
fn claimed_id() -> String {
    let result: Value = host::read(released("result.json")).parse().unwrap();
    result["sandbox"].as_str().unwrap().into()
}

#[on(standard)]
fn stored_sandboxes_pools_lists_and_leases_are_shown_and_removed(runtime: &Runtime) {
    restore_state(runtime);
    for (id, tier) in [
        ("listed", "standard"),
        ("hop", "untrusted"),
        ("box", "untrusted"),
        (&claimed_id(), "standard"),
    ] {
        let state = runtime.cmd(["state", id]).run().json();
        assert_eq!(
            [&state["status"], &state["annotations"]["dev.stockade.tier"]],
            ["stopped", tier]
        );
    }
    let holder = fs::metadata(runtime.root().join("listed")).unwrap();
    let lease = PathBuf::from("/run/stockade-ids").join(host::read(released("state/listed/lease")));
    fs::create_dir_all(&lease).unwrap();
    symlink(
        runtime.root().join("listed"),
        lease.join(format!("{}-{}", holder.dev(), holder.ino())),
    )
    .unwrap();

    // `delete` looks for their networks. The kernel reuses inodes, so of three it takes one that was neither's.
    let networks = [(); 3].map(|()| Network::new());
    let stored = ["listed", "hop"]
        .map(|id| host::read(released("state").join(id).join("egress.json")))
        .concat();
    let is_other =
        |it: &&Network| !stored.contains(&fs::metadata(it.path()).unwrap().ino().to_string());
    for id in ["listed", "hop"] {
        symlink(
            networks.iter().find(is_other).unwrap().path(),
            format!("/run/netns/{id}"),
        )
        .unwrap();
    }

    let quietly = |words: &[&str]| {
        let output = runtime.cmd(words).run();
        assert_eq!(output.exits(0).stderr, "", "{words:?}");
        output
    };
    // A file of the network's that can't be read is a warning here.
    quietly(&["delete", "listed"]);
    quietly(&["delete", "hop"]);
    assert!(!lease.exists());
    let pool = &quietly(&["pool", "list", "--format", "json"]).json()[0];
    assert_eq!(
        [&pool["name"], &pool["size"], &pool["image"]],
        [&json!("warm"), &json!(1), &json!("/run/image.tar")]
    );
    quietly(&["pool", "drain", "warm"]);
    assert_eq!(
        quietly(&["sandbox", "list", "--format", "json"]).json(),
        json!([])
    );

    for file in ["egress.json", "hop.json"] {
        let folder = runtime.root().join("hop");
        Cmd::new("cp")
            .arg("-rT")
            .arg(released("state/hop"))
            .arg(&folder)
            .run()
            .ok();
        fs::write(folder.join(file), "{}").unwrap();
        assert_contains(&runtime.cmd(["delete", "hop"]).run().stderr, file);
        fs::remove_dir_all(folder).ok();
    }
    ["/run/netns/listed", "/run/netns/hop"]
        .into_iter()
        .try_for_each(fs::remove_file)
        .unwrap();
}

#[on(standard)]
fn a_stored_image_is_listed_and_runs_with_its_settings(runtime: &Runtime) {
    let mut stored: Value = host::read(released("image/image.json")).parse().unwrap();
    let (data, layout) = (runtime.path("data"), runtime.path("layout"));
    let folder = data
        .join("images")
        .join(&stored["digest"].as_str().unwrap()[7..]);
    host::write(
        folder.join("rootfs/etc/passwd"),
        "app:x:1200:1300::/home/app:/bin/sh\n",
        0o644,
    );
    programs::copy_program(&programs::busybox().0, &folder.join("rootfs/sh"));
    for name in ["image.json", "config.json"] {
        fs::copy(released("image").join(name), folder.join(name)).unwrap();
    }
    // It has no layer, so only the cache can supply the image.
    host::write(
        layout.join("manifest.json"),
        r#"[{"Config": "config.json", "Layers": ["absent"]}]"#,
        0o644,
    );
    fs::copy(released("image/config.json"), layout.join("config.json")).unwrap();

    let stockade = || runtime.with_data(&data);
    stored["snapshot"] = false.into();
    assert_eq!(
        stockade()
            .args(["image", "list", "--format", "json"])
            .run()
            .json(),
        json!([stored])
    );
    let run = stockade().args(["do", "--image"]).arg(layout).args([
        "--",
        "/sh",
        "-c",
        "echo $FROM $PWD $HOME",
    ]);
    assert_eq!(run.run().ok(), "image /srv /home/app");
}

#[on(standard)]
fn a_stored_policy_with_profiles_holds_and_the_log_and_the_result_keep_their_fields(
    runtime: &Runtime,
) {
    let (log, old) = (
        runtime.path("audit.jsonl"),
        host::read(released("audit.jsonl")),
    );
    host::write(&log, format!("{old}\n"), 0o600);
    assert_contains(&runtime.cmd(["why", "claimed"]).run().ok(), "denied.test");
    assert_contains(
        &runtime.cmd(["metrics"]).run().ok(),
        r#"refusals_total{tier="untrusted",backend="runsc",profile="agent"} 1"#,
    );

    let policy = host::read(released("policy.toml"))
        .replace("/var/log/stockade/audit.jsonl", log.to_str().unwrap());
    let authority = "/etc/ssl/certs/ca-certificates.crt";
    runtime.policy(&policy.replace("/etc/stockade/ca.pem", authority));
    let stockade = || runtime.called("stockade");
    stockade()
        .args([
            "pool",
            "fill",
            "warm",
            "--size",
            "1",
            "--cpus",
            "1",
            "--allow",
            "api.example.com",
        ])
        .run()
        .ok();
    let script = "read _ first _ </proc/self/uid_map; echo $(id -u) $((first / 100000000)); getent hosts denied.test; exit 3";
    let (output, result) = with_result(
        stockade().args(["do", "--from-pool", "warm"]),
        &["sh", "-c", script],
    );
    assert_eq!(output.exits(3).stdout.trim(), "0 10");
    let stored: Value = host::read(released("result.json")).parse().unwrap();
    assert_keeps_fields(&stored, &result, "result");
    assert_keeps_fields(&stored["denied"][0], &result["denied"][0], "result.denied");
    stockade().args(["pool", "drain", "warm"]).run().ok();
    wait_until("the state folder is empty", || {
        host::entries(&runtime.root()).is_empty()
    });

    let (lines, claimed) = (runtime.audit(), claimed_id());
    let (old, new) = lines.split_at(old.lines().count());
    for line in old
        .iter()
        .filter(|line| line["id"] == claimed && line["event"] != "delete")
    {
        let same_event = new
            .iter()
            .find(|it| it["event"] == line["event"] && it["id"] == result["sandbox"]);
        assert_keeps_fields(line, same_event.unwrap(), line["event"].as_str().unwrap());
    }
}
