//! A sandbox's files outlast its processes, and a restart loosens nothing.

use std::io::Read;

use super::*;

fn wait_for_stop(sandbox: &Sandbox) {
    wait_until("it has stopped", || sandbox.row()["status"] == "stopped");
}

/// The supervisor and the processes of Stockade's beneath it on the host, by name.
fn helpers(runtime: &Runtime, sandbox: &Sandbox) -> Vec<(String, u32)> {
    let (mut waiting, mut found) = (vec![runtime.supervisor_of(sandbox)], Vec::new());
    while let Some(pid) = waiting.pop() {
        let children =
            fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap_or_default();
        waiting.extend(children.split_whitespace().flat_map(str::parse::<u32>));
        found.extend(host::status_field(pid, "Name").map(|name| (name, pid)));
    }
    found
}

#[on(trusted, standard, runsc, microvm)]
fn it_keeps_its_files_and_options_and_each_use_starts_it(runtime: &Runtime) {
    let sandbox = runtime.sandbox("-e KEY=value -w /tmp --memory 300m");
    sandbox
        .sh("echo kept >file; sleep 600 >/dev/null 2>&1 &")
        .ok();
    sandbox.stop();
    sandbox.stop();
    assert_eq!(sandbox.row()["status"], "stopped");
    assert_eq!(host::entries(&runtime.root()), Vec::<PathBuf>::new());
    let kept = host::kept_sandboxes("/var/lib/stockade".as_ref(), &sandbox.name).remove(0);
    let taken = Cmd::new("du").arg("-sm").arg(kept).run().ok();
    assert!(
        taken.split('\t').next().unwrap().parse::<u32>().unwrap() < 16,
        "{taken}"
    );
    runtime
        .cmd(["sandbox", "create", &sandbox.name])
        .run()
        .fails("already");

    assert_eq!(
        sandbox.sh("echo $KEY $PWD $(cat file) $(pgrep sleep)").ok(),
        "value /tmp kept"
    );
    assert_eq!(sandbox.row()["status"], "running");
    if runtime.target != Target::Microvm {
        sandbox.stop();
        sandbox.cmd("put", ["-", "more"]).input("put").run().ok();
        sandbox.stop();
        assert_eq!(sandbox.cmd("get", ["more", "-"]).run().ok(), "put");
        sandbox.stop();
        let outputs = race((0..4).map(|_| sandbox.cmd("exec", ["--", "cat", "more"])));
        outputs.iter().for_each(|it| assert_eq!(it.ok(), "put"));
    }
}

#[on(standard, runsc)]
fn whichever_helper_is_killed_the_files_are_kept_and_why_gives_the_cause(runtime: &Runtime) {
    let sandbox = runtime.sandbox("--allow example.com");
    let mut names = Vec::from_iter(helpers(runtime, &sandbox).into_iter().map(|it| it.0));
    names.retain(|it| it.starts_with("stockade"));
    assert!(names.len() >= 4, "{names:?}");
    for name in names {
        sandbox.sh(&format!("echo {name} >last")).ok();
        let init = runtime.cmd(["state", &sandbox.name]).run().json()["pid"]
            .as_u64()
            .unwrap() as u32;
        let (_, pid) = helpers(runtime, &sandbox)
            .into_iter()
            .find(|it| it.0 == name)
            .unwrap();
        host::kill(pid, host::Signal::SIGKILL);
        wait_until("its container has ended", || !host::is_alive(init));
        if name.contains("gatew") || name.contains("keeper") {
            wait_until("it has a new gateway", || {
                sandbox.row()["status"] == "running"
                    && helpers(runtime, &sandbox)
                        .iter()
                        .any(|it| it.0 == name && it.1 != pid)
            });
            wait_until("why says so", || {
                runtime
                    .cmd(["why", &sandbox.name])
                    .run()
                    .ok()
                    .contains("gateway has ended")
            });
        } else {
            wait_for_stop(&sandbox);
            assert_contains(
                &runtime.cmd(["why", &sandbox.name]).run().ok(),
                "has stopped",
            );
        }
        assert_eq!(sandbox.sh("cat last").ok(), name);
    }
}

