//! An image runs as it does under Docker, and its text stays text.

use ruzstd::encoding::{CompressionLevel, compress_to_vec};
use tar::EntryType::{Directory, Regular, Symlink};

use super::images::{Entry, gzip, layer, layout, layout_with, run};
use super::*;
use crate::support::user::User;

const SUPPLIED: &str = "echo $(hostname -i) $(grep -c '^::1.localhost' /etc/hosts) $(cat /etc/hostname) $HOSTNAME \
    $(cat /etc/resolv.conf) $(grep -c ' /proc proc ' /etc/mtab) /.docker* $(grep -cw localhost /etc/hosts)";
const AS_SUPPLIED: &str = "127.0.0.1 1 sandbox sandbox nameserver 127.0.0.1 1 /.dockerenv 2";

const PASSWD: &str =
    "root:x:0:0::/root:/bin/sh\ndev:x:1000:1000::/tmp:/bin/sh\nold:x:1001:0::/tmp:/bin/sh\n";
const GROUP: &str = "root:x:0:dev\ndisk:x:6:root\ndev:x:1000:\nshared:x:990:old,dev\n";

/// With `dev` and `old` in the group that alone can write `/shared`.
fn image_of(runtime: &Runtime, user: &str) -> PathBuf {
    let (mut shared, mut header) = (tar::Builder::new(Vec::new()), tar::Header::new_gnu());
    header.set_entry_type(Directory);
    header.set_mode(0o770);
    header.set_uid(0);
    header.set_gid(990);
    header.set_mtime(0);
    header.set_size(0);
    shared.append_data(&mut header, "shared", &[][..]).unwrap();
    let accounts = layer(&[
        ("etc/passwd", Regular, PASSWD),
        ("etc/group", Regular, GROUP),
    ]);
    layout(
        runtime,
        json!({"User": user}),
        &[accounts, shared.into_inner().unwrap()],
    )
}

const WHO: &str = "echo $(id -u) $(id -G) $(touch /shared/$$ 2>/dev/null && echo wrote)";

#[on(standard, runsc, microvm)]
fn an_image_has_localhost_and_its_user_has_its_groups(runtime: &Runtime) {
    // QEMU's own virtiofsd makes a file with the user's first group alone.
    let use_folder = if runtime.target == Target::Microvm {
        "ls /shared"
    } else {
        "touch /shared/file"
    };
    let script = format!("{SUPPLIED}; id -G; {use_folder}");
    assert_eq!(
        run(runtime, &image_of(runtime, "dev"), &script).run().ok(),
        format!("{AS_SUPPLIED}\n1000 990")
    );
}

#[on(standard, runsc)]
fn under_a_contained_root_each_user_has_its_groups_and_group_0(runtime: &Runtime) {
    runtime.tier_policy("root_user = 'contain'");
    assert_eq!(
        run(runtime, &image_of(runtime, ""), WHO).run().ok(),
        "0 0 6 wrote"
    );
    let sandbox = Sandbox::create(
        with_own_data(runtime),
        runtime.new_id(),
        &format!("--image {}", text(&image_of(runtime, "dev"))),
    );
    let who = |user: &str| {
        sandbox
            .cmd("exec", user.split_whitespace())
            .args(["--", "sh", "-c", WHO])
            .run()
            .ok()
    };
    for (user, expected) in [
        ("", "1000 1000 0 990 wrote"),
        ("-u old", "1001 0 990 wrote"),
        ("-u dev:dev", "1000 1000"),
        ("-u root", "0 0 6 wrote"),
        ("-u 4000", "4000 0"),
    ] {
        assert_eq!(who(user), expected, "{user}");
    }
    let put = |user| {
        sandbox
            .cmd("put", ["-", "/shared/put", "--user", user])
            .input("text")
            .run()
    };
    put("old:0").fails("permission denied");
    put("old").ok();
    with_own_data(runtime)
        .args(["verify", &sandbox.name])
        .run()
        .ok();
}

