//! `stockade do`: one command on the host's programs, with no bundle.

use crate::support::{host::Signal, *};

pub fn sandbox(runtime: &Runtime, flags: &[&str], command: &[&str]) -> Cmd {
    runtime.cmd(["do"]).args(flags).arg("--").args(command)
}

pub fn sh(runtime: &Runtime, flags: &[&str], script: &str) -> Output {
    sandbox(runtime, flags, &["sh", "-ec", script]).run()
}

/// The flag's value that puts the prober at `/probe`.
pub fn prober() -> String {
    format!("{}:/probe:ro", programs::probe().display())
}

#[on(standard, runsc, microvm)]
fn do_runs_python_with_threads_and_subprocesses(runtime: &Runtime) {
    let program = "import concurrent.futures as f, multiprocessing, subprocess\n\
            run = lambda n: int(subprocess.check_output(['echo', str(n)]))\n\
            print(sum(f.ThreadPoolExecutor(4).map(run, range(8))))\n\
            with multiprocessing.get_context('fork').Pool(2) as pool: print(pool.map(abs, [-1, -2]))";
    let output = sandbox(runtime, &[], &["/usr/bin/python3", "-c", program]).run();
    assert_eq!(output.ok(), "28\n[1, 2]");
}

#[on(standard, runsc, microvm)]
fn do_runs_git(runtime: &Runtime) {
    let script = "git init -q a; cd a; echo text >file; git add file
            git -c user.name=n -c user.email=n@example.com commit -qm first
            git clone -q . ../b; git -C ../b log --format=%s";
    assert_eq!(sh(runtime, &[], script).ok(), "first");
}

#[on(standard, runsc, microvm)]
fn do_compiles_and_runs_c(runtime: &Runtime) {
    let source = "#include <stdio.h>\nint main(void) { puts(\"built\"); return 3; }";
    let compile = sandbox(
        runtime,
        &[],
        &["sh", "-c", "cc -xc - -o program && ./program"],
    );
    assert_eq!(compile.input(source).run().exits(3).stdout, "built\n");
}

#[on(standard, runsc, microvm)]
fn do_shows_none_of_the_callers_files_environment_or_network(runtime: &Runtime) {
    let secret = runtime.path("secret");
    host::write(&secret, "", 0o644);
    let script = format!(
            "ls -A; touch new; env | grep SECRET || true
            for path in {secret:?} /etc/shadow /root/* /var/log/*; do test ! -e $path || echo $path; done
            touch /usr/new 2>/dev/null && echo wrote
            sed -n 's/^ *\\(.*\\):.*/\\1/p' /proc/net/dev; id -u; whoami >/dev/null"
        );
    let command = sandbox(runtime, &[], &["sh", "-ec", &script]).env("SECRET", "1");
    assert_eq!(command.in_folder(runtime.path("")).run().ok(), "lo\n65532");
}

#[on(standard, runsc, microvm)]
fn do_has_a_working_loopback(runtime: &Runtime) {
    let program = "import socket; server = socket.create_server(('localhost', 0))\n\
                       print(socket.create_connection(server.getsockname()).getpeername()[0])";
    let output = sandbox(runtime, &[], &["/usr/bin/python3", "-c", program]).run();
    assert_eq!(output.ok(), "127.0.0.1");
}

#[on(standard, runsc, microvm)]
fn do_takes_volumes_variables_and_a_working_folder(runtime: &Runtime) {
    let folder = runtime.path("volume");
    host::write(folder.join("in"), "text", 0o644);
    host::set_mode(&folder, 0o777);
    let volumes = ["/data", "/fixed:ro"].map(|place| format!("{}:{place}", folder.display()));
    let flags = [
        "-v",
        &volumes[0],
        "-v",
        &volumes[1],
        "-e",
        "NAME=out",
        "-w",
        "/data",
    ];
    sh(runtime, &flags, "cp /fixed/in $NAME; touch /fixed/new").fails("Read-only file system");
    assert_eq!(host::read(folder.join("out")), "text");
}

