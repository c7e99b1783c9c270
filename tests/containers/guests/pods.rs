//! Containers that share one guest, made as containerd makes a pod's.

use crate::guests::{count, drive_shell};
use crate::support::{host::Signal, *};

const MIB: u64 = 1 << 20;

pub fn sandbox() -> Bundle {
    Bundle::idle().annotate("io.kubernetes.cri.container-type", "sandbox")
}

pub fn member(pod: &Container, bundle: Bundle) -> Bundle {
    bundle
        .annotate("io.kubernetes.cri.container-type", "container")
        .annotate("io.kubernetes.cri.sandbox-id", &pod.id)
        .set("/hostname", "")
        .join("network", pod.namespace("net"))
        .join("ipc", pod.namespace("ipc"))
        .join("uts", pod.namespace("uts"))
}

#[on(runsc, microvm)]
fn a_pods_containers_share_localhost_and_volumes_but_not_logs_or_fates(runtime: &Runtime) {
    let sandbox = sandbox().volume("shared", &[]);
    let pod = runtime.start(&sandbox);
    let shared = |bundle| member(&pod, bundle).bind(sandbox.path("shared"), "/shared", &[]);
    let serve = "echo page >/shared/index.html; echo serving; exec httpd -f -p 8080 -h /shared";
    let server_bundle = shared(Bundle::sh(serve));
    let server = runtime.start(&server_bundle);
    server.wait_for("serving");
    let fetch =
        "until wget -qO- 127.0.0.1:8080 2>/dev/null; do sleep 0.1; done; cat /shared/*; exit 9";
    // Twice, as a restart would.
    for _ in 0..2 {
        assert_eq!(
            runtime
                .start(&shared(Bundle::sh(fetch)))
                .wait()
                .exits(9)
                .stdout,
            "page\npage\n"
        );
    }
    assert_eq!(count(&pod, "sleep"), 1);
    assert_eq!(count(&server, "sleep"), 0);
    assert_eq!(server.io.stdout.text(), "serving\n");
}

#[on(runsc, microvm)]
fn a_member_that_names_the_pods_pid_namespace_gets_the_guests(runtime: &Runtime) {
    let pod = runtime.start(&sandbox());
    let bundle = Bundle::sh("tail -f /dev/null & echo ready; wait");
    let app = runtime.start(&member(&pod, bundle).join("pid", pod.namespace("pid")));
    app.wait_for("ready");
    assert_eq!(count(&app, "sleep"), 1);
    wait_until("the pod sees the member", || count(&pod, "tail") == 1);
    app.kill("KILL").ok();
    wait_until("all of the member is gone", || count(&pod, "tail") == 0);
}

#[on(runsc, microvm)]
fn a_member_and_its_execs_are_confined_and_capped(runtime: &Runtime) {
    let pod = runtime.start(&sandbox().set("/linux/resources/pids/limit", 20));
    let script = "id -u; probe try userns; probe fork 600; exec sleep 3600";
    // gVisor has one cap for the sandbox, and a microVM one for each container.
    let app =
        runtime.start(&member(&pod, Bundle::sh(script)).set("/linux/resources/pids/limit", 20));
    let output = app.wait_for("EAGAIN");
    assert!(
        output.starts_with("65532\nuserns=EPERM\nforked=18\n"),
        "{output}"
    );
    wait_until("the bomb has ended", || count(&app, "probe") == 0);
    app.exec(["probe", "try", "userns"])
        .report()
        .has(&[("userns", "EPERM")]);
    let report = app.exec(["probe", "fork", "600"]).report();
    assert!((17..20).contains(&report.has(&[("error", "EAGAIN")]).number("forked")));
}

#[on(runsc, microvm)]
fn the_pods_memory_limit_binds_its_guest(runtime: &Runtime) {
    let pod = runtime
        .start(&sandbox().annotate("io.kubernetes.cri.sandbox-memory", &(128 * MIB).to_string()));
    runtime
        .start(&member(&pod, Bundle::probe("hog 64")))
        .wait()
        .ok();
    runtime
        .start(&member(&pod, Bundle::probe("hog 600")))
        .wait()
        .exits(137);
}

#[on(runsc, microvm)]
fn the_pods_cpu_limit_binds_its_guest(runtime: &Runtime) {
    let bundle = sandbox().annotate("io.kubernetes.cri.sandbox-cpu-quota", "150000");
    let pod = runtime.start(&bundle.annotate("io.kubernetes.cri.sandbox-cpu-period", "100000"));
    let file = if host::has_cgroup_v2() {
        "cpu.max"
    } else {
        "cpu.cfs_quota_us"
    };
    let quota = host::read(host::cgroup_of(pod.pid, "cpu").join(file));
    // A microVM's devices and kernel get a quarter of a CPU on top.
    let expected = if runtime.target == Target::Microvm {
        "175000"
    } else {
        "150000"
    };
    assert_eq!(quota.split_whitespace().next(), Some(expected));
}

