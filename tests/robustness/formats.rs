//! What an earlier release stored still opens, and what a later one stored is left alone.
//!
//! `tests/fixtures/N` holds real files in format N. They are never edited: a new format gets a new
//! folder.

use std::fs;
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

on! { [standard]
    fn a_stored_container_of_each_backend_can_be_shown_and_deleted(runtime) {
        for format in formats() {
            for (id, tier) in [("native", "standard"), ("runsc", "untrusted"), ("microvm", "untrusted")] {
                for file in ["state.json", "init.json"] {
                    let stored = fs::read(format.join(id).join(file)).unwrap();
                    host::write(runtime.root().join(id).join(file), stored, 0o600);
                }
                let state = runtime.cmd(["state", id]).run().json();
                assert_eq!([&state["status"], &state["bundle"]], ["stopped", "/run/bundle"]);
                let annotations = json!({"owner": "fixture", "dev.stockade.tier": tier, "dev.stockade.backend": id});
                assert_eq!(state["annotations"], annotations);
                assert_eq!(runtime.cmd(["list", "--quiet"]).run().ok(), id);
                runtime.cmd(["delete", id]).run().ok();
            }
        }
    }

    fn a_stored_policy_still_holds_and_the_audit_log_keeps_its_lines_and_fields(runtime) {
        for format in formats() {
            let (log, old) = (runtime.path("audit.jsonl"), host::read(format.join("audit.jsonl")));
            host::write(&log, format!("{old}\n"), 0o600);
            let policy = host::read(format.join("policy.toml"));
            runtime.policy(&policy.replace("/var/log/stockade/audit.jsonl", log.to_str().unwrap()));
            let container = runtime.start(&Bundle::idle());
            assert_eq!(container.exec(["id", "-u"]).ok(), "7000");
            container.call("update", &["--pids-limit", "9999"]).ok();
            assert_eq!(container.cgroup_value("pids.max", "pids.max"), "600");
            drop(container);
            runtime.run_cmd(&Bundle::idle(), &["--no-pivot"]).run().refused("standard", "--no-pivot");

            assert!(host::read(&log).starts_with(&old));
            let lines = runtime.audit();
            let (old, new) = lines.split_at(old.lines().count());
            for line in old.iter().filter(|line| line["backend"] == "native") {
                let same_event = new.iter().find(|it| it["event"] == line["event"]);
                assert_keeps_fields(line, same_event.unwrap(), line["event"].as_str().unwrap());
            }
        }
    }

    fn a_newer_record_is_a_clear_error_and_is_left_untouched(runtime) {
        let container = runtime.start(&Bundle::idle());
        let file = runtime.root().join(&container.id).join("state.json");
        let ours = host::read(&file);
        let mut renumbered: Value = ours.parse().unwrap();
        renumbered["format"] = 999.into();
        for newer in [renumbered, json!({"format": 999, "spec": "another shape"})] {
            fs::write(&file, newer.to_string()).unwrap();
            for verb in ["state", "start", "kill", "pause", "ps", "update", "delete"] {
                container.call(verb, &[]).fails("999, is newer than this Stockade knows");
            }
            container.exec(["true"]).fails("is newer");
            container.call("delete", &["--force"]).fails("is newer");
            assert_contains(&runtime.cmd(["list"]).run().exits(0).stderr, "is newer");
            assert_eq!(host::read(&file), newer.to_string());
        }
        fs::write(&file, ours).unwrap();
        assert_eq!(container.status(), "running");
    }

    fn a_policy_with_a_later_releases_key_is_refused_and_left_untouched(runtime) {
        runtime.tier_policy("network = \"none\"");
        let before = host::read(runtime.path("policy.toml"));
        runtime.run(&Bundle::idle()).fails("refused").fails("unknown key tiers.standard.network");
        assert_eq!(host::read(runtime.path("policy.toml")), before);
    }
}
