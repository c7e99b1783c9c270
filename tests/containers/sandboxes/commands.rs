//! `sandbox exec`, and what lasts from one command to the next.

use std::io::{Read, Write};
use std::net::TcpStream;

use super::*;

#[on(trusted, standard, runsc, microvm)]
fn a_command_whose_reader_has_gone_gets_sigpipe(runtime: &Runtime) {
    let (sandbox, script) = (
        runtime.sandbox(""),
        "(while :; do echo y; done); echo \"writer $?\" >&2; exit 3",
    );
    let pipeline = Cmd::new("bash").args(["-c", "set -o pipefail; \"$@\" | head -n1", "bash"]);
    let output = sandbox
        .cmd("exec", ["--", "sh", "-c", script])
        .under(pipeline)
        .run();
    assert_eq!(
        (output.exits(3).stdout.trim(), output.stderr.trim()),
        ("y", "writer 141")
    );
}

#[on(trusted, standard, runsc, microvm)]
fn files_and_background_jobs_last_and_the_evidence_covers_them(runtime: &Runtime) {
    let sandbox = runtime.sandbox("-e KEPT=1");
    // The job holds both streams, and goes on writing to them.
    sandbox
        .sh("echo one >/tmp/a; echo two >b; (while echo chatter; do sleep 0.1; done) & sleep 600 &")
        .ok();
    assert_eq!(
        sandbox.sh("cat /tmp/a /work/b; echo $KEPT").ok(),
        "one\ntwo\n1"
    );
    assert!(sandbox.count("sleep") >= 1 && sandbox.count("bash") >= 2);

    let exec = sandbox.cmd(
        "exec",
        [
            "-e",
            "KEPT=2",
            "-w",
            "/tmp",
            "--",
            "sh",
            "-c",
            "cat; echo $KEPT $PWD >&2; exit 7",
        ],
    );
    let output = exec.input("given").run();
    assert_eq!(
        (&*output.exits(7).stdout, &*output.stderr),
        ("given", "2 /tmp\n")
    );
    sandbox
        .cmd("exec", ["--", "absent"])
        .run()
        .exits(127)
        .fails("absent");
    sandbox.cmd("exec", ["--", "/tmp/a"]).run().exits(126);
    sandbox
        .cmd("exec", ["-w", "/absent", "--", "true"])
        .run()
        .exits(126)
        .fails("/absent");

    assert_eq!(runtime.cmd(["list", "--quiet"]).run().ok(), sandbox.name);
    runtime.cmd(["verify", &sandbox.name]).run().ok();
    assert_eq!(
        listed(runtime.stockade(), "sandbox")[0]["backend"],
        runtime.target.backend()
    );
    assert!(
        runtime
            .audit()
            .iter()
            .any(|it| it["event"] == "exec" && it["id"] == sandbox.name)
    );
}

#[on(standard, runsc, microvm)]
fn the_result_tells_the_endings_apart(runtime: &Runtime) {
    let sandbox = runtime.sandbox("");
    let (_, exited) = sandbox.result("", "exit 137");
    assert_eq!(
        (&exited["version"], &exited["ended"], &exited["exit_status"]),
        (&json!(1), &json!("exited"), &json!(137))
    );
    assert!(exited["signal"].is_null() && exited["reason"].is_null());
    assert!(
        exited["wall_seconds"].as_f64().unwrap() > 0.0
            && exited["peak_memory"].as_u64().unwrap() > 0
    );
    let (output, killed) = sandbox.result("", "kill -9 $$");
    assert_eq!(
        (output.code, &killed["ended"], &killed["signal"]),
        (137, &json!("signaled"), &json!(9))
    );

    let absent = runtime.cmd(["sandbox", "exec", "absent"]);
    let (output, failed) = with_result(absent, &["true"]);
    assert_eq!((output.code, &failed["ended"]), (125, &json!("failed")));
    assert_contains(failed["reason"].as_str().unwrap(), "no sandbox");
}

#[on(standard, runsc, microvm)]
fn do_writes_a_result_whatever_happens(runtime: &Runtime) {
    let (output, late) = with_result(runtime.cmd(["do", "--timeout", "1s"]), &["sleep", "600"]);
    assert_eq!((output.code, &late["ended"]), (124, &json!("timeout")));
    assert_contains(
        &runtime
            .cmd(["why", late["sandbox"].as_str().unwrap()])
            .run()
            .ok(),
        "--timeout",
    );
    let (output, refused) = with_result(runtime.cmd(["do", "-v", "/:/host"]), &["true"]);
    assert_eq!((output.code, &refused["ended"]), (125, &json!("refused")));
    assert_contains(&output.stderr, refused["reason"].as_str().unwrap());
}

