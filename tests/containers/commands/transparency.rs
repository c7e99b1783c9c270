//! `do` is as transparent as `env` or `timeout`: bytes, signals and the fate of streams pass through.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use super::throwaway::{prober, sandbox, sh};
use crate::support::{host::Signal, *};

/// With a standard output that is open and never read.
fn unread(runtime: &Runtime, command: Cmd) -> Cmd {
    let pipe = runtime.path(&host::unique_name());
    command.after(&format!("mkfifo {pipe:?}; exec 1<>{pipe:?}"))
}

/// An interactive shell in which `$SANDBOX` stands for `stockade do`.
fn shell(runtime: &Runtime, terminal: &Terminal) -> Running {
    let script = "export SANDBOX=\"$*\" PS1='prompt$((1+1)) '; exec bash --norc -i";
    let running = runtime
        .cmd(["do"])
        .under(Cmd::new("bash").args(["-c", script, "bash"]))
        .spawn_on(terminal);
    terminal.screen.wait_for("prompt2");
    running
}

#[on(standard, runsc, microvm)]
fn do_passes_any_byte_in_arguments_and_variables(runtime: &Runtime) {
    let file = runtime.path("variables");
    host::write(
        &file,
        b"\xef\xbb\xbf# note\r\n\r\n  FILED=\"a b\" \xfe\r\nPASSED\nOVER=file",
        0o600,
    );
    let script = "printf %s \"$1\" \"$2\" \"$GIVEN\" \"$PASSED\" \"$FILED\" \"$OVER\"";
    let command = runtime
        .cmd(["do", "-e", "OVER=!", "-e", "ABSENT", "--env-file"])
        .arg(file);
    let command = command
        .arg("-e")
        .arg(OsStr::from_bytes(b"GIVEN=\x80"))
        .args(["sh", "-c", script, "sh"]);
    let mut running = command
        .arg(OsStr::from_bytes(b"\xe9"))
        .arg("é")
        .env("PASSED", OsStr::from_bytes(b"\xff"))
        .spawn();
    assert_contains(&running.wait().exits(0).stderr, "\"ABSENT\" is not set");
    assert_eq!(running.stdout.bytes(), b"\xe9\xc3\xa9\x80\xff\"a b\" \xfe!");
}

#[on(standard, runsc, microvm)]
fn do_fails_when_its_output_is_lost(runtime: &Runtime) {
    std::fs::create_dir(runtime.path("full")).unwrap();
    let full = host::Mount::new(
        &["-t", "tmpfs", "-o", "size=4k", "tmpfs"],
        runtime.path("full"),
    );
    std::fs::write(full.0.join("filler"), [0; 8192]).unwrap_err();
    for command in [["echo", "result"], ["yes", "result"]] {
        let command = sandbox(runtime, &[], &command).after(&format!("exec >{:?}/out", full.0));
        command.run().exits(125).fails("no space left");
    }
}

#[on(standard, runsc, microvm)]
fn do_ends_though_its_reader_has_stalled(runtime: &Runtime) {
    unread(runtime, sandbox(runtime, &["--timeout", "1s"], &["yes"]))
        .run()
        .exits(124);
    let script = "head -c 70000 /dev/zero; echo up >&2; exec yes";
    let mut running = unread(runtime, sandbox(runtime, &[], &["sh", "-c", script])).spawn();
    running.stderr.wait_for("up");
    running.signal(Signal::SIGTERM);
    running.wait().exits(143);
}

#[on(standard, runsc, microvm)]
fn do_passes_on_a_real_time_signal(runtime: &Runtime) {
    let script = "trap 'exit 7' 40; echo up; while :; do sleep 0.1; done";
    let mut running = sandbox(runtime, &[], &["sh", "-c", script]).spawn();
    running.stdout.wait_for("up");
    Cmd::new("sh")
        .args(["-c", &format!("kill -40 {}", running.pid())])
        .run()
        .ok();
    running.wait().exits(7);
}

