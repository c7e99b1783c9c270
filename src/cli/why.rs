//! `stockade why`.

use super::Global;
use super::output::{self, Cell, Format, Page, Style, row};
use base::error::{Error, Result};
use egress::secret::Grant;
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
    let answer = why::answer(&global.usual_runtime()?, &args.name)?;
    let lay_out = if args.suggest { lay_out_list } else { lay_out };
    output::print_evidence(args.format, &answer, lay_out).map(|()| 0)
}

/// Points to `why` if that has something to say. An engine shows only the error, and its user may never have
/// heard of the tier.
pub fn hint(error: Error, id: &str, global: &Global) -> Error {
    let answer = || why::answer(&global.usual_runtime()?, id);
    let may_be_the_tier = error.is_refusal() || container::is_unreadable(&error);
    if !may_be_the_tier || !answer().is_ok_and(|it| it.has_findings()) {
        return error;
    }
    let short = if id.len() == 64 { &id[..12] } else { id };
    let hint = format!("For the cause and the fix, run: stockade why {short}");
    error.with_hint(&hint)
}

fn lay_out(page: &mut Page, answer: &Answer) {
    for account in &answer.containers {
        page.table(head(account));
        let (mut facts, mut guesses) = (Vec::new(), Vec::new());
        for it in &account.findings {
            let rows = match it.is_guess {
                true => &mut guesses,
                false => &mut facts,
            };
            rows.push(row![Style::Notice.of(it.kind), &it.what]);
            rows.extend(it.fix.iter().map(|fix| row!["", format!("Fix: {fix}")]));
        }
        page.section(&["WHAT HAPPENED"], facts);
        page.section(&["IF IT FAILED, LIKELY CAUSES"], guesses);
        lay_out_secrets(page, &account.secrets, &account.secret_uses);
    }
}

/// Each host of each secret, and then wherever else a placeholder went.
pub fn lay_out_secrets(page: &mut Page, secrets: &[Grant], uses: &[SecretUse]) {
    let mut rows = Vec::new();
    for Grant { name, hosts, .. } in secrets {
        for host in hosts {
            let mut replaced = uses.iter().filter(|it| it.misplaced.is_none());
            if !replaced.any(|it| it.name == *name && it.host == host.name.as_str()) {
                rows.push(row![name, host, 0, "not used"]);
            }
        }
    }
    for it in uses {
        let outcome = match it.misplaced {
            None => Style::Good.of("replaced"),
            Some(Misplaced::Url) => Style::Notice.of("not replaced: in a URL"),
            Some(Misplaced::Body) => Style::Notice.of("not replaced: in a body"),
            Some(Misplaced::OtherHost) => Style::Notice.of("not replaced: not its host"),
            Some(Misplaced::Unencrypted) => Style::Notice.of("not replaced: unencrypted"),
        };
        rows.push(row![&it.name, &it.host, it.count, outcome]);
    }
    page.section(&["SECRET", "HOST", "SENT", "PLACEHOLDER"], rows);
}

fn head(it: &Account) -> impl Iterator<Item = Vec<Cell>> {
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
        .filter_map(|(label, text)| Some(row![Style::Heading.of(label), text?]))
}

/// The output can be pasted into a policy as it is.
fn lay_out_list(page: &mut Page, answer: &Answer) {
    let list = &answer.suggestion;
    let notes = list.notes.iter().map(|note| row![format!("# {note}")]);
    let rules = list.egress.iter().map(|it| format!("egress = {it:?}"));
    page.table(notes.chain(rules.map(|line| row![line])));
    let heading = "# Denied, and not in the list. Review each before you add it:";
    let mut denied = Vec::from_iter(list.denied.first().map(|_| row![heading]));
    for it in &list.denied {
        let times = why::times(it.count);
        denied.push(row![format!("#   {} ({times})", it.destination)]);
    }
    page.table(denied);
}