#[on(standard, runsc, microvm)]
fn a_contained_root_can_run_a_command_as_another_user(runtime: &Runtime) {
    let remapped = runtime.sandbox("");
    for user in ["1234", "0"] {
        remapped
            .cmd("exec", ["--user", user, "--", "id"])
            .run()
            .exits(125)
            .refused(runtime.target.tier(), "another user");
    }
    runtime.tier_policy("root_user = 'contain'");
    let sandbox = runtime.sandbox("");
    assert_eq!(
        sandbox.sh("id -u; umask 077; echo secret >/private").ok(),
        "0"
    );
    let other = |script| {
        sandbox
            .cmd("exec", ["--user", "1234:99", "--", "sh", "-c", script])
            .run()
    };
    assert_eq!(other("echo $(id -u) $(id -G) >/dev/stdout").ok(), "1234 99");
    other("cat /private").fails("Permission denied");
    sandbox
        .cmd("get", ["--user", "1234", "/private", "-"])
        .run()
        .fails("permission denied");
    sandbox
        .cmd("exec", ["--user", "stranger", "--", "true"])
        .run()
        .exits(125)
        .fails("stranger");
}

#[on(standard, runsc, microvm)]
fn a_published_port_is_reached_on_loopback(runtime: &Runtime) {
    let sandbox = runtime.sandbox("--publish 8000");
    let port = listed(runtime.stockade(), "sandbox")[0]["ports"][0]["host"]
        .as_u64()
        .unwrap() as u16;
    sandbox
        .sh("echo served >page; python3 -m http.server --bind 127.0.0.1 8000 &")
        .ok();
    wait_until("the server answers", || {
        let (mut stream, mut answer) = (
            TcpStream::connect(("127.0.0.1", port)).unwrap(),
            String::new(),
        );
        let asked = stream
            .write_all(b"GET /page HTTP/1.0\r\n\r\n")
            .and_then(|()| stream.read_to_string(&mut answer));
        asked.is_ok() && answer.ends_with("served\n")
    });
    assert!(TcpStream::connect(("127.0.0.2", port)).is_err());
    let second = [
        "sandbox",
        "create",
        &runtime.new_id(),
        "--publish",
        &format!("{port}:80"),
    ];
    runtime.cmd(second).run().fails("in use");
    drop(sandbox);
    assert!(TcpStream::connect(("127.0.0.1", port)).is_err());
}

#[on(standard, runsc, microvm)]
fn a_result_has_the_denials_of_its_own_command(runtime: &Runtime) {
    let internet = Internet::new();
    internet.policy(runtime, "");
    let sandbox = Sandbox::create(
        internet.network.inside(runtime.stockade()),
        runtime.new_id(),
        "--allow api.example.com",
    );
    let (_, denied) = sandbox.result("", "curl -s http://packages.example.com/");
    assert_contains(
        denied["denied"][0]["destination"].as_str().unwrap(),
        "packages.example.com",
    );
    let (output, allowed) = sandbox.result("", "curl -sS -o /dev/null http://api.example.com/");
    output.ok();
    assert_eq!(allowed["denied"], json!([]));
}

#[on(standard, runsc, microvm)]
fn a_command_gets_the_callers_terminal_and_signals(runtime: &Runtime) {
    let (sandbox, terminal) = (runtime.sandbox(""), Terminal::open());
    terminal.resize(31, 97);
    // Not the shell itself, which loses a ^C that comes as it starts a program.
    let mut typed = sandbox
        .cmd(
            "exec",
            ["--", "sh", "-c", "stty size; exec sed 's/^/got /'"],
        )
        .spawn_on(&terminal);
    terminal.screen.wait_for("31 97");
    terminal.send("this\n");
    terminal.screen.wait_for("got this");
    terminal.send("\x03");
    typed.wait().exits(130);

    let mut piped = sandbox
        .cmd(
            "exec",
            [
                "--",
                "bash",
                "-c",
                "trap 'exit 9' TERM; echo ready; sleep 600 & wait",
            ],
        )
        .spawn();
    piped.stdout.wait_for("ready");
    piped.signal(host::Signal::SIGTERM);
    piped.wait().exits(9);
}

#[on(standard)]
fn the_policy_can_make_the_root_read_only(runtime: &Runtime) {
    runtime.tier_policy("root_user = 'contain'");
    runtime.sandbox("").sh("touch /new").ok();
    runtime.tier_policy("root_user = 'contain'\nread_only_root = true");
    let sandbox = runtime.sandbox("");
    sandbox.sh("touch /new").fails("Read-only");
    sandbox.sh("touch /tmp/new /work/new").ok();
}
