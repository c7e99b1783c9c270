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
        || stockade(runtime, &user),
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
    sh("dd if=/dev/zero of=/tmp/more bs=1M count=100").fails("No space left");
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
