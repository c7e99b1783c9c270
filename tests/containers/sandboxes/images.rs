//! `--image`, whose contents are hostile input.

use std::io::Write;

use sha2::{Digest, Sha256};
use tar::EntryType;

use super::*;

/// A name, its kind, and its contents or its link's target. Nothing is checked.
pub type Entry<'a> = (&'a str, EntryType, &'a str);

pub fn layer(entries: &[Entry]) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for &(name, kind, content) in entries {
        let (mut header, is_file) = (tar::Header::new_gnu(), kind.is_file());
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        if !is_file {
            header.as_old_mut().linkname[..content.len()].copy_from_slice(content.as_bytes());
        }
        let content = if is_file { content.as_bytes() } else { b"" };
        header.set_entry_type(kind);
        header.set_mode(0o755);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(0);
        header.set_size(content.len() as u64);
        header.set_cksum();
        archive.append(&header, content).unwrap();
    }
    archive.into_inner().unwrap()
}

fn digest(bytes: &[u8]) -> String {
    String::from_iter(
        Sha256::digest(bytes)
            .iter()
            .map(|byte| format!("{byte:02x}")),
    )
}

/// An OCI layout of busybox with these layers on top, compressed.
pub fn layout(runtime: &Runtime, settings: Value, layers: &[Vec<u8>]) -> PathBuf {
    layout_with(runtime, settings, layers, gzip)
}

pub(super) fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

pub(super) fn layout_with(
    runtime: &Runtime,
    settings: Value,
    layers: &[Vec<u8>],
    compress: impl Fn(&[u8]) -> Vec<u8>,
) -> PathBuf {
    let (folder, mut base) = (
        runtime.path(&runtime.new_id()),
        tar::Builder::new(Vec::new()),
    );
    base.append_path_with_name(&programs::busybox().0, "bin/sh")
        .unwrap();
    let layers = [&[base.into_inner().unwrap()], layers].concat();
    let blob = |bytes: &[u8]| {
        host::write(
            folder.join("blobs/sha256").join(digest(bytes)),
            bytes,
            0o644,
        );
        json!({"digest": format!("sha256:{}", digest(bytes))})
    };
    let compressed = |bytes: &Vec<u8>| blob(&compress(bytes));
    let ids = Vec::from_iter(layers.iter().map(|it| format!("sha256:{}", digest(it))));
    let config = blob(
        json!({"config": settings, "rootfs": {"diff_ids": ids}})
            .to_string()
            .as_bytes(),
    );
    let manifest =
        json!({"config": config, "layers": Vec::from_iter(layers.iter().map(compressed))});
    host::write(
        folder.join("index.json"),
        json!({"manifests": [blob(manifest.to_string().as_bytes())]}).to_string(),
        0o644,
    );
    folder
}

pub(super) fn run(runtime: &Runtime, image: &Path, script: &str) -> Cmd {
    with_own_data(runtime).args(["do", "--image", text(image), "--", "sh", "-c", script])
}

fn cached(runtime: &Runtime) -> Vec<PathBuf> {
    let mut images = host::entries(&runtime.path("data/images"));
    images.retain(|it| !it.ends_with("downloads") && !it.ends_with("names"));
    // No layer outlives the last image.
    assert!(!images.is_empty() || host::entries(&runtime.path("data/layers")).is_empty());
    images
}

#[on(standard, runsc, microvm)]
fn its_settings_and_whiteouts_apply_and_it_is_never_changed(runtime: &Runtime) {
    let (file, folder) = (EntryType::Regular, EntryType::Directory);
    let lower = layer(&[
        ("etc/passwd", file, "app:x:1200:1300::/home/app:/bin/sh\n"),
        ("d/gone", file, ""),
        ("d/kept", file, ""),
        ("o/hidden", file, ""),
    ]);
    let upper = layer(&[
        ("d/.wh.gone", file, ""),
        ("o/", folder, ""),
        ("o/new", file, ""),
        ("o/.wh..wh..opq", file, ""),
    ]);
    let image = layout(
        runtime,
        json!({"User": "app", "Env": ["FROM=image", "PATH=/bin"], "WorkingDir": "/srv/app"}),
        &[lower, upper],
    );
    let script = "echo $(id -u):$(id -g) $FROM $PWD $HOME /d/* /o/* *; touch made";
    for _ in 0..2 {
        assert_eq!(
            run(runtime, &image, script).run().ok(),
            "1200:1300 image /srv/app /home/app /d/kept /o/new *"
        );
    }
    assert_eq!(cached(runtime).len(), 1);
}

#[on(standard)]
fn a_hostile_one_writes_nothing_outside_the_cache(runtime: &Runtime) {
    let outside = folder(runtime, "outside");
    host::write(outside.join("canary"), "whole", 0o600);
    // Short enough for a header, and as good as the folder itself.
    let path = format!("/tmp/{}", runtime.new_id());
    std::os::unix::fs::symlink(&outside, &path).unwrap();
    let (canary, climb) = (
        format!("{path}/canary"),
        format!("../../../../../../../..{path}"),
    );
    let (file, link, hard) = (EntryType::Regular, EntryType::Symlink, EntryType::Link);
    let cases: &[(&[Entry], Option<&str>)] = &[
        (
            &[(&format!("{climb}/canary"), file, "broken")],
            Some("has .. in it"),
        ),
        (&[(&canary, file, "broken")], None),
        (&[("a", link, &path), ("a/canary", file, "broken")], None),
        (&[("a", link, &climb), ("a/canary", file, "broken")], None),
        (&[("a", link, &canary), ("a", file, "broken")], None),
        (
            &[
                ("a", link, &path),
                ("a/.wh.canary", file, ""),
                ("a/.wh..wh..opq", file, ""),
            ],
            None,
        ),
        (&[("a", hard, &canary)], Some("no such file")),
        (
            &[("a", link, &path), ("b", hard, "a/canary")],
            Some("no such file"),
        ),
        (&[(".wh...", file, "")], Some("whiteout of no file")),
        (
            &[
                ("disk", EntryType::Block, ""),
                ("memory", EntryType::Char, ""),
            ],
            None,
        ),
    ];
    for (entries, error) in cases {
        let image = layout(runtime, json!({}), &[layer(entries)]);
        let output = run(runtime, &image, "test ! -e /disk -a ! -e /memory").run();
        match error {
            Some(error) => output.exits(125).fails(error),
            None => output.exits(0),
        };
        assert_eq!(
            (&*host::read(&canary), host::entries(&outside).len()),
            ("whole", 1),
            "{entries:?}"
        );
    }
    assert_eq!(
        cached(runtime).len(),
        cases.iter().filter(|it| it.1.is_none()).count()
    );
}

