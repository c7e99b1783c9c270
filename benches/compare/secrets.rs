//! What a secret costs: a start, and a request.

use std::fs;
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use serde_json::json;

use crate::Result;
use crate::bundle::{Bundle, SCRATCH};
use crate::egress::{PROXY, Server, start_internet, with_list};
use crate::report::Target::AtMost;
use crate::report::{Pace, Report, contender};
use crate::runtime::{Runtime, succeed};

/// The one that the test internet's API knows.
const KEY: &str = "the-key-of-the-rigs-api";
const SECRET: &str = "API_KEY@kept.example.com";
const REQUESTS: usize = 500;

pub fn measure(report: &mut Report) -> Result<()> {
    let ours = Runtime::stockade("standard")?;
    let bundle = || {
        Ok::<_, Box<dyn std::error::Error + Send + Sync>>(with_list(
            Bundle::new(&["/bin/true"])?.with_profile()?,
        ))
    };
    let mut secret = bundle()?;
    secret.0["annotations"]["dev.stockade.secrets"] = json!(SECRET);
    secret.0["process"]["env"]
        .as_array_mut()
        .ok_or("the bundle has no environment")?
        .push(json!(format!("API_KEY={KEY}")));
    let (listed, secret) = (bundle()?.write()?, secret.write()?);
    let contenders = vec![
        contender("with a secret", || ours.time_run(&secret)),
        contender("with a list", || ours.time_run(&listed)),
    ];
    let table = report.race(
        "run in standard with a secret, after a pause",
        "ms",
        200,
        Pace::Paused,
        contenders,
    )?;
    let added = table.median("with a secret") - table.median("with a list");
    table.ratio("with a secret", "with a list", None).judge(
        "added by the secret, in ms",
        added,
        Some(AtMost(5.0)),
    );
    requests(report, &ours)
}

/// The median of one `curl`'s requests after its first, in microseconds. Each must have carried the key.
fn ask(mut before: Command, key: &str, options: &str) -> Result<f64> {
    let script = format!(
        "curl -sS {options} -H \"X-Api-Key: {key}\" -w '%{{time_total}}\\n' 'https://kept.example.com/api/whoami?[0-{REQUESTS}]'"
    );
    let printed = succeed(before.args(["sh", "-c", &script]))?;
    let mut times = printed
        .split("welcome\n")
        .skip(2)
        .map(|it| it.trim().parse())
        .collect::<std::result::Result<Vec<f64>, _>>()?;
    times.sort_by(f64::total_cmp);
    (times.len() == REQUESTS)
        .then(|| times[REQUESTS / 2] * 1e6)
        .ok_or_else(|| "the key did not reach the API".into())
}

fn requests(report: &mut Report, ours: &Runtime) -> Result<()> {
    let _internet = start_internet()?;
    let (authority, policy, settings) = (
        format!("{SCRATCH}/internet/ca.pem"),
        format!("{SCRATCH}/secret.toml"),
        format!("{SCRATCH}/mitmproxy"),
    );
    fs::write(
        &policy,
        format!("audit_log = 'off'\n[gateway]\nca_file = {authority:?}\n"),
    )?;
    let in_pod = || {
        let mut command = Command::new("nsenter");
        command.arg("--net=/run/netns/open").env("API_KEY", KEY);
        command
    };
    let await_up = |ask: &dyn Fn() -> Result<f64>| {
        (0..300)
            .find(|_| {
                ask()
                    .inspect_err(|_| sleep(Duration::from_millis(100)))
                    .is_ok()
            })
            .ok_or("a server did not come up")
    };
    let direct = || ask(in_pod(), KEY, &format!("--cacert {authority}"));
    await_up(&direct)?;
    let options = [
        format!("--set=confdir={settings}"),
        format!("--set=ssl_verify_upstream_trusted_ca={authority}"),
        format!("--modify-headers=/~q/X-Api-Key/{KEY}"),
    ];
    let _proxy = Server::start(&[
        "mitmdump",
        "--quiet",
        "--listen-port=8899",
        &options[0],
        &options[1],
        &options[2],
    ])?;
    let proxied = || {
        ask(
            in_pod(),
            "placeholder",
            &format!("--proxy {PROXY}:8899 --cacert {settings}/mitmproxy-ca-cert.pem"),
        )
    };
    await_up(&proxied)?;
    let gateway = || {
        let (mut command, stockade) = (
            in_pod(),
            ours.command(&[
                "--policy",
                &policy,
                "do",
                "--allow=kept.example.com",
                "--secret",
                SECRET,
                "--",
            ]),
        );
        command
            .arg(stockade.get_program())
            .args(stockade.get_args());
        ask(command, "$API_KEY", "")
    };
    let contenders = vec![
        contender("direct", direct),
        contender("gateway", gateway),
        contender("mitmproxy", proxied),
    ];
    let table = report.race(
        "a request on a kept-alive HTTPS connection",
        "us",
        9,
        Pace::Paused,
        contenders,
    )?;
    let added = |route| table.median(route) - table.median("direct");
    let ratio = added("gateway") / added("mitmproxy");
    table.judge(
        "added by the gateway / added by mitmproxy",
        ratio,
        Some(AtMost(0.2)),
    );
    Ok(())
}
