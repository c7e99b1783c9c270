//! The fuzzer's targets, which cover every parser of this project's own.
//!
//! An error is a fine answer to any input. A panic, a hang or a broken promise is a finding.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::LazyLock;
use std::time::Duration;

use base::error::Result;
use base::link::{Ends, Mux, Side};
use base::mirror::Mirror;
use base::process::Channel;
use base::{input, units};
use bundle::{Process, Resources, Spec};
use egress::{Host, Rule};
use linux::enforce::cgroup::Cgroup;
use linux::enforce::passwd::Passwd;
use linux::network::resolvers::ResolvConf;
use policy::{Confined, Facts, Handler, Layers, Policy, Tier, invariants};
use runtime::backend::protocol::Reply;
use runtime::plan::{Plan, ProcessPlan};
use runtime::store::{Record, format};
use sandbox::Volume;
use seccomp::{Filter, Profile, explain};

const SAMPLE: &str = include_str!("seeds/bundle/container");

pub type Target = fn(&[u8]);

/// The target that takes the inputs in `fuzz/seeds/NAME`.
pub fn target(name: &str) -> Option<Target> {
    match name {
        "bundle" => Some(bundle),
        "seccomp" => Some(seccomp),
        "settings" => Some(settings),
        "runtime" => Some(runtime),
        "stream" => Some(gateway::fuzz::stream),
        "packet" => Some(gateway::fuzz::packet),
        "decrypted" => Some(gateway::fuzz::decrypted),
        "hosts" => Some(hosts),
        _ => None,
    }
}

fn text(bytes: &[u8]) -> String {
    input::read_text(bytes, input::MIB).unwrap_or_default()
}

fn spec(text: &str) -> Result<Spec> {
    Spec::parse(text, Path::new("/bundle"))
}

/// A `config.json`, a process file and a resources file, a line each, through policy and plan.
fn bundle(bytes: &[u8]) {
    static POLICY: LazyLock<Policy> = LazyLock::new(|| {
        let text = "[tiers.untrusted]\nmemory_max = '1g'\nread_only_root = true\nkeep_capabilities = ['kill']";
        Policy::parse(text, Path::new("/policy")).expect("a valid policy")
    });
    let text = text(bytes);
    let mut lines = text.lines();
    let [config, process, changes] = [(); 3].map(|()| lines.next().unwrap_or_default());
    let Ok(spec) = spec(config) else { return };
    Cgroup::fuzz(&spec);
    for container in Tier::ALL
        .iter()
        .filter_map(|&tier| confine(&spec, tier, &POLICY))
    {
        let _ = Plan::new(&container);
        let exec = Process::parse(process)
            .ok()
            .and_then(|it| invariants::exec(&container, it));
        let _ = exec.as_ref().map(ProcessPlan::new);
        if let Ok(changes) = Resources::read(changes.as_bytes()) {
            invariants::update(container, changes);
        }
    }
}

fn confine(spec: &Spec, tier: Tier, policy: &Policy) -> Option<Confined> {
    let handler = Handler {
        tiers: vec![tier.to_string()],
        ..Handler::default()
    };
    let facts = Facts {
        landlock_abi: 6,
        ..Facts::default()
    };
    let choice = policy::choose(policy, &handler, spec, &facts.joins).ok()?;
    assert!(choice.tier >= tier);
    invariants::confine(spec.clone(), &choice, policy, &facts)
}

/// A profile, read as a bundle's and as an operator's, compiled alone and with a tier's.
fn seccomp(bytes: &[u8]) {
    static TIER: LazyLock<Profile> = LazyLock::new(|| Profile::standard().expect("built in"));
    let text = text(bytes);
    let of_bundle = serde_json::from_str(&text).map_err(Into::into);
    let of_bundle = of_bundle.and_then(|profile| Profile::from_spec(&profile));
    let of_operator = Profile::parse(&text).map(|profile| vec![profile]);
    let merged = of_bundle.map(|profile| vec![profile, TIER.clone()]);
    for profiles in [of_operator, merged].into_iter().flatten() {
        if let Ok(filter) = Filter::compile(&profiles) {
            let _ = explain(&profiles, "socket");
            let layers = Layers {
                filter: Some(filter),
                ..Layers::default()
            };
            let stored = serde_json::to_vec(&format::Layers::of(&layers)).expect("encoding");
            assert_eq!(
                serde_json::from_slice::<format::Layers>(&stored)
                    .expect("decoding")
                    .back(),
                layers
            );
        }
    }
}