#[on(standard)]
fn a_bomb_and_a_damaged_one_are_refused_and_leave_nothing(runtime: &Runtime) {
    let _small = host::Mount::new(
        &["-t", "tmpfs", "-o", "size=32m", "tmpfs"],
        folder(runtime, "data"),
    );
    let bomb = layout(
        runtime,
        json!({}),
        &[layer(&[(
            "zeros",
            EntryType::Regular,
            &"\0".repeat(20 << 20),
        )])],
    );
    run(runtime, &bomb, "true")
        .run()
        .exits(125)
        .fails("unpacks to more than");

    let names = Vec::from_iter((0..2000).map(|it| format!("{it}/{}f", "a/".repeat(45))));
    let folders = layout(
        runtime,
        json!({}),
        &[layer(&Vec::from_iter(
            names.iter().map(|it| (&**it, EntryType::Regular, "")),
        ))],
    );
    run(runtime, &folders, "true")
        .run()
        .exits(125)
        .fails("more than");

    let (honest, forged) = (
        layer(&[("a", EntryType::Regular, "1")]),
        layer(&[("a", EntryType::Regular, "2")]),
    );
    let image = layout(runtime, json!({}), &[honest]);
    let is_layer = |it: &PathBuf| fs::read(it).is_ok_and(|it| it.len() < 1000 && it[0] == 0x1f);
    let blob = host::entries(&image.join("blobs/sha256"))
        .into_iter()
        .find(is_layer)
        .unwrap();
    fs::write(&blob, forged).unwrap();
    run(runtime, &image, "true")
        .run()
        .exits(125)
        .fails("does not have the digest");
    fs::remove_file(blob).unwrap();
    run(runtime, &image, "true")
        .run()
        .exits(125)
        .fails("lacks the layer");
    run(runtime, &runtime.path("policy.toml"), "true")
        .run()
        .exits(125)
        .fails("not a tar archive");
    with_own_data(runtime)
        .args([
            "do",
            "--image",
            "absent.test/image",
            "--pull",
            "never",
            "true",
        ])
        .run()
        .exits(125)
        .fails("no engine here has it");
    assert_eq!(cached(runtime), Vec::<PathBuf>::new());
}

#[on(standard)]
fn it_is_unpacked_once_and_pruned_only_when_unused(runtime: &Runtime) {
    let image = programs::tool("images/busybox.tar");
    for output in race((0..6).map(|_| run(runtime, &image, "echo ran"))) {
        assert_eq!(output.ok(), "ran");
    }
    let sandbox = Sandbox::create(
        with_own_data(runtime),
        runtime.new_id(),
        &format!("--image {}", text(&image)),
    );
    let prune = || {
        with_own_data(runtime)
            .args(["image", "prune", "--format", "json"])
            .run()
            .json()
    };
    assert_eq!((prune(), cached(runtime).len()), (json!([]), 1));
    assert_eq!(listed(with_own_data(runtime), "image")[0]["in_use"], true);
    drop(sandbox);
    assert_eq!(prune()[0]["name"], text(&image));
    assert_eq!(cached(runtime), Vec::<PathBuf>::new());
}

#[on(standard)]
fn unpacking_shows_progress_and_a_killed_one_is_cleared(runtime: &Runtime) {
    let terminal = Terminal::open();
    let unpacking = run(runtime, &programs::tool("images/debian.tar"), "true").spawn_on(&terminal);
    terminal.screen.wait_for("Unpacking layer 1 of");
    drop(unpacking);
    assert_eq!(cached(runtime).len(), 1);
    assert_eq!(
        (
            listed(with_own_data(runtime), "image").len(),
            cached(runtime).len()
        ),
        (0, 0)
    );
}

#[on(standard)]
fn images_share_their_base_and_list_waits_for_no_unpacking(runtime: &Runtime) {
    let terminal = Terminal::open();
    // Ctrl-S holds up the first line of progress, and with it the unpacking.
    terminal.send("\x13");
    let held = run(runtime, &programs::tool("images/debian.tar"), "true").spawn_on(&terminal);
    wait_until("it is being unpacked", || {
        !host::entries(&runtime.path("data/layers")).is_empty()
    });
    for name in ["a", "b", "c"] {
        let image = layout(
            runtime,
            json!({}),
            &[layer(&[("name", EntryType::Regular, name)])],
        );
        assert_eq!(run(runtime, &image, "cat /name").run().ok(), name);
    }
    assert_eq!(listed(with_own_data(runtime), "image").len(), 3);
    drop(held);
    listed(with_own_data(runtime), "image");
    assert_eq!(host::entries(&runtime.path("data/layers")).len(), 4);
}
