//! `exec` and its flags.

use crate::support::*;

#[on(trusted, standard, runsc, runc)]
fn exec_shares_the_containers_files_and_processes(runtime: &Runtime) {
    let bundle = Bundle::sh("echo mark >/tmp/mark; echo up; exec sleep 3600");
    let container = runtime.start(&bundle.set("/hostname", "box"));
    container.wait_for("up");
    let output = container.sh("cat /tmp/mark; hostname; pidof sleep; exit 42");
    assert_eq!(output.exits(42).stdout, "mark\nbox\n1\n");
}

#[on(trusted, standard, runsc, runc)]
fn exec_takes_the_bundles_process_and_the_flags_change_it(runtime: &Runtime) {
    let bundle = Bundle::idle()
        .push("/process/env", "A=1")
        .push("/process/env", "B=1");
    let container = runtime.start(&bundle.set("/process/cwd", "/tmp"));
    let report = |flags| {
        container
            .cmd("exec", flags)
            .args(["probe", "report"])
            .run()
            .report()
    };
    report(&[]).has(&[("cwd", "/tmp"), ("env.A", "1"), ("env.B", "1")]);
    report(&[
        "--cwd", "/bin", "-e", "B=2,3", "-e", "C=", "-u", "7:8", "-g", "9", "-g", "10",
    ])
    .has(&[
        ("cwd", "/bin"),
        ("env.A", "1"),
        ("env.B", "2,3"),
        ("env.C", ""),
    ])
    .has(&[("uid", "7"), ("gid", "8"), ("groups", "9 10")]);
}

#[on(trusted, standard, runsc, runc)]
fn what_follows_the_id_belongs_to_the_command(runtime: &Runtime) {
    let container = runtime.start(&Bundle::idle());
    let words = ["--detach", "-t", "--", "--help", "--root"];
    assert_eq!(
        container.exec([&["echo"], &words[..]].concat()).ok(),
        words.join(" ")
    );
}

#[on(trusted, standard, runsc, runc)]
fn a_process_file_replaces_the_bundles_process(runtime: &Runtime) {
    let container = runtime.start(&Bundle::idle().push("/process/env", "A=1"));
    let user = json!({"uid": 1000, "gid": 1000});
    let process = json!({"args": ["/bin/env"], "cwd": "/", "env": ["B=2"], "user": user});
    let output = container.call("exec", &["--process", &container.process_file(&process)]);
    assert_eq!(output.ok(), "B=2\nHOME=/home/user");
}

#[on(trusted, standard, runsc, runc)]
fn a_detached_exec_leaves_its_stdio_and_status_to_the_engine(runtime: &Runtime) {
    let container = runtime.start(&Bundle::idle());
    let process = container.exec_detached(&[], &["sh", "-c", "read word; echo $word; exit 5"]);
    assert_ne!(process.pid, container.pid);
    process.io.send("hello\n");
    assert_eq!(process.wait().exits(5).stdout, "hello\n");
}

#[on(trusted, standard, runsc, runc)]
fn exec_of_a_missing_program_fails_and_leaves_the_container_untouched(runtime: &Runtime) {
    let container = runtime.start(&Bundle::idle());
    for flags in [&[][..], &["--detach"]] {
        let output = container.cmd("exec", flags).arg("absent").run();
        output.exits(255).fails("executable file not found");
    }
    container
        .cmd("exec", &["--cwd", "/absent"])
        .arg("true")
        .run()
        .exits(255)
        .fails("/absent");
    container
        .cmd("exec", &["--pid-file", "/absent/pid"])
        .arg("true")
        .run()
        .exits(255);
    container.call("exec", &[]).exits(255);
    assert_eq!(container.status(), "running");
    container.exec(["true"]).ok();
}

#[on(trusted, standard, runsc, runc)]
fn exec_in_a_stopped_container_fails(runtime: &Runtime) {
    let container = runtime.start(&Bundle::sh("true"));
    container.wait().ok();
    container
        .exec(["true"])
        .exits(255)
        .fails("cannot exec in a stopped container");
}

#[on(trusted, standard, runsc)]
fn a_bad_user_is_an_error_and_never_root(runtime: &Runtime) {
    let container = runtime.start(&Bundle::idle());
    let id = |user| {
        container
            .cmd("exec", &["-u", user])
            .args(["id", "-u"])
            .run()
    };
    assert_eq!(id("1").ok(), "1");
    for user in [
        "",
        ":",
        "1:",
        ":1",
        "junk",
        "1:junk",
        "-1",
        "4294967295",
        "4294967296",
    ] {
        let output = id(user);
        assert!(output.code != 0 && output.stdout.is_empty(), "{output}");
    }
}

