//! An ordinary user's sandboxes.

use super::*;
use crate::support::user::User;

fn stockade(runtime: &Runtime, user: &User) -> Cmd {
    user.cmd(["--tier", runtime.target.tier()])
}

#[on(standard, runsc)]
fn an_ordinary_user_gets_do_sandboxes_and_pools(runtime: &Runtime) {
    let user = User::with_cgroups();
    let (stockade, image) = (
        || stockade(runtime, &user).env("XDG_DATA_HOME", user.data()),
        programs::tool("images/busybox.tar"),
    );
    assert_eq!(
        stockade().args(["do", "--", "echo", "ran"]).run().ok(),
        "ran"
    );

    let options = format!(
        "--image {} --workspace {} --memory 128m",
        text(&image),
        text(&user.home.join("project"))
    );
    fs::create_dir(user.home.join("project")).unwrap();
    std::os::unix::fs::chown(user.home.join("project"), Some(user.id), Some(user.id)).unwrap();
    let sandbox = Sandbox::create(stockade(), user.container(), &options);
    let sh = |script| sandbox.cmd("exec", ["--", "sh", "-c", script]).run();
    sh("echo kept >/tmp/file; echo made >result; sleep 600 &").ok();
    assert_eq!(sh("cat /tmp/file; pidof sleep >/dev/null").ok(), "kept");
    assert_eq!(host::read(user.home.join("project/result")), "made");
    // More than its memory.
    sh("dd if=/dev/zero of=/tmp/more bs=1M count=150").ok();
    stockade().args(["verify", &sandbox.name]).run().ok();
    let explained = host::read(user.home.join("state/stockade/audit.jsonl"));
    assert_eq!(
        explained.contains("the caller is not root: gVisor"),
        runtime.target == Target::Runsc,
        "{explained}"
    );
    drop(sandbox);

    stockade()
        .args(["pool", "fill", "warm", "--size", "1"])
        .run()
        .ok();
    let (_, result) = with_result(stockade().args(["do", "--from-pool", "warm"]), &["true"]);
    assert!(result["sandbox"].as_str().unwrap().starts_with("warm."));
    stockade().args(["pool", "drain", "warm"]).run().ok();
    wait_until("the state folder is empty", || {
        host::entries(&user.state_root()).is_empty()
    });
    user.assert_nothing_left();
}

#[on(runsc)]
fn what_an_ordinary_user_cannot_enforce_is_refused(runtime: &Runtime) {
    let create = |user: &User, backend| user.cmd(["--backend", backend, "sandbox", "create"]).run();
    create(&User::without_manager(), runtime.target.backend()).refused("untrusted", "cgroup");
    create(&User::with_cgroups(), "microvm").refused("untrusted", "root");
}

#[on(standard, runsc)]
fn an_ordinary_users_sandbox_is_stopped_forked_and_snapshotted(runtime: &Runtime) {
    let user = User::with_cgroups();
    let image = format!("--image {}", text(&programs::tool("images/busybox.tar")));
    let roots = [
        ("", ""),
        ("", "sleep 600 >/dev/null 2>&1 &"),
        ("--fast-root", ""),
    ];
    for (options, job) in roots
        .into_iter()
        .filter(|it| it.0.is_empty() || runtime.target.has_guest())
    {
        let stockade = || stockade(runtime, &user).env("XDG_DATA_HOME", user.data());
        let parent = Sandbox::create(
            stockade(),
            user.container(),
            &format!("{image} --user root {options}"),
        );
        let before = parent.run(&format!("{}; {job}", forks::CHANGE)).ok();
        // gVisor can hold any owner, and an ordinary user can store only one.
        let before = before.replace(" 7:8", " 0:0");
        let fork = parent.fork(1).remove(0);
        parent.cmd("snapshot", ["prepared"]).run().ok();
        parent.stop();
        let fresh = Sandbox::create(
            stockade(),
            format!("{}2", user.container()),
            "--image prepared --user root",
        );
        let of_image = before.replace("10.0.0.1 own\n", "");
        for (sandbox, expected) in [(&parent, &before), (&fork, &before), (&fresh, &of_image)] {
            assert_eq!(sandbox.run(forks::SURVEY).ok(), *expected, "{options}{job}");
        }
        drop((parent, fork, fresh));
        stockade().args(["image", "remove", "prepared"]).run().ok();
        assert_eq!(host::entries(&user.data().join("stockade/layers")).len(), 1);
        assert_eq!(
            host::kept_sandboxes(&user.data().join("stockade"), "").len(),
            0
        );
    }
    user.assert_nothing_left();
}

#[on(standard)]
fn an_ordinary_users_sandbox_stops_when_it_outgrows_its_disk_and_can_make_room(runtime: &Runtime) {
    let user = User::with_cgroups();
    let stockade = stockade(runtime, &user).env("XDG_DATA_HOME", user.data());
    let sandbox = Sandbox::create(stockade, user.container(), "--disk 32m");
    // A folder that its owner can't read hides nothing.
    let output = sandbox.sh("mkdir -m 300 hidden; head -c 64M /dev/zero >hidden/large; sleep 600");
    output.exits(125).fails("outgrown --disk");
    sandbox
        .sh("rm hidden/large; head -c 8M /dev/zero >small")
        .ok();
    // Nor does one that is too deep to measure, before a restart or after it.
    let deep =
        "d=$(printf 'd/%.0s' $(seq 600)); mkdir -p $d; head -c 40M /dev/zero >>$d/large; sleep 600";
    for _ in 0..2 {
        sandbox.sh(deep).exits(125).fails("outgrown --disk");
    }
}
