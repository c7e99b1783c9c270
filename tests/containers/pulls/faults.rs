//! Registries that misbehave, pulls that are killed, and full disks.

use super::*;

/// What a stalled pull of three layers has among the downloads.
const LAYERS_AND_LOCK: usize = 4;

fn with_image(layers: &[Vec<u8>]) -> (Registry, String, Value) {
    let registry = Registry::on_loopback(Login::Open);
    let rest = [shell_layer(), layer(&[("note", b"whole")])];
    let image = registry.push("app:1", json!({}), &[layers, &rest].concat());
    let name = format!("{}/app:1", registry.front());
    (registry, name, image)
}

fn second_half(layer: &Value) -> String {
    format!("bytes={}-", layer["size"].as_u64().unwrap() / 2)
}

fn flip_byte(file: &Path, place: usize) {
    let mut bytes = fs::read(file).unwrap();
    bytes[place] ^= 1;
    fs::write(file, bytes).unwrap();
}

#[track_caller]
fn assert_runs(runtime: &Runtime, name: &str) {
    assert_eq!(read_note(stockade(runtime), name, "").run().ok(), "whole");
    assert_eq!(downloads(runtime).len(), 0);
}

#[track_caller]
fn assert_absent(runtime: &Runtime) {
    assert_eq!(names(runtime), [""; 0]);
    assert_eq!(host::entries(&runtime.path("data/layers")).len(), 0);
}

#[on(standard)]
fn layers_are_fetched_side_by_side(runtime: &Runtime) {
    let (registry, name, _) = with_image(&[noise(1), noise(1)]);
    registry.fault("meet 3");
    assert_runs(runtime, &name);
    assert_eq!(registry.log().matches("/blobs/").count(), 5);
}

#[on(standard)]
fn a_rate_limit_is_waited_out_and_then_named(runtime: &Runtime) {
    let (registry, name, _) = with_image(&[]);
    registry.fault("limit 1");
    assert_runs(runtime, &name);
    registry.fault("limit 100");
    pull(runtime, &name)
        .run()
        .fails("limits the rate of pulls: \"slow down\"");
}

#[on(standard)]
fn a_cut_connection_is_resumed_even_if_the_registry_ignores_ranges(runtime: &Runtime) {
    for fault in ["cut", "no-ranges"] {
        let (registry, name, image) = with_image(&[noise(4)]);
        registry.fault(fault);
        assert_runs(runtime, &name);
        let first = &image["layers"][0];
        assert_eq!(ranges(&registry, first), ["-", &second_half(first)]);
    }
}

#[on(standard)]
fn a_killed_pull_leaves_no_image_and_the_next_goes_on_from_there(runtime: &Runtime) {
    for is_damaged in [false, true] {
        let (registry, name, image) = with_image(&[noise(4)]);
        let mut pulling = stalled(runtime, &registry, &name, &image);
        let (outer, first) = (child_of(pulling.pid()), &image["layers"][0]);
        let jailed = child_of(outer);
        pulling.signal(host::Signal::SIGKILL);
        pulling.wait();
        wait_until("the puller ends", || {
            !host::is_alive(outer) && !host::is_alive(jailed)
        });
        assert_absent(runtime);
        let mut expected = vec!["-".into(), second_half(first)];
        if is_damaged {
            let digits = &first["digest"].as_str().unwrap()[7..];
            flip_byte(&runtime.path("data/images/downloads").join(digits), 100);
            expected.push("-".into());
        }
        registry.fault("");
        assert_runs(runtime, &name);
        assert_eq!(ranges(&registry, first), expected);
        stockade(runtime)
            .args(["image", "remove", &name])
            .run()
            .ok();
    }
}

#[on(standard)]
fn a_pull_that_is_killed_at_each_rename_leaves_the_image_whole_or_absent(runtime: &Runtime) {
    let (_registry, name, _) = with_image(&[]);
    for step in 1.. {
        let inject = format!("inject=/^rename:signal=KILL:when={step}");
        let strace = Cmd::new("strace").args(["-o", "/dev/null", "-e", &inject]);
        let pull = runtime
            .cmd(["image", "pull", &name])
            .env("DOCKER_CONFIG", runtime.path("docker"));
        if with_data(pull.under(strace), &runtime.path("data"))
            .run()
            .code
            == 0
        {
            return assert!(step > 5);
        }
        let read = read_note(stockade(runtime), &name, "--pull never").run();
        assert!(
            read.stdout == "whole" || read.stderr.contains("no engine here"),
            "{read}"
        );
        assert_runs(runtime, &name);
        stockade(runtime).args(["image", "prune"]).run().ok();
        assert_absent(runtime);
    }
}

