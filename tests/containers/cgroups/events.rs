//! `events`: statistics and OOM kills, in runc's format.

use crate::support::{cgroups::*, *};

fn bundle() -> Bundle {
    limited(
        Bundle::idle(),
        json!({"pids": {"limit": 20}, "memory": memory(32)}),
    )
}

#[on(trusted, standard, runc)]
fn statistics_show_the_use_and_the_limits(runtime: &Runtime) {
    let container = runtime.start(&bundle());
    container.exec(["probe", "hog", "8"]).ok();
    let event = container.call("events", &["--stats"]).json();
    assert_eq!(
        (&event["type"], &event["id"]),
        (&json!("stats"), &json!(container.id))
    );
    let number = |path| event["data"].pointer(path).and_then(Value::as_u64);
    assert_eq!(number("/pids/current"), Some(1), "{event}");
    assert_eq!(number("/pids/limit"), Some(20));
    assert_eq!(number("/memory/usage/limit"), Some(32 * MIB));
    assert_eq!(number("/memory/swap/limit"), Some(32 * MIB));
    assert!(number("/memory/usage/max") >= Some(8 * MIB), "{event}");
    assert!(number("/memory/raw/pgfault") > Some(0), "{event}");
    assert!(number("/cpu/usage/total") > Some(0), "{event}");
}

#[on(trusted, standard)]
fn an_oom_kill_is_reported_and_the_stream_ends_with_the_container(runtime: &Runtime) {
    let container = runtime.start(&bundle());
    let mut events = container.cmd("events", &["--interval", "200ms"]).spawn();
    assert!(
        !events
            .stdout
            .wait_for("\"stats\"")
            .contains("\"type\":\"oom\"")
    );
    container.exec(["probe", "hog", "64"]).exits(137);
    events.stdout.wait_for("\"type\":\"oom\"");
    container.call("delete", &["--force"]).ok();
    let lines = events.wait().ok();
    let mut all = lines.lines().map(|line| line.parse::<Value>().unwrap());
    assert!(
        all.any(|event| event == json!({"type": "oom", "id": container.id})),
        "{lines}"
    );
}