#[on(standard, runsc, microvm)]
fn do_runs_in_another_root_that_it_cannot_write(runtime: &Runtime) {
    let bundle = Bundle::idle().file("/marker", "image", 0o666);
    let root = bundle.rootfs();
    let flags = ["--rootfs", root.to_str().unwrap()];
    assert_eq!(sh(runtime, &flags, "touch new; cat /marker").ok(), "image");
    sh(runtime, &flags, "echo changed >/marker").fails("Read-only file system");
}

#[on(standard, runsc, microvm)]
fn do_has_the_folders_queues_and_ports_of_an_ordinary_account(runtime: &Runtime) {
    host::write(runtime.path("volume/file"), "text\n", 0o644);
    let volumes = ["/usr/local/novel", "/lib/novel/deep"]
        .map(|at| format!("{}:{at}:ro", runtime.path("volume").display()));
    let script = "touch /var/tmp/a /run/a /var/run/b; ls /dev/mqueue; cat /usr/local/novel/file
            mkdir -p ~/.local/bin; echo 'echo mine' >~/.local/bin/tool; chmod +x ~/.local/bin/tool; tool
            touch /usr/local/new 2>/dev/null && echo wrote
            /usr/bin/python3 -c \"import ctypes, os, socket; socket.create_server(('', 80))\n\
            print(ctypes.CDLL('librt.so.1').mq_open(b'/q', os.O_CREAT | os.O_RDWR, 0o600, None) > 0)\"";
    assert_eq!(
        sh(runtime, &["-v", &volumes[0]], script).ok(),
        "text\nmine\nTrue"
    );
    if runtime.target == Target::Standard {
        assert_eq!(
            sh(runtime, &["-v", &volumes[1]], "cat /lib/novel/deep/file").ok(),
            "text"
        );
    }
}

#[on(standard, runsc, microvm)]
fn do_holds_its_limits(runtime: &Runtime) {
    let flags = ["--pids", "20", "--memory", "128m", "-v", &prober()];
    let report = sandbox(runtime, &flags, &["/probe", "fork", "100"])
        .run()
        .report();
    assert!((10..=20).contains(&report.number("forked")), "{report:?}");
    sandbox(runtime, &flags, &["/probe", "hog", "16"])
        .run()
        .ok();
    sandbox(runtime, &flags, &["/probe", "hog", "1024"])
        .run()
        .exits(137)
        .fails("out of memory");
}

#[on(standard, runsc, microvm)]
fn do_tells_its_own_failures_from_the_commands(runtime: &Runtime) {
    sh(runtime, &[], "exit 42").exits(42);
    sh(runtime, &["--timeout", "1s"], "trap '' TERM; sleep 3600").exits(124);
    sh(runtime, &["-v", "/etc:/host:ro"], "echo ran")
        .exits(125)
        .refused(runtime.target.tier(), "/etc");
    for flags in [["--memory", "lots"], ["-v", "/absent:/a"], ["--novel", "1"]] {
        sh(runtime, &flags, "true").exits(125);
    }
    sandbox(runtime, &[], &["/etc/passwd"]).run().exits(126);
    sandbox(runtime, &[], &["absent"]).run().exits(127);
}

#[on(standard, runsc, microvm)]
fn do_ends_and_cleans_up_when_it_is_told_to_stop(runtime: &Runtime) {
    let mut running = sandbox(runtime, &[], &["sh", "-c", "echo up; exec sleep 3600"]).spawn();
    running.stdout.wait_for("up");
    running.signal(Signal::SIGTERM);
    running.wait().exits(143);
}

