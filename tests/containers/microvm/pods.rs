//! Several containers in one VM, as containerd asks for them.

use super::{export, helper};
use crate::support::{host::Signal, *};

fn member(bundle: Bundle, sandbox: &Container) -> Bundle {
    let kinds = [("network", "net"), ("ipc", "ipc"), ("uts", "uts")];
    let join = |bundle: Bundle, (kind, name)| bundle.join(kind, sandbox.namespace(name));
    kinds
        .into_iter()
        .fold(bundle, join)
        .annotate("io.kubernetes.cri.sandbox-id", &sandbox.id)
}

/// How many containers the export has, how many roots, and how many volumes with the test's page.
fn shared(sandbox: &Container) -> [usize; 3] {
    let list = |folder| host::entries(&export(sandbox).join(folder));
    let with = |name| {
        list("volumes")
            .iter()
            .filter(|it| it.join(name).exists())
            .count()
    };
    [list("containers").len(), with("bin/sh"), with("page")]
}

#[on(microvm)]
fn containers_join_and_leave_a_pods_vm(runtime: &Runtime) {
    let pause = Bundle::idle()
        .set("/hostname", "pod")
        .annotate("io.kubernetes.cri.container-type", "sandbox")
        .annotate("io.kubernetes.cri.sandbox-memory", "268435456");
    let sandbox = runtime.start(&pause);
    let script = "mkfifo /data/queue; httpd -p 8080 -h /data; echo up; cat /data/queue >/data/page; echo got; exec sleep 3600";
    let first = member(Bundle::sh(script).volume("data", &[]), &sandbox);
    let server = runtime.start(&first);
    server.wait_for("up");

    // A FIFO joins two containers only if both have the very same inode in the guest.
    let second = member(
        Bundle::idle().bind(first.path("data"), "/data", &[]),
        &sandbox,
    );
    let client = runtime.start(&second);
    client.sh("echo hello >/data/queue").ok();
    server.wait_for("got");
    let seen = client
        .sh("wget -qO- http://127.0.0.1:8080/page; hostname; pidof httpd || echo apart")
        .ok();
    assert_eq!(seen, "hello\npod\napart");
    let memory = client.sh("awk '/MemTotal/ {print $2}' /proc/meminfo").ok();
    assert!(
        (256..450).contains(&(memory.parse::<u64>().unwrap() >> 10)),
        "{memory} KiB"
    );
    assert_eq!(shared(&sandbox), [3, 3, 1]);

    // A debugging container names the pid namespace of the container that it is to look at.
    let debugger =
        member(Bundle::new(["pidof", "httpd"]), &sandbox).join("pid", server.namespace("pid"));
    runtime.run(&debugger).ok();

    let hog =
        member(Bundle::probe("hog 100"), &sandbox).set("/linux/resources/memory/limit", 32 << 20);
    runtime.run(&hog).exits(137);

    server.call("pause", &[]).ok();
    assert_eq!([server.status(), client.status()], ["paused", "running"]);
    client.sh("true").ok();
    host::kill(server.pid, Signal::SIGKILL);
    server.wait().exits(137);
    wait_until("the server is dead in the guest", || {
        client.sh("netstat -ltn | grep -q 8080").code == 1
    });
    drop(server);
    assert_eq!(shared(&sandbox), [2, 2, 1]);
    assert_eq!(client.sh("cat /data/page").ok(), "hello");
    drop(client);
    assert_eq!(shared(&sandbox), [1, 1, 0]);
    assert_eq!(host::read(first.path("data/page")), "hello");

    let last = runtime.start(&second);
    host::kill(helper(&sandbox, "qemu"), Signal::SIGKILL);
    sandbox.wait().exits(137);
    last.wait().exits(137);
}
