//! What keeps a VM from booting. None of it may run the workload some other way.

use std::fs;
use std::path::Path;

use crate::support::*;

fn use_image(runtime: &Runtime, image: &Path, accelerator: &str) {
    runtime.policy(&format!(
        "[microvm]\nimage = {image:?}\naccelerator = {accelerator:?}"
    ));
}

fn leaves_a_mark() -> Bundle {
    Bundle::sh("touch /tmp/ran")
}

#[on(microvm)]
fn a_boot_that_outlasts_the_policys_limit_fails_and_names_the_key(runtime: &Runtime) {
    runtime.policy(&format!(
        "{}\nboot_timeout = '10ms'",
        host::read(runtime.path("policy.toml"))
    ));
    let bundle = leaves_a_mark();
    runtime
        .run(&bundle)
        .fails("longer than 10ms. Raise boot_timeout");
    assert!(!bundle.in_image("/tmp/ran").exists());
}

/// Where the processor does virtualise, it is made to look as if it did not.
#[on(microvm)]
fn kvm_is_refused_without_hardware_virtualisation(runtime: &Runtime) {
    use_image(runtime, &programs::guest_image(), "kvm");
    let cpuinfo = runtime.path("cpuinfo");
    host::write(
        &cpuinfo,
        host::read("/proc/cpuinfo")
            .replace(" vmx", "")
            .replace(" svm", ""),
        0o444,
    );
    let cover = format!(
        "mount --bind {} /proc/cpuinfo && exec \"$@\"",
        cpuinfo.display()
    );
    let bundle = leaves_a_mark();
    let command = runtime
        .run_cmd(&bundle, &[])
        .under(Cmd::new("unshare").args(["--mount", "sh", "-c", &cover, "sh"]));
    command.run().refused("untrusted", "neither vmx nor svm");
    assert!(!bundle.in_image("/tmp/ran").exists());
}

#[on(microvm)]
fn a_missing_newer_or_broken_image_is_named(runtime: &Runtime) {
    let (image, bundle) = (runtime.path("image"), leaves_a_mark());
    use_image(runtime, &image, "tcg");
    runtime
        .run(&bundle)
        .refused("untrusted", "vmlinux: no such file")
        .fails("make guest-image");

    for name in ["vmlinux", "initramfs"] {
        host::write(image.join(name), [0; 4096], 0o644);
    }
    host::write(image.join("manifest.json"), r#"{"version": 2}"#, 0o644);
    runtime.run(&bundle).refused("untrusted", "has version 2");

    fs::copy(
        programs::guest_image().join("manifest.json"),
        image.join("manifest.json"),
    )
    .unwrap();
    runtime
        .run(&bundle)
        .fails("ended before its init had started")
        .fails("qemu");

    host::set_mode(image.join("vmlinux"), 0o666);
    runtime
        .run(&bundle)
        .refused("untrusted", "can be written by anyone");
    assert!(!bundle.in_image("/tmp/ran").exists());
}

#[on(microvm)]
fn a_user_namespace_is_refused_rather_than_left_out(runtime: &Runtime) {
    runtime
        .run(&leaves_a_mark().user_namespace(100_000))
        .refused("untrusted", "a user namespace");
}

#[on(microvm)]
fn a_native_containers_network_is_not_taken_from_it(runtime: &Runtime) {
    let native = runtime.launch(
        runtime.called("stockade-standard").arg("create"),
        &Bundle::idle(),
    );
    let joiner = leaves_a_mark().join("network", native.namespace("net"));
    runtime
        .run(&joiner)
        .refused("untrusted", "would take all the traffic");
}

#[on(microvm)]
fn the_guests_init_does_nothing_on_a_host(_: &Runtime) {
    Cmd::new(programs::stockade())
        .arg("guest-init")
        .run()
        .fails("can't be run by hand");
}
