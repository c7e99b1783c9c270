//! Images that start as root, in a pod with a contained root.

use std::fs;

use serde_json::{Value, json};

use crate::kubectl;
use crate::pod::{Pod, container, manifest};
use crate::rig::{self, Cmd, Contained, IDLE};

#[test]
fn the_usual_servers_run_unchanged_with_one_lease() {
    kubectl("version").ok();
    Cmd::new("ctr --namespace k8s.io images import")
        .arg(rig::image("services"))
        .ok();
    Cmd::new(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/tests/internet/publish /run/internet"
    ))
    .ok();
    let server = |name: &str, script: &str| {
        let mut server = container(
            name,
            script,
            json!({"volumeMounts": [{"name": "data", "mountPath": "/data", "subPath": name}]}),
        );
        server["image"] = rig::SERVICES.into();
        server
    };
    let containers = [
        ("nginx", "exec ./nginx"),
        ("postgres", "exec ./postgres"),
        ("redis", "exec ./redis"),
        ("shell", IDLE),
    ];
    let spec = json!({"containers": containers.map(|(name, script)| server(name, script)), "volumes": [{"name": "data", "emptyDir": {}}]});
    let pod = Pod::create(&manifest(Contained::Native, spec));
    pod.await_ready();

    rig::await_hello(&format!("{}:80", pod.field(".status.podIP")));
    pod.await_log("nginx", "GET / HTTP/1.0");
    assert_eq!(pod.exec("nginx", rig::USERS).ok(), "0 104");
    assert!(pod.exec("shell", rig::APT).ok().ends_with("greeter"));
    assert!(
        pod.kubectl("exec -i")
            .words("--container shell -- node notes.js")
            .input(rig::NOTES)
            .ok()
            .contains("kept a note")
    );

    pod.await_log("postgres", "ready to accept connections");
    pod.exec(
        "postgres",
        &format!(
            "{} && redis-cli set key kept && redis-cli save",
            rig::psql("create table kept as select 42")
        ),
    )
    .ok();
    for name in ["postgres", "redis"] {
        pod.exec(name, "kill 1").run();
    }
    for index in [1, 2] {
        pod.await_field(
            &format!(".status.containerStatuses[{index}].restartCount"),
            "1",
        );
    }
    let script = format!(
        "{} -h 127.0.0.1 && redis-cli get key",
        rig::psql("table kept")
    );
    rig::await_text("42\nkept", || pod.exec("shell", &script).run().stdout);

    let log = fs::read_to_string("/var/log/stockade/audit.jsonl").unwrap();
    let lines = log
        .lines()
        .flat_map(str::parse::<Value>)
        .filter(|it| it["event"] == "create" && it["pod"]["name"] == pod.name);
    let leases =
        Vec::from_iter(lines.map(|it| it["layers"]["host_ids"]["first"].as_u64().unwrap()));
    assert_eq!(leases, [leases[0]; 7]);
}

#[test]
fn a_host_path_is_no_volume_even_through_a_sub_path_on_each_backend() {
    let mounts = json!([{"name": "host", "mountPath": "/host", "subPath": "part"}, {"name": "own", "mountPath": "/own"}]);
    let script = format!(
        "chown 70 /own && ! cat /host/key && {}; {IDLE}",
        Contained::PROBE
    );
    let main = container("main", &script, json!({"volumeMounts": mounts}));
    let pods = Contained::ALL.map(|profile| {
        // A folder for each, since a volume has one writer where locks don't hold.
        let folder = rig::shared_folder();
        let make = format!("mkdir {folder}/part && umask 77 && echo canary >{folder}/part/key");
        Cmd::new("sh -c").arg(make).ok();
        let volumes = json!([{"name": "host", "hostPath": {"path": folder}}, {"name": "own", "emptyDir": {}}]);
        Pod::create(&manifest(
            profile,
            json!({"containers": [main], "volumes": volumes}),
        ))
    });
    for pod in pods {
        let log = pod.await_log("main", "ready");
        assert!(
            log.contains("Permission denied") && log.contains("0 0 70"),
            "{log}"
        );
    }
}

#[test]
fn a_second_pod_that_writes_a_guests_volume_is_refused_with_the_ways_on() {
    let main = container(
        "main",
        IDLE,
        json!({"volumeMounts": [{"name": "data", "mountPath": "/data"}]}),
    );
    let volume = json!({"name": "data", "hostPath": {"path": rig::shared_folder()}});
    let create = || {
        Pod::create(&manifest(
            rig::Handler::Untrusted,
            json!({"containers": [main], "volumes": [volume]}),
        ))
    };
    let first = create();
    first.await_log("main", "ready");
    let events = create().await_event("one writer");
    assert!(
        events.contains(&first.name) && events.contains("strategy: Recreate"),
        "{events}"
    );
}

#[test]
fn the_user_that_root_becomes_reads_a_secret_of_mode_0400() {
    let secret = rig::unique("secret");
    kubectl(format!(
        "create secret generic {secret} --from-literal key=canary"
    ))
    .ok();
    let main = container(
        "main",
        &format!("cat /secret/key; {IDLE}"),
        json!({"volumeMounts": [{"name": "secret", "mountPath": "/secret"}]}),
    );
    let spec = json!({"containers": [main], "volumes": [{"name": "secret", "secret": {"secretName": secret, "defaultMode": 0o400}}]});
    for handler in [rig::Handler::Standard, rig::Handler::Untrusted] {
        assert_eq!(
            Pod::create(&manifest(handler, spec.clone())).await_log("main", "ready"),
            "canaryready"
        );
    }
}
