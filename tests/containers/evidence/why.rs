//! `why` names the cause and the fix, while a container is there and after it is gone.

use crate::support::*;

fn last_id(runtime: &Runtime) -> String {
    runtime.audit().last().unwrap()["id"]
        .as_str()
        .unwrap()
        .into()
}

/// The kinds of the findings about `name`, and all their text.
fn why(runtime: &Runtime, name: &str) -> (String, String) {
    let answer = runtime.cmd(["why", "--format", "json", name]).run().json();
    let findings = answer["containers"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|it| it["findings"].as_array().unwrap());
    (
        Vec::from_iter(findings.map(|it| it["kind"].as_str().unwrap())).join(" "),
        runtime.cmd(["why", name]).run().ok(),
    )
}

#[track_caller]
fn assert_last(runtime: &Runtime, kinds: &str, parts: &[&str]) {
    let (found, text) = why(runtime, &last_id(runtime));
    assert_eq!(found, kinds, "{text}");
    parts.iter().for_each(|part| assert_contains(&text, part));
}

#[on(standard, runsc, microvm)]
fn it_names_the_loss_of_root_and_a_program_that_only_root_may_run(runtime: &Runtime) {
    let table = format!(
        "root_user = \"contain\" under [tiers.{}]",
        runtime.target.tier()
    );
    runtime.run(&Bundle::sh("touch /etc/new")).exits(1);
    assert_last(runtime, "root", &["status 1", &table]);

    let (bundle, id) = (
        Bundle::new(["/root/secret-name"]).file("/root/secret-name", "#!/bin/sh", 0o700),
        runtime.new_id(),
    );
    let create = runtime
        .cmd(["create", "--pid-file"])
        .arg(runtime.path("pid"))
        .arg("--bundle")
        .arg(bundle.write(&id))
        .arg(&id);
    assert!(
        create
            .run()
            .fails("permission denied")
            .stderr
            .ends_with(&format!("stockade why {id}\n"))
    );
    assert_last(runtime, "program root", &["could not start", &table]);
    assert!(!host::read(runtime.path("audit.jsonl")).contains("secret-name"));
}

#[on(standard, runsc, microvm)]
fn it_names_an_oom_kill(runtime: &Runtime) {
    runtime
        .tier_policy("memory_default = '64m'")
        .run(&Bundle::probe("hog 400"))
        .exits(137);
    assert_last(runtime, "memory", &["64 MiB", "memory_default"]);
}

#[on(standard, runsc)]
fn it_names_a_lifetime_a_timeout_and_a_refusal(runtime: &Runtime) {
    runtime
        .tier_policy("max_lifetime = '2s'")
        .run(&Bundle::idle())
        .exits(137);
    assert_last(runtime, "lifetime", &["2s is over", "Raise max_lifetime"]);
    runtime
        .tier_policy("")
        .cmd(["do", "--timeout", "0.1", "--", "sleep", "100"])
        .run()
        .exits(124);
    assert_last(runtime, "timeout", &["longer --timeout"]);
    runtime
        .run(&Bundle::idle().without_namespace("network"))
        .exits(1);
    assert_last(
        runtime,
        "refusal",
        &["host's network", "Fix: Give it a network namespace"],
    );
    runtime.run(&Bundle::new(["missing"])).exits(1);
    assert_last(runtime, "program root", &["no folder of its PATH"]);
    runtime.run(&Bundle::new(["true"])).ok();
    assert_last(runtime, "", &["status 0"]);
}

#[on(standard, runsc)]
fn the_list_that_it_suggests_lets_the_same_job_pass(runtime: &Runtime) {
    let internet = Internet::new();
    let job = "curl -sS https://example.com/ http://example.com/ http://203.0.113.20/ && getent hosts api.example.com >/dev/null \
            && /usr/bin/python3 -c 'import socket; socket.create_connection((\"neighbour.test\", 443))' && ! curl -s http://10.99.0.1/";
    let run = |keys: &str| {
        internet.policy(
            runtime,
            &format!("[profiles.a]\ntier = '{}'\n{keys}", runtime.target.tier()),
        );
        internet
            .sandbox(runtime.cmd([""; 0]), "--profile a")
            .args(["sh", "-c", job])
            .run()
    };
    let first = run("egress = ['public']").ok();
    assert_last(
        runtime,
        "egress",
        &["10.99.0.1:80 was denied once", "egress under [profiles.a]"],
    );
    let list = runtime
        .cmd(["why", "--suggest", &last_id(runtime)])
        .run()
        .ok();
    assert_contains(
        &list,
        r#"egress = ["203.0.113.20:80", "api.example.com:443", "example.com", "neighbour.test:443"]"#,
    );
    assert_contains(&list, "#   10.99.0.1:80");
    assert_eq!(run(&list).ok(), first);
}