#[on(standard)]
fn do_removes_the_folder_of_a_sandbox_that_never_got_its_record(runtime: &Runtime) {
    let gone = Cmd::new("sh").args(["-c", "echo $$"]).run().ok();
    let [abandoned, in_use] = [gone, std::process::id().to_string()]
        .map(|pid| runtime.root().join(format!("do-{pid}-0000abcd")));
    [&abandoned, &in_use]
        .into_iter()
        .for_each(|folder| std::fs::create_dir_all(folder).unwrap());
    sh(runtime, &[], "true").ok();
    assert!(!abandoned.exists());
    std::fs::remove_dir(in_use).unwrap();
}

#[test]
fn do_takes_its_tier_after_the_command_name_and_defaults_to_standard() {
    let runtime = Runtime::new(Target::Standard);
    let uid = |flags: &[&str]| {
        let command = runtime.called("stockade").arg("do").args(flags);
        command.args(["--", "id", "-u"]).run()
    };
    assert_eq!(uid(&[]).ok(), "65532");
    assert_eq!(uid(&["--tier", "trusted"]).ok(), "0");
    uid(&["--tier", "strict"])
        .exits(125)
        .refused("strict", "unknown");
}

#[on(standard, runsc, microvm)]
fn asking_for_a_result_changes_nothing_else(runtime: &Runtime) {
    let start = |flags: &[&str]| runtime.cmd(["do"]).args(flags);
    let script = ["sh", "-c", "echo $$ $PPID; exit 3"];
    let plain = sandbox(runtime, &["--pids", "2"], &script).run();
    let (reported, result) = with_result(start(&["--pids", "2"]), &script);
    assert_eq!(plain.exits(3).stdout, reported.exits(3).stdout);
    assert_eq!(
        (&result["ended"], &result["exit_status"]),
        (&json!("exited"), &json!(3))
    );

    // In a lasting sandbox, the watchdog would end a command that holds this much of the cap.
    let crowd = [
        "bash",
        "-c",
        "for n in {1..29}; do sleep 1.5 & done; wait; echo all",
    ];
    assert_eq!(with_result(start(&["--pids", "32"]), &crowd).0.ok(), "all");
    let events = Vec::from_iter(runtime.audit().into_iter().map(|it| it["event"].clone()));
    assert_eq!(events, ["create", "delete"].repeat(3));

    runtime
        .cmd(["pool", "fill", "warm", "--size", "1", "--pids", "34"])
        .run()
        .ok();
    assert_eq!(
        sandbox(runtime, &["--from-pool", "warm"], &crowd)
            .run()
            .ok(),
        "all"
    );
    runtime.cmd(["pool", "drain", "warm"]).run().ok();
    wait_until("the member is gone", || {
        host::entries(&runtime.root()).is_empty()
    });
}

#[on(standard)]
fn do_with_a_root_of_its_own_keeps_the_callers_folder_and_umask(runtime: &Runtime) {
    use std::os::unix::fs::MetadataExt;
    let bundle = Bundle::idle();
    let root = bundle.rootfs();
    let command = sandbox(
        runtime,
        &[
            "--rootfs",
            root.to_str().unwrap(),
            "--result",
            "result.json",
        ],
        &["true"],
    );
    command
        .after("umask 077")
        .in_folder(runtime.path(""))
        .run()
        .ok();
    assert_contains(&host::read(runtime.path("result.json")), "exited");
    assert_eq!(
        runtime.path("result.json").metadata().unwrap().mode() & 0o077,
        0
    );
}

#[on(standard, runsc)]
fn a_helper_gets_a_path_that_is_not_text_and_a_policy_from_a_descriptor(runtime: &Runtime) {
    use std::os::unix::ffi::OsStrExt;
    let log = runtime
        .path("")
        .join(std::ffi::OsStr::from_bytes(b"log\xff"));
    let policy = format!("exec 7<{:?}", runtime.path("policy.toml"));
    let stockade = runtime
        .cmd(["--policy", "/dev/fd/7", "--log"])
        .arg(log)
        .after(&policy);
    Sandbox::create(stockade, runtime.new_id(), "")
        .sh("true")
        .ok();
}