#[on(runsc, microvm)]
fn a_member_dies_with_its_monitor_and_the_pod_lives(runtime: &Runtime) {
    let pod = runtime.start(&sandbox());
    let bundle = member(&pod, Bundle::new(["tail", "-f", "/dev/null"]));
    let app = runtime.start(&bundle.join("pid", pod.namespace("pid")));
    assert_eq!(count(&pod, "tail"), 1);
    // No helper of Stockade's gets the chance to act.
    for (pid, _) in host::processes_named(&app.id) {
        if host::status_field(pid, "Name").is_some_and(|it| it.starts_with("stockade")) {
            host::kill(pid, Signal::SIGSTOP);
        }
    }
    host::kill(app.pid, Signal::SIGKILL);
    wait_until("the member is gone", || count(&pod, "tail") == 0);
    assert_eq!(pod.status(), "running");
}

#[on(runsc, microvm)]
fn members_end_with_their_pod_and_can_be_deleted_after_it(runtime: &Runtime) {
    let pod = runtime.start(&sandbox());
    let app = runtime.start(&member(&pod, Bundle::idle()));
    let waiting = runtime.create(&member(&pod, Bundle::idle()));
    drop(pod);
    app.wait().exits(137);
    app.kill("TERM").fails("container not running");
    app.cmd("kill", &["--all"]).arg("9").run().ok();
    assert_ne!(waiting.call("start", &[]).code, 0);
}

#[on(runsc, microvm)]
fn a_member_can_have_a_terminal(runtime: &Runtime) {
    let (pod, socket) = (runtime.start(&sandbox()), ConsoleSocket::listen());
    let bundle = member(&pod, Bundle::new(["sh"]).set("/process/terminal", true));
    let app = runtime.launch(
        runtime.cmd(["create", "--console-socket", socket.path()]),
        &bundle,
    );
    let terminal = socket.terminal();
    app.call("start", &[]).ok();
    drive_shell(&terminal);
    app.wait().exits(5);
}

#[on(runsc, microvm)]
fn an_annotation_alone_gets_nobody_into_a_pod(runtime: &Runtime) {
    let pod = runtime.start(&sandbox().set("/hostname", "pod"));
    let stranger = Bundle::new(["hostname"])
        .set("/hostname", "stranger")
        .annotate("io.kubernetes.cri.container-type", "container")
        .annotate("io.kubernetes.cri.sandbox-id", &pod.id);
    assert_eq!(runtime.run(&stranger).ok(), "stranger");
}

/// A member that has the host's Python, and the pod's volume at `/shared`.
fn python(pod: &Container, of_pod: &Bundle, script: &str) -> Bundle {
    let bundle = Bundle::new(["/usr/bin/python3", "-uc", script]).host_programs();
    member(pod, bundle).bind(of_pod.path("shared"), "/shared", &[])
}

#[on(runsc, microvm)]
fn two_containers_add_to_one_sqlite_counter_and_lose_nothing(runtime: &Runtime) {
    let sandbox = sandbox().volume("shared", &[]);
    let pod = runtime.start(&sandbox);
    let open = "import os, sqlite3, time
db = sqlite3.connect('/shared/db', timeout=600, isolation_level=None)
db.execute('pragma synchronous = off')";
    let with = |script: &str| python(&pod, &sandbox, &format!("{open}\n{script}"));
    runtime
        .run(&with("db.execute('create table counter as select 0 as n')"))
        .ok();
    let add = with(
        "open('/shared/ready-' + os.urandom(4).hex(), 'w')
while sum(name.startswith('ready') for name in os.listdir('/shared')) < 2: time.sleep(0.01)
for done in range(1500):
    db.execute('update counter set n = n + 1')
    if done % 100 == 0: print(done); time.sleep(0.01)",
    );
    let writers = [runtime.start(&add), runtime.start(&add)];
    for done in (0..1500).step_by(100) {
        writers
            .iter()
            .for_each(|it| drop(it.wait_for(&format!("{done}\n"))));
    }
    for writer in &writers {
        assert_eq!(writer.wait().exits(0).stderr, "");
    }
    let total = with("print(*db.execute('select n from counter').fetchone())");
    assert_eq!(runtime.run(&total).ok(), "3000");
    assert!(sandbox.path("shared/db").is_file());
}

#[on(runsc, microvm)]
fn a_socket_a_fifo_and_a_lock_on_a_volume_work_between_containers(runtime: &Runtime) {
    let sandbox = sandbox().volume("shared", &[]);
    let pod = runtime.start(&sandbox);
    let with = |script| {
        python(
            &pod,
            &sandbox,
            &format!("import fcntl, os, socket\nos.chdir('/shared')\n{script}"),
        )
    };
    let serve = with(
        "held = open('lock', 'w'); fcntl.flock(held, fcntl.LOCK_EX)
os.mkfifo('fifo')
server = socket.socket(socket.AF_UNIX); server.bind('socket'); server.listen()
print('ready')
print(server.accept()[0].recv(99).decode(), open('fifo').read())",
    );
    let server = runtime.start(&serve);
    server.wait_for("ready");
    let client = with(
        "try: fcntl.flock(open('lock'), fcntl.LOCK_EX | fcntl.LOCK_NB)
except BlockingIOError: print('locked')
client = socket.socket(socket.AF_UNIX); client.connect('socket'); client.send(b'one')
open('fifo', 'w').write('two')",
    );
    assert_eq!(runtime.run(&client).ok(), "locked");
    assert_eq!(server.wait().ok(), "ready\none two");
}