#[on(standard, runsc, microvm)]
fn it_starts_again_after_all_its_processes_and_its_state_folder_are_gone(runtime: &Runtime) {
    let sandbox = runtime.sandbox("");
    sandbox.sh("echo kept >file").ok();
    let all = helpers(runtime, &sandbox);
    // One may have ended with its parent already.
    Cmd::new("kill")
        .arg("-KILL")
        .args(all.iter().map(|it| it.1.to_string()))
        .run();
    wait_for_stop(&sandbox);
    fs::remove_dir(runtime.root()).unwrap();
    assert_eq!(sandbox.sh("cat file").ok(), "kept");
}

#[on(runsc)]
fn a_root_that_gvisor_holds_is_saved_by_stop_and_a_loss_is_told(runtime: &Runtime) {
    let image = programs::tool("images/busybox.tar");
    let sandbox = runtime.sandbox(&format!("--fast-root --user root --image {}", text(&image)));
    let before = sandbox.run(forks::CHANGE).ok();
    runtime.cmd(["pause", &sandbox.name]).run().ok();
    sandbox.stop();
    let output = sandbox.run(forks::SURVEY);
    assert_eq!((output.ok(), output.stderr), (before, String::new()));

    sandbox
        .run("rm -r /made; mkdir /made; echo saved >/file")
        .ok();
    drop(sandbox.fork(1));
    sandbox.run("echo lost >/file").ok();
    host::kill(runtime.supervisor_of(&sandbox), host::Signal::SIGKILL);
    wait_for_stop(&sandbox);
    let (output, result) = with_result(
        sandbox.cmd("exec", [""; 0]),
        &["sh", "-c", "ls -A /made; cat /file"],
    );
    assert_eq!(
        (&*output.ok(), &result["lost_changes"]),
        ("saved", &json!(true))
    );
    assert_contains(&output.stderr, "since it was last saved are lost");
}

#[on(runsc)]
fn its_files_follow_it_when_the_policy_moves_its_root_into_the_guest(runtime: &Runtime) {
    let sandbox = runtime.sandbox("");
    for (step, policy) in [
        "[runsc]\nholds_root = true",
        "",
        "[runsc]\nholds_root = true",
        "",
    ]
    .iter()
    .enumerate()
    {
        sandbox.sh(&format!("echo {step} >>steps")).ok();
        sandbox.stop();
        runtime.policy(policy);
    }
    assert_eq!(sandbox.sh("echo $(cat steps)").ok(), "0 1 2 3");
}

#[on(standard)]
fn a_restart_and_a_fork_get_the_stricter_of_both_policies(runtime: &Runtime) {
    const LIMITS: &str =
        "cat /sys/fs/cgroup/pids/pids.max /sys/fs/cgroup/pids.max 2>/dev/null; true";
    let stockade = || {
        Cmd::new(programs::stockade())
            .arg("--root")
            .arg(runtime.root())
            .arg("--policy")
            .arg(runtime.path("policy.toml"))
    };
    runtime.policy("[tiers.standard]\npids_max = 40");
    let sandbox = Sandbox::create(stockade(), runtime.new_id(), "");
    sandbox.stop();
    runtime.policy("default_tier = 'trusted'\n[tiers.standard]\npids_max = 400");
    for it in [&sandbox, &sandbox.fork(1)[0]] {
        assert_eq!(
            (it.sh(LIMITS).ok(), &it.row()["tier"]),
            ("40".into(), &json!("standard"))
        );
    }
    assert_eq!(
        Sandbox::create(stockade(), runtime.new_id(), "").row()["tier"],
        "trusted"
    );
    sandbox.sh("echo kept >file").ok();
    sandbox.stop();
    runtime.policy("minimum_tier = 'untrusted'");
    assert_eq!(sandbox.sh("cat file; uname -r").ok(), "kept\n4.4.0");
}

#[on(standard, runsc)]
fn get_works_whatever_the_policy_now_says_and_runs_no_command(runtime: &Runtime) {
    let sandbox = runtime.sandbox("--user root");
    sandbox.sh("echo kept >/file").ok();
    sandbox.stop();
    for (policy, refusal) in [
        ("root_user = 'refuse'", "root_user"),
        ("max_lifetime = '1ms'", "max_lifetime"),
        ("no = 'key'", "unknown key"),
    ] {
        runtime.tier_policy(policy);
        assert_eq!(sandbox.cmd("get", ["/file", "-"]).run().ok(), "kept");
        sandbox.sh("true").exits(125).fails(refusal);
        wait_for_stop(&sandbox);
    }
    runtime.tier_policy("");
    assert_eq!(sandbox.sh("cat /file").ok(), "kept");
}

