//! Each container or pod has ids that nobody else has.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU32, Ordering};
use std::{fs, thread};

use super::*;

const COUNT: u32 = 65536;

/// A policy with room for so many leases, in a range that no other test has. Returns it with its first id.
fn with_room(leases: u32) -> (String, u32) {
    static NEXT: AtomicU32 = AtomicU32::new(0x6000_0000);
    let first = NEXT.fetch_add(leases * COUNT, Ordering::Relaxed);
    (
        format!(
            "host_id_range = '{first}:{}'\n[tiers.standard]\n{CONTAIN}\n[tiers.untrusted]\n{CONTAIN}",
            leases * COUNT
        ),
        first,
    )
}

fn is_leased(first: u32) -> bool {
    Path::new(&format!("/run/stockade-ids/{first}")).exists()
}

#[on(standard, runsc, microvm)]
fn a_pod_shares_one_lease_until_its_last_container_is_deleted(runtime: &Runtime) {
    let (policy, first) = with_room(1);
    let pod = runtime.policy(&policy).start(&Bundle::idle());
    let member = Bundle::idle()
        .join("network", pod.namespace("net"))
        .join("ipc", pod.namespace("ipc"));
    let member = runtime.start(&member);
    member.sh("touch /etc/new").ok();
    assert_eq!(
        [lease(runtime, &pod.id), lease(runtime, &member.id)],
        [first; 2]
    );
    runtime
        .run(&Bundle::new(["true"]))
        .refused(runtime.target.tier(), "host_id_range");
    drop(pod);
    assert!(is_leased(first));
    drop(member);
    assert!(!is_leased(first));
}

#[on(standard)]
fn starts_at_once_from_several_state_folders_never_share_ids(runtime: &Runtime) {
    let ((policy, _), barrier) = (with_room(6), std::sync::Barrier::new(8));
    let start = || {
        let (runtime, bundle) = (Runtime::new(Target::Standard), Bundle::idle());
        let id = runtime.policy(&policy).new_id();
        let command = runtime
            .cmd(["run", "--detach", "--bundle"])
            .arg(bundle.write(&id))
            .arg(&id);
        barrier.wait();
        let first = (command.run().code == 0).then(|| lease(&runtime, &id));
        barrier.wait();
        first
    };
    let firsts = thread::scope(|scope| {
        Vec::from_iter(
            [(); 8]
                .map(|()| scope.spawn(start))
                .into_iter()
                .flat_map(|it| it.join().unwrap()),
        )
    });
    assert_eq!((firsts.len(), BTreeSet::from_iter(&firsts).len()), (6, 6));
    runtime.policy(&policy).run(&Bundle::new(["true"])).ok();
}

#[on(standard)]
fn a_lease_whose_state_is_lost_is_free_once_its_processes_are(runtime: &Runtime) {
    let lost = runtime.policy(&with_room(1).0).start(&Bundle::idle());
    let (state, aside) = (runtime.root().join(&lost.id), runtime.path("aside"));
    fs::rename(&state, &aside).unwrap();
    runtime
        .run(&Bundle::new(["true"]))
        .refused("standard", "host_id_range");
    host::kill(lost.pid, host::Signal::SIGKILL);
    lost.wait();
    runtime.run(&Bundle::new(["true"])).ok();
    fs::rename(aside, state).unwrap();
}

#[on(standard)]
fn a_range_that_has_moved_gives_out_no_id_twice(runtime: &Runtime) {
    let (policy, first) = with_room(3);
    let _running = runtime
        .policy(&policy.replace(&format!(":{}", 3 * COUNT), ":65536"))
        .start(&Bundle::idle());
    let moved = runtime
        .policy(&policy.replace(
            &format!("{first}:{}", 3 * COUNT),
            &format!("{}:131072", first + 1),
        ))
        .start(&Bundle::idle());
    assert_eq!(lease(runtime, &moved.id), first + 1 + COUNT);
}

#[on(standard)]
fn a_lease_avoids_the_hosts_users_subordinate_ids_and_the_kubelets(runtime: &Runtime) {
    let (policy, first) = with_room(4);
    let etc = folder(0, 0o755);
    host::write(
        etc.join("subuid"),
        format!("a:{}:2\n", first + COUNT - 1),
        0o644,
    );
    host::write(
        etc.join("group"),
        format!("a:x:{}:\n", first + 3 * COUNT + 7),
        0o644,
    );
    let with_etc = |command: Cmd| {
        command
            .after(&format!("mount --bind {} /etc", etc.display()))
            .under(Cmd::new("unshare").arg("--mount"))
    };
    let container = runtime.launch(
        with_etc(runtime.policy(&policy).cmd(["create"])),
        &Bundle::idle(),
    );
    assert_eq!(lease(runtime, &container.id), first + 2 * COUNT);
    with_etc(runtime.run_cmd(&Bundle::idle(), &[]))
        .run()
        .refused("standard", "host_id_range");
    runtime
        .policy(&policy.replace(&first.to_string(), "65536"))
        .run(&Bundle::idle())
        .refused("standard", "or the kubelet");
    for range in ["0:65536", "100000:10", "4294901760:65536", "1-2"] {
        runtime
            .policy(&format!("host_id_range = '{range}'"))
            .run(&Bundle::idle())
            .fails("host_id_range: ");
    }
}

#[on(standard)]
fn with_private_ids_one_task_uses_up_nothing_of_anothers(runtime: &Runtime) {
    let signals = json!({"type": "RLIMIT_SIGPENDING", "soft": 50, "hard": 50});
    let bundle = |words| Bundle::probe(words).push("/process/rlimits", signals.clone());
    let beside_a_hog = |keys| {
        let hog = runtime.tier_policy(keys).start(&bundle("use-up"));
        hog.wait_for("used up");
        runtime
            .run(&bundle("try inotify queue_signal large_pipe"))
            .ok()
    };
    assert_eq!(
        beside_a_hog("user = 64001"),
        "inotify=EMFILE\nqueue_signal=EAGAIN\nlarge_pipe=EPERM"
    );
    assert_eq!(
        beside_a_hog("user = 64001\nprivate_ids = true"),
        "inotify=ok\nqueue_signal=ok\nlarge_pipe=ok"
    );
}