#[on(standard)]
fn it_sees_the_limits_that_a_running_container_has_hit(runtime: &Runtime) {
    let container = runtime
        .tier_policy("pids_max = 8")
        .start(&Bundle::idle().user(1, 1).unset("/process/capabilities"));
    assert_eq!(why(runtime, &container.id).0, "");
    container.exec(["probe", "fork", "20"]).ok();
    assert_last(
        runtime,
        "processes",
        &["it is running", "cap of 8", "Raise pids_max"],
    );
    std::fs::remove_file(runtime.path("audit.jsonl")).unwrap();
    assert_eq!(why(runtime, &container.id).0, "processes");
    container.exec(["true"]).ok();
    assert_last(runtime, "processes", &["it is running"]);
    drop(container);
    assert_last(runtime, "processes", &["has ended"]);
}

#[on(standard)]
fn a_pod_is_found_by_its_name_and_an_id_by_its_start(runtime: &Runtime) {
    let member = |name: &str, script: &str| {
        let pod = [
            ("sandbox-name", "web"),
            ("sandbox-namespace", "team"),
            ("sandbox-uid", "1"),
            ("container-name", &format!("{name}\u{1b}")),
        ];
        runtime.run(&pod.iter().fold(Bundle::sh(script), |it, (key, value)| {
            it.annotate(&format!("io.kubernetes.cri.{key}"), value)
        }))
    };
    [("a", "exit 3"), ("b", "exit 4"), ("a", "exit 5")]
        .into_iter()
        .for_each(|(name, script)| drop(member(name, script)));
    let id = last_id(runtime);
    let mut log = host::read(runtime.path("audit.jsonl")) + "\n{\"torn";
    log.insert_str(0, "not JSON: web\n");
    host::write(runtime.path("audit.jsonl"), log, 0o600);
    for name in ["team/web", &id[..id.len() - 1]] {
        let text = why(runtime, name).1;
        assert!(
            text.contains("status 5") && !text.contains("status 3") && !text.contains('\u{1b}'),
            "{text}"
        );
    }
    runtime
        .cmd(["why", &id[..3]])
        .run()
        .fails("3 containers have an id that starts with");
    runtime
        .cmd(["why", "other"])
        .run()
        .fails("goes by \"other\"");
}

#[on(standard)]
fn it_reads_a_long_story_whole_and_only_since_the_name_was_last_used(runtime: &Runtime) {
    use std::fmt::Write;
    let mut log = String::new();
    let mut add = |rest: &str| writeln!(log, r#"{{"id":"box",{rest}}}"#).unwrap();
    add(r#""event":"create""#);
    add(r#""event":"delete""#);
    add(r#""event":"refusal","reason":"of an earlier one""#);
    add(r#""event":"create","layers":{"egress":[]}"#);
    for number in 0..5000 {
        let seen = |port, allowed| json!({"destination": format!("h{number}.test{port}"), "protocol": "tcp", "allowed": allowed, "reason": "", "count": 1});
        let denied = if number > 0 {
            vec![seen(":443", false)]
        } else {
            vec![]
        };
        add(r#""event":"exec""#);
        add(&format!(
            r#""event":"egress","destinations":{}"#,
            json!([denied, vec![seen("", true)]].concat())
        ));
    }
    add(r#""event":"refusal","reason":"of one command""#);
    host::write(runtime.path("audit.jsonl"), log, 0o600);
    let answer = runtime.cmd(["why", "--format", "json", "box"]).run().json();
    let (findings, suggestion) = (&answer["containers"][0]["findings"], &answer["suggestion"]);
    assert_eq!(
        (&findings[0]["what"], &findings[1]["kind"]),
        (&json!("of one command"), &json!("egress"))
    );
    assert_eq!(
        (
            &suggestion["egress"],
            suggestion["denied"].as_array().unwrap().len()
        ),
        (&json!(["h0.test:443"]), 4999)
    );
}
