//! Whether an image is pulled, and which.

use super::*;

#[on(standard, runsc)]
fn a_missing_image_is_pulled_once_and_runs_with_its_settings(runtime: &Runtime) {
    let registry = Registry::on_loopback(Login::Open);
    let settings = json!({"Env": ["GREETING=hello"]});
    registry.push("team/app:latest", settings, &[shell_layer()]);
    let name = format!("{}/team/app", registry.front());
    let greet = |name: &str| {
        let start = stockade(runtime).args(["do", "--image", name]);
        start.args(["--", "sh", "-c", "echo $GREETING"]).run().ok()
    };
    assert_eq!(greet(&name), "hello");
    let log = registry.log();
    assert_eq!(greet(&format!("{name}:latest")), "hello");
    assert_eq!(registry.log(), log);
    assert_eq!((names(runtime), downloads(runtime)), (vec![name], vec![]));
    runtime.assert_nothing_left();
}

#[on(standard)]
fn the_option_says_when_the_registry_is_asked(runtime: &Runtime) {
    let registry = Registry::on_loopback(Login::Open);
    let name = format!("{}/app:1", registry.front());
    let read = |when| read_note(stockade(runtime), &name, &format!("--pull {when}")).run();
    push_note(&registry, "app:1", "old");
    read("never").exits(125).fails("no engine here has it");
    assert_eq!(registry.log(), "");
    assert_eq!(read("missing").ok(), "old");
    push_note(&registry, "app:1", "new");
    assert_eq!([read("never").ok(), read("missing").ok()], ["old"; 2]);
    assert_eq!([read("always").ok(), read("never").ok()], ["new"; 2]);
    drop(registry);
    read("always").exits(125).fails("Connection refused");
    assert_eq!(read("missing").ok(), "new");
}

#[on(standard)]
fn an_engines_image_comes_before_the_registrys(runtime: &Runtime) {
    let registry = Registry::on_loopback(Login::Open);
    push_note(&registry, "app:1", "pulled");
    let id = "a".repeat(64);
    let docker = format!("#!/bin/sh\n[ $1 = image ] && echo {id}");
    host::write(runtime.path("bin/docker"), docker, 0o755);
    let name = format!("{}/app:1", registry.front());
    let read = |options| read_note(stockade(runtime), &name, options).run();
    read("").fails(&format!("docker save {id} failed"));
    assert_eq!(registry.log(), "");
    assert_eq!(read("--pull always").ok(), "pulled");
}

#[on(standard)]
fn an_engine_that_fails_is_not_taken_to_lack_the_image(runtime: &Runtime) {
    let registry = Registry::on_loopback(Login::Open);
    let read = |tag: &str, script: &str| {
        push_note(&registry, &format!("app:{tag}"), "pulled");
        host::write(
            runtime.path("bin/docker"),
            format!("#!/bin/sh\n{script}"),
            0o755,
        );
        read_note(
            stockade(runtime),
            &format!("{}/app:{tag}", registry.front()),
            "",
        )
        .run()
    };
    let says = |words: &str| format!("echo '{words}' >&2; exit 1");
    for script in [&says("Error response from daemon: i/o error"), "kill -9 $$"] {
        read("1", script).exits(125).fails("--pull always");
    }
    assert_eq!(registry.log(), "");
    let absent = read(
        "1",
        &says("Error response from daemon: No such image: app:1"),
    );
    assert_eq!((&*absent.ok(), &*absent.stderr), ("pulled", ""));
    let unasked = read("2", &says("Cannot connect to the Docker daemon"));
    assert_eq!(unasked.ok(), "pulled");
    assert_contains(&unasked.stderr, "docker says: Cannot connect");
}

#[on(standard)]
fn a_layer_that_the_cache_has_is_not_fetched_again(runtime: &Runtime) {
    let registry = Registry::on_loopback(Login::Open);
    for note in ["one", "two"] {
        let image = push_note(&registry, &format!("{note}:1"), note);
        let name = format!("{}/{note}:1", registry.front());
        let printed = pull(runtime, &name).run().ok();
        assert_eq!(printed, image["config"]["digest"]);
        assert_eq!(pull(runtime, &name).run().ok(), printed);
        assert_eq!(read_note(stockade(runtime), &name, "").run().ok(), note);
        for layer in image["layers"].as_array().unwrap() {
            assert_eq!(ranges(&registry, layer), ["-"]);
        }
    }
}

#[on(standard)]
fn a_layer_that_recurs_is_fetched_once_and_applied_each_time(runtime: &Runtime) {
    let registry = Registry::on_loopback(Login::Open);
    let [same, other] = [b"same", b"else"].map(|it| layer(&[("note", it)]));
    let image = registry.push(
        "app:1",
        json!({}),
        &[shell_layer(), same.clone(), other, same],
    );
    let name = format!("{}/app:1", registry.front());
    assert_eq!(read_note(stockade(runtime), &name, "").run().ok(), "same");
    assert_eq!(ranges(&registry, &image["layers"][1]), ["-"]);
}

