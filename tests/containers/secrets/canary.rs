//! One search for a value, in each place where it must not be.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::*;

/// Any half of the value counts.
fn holds(bytes: &[u8]) -> bool {
    [&KEY[..19], &KEY[19..]]
        .iter()
        .any(|it| memchr::memmem::find(bytes, it.as_bytes()).is_some())
}

/// Whether each text is in a process's writable memory. Reading a page that it has not touched would make one.
fn search_memory(pid: u32, texts: [&str; 2]) -> [bool; 2] {
    let open = |name| File::open(format!("/proc/{pid}/{name}"));
    let (Ok(memory), Ok(pages), Ok(maps)) = (
        open("mem"),
        open("pagemap"),
        fs::read_to_string(format!("/proc/{pid}/smaps")),
    ) else {
        return [false; 2];
    };
    let (mut seen, mut mapping) = (Vec::new(), None);
    for words in maps.lines().map(|it| Vec::from_iter(it.split_whitespace())) {
        if let Some((start, end)) = words[0].split_once('-') {
            mapping = words[1]
                .starts_with("rw")
                .then(|| [start, end].map(|it| u64::from_str_radix(it, 16).unwrap() / 4096));
        } else if let Some([first, end]) = mapping.filter(|_| words[0] == "Rss:" && words[1] != "0")
        {
            let (mut entries, mut page) = (vec![0; 8 * (end - first) as usize], [0; 4096]);
            let count = pages.read_at(&mut entries, 8 * first).unwrap_or(0);
            for (number, _) in (first..)
                .zip(entries[..count].chunks(8))
                .filter(|(_, it)| it[7] >> 7 == 1)
            {
                let count = memory.read_at(&mut page, number * 4096).unwrap_or(0);
                seen.extend_from_slice(&page[..count]);
            }
        }
    }
    // `grep` is optimised, as this program is not.
    let grep = |text: &str| {
        Cmd::new("grep")
            .args(["-acF", "-e", &text[..19], "-e", &text[19..]])
            .env("LC_ALL", "C")
            .input(seen.clone())
            .run()
            .stdout
            != "0\n"
    };
    texts.map(grep)
}

fn files_with_it(folder: &Path) -> String {
    let grep = Cmd::new("grep").args([
        "-rlsF",
        "--devices=skip",
        "-e",
        &KEY[..19],
        "-e",
        &KEY[19..],
    ]);
    grep.arg(folder).run().stdout
}

