//! What an egress list costs: a start, a byte, a connection, and the gateway's memory.

use std::fs;
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::Duration;

use serde_json::json;

use crate::Result;
use crate::bundle::{Bundle, SCRATCH, rootfs};
use crate::report::Target::{AtLeast, AtMost};
use crate::report::{Pace, Report, contender};
use crate::resources::{printed, private_kib};
use crate::runtime::{Runtime, succeed};

const HOST: &str = "kept.example.com";
const RULE: &str = "kept.example.com:9000";
pub const PROXY: &str = "203.0.113.20";
const ROUTES: [&str; 3] = ["open", "gateway", "tinyproxy"];

/// Two pods, each with a link of its own to the test internet.
const NETWORKS: &str = "ip netns add internet; ip -n internet link set lo up; number=0
    for pod in open listed; do
      number=$((number + 1)); ip netns add $pod
      ip -n $pod link add eth0 type veth peer name $pod netns internet
      ip -n $pod address add 10.7.$number.2/24 dev eth0; ip -n internet address add 10.7.$number.1/24 dev $pod
      ip -n $pod link set lo up; ip -n $pod link set eth0 up; ip -n internet link set $pod up
      ip -n $pod route add default via 10.7.$number.1
    done";

pub fn with_list(mut bundle: Bundle) -> Bundle {
    bundle.0["annotations"] = json!({"dev.stockade.egress": RULE});
    bundle
}

pub fn start(report: &mut Report) -> Result<()> {
    let bundle = || Bundle::new(&["/bin/true"])?.with_profile();
    let (open, listed) = (bundle()?.write()?, with_list(bundle()?).write()?);
    let (ours, crun) = (Runtime::stockade("standard")?, Runtime::peer("crun")?);
    let contenders = vec![
        contender("with a list", || ours.time_run(&listed)),
        contender("with none", || ours.time_run(&open)),
        contender("crun", || crun.time_run(&open)),
    ];
    report
        .race(
            "run in standard, after a pause",
            "ms",
            200,
            Pace::Paused,
            contenders,
        )?
        .ratio("with a list", "crun", Some(AtMost(0.6)))
        .ratio("with a list", "with none", None);
    Ok(())
}

/// A server in the test internet.
pub struct Server(Child);

impl Server {
    pub fn start(command: &[&str]) -> Result<Self> {
        let mut nsenter = Command::new("nsenter");
        nsenter
            .arg("--net=/run/netns/internet")
            .args(command)
            .stdout(Stdio::null());
        Ok(Self(nsenter.spawn()?))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// The servers of the test internet, whose networks go with them: the engines' rig makes its own.
pub struct Internet(Vec<Server>);

impl Drop for Internet {
    fn drop(&mut self) {
        self.0.clear();
        for name in ["internet", "open", "listed"] {
            let _ = succeed(Command::new("ip").args(["netns", "delete", name]));
        }
    }
}

pub fn start_internet() -> Result<Internet> {
    let (traffic, settings) = (
        rootfs()?.join("bin/traffic"),
        format!("{SCRATCH}/tinyproxy.conf"),
    );
    succeed(Command::new("sh").args(["-ec", NETWORKS]))?;
    fs::write("/etc/resolv.conf", "nameserver 203.0.113.53\n")?;
    // The proxy caches no answer, so it is spared the resolver.
    fs::write(
        "/etc/hosts",
        format!("127.0.0.1 localhost\n203.0.113.10 {HOST}\n"),
    )?;
    fs::write(
        &settings,
        "Port 8888\nLogLevel Critical\nMaxClients 100\nTimeout 60\n",
    )?;
    let up = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/internet/up");
    Ok(Internet(vec![
        Server::start(&[up, &format!("{SCRATCH}/internet")])?,
        Server::start(&[&traffic.to_string_lossy(), "serve"])?,
        Server::start(&["tinyproxy", "-d", "-c", &settings])?,
    ]))
}

fn in_pod(name: &str) -> Result<Bundle> {
    let mut bundle = Bundle::new(&["/bin/sleep", "10000"])?.with_profile()?;
    let namespaces = bundle.0["linux"]["namespaces"]
        .as_array_mut()
        .into_iter()
        .flatten();
    for namespace in namespaces.filter(|it| it["type"] == "network") {
        namespace["path"] = json!(format!("/run/netns/{name}"));
    }
    fs::copy("/etc/resolv.conf", rootfs()?.join("etc/resolv.conf"))?;
    Ok(bundle)
}

pub fn traffic(report: &mut Report) -> Result<()> {
    let (_servers, ours) = (start_internet()?, Runtime::stockade("standard")?);
    let open = ours.start(&in_pod("open")?.write()?)?;
    let listed = ours.start(&with_list(in_pod("listed")?).write()?)?;
    // With a single gateway, the pages of the binary would count as its own.
    let second = ours.start(&with_list(Bundle::new(&["/bin/sleep", "10000"])?).write()?)?;
    let client = |route: &str, mode: &[&str]| {
        let id = if route == "gateway" { &listed } else { &open };
        let mut command = ours.command(&["exec", id, "/bin/traffic"]);
        printed(
            command
                .args(mode)
                .arg(HOST)
                .args((route == "tinyproxy").then_some(PROXY)),
        )
    };
    let is_up = |_: &u32| {
        client("open", &["connect", "1"])
            .inspect_err(|_| sleep(Duration::from_millis(100)))
            .is_ok()
    };
    (0..100)
        .find(is_up)
        .ok_or("the test internet did not come up")?;

    let gateway =
        succeed(Command::new("pgrep").args(["--oldest", "--full", "^/stockade-gateway"]))?;
    let (count, mut rows) = (report.count(50_000), Vec::new());
    rows.push(("at its start".into(), vec![private_kib(gateway.trim())?]));
    let mut total = 0;
    for more in [100, count - 100, count] {
        client("gateway", &["connect", &more.to_string()])?;
        total += more;
        rows.push((
            format!("after {total} connections"),
            vec![private_kib(gateway.trim())?],
        ));
    }
    let table = report.table("private memory of an idle gateway", "KiB", rows);
    let (early, last) = (table.rows[1].median, table.rows[3].median);
    table
        .judge("at the end, in MiB", last / 1024.0, Some(AtMost(3.0)))
        .judge("at the end / after 100", last / early, Some(AtMost(1.1)));

    let routes = |mode: &'static [&str]| {
        ROUTES
            .map(|route| contender(route, move || client(route, mode)))
            .into()
    };
    report
        .race(
            "one download of 1 GiB",
            "MiB/s",
            9,
            Pace::Paused,
            routes(&["bulk"]),
        )?
        .ratio("gateway", "open", Some(AtLeast(0.7)))
        .ratio("gateway", "tinyproxy", Some(AtLeast(1.0)));
    let table = report.race(
        "a new connection, of 500 in a row",
        "us",
        20,
        Pace::Paused,
        routes(&["connect", "500"]),
    )?;
    let added = |route| table.median(route) - table.median("open");
    let ratio = added("gateway") / added("tinyproxy");
    table.judge(
        "added by the gateway / added by tinyproxy",
        ratio,
        Some(AtMost(0.5)),
    );
    [open, listed, second]
        .iter()
        .try_for_each(|id| ours.delete(id).map(drop))
}