#[on(standard)]
fn its_lifetime_counts_across_stops_and_forks(runtime: &Runtime) {
    let (sandbox, fork) = in_time(3, |seconds| {
        runtime.tier_policy(&format!("max_lifetime = '{seconds}s'"));
        let sandbox = runtime.sandbox("");
        runtime.tier_policy("");
        let fork = sandbox.cmd("fork", [""; 0]).run();
        (fork.code == 0 && sandbox.cmd("stop", [""; 0]).run().code == 0)
            .then(|| (sandbox, fork.ok()))
    });
    assert!(fork.starts_with(&sandbox.name));
    wait_until("both are deleted", || {
        listed(runtime.stockade(), "sandbox").is_empty()
    });
    wait_for_empty_state(runtime);
}

#[on(standard)]
fn prune_removes_only_stopped_ones_of_that_age(runtime: &Runtime) {
    let [running, young, old, older] = [(); 4].map(|()| runtime.sandbox("--idle-timeout never"));
    for (sandbox, age) in [
        (&young, "3 days ago"),
        (&old, "2 hours ago"),
        (&older, "2 days ago"),
    ] {
        sandbox.stop();
        let kept = host::kept_sandboxes("/var/lib/stockade".as_ref(), &sandbox.name).remove(0);
        Cmd::new("touch")
            .args(["-d", age])
            .arg(kept.join("activity"))
            .run()
            .ok();
    }
    // Another policy has no say, and a fork is a use.
    host::write(
        runtime.path("other.toml"),
        "[tiers.standard]\nstopped_max_age = '1s'",
        0o644,
    );
    let other = Cmd::new(programs::stockade())
        .arg("--root")
        .arg(runtime.root());
    drop(Sandbox::create(
        other.arg("--policy").arg(runtime.path("other.toml")),
        runtime.new_id(),
        "",
    ));
    assert_eq!(older.row()["status"], "stopped");
    drop(young.fork(1));
    runtime.tier_policy("stopped_max_age = '1d'");
    assert_eq!(older.row(), Value::Null);
    assert_eq!(
        runtime
            .cmd(["sandbox", "prune", "--older-than", "1h"])
            .run()
            .ok(),
        old.name
    );
    assert_eq!(runtime.cmd(["sandbox", "prune"]).run().ok(), young.name);
    running.sh("true").ok();
}

#[on(standard, runsc, microvm)]
fn a_port_is_published_later_and_again_after_a_stop(runtime: &Runtime) {
    let sandbox = runtime.sandbox(&format!(
        "--image {}",
        text(&programs::tool("images/busybox.tar"))
    ));
    let port = sandbox.cmd("publish", ["8080"]).run().ok();
    assert_eq!(sandbox.cmd("publish", ["8080"]).run().ok(), port);
    sandbox
        .cmd("publish", [format!("{port}:8081")])
        .run()
        .fails("address already in use");
    for _ in 0..2 {
        sandbox
            .run("nc -ll -p 8080 -e echo served >/dev/null 2>&1 &")
            .ok();
        let port = sandbox.row()["ports"][0]["host"].to_string();
        wait_until("it is served", || {
            let (mut client, mut answer) = (
                std::net::TcpStream::connect(format!("127.0.0.1:{port}")).unwrap(),
                String::new(),
            );
            client.read_to_string(&mut answer).is_ok() && answer == "served\n"
        });
        sandbox.stop();
    }
}

