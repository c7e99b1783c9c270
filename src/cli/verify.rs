//! `stockade verify`.

use super::Global;
use super::output::Format;
use super::report::{self, Cell, Page, Style, headings, plain};
use base::error::{Cause, Result};
use evidence::verify::{self, Check, Finding, Survey, Verdict, Verification};

#[derive(clap::Args)]
#[command(
    after_help = "Exits with 1 if anything has drifted or can't be read, or if ID is not a running container of Stockade's."
)]
pub struct Args {
    /// The container's id. Without --root, the start of an engine's id will do
    #[arg(required_unless_present = "all", conflicts_with = "all")]
    id: Option<String>,
    /// Verify every container, in Stockade's state folder and in the engines'
    #[arg(short, long)]
    all: bool,
    /// The format of the findings
    #[arg(short, long, value_enum, default_value_t)]
    format: Format,
}

pub fn run(args: Args, global: &Global) -> Result<u8> {
    let store = global.store()?;
    if let Some(id) = &args.id {
        let one = verify::one(&store, id, global.root.is_some())?;
        report::print(args.format, &one, |page, one| {
            lay_out_one(page, &one.content)
        })?;
        return Ok((one.content.result != Verdict::Verified).into());
    }
    let all = verify::all(&store);
    report::print(args.format, &all, |page, all| {
        lay_out_all(page, &all.content)
    })?;
    let is_bad = |it: &Verification| matches!(it.result, Verdict::Drifted | Verdict::Unreadable);
    Ok(all.content.containers.iter().any(is_bad).into())
}

const COLUMNS: [&str; 5] = ["ID", "NAME", "TIER", "BACKEND", "RESULT"];

fn summary(it: &Verification) -> Vec<Cell> {
    let or_dash = |text: Option<String>| plain(text.as_deref().unwrap_or("-"));
    let result = match (it.result, it.status) {
        (Verdict::Verified, _) => Style::Good.of("verified"),
        (Verdict::Drifted, _) => Style::Bad.of("drifted"),
        (Verdict::Inactive, Some(status)) => plain(Cause::NotRunning(Some(status.to_string()))),
        (Verdict::Foreign, _) => Style::Notice.of("not Stockade's"),
        _ => Style::Bad.of(format_args!(
            "unreadable: {}",
            it.error.as_deref().unwrap_or_default()
        )),
    };
    vec![
        plain(&it.id),
        or_dash(it.pod.as_ref().map(ToString::to_string).or(it.name.clone())),
        or_dash(it.tier.map(|tier| tier.to_string())),
        or_dash(it.backend.map(|backend| backend.to_string())),
        result,
    ]
}

fn detail(check: &Check) -> Cell {
    match &check.found {
        Some(found) => plain(format_args!("recorded {}, found {found}", check.recorded)),
        None => plain(&check.recorded),
    }
}

fn lay_out_one(page: &mut Page, it: &Verification) {
    page.section(&COLUMNS, [summary(it)]);
    let row = |check: &Check| {
        let result = match check.result {
            Finding::Verified => Style::Good.of("verified"),
            Finding::Drifted => Style::Bad.of("drifted"),
            Finding::Recorded => Style::Notice.of("recorded"),
        };
        vec![plain(&check.name), result, detail(check)]
    };
    page.section(&["CHECK", "RESULT", "DETAIL"], it.checks.iter().map(row));
}

fn lay_out_all(page: &mut Page, survey: &Survey) {
    page.table(
        [headings(&COLUMNS)]
            .into_iter()
            .chain(survey.containers.iter().map(summary)),
    );
    let drift = survey.containers.iter().flat_map(|it| {
        let drifted = it
            .checks
            .iter()
            .filter(|check| check.result == Finding::Drifted);
        drifted.map(|check| vec![plain(&it.id), Style::Bad.of(&check.name), detail(check)])
    });
    page.section(&["ID", "DRIFTED", "DETAIL"], drift);
    page.section(
        &["STATE FOLDER"],
        survey.roots.iter().map(|root| vec![plain(root.display())]),
    );
}
