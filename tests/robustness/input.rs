//! Input that is too large, endless, mistyped, or saved by another kind of machine.

use std::fs;
use std::path::Path;

use nix::sys::stat::Mode;

use crate::support::*;

/// Runs the bundle with `config.json` rewritten, in an address space of 256 MiB.
fn run_edited(runtime: &Runtime, bundle: &Bundle, edit: impl FnOnce(&Path, String)) -> Output {
    let (command, file) = (runtime.run_cmd(bundle, &[]), bundle.path("config.json"));
    edit(&file, host::read(&file));
    let output = command.after("ulimit -v 262144").run();
    fs::remove_file(file).unwrap();
    output
}

fn replace_with_fifo(path: &Path) {
    fs::remove_file(path).unwrap();
    nix::unistd::mkfifo(path, Mode::from_bits_truncate(0o644)).unwrap();
}

fn nested(depth: usize) -> String {
    "[".repeat(depth) + &"]".repeat(depth)
}

fn list(item: &str, count: usize) -> String {
    format!("[{}]", vec![item; count].join(","))
}

/// The text as Windows saves it: with CRLF and a byte-order mark, in UTF-8 and in UTF-16.
fn saved_on_windows(text: &str) -> [Vec<u8>; 2] {
    let text = format!("\u{feff}{}\r\n", text.replace('\n', "\r\n"));
    let wide = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    [text.into_bytes(), wide]
}

#[on(standard)]
fn a_config_past_a_limit_is_refused_by_name_in_bounded_memory(runtime: &Runtime) {
    let bundle = Bundle::sh("echo ran");
    let with_extra = |value: &str| {
        run_edited(runtime, &bundle, |file, config| {
            fs::write(file, format!("{{\"extra\": {value}, {}", &config[1..])).unwrap();
        })
    };
    for (within, beyond, cause) in [
        (
            nested(63),
            nested(1 << 20),
            "extra: the file has more than the limit of 64 levels",
        ),
        (
            list("{}", 65_000),
            list("{\"\":0}", 1 << 20),
            "limit of 65536 lists and objects",
        ),
        (
            list("0", 260_000),
            list("0", 3 << 20),
            "limit of 262144 entries",
        ),
        (
            format!("{:?}", "[".repeat(7 << 20)),
            " ".repeat(8 << 20),
            "limit of 8192 KiB",
        ),
    ] {
        assert_eq!(with_extra(&within).ok(), "ran");
        with_extra(&beyond).fails("config.json").fails(cause);
    }
}

#[on(standard)]
fn a_list_that_is_too_long_is_refused_by_name(runtime: &Runtime) {
    for (pointer, item, limit) in [
        ("/mounts", json!({"destination": "/a"}), 16_384),
        ("/linux/maskedPaths", json!("/a"), 16_384),
        ("/linux/resources/devices", json!({}), 4096),
        ("/linux/resources/hugepageLimits", json!({}), 4096),
    ] {
        let output = runtime.run(&Bundle::idle().set(pointer, vec![item; limit + 1]));
        output
            .fails(&pointer[1..].replace('/', "."))
            .fails(&format!("the limit is {limit}"));
    }
}

#[on(standard)]
fn a_bundle_far_larger_than_an_engines_runs(runtime: &Runtime) {
    let variables: Vec<String> = (0..30_000).map(|n| format!("V{n}=1")).collect();
    let mut bundle = Bundle::new(["/bin/env"]).set("/process/env", variables);
    for n in 0..500 {
        bundle = bundle
            .mount("tmpfs", &format!("/tmp/{n}"), &[])
            .annotate(&n.to_string(), "a");
    }
    assert_contains(&runtime.run(&bundle).ok(), "V29999=1");
}

#[on(standard)]
fn a_config_or_policy_that_is_a_fifo_or_endless_is_refused(runtime: &Runtime) {
    let bundle = Bundle::idle();
    let endless = |file: &Path| {
        fs::remove_file(file).unwrap();
        std::os::unix::fs::symlink("/dev/zero", file).unwrap();
    };
    for spoil in [replace_with_fifo, endless] {
        let output = run_edited(runtime, &bundle, |file, _| spoil(file));
        output.fails("config.json").fails("not a regular file");
    }
    for spoil in [replace_with_fifo, endless] {
        spoil(&runtime.path("policy.toml"));
        runtime
            .run(&bundle)
            .fails("policy.toml")
            .fails("not a regular file");
    }
}

#[on(standard)]
fn a_policy_past_a_limit_is_refused(runtime: &Runtime) {
    let bundle = Bundle::idle();
    runtime
        .policy(&"#".repeat(1 << 20))
        .run(&bundle)
        .fails("policy.toml")
        .fails("limit of 1024 KiB");
    runtime
        .policy(&format!("a = {}", nested(100_000)))
        .run(&bundle)
        .fails("policy.toml")
        .fails("line 2");
}

