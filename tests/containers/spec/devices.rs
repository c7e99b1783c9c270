//! Default devices and `linux.devices`.

use crate::support::*;

#[on(trusted, standard, runsc, runc)]
fn the_default_devices_and_links_work(runtime: &Runtime) {
    let script = "set -e; cd /dev; echo >null; head -qc1 zero random urandom | wc -c
            ! echo 2>null >full; test -c tty -a -c ptmx; readlink fd; readlink stderr";
    assert_eq!(
        runtime.run(&Bundle::sh(script)).ok(),
        "3\n/proc/self/fd\n/proc/self/fd/2"
    );
}

#[on(trusted, runc)]
fn a_device_has_the_bundles_type_numbers_mode_and_owner(runtime: &Runtime) {
    let devices = json!([
        {"path": "/dev/char", "type": "c", "major": 1, "minor": 3, "fileMode": 0o640, "uid": 1, "gid": 2},
        {"path": "/dev/block", "type": "b", "major": 240, "minor": 300},
        {"path": "/dev/unbuffered", "type": "u", "major": 1, "minor": 5},
        {"path": "/dev/fifo", "type": "p", "fileMode": 0o600},
        {"path": "/dev/tty", "type": "c", "major": 5, "minor": 0, "fileMode": 0o660},
        {"path": "/elsewhere/null", "type": "c", "major": 1, "minor": 3},
    ]);
    let bundle = Bundle::sh("test -c /elsewhere/null && probe report devices");
    runtime
        .run(&bundle.set("/linux/devices", devices))
        .report()
        .has(&[
            ("dev.char", "c 1:3 640 1:2"),
            ("dev.block", "b 240:300 666 0:0"),
            ("dev.unbuffered", "c 1:5 666 0:0"),
            ("dev.fifo", "p 0:0 600 0:0"),
            ("dev.tty", "c 5:0 660 0:0"),
            ("dev.ptmx", "-> pts/ptmx"),
        ]);
}

/// Major 60 is for local use and has no driver, so ENXIO shows that the rules let it through.
#[on(trusted, runc)]
fn a_device_can_be_opened_only_as_the_rules_allow(runtime: &Runtime) {
    let device = json!({"path": "/dev/spare", "type": "c", "major": 60, "minor": 9});
    let bundle =
        Bundle::probe("try read:/dev/spare write:/dev/spare").push("/linux/devices", device);
    runtime
        .run(&bundle)
        .report()
        .has(&[("read:/dev/spare", "EPERM")]);
    let rule = json!({"allow": true, "type": "c", "major": 60, "minor": 9, "access": "r"});
    let report = runtime
        .run(&bundle.push("/linux/resources/devices", rule))
        .report();
    report.has(&[("read:/dev/spare", "ENXIO"), ("write:/dev/spare", "EPERM")]);
}

#[on(trusted, runc)]
fn without_a_mount_at_dev_the_devices_are_made_in_the_image_once(runtime: &Runtime) {
    let mut bundle = Bundle::sh("echo >/dev/null; readlink /dev/stdin");
    for place in ["/dev", "/dev/shm", "/dev/mqueue"] {
        bundle = bundle.without_mount(place);
    }
    for _ in 0..2 {
        assert_eq!(runtime.run(&bundle).ok(), "/proc/self/fd/0");
    }
}