#[on(standard)]
fn prune_spares_a_download_until_its_pull_has_ended(runtime: &Runtime) {
    let (registry, name, image) = with_image(&[noise(4)]);
    let mut pulling = stalled(runtime, &registry, &name, &image);
    let prune = || stockade(runtime).args(["image", "prune"]).run().ok();
    prune();
    assert_eq!(downloads(runtime).len(), LAYERS_AND_LOCK);
    host::kill(child_of(child_of(pulling.pid())), host::Signal::SIGKILL);
    pulling.wait().fails("the puller has ended").fails("137");
    prune();
    assert_eq!(downloads(runtime).len(), 0);
    assert_absent(runtime);
}

#[on(standard)]
fn a_pull_does_not_wait_for_another_that_has_the_same_layer(runtime: &Runtime) {
    let base = noise(4);
    let (registry, name, image) = with_image(std::slice::from_ref(&base));
    registry.push("other:1", json!({}), &[base]);
    let _pulling = stalled(runtime, &registry, &name, &image);
    // The other gets a cache of its own but for the downloads.
    let other = runtime.path("other");
    fs::create_dir_all(other.join("images/downloads")).unwrap();
    let share = format!(
        "mount --bind {} /var/lib/stockade/images/downloads",
        runtime.path("data/images/downloads").display()
    );
    let direct = format!("{}/other:1", registry.host());
    let pull = runtime
        .cmd(["image", "pull", &direct])
        .env("DOCKER_CONFIG", &other);
    with_data(pull.after(&share), &other).run().ok();
    assert_eq!(downloads(runtime).len(), LAYERS_AND_LOCK);
}

#[on(standard)]
fn bytes_with_the_wrong_digest_are_never_kept(runtime: &Runtime) {
    let (registry, name, image) = with_image(&[noise(4)]);
    let digest = image["manifest"]["digest"].as_str().unwrap();
    let pinned = format!("{}/app@{digest}", registry.host());
    // A gzip header's time, so that the layer would still unpack.
    for (part, place) in [
        (&image["layers"][0], 5),
        (&image["layers"][2], 5),
        (&image["config"], 2),
    ] {
        flip_byte(&registry.file(part), place);
        pull(runtime, &name).run().fails("do not have its digest");
        flip_byte(&registry.file(part), place);
        assert_absent(runtime);
        // Or the next pull would have the other layers already.
        stockade(runtime).args(["image", "prune"]).run().ok();
    }
    let manifest = registry.file(&image["manifest"]);
    let right = host::read(&manifest);
    fs::write(&manifest, format!("{right} ")).unwrap();
    pull(runtime, &pinned).run().fails("digest");
    fs::write(&manifest, right).unwrap();
    assert_runs(runtime, &pinned);
}

#[on(standard)]
fn a_registry_can_send_no_more_than_it_announced_and_no_endless_manifest(runtime: &Runtime) {
    let (registry, name, image) = with_image(&[]);
    fs::write(registry.file(&image["layers"][1]), noise(1)).unwrap();
    pull(runtime, &name).run().fails("it has more than");
    registry.fault("flood");
    pull(runtime, &name).run().fails("the puller has ended");
    assert_absent(runtime);
}

#[on(standard)]
fn a_full_disk_is_a_clear_error_that_leaves_nothing(runtime: &Runtime) {
    let (registry, name, image) = with_image(&[noise(4)]);
    fs::create_dir(runtime.path("data")).unwrap();
    let _disk = host::Mount::new(
        &["-t", "tmpfs", "-o", "size=40m", "tmpfs"],
        runtime.path("data"),
    );
    let ballast = runtime.path("data/ballast");
    fs::write(&ballast, vec![0; 20 << 20]).unwrap();
    pull(runtime, &name)
        .run()
        .fails("to fetch")
        .fails("no space left on device");
    assert_eq!(ranges(&registry, &image["layers"][0]), [""; 0]);
    fs::remove_file(&ballast).unwrap();

    // It fills up while the registry holds the layers back.
    registry.fault("meet 3");
    let mut pulling = pull(runtime, &name).spawn();
    let is_asked = |number: usize| !ranges(&registry, &image["layers"][number]).is_empty();
    wait_until("the layers are asked for", || is_asked(0) && is_asked(1));
    fs::write(&ballast, vec![0; 40 << 20]).unwrap_err();
    let third = registry.push("other:1", json!({}), &[noise(1)]);
    let third = third["layers"][0]["digest"].as_str().unwrap();
    let address = format!("http://{}/v2/other/blobs/{third}", registry.front());
    Cmd::new("curl")
        .args(["-sf", "--noproxy", "*", "-o", "/dev/null", &address])
        .run()
        .ok();
    pulling.wait().fails("no space left on device");
    fs::remove_file(&ballast).unwrap();
    assert_eq!(downloads(runtime).len(), 0);
    assert_absent(runtime);
    pull(runtime, &name).run().ok();
}

#[on(standard)]
fn a_layer_that_does_not_unpack_leaves_no_download(runtime: &Runtime) {
    let (_registry, name, _) = with_image(&[vec![b'x'; 1024]]);
    assert_ne!(pull(runtime, &name).run().code, 0);
    assert_eq!(downloads(runtime).len(), 0);
    assert_absent(runtime);
}
