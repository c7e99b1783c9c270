//! On a kernel that enforces `policy.cil`.

use crate::support::*;

const PROCESS: &str = "u:r:container_t:s0:c1,c2";
const FILES: &str = "u:object_r:container_file_t:s0:c1,c2";

/// As an engine hands it over: on an overlay that has the label.
fn labelled(bundle: Bundle) -> (Bundle, host::Mount) {
    let [upper, work, merged] = ["upper", "work", "merged"].map(|name| {
        std::fs::create_dir(bundle.path(name)).unwrap();
        bundle.path(name).display().to_string()
    });
    let options = format!(
        "lowerdir={},upperdir={upper},workdir={work},context={FILES:?}",
        bundle.rootfs().display()
    );
    // The kernel checks the layer's own file too.
    Cmd::new("find")
        .arg(bundle.rootfs())
        .args("! -type l -exec chcon u:object_r:container_file_t:s0 {} +".split(' '))
        .run()
        .ok();
    // The usual mount drops the label on a machine with no /etc/selinux.
    Cmd::new("busybox")
        .args(["mount", "-t", "overlay", "-o", &options, "overlay", &merged])
        .run()
        .ok();
    let overlay = host::Mount(merged.clone().into());
    let bundle = bundle
        .set("/root/path", merged)
        .set("/process/selinuxLabel", PROCESS)
        .set("/linux/mountLabel", FILES);
    (
        bundle.set("/linux/maskedPaths", json!(["/sys/firmware"])),
        overlay,
    )
}

#[on(trusted, standard)]
fn a_workload_can_use_all_that_the_runtime_makes_for_it_and_nothing_unlabelled(runtime: &Runtime) {
    let script = "cat /proc/self/attr/current /etc/passwd /etc/group; ls /sys/firmware /dev/mqueue /dev/shm $HOME; touch /dev/mqueue/q";
    for keys in ["", "root_user = 'contain'"] {
        runtime.policy(&format!("[tiers.standard]\n{keys}"));
        let (bundle, _overlay) = labelled(Bundle::idle().volume("volume", &[]));
        let container = runtime.start(&bundle);
        assert_eq!(
            host::read(format!("/proc/{}/attr/current", container.pid)),
            format!("{PROCESS}\0")
        );
        assert_eq!(
            Cmd::new("stat")
                .args([
                    "-c",
                    "%C",
                    &format!("/proc/{}/root/bin/probe", container.pid)
                ])
                .run()
                .ok(),
            FILES
        );
        assert_contains(&container.exec(["sh", "-ec", script]).ok(), PROCESS);
        container.exec(["ls", "/volume"]).fails("Permission denied");
        let unlabelled = bundle
            .args(["ls", "/volume"])
            .unset("/process/selinuxLabel");
        drop(container);
        runtime.run(&unlabelled).ok();
    }
}

#[on(trusted)]
fn the_session_keyring_is_the_workloads(runtime: &Runtime) {
    // keyctl(KEYCTL_GET_KEYRING_ID, KEY_SPEC_SESSION_KEYRING)
    let (bundle, _overlay) = labelled(Bundle::probe(&format!(
        "syscall {} 0 -3 0",
        nix::libc::SYS_keyctl
    )));
    assert_eq!(runtime.run(&bundle).ok(), "ok");
}

#[on(standard)]
fn the_gateways_certificate_can_be_read(runtime: &Runtime) {
    let internet = Internet::new();
    internet.policy(
        runtime,
        "egress = ['example.com']\nsecrets = ['KEY@example.com']",
    );
    let (bundle, _overlay) = labelled(
        Bundle::sh("grep -c BEGIN $NODE_EXTRA_CA_CERTS").push("/process/env", "KEY=the-value"),
    );
    assert_eq!(runtime.run(&internet.connect(bundle)).ok(), "1");
}
