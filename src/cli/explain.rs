//! `stockade explain`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::global::{Global, Selection};
use super::output::{self, Cell, Format, Page, Style, row};
use base::error::{Context, Error, Result};
use base::units::show_size;
use bundle::{Bundle, Spec};
use egress::Host;
use evidence::explain::{Explanation, Syscall, explain};
use runtime::audit::{Isolation, Summary};
use runtime::store::RunOptions;

#[derive(clap::Args)]
#[command(after_help = "Exits with 1 if the bundle would be refused.")]
pub struct Args {
    /// The folder that holds config.json [default: this one. --connect needs none]
    #[arg(short, long, value_name = "DIR")]
    bundle: Option<PathBuf>,
    #[command(flatten)]
    selection: Selection,
    /// Also say what the seccomp filter does with this system call
    #[arg(long, value_name = "NAME")]
    syscall: Option<String>,
    /// Also say which egress rule decides about this connection
    #[arg(long, value_name = "HOST:PORT", value_parser = destination)]
    connect: Option<(Host, u16)>,
    /// As for create
    #[arg(long)]
    no_pivot: bool,
    /// The format of the explanation
    #[arg(short, long, value_enum, default_value_t)]
    format: Format,
}

fn destination(text: &str) -> Result<(Host, u16)> {
    let (host, port) = Host::with_port(text)?;
    let port = port.context("it has no port, as example.com:443 has")?;
    Ok((host, port))
}

pub fn run(args: Args, global: &Global) -> Result<u8> {
    let uses_example =
        args.connect.is_some() && args.bundle.is_none() && !Path::new("config.json").exists();
    let runtime = global.runtime(&args.selection)?;
    let bundle = match uses_example {
        true => {
            let path = runtime.store.real_path("explain")?;
            let spec = Spec::parse(&super::spec::example(false).to_string(), &path)?;
            Bundle { spec, path }
        }
        false => Bundle::load(&args.bundle.unwrap_or(".".into()))?,
    };
    let options = RunOptions {
        no_pivot: args.no_pivot,
        builds_root: uses_example,
        is_explained: true,
        ..RunOptions::default()
    };
    let mut explanation = explain(&runtime, bundle, options, args.syscall.as_deref())?;
    if let Some((host, port)) = args.connect {
        explanation.connect(&host, port)?;
    }
    let lay_out = match uses_example {
        true => lay_out_answer,
        false => lay_out,
    };
    output::print_evidence(args.format, &explanation, lay_out)?;
    Ok(explanation.refusal.is_some().into())
}

fn lay_out(page: &mut Page, it: &Explanation) {
    let label = |text| Style::Heading.of(text);
    let mut head = Vec::new();
    if let (Some(tier), Some(source)) = (it.tier, &it.tier_source) {
        head.push(row![label("tier"), tier, format!("from {source}")]);
    }
    head.extend(it.profile.iter().map(|name| row![label("profile"), name]));
    if let Some(tier) = it.raised_from {
        head.push(row![label("raised from"), tier, "whose rules hold too"]);
    }
    if let (Some(backend), Some(source)) = (it.backend, &it.backend_source) {
        head.push(row![label("backend"), backend, format!("from {source}")]);
    }
    head.extend(it.pod.iter().map(|pod| row![label("pod"), pod]));
    page.table(head);
    let changes = it.changes.iter();
    let changes = changes.map(|it| row![&it.field, &it.change, &it.reason]);
    page.section(&["FIELD", "CHANGE", "REASON"], changes);
    if let Some(layers) = &it.layers {
        let applied = applied(layers, &it.seccomp_profiles).into_iter();
        let applied = applied.map(|(layer, how)| row![layer, Style::Good.of("yes"), how]);
        let absent = it.not_applied.iter();
        let absent = absent.map(|it| row![it.layer, Style::Notice.of("no"), &it.reason]);
        page.section(&["LAYER", "APPLIES", "DETAIL"], applied.chain(absent));
        if let Some(uses) = &it.secret_uses {
            super::why::lay_out_secrets(page, &layers.secrets, uses);
        }
    }
    page.notices("RELAXED BY THE POLICY", &it.relaxations);
    page.notices("WARNING", &it.warnings);
    let cases = it.syscall.iter().flat_map(cases);
    page.section(&["SYSCALL", "WHEN", "ACTION", "DECIDED BY"], cases);
    lay_out_answer(page, it);
}