#[on(standard, runsc, microvm)]
fn a_writer_whose_reader_has_gone_gets_sigpipe(runtime: &Runtime) {
    // The loop takes no notice of a failed write, and the shell around it must not be the one that is hit.
    let script = "(while :; do echo y; done); echo \"writer $?\" >&2; exit 3";
    let pipeline = Cmd::new("bash").args(["-c", "set -o pipefail; \"$@\" | head -n1", "bash"]);
    let output = sandbox(runtime, &[], &["sh", "-c", script])
        .under(pipeline)
        .run();
    assert_eq!(
        (output.exits(3).stdout.trim(), output.stderr.trim()),
        ("y", "writer 141")
    );
}

#[on(standard, runsc, microvm)]
fn a_pipe_gets_all_of_both_streams_in_their_order(runtime: &Runtime) {
    let script = "for n in $(seq 300); do echo $n; echo $n >&2; done; head -c 1000000 /dev/zero | tr '\\0' x >/dev/stdout";
    let pipeline = Cmd::new("bash").args(["-c", "set -o pipefail; \"$@\" 2>&1 | cat", "bash"]);
    let lines: String = (1..=300).map(|n| format!("{n}\n{n}\n")).collect();
    assert!(
        sandbox(runtime, &[], &["sh", "-c", script])
            .under(pipeline)
            .run()
            .ok()
            == lines + &"x".repeat(1_000_000)
    );
}

#[on(standard, runsc, microvm)]
fn the_command_starts_with_no_signal_blocked_or_ignored(runtime: &Runtime) {
    let report = sandbox(
        runtime,
        &["-v", &prober()],
        &["/probe", "report", "signals"],
    )
    .after("trap '' HUP PIPE")
    .run()
    .report();
    report.has(&[("signals.blocked", "0"), ("signals.ignored", "0")]);
}

#[on(standard, runsc, microvm)]
fn a_program_that_only_the_kernel_rejects_is_named(runtime: &Runtime) {
    let file = runtime.path("junk");
    host::write(&file, "junk", 0o755);
    let output = sandbox(
        runtime,
        &["-v", &format!("{}:/junk:ro", file.display())],
        &["/junk"],
    )
    .run();
    assert_contains(&output.exits(126).stderr, "exec /junk: exec format error");
}

#[on(standard, runsc, microvm)]
fn ctrl_z_gives_the_prompt_back_and_fg_goes_on(runtime: &Runtime) {
    let terminal = Terminal::open();
    let mut shell = shell(runtime, &terminal);
    // On a terminal of its own, and then in a pipeline.
    for (round, rest) in [(1, ""), (2, " | cat")] {
        terminal.send(&format!(
            "$SANDBOX sh -c 'echo up$(({round}*10)); read line; echo got-$line'{rest}\n"
        ));
        terminal.screen.wait_for(&format!("up{round}0"));
        terminal.send("\x1a");
        wait_until("the job has stopped", || {
            terminal.screen.text().matches("Stopped").count() == round
        });
        terminal.send(&format!("echo back$(({round}*10)); fg\n"));
        terminal.screen.wait_for(&format!("back{round}0"));
        terminal.send(&format!("round{round}\n"));
        terminal.screen.wait_for(&format!("got-round{round}"));
        wait_until("the prompt is back", || {
            terminal.screen.text().ends_with("prompt2 ")
        });
    }
    terminal.send("exit\n");
    shell.wait().exits(0);
}

#[on(standard, runsc)]
fn do_sends_sigterm_first_if_it_has_a_grace(runtime: &Runtime) {
    let script = "trap 'echo saved; exit 3' TERM; while :; do sleep 0.1; done";
    let output = sh(runtime, &["--timeout", "3s", "--grace", "1h"], script);
    assert_eq!(output.exits(124).stdout, "saved\n");
    assert_eq!(runtime.audit()[2]["exit_status"], 3);
    sh(
        runtime,
        &["--timeout", "1s", "--grace", "100ms"],
        "trap '' TERM; sleep 3600",
    )
    .exits(124);
}

