//! Volumes and `docker cp`.

use std::fs;

use super::{Container, docker, run};
use crate::rig::{self, Handler};

crate::in_each_tier!(
    a_bind_is_shared_with_the_host_and_can_be_read_only,
    a_named_volume_outlives_its_container,
    cp_moves_files_in_and_out_of_a_running_container,
);

fn a_bind_is_shared_with_the_host_and_can_be_read_only(handler: Handler) {
    let folder = rig::shared_folder();
    fs::write(format!("{folder}/in"), "text").unwrap();
    let options = format!("-v {folder}:/rw -v {folder}:/ro:ro");
    let client = run(handler, &options).sh("cp /ro/in /rw/out && touch /ro/new");
    client.fails_with(&["Read-only file system"]);
    assert_eq!(fs::read_to_string(format!("{folder}/out")).unwrap(), "text");
}

fn a_named_volume_outlives_its_container(handler: Handler) {
    // A new volume takes the mode of the image's folder, and anyone can write to /tmp.
    let options = format!("-v {}:/tmp", rig::unique("volume"));
    run(handler, &options).sh("echo kept >/tmp/file").ok();
    assert_eq!(run(handler, &options).words("cat /tmp/file").ok(), "kept");
}

fn cp_moves_files_in_and_out_of_a_running_container(handler: Handler) {
    let container = Container::idle_after(handler, "", "echo made >/tmp/out");
    let (name, folder) = (&container.name, rig::shared_folder());
    docker(format!("cp {name}:/tmp/out {folder}/copy")).ok();
    docker(format!("cp {folder}/copy {name}:/etc/in")).ok();
    assert_eq!(container.exec("cat /etc/in").ok(), "made");
}

#[test]
fn a_contained_root_owns_its_image_and_its_volume_on_each_backend() {
    for profile in rig::Contained::ALL {
        let options = format!("-v {}:/data", rig::unique("volume"));
        let script = format!(
            "chown 70 /data && echo a >>/etc/hosts && {}",
            rig::Contained::PROBE
        );
        let container = Container::idle_after(profile, &options, &script);
        assert_eq!(container.docker("logs").ok(), "0 0 70\nready");
        docker(format!("cp /etc/resolv.conf {}:/etc/in", container.name)).ok();
        assert_eq!(
            container.exec("echo $(stat -c %u /etc/in /data)").ok(),
            "0 70"
        );
    }
}

#[test]
fn a_sandbox_takes_an_image_of_the_engines_by_its_name() {
    crate::rig::start("docker", crate::RELEASE);
    crate::rig::assert_a_sandbox_takes_the_engines_image();
}

#[test]
fn docker_loads_and_runs_a_saved_snapshot() {
    crate::rig::start("docker", crate::RELEASE);
    let stockade = |line: &str| rig::Cmd::new(format!("{}/stockade {line}", rig::BIN));
    stockade(&format!(
        "sandbox create saved --user root --image {}",
        rig::BUSYBOX
    ))
    .ok();
    stockade("sandbox exec saved --")
        .sh("echo prepared >/file; rm /bin/sleep")
        .ok();
    for line in [
        "sandbox snapshot saved saved:1",
        "sandbox delete saved",
        "image save saved:1 /tmp/saved.tar",
        "image remove saved:1",
    ] {
        stockade(line).ok();
    }
    docker("load --input /tmp/saved.tar").ok();
    assert_eq!(
        docker("run --rm --network=none saved:1")
            .sh("test ! -e /bin/sleep && cat /file")
            .ok(),
        "prepared"
    );
}
