//! `stockade verify`.

use super::Global;
use super::output::{self, Cell, Format, Page, Style, plain, row};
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
        output::print_evidence(args.format, &one, lay_out_one)?;
        return Ok((one.result != Verdict::Verified).into());
    }
    let all = verify::all(&store);
    output::print_evidence(args.format, &all, lay_out_all)?;
    Ok(all.containers.iter().any(Verification::has_failed).into())
}

const COLUMNS: [&str; 5] = ["ID", "NAME", "TIER", "BACKEND", "RESULT"];

fn summary(it: &Verification) -> Vec<Cell> {
    let error = it.error.as_deref().unwrap_or_default();
    let result = match (it.result, it.status) {
        (Verdict::Verified, _) => Style::Good.of("verified"),
        (Verdict::Drifted, _) => Style::Bad.of("drifted"),
        (Verdict::Inactive, Some(status)) => plain(Cause::NotRunning(Some(status.to_string()))),
        (Verdict::Foreign, _) => Style::Notice.of("not Stockade's"),
        _ => Style::Bad.of(format_args!("unreadable: {error}")),
    };
    let name = it.pod.as_ref().map(ToString::to_string).or(it.name.clone());
    let tier = it.tier.map_or("-", |tier| tier.name());
    let backend = it.backend.map_or("-", |backend| backend.name());
    row![&it.id, name.unwrap_or("-".into()), tier, backend, result]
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
        row![&check.name, result, detail(check)]
    };
    page.section(&["CHECK", "RESULT", "DETAIL"], it.checks.iter().map(row));
}

fn lay_out_all(page: &mut Page, survey: &Survey) {
    page.listing(&COLUMNS, survey.containers.iter().map(summary));
    let drift = survey.containers.iter().flat_map(|it| {
        let drifted = it.checks.iter().filter(|it| it.result == Finding::Drifted);
        drifted.map(|check| row![&it.id, Style::Bad.of(&check.name), detail(check)])
    });
    page.section(&["ID", "DRIFTED", "DETAIL"], drift);
    let folders = survey.roots.iter().map(|root| row![root.display()]);
    page.section(&["STATE FOLDER"], folders);
}