fn lay_out_answer(page: &mut Page, it: &Explanation) {
    let connection = it.connect.iter().map(|it| match it.allowed {
        true => row![&it.destination, Style::Good.of("allowed"), &it.reason],
        false => row![&it.destination, Style::Bad.of("denied"), &it.reason],
    });
    page.section(&["CONNECTION", "RESULT", "DECIDED BY"], connection);
    // Of a refusal's two sentences, only the problem can quote the workload.
    if let Some((problem, fix)) = it.refusal.as_ref().map(Error::problem_and_fix) {
        let lines = match fix {
            "" => vec![format!("refused: {problem}")],
            _ => vec![format!("refused: {problem}."), fix.into()],
        };
        page.table(lines.iter().map(|line| row![Style::Bad.of(line)]));
    }
}

fn applied(layers: &Summary, profiles: &[String]) -> Vec<(&'static str, String)> {
    let capabilities = match Vec::from_iter(layers.capabilities.iter().cloned()) {
        kept if kept.is_empty() => "none are kept".into(),
        kept => format!("only {}", kept.join(" ")),
    };
    let namespaces = [
        (Isolation::New, "new"),
        (Isolation::Joined, "joined"),
        (Isolation::Inherited, "inherited"),
    ];
    let namespaces = namespaces.into_iter().filter_map(|(wanted, label)| {
        let kinds = layers.namespaces.iter().filter(|(_, how)| **how == wanted);
        let names: Vec<&str> = kinds.map(|(kind, _)| kind.name()).collect();
        (!names.is_empty()).then(|| format!("{label}: {}", names.join(" ")))
    });
    let when = |applies: bool, text: &str| applies.then(|| text.to_owned());
    let shared = when(layers.shares_limits, ", shared with all in its guest").unwrap_or_default();
    let at_most = |limit: Option<String>| limit.map(|it| format!("at most {it}{shared}"));
    let lifetime = layers.max_lifetime.map(Duration::from_secs_f64);
    let lifetime = lifetime.map(humantime::format_duration);
    #[rustfmt::skip]
    let rows = [
        ("user", Some(format!("uid {}, gid {}", layers.uid, layers.gid))),
        ("host_ids", layers.host_ids.map(|it| it.to_string())),
        ("capabilities", Some(capabilities)),
        ("namespaces", Some(namespaces.collect::<Vec<_>>().join("; "))),
        ("no_new_privs", when(layers.no_new_privs, "no program gains privileges")),
        ("seccomp", when(layers.seccomp, &profiles.join(" and "))),
        ("landlock", when(layers.landlock, "writes only to writable mounts")),
        ("read_only_root", when(layers.read_only_root, "the image can't be written")),
        ("pids", at_most(layers.pids.map(|count| count.to_string()))),
        ("memory", at_most(layers.memory.map(show_size))),
        ("watched_memory", layers.watched_memory.map(|it| format!("killed once seen above {}, which no kernel enforces", show_size(it)))),
        ("cpus", at_most(layers.cpus.map(|cpus| cpus.to_string()))),
        ("local_access", layers.local_access.as_ref().map(ToString::to_string)),
        ("egress", layers.egress.as_ref().map(ToString::to_string)),
        ("secrets", when(!layers.secrets.is_empty(), &Vec::from_iter(layers.secrets.iter().map(ToString::to_string)).join(" "))),
        ("max_lifetime", lifetime.map(|time| format!("killed after {time}"))),
    ];
    Vec::from_iter(rows.into_iter().filter_map(|(it, how)| Some((it, how?))))
}

fn cases(call: &Syscall) -> impl Iterator<Item = Vec<Cell>> {
    call.cases.iter().map(|case| {
        let when = match &case.conditions[..] {
            [] if call.cases.len() == 1 => "always".into(),
            [] => "otherwise".into(),
            conditions => conditions.join(" and "),
        };
        let profile = case.profile.as_deref().unwrap_or("there is no filter");
        row![call.name, when, &case.action, profile]
    })
}
