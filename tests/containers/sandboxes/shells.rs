//! Shell sessions.

use super::jobs::{GATE, folder, logs, open_gate, wait};
use super::*;

fn call_with(sandbox: &Sandbox, options: &str, text: &str) -> Cmd {
    let exec = sandbox.cmd("exec", options.split_whitespace());
    exec.args(["--shell", "main", "--", text])
}

fn call(sandbox: &Sandbox, text: &str) -> Output {
    call_with(sandbox, "", text).run()
}

fn result(sandbox: &Sandbox, text: &str) -> (Output, Value) {
    with_result(sandbox.cmd("exec", ["--shell", "main"]), &[text])
}

/// With bash, with dash and with BusyBox. In a guest, bash stands for all.
fn with_each_shell(runtime: &Runtime, test: impl Fn(&Sandbox)) {
    test(&runtime.sandbox(""));
    if runtime.target.has_guest() {
        return;
    }
    let no_bash = runtime.sandbox("-e PATH=/tmp/bin");
    let links = "PATH=/usr/bin; mkdir /tmp/bin; for name in cat sleep wc sh grep; do ln -s $PATH/$name /tmp/bin; done";
    no_bash
        .cmd("exec", ["--", "/bin/sh", "-c", links])
        .run()
        .ok();
    test(&no_bash);
    test(&runtime.sandbox(&format!(
        "--image {}",
        text(&programs::tool("images/busybox.tar"))
    )));
}

