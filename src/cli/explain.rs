//! `stockade explain`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::Global;
use super::global::Selection;
use super::output::Format;
use super::report::{self, Cell, Page, Style, plain};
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
    Ok((
        host,
        port.context("it has no port, as example.com:443 has")?,
    ))
}

pub fn run(args: Args, global: &Global) -> Result<u8> {
    let is_made_up =
        args.connect.is_some() && args.bundle.is_none() && !Path::new("config.json").exists();
    let runtime = global.runtime(&args.selection)?;
    let bundle = match is_made_up {
        true => {
            let path = runtime.store.real_path("explain")?;
            Bundle {
                spec: Spec::parse(&super::spec::example(false).to_string(), &path)?,
                path,
            }
        }
        false => Bundle::load(&args.bundle.unwrap_or(".".into()))?,
    };
    let options = RunOptions {
        no_pivot: args.no_pivot,
        builds_root: is_made_up,
        is_explained: true,
        ..RunOptions::default()
    };
    let mut explanation = explain(&runtime, bundle, options, args.syscall.as_deref())?;
    args.connect
        .map_or(Ok(()), |(host, port)| explanation.connect(&host, port))?;
    report::print(
        args.format,
        &explanation,
        if is_made_up { lay_out_answer } else { lay_out },
    )?;
    Ok(explanation.refusal.is_some().into())
}

fn lay_out(page: &mut Page, it: &Explanation) {
    let chosen = |label, name: Option<&str>, source: &Option<String>| {
        let source = format!("from {}", source.as_ref()?);
        Some(vec![Style::Heading.of(label), plain(name?), plain(source)])
    };
    let pod = it
        .pod
        .as_ref()
        .map(|pod| vec![Style::Heading.of("pod"), plain(pod)]);
    let raised = it.raised_from.map(|tier| {
        vec![
            Style::Heading.of("raised from"),
            plain(tier),
            plain("whose rules hold too"),
        ]
    });
    let head = [
        chosen("tier", it.tier.map(|tier| tier.name()), &it.tier_source),
        it.profile
            .as_ref()
            .map(|name| vec![Style::Heading.of("profile"), plain(name)]),
        raised,
        chosen(
            "backend",
            it.backend.map(|backend| backend.name()),
            &it.backend_source,
        ),
        pod,
    ];
    page.table(head.into_iter().flatten());
    let changes = it.changes.iter();
    page.section(
        &["FIELD", "CHANGE", "REASON"],
        changes.map(|change| {
            vec![
                plain(&change.field),
                plain(&change.change),
                plain(&change.reason),
            ]
        }),
    );
    let applied = it
        .layers
        .iter()
        .flat_map(|layers| applied(layers, &it.seccomp_profiles));
    let applied = applied.map(|(layer, how)| vec![plain(layer), Style::Good.of("yes"), plain(how)]);
    let absent = it.not_applied.iter();
    let absent = absent.map(|it| vec![plain(it.layer), Style::Notice.of("no"), plain(&it.reason)]);
    page.section(&["LAYER", "APPLIES", "DETAIL"], applied.chain(absent));
    if let Some((layers, uses)) = it.layers.as_ref().zip(it.secret_uses.as_ref()) {
        super::why::lay_out_secrets(page, &layers.secrets, uses);
    }
    page.notices("RELAXED BY THE POLICY", &it.relaxations);
    page.notices("WARNING", &it.warnings);
    page.section(
        &["SYSCALL", "WHEN", "ACTION", "DECIDED BY"],
        it.syscall.iter().flat_map(cases),
    );
    lay_out_answer(page, it);
}

fn lay_out_answer(page: &mut Page, it: &Explanation) {
    let connection = it.connect.iter().map(|it| {
        let result = if it.allowed {
            Style::Good.of("allowed")
        } else {
            Style::Bad.of("denied")
        };
        vec![plain(&it.destination), result, plain(&it.reason)]
    });
    page.section(&["CONNECTION", "RESULT", "DECIDED BY"], connection);
    // A workload's text is only ever in the first of its two sentences.
    if let Some((problem, fix)) = it.refusal.as_ref().map(Error::problem_and_fix) {
        let lines = match fix {
            "" => vec![format!("refused: {problem}")],
            _ => vec![format!("refused: {problem}."), fix.into()],
        };
        page.table(lines.iter().map(|line| vec![Style::Bad.of(line)]));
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
    let shared = if layers.shares_limits {
        ", shared with all in its guest"
    } else {
        ""
    };
    let at_most = |limit: Option<String>| limit.map(|it| format!("at most {it}{shared}"));
    let lifetime = layers
        .max_lifetime
        .map(Duration::from_secs_f64)
        .map(humantime::format_duration);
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
        vec![
            plain(call.name),
            plain(when),
            plain(&case.action),
            plain(profile),
        ]
    })
}
