//! Options that hand a container the host. Each works in `trusted`.

use super::run;
use crate::rig::Handler;

crate::in_each_tier!(
    privileged_needs_the_trusted_tier,
    the_hosts_network_needs_the_trusted_tier,
    the_docker_socket_needs_the_trusted_tier,
);

/// `proof` succeeds where the options took effect, and `cause` is in Docker's error elsewhere.
fn needs_trusted(handler: Handler, options: &str, proof: &str, cause: &str) {
    let client = run(handler, options).sh(proof);
    if handler.confines() {
        let tier = handler.to_string().replace("stockade-", "refused: tier ");
        client.fails_with(&["Error response from daemon", &tier, cause]);
    } else {
        client.ok();
    }
}

fn privileged_needs_the_trusted_tier(handler: Handler) {
    needs_trusted(
        handler,
        "--privileged",
        "mount -t tmpfs tmpfs /tmp",
        "privileged",
    );
}

fn the_hosts_network_needs_the_trusted_tier(handler: Handler) {
    needs_trusted(
        handler,
        "--network host",
        "ip link show docker0",
        "network namespace",
    );
}

fn the_docker_socket_needs_the_trusted_tier(handler: Handler) {
    let options = "-v /var/run/docker.sock:/engine";
    needs_trusted(handler, options, "test -S /engine", "docker.sock");
}
