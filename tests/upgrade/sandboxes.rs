//! Sandboxes, pools and images of the last release's. A sandbox keeps that release's init and watcher.

use super::*;

fn stockade(runtime: &Runtime) -> Cmd {
    runtime.with_data(&runtime.path("data"))
}

#[track_caller]
fn listed(runtime: &Runtime, what: &str) -> Value {
    stockade(runtime)
        .args([what, "list", "--format", "json"])
        .run()
        .json()
}

fn wait_for_empty_state(runtime: &Runtime) {
    wait_until("the state folder is empty", || {
        host::entries(&runtime.root()).is_empty()
    });
}

#[on(standard, runsc, microvm)]
fn a_running_sandbox_keeps_its_files_jobs_and_ports(runtime: &Runtime) {
    install_last_release(runtime).tier_policy("root_user = 'contain'");
    let options = format!(
        "--image {} -e KEY=value --publish 8080",
        programs::tool("images/busybox.tar").display()
    );
    let sandbox = Sandbox::create(stockade(runtime), runtime.new_id(), &options);
    let sh = |options: &str, script| {
        sandbox
            .cmd("exec", options.split_whitespace())
            .args(["--", "sh", "-c", script])
            .run()
    };
    sh("", "echo kept >/work/page; httpd -p 8080 -h /work").ok();

    upgrade(runtime).tier_policy("root_user = 'contain'");
    assert_eq!(
        sh("-e MORE=too", "echo $KEY $MORE $(cat page)").ok(),
        "value too kept"
    );
    assert_eq!(sh("--user 7:8", "echo $(id -u) $(id -G)").ok(), "7 8");
    sh("--timeout 1", "sleep 600").exits(124);
    let address = format!(
        "http://127.0.0.1:{}/page",
        listed(runtime, "sandbox")[0]["ports"][0]["host"]
    );
    assert_eq!(
        Cmd::new("busybox")
            .args(["wget", "-qO-", &address])
            .run()
            .ok(),
        "kept"
    );

    let (sent, fetched) = (runtime.path("sent"), runtime.path("fetched"));
    host::write(sent.join("inner/file"), "copied", 0o644);
    sandbox
        .cmd("put", [sent.as_os_str(), "/work/folder".as_ref()])
        .run()
        .ok();
    sandbox
        .cmd("put", ["-", "/work/folder/piped"])
        .input("piped")
        .run()
        .ok();
    sandbox
        .cmd("get", ["/work/folder".as_ref(), fetched.as_os_str()])
        .run()
        .ok();
    assert_eq!(
        ["inner/file", "piped"].map(|it| host::read(fetched.join(it))),
        ["copied", "piped"]
    );
    assert_eq!(sandbox.cmd("get", ["page", "-"]).run().ok(), "kept");
    assert_contains(&sandbox.cmd("ls", ["folder"]).run().ok(), "piped");

    // Its files are in no place that outlasts it.
    for words in [&["stop"][..], &["fork"], &["snapshot", "image"]] {
        sandbox
            .cmd(words[0], &words[1..])
            .run()
            .fails("an earlier release made");
    }
    assert_eq!(sandbox.row()["status"], "running");
    stockade(runtime).args(["verify", &sandbox.name]).run().ok();
    sandbox.cmd("delete", [""; 0]).run().ok();
}

#[on(standard, runsc)]
fn a_pool_keeps_its_options_and_replaces_its_members(runtime: &Runtime) {
    let call = |words: &str| stockade(runtime).args(words.split(' ')).run().ok();
    install_last_release(runtime);
    call("pool fill warm --size 1 -e KEY=value");
    let claimed = Sandbox::create(
        stockade(runtime),
        runtime.new_id(),
        "--from-pool warm -e TASK=7",
    );
    wait_until("the pool is full again", || {
        listed(runtime, "pool")[0]["ready"] == 1
    });
    let before = runtime.cmd(["list", "--quiet"]).run().ok();

    upgrade(runtime);
    assert_eq!(claimed.sh("echo $KEY $TASK").ok(), "value 7");
    let (output, result) = with_result(
        stockade(runtime).args(["do", "--from-pool", "warm"]),
        &["printenv", "KEY"],
    );
    assert_eq!(output.ok(), "value");
    assert!(
        !before.contains(result["sandbox"].as_str().unwrap()),
        "it got the last release's member"
    );
    call("pool drain warm");
    drop(claimed);
    wait_for_empty_state(runtime);
}

#[on(standard)]
fn a_cached_image_is_used_as_it_is_and_pruned_once_it_is_free(runtime: &Runtime) {
    let image = programs::tool("images/busybox.tar");
    let sandbox = Sandbox::create(
        stockade(install_last_release(runtime)),
        runtime.new_id(),
        &format!("--image {}", image.display()),
    );
    let (before, cached) = (
        listed(runtime, "image"),
        host::entries(&runtime.path("data/images")),
    );
    host::write(cached[0].join("rootfs/marker"), "from the cache", 0o644);

    upgrade(runtime);
    let prune = || {
        stockade(runtime)
            .args(["image", "prune", "--format", "json"])
            .run()
            .json()
    };
    let mut expected = before.clone();
    expected[0]["snapshot"] = false.into();
    assert_eq!((prune(), listed(runtime, "image")), (json!([]), expected));
    let run = stockade(runtime).args(["do", "--image"]).arg(image);
    assert_eq!(
        run.args(["--", "sh", "-c", "echo $(cat /marker) $(hostname -i)"])
            .run()
            .ok(),
        "from the cache 127.0.0.1"
    );
    assert_eq!(sandbox.run("cat /marker").ok(), "from the cache");
    drop(sandbox);
    assert_eq!(prune()[0]["digest"], before[0]["digest"]);
}