#[on(standard, runsc)]
fn a_shell_in_the_sandbox_keeps_ctrl_z_for_its_own_jobs(runtime: &Runtime) {
    let terminal = Terminal::open();
    let mut shell = shell(runtime, &terminal);
    terminal.send("$SANDBOX -e PS1='inner$((1+1)) ' bash --norc -i\n");
    terminal.screen.wait_for("inner2");
    // gVisor can lose a stop that comes during an `execve`, so none follows the cue.
    terminal.send("sh -c 'echo up$((1+1)); while :; do :; done'\n");
    terminal.screen.wait_for("up2");
    terminal.send("\x1a");
    terminal.screen.wait_for("Stopped");
    terminal.send("echo uid=$(id -u); kill -9 %1; wait; exec true\n");
    terminal.screen.wait_for("uid=65532");
    wait_until("the prompt is back", || {
        terminal.screen.text().ends_with("prompt2 ")
    });
    terminal.send("exit\n");
    shell.wait().exits(0);
}

#[on(standard)]
fn a_timeout_ends_a_sandbox_that_is_suspended(runtime: &Runtime) {
    let terminal = Terminal::open();
    let _shell = shell(runtime, &terminal);
    terminal.send("$SANDBOX --timeout 5s sh -c 'echo up$((1+1)); exec sleep 3600'\n");
    terminal.screen.wait_for("up2");
    terminal.send("\x1a");
    terminal.screen.wait_for("Stopped");
    terminal.screen.wait_for("timed out");
}

#[on(standard)]
fn a_shell_can_end_a_sandbox_that_is_suspended(runtime: &Runtime) {
    let terminal = Terminal::open();
    let _shell = shell(runtime, &terminal);
    terminal.send("$SANDBOX sh -c 'echo up$((1+1)); exec sleep 3600'\n");
    terminal.screen.wait_for("up2");
    terminal.send("\x1a");
    terminal.screen.wait_for("Stopped");
    terminal.send("kill %1\n");
    wait_until("it is deleted", || runtime.audit().len() == 2);
    assert_eq!(runtime.audit()[1]["exit_status"], 143);
}

#[on(standard)]
fn do_takes_a_cpu_limit_and_names_a_bad_line_of_variables(runtime: &Runtime) {
    sh(runtime, &["--cpus", "0.5"], "true").ok();
    assert_eq!(runtime.audit()[0]["layers"]["cpus"], 0.5);
    sh(runtime, &["--cpus", "0"], "true")
        .exits(125)
        .fails("number of CPUs");
    let file = runtime.path("variables");
    host::write(&file, "A=1\nexport B=secret\n", 0o600);
    let output = sh(runtime, &["--env-file", file.to_str().unwrap()], "true");
    assert!(!output.exits(125).fails("line 2").stderr.contains("secret"));
}

#[on(standard, runsc)]
fn a_terminals_keys_erase_and_interrupt_as_its_modes_say(runtime: &Runtime) {
    let terminal = Terminal::open();
    let mut shell = shell(runtime, &terminal);
    let read_line = "read line; printf \"got-%q.\" \"$line\"";
    let cases = [
        (format!("READY; {read_line}"), "a\x16\x03b\n", "003b"),
        (format!("READY; {read_line}"), "ab\x15c\n", "got-c."),
        (
            format!("trap \"\" INT; READY; {read_line}"),
            "a\x03x\n",
            "got-x.",
        ),
        (
            "stty raw; READY; head -c2 | od -An -tx1".into(),
            "\x03y",
            "03 79",
        ),
    ];
    for (round, (script, keys, expected)) in (1..).zip(cases) {
        let script = script.replace("READY", &format!("echo up$(({round}*10))"));
        terminal.send(&format!("$SANDBOX bash -c '{script}'\n"));
        terminal.screen.wait_for(&format!("up{round}0"));
        terminal.send(keys);
        terminal.screen.wait_for(expected);
        wait_until("the prompt is back", || {
            terminal.screen.text().ends_with("prompt2 ")
        });
    }
    terminal.send("exit\n");
    shell.wait().exits(0);
}