#[on(standard, runsc, microvm)]
fn the_value_is_nowhere_but_in_the_gateway_and_at_its_host(runtime: &Runtime) {
    let internet = internet(runtime, HOSTS);
    let script = format!(
        r#"
            ask() {{ curl -sS -i --raw -H 'TE: trailers' -H "X-Api-Key: $API_KEY" -u "me:$API_KEY" -d "$API_KEY" "$@"; }}
            {WHOAMI}
            ask $(for path in echo head slowly trailer gzip deflate unknown away log; do echo https://api.example.com/api/$path; done) | tee /volume/heard
            ask -k -L --location-trusted https://api.example.com/api/away https://other.test/api/echo http://other.test/api/echo http://api.example.com/api/echo
            env; cat /proc/self/cmdline /proc/[0-9]*/environ /dev/stockade-trust/authority.pem; echo "$0"
            echo the end; exec sleep 3600"#
    );
    let hook = json!({"path": "/bin/sh", "args": ["sh", "-c", "env >/volume/hook; echo $0 >>/volume/hook", KEY], "env": [format!("API_KEY={KEY}")]});
    let bundle = bundle(&internet, &script, Some(KEY))
        .push("/process/args", format!("--key={KEY}"))
        .push(
            "/process/env",
            format!("URL=https://me:{KEY}@api.example.com"),
        )
        .annotate("example.com/last-applied", KEY)
        .set("/hooks/startContainer", json!([hook]))
        .volume("volume", &[]);
    let logged = |verb: &str| {
        runtime
            .cmd(["--debug", "--log"])
            .arg(runtime.path("debug.log"))
            .arg(verb)
    };
    let container = runtime.launch(logged("create"), &bundle);
    logged("start").arg(&container.id).run().ok();
    let said = container.wait_for("the end\n");
    let process = json!({"args": ["/bin/sh", "-c", "env; echo $0; echo waiting; exec sleep 3600", KEY], "cwd": "/", "env": [format!("API_KEY={KEY}"), format!("COPY=a{KEY}")]});
    let exec = logged("exec")
        .args([
            "--process",
            &container.process_file(&process),
            &container.id,
        ])
        .spawn();
    let said = said + &exec.stdout.wait_for("waiting\n");

    // The host got it, and each of those places got something in its stead.
    assert!(said.starts_with("welcome\n"), "{said}");
    assert!(
        requests(&internet, "api.example.com")
            .iter()
            .any(|it| it.1.contains(KEY))
    );
    let placeholder = said
        .lines()
        .find_map(|it| it.strip_prefix("API_KEY="))
        .unwrap();
    for start in [
        "URL=https://me:",
        "--key=",
        "COPY=a",
        "X-Echo: ",
        "X-Last: ",
        "HTTP/1.1 200 ",
        "other.test/api/echo?",
    ] {
        assert_contains(
            &said.to_lowercase(),
            &format!("{start}{placeholder}").to_lowercase(),
        );
    }
    assert_eq!(
        host::read(bundle.path("volume/hook"))
            .matches(placeholder)
            .count(),
        2
    );

    let other = requests(&internet, "other.test");
    assert_eq!(other.len(), 3);
    let basic = STANDARD.encode(format!("me:{KEY}"));
    for text in other.iter().map(|it| &it.1).chain([&said]) {
        assert!(
            !holds(text.as_bytes()) && !text.contains(&basic[4..40]),
            "{text}"
        );
    }
    for folder in [
        runtime.root(),
        runtime.path("audit.jsonl"),
        runtime.path("debug.log"),
        bundle.rootfs(),
        bundle.path("volume"),
    ] {
        assert!(
            folder.exists() && files_with_it(&folder).is_empty(),
            "{folder:?}: {}",
            files_with_it(&folder)
        );
    }
    assert_contains(&files_with_it(bundle.folder()), "config.json");
    let pid = container.state()["pid"].as_u64().unwrap() as u32;
    let members = |folder: &Path| {
        Vec::from_iter(
            host::read(folder.join("cgroup.procs"))
                .lines()
                .map(|it| it.parse::<u32>().unwrap()),
        )
    };
    let gateway = members(&host::cgroups_named(&format!("{}-gateway", container.id))[0]);
    let (workload, mut has_placeholder) = (members(&host::cgroup_of(pid, "memory")), false);
    for &member in &workload {
        let [has_value, has_other] = search_memory(member, [KEY, placeholder]);
        assert!(
            !has_value,
            "it is in the memory of {:?}",
            host::status_field(member, "Name")
        );
        has_placeholder |= has_other
            && (!runtime.target.has_guest()
                || !host::status_field(member, "Name")
                    .unwrap_or_default()
                    .starts_with("stockade"));
    }
    assert!(
        has_placeholder && gateway.iter().any(|&pid| search_memory(pid, [KEY; 2])[0]),
        "the search finds nothing"
    );
    let named = host::processes_named(&container.id);
    for pid in workload
        .into_iter()
        .chain(gateway)
        .chain(named.iter().map(|it| it.0))
    {
        assert!(!holds(
            &fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default()
        ));
    }
    for command in [
        runtime.cmd(["why", &container.id]),
        runtime.cmd(["state", &container.id]),
        runtime.cmd(["verify", &container.id]),
        runtime.cmd(["explain", "--bundle"]).arg(bundle.folder()),
    ] {
        assert!(!holds(command.run().ok().as_bytes()));
    }
}

#[on(standard, runsc, microvm)]
fn a_lasting_sandbox_hides_it_from_each_command_and_stores_it_nowhere(runtime: &Runtime) {
    let internet = internet(runtime, "");
    let lasting = Sandbox::create(
        internet
            .network
            .inside(runtime.stockade())
            .env("API_KEY", KEY),
        runtime.new_id(),
        OPTIONS,
    );
    assert_eq!(lasting.sh(WHOAMI).ok(), "welcome");
    let placeholder = lasting.sh("echo $API_KEY").ok();
    let careless = lasting.cmd(
        "exec",
        [
            "-e",
            "API_KEY",
            "-e",
            &format!("COPY={KEY}"),
            "--",
            "sh",
            "-c",
            "echo $API_KEY $COPY $0",
            KEY,
        ],
    );
    assert_eq!(careless.run().ok(), [&*placeholder; 3].join(" "));
    assert!(placeholder.starts_with("stockade_") && placeholder.len() == KEY.len());
    assert_eq!(files_with_it(&runtime.root()), "");
    // The supervisor has the value. Its keeper, its relay or monitor, and its init never had.
    let supervisor = runtime.supervisor_of(&lasting);
    let children = Cmd::new("pgrep")
        .args(["-P", &supervisor.to_string()])
        .run()
        .ok();
    let jailed = Vec::from_iter(
        children
            .lines()
            .map(|it| it.parse().unwrap())
            .filter(|&it| host::status_field(it, "Seccomp").unwrap() == "2"),
    );
    assert!(
        search_memory(supervisor, [KEY; 2])[0]
            && jailed.len() == if runtime.target.has_guest() { 2 } else { 3 }
            && jailed.iter().all(|&it| !search_memory(it, [KEY; 2])[0]),
        "{jailed:?}"
    );
    runtime.cmd(["verify", &lasting.name]).run().ok();
}

#[on(standard, runsc)]
fn a_stopped_sandbox_and_a_fork_need_the_value_again_and_store_it_nowhere(runtime: &Runtime) {
    let internet = internet(runtime, "");
    let without = || {
        internet
            .network
            .inside(runtime.with_data(&runtime.path("data")))
    };
    let options = format!("{OPTIONS} --disk 32m -e HEADER=Bearer-{KEY}");
    let lasting = Sandbox::create(without().env("API_KEY", KEY), runtime.new_id(), &options);
    let placeholder = lasting.sh("echo $API_KEY | tee file").ok();
    lasting.stop();
    assert_eq!(files_with_it(&runtime.path("data/sandboxes")), "");
    for words in [
        &["exec", &lasting.name, "--", "true"][..],
        &["fork", &lasting.name],
    ] {
        without()
            .arg("sandbox")
            .args(words)
            .run()
            .fails("API_KEY is not set");
    }
    assert_eq!(
        without()
            .args(["sandbox", "get", &lasting.name, "file", "-"])
            .run()
            .ok(),
        placeholder
    );

    let fork = lasting.fork(1).remove(0);
    for (sandbox, is_same) in [(&lasting, true), (&fork, false)] {
        assert_eq!(sandbox.sh(WHOAMI).ok(), "welcome");
        let own = sandbox
            .sh("[ $HEADER = Bearer-$API_KEY ] && echo $API_KEY")
            .ok();
        assert_eq!((own == placeholder, own == KEY), (is_same, false));
    }
}