#[on(standard, runsc)]
fn a_rootfs_gets_an_engines_files_and_is_not_changed(runtime: &Runtime) {
    let bundle = Bundle::idle()
        .file("/etc/hosts", "", 0o644)
        .link("/etc/resolv.conf", "../run/absent");
    let (root, user) = (bundle.rootfs(), User::with_cgroups());
    let listing = || {
        Cmd::new("find")
            .arg(&root)
            .args(["-printf", "%p %s %y\n"])
            .run()
            .ok()
    };
    let run = |stockade: Cmd| {
        stockade
            .args(["do", "--rootfs", text(&root), "--", "sh", "-c", SUPPLIED])
            .run()
            .ok()
    };
    let before = listing();
    assert_eq!(run(runtime.stockade()), AS_SUPPLIED);
    Cmd::new("chown")
        .args(["-hR", &format!("{0}:{0}", user.id), text(&root)])
        .run()
        .ok();
    assert_eq!(
        run(user.cmd(["--tier", runtime.target.tier()])),
        AS_SUPPLIED
    );
    assert_eq!(listing(), before);
    user.assert_nothing_left();
}

#[on(standard)]
fn an_engines_files_replace_whatever_the_image_has_there(runtime: &Runtime) {
    let names = [
        "etc/hosts",
        "etc/hostname",
        "etc/resolv.conf",
        "etc/mtab",
        ".dockerenv",
    ];
    let all = |kind, content| names.map(|name| (name, kind, content));
    let kept = ("etc/kept", Regular, "kept");
    let cases: [&[Entry]; 7] = [
        &all(Regular, ""),
        &all(Regular, "10.9.8.7 localhost sandbox builder"),
        &all(Symlink, "/run/absent"),
        &all(Symlink, "/etc/kept"),
        &all(Directory, ""),
        &[("usr/etc/hosts", Regular, ""), ("etc", Symlink, "/usr/etc")],
        &[],
    ];
    for entries in cases {
        let image = layout(runtime, json!({}), &[layer(entries), layer(&[kept])]);
        assert_eq!(
            run(runtime, &image, &format!("{SUPPLIED}; cat /etc/kept"))
                .run()
                .ok(),
            format!("{AS_SUPPLIED}\nkept"),
            "{entries:?}"
        );
    }
    let settings = json!({"Env": ["HOSTNAME=own", "UNSET"], "Volumes": {"/data": {}}});
    assert_eq!(
        run(
            runtime,
            &layout(runtime, settings, &[]),
            "touch /data/a && echo $HOSTNAME ${UNSET-unset}"
        )
        .run()
        .ok(),
        "own unset"
    );
}

#[on(standard)]
fn each_form_of_an_images_user_applies_without_roots_groups(runtime: &Runtime) {
    for (user, expected) in [
        ("1000", "1000 1000 990 wrote"),
        ("dev:dev", "1000 1000"),
        ("1000:shared", "1000 990 wrote"),
        ("dev:0", "1000 65532"),
        ("old", "1001 65532 990 wrote"),
        ("4000", "4000 65532"),
        ("root", "65532 65532"),
        ("root:990", "65532 990 wrote"),
    ] {
        assert_eq!(
            run(runtime, &image_of(runtime, user), WHO).run().ok(),
            expected,
            "{user}"
        );
    }
    run(runtime, &image_of(runtime, "absent"), "true")
        .run()
        .exits(125)
        .fails("there is no user");
}

