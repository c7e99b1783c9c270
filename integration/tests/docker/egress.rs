//! A profile's list under `docker run --runtime`.

use super::{Container, docker, run};
use crate::rig::{self, LISTED, Profile, SERVE};

crate::in_each_profile!(
    on_the_bridge_a_list_holds_and_a_port_is_published,
    on_a_network_of_its_own_a_listed_neighbour_is_found_by_name,
);

fn on_the_bridge_a_list_holds_and_a_port_is_published(profile: Profile) {
    let server = Container::idle_after(profile, "--network bridge -p 127.0.0.1::8080", SERVE);
    assert_eq!(server.exec(LISTED).ok(), "hello");
    rig::await_hello(&server.docker("port").arg("8080").ok());

    let (network, alias) = (rig::unique("network"), rig::unique("late"));
    docker("network create").arg(&network).ok();
    let options = format!("--network {network} --network-alias {alias}");
    let neighbour = Container::idle_after(rig::Handler::Trusted, &options, SERVE);
    let address = neighbour.inspect("{{range .NetworkSettings.Networks}}{{.IPAddress}}{{end}}");
    server.docker(&format!("network connect {network}")).ok();
    server
        .exec(&format!("wget -qO- {address}:8080"))
        .fails_with(&["refused"]);
    server
        .exec(&format!("nslookup {alias}.secret.test 127.0.0.11"))
        .exits(1);
    assert!(!rig::internet_log().contains(&alias));
}

fn on_a_network_of_its_own_a_listed_neighbour_is_found_by_name(profile: Profile) {
    let network = rig::unique("network");
    let number = network.rsplit('-').next().unwrap();
    docker(format!("network create --ipv6 --subnet fd08:{number}::/64"))
        .arg(&network)
        .ok();
    let options = format!("--network {network}");
    let aliases = "--network-alias web --network-alias unlisted";
    let _server = Container::idle_after(
        rig::Handler::Trusted,
        &format!("{options} {aliases}"),
        SERVE,
    );
    let script = format!(
        "{LISTED} && wget -qO- web:8080 && ! wget -qO- unlisted:8080 && ! nslookup {network}.secret.test >/dev/null
         wget -qO- 'http://[fd08:{number}::2]:8080' 2>&1 | grep -o refused"
    );
    assert_eq!(
        run(profile, &options).sh(script).ok(),
        "hello\nhello\nrefused"
    );
    assert!(!rig::internet_log().contains(&network));
}

/// Docker 20.10 has no annotations, so there a secret is the policy's.
#[test]
fn the_policys_secret_is_a_placeholder_in_the_container_and_in_an_exec() {
    let script = format!("export API_KEY=$LISTED_KEY; {}", rig::USES_SECRET);
    let options = format!(
        "--network bridge -e LISTED_KEY={0} -e URL=https://{0}@example.com {1}",
        rig::KEY,
        rig::with_curl("ro")
    );
    let container = Container::idle_after(Profile::Web, &options, &script);
    assert_eq!(
        container.await_log("ready").trim(),
        format!("{}\nready", rig::HAS_SECRET)
    );
    assert_eq!(container.exec(&script).ok(), rig::HAS_SECRET);
    container.docker("restart --time 0").ok();
    assert_eq!(container.exec(&script).ok(), rig::HAS_SECRET);
    assert!(!container.docker("diff").ok().contains("trust"));
}

#[test]
fn the_same_script_fails_where_egress_is_open() {
    let open = run(rig::Handler::Standard, "--network bridge")
        .sh(LISTED)
        .exits(1);
    assert_eq!(open.stdout, "hello\nhello");
}

#[test]
fn a_resolver_of_the_callers_is_refused_and_no_network_stays_none() {
    run(Profile::Web, "--network bridge --dns 203.0.113.20")
        .arg("true")
        .fails_with(&["refused", "203.0.113.20"]);
    run(Profile::Web, "")
        .words("wget -qO- example.com")
        .exits(1);
}
