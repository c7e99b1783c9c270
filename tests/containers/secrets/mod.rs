//! Secrets, against the API of the test internet.

mod canary;
mod clients;
mod echoes;
mod engines;
mod memory;
mod protocols;
mod refusals;

use crate::support::*;

/// As long as real keys are, so its placeholder has its length.
const KEY: &str = "sk-Canary-7Qm2Lx9Vd4Hs8Zr1Nb6Tc3Wy5Kf0";
const HOSTS: &str = "egress = ['api.example.com:*', 'other.test']";
const OPTIONS: &str = "--allow api.example.com:*,other.test --secret API_KEY@api.example.com";
const WHOAMI: &str =
    r#"curl -sS -H "Authorization: Bearer $API_KEY" https://api.example.com/api/whoami"#;

/// An internet whose API knows [`KEY`], under a policy with these keys.
fn internet(runtime: &Runtime, keys: &str) -> Internet {
    let internet = Internet::new();
    host::write(internet.folder.join("key"), KEY, 0o600);
    internet.policy(runtime, keys);
    internet
}

/// Adds `files.js` to its servers.
fn serve_files(internet: &Internet) -> Running {
    let server = Cmd::new("node").arg(programs::repository().join("tests/internet/files.js"));
    let server = internet
        .network
        .outside(server)
        .in_folder(&internet.folder)
        .spawn();
    server.stdout.wait_for("ready");
    server
}

/// `do` with the secret, up to its command.
fn sandbox(internet: &Internet, runtime: &Runtime, options: &str) -> Cmd {
    internet
        .sandbox(runtime.stockade(), &format!("{OPTIONS} {options}"))
        .env("API_KEY", KEY)
}

/// `get PATH [OPTIONS]` asks the API, with the key.
#[track_caller]
fn sh(internet: &Internet, runtime: &Runtime, script: &str) -> String {
    let get = r#"get() { path=$1; shift; curl -sS -H "X-Api-Key: $API_KEY" "$@" "https://api.example.com/api/$path"; }"#;
    sandbox(internet, runtime, "")
        .args(["bash", "-c", &format!("{get}\n{script}")])
        .run()
        .ok()
}

/// An engine's container with the host's programs, on the network, that has `value` in `API_KEY`.
fn bundle(internet: &Internet, script: &str, value: Option<&str>) -> Bundle {
    let mut bundle = internet
        .connect(Bundle::sh(script))
        .bind("/usr", "/usr", &["ro"]);
    for folder in ["/lib", "/lib64"]
        .into_iter()
        .filter(|it| std::path::Path::new(it).exists())
    {
        bundle = bundle.bind(folder, folder, &["ro"]);
    }
    let bundle = bundle
        .push("/process/env", "PATH=/bin:/usr/bin")
        .annotate("dev.stockade.secrets", "API_KEY@api.example.com");
    value.into_iter().fold(bundle, |bundle, it| {
        bundle.push("/process/env", format!("API_KEY={it}"))
    })
}

/// Each request that reached the API under this name: its client's port, and its text.
fn requests(internet: &Internet, host: &str) -> Vec<(u64, String)> {
    let log = std::fs::read_to_string(internet.folder.join("api.log")).unwrap_or_default();
    let all = log
        .lines()
        .map(|it| serde_json::from_str::<(String, u64, String)>(it).unwrap());
    Vec::from_iter(all.filter(|it| it.0 == host).map(|it| (it.1, it.2)))
}

/// The audit log's counts, as `NAME HOST MISPLACED COUNT`, in order.
fn uses(runtime: &Runtime) -> Vec<String> {
    let (lines, mut counts) = (runtime.audit(), std::collections::BTreeMap::<_, u64>::new());
    for it in lines
        .iter()
        .flat_map(|it| it["secrets"].as_array())
        .flatten()
    {
        let words = ["name", "host", "misplaced"].map(|key| it[key].as_str().unwrap_or("-"));
        *counts.entry(words.join(" ")).or_default() += it["count"].as_u64().unwrap();
    }
    Vec::from_iter(counts.iter().map(|(what, count)| format!("{what} {count}")))
}
