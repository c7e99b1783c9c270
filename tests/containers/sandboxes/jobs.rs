//! Commands that outlive their callers, and the output that is kept of them.

use super::*;
use crate::support::api::Client;
use crate::support::user::User;

/// Holds a job up until [`open_gate`].
pub const GATE: &str = "until [ -e /tmp/gate ]; do sleep 0.02; done";

pub fn open_gate(sandbox: &Sandbox) {
    sandbox.cmd("exec", ["--", "touch", "/tmp/gate"]).run().ok();
}

fn start(sandbox: &Sandbox, options: &str, script: &str) -> Output {
    let exec = sandbox.cmd("exec", options.split_whitespace());
    exec.args(["--background", "--", "bash", "-c", script])
        .run()
}

#[track_caller]
fn spawn(sandbox: &Sandbox, script: &str) -> String {
    start(sandbox, "", script).ok()
}

#[track_caller]
fn jobs(sandbox: &Sandbox) -> Vec<Value> {
    serde_json::from_value(sandbox.cmd("jobs", ["--format", "json"]).run().json()).unwrap()
}

#[track_caller]
pub fn logs(sandbox: &Sandbox, job: &str) -> String {
    sandbox.cmd("logs", [job]).run().ok()
}

pub fn wait(sandbox: &Sandbox, job: &str) -> Output {
    sandbox.cmd("wait", [job]).run()
}

#[track_caller]
fn await_log(sandbox: &Sandbox, job: &str, part: &str) {
    wait_until(part, || logs(sandbox, job).contains(part));
}

/// Where the host keeps its jobs. Listing them makes the folder.
pub fn folder(sandbox: &Sandbox) -> std::path::PathBuf {
    jobs(sandbox);
    let kept = host::kept_sandboxes("/var/lib/stockade".as_ref(), &sandbox.name);
    kept[0].join("jobs")
}

fn keepers(sandbox: &Sandbox) -> Vec<u32> {
    let all = host::processes_named(&format!("{}/", sandbox.name)).into_iter();
    let is_keeper =
        |pid: &u32| host::status_field(*pid, "Name").is_some_and(|it| it == "stockade-job");
    Vec::from_iter(all.map(|it| it.0).filter(is_keeper))
}

#[on(trusted, standard, runsc, microvm)]
fn a_job_outlives_its_caller_and_its_output_and_status_are_kept(runtime: &Runtime) {
    let sandbox = runtime.sandbox("");
    let script = format!("cat; echo $A $PWD; echo two >&2; {GATE}; printf '\\0\\377'; exit 3");
    let job = &start(&sandbox, "-e A=one -w /tmp", &script).ok();
    let mut follower = sandbox.cmd("logs", [job, "--follow"]).spawn();
    follower.stdout.wait_for("two");
    let row = &jobs(&sandbox)[0];
    assert_eq!(
        json!([row["id"], row["kind"], row["running"], row["command"][2]]),
        json!([job, "background", true, script])
    );
    assert_contains(&sandbox.cmd("jobs", [""; 0]).run().ok(), "running");

    open_gate(&sandbox);
    wait(&sandbox, job).exits(3);
    follower.wait().ok();
    assert_eq!(follower.stdout.bytes(), b"one /tmp\ntwo\n\0\xff");
    let row = &jobs(&sandbox)[0];
    assert_eq!(
        json!([
            row["ended"],
            row["exit_status"],
            row["running"],
            row["output_bytes"]
        ]),
        json!(["exited", 3, false, 15])
    );
    wait_until("its keeper has gone", || keepers(&sandbox).is_empty());

    let missing = &sandbox
        .cmd("exec", ["--background", "--", "absent"])
        .run()
        .ok();
    wait(&sandbox, missing).exits(127);
    assert_contains(&logs(&sandbox, missing), "absent");
    for id in ["99", "../sandbox.json"] {
        wait(&sandbox, id).exits(125).fails("no job");
    }
}

