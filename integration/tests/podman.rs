//! Stockade under podman, which calls it through conmon.

pub mod rig;

use rig::{BIN, BUSYBOX, Cmd, Handler, IDLE, LISTED, Profile};

in_each_tier!(
    run_passes_stdin_and_status,
    a_detached_container_can_be_entered_and_stopped
);

in_each_profile!(on_the_bridge_a_list_holds);

fn podman(handler: impl std::fmt::Display, words: impl AsRef<str>) -> Cmd {
    rig::start("podman", "");
    Cmd::new(format!("podman --runtime {BIN}/{handler}")).words(words)
}

fn run_passes_stdin_and_status(handler: Handler) {
    let client = podman(handler, format!("run --rm -i {BUSYBOX} sh"));
    let outcome = client
        .input(format!("{}; exit 3\n", Handler::PROBE))
        .exits(3);
    handler.assert_applied(&outcome.stdout);
}

fn a_detached_container_can_be_entered_and_stopped(handler: Handler) {
    let id = podman(handler, format!("run --detach {BUSYBOX}"))
        .sh(IDLE)
        .ok();
    let on_it = |command: &str| podman(handler, command).arg(&id);
    rig::await_text("ready", || on_it("logs").ok());
    handler.assert_applied(&on_it("exec").sh(Handler::PROBE).ok());
    on_it("exec -t").sh("test -t 1 && exit 5").exits(5);
    on_it("stop --time 120").ok();
    assert_eq!(on_it("inspect --format {{.State.ExitCode}}").ok(), "7");
    on_it("rm").ok();
}

fn on_the_bridge_a_list_holds(profile: Profile) {
    let client = podman(profile, format!("run --rm --network bridge {BUSYBOX}"));
    assert_eq!(client.sh(LISTED).ok(), "hello");
}

/// This is an ordinary user's network under podman 4. Its helper for ports is in the namespace before the container.
#[test]
fn a_port_is_published_through_slirp4netns() {
    let serve = "echo page >/tmp/index.html; exec httpd -f -p 8080 -h /tmp";
    let run = format!("run --detach --network slirp4netns -p 127.0.0.1:18086:8080 {BUSYBOX}");
    let id = podman("stockade-standard", run).sh(serve).ok();
    let fetch = "busybox wget -qO- 127.0.0.1:18086 || true";
    rig::await_text("page", || Cmd::new("sh -c").arg(fetch).ok());
    podman("stockade-standard", "rm --force --time 0")
        .arg(&id)
        .ok();
}

#[test]
fn a_contained_root_owns_its_image_and_its_volume_and_listens_on_port_80() {
    for profile in rig::Contained::ALL {
        let client = podman(
            profile,
            format!(
                "run --rm --network bridge -v {}:/data {BUSYBOX}",
                rig::unique("volume")
            ),
        );
        assert_eq!(
            client
                .sh(format!(
                    "chown 70 /data && httpd -p 80 && {}",
                    rig::Contained::PROBE
                ))
                .ok(),
            "0 0 70"
        );
    }
}

#[test]
fn a_sandbox_takes_an_image_of_the_engines_by_its_name() {
    rig::start("podman", "");
    rig::assert_a_sandbox_takes_the_engines_image();
}
