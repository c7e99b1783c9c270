//! Logging in, with Docker's configuration.

use super::*;

/// Its first lines are `script`, and it knows the password for `host` alone.
fn helper(folder: &Path, host: &str, script: &str) {
    let answer = json!({"Username": USER, "Secret": PASSWORD});
    let text = format!(
        "#!/bin/sh\n{script}\nread -r host
         [ \"$1 $host\" = 'get {host}' ] && echo '{answer}' && exit
         echo credentials not found in native keychain; exit 1"
    );
    host::write(folder.join("docker-credential-test"), text, 0o755);
}

#[on(standard)]
fn a_password_goes_to_its_own_registry_and_not_found_is_not_not_allowed(runtime: &Runtime) {
    let internet = Internet::new();
    let registry = Registry::on_internet(&internet, Login::Password);
    push_note(&registry, "app:1", "");
    let (host, folder) = (registry.host(), runtime.path("docker"));
    let pull = |name| {
        internet
            .node(pull(runtime, &format!("{host}/{name}")))
            .run()
    };
    for config in [
        json!({}),
        logged_in(&host, "wrong"),
        logged_in("other.test:5000", PASSWORD),
    ] {
        configure(&folder, config);
        pull("app:1")
            .fails("does not allow it")
            .fails("permission denied")
            .fails("docker login");
    }
    configure(&folder, logged_in(&host, PASSWORD));
    pull("app:1").ok();
    pull("app:2").fails("does not have it");
    pull("absent:1").fails("does not have it");
    host::write(folder.join("config.json"), "{", 0o644);
    pull("app:1").fails("config.json");
}

#[on(standard)]
fn a_token_server_takes_nothing_or_a_password_or_an_identity_token(runtime: &Runtime) {
    let internet = Internet::new();
    let registry = Registry::on_internet(&internet, Login::Token);
    push_note(&registry, "public/app:1", "public");
    push_note(&registry, "app:1", "private");
    let host = registry.host();
    let pull = |name, config| {
        configure(&runtime.path("docker"), config);
        internet
            .node(pull(runtime, &format!("{host}/{name}")))
            .run()
    };
    let with_token = |token| json!({"auths": {&host: {"identitytoken": token}}});
    pull("public/app:1", json!({})).ok();
    pull("public/app:2", json!({})).fails("does not have it");
    for config in [json!({}), logged_in(&host, "wrong"), with_token("expired")] {
        pull("app:1", config).fails("does not allow it");
    }
    pull("app:1", logged_in(&host, PASSWORD)).ok();
    pull("app:1", with_token(IDENTITY_TOKEN)).ok();
}

#[on(standard)]
fn a_helper_gives_the_password_or_has_none_or_fails(runtime: &Runtime) {
    let registry = Registry::on_loopback(Login::Token);
    push_note(&registry, "app:1", "");
    push_note(&registry, "public/app:1", "");
    let (host, bin) = (registry.host(), runtime.path("bin"));
    let pull = |name| pull(runtime, &format!("{host}/{name}")).run();
    for config in [
        json!({"credHelpers": {&host: "test"}}),
        json!({"credsStore": "test"}),
    ] {
        configure(&runtime.path("docker"), config);
        helper(&bin, &host, "");
        pull("app:1").ok();
        helper(&bin, "other.test", "");
        pull("public/app:1").ok();
        pull("app:1").fails("does not allow it");
    }
    helper(&bin, &host, "read -r host; echo it is locked >&2; exit 1");
    pull("public/app:1").fails("docker-credential-test failed: it is locked");
    fs::remove_file(bin.join("docker-credential-test")).unwrap();
    pull("public/app:1").fails("credential helper can't be run");
}

#[on(standard)]
fn under_sudo_the_callers_configuration_counts_and_its_helper_is_not_root(runtime: &Runtime) {
    let (registry, user) = (
        Registry::on_loopback(Login::Password),
        User::without_manager(),
    );
    push_note(&registry, "app:1", "");
    let (id, home) = (user.id, user.home.display());
    let script = "echo $(/usr/bin/id -u) $(/usr/bin/id -G) >$HOME/ran";
    helper(&user.home, &registry.host(), script);
    configure(&user.home.join(".docker"), json!({"credsStore": "test"}));
    let passwd = runtime.path("passwd");
    host::write(&passwd, format!("ada:x:{id}:{id}::{home}:/bin/sh\n"), 0o644);
    let sudo = format!("PATH={home} SUDO_UID={id} SUDO_GID={id} HOME=/root");
    let sudo = Cmd::new("env")
        .args(["-u", "DOCKER_CONFIG"])
        .args(sudo.split(' '));
    let pull = runtime.cmd(["image", "pull", &format!("{}/app:1", registry.host())]);
    let pull = pull
        .under(sudo)
        .after(&format!("mount --bind {} /etc/passwd", passwd.display()));
    with_data(pull, &runtime.path("data")).run().ok();
    assert_eq!(
        host::read(user.home.join("ran")).trim(),
        format!("{id} {id}")
    );
}

#[on(standard)]
fn the_host_that_a_redirect_leads_to_gets_no_credential(runtime: &Runtime) {
    for (login, sent, fault, hops) in [
        (Login::Password, " Basic ", "redirect", 1),
        (Login::Password, " Basic ", "two-hops", 2),
        (Login::Token, " Bearer ", "two-hops", 2),
    ] {
        let internet = Internet::new();
        let registry = Registry::on_internet(&internet, login);
        push_note(&registry, "app:1", &format!("{sent}{fault}"));
        registry.fault(fault);
        configure(
            &runtime.path("docker"),
            logged_in(&registry.front(), PASSWORD),
        );
        let name = format!("{}/app:1", registry.front());
        internet.node(pull(runtime, &name)).run().ok();
        let log = registry.log();
        let to = |part| Vec::from_iter(log.lines().filter(move |it| it.contains(part)));
        let (own, other) = (to("/blobs/"), to(" other.test:"));
        assert!(
            own.len() >= 2 && own.iter().all(|it| it.contains(sent)),
            "{log}"
        );
        assert!(
            other.len() == hops * own.len() && other.iter().all(|it| it.ends_with(" - -")),
            "{log}"
        );
    }
}

#[on(standard)]
fn only_the_registry_names_the_token_server_and_that_must_speak_tls(runtime: &Runtime) {
    let internet = Internet::new();
    let registry = Registry::on_internet(&internet, Login::Token);
    push_note(&registry, "app:1", "");
    let host = registry.front();
    let pull = |fault| {
        registry.fault(fault);
        internet.node(pull(runtime, &format!("{host}/app:1"))).run()
    };
    let with_token = json!({"auths": {&host: {"identitytoken": IDENTITY_TOKEN}}});
    for config in [logged_in(&host, PASSWORD), with_token] {
        configure(&runtime.path("docker"), config);
        pull("moved").fails("does not allow it");
        let log = registry.log();
        let mut other = log.lines().filter(|it| it.contains(" other.test:"));
        assert!(
            other.all(|it| it.starts_with("GET ") && it.ends_with(" - -")),
            "{log}"
        );
        pull("realm http://example.com/token").fails("must have an https address");
        assert!(!internet.log().contains("/token"), "{}", internet.log());
        pull("").ok();
    }
}