#[on(standard, runsc, microvm)]
fn a_job_ends_at_a_signal_or_at_its_timeout(runtime: &Runtime) {
    let sandbox = runtime.sandbox("");
    let job = &spawn(
        &sandbox,
        "trap 'echo got it' USR1; echo ready; while :; do sleep 600; done",
    );
    await_log(&sandbox, job, "ready");
    wait_until("the job has the signal", || {
        sandbox.cmd("kill", [job, "--signal", "USR1"]).run().ok();
        logs(&sandbox, job).contains("got it")
    });
    sandbox.cmd("kill", [job]).run().ok();
    wait(&sandbox, job).exits(143);
    sandbox.cmd("kill", [job]).run().ok();

    let job = &spawn(
        &sandbox,
        "trap '' TERM; setsid sleep 600 & echo ready; wait",
    );
    await_log(&sandbox, job, "ready");
    sandbox.cmd("kill", [job, "--signal", "KILL"]).run().ok();
    wait(&sandbox, job).exits(137);

    let job = &start(&sandbox, "--timeout 100ms", "sleep 600 & wait").ok();
    wait(&sandbox, job).exits(124).fails("--timeout");
    wait_until("nothing is left", || sandbox.count("sleep") == 0);
}

#[on(standard, runsc)]
fn only_the_last_ten_mebibytes_are_kept(runtime: &Runtime) {
    let sandbox = runtime.sandbox("");
    let job = &spawn(&sandbox, "seq 3000000");
    wait(&sandbox, job).ok();
    let whole = String::from_iter((1..=3_000_000).map(|it| format!("{it}\n")));
    let (dropped, kept) = (whole.len() - (10 << 20), sandbox.cmd("logs", [job]).run());
    assert!(kept.stdout == whole[dropped..]);
    assert_contains(&kept.stderr, &format!("{dropped} bytes"));
}

#[on(standard, runsc, microvm)]
fn what_a_command_leaves_behind_becomes_a_job(runtime: &Runtime) {
    let sandbox = runtime.sandbox("");
    for script in ["echo plain", "sleep 600 >/dev/null 2>&1 &"] {
        assert_eq!(sandbox.result("", script).1["job"], Value::Null);
    }
    assert!(jobs(&sandbox).is_empty() && keepers(&sandbox).is_empty());

    let (output, result) = sandbox.result(
        "",
        &format!("({GATE}; echo crashed >&2; exit 7) & echo started"),
    );
    assert_eq!((&*output.ok(), &*output.stderr), ("started", ""));
    let job = result["job"].as_str().unwrap();
    assert_eq!(jobs(&sandbox)[0]["kind"], "leftover");
    open_gate(&sandbox);
    wait(&sandbox, job).exits(7);
    assert_eq!(logs(&sandbox, job), "crashed");

    let result = sandbox.result("", "tail -f /dev/null &").1;
    let job = result["job"].as_str().unwrap();
    sandbox.cmd("kill", [job]).run().ok();
    wait(&sandbox, job).exits(143);
}

#[on(standard, runsc)]
fn no_byte_is_lost_between_a_command_and_its_job(runtime: &Runtime) {
    let sandbox = runtime.sandbox("");
    let script =
        "(n=0; until [ -e /tmp/gate ]; do echo $((++n)); sleep 0.001; done; echo $((++n))) &";
    let (output, result) = sandbox.result("", script);
    let job = result["job"].as_str().unwrap();
    open_gate(&sandbox);
    wait(&sandbox, job).ok();
    let both = output.stdout + &logs(&sandbox, job);
    assert!(
        both.lines()
            .zip(1..)
            .all(|(line, number)| line == number.to_string()),
        "{both}"
    );
}

#[on(standard, runsc)]
fn a_job_ends_with_its_command_and_later_output_is_still_kept(runtime: &Runtime) {
    let sandbox = runtime.sandbox("");
    let job = &spawn(
        &sandbox,
        &format!("({GATE}; echo late; exec sleep 600) & seq 50000; exit 4"),
    );
    wait(&sandbox, job).exits(4);
    assert!(logs(&sandbox, job).ends_with("\n50000"));
    open_gate(&sandbox);
    await_log(&sandbox, job, "late");
    sandbox.cmd("kill", [job]).run().ok();
    wait_until("its keeper has gone", || keepers(&sandbox).is_empty());
    wait(&sandbox, job).exits(4);
}

#[on(standard, runsc)]
fn kill_reaches_what_a_job_has_left_with_its_output_redirected(runtime: &Runtime) {
    let sandbox = runtime.sandbox("");
    let job = &spawn(&sandbox, "sleep 600 >/tmp/log 2>&1 &");
    wait(&sandbox, job).ok();
    wait_until("it runs", || sandbox.count("sleep") == 1);
    sandbox.cmd("kill", [job, "--signal", "KILL"]).run().ok();
    wait_until("nothing is left", || sandbox.count("sleep") == 0);
    wait_until("its keeper has gone", || keepers(&sandbox).is_empty());
    wait(&sandbox, job).ok();
}

