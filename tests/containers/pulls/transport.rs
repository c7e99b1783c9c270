//! TLS and proxies.

use super::*;

#[on(standard)]
fn a_certificate_is_trusted_by_the_node_or_by_dockers_folder_for_that_registry(runtime: &Runtime) {
    let internet = Internet::new();
    let registry = Registry::on_internet(&internet, Login::Open);
    push_note(&registry, "app:1", "secure");
    let name = format!("{}/app:1", registry.host());
    let trusting_for = |host: &str| {
        let (authority, folder) = (
            internet.folder.join("ca.pem"),
            format!("/etc/docker/certs.d/{host}"),
        );
        let script = format!(
            "unset SSL_CERT_FILE; mkdir -p /etc/docker; mount -t tmpfs tmpfs /etc/docker
             install -D {} {folder}/ca.crt",
            authority.display()
        );
        internet.node(pull(runtime, &name).after(&script)).run()
    };
    trusting_for("other.test:5000").fails("invalid peer certificate");
    trusting_for(&registry.host()).ok();
    let by_address = internet.node(pull(runtime, "203.0.113.10:5000/app:1"));
    by_address.run().fails("invalid peer certificate");
    let read = read_note(stockade(runtime), &name, "--pull always");
    assert_eq!(internet.node(read).run().ok(), "secure");
}

#[on(standard)]
fn only_loopback_is_spoken_to_in_plain_http(runtime: &Runtime) {
    let internet = Internet::new();
    let plain = internet.node(pull(runtime, "example.com:80/app"));
    plain.run().fails("ask example.com:80");
    assert!(!internet.log().contains("/v2/"), "{}", internet.log());
    let unknown = internet.node(pull(runtime, "absent.test/app"));
    unknown.run().fails("failed to lookup address");

    let registry = Registry::on_loopback(Login::Open);
    push_note(&registry, "app:1", "");
    let pull = pull(runtime, &format!("{}/app:1", registry.host()));
    pull.env("SSL_CERT_FILE", "/dev/null")
        .env("SSL_CERT_DIR", runtime.path("none"))
        .run()
        .ok();
}

#[on(standard)]
fn a_proxy_is_used_for_all_but_loopback_and_the_hosts_that_are_exempt(runtime: &Runtime) {
    let internet = Internet::new();
    let (remote, local) = (
        Registry::on_internet(&internet, Login::Open),
        Registry::on_loopback(Login::Open),
    );
    let through = |registry: &Registry| {
        push_note(registry, "app:1", "");
        let pull = pull(runtime, &format!("{}/app:1", registry.host()));
        pull.env("https_proxy", registry.proxy())
            .env("HTTP_PROXY", registry.proxy())
    };
    through(&local).run().ok();
    internet
        .node(through(&remote).env("NO_PROXY", "other.test,.example.com"))
        .run()
        .ok();
    assert_eq!(local.log() + &remote.log(), "");
    internet.node(through(&remote)).run().ok();
    assert_contains(&remote.log(), &format!("CONNECT {}", remote.host()));
}
