//! Docker's default bridge and its user-defined networks.

use super::{Container, docker, run};
use crate::rig::{self, Handler, SERVE};

crate::in_each_tier!(
    a_container_serves_and_connects_over_the_bridge,
    names_resolve_on_a_user_defined_network,
);

fn a_container_serves_and_connects_over_the_bridge(handler: Handler) {
    let server = Container::idle_after(handler, "--network bridge -p 127.0.0.1::8080", SERVE);
    let address = server.inspect("{{.NetworkSettings.Networks.bridge.IPAddress}}:8080");
    rig::await_hello(&address);
    rig::await_hello(&server.docker("port").arg("8080").ok());
    let client = run(handler, "--network bridge").words("wget -qO-");
    assert_eq!(client.arg(format!("http://{address}")).ok(), "hello");
}

fn names_resolve_on_a_user_defined_network(handler: Handler) {
    let network = rig::unique("network");
    docker("network create").arg(&network).ok();
    let options = format!("--network {network}");
    let _server = Container::idle_after(handler, &format!("{options} --network-alias web"), SERVE);
    assert_eq!(
        run(handler, &options)
            .words("wget -qO- http://web:8080")
            .ok(),
        "hello"
    );
}

#[test]
fn a_microvm_serves_and_connects_over_the_bridge() {
    a_container_serves_and_connects_over_the_bridge(Handler::Microvm);
}
