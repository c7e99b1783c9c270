//! The microVM under KVM. The test VM's emulated processor can virtualise, so a boot takes minutes.

use crate::support::*;

#[on(microvm)]
fn a_guest_runs_with_an_exec_a_volume_and_an_egress_list(runtime: &Runtime) {
    let internet = Internet::new();
    let fetch = Cmd::new("busybox").args(["wget", "-qO-", "203.0.113.20"]);
    assert_eq!(internet.network.inside(fetch).run().ok(), "hello");
    let machine = format!(
        "image = {:?}\nboot_timeout = '{}s'",
        programs::guest_image(),
        patience().as_secs()
    );
    internet.policy(
        runtime,
        &format!("egress = ['example.com']\nmemory_default = '128M'\n[microvm]\n{machine}"),
    );
    let script = "cat /sys/devices/system/clocksource/*/available_clocksource >/volume/clocks; echo up; read line; exit 7";
    let bundle = internet.connect(Bundle::sh(script).volume("volume", &[]));
    let container = runtime.start(&bundle);
    container.wait_for("up");
    assert_contains(&host::read(bundle.path("volume/clocks")), "kvm-clock");
    assert_eq!(
        container.sh("id -u; wget -qO- example.com").ok(),
        "65532\nhello"
    );
    container.sh("wget -qO- 203.0.113.20").exits(1);
    container.io.send("\n");
    container.wait().exits(7);
    drop(container);
    assert_contains(
        &host::read(runtime.path("audit.jsonl")),
        r#""destination":"203.0.113.20:80","protocol":"tcp","allowed":false"#,
    );
}