/// What an operator or an image writes. The first byte picks the parser.
fn settings(bytes: &[u8]) {
    let Some((parser, bytes)) = bytes.split_first() else {
        return;
    };
    let (text, folder) = (text(bytes), Path::new("/usr/bin"));
    match parser {
        b'P' => {
            if let Ok(policy) = Policy::parse(&text, folder) {
                let spec = spec(SAMPLE.lines().next().unwrap_or_default()).expect("a valid sample");
                for tier in Tier::ALL {
                    confine(&spec, tier, &policy);
                }
            }
        }
        b'U' => {
            let _ = (
                units::duration(&text),
                text.parse::<Volume>(),
                cli::parse_signal(&text),
            );
            // Beyond that, a size is rounded like a float.
            if let Ok(size @ ..0x20_0000_0000_0000) = units::size(&text) {
                let shown = units::show_size(size).replace("bytes", "");
                assert_eq!(units::size(&shown), Ok(size));
            }
        }
        b'W' => {
            let once = Passwd::from(bytes.to_vec()).with_user(7, 8, "/home");
            let passwd = Passwd::from(once.clone());
            assert!(passwd.home(7).is_none_or(|home| !home.contains(&0)));
            assert_eq!(passwd.with_user(7, 8, "/home"), once);
        }
        b'D' => merges_once(&text, |text| setup::docker::merge(text, folder, &[])),
        b'C' => merges_once(&text, |text| {
            setup::containerd::merge(text, folder, &[], None, &Default::default())
        }),
        b'O' => merges_once(&text, |text| {
            setup::crio::merge(text, folder, &[], Some("/conmon"))
        }),
        b'K' => merges_once(&text, |text| {
            setup::kubernetes::merge(text, &Policy::default())
        }),
        _ => {}
    }
}

/// An annotation's rule or secrets, a host in traffic, and the `resolv.conf` of a pod's author.
fn hosts(bytes: &[u8]) {
    let text = text(bytes);
    if let Ok(rule) = text.parse::<Rule>() {
        assert_eq!(rule.to_string().parse(), Ok(rule));
    }
    if let Ok((host, _)) = Host::with_port(&text) {
        assert_eq!(Host::with_port(&format!("{host}:1")), Ok((host, Some(1))));
    }
    ResolvConf::parse(&text);
    if let Ok(grants) = egress::secret::list(text.split_whitespace()) {
        let again = Vec::from_iter(grants.iter().map(ToString::to_string));
        assert_eq!(
            egress::secret::list(again.iter().map(String::as_str)),
            Ok(grants)
        );
    }
}

fn merges_once(text: &str, merge: impl Fn(&str) -> Result<String>) {
    if let Ok(merged) = merge(text) {
        assert_eq!(merge(&merged), Ok(merged));
    }
}

/// What Stockade itself wrote, or a guest claims that it did: a record, a reply or frames.
fn runtime(bytes: &[u8]) {
    if let Ok(record) = Record::parse(bytes) {
        let _ = Plan::new(&record.confined);
        let stored = Record::parse(&record.encode().expect("encoding")).expect("decoding");
        assert_eq!(stored.spec(), record.spec());
    }
    let from_guest = || {
        let (ours, mut theirs) = UnixStream::pair().expect("a socket pair");
        theirs.write_all(bytes).expect("room in the socket");
        ours
    };
    let channel = Channel::from(from_guest())
        .bounded(1 << 16, Duration::from_secs(60))
        .expect("a channel");
    while let Ok(Some(_)) = channel.receive::<Reply>() {}

    let mut mux = Mux::new(Side::Host, from_guest().into()).expect("a link");
    let null = || std::fs::File::open("/dev/null").expect("/dev/null").into();
    for stdio in [None, Some([null(), null(), null()])] {
        let control = null();
        mux.open(Ends { control, stdio }).expect("a session");
    }
    while mux.turn(Vec::new(), None, None).is_ok() {}
}
