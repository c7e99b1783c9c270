//! What is particular to gVisor: the program that runs it, and what it does not do by itself.

use std::fs;

use crate::support::*;

fn use_as_runsc(runtime: &Runtime, script: &str) {
    let path = runtime.path("runsc");
    host::write(&path, format!("#!/bin/sh\n{script}\n"), 0o755);
    runtime.policy(&format!("[runsc]\npath = {path:?}"));
}

on! { [runsc]
    fn a_runsc_that_is_not_gvisor_never_gets_to_run_the_workload(runtime) {
        for script in ["exit 0", "exit 1", "sleep 60 >&- 2>&- & printf $! >sandbox.pid"] {
            use_as_runsc(runtime, script);
            runtime.run(&Bundle::sh("echo ran")).refused("untrusted", "");
        }
    }

    fn runsc_is_given_no_annotation_hook_or_variable_of_the_workloads(runtime) {
        let (copy, runsc) = (runtime.path("given.json"), programs::runsc().unwrap());
        use_as_runsc(runtime, &format!("/bin/cp config.json {copy:?}; exec {runsc:?} \"$@\""));
        let bundle = Bundle::new(["true"])
            .annotate("dev.gvisor.flag.network", "marker")
            .annotate("io.kubernetes.cri-o.SandboxID", "marker")
            .push("/process/env", "SECRET=marker")
            .hook("prestart", ": marker");
        runtime.run(&bundle).ok();
        let given = host::read(copy);
        assert!(given.contains("ociVersion") && !given.contains("marker"), "{given}");
    }

    fn the_sandbox_runs_as_nobody_and_leaves_the_callers_files_alone(runtime) {
        use std::os::unix::fs::MetadataExt;
        let log = runtime.path("log");
        let command = runtime.cmd(["run", "--detach"]).after(&format!("exec >{log:?}"));
        let bundle = Bundle::sh("echo ready; exec sleep 3600");
        let container = runtime.launch(command, &bundle);
        wait_until("it has written", || host::read(&log) == "ready");
        assert_eq!(fs::metadata(&log).unwrap().uid(), 0);
        let processes = host::processes_named(&container.id);
        let (sandbox, _) = processes.iter().find(|(_, line)| line.starts_with("runsc-sandbox")).unwrap();
        assert!(host::status_field(*sandbox, "Uid").unwrap().starts_with("65534"));
        assert!(host::entries(&bundle.in_image("/dev")).is_empty());
    }

    fn a_root_that_is_kept_cannot_lift_its_process_cap_or_replace_the_launcher(runtime) {
        runtime.tier_policy("root_user = \"keep\"");
        let container = runtime.start(&Bundle::idle().user(0, 0).set("/linux/resources/pids/limit", 10));
        container.call("update", &["--pids-limit", "12"]).ok();
        container.sh("echo 99 >/sys/fs/cgroup/pids/pids.max").fails("Read-only");
        container.sh("ulimit -u 999").fails("not permitted");
        container.sh("cd /dev/.stockade-*; rm -f stockade || mv stockade x || echo >>stockade").fails("stockade");
        container.exec(["probe", "fork", "99"]).report().has(&[("forked", "9")]);
    }

    fn an_image_cannot_choose_what_the_launchers_path_leads_to(runtime) {
        let bundle = Bundle::new(["true"]).link("/dev", "/tmp");
        runtime.run(&bundle).fails("/dev must be mounted on ordinary directory");
    }

    fn what_gvisor_cannot_do_is_refused(runtime) {
        runtime.run(&Bundle::new(["true"]).user_namespace(100_000)).refused("untrusted", "user namespace");
        let pod = runtime.start(&Bundle::idle());
        let half_joined = Bundle::new(["true"]).join("ipc", pod.namespace("ipc"));
        runtime.run(&half_joined).refused("untrusted", "two networks");
        let capped = half_joined.join("network", pod.namespace("net")).set("/linux/resources/pids/limit", 9);
        runtime.run(&capped).refused("untrusted", "lower process cap");
    }

    fn exec_waits_for_start(runtime) {
        let container = runtime.create(&Bundle::idle());
        container.exec(["true"]).fails("not started");
        container.call("update", &["--pids-limit", "9"]).ok();
        container.call("start", &[]).ok();
        assert_eq!(container.sh("cat /sys/fs/cgroup/pids/pids.max").ok(), "9");
    }
}
