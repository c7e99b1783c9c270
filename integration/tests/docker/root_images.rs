//! Images that start as root, unchanged: contained they work, and under plain `standard` `why` says what to set.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::{MetadataExt, chown};
use std::sync::Once;

use crate::docker::{Container, docker};
use crate::rig::{self, Cmd, Contained, Handler, NOTES, SERVICES};

crate::when_contained!(
    nginx_serves_on_port_80_with_workers_of_another_user,
    postgres_keeps_its_rows_in_a_named_volume_and_in_an_owned_folder,
    redis_saves_and_loads_after_a_restart,
    apt_installs_a_package_that_adds_a_user,
    an_mcp_server_writes_beside_its_code,
);

fn run(handler: impl std::fmt::Display, options: &str) -> Cmd {
    static LOADED: Once = Once::new();
    LOADED.call_once(|| {
        docker("load --input").arg(rig::image("services")).ok();
        Cmd::new(concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/tests/internet/publish /run/internet"
        ))
        .ok();
    });
    let network = if options.contains("--network") {
        ""
    } else {
        "--network none"
    };
    docker(format!(
        "run --runtime {handler} {network} {options} {SERVICES}"
    ))
}

fn serve(handler: impl std::fmt::Display, options: &str, program: &str) -> Container {
    let container = Container {
        name: rig::unique("container"),
    };
    run(
        handler,
        &format!("--detach --name {} {options}", container.name),
    )
    .arg(program)
    .ok();
    container
}

fn nginx_serves_on_port_80_with_workers_of_another_user(profile: Contained) {
    let nginx = serve(profile, "--network bridge -p 127.0.0.1::80", "./nginx");
    rig::await_hello(&nginx.docker("port").arg("80").ok());
    nginx.await_log("GET / HTTP/1.0");
    assert_eq!(nginx.exec(rig::USERS).ok(), "0 104");
}

fn postgres_keeps_its_rows_in_a_named_volume_and_in_an_owned_folder(profile: Contained) {
    let folder = rig::unique("/tmp/owned/data");
    fs::create_dir_all(&folder).unwrap();
    ["/tmp/owned", &folder]
        .iter()
        .for_each(|it| chown(it, Some(1234), Some(1234)).unwrap());
    for (handler, volume) in [
        (profile.to_string(), rig::unique("volume")),
        (profile.as_owner(), folder.clone()),
    ] {
        let ask = |sql: &str| {
            let postgres = serve(&handler, &format!("-v {volume}:/data"), "./postgres");
            postgres.await_log("ready to accept connections");
            let answer = postgres.exec(&rig::psql(sql)).ok();
            postgres.docker("stop --time 60").ok();
            answer
        };
        ask("create table kept as select 42");
        assert_eq!(ask("table kept"), "42");
    }
    assert_eq!(
        fs::metadata(format!("{folder}/PG_VERSION")).unwrap().uid(),
        0x7ffd_0000 + 102
    );
}

fn redis_saves_and_loads_after_a_restart(profile: Contained) {
    let redis = serve(profile, "", "./redis");
    redis.await_log("Ready to accept");
    assert_eq!(
        redis.exec("redis-cli set key kept && redis-cli save").ok(),
        "OK\nOK"
    );
    redis.docker("restart").ok();
    redis.await_log("DB loaded from disk");
    rig::await_text("kept", || redis.exec("redis-cli get key").run().stdout);
}

fn apt_installs_a_package_that_adds_a_user(profile: Contained) {
    let container = Container {
        name: rig::unique("container"),
    };
    let name = &container.name;
    let made = run(profile, &format!("--network bridge --name {name}"))
        .sh(rig::APT)
        .ok();
    assert!(made.ends_with("greeter"), "{made}");

    // The engine sees the owners that the container saw.
    let copy = Cmd::new("sh -c")
        .arg(format!(
            "docker cp {name}:/home - | tar -tv --numeric-owner | grep greeter/$"
        ))
        .ok();
    assert!(copy.contains(" 999/999 "), "{copy}");
    container.docker("commit").arg(name).ok();
    let seen = docker(format!(
        "run --rm --network none --runtime {} {name} stat -c %U /home/greeter /etc/passwd",
        Handler::Trusted
    ));
    assert_eq!(seen.ok(), "greeter\nroot");
}

fn an_mcp_server_writes_beside_its_code(profile: Contained) {
    let mut server = run(profile, "--rm -i").words("node notes.js").spawn();
    server
        .stdin
        .take()
        .unwrap()
        .write_all(NOTES.as_bytes())
        .unwrap();
    let mut replies = String::new();
    server
        .stdout
        .take()
        .unwrap()
        .read_to_string(&mut replies)
        .unwrap();
    assert!(
        server.wait().unwrap().success() && replies.contains("kept a note"),
        "{replies}"
    );
}

#[test]
fn under_plain_standard_each_fails_and_why_names_the_fix() {
    for script in [
        "./nginx",
        "./postgres",
        "./redis",
        "node notes.js",
        rig::APT,
    ] {
        let name = rig::unique("container");
        assert_ne!(
            run(Handler::Standard, &format!("--rm --name {name}"))
                .sh(script)
                .run()
                .code,
            0,
            "{script}"
        );
        let answer = Cmd::new("stockade why").arg(name).ok();
        assert!(
            answer.contains("root was taken away")
                && answer.contains("root_user = \"contain\" under [tiers.standard]"),
            "{answer}"
        );
    }
}

#[test]
fn why_names_an_oom_kill_a_lifetime_a_denied_host_and_the_refusal_that_docker_points_to() {
    let cases = [
        (
            "stockade-standard",
            "--memory 16m",
            "dd if=/dev/zero of=/dev/null bs=100M count=1",
            "memory limit of 16 MiB",
        ),
        (
            "stockade-brief",
            "",
            "sleep 100",
            "Raise max_lifetime under [profiles.brief]",
        ),
        (
            "stockade-web",
            "--network bridge",
            "wget other.test",
            "other.test was denied",
        ),
    ];
    for (handler, options, script, cause) in cases {
        let name = rig::unique("container");
        assert_ne!(
            crate::docker::run(handler, &format!("--name {name} {options}"))
                .sh(script)
                .run()
                .code,
            0
        );
        rig::await_text(cause, || Cmd::new("stockade why").arg(&name).ok());
    }
    let refusal = crate::docker::run(Handler::Standard, "--network host")
        .arg("true")
        .run()
        .stderr;
    let (_, id) = refusal.split_once("run: stockade why ").expect(&refusal);
    assert!(
        Cmd::new("stockade why")
            .arg(&id[..12])
            .ok()
            .contains("host's network namespace")
    );
}
