//! Pods as CRI-O makes them: it pins their namespaces itself, and may run no infra container.
//! The bundles are shaped after its source. CRI-O itself does not run here.

use std::path::PathBuf;

use crate::support::*;

const SERVE: &str =
    "echo page >/dev/shm/index.html; httpd -p 80 -h /dev/shm; echo serving; exec sleep 3600";
const FETCH: &str = "wget -qO- 127.0.0.1; hostname";

struct Pod {
    id: String,
    internet: Internet,
    /// Its ipc and uts namespaces, and its shared memory.
    pins: [host::Mount; 3],
}

impl Pod {
    fn new(runtime: &Runtime) -> Self {
        let (id, name) = (runtime.new_id(), host::unique_name());
        let [ipc, uts] = ["ipc", "uts"].map(|kind| {
            let path = PathBuf::from(format!("/var/run/{kind}ns/{name}"));
            host::write(&path, "", 0o644);
            Cmd::new("unshare")
                .args([&format!("--{kind}={}", path.display()), "true"])
                .run()
                .ok();
            host::Mount(path)
        });
        let shm = host::Mount::tmpfs(format!(
            "/run/containers/storage/overlay-containers/{id}/userdata/shm"
        ));
        Self {
            id,
            internet: Internet::new(),
            pins: [ipc, uts, shm],
        }
    }

    fn holding(&self, kind: &str, bundle: Bundle) -> Bundle {
        let [ipc, uts, shm] = &self.pins;
        let own = |name: &str| {
            let path = shm.0.with_file_name(name);
            host::write(&path, "web\n", 0o644);
            path
        };
        self.internet
            .connect(bundle.without_mount("/dev/shm"))
            .bind(own("hostname"), "/etc/hostname", &["rw"])
            .bind(own(".containerenv"), "/run/.containerenv", &["rw"])
            .annotate("org.systemd.property.After", "['crio.service']")
            .join("ipc", &ipc.0)
            .join("uts", &uts.0)
            .bind(&shm.0, "/dev/shm", &["rw"])
            .set("/hostname", "web")
            .annotate("io.container.manager", "cri-o")
            .annotate("io.kubernetes.cri-o.ContainerType", kind)
            .annotate("io.kubernetes.cri-o.SandboxID", &self.id)
            .annotate("io.kubernetes.pod.name", "web")
            .annotate("io.kubernetes.pod.namespace", "agents")
            .annotate("io.kubernetes.pod.uid", &self.id)
    }

    fn member(&self, bundle: Bundle) -> Bundle {
        self.holding("container", bundle)
    }

    fn start_infra<'a>(&self, runtime: &'a Runtime, bundle: Bundle) -> Container<'a> {
        let bundle = self
            .holding("sandbox", bundle)
            .user(65535, 65535)
            .set("/root/readonly", true);
        Container::launch(
            runtime,
            runtime.cmd(["run", "--detach"]),
            &bundle,
            self.id.clone(),
        )
    }
}

#[on(standard, runsc, microvm)]
fn a_pod_with_an_infra_container_shares_a_list_and_a_lease_and_outlives_its_members(
    runtime: &Runtime,
) {
    let pod = Pod::new(runtime);
    pod.internet
        .policy(runtime, "root_user = 'contain'\negress = ['example.com']");
    let infra = pod.start_infra(runtime, Bundle::idle());
    let listed = "id -u; wget -qO- example.com; wget -qO- other.test 2>/dev/null || echo denied";
    assert_eq!(
        runtime.run(&pod.member(Bundle::sh(listed))).ok(),
        "0\nhello\ndenied"
    );
    let server = runtime.start(&pod.member(Bundle::sh(SERVE)));
    server.wait_for("serving");
    let client = runtime.run(&pod.member(Bundle::sh(&format!("{FETCH}; wget -qO- example.com"))));
    assert_eq!(
        (client.ok().as_str(), client.stderr.as_str()),
        ("page\nweb\nhello", "")
    );
    let lines = runtime.audit();
    let mut leases = lines
        .iter()
        .filter(|it| it["event"] == "create")
        .map(|it| &it["layers"]["host_ids"]["first"]);
    assert!(leases.all(|it| it.is_u64() && *it == lines[0]["layers"]["host_ids"]["first"]));
    infra.call("verify", &[]).ok();
    server.call("verify", &[]).ok();
}

#[on(standard, runsc, microvm)]
fn a_pod_runs_with_no_infra_container(runtime: &Runtime) {
    let pod = Pod::new(runtime);
    let first = runtime.start(&pod.member(Bundle::sh("wget -qO- 203.0.113.20")));
    assert_eq!(first.wait().ok(), "hello");
    // The kubelet keeps an init container for its logs.
    let server = runtime.start(&pod.member(Bundle::sh(SERVE)));
    server.wait_for("serving");
    let client = runtime.run(&pod.member(Bundle::sh(&format!("{FETCH}; wget -qO- 203.0.113.20"))));
    assert_eq!(client.ok(), "page\nweb\nhello");
    assert_eq!(
        client
            .stderr
            .contains(&format!("it ends when {} does", server.id)),
        runtime.target.has_guest()
    );
}

