//! Workloads that keep every buffer of their gateway full.

use super::*;

/// In MiB, the gateway's peak and what its sockets hold, under the connections of `load.js`.
fn under_load(runtime: &Runtime, load: &str) -> (u64, u64) {
    let internet = internet(runtime, "egress = ['api.example.com:*', '203.0.113.20']");
    let _files = serve_files(&internet);
    let limit = json!([{"type": "RLIMIT_NOFILE", "soft": 4096, "hard": 4096}]);
    let bundle = bundle(&internet, "exec sleep 3600", Some(KEY))
        .bind("/etc/ssl", "/etc/ssl", &["ro"])
        .set("/process/rlimits", limit)
        .set("/linux/resources/memory/limit", 4u64 << 30);
    let container = runtime.start(&bundle);
    let cgroup = &host::cgroups_named(&format!("{}-gateway", container.id))[0];
    let members = host::read(cgroup.join("cgroup.procs"));
    let is_gateway = |pid: &u32| host::status_field(*pid, "Name").unwrap() != "stockade-keeper";
    let gateway = members
        .lines()
        .map(|it| it.parse().unwrap())
        .find(is_gateway)
        .unwrap();
    let client = runtime.cmd(["exec", &container.id, "node", "-e", include_str!("load.js")]);
    let mut client = client.args(load.split(' ')).spawn();
    client.stdout.wait_for("stalled\n");
    let mut last = None;
    wait_until("nothing moves any more", || {
        let queued = queued(&internet, gateway);
        last.replace(queued) == Some(queued)
    });
    client.send("\n");
    assert_eq!(client.wait().ok(), "stalled\nresumed");
    assert!(!host::read(runtime.path("audit.jsonl")).contains("memory is full"));
    let peak = host::status_field(gateway, "VmHWM").unwrap();
    let peak: u64 = peak.trim_end_matches(" kB").parse().unwrap();
    println!(
        "{load}: {} MiB, and {} in sockets",
        peak >> 10,
        last.unwrap() >> 20
    );
    (peak >> 10, last.unwrap() >> 20)
}

/// The bytes that the kernel holds for a process's TCP sockets. Only cgroup v2 would count them.
fn queued(internet: &Internet, pid: u32) -> u64 {
    let sockets = internet
        .network
        .inside(Cmd::new("ss").arg("-tmpnHO"))
        .run()
        .ok();
    let own = sockets
        .lines()
        .filter(|line| line.contains(&format!("pid={pid},")));
    let fields = own.flat_map(|line| line.split_once("skmem:(").unwrap().1.split(','));
    fields
        .filter_map(|it| it.strip_prefix(['r', 'w'])?.parse::<u64>().ok())
        .sum()
}

#[on(standard)]
fn as_many_slow_downloads_as_may_be_decrypted_are_held_back_and_go_on(runtime: &Runtime) {
    let (peak, _) = under_load(runtime, "http2=256");
    assert!(peak < 128, "{peak} MiB");
}

#[on(standard)]
fn the_gateway_keeps_to_its_budget_at_every_limit_at_once(runtime: &Runtime) {
    let load =
        "gzip=4 streams=8 uploads=8 http2=108 websocket=64 http1=64 plain=384 heads=384 udp=256";
    let (peak, sockets) = under_load(runtime, load);
    assert!(peak < 240 && sockets < 448, "{peak} and {sockets} MiB");
}

#[on(standard)]
fn requests_that_the_gateway_has_no_memory_for_get_503_and_are_recorded(runtime: &Runtime) {
    let internet = internet(runtime, "");
    let _files = serve_files(&internet);
    // An upload of unknown length can't wait for its turn, and counts for 192 KiB until it is answered.
    let script = r#"
for (let connection = 0; connection < 11; connection++) {
  const session = require("http2").connect("https://api.example.com:8443");
  for (let stream = 0; stream < 100; stream++) {
    session.request({ ":path": "/never", ":method": "POST" }).on("response", function (head) {
      this.on("data", (body) => { console.log(head[":status"], `${body}`); process.exit(); });
    });
  }
}"#;
    let client = sandbox(&internet, runtime, "").args(["node", "-e", script]);
    let reason = "the gateway's memory is full";
    assert_eq!(
        client.run().ok().trim(),
        format!("503 stockade: denied: {reason}")
    );
    assert_contains(&host::read(runtime.path("audit.jsonl")), reason);
}