#[on(standard)]
fn process_and_resources_files_have_the_same_limits(runtime: &Runtime) {
    let container = runtime.start(&Bundle::idle());
    for (verb, flag) in [("exec", "--process"), ("update", "--resources")] {
        container
            .call(verb, &[flag, "/dev/zero"])
            .fails("/dev/zero")
            .fails("limit of 8192 KiB");
        let piped = container.cmd(verb, &[flag, "/dev/stdin"]).input(nested(65));
        piped.run().fails("/dev/stdin").fails("64 levels");
    }
    let wrong =
        container.process_file(&json!({"args": ["id"], "cwd": "/", "user": {"uid": "root"}}));
    container
        .call("exec", &["--process", &wrong])
        .fails(&wrong)
        .fails("user.uid: invalid type");
}

#[on(standard)]
fn files_saved_on_windows_read_like_clean_ones(runtime: &Runtime) {
    let (bundle, policy) = (Bundle::sh("id -u"), runtime.path("policy.toml"));
    runtime.tier_policy("user = \"7:8\" # a comment");
    for (form, saved) in saved_on_windows(&host::read(&policy)).iter().enumerate() {
        fs::write(&policy, saved).unwrap();
        let output = run_edited(runtime, &bundle, |file, config| {
            fs::write(
                file,
                &saved_on_windows(&config.replace(",\"", ",\n\""))[form],
            )
            .unwrap();
        });
        assert_eq!(output.ok(), "7");
    }
    let container = runtime.start(&Bundle::idle());
    for saved in
        saved_on_windows("{\"args\": [\"echo\", \"é\"],\n\"cwd\": \"/\", \"env\": [\"PATH=/bin\"]}")
    {
        assert_eq!(
            container
                .cmd("exec", &["--process", "/dev/stdin"])
                .input(saved)
                .run()
                .ok(),
            "é"
        );
    }
}

#[on(standard)]
fn sizes_and_durations_take_the_usual_spellings(runtime: &Runtime) {
    let bundle = Bundle::idle();
    for (size, time) in [
        ("'512m'", "'90s'"),
        ("'512Mi'", "'1h'"),
        ("'0.5 GiB'", "'1h 30m'"),
        ("536870912", "600"),
    ] {
        runtime.tier_policy(&format!("memory_default = {size}\nmax_lifetime = {time}"));
        let limit = runtime
            .create(&bundle)
            .cgroup_value("memory.limit_in_bytes", "memory.max");
        assert_eq!(limit, "536870912");
    }
}

#[on(standard)]
fn a_mistake_is_refused_with_the_file_the_field_and_the_nearest_word(runtime: &Runtime) {
    let bundle = Bundle::idle();
    for (policy, cause) in [
        (
            "[tiers.standard]\npid_max = 9",
            "tiers.standard.pid_max. Did you mean pids_max?",
        ),
        ("[tiers.untrsted]", "Did you mean untrusted?"),
        ("minimum_tier = 'Standard'", "Did you mean standard?"),
        (
            "[tiers.standard]\nmemory_max = '1,5g'",
            "tiers.standard.memory_max: \"1,5g\" is not a size",
        ),
    ] {
        runtime
            .policy(policy)
            .run(&bundle)
            .fails("policy.toml")
            .fails(cause);
    }
    runtime.policy("");
    let mistyped = Bundle::idle().annotate("dev.stockade.tier", "untrustd");
    runtime
        .run(&mistyped)
        .refused("untrustd", "Did you mean untrusted?");
    let output = runtime.run(&bundle.set("/linux/resources/memory/limit", "1g"));
    output.fails("config.json: linux.resources.memory.limit: invalid type");
}

#[on(trusted, standard, runsc, microvm)]
fn an_images_passwd_cannot_hang_a_start(runtime: &Runtime) {
    let (fifo, huge) = (Bundle::sh("true"), Bundle::sh("true"));
    replace_with_fifo(&fifo.in_image("/etc/passwd"));
    runtime
        .run(&fifo)
        .fails("/etc/passwd is not a regular file");
    fs::File::create(huge.in_image("/etc/passwd"))
        .unwrap()
        .set_len(1 << 40)
        .unwrap();
    runtime
        .run(&huge)
        .fails("/etc/passwd")
        .fails("limit of 8192 KiB");
}

#[on(trusted, standard, runsc)]
fn an_images_group_file_cannot_stop_a_start(runtime: &Runtime) {
    let bundle = Bundle::sh("echo ran");
    replace_with_fifo(&bundle.in_image("/etc/group"));
    assert_eq!(runtime.run(&bundle).ok(), "ran");
}

#[on(trusted)]
fn a_passwd_that_leads_to_an_endless_device_has_no_users(runtime: &Runtime) {
    let bundle = Bundle::sh("echo $HOME").link("/etc/passwd", "/dev/zero");
    assert_eq!(runtime.run(&bundle).ok(), "/");
}
