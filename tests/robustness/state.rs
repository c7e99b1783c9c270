//! A state folder that is damaged, full or read-only.

use std::fs;

use crate::support::*;

fn remount(runtime: &Runtime, options: &str) {
    let options = format!("remount,{options}");
    Cmd::new("mount")
        .args(["-o", &options])
        .arg(runtime.root())
        .run()
        .ok();
}

#[on(standard)]
fn one_corrupt_record_hides_no_other_container_and_can_be_deleted(runtime: &Runtime) {
    let (sound, damaged) = (
        runtime.start(&Bundle::idle()),
        runtime.start(&Bundle::idle()),
    );
    let file = runtime.root().join(&damaged.id).join("state.json");
    let record = fs::read(&file).unwrap();
    for junk in [&record[..record.len() / 2], b"", b"\0\xff\0", b"[]"] {
        fs::write(&file, junk).unwrap();
        let listed = runtime.cmd(["list", "--quiet"]).run();
        assert_eq!(listed.ok(), sound.id);
        assert_contains(&listed.stderr, file.to_str().unwrap());
        damaged
            .call("state", &[])
            .fails("state.json")
            .fails("damaged");
        damaged.exec(["true"]).fails("damaged");
    }
    damaged.call("delete", &[]).fails("damaged");
    let deleted = damaged.call("delete", &["--force"]);
    damaged.wait().exits(137);
    // Only the record knew where the cgroup is.
    assert_contains(&deleted.exits(0).stderr, "cgroup is unknown");
    for cgroup in host::cgroups_named(&damaged.id) {
        fs::remove_dir(cgroup).unwrap();
    }
}

#[on(standard)]
fn a_container_whose_pid_file_is_corrupt_can_be_deleted(runtime: &Runtime) {
    let container = runtime.start(&Bundle::idle());
    fs::write(runtime.root().join(&container.id).join("init.json"), "{").unwrap();
    container.call("state", &[]).fails("init.json is damaged");
    container.call("delete", &["--force"]).ok();
    container.wait().exits(137);
}

#[on(standard)]
fn an_update_that_cannot_be_stored_keeps_the_old_record(runtime: &Runtime) {
    let _state = host::Mount::tmpfs(runtime.root());
    remount(runtime, "size=256k");
    let container = runtime.start(&Bundle::idle());
    let filler = runtime.root().join("filler");
    fs::write(&filler, [0; 256 << 10]).unwrap_err();
    container
        .call("update", &["--pids-limit", "9"])
        .fails("no space left on device");
    assert_eq!(container.sh("echo alive").ok(), "alive");
}

#[on(standard, runsc, microvm)]
fn a_read_only_state_folder_is_a_clear_error(runtime: &Runtime) {
    let _state = host::Mount::tmpfs(runtime.root());
    remount(runtime, "ro");
    let output = runtime.run(&Bundle::sh("echo ran"));
    output
        .fails("read-only file system")
        .fails(runtime.root().to_str().unwrap());
    assert_eq!(output.stdout, "");
}

/// The folder grows a step at a time, so that each write in turn is the one that fails.
#[on(standard, runsc)]
fn a_full_state_folder_is_a_clear_error_and_nothing_is_left(runtime: &Runtime) {
    let bundle = Bundle::sh("echo ran");
    for (option, step) in [("size", 4096), ("nr_inodes", 1)] {
        let _state = host::Mount::tmpfs(runtime.root());
        let fits = |count: &usize| {
            remount(runtime, &format!("{option}={}", count * step));
            let output = runtime.run(&bundle);
            assert_eq!(host::entries(&runtime.root()).len(), 0);
            if output.code != 0 {
                assert_eq!(output.fails("no space left on device").stdout, "");
            }
            output.code == 0
        };
        assert!((1..100).find(fits).unwrap() > 1);
    }
}
