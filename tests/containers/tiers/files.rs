//! What a tier changes about the filesystem.

use super::{Batch, control};
use crate::support::{host::Mount, *};

#[on(standard, runsc, microvm)]
fn the_service_account_token_is_removed_unless_the_policy_keeps_it(runtime: &Runtime) {
    let batch = Batch::on(runtime);
    for run in ["/var/run", "/run"] {
        let place = format!("{run}/secrets/kubernetes.io/serviceaccount");
        let bundle = Bundle::new(["cat", &format!("{place}/token")]);
        host::write(bundle.path("secrets/token"), "canary", 0o644);
        let bundle = bundle.bind("secrets", &place, &["ro"]);
        assert_eq!(control(&bundle).ok(), "canary");
        runtime.policy("");
        batch.run(&bundle).fails("No such file");
        runtime.tier_policy("service_account_token = 'keep'");
        assert_eq!(batch.run(&bundle).ok(), "canary");
    }
}

#[on(standard, runsc, microvm)]
fn the_policy_can_make_the_root_read_only_with_scratch_folders(runtime: &Runtime) {
    let script = "probe try write:/open write:/run/new write:/var/tmp/new; \
                      cp /bin/busybox /tmp/echo && /tmp/echo ran=yes";
    let bundle = || {
        Bundle::sh(script)
            .file("/open", "", 0o666)
            .volume("var/tmp", &[])
    };
    let batch = Batch::on(runtime);
    batch.run(&bundle()).report().has(&[("write:/open", "ok")]);

    let bundle = bundle();
    runtime.tier_policy("read_only_root = true");
    let report = batch.run(&bundle).report();
    report.has(&[
        ("write:/open", "EROFS"),
        ("write:/run/new", "ok"),
        ("ran", "yes"),
    ]);
    assert!(!bundle.in_image("tmp/echo").exists());
    assert!(
        bundle.path("var/tmp/new").exists(),
        "the bundle's own mount must win"
    );
}

#[on(standard, runsc, microvm)]
fn a_read_only_volume_is_read_only_all_the_way_down(runtime: &Runtime) {
    let bundle = Bundle::probe("try write:/data/inner/new").volume("data", &["ro"]);
    let _inner = Mount::tmpfs(bundle.path("data/inner"));
    assert_eq!(runtime.run(&bundle).ok(), "write:/data/inner/new=EROFS");
    assert_eq!(control(&bundle).ok(), "write:/data/inner/new=ok");
}

#[on(standard, runsc, microvm)]
fn the_kernels_settings_are_read_only_even_to_a_root_that_is_kept(runtime: &Runtime) {
    // Opened, not written. The setting is one of the container's own network namespace.
    let setting = "write:/proc/sys/net/ipv4/tcp_sack";
    let bundle = Bundle::probe(&format!("try {setting}"));
    control(&bundle).report().has(&[(setting, "ok")]);
    runtime
        .tier_policy("root_user = 'keep'")
        .run(&bundle)
        .report()
        .has(&[(setting, "EROFS")]);
}

#[on(standard, runsc, microvm)]
fn the_usual_kernel_files_are_masked(runtime: &Runtime) {
    let bundle = Bundle::sh("cat /proc/interrupts /proc/timer_list; ls /sys/firmware");
    assert_ne!(control(&bundle).ok(), "");
    assert_eq!(
        runtime.tier_policy("root_user = 'keep'").run(&bundle).ok(),
        ""
    );
}