#[on(trusted, standard, runc)]
fn exec_works_in_a_created_container_without_starting_it(runtime: &Runtime) {
    let container = runtime.create(&Bundle::idle());
    container.exec(["true"]).ok();
    assert_eq!(container.status(), "created");
}

#[on(trusted, standard, runc)]
fn exec_joins_every_namespace_and_the_cgroup(runtime: &Runtime) {
    let container = runtime.start(&Bundle::idle().new_namespace("cgroup"));
    let process = container.exec_detached(&[], &["sleep", "3600"]);
    for kind in ["mnt", "pid", "net", "ipc", "uts", "cgroup"] {
        assert_eq!(
            host::namespace(process.pid, kind),
            host::namespace(container.pid, kind)
        );
    }
    let cgroups = |pid: u32| host::read(format!("/proc/{pid}/cgroup"));
    assert_eq!(cgroups(process.pid), cgroups(container.pid));
}

#[on(trusted, standard, runc)]
fn ignore_paused_waits_for_the_container_to_resume(runtime: &Runtime) {
    let container = runtime.start(&Bundle::idle());
    container.call("pause", &[]).ok();
    let mut exec = container
        .cmd("exec", &["--ignore-paused"])
        .args(["echo", "ran"])
        .spawn();
    let members = host::cgroup_of(container.pid, "freezer").join("cgroup.procs");
    wait_until("the process joins", || {
        host::read(&members).lines().count() > 1
    });
    assert!(!exec.has_ended());
    container.call("resume", &[]).ok();
    assert_eq!(exec.wait().ok(), "ran");
}

#[on(trusted, runc)]
fn a_process_file_may_be_a_pipe_and_falls_back_on_the_containers_capabilities(runtime: &Runtime) {
    let container = runtime.start(&Bundle::idle());
    let process = json!({"args": ["/bin/probe", "report"], "cwd": "/", "env": ["A=1"]});
    let exec = container
        .cmd("exec", &["-p", "/dev/stdin"])
        .input(process.to_string());
    exec.run()
        .report()
        .has(&[("cap.effective", "4e3"), ("env.HOME", "/root")]);
}

#[on(trusted, runc)]
fn cap_adds_no_inheritable_capability(runtime: &Runtime) {
    let container = runtime.start(&Bundle::idle().set("/process/capabilities", json!({})));
    let flags = ["--cap", "CAP_KILL", "--cap", "CAP_CHOWN", "--no-new-privs"];
    let report = container
        .cmd("exec", &flags)
        .args(["probe", "report"])
        .run()
        .report();
    report.has(&[
        ("cap.bounding", "21"),
        ("cap.effective", "21"),
        ("cap.permitted", "21"),
    ]);
    report.has(&[
        ("cap.inheritable", "0"),
        ("cap.ambient", "0"),
        ("no_new_privs", "1"),
    ]);
}

#[on(trusted, runc)]
fn cap_is_ambient_where_the_bundle_made_it_inheritable(runtime: &Runtime) {
    let bundle = Bundle::idle().set("/process/capabilities/inheritable", json!(["CAP_KILL"]));
    let container = runtime.start(&bundle);
    let exec = container.cmd("exec", &["--cap", "CAP_KILL", "--cap", "CAP_CHOWN"]);
    let report = exec.args(["probe", "report"]).run().report();
    report.has(&[("cap.inheritable", "20"), ("cap.ambient", "20")]);
}

#[on(trusted, runc)]
fn cgroup_chooses_a_child_cgroup_and_nothing_outside(runtime: &Runtime) {
    let container = runtime.start(&Bundle::idle());
    std::fs::create_dir(host::cgroup_of(container.pid, "pids").join("child")).unwrap();
    let exec = |place| {
        container
            .cmd("exec", &["--cgroup", place])
            .args(["cat", "/proc/self/cgroup"])
    };
    let child = if host::has_cgroup_v2() {
        "child"
    } else {
        "pids:child"
    };
    assert_contains(&exec(child).run().ok(), "/child");
    assert!(!exec("/").run().ok().contains("/child"));
    exec("absent")
        .run()
        .fails(" adding pid ")
        .fails("o such file or directory");
    exec("..").run().fails("sub cgroup path");
}

#[on(trusted)]
fn exec_follows_the_first_process_into_a_child_cgroup(runtime: &Runtime) {
    let container = runtime.start(&Bundle::idle());
    let own = host::cgroup_of(container.pid, "pids");
    std::fs::create_dir(own.join("child")).unwrap();
    std::fs::write(own.join("child/cgroup.procs"), container.pid.to_string()).unwrap();
    if host::has_cgroup_v2() {
        std::fs::write(own.join("cgroup.subtree_control"), "+memory").unwrap();
    }
    let process = container.exec_detached(&[], &["sleep", "3600"]);
    assert_eq!(host::cgroup_of(process.pid, "pids"), own.join("child"));
}
