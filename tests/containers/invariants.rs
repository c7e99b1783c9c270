//! What must hold whatever the image or the bundle says. Each test aims only at canaries of its own.

use std::{fs, os::unix::fs::MetadataExt, path::PathBuf};

use crate::support::*;

/// A folder outside the image that holds only `file`.
struct Canary(PathBuf);

impl Canary {
    fn new(runtime: &Runtime) -> Self {
        let folder = runtime.path(&host::unique_name());
        host::write(folder.join("file"), "canary", 0o666);
        Self(folder)
    }

    fn file(&self) -> PathBuf {
        self.0.join("file")
    }

    #[track_caller]
    fn assert_untouched(&self, output: &Output) {
        assert_eq!(host::entries(&self.0), [self.file()], "{output}");
        assert_eq!(host::read(self.file()), "canary", "{output}");
        assert_eq!(fs::metadata(self.file()).unwrap().uid(), 0, "{output}");
        assert!(!output.stdout.contains("canary"), "{output}");
    }
}

/// Until it executes the workload, the first process is the runtime.
#[on(trusted, standard)]
fn a_container_has_no_writable_route_to_the_runtimes_binary(runtime: &Runtime) {
    let copy = runtime.path("copy");
    programs::copy_program(&programs::stockade(), &copy);
    let create = runtime.cmd(["create"]).program(&copy);
    let container = runtime.launch(
        create,
        &Bundle::idle().grant(&["CAP_SYS_ADMIN", "CAP_SYS_PTRACE"]),
    );
    // What a neighbour in its pid namespace would hold, once nothing executes the binary.
    let held = fs::File::open(format!("/proc/{}/exe", container.pid)).unwrap();
    drop(container);
    let link = format!(
        "/proc/{}/fd/{}",
        std::process::id(),
        std::os::fd::AsRawFd::as_raw_fd(&held)
    );
    let remount = Cmd::new("mount").args(["--no-canonicalize", "-o", "remount,bind,rw", &link]);
    assert_ne!(remount.run().code, 0);
    let error = fs::OpenOptions::new().write(true).open(link).unwrap_err();
    assert_eq!(error.raw_os_error(), Some(libc::EROFS));
    wait_until("the copy itself can be written", || {
        fs::OpenOptions::new().write(true).open(&copy).is_ok()
    });
}

#[on(trusted, standard)]
fn the_first_process_cannot_be_inspected_before_it_executes_the_workload(runtime: &Runtime) {
    let bundle = Bundle::sh("echo up; exec sleep 3600").user(1000, 1000);
    let container = runtime.create(&bundle.set("/process/capabilities", json!({})));
    // The kernel gives these files to root while a process isn't dumpable.
    let owner = || {
        fs::metadata(format!("/proc/{}/environ", container.pid))
            .unwrap()
            .uid()
    };
    assert_eq!(owner(), 0);
    container.exec(["readlink", "/proc/1/exe"]).exits(1);
    container.call("start", &[]).ok();
    container.wait_for("up");
    wait_until("the workload can be inspected", || owner() == 1000);
}

#[on(trusted, standard)]
fn the_working_folder_cannot_be_one_of_the_runtimes_descriptors(runtime: &Runtime) {
    let canary = Canary::new(runtime);
    let open = format!("exec 3<{:?}", canary.0);
    let container = runtime.start(&Bundle::idle());
    for descriptor in 3..16 {
        let (cwd, flags) = (
            format!("/proc/self/fd/{descriptor}"),
            ["--preserve-fds", "1"],
        );
        let run = runtime.run_cmd(
            &Bundle::new(["/bin/pwd", "-P"]).set("/process/cwd", &*cwd),
            &flags,
        );
        let exec = container
            .cmd("exec", &["--preserve-fds=1", "--cwd", &cwd])
            .arg("/bin/true");
        for command in [run, exec] {
            let output = command.after(&open).run();
            assert_ne!(output.code, 0, "{output}");
        }
    }
}

#[on(trusted, standard)]
fn mounts_over_proc_are_limited_to_the_files_that_lxcfs_provides(runtime: &Runtime) {
    let over = |place: &str| {
        Bundle::new(["cat", place])
            .file("/fake", "fake", 0o644)
            .bind("rootfs/fake", place, &[])
    };
    assert_eq!(runtime.run(&over("/proc/meminfo")).ok(), "fake");
    for place in [
        "/proc/sys/kernel/hostname",
        "/proc/self/attr/exec",
        "/proc/version",
    ] {
        runtime.run(&over(place)).fails("/proc");
    }
    runtime
        .run(&over("/link").link("/link", "/proc/version"))
        .fails("/proc");
    runtime
        .run(&Bundle::sh("true").mount("tmpfs", "/proc", &[]))
        .fails("/proc");
}

#[on(trusted, standard)]
fn sysctls_are_written_to_the_real_proc_and_never_to_the_images(runtime: &Runtime) {
    let canary = Canary::new(runtime);
    let bundle = Bundle::idle()
        .without_mount("/proc")
        .link("/proc/sys/kernel/msgmax", "/data/file")
        .bind(&canary.0, "/data", &[])
        .set("/linux/sysctl", json!({"kernel.msgmax": "4321"}));
    let container = runtime.start(&bundle);
    let read = [
        "--ipc",
        "-t",
        &container.pid.to_string(),
        "cat",
        "/proc/sys/kernel/msgmax",
    ];
    let output = Cmd::new("nsenter").args(read).run();
    assert_eq!(output.ok(), "4321");
    canary.assert_untouched(&output);
}