#[on(runsc, microvm)]
fn a_container_that_overruns_its_memory_is_killed_alone(runtime: &Runtime) {
    let pod = runtime
        .start(&sandbox().annotate("io.kubernetes.cri.sandbox-memory", &(768 * MIB).to_string()));
    let limited = |script, size: u64| {
        let memory = json!({"limit": size * MIB, "swap": size * MIB});
        member(&pod, Bundle::sh(script)).set("/linux/resources/memory", memory)
    };
    let neighbour = runtime.start(&limited("exec sleep 3600", 256));
    let greedy = "while probe hog 200; do echo held; done; exit 137";
    assert_contains(
        &runtime.run(&limited("probe hog 200", 256)).ok(),
        "held=200",
    );
    let hog = runtime.start(&limited(greedy, 64));
    hog.wait().exits(137);
    hog.call("delete", &[]).ok();
    assert_eq!(runtime.audit().last().unwrap()["oom_killed"], true);
    neighbour.exec(["true"]).ok();
    assert_eq!(pod.status(), "running");
}

#[on(runsc, microvm)]
fn a_container_can_join_the_pids_of_any_other_in_its_pod(runtime: &Runtime) {
    let pod = runtime.start(&sandbox());
    let target = runtime.start(&member(&pod, Bundle::new(["tail", "-f", "/dev/null"])));
    let debugger = member(
        &pod,
        Bundle::sh("cat /proc/1/comm; ps -o comm | grep -c sleep || true"),
    );
    assert_eq!(
        runtime
            .run(&debugger.join("pid", target.namespace("pid")))
            .ok(),
        "tail\n0"
    );
    assert_eq!(count(&pod, "tail"), 0);
}

#[on(runsc, microvm)]
fn a_connection_to_the_pods_loopback_reaches_the_guests(runtime: &Runtime) {
    let network = Network::new();
    let pod = runtime.start(&sandbox().join("network", network.path()));
    let serve = "for at in 127.0.0.1:81 0.0.0.0:82 10.7.0.2:83 [::1]:84; do
        mkdir /tmp/$at; echo $at >/tmp/$at/index.html; httpd -p $at -h /tmp/$at; done; echo ready; exec sleep 3600";
    let app = runtime.start(&member(&pod, Bundle::sh(serve)));
    app.wait_for("ready");
    let fetch = |url: &str| Cmd::new("curl").args(["-sSm", "60", "--noproxy", "*", url]);
    let answers = network.inside(fetch("127.0.0.1:[81-84]")).run().ok();
    assert_eq!(answers, "127.0.0.1:81\n0.0.0.0:82\n10.7.0.2:83\n[::1]:84");
    assert_ne!(network.inside(fetch("127.0.0.1:85")).run().code, 0);
    assert_eq!(
        network.outside(fetch("10.7.0.2:82")).run().ok(),
        "0.0.0.0:82"
    );
    network.outside(fetch("10.7.0.2:81")).run().exits(7);
}

#[on(runsc)]
fn a_container_that_joins_anothers_pids_cannot_write_that_ones_log(runtime: &Runtime) {
    let pod = runtime.start(&sandbox());
    let script = "echo own >/dev/stdout; exec sleep 3600";
    let target = runtime.start(&member(&pod, Bundle::sh(script)).user(1000, 1000));
    target.wait_for("own");
    let forge = |uid| {
        let bundle = member(&pod, Bundle::sh("echo by $(id -u) >/proc/1/fd/1"));
        runtime.run(&bundle.user(uid, uid).join("pid", target.namespace("pid")))
    };
    forge(2000).fails("Permission denied");
    forge(1000).ok();
    assert_eq!(target.wait_for("by 1000").trim_end(), "own\nby 1000");
}

#[on(runsc, microvm)]
fn a_second_path_to_a_volume_shows_no_mount_that_only_the_first_has(runtime: &Runtime) {
    let (volume, alias) = (runtime.path("volume"), runtime.path("alias"));
    host::write(volume.join("inner/plain"), "", 0o644);
    std::fs::create_dir(&alias).unwrap();
    let sh = |script| {
        Cmd::new("sh")
            .args(["-ec", script])
            .args([&volume, &alias])
            .run()
            .ok()
    };
    sh(
        "mount --bind $0 $1; mount --make-private $1; mount -t tmpfs none $0/inner; touch $0/inner/key",
    );
    let pod = runtime.start(&sandbox().bind(&volume, "/data", &[]));
    let list = |source| {
        runtime.run(&member(&pod, Bundle::new(["ls", "/data/inner"])).bind(source, "/data", &[]))
    };
    let seen = [list(&volume), list(&alias)];
    drop(pod);
    sh("umount $0/inner $1");
    assert_eq!(seen.map(|it| it.ok()), ["key", "plain"]);
}