#[on(standard, runsc, microvm)]
fn a_pinned_namespace_that_is_a_strangers_or_the_hosts_is_refused(runtime: &Runtime) {
    let (pod, tier) = (Pod::new(runtime), runtime.target.tier());
    let bundle = pod.member(Bundle::sh("echo ran"));
    let network = PathBuf::from(pod.internet.network.path());
    for (option, kind, path) in [
        ("ipc", "ipc", &pod.pins[0].0),
        ("uts", "uts", &pod.pins[1].0),
        ("net", "network", &network),
    ] {
        let enter = Cmd::new("nsenter").arg(format!("--{option}={}", path.display()));
        let mut stranger = enter.args(["sh", "-c", "echo inside; read line"]).spawn();
        stranger.stdout.wait_for("inside");
        runtime.run(&bundle).refused(
            tier,
            &format!(
                "{}, which is not its pod's, is in the {kind} namespace",
                stranger.pid()
            ),
        );
        assert_eq!(Runtime::new(Target::Trusted).run(&bundle).ok(), "ran");
        stranger.close_stdin();
        stranger.wait();
    }
    let hosts = runtime.path("hosts-ipc");
    host::write(&hosts, "", 0o644);
    let hosts = host::Mount::new(&["--bind", "/proc/1/ns/ipc"], hosts);
    runtime
        .run(&bundle.clone().join("ipc", &hosts.0))
        .refused(tier, "the host's ipc namespace");
    runtime
        .run(&bundle.unset("/annotations/io.kubernetes.cri-o.SandboxID"))
        .refused(tier, "is no Stockade container's");
}

#[on(standard, runsc)]
fn a_container_cannot_join_another_pod_whatever_it_calls_its_own(runtime: &Runtime) {
    let (pod, other) = (Pod::new(runtime), Pod::new(runtime));
    let _infra = [&pod, &other].map(|it| it.start_infra(runtime, Bundle::idle()));
    let intruder = pod.member(Bundle::sh("echo ran"));
    assert_eq!(runtime.run(&intruder).ok(), "ran");
    for id in [other.id.as_str(), "absent"] {
        let intruder = intruder
            .clone()
            .annotate("io.kubernetes.cri-o.SandboxID", id);
        runtime
            .run(&intruder)
            .refused(runtime.target.tier(), "which is not its pod's");
    }
}

#[on(standard, runsc)]
fn a_list_holds_for_each_container_of_a_pod_with_no_infra_container(runtime: &Runtime) {
    let pod = Pod::new(runtime);
    pod.internet.policy(runtime, "egress = ['example.com']");
    let bundle = pod.member(Bundle::sh(
        "wget -qO- example.com; wget -qO- 203.0.113.20 2>/dev/null || echo denied",
    ));
    let first = runtime.start(&bundle);
    assert_eq!(first.wait().ok(), "hello\ndenied");
    wait_until("its helpers have gone", || {
        host::processes_named(&first.id).is_empty()
    });
    let second = runtime.start(&pod.member(Bundle::idle()));
    let third = runtime.run(&bundle);
    assert_eq!(third.ok(), "hello\ndenied");
    assert_contains(&third.stderr, &format!("when {}", second.id));
}

#[on(runsc)]
fn a_pods_author_can_borrow_neither_another_pods_name_nor_its_backend(runtime: &Runtime) {
    let (other, pod) = (Pod::new(runtime), Pod::new(runtime));
    let _infra = other.start_infra(runtime, Bundle::idle());
    let forged = pod
        .holding("sandbox", Bundle::sh("true"))
        .annotate("io.kubernetes.cri-o.SandboxID", &other.id);
    let forged = forged
        .annotate("io.kubernetes.cri.sandbox-name", "victim")
        .annotate("io.kubernetes.cri.sandbox-uid", &other.id);
    runtime
        .with_bundle(runtime.called("stockade-standard").arg("run"), &forged)
        .run()
        .ok();
    let line = runtime.audit().pop().unwrap();
    assert_eq!(
        [&line["backend"], &line["pod"]["name"], &line["pod"]["uid"]],
        ["native", "web", &pod.id]
    );
}

#[on(runsc)]
fn the_pods_size_is_crios_and_not_what_its_author_wrote_for_containerd(runtime: &Runtime) {
    let pod = Pod::new(runtime);
    let size = json!({"cpu_shares": 2, "memory_limit_in_bytes": 128 << 20}).to_string();
    let infra = Bundle::idle().annotate("pod-linux-resources.crio.io", &size);
    let _infra = pod.start_infra(
        runtime,
        infra.annotate("io.kubernetes.cri.sandbox-memory", "900000000"),
    );
    runtime
        .start(&pod.member(Bundle::probe("hog 64")))
        .wait()
        .ok();
    runtime
        .start(&pod.member(Bundle::probe("hog 600")))
        .wait()
        .exits(137);
}