#[on(standard)]
fn an_index_gives_this_machines_image_and_a_digest_pins_it(runtime: &Runtime) {
    let registry = Registry::on_loopback(Login::Open);
    let own = if cfg!(target_arch = "x86_64") {
        "amd64"
    } else {
        "arm64"
    };
    let entry = |note, os, architecture, variant| {
        let mut entry = push_note(&registry, "app:part", note)["manifest"].take();
        entry["platform"] = json!({"os": os, "architecture": architecture, "variant": variant});
        entry
    };
    let entries = [
        entry("processor", "linux", "s390x", ""),
        entry("system", "windows", own, ""),
        entry("later", "linux", own, "v9"),
        entry("right", "linux", own, ""),
    ];
    let index = registry.push_index("app:all", json!(entries));
    registry.push_index("app:foreign", json!(entries[..2]));
    let read = |end: &str| {
        let name = format!("{}/app{end}", registry.host());
        read_note(stockade(runtime), &name, "").run()
    };
    assert_eq!(read(":all").ok(), "right");
    read(":foreign").fails(&format!("no image for linux/{own}"));
    let digest = index["manifest"]["digest"].as_str().unwrap();
    assert_eq!(read(&format!(":foreign@{digest}")).ok(), "right");
}

#[on(standard)]
fn the_policy_lists_the_only_registries(runtime: &Runtime) {
    let registry = Registry::on_loopback(Login::Open);
    push_note(&registry, "app:1", "listed");
    let (host, name) = (registry.front(), format!("{}/app:1", registry.front()));
    for others in [json!([]), json!(["example.com", registry.host()])] {
        runtime.policy(&format!("registries = {others}"));
        let refusal = format!("refused: the policy's `registries` does not list {host}");
        pull(runtime, &name).run().fails(&refusal);
        let read = read_note(stockade(runtime), &name, "");
        read.run().exits(125).fails(&refusal);
    }
    runtime.policy(&format!("registries = [{host:?}, 'https://example.com/']"));
    pull(runtime, &name).run().fails("which is not a registry");
    assert_eq!(registry.log(), "");
    runtime.policy(&format!("registries = [{host:?}]"));
    assert_eq!(read_note(stockade(runtime), &name, "").run().ok(), "listed");
}

#[on(standard)]
fn a_pull_never_takes_a_snapshots_name(runtime: &Runtime) {
    let registry = Registry::on_loopback(Login::Open);
    push_note(&registry, "app:1", "work");
    let name = format!("{}/app:1", registry.host());
    let digest = pull(runtime, &name).run().ok();
    let file = runtime.path(&format!("data/images/{}/image.json", &digest[7..]));
    let mut facts: Value = host::read(&file).parse().unwrap();
    facts["is_snapshot"] = true.into();
    fs::write(file, facts.to_string()).unwrap();
    push_note(&registry, "app:1", "other");
    pull(runtime, &name).run().fails("a snapshot has that name");
    assert_eq!(read_note(stockade(runtime), &name, "").run().ok(), "work");
}

#[on(standard)]
fn what_is_not_a_name_is_not_pulled(runtime: &Runtime) {
    runtime.policy("registries = []");
    pull(runtime, "./app").run().fails("it is a path");
    pull(runtime, "example.com/App").run().fails("lower-case");
    pull(runtime, &"a".repeat(64)).run().fails("an image's id");
    let read = read_note(stockade(runtime), &"a".repeat(64), "");
    read.run().fails("no engine here has it");
}

#[on(standard)]
fn removing_takes_a_name_and_with_the_last_one_the_image(runtime: &Runtime) {
    let registry = Registry::on_loopback(Login::Open);
    let [one, two] = ["app:1", "app:latest"].map(|name| {
        push_note(&registry, name, "same");
        let name = format!("{}/{name}", registry.host());
        pull(runtime, &name).run().ok();
        name
    });
    let remove = |names: &[&str]| {
        stockade(runtime)
            .args(["image", "remove"])
            .args(names)
            .run()
    };
    remove(&["absent", &one])
        .exits(1)
        .fails("there is no image \"absent\"");
    assert_eq!(names(runtime), [&*two]);
    remove(&[two.trim_end_matches(":latest")]).ok();
    assert_eq!(names(runtime), [""; 0]);
    assert_eq!(host::entries(&runtime.path("data/layers")).len(), 0);
}

#[on(standard)]
fn only_a_terminal_is_shown_the_progress(runtime: &Runtime) {
    let (registry, terminal) = (Registry::on_loopback(Login::Open), Terminal::open());
    push_note(&registry, "app:1", "");
    let name = format!("{}/app:1", registry.host());
    pull(runtime, &name).spawn_on(&terminal).wait().exits(0);
    terminal.screen.wait_for(&format!("Pulling {name}"));
    terminal.screen.wait_for("Unpacking layer 1 of 2");
    assert_eq!(pull(runtime, &name).run().exits(0).stderr, "");
}