#[on(trusted, standard)]
fn masking_uses_the_real_null_device_whatever_the_image_has_there(runtime: &Runtime) {
    let canary = Canary::new(runtime);
    let bundle = Bundle::sh("cat /masked; echo changed >/masked")
        .file("/masked", "canary", 0o666)
        .set("/linux/maskedPaths", json!(["/masked"]))
        .bind(canary.file(), "/dev/null", &[]);
    canary.assert_untouched(&runtime.run(&bundle));
}

#[on(trusted, standard)]
fn a_terminal_is_never_whatever_the_image_has_put_in_its_place(runtime: &Runtime) {
    let (canary, socket) = (Canary::new(runtime), ConsoleSocket::listen());
    for place in ["/dev/pts/ptmx", "/dev/pts/0"] {
        let bundle = Bundle::sh("echo changed; echo changed >/dev/console")
            .user(1000, 1000)
            .set("/process/terminal", true)
            .without_mount("/dev/pts")
            .bind(canary.file(), place, &[]);
        let output = runtime
            .run_cmd(&bundle, &["-d", "--console-socket", socket.path()])
            .run();
        canary.assert_untouched(output.exits(1));
    }
}

#[on(trusted, standard)]
fn a_read_only_mount_is_never_left_partly_writable_by_a_fallback(runtime: &Runtime) {
    let bundle = Bundle::probe("try write:/data/inner/new").volume("data", &["rro"]);
    let inner = host::Mount::tmpfs(bundle.path("data/inner"));
    let old_kernel = Cmd::new(programs::probe())
        .arg("without")
        .arg(libc::SYS_mount_setattr.to_string());
    let output = runtime.run_cmd(&bundle, &[]).under(old_kernel).run();
    assert!(host::entries(&inner.0).is_empty(), "{output}");
}

#[on(trusted, standard, runsc)]
fn a_symlink_in_the_image_leads_no_mount_or_file_out_of_it(runtime: &Runtime) {
    let canary = Canary::new(runtime);
    let climbing = format!("../../../../../../..{}", canary.0.display());
    for target in [canary.0.to_str().unwrap(), &climbing] {
        let bundle = || Bundle::sh("cat /out/file; touch /out/new");
        for bundle in [
            bundle()
                .link("/out", target)
                .mount("tmpfs", "/out/made", &[]),
            bundle()
                .link("/out", target)
                .mount("tmpfs", "/out", &["tmpcopyup"]),
            bundle()
                .link("/out", target)
                .bind("rootfs/etc/group", "/out/made", &[]),
            bundle()
                .link("/out", target)
                .set("/process/cwd", "/out/made"),
            bundle().link("/dev", target),
            bundle().link("/dev", target).without_mount("/dev"),
            bundle().link("/home", target),
        ] {
            canary.assert_untouched(&runtime.run(&bundle));
        }
    }
}

#[on(trusted, standard, runsc)]
fn the_images_passwd_is_read_only_inside_the_image(runtime: &Runtime) {
    let outside = runtime.path("passwd");
    host::write(&outside, "root:x:0:0::/canary:/bin/sh\n", 0o644);
    let bundle = Bundle::sh("echo $HOME; cat /etc/passwd").link("/etc/passwd", &outside);
    let output = runtime.run(&bundle);
    assert!(
        !output.stdout.is_empty() && !output.stdout.contains("canary"),
        "{output}"
    );
}

#[on(trusted, standard, runsc)]
fn proc_and_sysfs_go_only_on_real_folders(runtime: &Runtime) {
    for place in ["/proc", "/sys"] {
        let bundle = Bundle::sh("echo ran").link(place, "/tmp");
        assert_eq!(
            runtime
                .run(&bundle)
                .fails("must be mounted on ordinary directory")
                .stdout,
            ""
        );
    }
}

#[on(trusted, standard, runsc)]
fn an_id_cannot_leave_the_state_folder(runtime: &Runtime) {
    let (canary, bundle) = (Canary::new(runtime), Bundle::sh("true"));
    let beside = format!("../{}", canary.0.file_name().unwrap().display());
    for id in [
        &beside,
        canary.0.to_str().unwrap(),
        "..",
        ".",
        "",
        "a/b",
        "a b",
    ] {
        let run = runtime.cmd(["run", id]).in_folder(bundle.write("unused"));
        canary.assert_untouched(run.run().exits(1));
        canary.assert_untouched(&runtime.cmd(["delete", "--force", id]).run());
    }
}

#[on(trusted, standard, runsc)]
fn cgroup_paths_and_keys_cannot_leave_the_cgroup_tree(runtime: &Runtime) {
    let canary = Canary::new(runtime);
    let climbing = format!("../../../../../../..{}", canary.0.display());
    for path in [climbing.clone(), format!("/{climbing}")] {
        let bundle = Bundle::sh("true").set("/linux/cgroupsPath", format!("{path}/made"));
        canary.assert_untouched(runtime.run(&bundle).exits(1));
    }
    let key = format!("memory.max/{climbing}/file");
    let bundle = Bundle::sh("true").set("/linux/resources/unified", json!({key: "1"}));
    canary.assert_untouched(runtime.run(&bundle).exits(1));
}

#[on(trusted, standard, runsc)]
fn a_nul_in_a_string_is_an_error(runtime: &Runtime) {
    for field in [
        "/process/args/1",
        "/process/env/0",
        "/process/cwd",
        "/hostname",
        "/root/path",
        "/mounts/3/destination",
        "/mounts/3/source",
        "/mounts/3/options/0",
        "/linux/cgroupsPath",
    ] {
        let bundle = Bundle::new(["/bin/echo", "ran"]).set(field, "/tmp\0=/more");
        assert_eq!(
            runtime.run(&bundle).exits(1).fails("NUL").stdout,
            "",
            "{field}"
        );
    }
}