#[on(standard, runsc)]
fn a_claimed_member_keeps_its_files_and_its_claims_options_under_its_name(runtime: &Runtime) {
    let pool = runtime.new_id();
    runtime
        .cmd(["pool", "fill", &pool, "--size", "1", "-e", "A=pool"])
        .run()
        .ok();
    let sandbox = runtime.sandbox(&format!("--from-pool {pool} -e B=claim -w /tmp"));
    assert_ne!(sandbox.row()["id"], *sandbox.name);
    sandbox.sh("echo kept >file").ok();
    drop(sandbox.fork(1));
    sandbox.stop();
    runtime
        .cmd(["sandbox", "create", &sandbox.name, "--from-pool", &pool])
        .run()
        .fails("already");
    runtime.cmd(["pool", "drain", &pool]).run().ok();
    assert_eq!(
        sandbox.sh("echo $A $B $PWD $(cat file)").ok(),
        "pool claim /tmp kept"
    );
}

#[on(standard, runsc, microvm)]
fn user_root_is_contained_unless_the_policy_rules_it_out(runtime: &Runtime) {
    let image = images::layout(runtime, json!({"User": "7"}), &[]);
    let run = |options: &[&str]| {
        let command = with_own_data(runtime)
            .args(["do", "--image", text(&image)])
            .args(options);
        command
            .args(["--", "sh", "-c", "touch /bin/new && id -u"])
            .run()
    };
    run(&[]).fails("ermission denied");
    assert_eq!(run(&["--user", "root"]).ok(), "0");
    assert!(
        runtime
            .audit()
            .iter()
            .any(|it| it["layers"]["host_ids"].is_object())
    );
    runtime.tier_policy("root_user = 'remap'");
    run(&["--user", "root"]).refused(runtime.target.tier(), "root_user");
}

#[on(standard, runsc)]
fn what_its_workload_has_removed_or_replaced_does_not_keep_it_from_starting(runtime: &Runtime) {
    runtime.tier_policy("root_user = 'contain'");
    let passwd = images::layer(&[(
        "etc/passwd",
        tar::EntryType::Regular,
        "app:x:1200:1300::/home/app:/bin/sh\n",
    )]);
    let image = images::layout(runtime, json!({"User": "app"}), &[passwd]);
    let sandbox = Sandbox::create(
        with_own_data(runtime),
        runtime.new_id(),
        &format!("--image {}", text(&image)),
    );
    let harm = "cd /; rm -r /etc/passwd /work /home /tmp; echo kept | tee /work /home /tmp";
    sandbox
        .cmd("exec", ["-u", "0", "--", "sh", "-c", harm])
        .run()
        .ok();
    sandbox.stop();
    let output = sandbox.run("echo $(id -u) $PWD $(cat /work)");
    assert_eq!(output.ok(), "1200 / kept");
    assert_contains(&output.stderr, "/work is no folder");
}

#[on(standard)]
fn a_lowered_disk_max_binds_a_restart_and_loses_nothing(runtime: &Runtime) {
    let sandbox = runtime.sandbox("--disk 256m");
    sandbox.sh("head -c 40M /dev/zero >first").ok();
    sandbox.stop();
    runtime.tier_policy("disk_max = '32m'");
    sandbox
        .sh("test -s first && head -c 40M /dev/zero >second")
        .fails("No space left");
}

#[on(standard)]
fn get_works_when_its_rootfs_folder_is_gone_and_however_the_state_folder_is_spelled(
    runtime: &Runtime,
) {
    let root = runtime.path("root");
    host::write(
        root.join("bin/sh"),
        fs::read(&programs::busybox().0).unwrap(),
        0o755,
    );
    let sandbox = runtime.sandbox(&format!("--rootfs {}", text(&root)));
    sandbox.run("echo kept >file").ok();
    sandbox.stop();
    fs::remove_dir_all(root).unwrap();
    let stockade =
        Cmd::new(programs::stockade()).args(["--root", &format!("{}//", text(&runtime.root()))]);
    assert_eq!(
        stockade
            .args(["sandbox", "get", &sandbox.name, "file", "-"])
            .run()
            .ok(),
        "kept"
    );
}

#[on(runsc)]
fn a_save_with_no_changes_adds_no_layer(runtime: &Runtime) {
    let sandbox = Sandbox::create(with_own_data(runtime), runtime.new_id(), "--fast-root");
    for script in ["echo kept >file", "cat file", "cat file"] {
        sandbox.sh(script).ok();
        sandbox.stop();
    }
    assert_eq!(host::entries(&runtime.path("data/layers")).len(), 1);
}