#[on(standard, runsc)]
fn a_leftover_becomes_a_job_before_a_slow_caller_has_read_the_output(runtime: &Runtime) {
    let (sandbox, gate) = (runtime.sandbox(""), runtime.path("read"));
    let reader = format!(
        "\"$@\" | (until [ -e {} ]; do sleep 0.02; done; wc -l)",
        gate.display()
    );
    let script = format!("({GATE}; echo late) & seq 20000");
    let exec = sandbox.cmd("exec", ["--", "bash", "-c", &script]);
    let mut exec = exec
        .under(Cmd::new("sh").args(["-c", &reader, "sh"]))
        .spawn();
    wait_until("there is a job", || jobs(&sandbox).len() == 1);
    open_gate(&sandbox);
    wait(&sandbox, "1").ok();
    assert_eq!(logs(&sandbox, "1"), "late");
    host::write(gate, "", 0o644);
    assert_eq!(exec.wait().ok(), "20000");
}

#[on(standard)]
fn output_that_is_lost_after_a_job_has_ended_changes_its_ending(runtime: &Runtime) {
    let sandbox = runtime.sandbox("");
    let _disk = host::Mount::new(
        &["-t", "tmpfs", "-o", "size=64k", "tmpfs"],
        folder(&sandbox),
    );
    let job = &spawn(&sandbox, &format!("({GATE}; seq 100000) &"));
    wait(&sandbox, job).ok();
    open_gate(&sandbox);
    wait_until("its keeper has gone", || keepers(&sandbox).is_empty());
    wait(&sandbox, job).exits(125).fails("could not be stored");
}

#[on(standard)]
fn a_background_job_keeps_the_sandbox_from_being_idle(runtime: &Runtime) {
    let (sandbox, job, seconds) = in_time(1, |seconds| {
        let sandbox = runtime.sandbox(&format!("--idle-timeout {seconds}s"));
        let job = start(&sandbox, "", "sleep 600");
        job.stderr.is_empty().then(|| (sandbox, job.ok(), seconds))
    });
    std::thread::sleep(std::time::Duration::from_secs(seconds + 1));
    assert_eq!(sandbox.result("", "sleep 600 &").1["job"], "2");
    sandbox.cmd("kill", [job]).run().ok();
    wait_for_empty_state(runtime);
}

#[on(standard, runsc)]
fn a_job_whose_keeper_or_sandbox_has_gone_has_ended(runtime: &Runtime) {
    let sandbox = runtime.sandbox("");
    let job = &spawn(&sandbox, "echo so far; exec sleep 600");
    await_log(&sandbox, job, "so far");
    sandbox
        .sh(&format!("({GATE}; seq 100000; touch /tmp/survived) &"))
        .ok();
    for keeper in keepers(&sandbox) {
        assert_eq!(host::status_field(keeper, "Seccomp").unwrap(), "2");
        assert!(host::entries(format!("/proc/{keeper}/root").as_ref()).is_empty());
        host::kill(keeper, host::Signal::SIGKILL);
    }
    for job in [job, "2"] {
        wait(&sandbox, job).exits(125).fails("was killed");
    }
    assert_eq!(logs(&sandbox, job), "so far");
    open_gate(&sandbox);
    sandbox
        .sh("until [ -e /tmp/survived ]; do sleep 0.02; done")
        .ok();
    wait_until("the background job has gone", || {
        sandbox.count("sleep") == 0
    });

    let job = &spawn(&sandbox, "echo ready; exec sleep 600");
    let mut follower = sandbox.cmd("logs", [job, "--follow"]).spawn();
    follower.stdout.wait_for("ready");
    sandbox.cmd("delete", [""; 0]).run().ok();
    follower.wait().ok();
    wait_until("its keeper has gone", || keepers(&sandbox).is_empty());
}

#[on(standard, runsc)]
fn a_job_that_runs_out_of_memory_says_so(runtime: &Runtime) {
    let sandbox = runtime.sandbox("--memory 256m");
    let job = &spawn(
        &sandbox,
        "exec tail -c 600000000 < <(head -c 600000000 /dev/zero)",
    );
    wait(&sandbox, job).exits(137).fails("memory");
}

