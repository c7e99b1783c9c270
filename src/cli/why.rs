//! `stockade why`.

use super::Global;
use super::global::Selection;
use super::output::Format;
use super::report::{self, Page, Style, plain};
use base::error::{Error, Result};
use egress::secret::{Grant, Place};
use egress::tally::{Misplaced, SecretUse};
use evidence::why::{self, Account, Answer};
use runtime::container;

#[derive(clap::Args)]
pub struct Args {
    /// A container's id or the start of it, a Docker name, a pod as NAME or NAMESPACE/NAME, or a sandbox
    name: String,
    /// Print the narrowest egress list that covers what it reached
    #[arg(long)]
    suggest: bool,
    /// The format of the answer
    #[arg(short, long, value_enum, default_value_t)]
    format: Format,
}

pub fn run(args: Args, global: &Global) -> Result<u8> {
    let answer = why::answer(&global.runtime(&Selection::default())?, &args.name)?;
    report::print(
        args.format,
        &answer,
        if args.suggest { lay_out_list } else { lay_out },
    )
    .map(|()| 0)
}

/// An engine shows only the error, and its user may never have heard of the tier.
pub fn hint(error: Error, id: &str, global: &Global) -> Error {
    let is_explained = || {
        global
            .runtime(&Selection::default())
            .and_then(|it| why::answer(&it, id))
            .is_ok_and(|it| it.has_findings())
    };
    if !error.is_refusal() && !container::is_unreadable(&error) || !is_explained() {
        return error;
    }
    let short = if id.len() == 64 { &id[..12] } else { id };
    error.with_hint(&format!(
        "For the cause and the fix, run: stockade why {short}"
    ))
}

fn lay_out(page: &mut Page, answer: &Answer) {
    for it in &answer.containers {
        page.table(head(it));
        for (heading, is_guess) in [
            ("WHAT HAPPENED", false),
            ("IF IT FAILED, LIKELY CAUSES", true),
        ] {
            let rows = it
                .findings
                .iter()
                .filter(|it| it.is_guess == is_guess)
                .flat_map(|finding| {
                    let fix = finding
                        .fix
                        .as_ref()
                        .map(|fix| vec![plain(""), plain(format_args!("Fix: {fix}"))]);
                    [vec![Style::Notice.of(finding.kind), plain(&finding.what)]]
                        .into_iter()
                        .chain(fix)
                });
            page.section(&[heading], rows);
        }
        lay_out_secrets(page, &it.secrets, &it.secret_uses);
    }
}

/// Each host of each secret, and then wherever else a placeholder went.
pub fn lay_out_secrets(page: &mut Page, secrets: &[Grant], uses: &[SecretUse]) {
    let is_used = |name: &str, host: &Place| {
        uses.iter()
            .any(|it| it.name == name && it.host == host.name.as_str() && it.misplaced.is_none())
    };
    let unused = secrets.iter().flat_map(|it| {
        it.hosts
            .iter()
            .filter(|host| !is_used(&it.name, host))
            .map(|host| vec![plain(&it.name), plain(host), plain(0), plain("not used")])
    });
    let used = uses.iter().map(|it| {
        let outcome = match it.misplaced {
            None => Style::Good.of("replaced"),
            Some(Misplaced::Url) => Style::Notice.of("not replaced: in a URL"),
            Some(Misplaced::Body) => Style::Notice.of("not replaced: in a body"),
            Some(Misplaced::OtherHost) => Style::Notice.of("not replaced: not its host"),
            Some(Misplaced::Unencrypted) => Style::Notice.of("not replaced: unencrypted"),
        };
        vec![plain(&it.name), plain(&it.host), plain(it.count), outcome]
    });
    page.section(
        &["SECRET", "HOST", "SENT", "PLACEHOLDER"],
        unused.chain(used),
    );
}

fn head(it: &Account) -> impl Iterator<Item = Vec<report::Cell>> {
    let tier = it.tier.map(|tier| match (&it.profile, it.backend) {
        (Some(profile), Some(backend)) => format!("{tier} ({backend}), profile {profile}"),
        (None, Some(backend)) => format!("{tier} ({backend})"),
        _ => tier.to_string(),
    });
    let name = it.pod.as_ref().map(ToString::to_string).or(it.name.clone());
    let rows = [
        ("container", Some(it.id.clone())),
        ("name", name),
        ("created", Some(it.created.clone())),
        ("tier", tier),
        ("outcome", Some(it.outcome.clone())),
    ];
    rows.into_iter()
        .filter_map(|(label, text)| Some(vec![Style::Heading.of(label), plain(text?)]))
}

/// It can be pasted into a policy as it is.
fn lay_out_list(page: &mut Page, answer: &Answer) {
    let list = &answer.suggestion;
    let rules = list
        .egress
        .as_ref()
        .map(|rules| format!("egress = {rules:?}"));
    let notes = list.notes.iter().map(|it| format!("# {it}"));
    page.table(notes.chain(rules).map(|line| vec![plain(line)]));
    let heading = (!list.denied.is_empty())
        .then(|| "# Denied, and not in the list. Review each before you add it:".into());
    let denied = list
        .denied
        .iter()
        .map(|it| format!("#   {} ({})", it.destination, why::times(it.count)));
    page.table(
        heading
            .into_iter()
            .chain(denied)
            .map(|line: String| vec![plain(line)]),
    );
}