#[on(standard)]
fn a_whiteout_hides_only_what_lower_layers_have(runtime: &Runtime) {
    let lower = layer(
        &[
            "t/again",
            "t/device",
            "t/folder/old",
            "t/opaque/linked",
            "t/opaque/sub/old",
            "t/opaque/gone/old",
        ]
        .map(|it| (it, Regular, "")),
    );
    let upper = layer(&[
        ("t/again", Regular, ""),
        ("t/.wh.again", Regular, ""),
        ("t/device", tar::EntryType::Char, ""),
        ("t/folder/new", Regular, ""),
        ("t/.wh.folder", Regular, ""),
        ("t/link", tar::EntryType::Link, "t/opaque/linked"),
        ("t/opaque/sub/new", Regular, ""),
        ("t/opaque/.wh..wh..opq", Regular, ""),
    ]);
    let found = run(
        runtime,
        &layout(runtime, json!({}), &[lower, upper]),
        "cd /t; echo $(find * | sort)",
    )
    .run()
    .ok();
    assert_eq!(
        found,
        "again folder folder/new link opaque opaque/sub opaque/sub/new"
    );
}

#[on(standard)]
fn a_layer_of_several_frames_or_members_unpacks_and_a_cut_one_does_not(runtime: &Runtime) {
    let skippable = [0x5a, 0x2a, 0x4d, 0x18, 3, 0, 0, 0, 1, 2, 3];
    let frame = |bytes: &[u8]| compress_to_vec(bytes, CompressionLevel::Uncompressed);
    let zstd = |bytes: &[u8]| {
        let pieces = [&bytes[..512], &[], &bytes[512..700], &bytes[700..]];
        [
            &skippable[..],
            &pieces.map(frame).join(&skippable[..]),
            &skippable,
        ]
        .concat()
    };
    let members = |bytes: &[u8]| [gzip(&bytes[..700]), gzip(&[]), gzip(&bytes[700..])].concat();
    let cat = |content, compress: &dyn Fn(&[u8]) -> Vec<u8>| {
        let image = layout_with(
            runtime,
            json!({}),
            &[layer(&[("file", Regular, content)])],
            compress,
        );
        run(runtime, &image, "cat /file").run()
    };
    assert_eq!(cat("zstd", &zstd).ok(), "zstd");
    assert_eq!(cat("gzip", &members).ok(), "gzip");
    for lost in [1, 9, 20] {
        let cut = |whole: Vec<u8>| whole[..whole.len() - lost].to_vec();
        cat("cut", &|bytes| cut(zstd(bytes)))
            .exits(125)
            .fails(": layer ");
    }
}

#[on(standard)]
fn no_text_of_an_images_or_a_bundles_reaches_the_terminal_unescaped(runtime: &Runtime) {
    const CODES: &str = "\x1b]0;owned\x07\u{9b}2J\u{202e}\r\nstockade: forged";
    let assert_harmless = |output: &Output| {
        let shown = format!("{}{}", output.stdout, output.stderr);
        assert_contains(&shown, "owned");
        assert!(
            !shown.contains(['\x1b', '\x07', '\u{9b}', '\u{202e}', '\r'])
                && !shown.contains("\nstockade: forged"),
            "{shown:?}"
        );
    };
    let beneath_a_file = format!("/bin/sh/{CODES}");
    for settings in [
        json!({"WorkingDir": beneath_a_file}),
        json!({"User": CODES}),
    ] {
        assert_harmless(
            run(runtime, &layout(runtime, settings, &[]), "true")
                .run()
                .exits(125),
        );
    }
    let orphan = layer(&[(CODES, tar::EntryType::Link, CODES)]);
    assert_harmless(
        run(runtime, &layout(runtime, json!({}), &[orphan]), "true")
            .run()
            .exits(125),
    );

    for bundle in [
        Bundle::idle().set("/process/cwd", &*beneath_a_file),
        Bundle::new([&beneath_a_file]),
        Bundle::idle().bind(format!("/absent/{CODES}"), "/mnt", &[]),
        Bundle::idle().mount("tmpfs", "/mnt", &[CODES]),
    ] {
        assert_harmless(&runtime.run(&bundle));
    }
    let container = runtime.start(&Bundle::idle().annotate("note", CODES));
    assert_harmless(&container.call("state", &[]));
    assert_harmless(&runtime.cmd(["list", "--format", "json"]).run());
    assert_eq!(container.state()["annotations"]["note"], CODES);
}