#[on(standard)]
fn the_keepers_and_the_stored_output_are_bounded(runtime: &Runtime) {
    let sandbox = runtime.sandbox("");
    let script = format!("({GATE}; seq 100000; mktemp /tmp/done-XXXXXX) &");
    let outputs = race((0..17).map(|_| sandbox.cmd("exec", ["--", "bash", "-c", &script])));
    let dropped = outputs
        .iter()
        .filter(|it| it.exits(0).stderr.contains("dropped"));
    assert_eq!((dropped.count(), keepers(&sandbox).len()), (1, 16));
    open_gate(&sandbox);
    wait_until("all have finished", || {
        sandbox.sh("ls /tmp | grep -c done-").stdout.trim() == "17"
    });

    for _ in 0..14 {
        wait(&sandbox, &spawn(&sandbox, "head -c 10M /dev/zero")).ok();
    }
    let ids = Vec::from_iter(jobs(&sandbox).iter().map(|it| it["id"].clone()));
    assert_eq!(json!([ids.len(), ids[0], ids[12]]), json!([13, "18", "30"]));
}

#[on(standard)]
fn a_secrets_value_is_not_stored_with_a_job(runtime: &Runtime) {
    let (internet, value) = (Internet::new(), "a-value-to-keep-quiet");
    internet.policy(runtime, "");
    let stockade = internet
        .network
        .inside(runtime.stockade())
        .env("KEY", value);
    let options = "--allow api.example.com --secret KEY@api.example.com";
    let sandbox = Sandbox::create(stockade, runtime.new_id(), options);
    wait(&sandbox, &spawn(&sandbox, &format!("echo {value}"))).ok();
    sandbox.sh(&format!("sleep 600 & : {value}")).ok();
    let stored = json!([jobs(&sandbox), logs(&sandbox, "1")]).to_string();
    assert_eq!(
        (stored.matches("stockade_").count(), stored.contains(value)),
        (3, false)
    );
}

#[on(standard, runsc)]
fn an_ordinary_user_has_jobs_and_shells(runtime: &Runtime) {
    let user = User::with_cgroups();
    let sandbox = Sandbox::create(
        user.cmd(["--tier", runtime.target.tier()]),
        user.container(),
        "",
    );
    let job = &spawn(&sandbox, "echo kept; exit 3");
    wait(&sandbox, job).exits(3);
    assert_eq!(logs(&sandbox, job), "kept");
    let call = |text| {
        sandbox
            .cmd("exec", ["--shell", "main", "--", text])
            .run()
            .ok()
    };
    call("cd /usr; sleep 600 &");
    assert_eq!((&*call("pwd"), jobs(&sandbox).len()), ("/usr", 2));
    drop(sandbox);
    user.assert_nothing_left();
}

#[on(standard)]
fn the_api_has_jobs_and_cancelling_a_wait_leaves_the_job(runtime: &Runtime) {
    let (sandbox, mut client) = (runtime.sandbox(""), Client::new(runtime.stockade()));
    let mut request =
        json!({"name": sandbox.name, "command": ["sh", "-c", "echo ready; exec sleep 600"]});
    let job = client.call("sandbox.spawn", request.clone()).value()["job"].clone();
    request["options"] = json!({"shell": "main"});
    client
        .call("sandbox.spawn", request)
        .fails("invalid", "shell");
    client.leave();

    let mut client = Client::new(runtime.stockade());
    let named = json!({"name": sandbox.name, "job": job});
    let following = client.begin(
        "sandbox.logs",
        json!({"name": sandbox.name, "job": job, "follow": true}),
    );
    client.receive_until(following, |it| it.stdout == b"ready\n");
    let waiting = client.begin("sandbox.wait", named.clone());
    client.say(waiting, json!({"type": "cancel"}));
    client.wait(waiting).fails("cancelled", "");
    assert_eq!(
        client
            .call("sandbox.jobs", json!({"name": sandbox.name}))
            .value()[0]["running"],
        true
    );
    client.call("sandbox.kill", named.clone()).value();
    assert_eq!(client.call("sandbox.wait", named).value()["status"], 143);
    assert_eq!(client.wait(following).value()["dropped"], 0);
    client
        .call("sandbox.wait", json!({"name": sandbox.name, "job": "9"}))
        .fails("not_found", "no job");
}
