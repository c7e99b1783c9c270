//! `put`, `get` and `ls`.

use std::os::unix::fs::{PermissionsExt, symlink};

use super::*;

#[on(standard, runsc, microvm)]
fn files_and_folders_go_in_and_come_back_whole(runtime: &Runtime) {
    let (sandbox, source, back) = (
        runtime.sandbox(""),
        folder(runtime, "source"),
        folder(runtime, "back"),
    );
    let bytes = Vec::from_iter((0..3_000_000u32).map(|it| (it % 251) as u8));
    host::write(source.join("deep/er/a b\n\u{e9}"), &bytes, 0o644);
    host::write(source.join("run"), "#!/bin/sh\necho ran", 0o755);
    fs::create_dir(source.join("empty")).unwrap();
    symlink("deep/er", source.join("link")).unwrap();

    sandbox.cmd("put", [text(&source), "/tmp"]).run().ok();
    assert_eq!(
        sandbox.sh("/tmp/source/run; test -O /tmp/source/run").ok(),
        "ran"
    );
    sandbox.cmd("get", ["/tmp/source", text(&back)]).run().ok();
    Cmd::new("diff")
        .args([
            "-r",
            "--no-dereference",
            text(&source),
            text(&back.join("source")),
        ])
        .run()
        .ok();
    assert_eq!(
        fs::metadata(back.join("source/run"))
            .unwrap()
            .permissions()
            .mode()
            & 0o777,
        0o755
    );

    sandbox
        .cmd("put", ["-", "/tmp/large"])
        .input(&*bytes)
        .run()
        .ok();
    sandbox.cmd("get", ["/tmp/large", text(&back)]).run().ok();
    assert!(fs::read(back.join("large")).unwrap() == bytes);
    sandbox
        .cmd("get", ["--file", "/tmp", "-"])
        .run()
        .fails("is a directory");

    sandbox
        .cmd("put", ["-", "new/file"])
        .input("piped")
        .run()
        .ok();
    assert_eq!(
        sandbox.cmd("get", ["/work/new/file", "-"]).run().ok(),
        "piped"
    );
    assert_eq!(
        sandbox.cmd("ls", ["new", "--format", "json"]).run().json(),
        json!([{"name": "file", "kind": "file", "size": 5}])
    );
    assert_eq!(
        sandbox
            .cmd("ls", ["/tmp/source/deep/er"])
            .run()
            .ok()
            .lines()
            .count(),
        2
    );
}

#[on(standard, runsc, microvm)]
fn they_have_only_the_workloads_rights(runtime: &Runtime) {
    let (shown, target) = (folder(runtime, "shown"), runtime.path("target"));
    host::write(shown.join("public"), "public", 0o644);
    host::write(shown.join("private"), "private", 0o600);
    let sandbox = runtime.sandbox(&format!("-v {}:/shown", text(&shown)));
    assert_eq!(
        sandbox.cmd("get", ["/shown/public", "-"]).run().ok(),
        "public"
    );
    sandbox
        .cmd("get", ["/shown/private", text(&target)])
        .run()
        .fails("permission denied");
    sandbox
        .cmd("put", ["-", "/shown/public"])
        .input("changed")
        .run()
        .fails("permission denied");
    sandbox.sh("mkfifo /tmp/fifo").ok();
    sandbox
        .cmd("get", ["/tmp/fifo", text(&target)])
        .run()
        .fails("neither a file nor a folder");
    sandbox
        .cmd("get", ["/absent", text(&target)])
        .run()
        .fails("no such file");
    assert!(!target.exists());
}

#[on(standard)]
fn links_in_a_workspace_lead_neither_put_nor_a_result_astray(runtime: &Runtime) {
    let (outside, work) = (folder(runtime, "outside"), folder(runtime, "work"));
    host::write(outside.join("canary"), "whole", 0o600);
    let sandbox = runtime.sandbox(&format!("--workspace {}", text(&work)));
    let here = |verb, args: &[&str]| sandbox.cmd(verb, args).in_folder(&work).run();
    sandbox
        .sh(&format!(
            "mkdir all; ln -s {0} all/folder; ln -s {0}/canary file; seq 3000000 >large",
            text(&outside)
        ))
        .ok();
    for path in ["file", "all/folder/canary", "all/folder/"] {
        here("put", &[path, "/tmp/"]).fails("link on its way");
        here("exec", &["--result", path, "--", "true"])
            .exits(125)
            .fails("link on its way");
    }
    here("put", &["all", "/tmp/"]).ok();
    sandbox
        .sh("test -L /tmp/all/folder && cat /tmp/all/folder/canary")
        .fails("No such file");

    here(
        "exec",
        &[
            "--result",
            "result",
            "--",
            "sh",
            "-c",
            "mv file result; exit 3",
        ],
    )
    .exits(3);
    assert_contains(&host::read(work.join("result")), "\"exit_status\":3");
    assert_eq!(host::read(outside.join("canary")), "whole");

    here("put", &["large", "/work/large"]).ok();
    sandbox.sh("seq 3000000 | cmp - large").ok();
}

#[on(standard)]
fn what_get_writes_stays_beneath_its_target(runtime: &Runtime) {
    let (sandbox, outside, target) = (
        runtime.sandbox(""),
        folder(runtime, "outside"),
        folder(runtime, "target"),
    );
    host::write(outside.join("canary"), "whole", 0o644);
    let get = |path: &str, to: &str| sandbox.cmd("get", [path, text(&target.join(to))]).run();
    // The first copy leaves links on the host, where the second has a folder and a file.
    sandbox
        .sh(&format!(
            "mkdir out; ln -s {0} out/folder; ln -s {0}/canary out/file",
            text(&outside)
        ))
        .ok();
    get("out", "").ok();
    assert!(target.join("out/folder/canary").exists());
    sandbox.sh("rm out/*; mkdir out/folder; echo broken | tee out/folder/canary >out/file; chmod 6777 out/file").ok();
    get("out/file", "out/file").fails("is a link");
    for (path, to) in [
        ("out/folder/.", "out/folder/"),
        ("out/folder/canary", "out/folder/"),
        ("out/file", "out/folder/canary"),
        ("out/folder", "out/folder/new"),
    ] {
        get(path, to).fails("link on its way");
    }
    get("out", "").ok();
    assert_eq!(host::read(target.join("out/folder/canary")), "broken");
    assert_eq!(
        fs::metadata(target.join("out/file"))
            .unwrap()
            .permissions()
            .mode()
            & 0o7777,
        0o777
    );
    assert_eq!(
        (
            &*host::read(outside.join("canary")),
            host::entries(&outside).len()
        ),
        ("whole", 1)
    );
}