#[on(trusted, standard, runsc, microvm)]
fn a_session_keeps_its_state_and_each_call_has_its_own_streams(runtime: &Runtime) {
    with_each_shell(runtime, |sandbox| {
        let (first, result) = result(
            sandbox,
            "cd /tmp; A=1; export B=2\nf() { echo f$1; }; echo out; echo err >&2; (exit 3)",
        );
        assert_eq!(
            (&*first.exits(3).stdout, &*first.stderr),
            ("out\n", "err\n")
        );
        assert_eq!(
            result["shell"],
            json!({"new": true, "lost": false, "ended": false})
        );
        let second = call(sandbox, "echo $? $PWD $A; sh -c 'echo $B'; f 4");
        assert_eq!((&*second.ok(), &*second.stderr), ("3 /tmp 1\n2\nf4", ""));
        let other = sandbox.cmd("exec", ["--shell", "other", "--", "echo", "[$A]"]);
        assert_eq!(other.run().ok(), "[]");

        let bytes = Vec::from_iter((0..=255).cycle().take(300_000));
        assert_eq!(
            call_with(sandbox, "", "wc -c").input(bytes).run().ok(),
            "300000"
        );
        call_with(sandbox, "", "read LINE")
            .input("one\necho injected\n")
            .run()
            .ok();
        let mut binary = call_with(sandbox, "", r#"printf "$LINE\0\377""#).spawn();
        binary.wait().ok();
        assert_eq!(binary.stdout.bytes(), b"one\0\xff");
        let long = format!("wc -c <<END\n{}\nEND", "x".repeat(120_000));
        assert_eq!(call(sandbox, &long).ok(), "120001");
    });
}

#[on(standard)]
fn it_is_bash_where_there_is_bash(runtime: &Runtime) {
    let sandbox = runtime.sandbox("");
    call(&sandbox, "declare -a list=(a b)").ok();
    assert_eq!(call(&sandbox, "echo ${list[1]}!x").ok(), "b!x");
    sandbox
        .cmd("exec", ["--shell", "../x", "--", "true"])
        .run()
        .exits(125);
}

#[on(standard, runsc)]
fn a_mistake_in_one_call_does_not_reach_the_next(runtime: &Runtime) {
    with_each_shell(runtime, |sandbox| {
        call(sandbox, "A=kept").ok();
        for text in [
            "echo 'open",
            "if true; then",
            "fi",
            "echo $(",
            "echo ${ABSENT?}",
            "absent",
            "cd /absent",
            "return 4",
        ] {
            let output = call(sandbox, text);
            assert_ne!(output.code, 0, "{text}");
            assert_eq!(call(sandbox, "echo $A").ok(), "kept", "{text}");
        }
        for text in [
            "",
            "# nothing",
            "exec >/tmp/out 2>&1 </dev/null; echo hidden",
            "exec >&- 2>&-",
            "cat <<NEVER",
            "echo \\",
            "set -e",
            "false",
            "set -x",
            "set +x; PS1=x PS2=y PROMPT_COMMAND='echo z'",
            "kill -INT $$",
            "kill -9 $(grep -l init-porter /proc/[0-9]*/comm | grep -o '[0-9]*')",
        ] {
            call(sandbox, text);
            assert_eq!(call(sandbox, "echo $A").ok(), "kept", "{text}");
        }
    });
}

#[on(standard, runsc)]
fn a_shell_that_has_ended_starts_afresh_and_says_so(runtime: &Runtime) {
    with_each_shell(runtime, |sandbox| {
        for (text, status) in [
            ("exit 5", 5),
            ("set -e; false; echo no", 1),
            ("exec sh -c 'exit 6'", 6),
            ("kill -9 $$", 137),
        ] {
            call(sandbox, "A=old").ok();
            let (last, ended) = result(sandbox, text);
            assert_eq!(last.exits(status).fails("has ended").stdout, "");
            let (next, fresh) = result(sandbox, "echo [$A]");
            assert_eq!(next.ok(), "[]");
            assert_contains(&next.stderr, "had ended");
            assert_eq!(
                [&ended["shell"]["ended"], &fresh["shell"]["lost"]],
                [true; 2]
            );
        }
    });
}

#[on(standard, runsc, microvm)]
fn a_timeout_ends_only_what_its_call_has_started(runtime: &Runtime) {
    with_each_shell(runtime, |sandbox| {
        call(sandbox, "A=kept; sleep 600 >/dev/null 2>&1 & EARLIER=$!").ok();
        let sleepers = "cat /proc/[0-9]*/comm 2>/dev/null | grep -c ^sleep";
        for (text, signal) in [
            ("sleep 600 & sleep 600", host::Signal::SIGALRM),
            ("while :; do :; done", host::Signal::SIGALRM),
            ("set -e; while :; do sleep 600; done", host::Signal::SIGALRM),
            (
                "sh -c 'trap \"\" INT TERM; sleep 600'",
                host::Signal::SIGALRM,
            ),
            ("read LINE", host::Signal::SIGALRM),
            ("f() { X=$(sleep 600); }; f", host::Signal::SIGKILL),
        ] {
            let mut caller =
                call_with(sandbox, "", &format!("echo ready; {text}; A=overrun")).spawn();
            caller.stdout.wait_for("ready");
            caller.signal(signal);
            if signal == host::Signal::SIGALRM {
                caller.wait().exits(124);
            }
            let after = call(sandbox, &format!("kill -0 $EARLIER && echo $A; {sleepers}"));
            assert_eq!(after.ok(), "kept\n1", "{text}");
        }
        call_with(
            sandbox,
            "--timeout 100ms --grace 1s",
            "sleep 600; A=overrun",
        )
        .run()
        .exits(124);
        let mut caller =
            call_with(sandbox, "", "sh -c 'echo ready; exec sleep 600'; A=overrun").spawn();
        caller.stdout.wait_for("ready");
        caller.signal(host::Signal::SIGTERM);
        caller.wait().exits(143);
        assert_eq!(call(sandbox, "echo $A").ok(), "kept");
    });
}

#[on(standard)]
fn a_shell_that_will_not_abandon_a_call_is_killed(runtime: &Runtime) {
    let sandbox = runtime.sandbox("");
    let mut caller = call_with(
        &sandbox,
        "",
        "trap '' INT URG; echo ready; while :; do sleep 600; done",
    )
    .spawn();
    caller.stdout.wait_for("ready");
    caller.signal(host::Signal::SIGALRM);
    caller.wait().exits(124).fails("has ended");
    assert_eq!(sandbox.count("sleep"), 0);
}

#[on(standard, runsc)]
fn calls_on_one_session_take_turns(runtime: &Runtime) {
    let sandbox = runtime.sandbox("");
    let add = || call_with(&sandbox, "", "OLD=$N; sleep 0.01; N=$((OLD + 1)); echo $N").input("");
    let mut counts = Vec::from_iter(race((0..8).map(|_| add())).iter().map(Output::ok));
    counts.sort();
    assert_eq!(counts.concat(), "12345678");

    let mut first = call_with(&sandbox, "", &format!("echo ready; {GATE}")).spawn();
    first.stdout.wait_for("ready");
    call_with(&sandbox, "--timeout 100ms", "N=ran")
        .run()
        .exits(124);
    open_gate(&sandbox);
    first.wait().ok();
    assert_eq!(call(&sandbox, "echo $N").ok(), "8");
}

#[on(standard, runsc, microvm)]
fn what_a_call_leaves_behind_writes_to_a_job_and_not_to_later_calls(runtime: &Runtime) {
    let sandbox = runtime.sandbox("");
    let (output, left) = result(&sandbox, &format!("({GATE}; echo late; exit 3) &"));
    assert_eq!((&*output.ok(), &*output.stderr), ("", ""));
    let next = call(&sandbox, "touch /tmp/gate; wait $!");
    assert_eq!((&*next.exits(3).stdout, &*next.stderr), ("", ""));
    let job = left["job"].as_str().unwrap();
    wait(&sandbox, job).exits(125).fails("only the shell");
    assert_eq!(logs(&sandbox, job), "late");

    let left = result(&sandbox, "A=kept; sleep 600 &").1;
    let job = left["job"].as_str().unwrap();
    sandbox.cmd("kill", [job]).run().ok();
    wait(&sandbox, job);
    assert_eq!(
        call(&sandbox, "wait $! 2>/dev/null; echo $? $A").ok(),
        "143 kept"
    );
}

#[on(standard, runsc)]
fn a_calls_options_act_in_the_session_and_each_call_is_audited(runtime: &Runtime) {
    runtime.tier_policy("root_user = 'contain'");
    let sandbox = runtime.sandbox("");
    let as_user =
        |options: &str, text| call_with(&sandbox, &format!("--user 1234 {options}"), text).run();
    as_user("", "true").ok();
    let before = runtime.audit().len();
    assert_eq!(
        as_user("-w /usr -e A=it's", "id -u; echo $PWD $A").ok(),
        "1234\n/usr it's"
    );
    assert_eq!(runtime.audit().len(), before + 1);
    assert_eq!(
        as_user("-w /absent", "echo ran")
            .exits(126)
            .fails("/absent")
            .stdout,
        ""
    );
    assert_eq!(as_user("", "echo $PWD $A").ok(), "/usr it's");
    call(&sandbox, "true").exits(125).fails("another user");
}

#[on(standard)]
fn a_lost_shell_is_reported_even_if_its_first_caller_was_killed(runtime: &Runtime) {
    let sandbox = runtime.sandbox("");
    let marker = folder(&sandbox).join("main.shell");
    let mut first = call_with(&sandbox, "", "sleep 600").spawn();
    wait_until("the shell is noted", || marker.exists());
    first.signal(host::Signal::SIGKILL);
    first.wait();
    call(&sandbox, "exit 5").exits(5);
    assert_eq!(result(&sandbox, ":").1["shell"]["lost"], true);
}

#[on(standard)]
fn the_sessions_that_were_called_longest_ago_are_forgotten(runtime: &Runtime) {
    let sandbox = runtime.sandbox("");
    let folder = folder(&sandbox);
    let age = |name: &str, seconds| {
        let marker = std::fs::File::create(folder.join(format!("{name}.shell"))).unwrap();
        let time = std::time::UNIX_EPOCH + std::time::Duration::from_secs(seconds);
        marker.set_modified(time).unwrap();
    };
    call(&sandbox, ":").ok();
    age("main", 0);
    (1..1024).for_each(|number| age(&number.to_string(), number));
    call(&sandbox, ":").ok();
    sandbox
        .cmd("exec", ["--shell", "new", "--", ":"])
        .run()
        .ok();
    assert_eq!(host::entries(&folder).len(), 1024);
    assert!(folder.join("main.shell").exists() && !folder.join("1.shell").exists());
}

#[on(standard)]
fn a_session_outlives_a_child_that_ends_between_two_calls(runtime: &Runtime) {
    with_each_shell(runtime, |sandbox| {
        for _ in 0..3 {
            let child = call(sandbox, "A=kept; sleep 600 >/dev/null 2>&1 & echo $!").ok();
            // It is a zombie, or gone, once its shell has had the signal.
            let kill = format!(
                "kill {child}; while grep -q 'State:.[^Z]' /proc/{child}/status; do sleep 0.05; done"
            );
            sandbox
                .cmd("exec", ["--", "/bin/sh", "-c", &kill])
                .run()
                .ok();
            let output = call(sandbox, "echo $A");
            assert_eq!((&*output.ok(), &*output.stderr), ("kept", ""));
        }
    });
}

#[on(standard)]
fn a_calls_status_is_its_own_when_two_answers_come_at_once(runtime: &Runtime) {
    let sandbox = runtime.sandbox("");
    // The session is the shell's parent, and asks again during the sleep. It then hears nothing until both are answered.
    let mut caller = call_with(
        &sandbox,
        "",
        &format!("sleep 0.3; echo ready; {GATE}; (exit 3)"),
    )
    .spawn();
    caller.stdout.wait_for("ready");
    let init = runtime.cmd(["state", &sandbox.name]).run().json()["pid"]
        .as_u64()
        .unwrap() as u32;
    let session = host::read(format!("/proc/{init}/task/{init}/children"))
        .parse()
        .unwrap();
    // The init would kill a session that it saw stopped.
    [init, session]
        .into_iter()
        .for_each(|it| host::kill(it, host::Signal::SIGSTOP));
    host::write(format!("/proc/{init}/root/tmp/gate"), "", 0o644);
    std::thread::sleep(std::time::Duration::from_millis(300));
    [session, init]
        .into_iter()
        .for_each(|it| host::kill(it, host::Signal::SIGCONT));
    caller.wait().exits(3);
}
