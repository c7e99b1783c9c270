//! What the engines' tests share. Cargo runs each test target on a node of its own, made by
//! `scripts/isolate`, and the target's first test starts the daemons for all of them.

mod command;
mod handler;

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

pub use command::{Cmd, Outcome};
pub use handler::{Contained, Handler, Profile};

/// Where a rig puts Stockade's handlers and the engine's clients.
pub const BIN: &str = "/run/rig";
pub const BUSYBOX: &str = "localhost/busybox:latest";

/// How long anything may take. Only a failing test waits for all of it.
fn patience() -> Duration {
    let seconds = std::env::var("STOCKADE_TEST_PATIENCE").map_or(180, |text| text.parse().unwrap());
    Duration::from_secs(seconds)
}

/// A script that keeps a container running, and ends it with status 7 on SIGTERM.
pub const IDLE: &str = "trap 'exit 7' TERM; echo ready; sleep 3600 & wait";

/// A script that serves `hello` on port 8080.
pub const SERVE: &str = "echo hello >/tmp/index.html && httpd -p 8080 -h /tmp";

/// A script that prints `hello`, and succeeds, if it reaches example.com and nothing else of the test internet.
pub const LISTED: &str =
    "wget -qO- example.com && ! wget -qO- other.test && ! wget -qO- 203.0.113.20";

pub const SERVICES: &str = "localhost/services:latest";

/// For that image: a script that prints the distinct uids of its processes.
pub const USERS: &str = "echo $(grep -hs ^Uid /proc/[0-9]*/status | cut -f2 | sort -nu)";

/// One that installs the test internet's package, and prints the name of the user that it adds.
pub const APT: &str =
    "set -e; echo 'deb [trusted=yes] http://packages.example.com/apt ./' >/etc/apt/sources.list
apt-get update && apt-get install -y greeting && stat -c %U /home/greeter";

/// What a client says to its MCP server.
pub const NOTES: &str = r#"{"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": {"protocolVersion": "2025-06-18"}}
{"jsonrpc": "2.0", "id": 2, "method": "tools/call", "params": {"name": "note", "arguments": {"text": "a note"}}}
"#;

pub fn psql(sql: &str) -> String {
    format!("/usr/lib/postgresql/*/bin/psql -U postgres -Atqc '{sql}'")
}

/// The archive of an image that `scripts/setup` built.
pub fn image(name: &str) -> String {
    format!(
        "{}/images/{name}.tar",
        std::env::var("STOCKADE_TOOLS").unwrap()
    )
}

pub fn internet_log() -> String {
    fs::read_to_string("/run/internet/log").unwrap()
}

/// Runs `integration/rigs/RIG STOCKADE RELEASE`, once.
pub fn start(rig: &str, release: &str) {
    static STARTED: OnceLock<Outcome> = OnceLock::new();
    let outcome = STARTED.get_or_init(|| {
        let script = format!("{}/integration/rigs/{rig}", env!("CARGO_MANIFEST_DIR"));
        let rig = Cmd::new("bash")
            .arg(script)
            .arg(env!("CARGO_BIN_EXE_stockade"));
        rig.words(release).run()
    });
    assert_eq!(outcome.code, 0, "{outcome}");
}

/// A name for a container, a volume or a pod that no other test uses.
pub fn unique(prefix: &str) -> String {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    format!("{prefix}-{:04}", NEXT.fetch_add(1, Ordering::Relaxed))
}

/// A new folder on the node that any uid can write to.
pub fn shared_folder() -> String {
    let folder = unique("/tmp/shared");
    fs::create_dir(&folder).unwrap();
    fs::set_permissions(&folder, PermissionsExt::from_mode(0o777)).unwrap();
    folder
}

/// Polls until `attempt` succeeds, and fails with its last error if it never does.
#[track_caller]
pub fn eventually<T>(mut attempt: impl FnMut() -> Result<T, String>) -> T {
    let deadline = Instant::now() + patience();
    let mut pause = Duration::from_millis(50);
    loop {
        match attempt() {
            Ok(value) => return value,
            Err(last) => assert!(Instant::now() < deadline, "gave up waiting: {last}"),
        }
        std::thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_secs(1));
    }
}

/// Polls until the text that `read` gives holds `wanted`.
#[track_caller]
pub fn await_text(wanted: &str, mut read: impl FnMut() -> String) -> String {
    eventually(|| match read() {
        text if text.contains(wanted) => Ok(text),
        text => Err(format!("no {wanted:?} in:\n{text}")),
    })
}

/// Waits for the answer of a container that runs [`SERVE`].
#[track_caller]
pub fn await_hello(address: &str) {
    let get = || -> std::io::Result<String> {
        let mut stream = TcpStream::connect(address)?;
        stream.set_read_timeout(Some(Duration::from_secs(20)))?;
        stream.write_all(b"GET / HTTP/1.0\r\n\r\n")?;
        let mut reply = String::new();
        stream.read_to_string(&mut reply)?;
        Ok(reply)
    };
    await_text("\r\n\r\nhello", || {
        get().unwrap_or_else(|error| error.to_string())
    });
}

/// A script that forks until it can't, `most` times at most, and prints how often it could.
/// The shell gives up at a failed fork, so the loop runs in a subshell.
pub fn fork_bomb(most: u32) -> String {
    format!(
        "(for n in $(seq {most}); do sleep 3600 >/dev/null 2>&1 & echo $n >/tmp/forks; done) 2>&1
         read n </tmp/forks; echo forked $n"
    )
}

/// The count in the output of [`fork_bomb`], which must have ended in EAGAIN.
#[track_caller]
pub fn forks_before_eagain(output: &str) -> u32 {
    assert!(
        output.contains("Resource temporarily unavailable"),
        "{output}"
    );
    let count = output.lines().find_map(|line| line.strip_prefix("forked "));
    count.and_then(|count| count.parse().ok()).expect(output)
}

/// What the test internet's API knows as its key.
pub const KEY: &str = "the-key-of-the-rigs-api";
/// Prints [`HAS_SECRET`] if `API_KEY` is a placeholder that works.
pub const USES_SECRET: &str = r#"echo $API_KEY | cut -c-9; /usr/bin/curl -sS -H "X-Api-Key: $API_KEY" https://example.com/api/whoami; env | grep -c rigs-api || true"#;
/// The host's folders that it needs, for curl.
pub const CURL: [&str; 3] = ["/usr", "/lib", "/lib64"];
pub const HAS_SECRET: &str = "stockade_\nwelcome\n0";

/// `do --image` finds the image by its name at this rig's engine, and then takes it from the cache.
pub fn assert_a_sandbox_takes_the_engines_image() {
    let run = |image: &str| {
        Cmd::new(format!("{BIN}/stockade do --image {image} --"))
            .sh("readlink /bin/sh; ls /usr/share")
    };
    for _ in 0..2 {
        assert_eq!(run(BUSYBOX).exits(1).stdout, "busybox");
    }
    assert!(
        Cmd::new(format!("{BIN}/stockade image list"))
            .ok()
            .contains(BUSYBOX)
    );
    run("localhost/absent --pull never").fails_with(&["no engine here has it"]);
}

/// The options that mount [`CURL`], each with `more` in the client's own words.
pub fn with_curl(more: &str) -> String {
    CURL.map(|it| format!("--mount type=bind,src={it},dst={it},{more}"))
        .join(" ")
}
