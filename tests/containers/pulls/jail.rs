//! What the process that talks to a registry has.

use std::os::unix::fs::MetadataExt;

use super::*;

#[track_caller]
fn assert_jailed(pid: u32, uid: u32) {
    let field = |name| host::status_field(pid, name).unwrap();
    assert!(
        field("Uid")
            .split_whitespace()
            .all(|it| it == uid.to_string())
    );
    for set in ["CapEff", "CapPrm", "CapBnd"] {
        assert_eq!(field(set), "0000000000000000");
    }
    assert_eq!([field("NoNewPrivs"), field("Seccomp")], ["1", "2"]);
    for kind in ["mnt", "pid", "ipc"] {
        assert_ne!(host::namespace(pid, kind), host::namespace("self", kind));
    }
    let find = Cmd::new("find").args([
        &format!("/proc/{pid}/root/"),
        "-type",
        "f",
        "-printf",
        "%P\\n",
    ]);
    let found = find.run().ok();
    let mut files = Vec::from_iter(found.lines().filter(|it| !it.starts_with("dev/")));
    files.sort();
    assert_eq!(
        files,
        [
            "etc/hosts",
            "etc/placeholder.pem",
            "etc/resolv.conf",
            "stockade-pull"
        ]
    );
    // A file in memory has no link.
    for descriptor in host::entries(format!("/proc/{pid}/fd").as_ref()) {
        let is_hosts = |it: fs::Metadata| it.is_dir() || it.is_file() && it.nlink() > 0;
        let target = fs::read_link(&descriptor).unwrap_or_default();
        assert!(
            !target.is_absolute() || !descriptor.metadata().is_ok_and(is_hosts),
            "{target:?}"
        );
    }
}

#[on(standard)]
fn it_has_no_rights_no_files_of_the_hosts_and_one_credential(runtime: &Runtime) {
    let registry = Registry::on_loopback(Login::Password);
    let image = registry.push("app:1", json!({}), &[noise(1)]);
    let mut config = logged_in(&registry.front(), PASSWORD);
    config["auths"]["other.test"] = json!({"username": "bob", "password": "unrelated"});
    configure(&runtime.path("docker"), config);
    let pulling = stalled(
        runtime,
        &registry,
        &format!("{}/app:1", registry.front()),
        &image,
    );
    let jailed = child_of(child_of(pulling.pid()));
    assert_jailed(jailed, 65533);
    let told = host::read(format!("/proc/{jailed}/fd/0"));
    assert!(told.contains(PASSWORD) && !told.contains("unrelated"));
    assert!(!host::read(format!("/proc/{jailed}/environ")).contains("DOCKER_CONFIG"));
}

#[test]
fn an_ordinary_user_pulls_with_their_own_configuration_and_the_same_jail() {
    let (internet, user) = (Internet::new(), User::without_manager());
    let registry = Registry::on_internet(&internet, Login::Token);
    let image = push_note(&registry, "app:1", "mine");
    let (host, name) = (registry.front(), format!("{}/app:1", registry.front()));
    configure(&user.home.join(".docker"), logged_in(&host, PASSWORD));
    let authority = user
        .home
        .join(format!(".config/docker/certs.d/{host}/ca.crt"));
    host::write(authority, host::read(internet.folder.join("ca.pem")), 0o644);
    let bare = Cmd::new(programs::stockade()).under(Cmd::new("env").args([
        "-u",
        "SSL_CERT_FILE",
        "PATH=/none",
    ]));
    let stockade = || internet.node(without_proxy(user.does(bare.clone())));

    registry.fault("stall");
    let pulling = stockade().args(["image", "pull", &name]).spawn();
    wait_until("the layer is asked for", || {
        !ranges(&registry, &image["layers"][0]).is_empty()
    });
    assert_jailed(child_of(child_of(pulling.pid())), user.id);
    drop(pulling);
    registry.fault("");
    stockade().args(["image", "pull", &name]).run().ok();
    let read = read_note(stockade(), &name, "--tier trusted --pull never");
    assert_eq!(read.run().ok(), "mine");
}

#[on(standard)]
fn without_the_program_the_error_says_what_to_install(runtime: &Runtime) {
    let alone = runtime.path("installed/stockade");
    fs::create_dir_all(runtime.path("installed")).unwrap();
    programs::copy_program(&programs::stockade(), &alone);
    let pull = pull(runtime, "localhost:1/app");
    pull.run().fails("stockade-pull, which does not exist");
}
