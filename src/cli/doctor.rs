//! `stockade doctor`.

use super::global::{Global, Selection};
use super::output::{self, Cell, Format, Page, Style, plain, row};
use base::error::Result;
use base::log;
use evidence::doctor::{self, Attempt, Check, Diagnosis, Health, Trial};
use policy::abilities::HOST_PROCESSES;

#[derive(clap::Args)]
#[command(after_help = "Exits with 1 if the selected tier can't be enforced.")]
pub struct Args {
    #[command(flatten)]
    selection: Selection,
    /// The format of the findings
    #[arg(short, long, value_enum, default_value_t)]
    format: Format,
    /// Print only the arguments for `kubectl label node`, which set or remove each class's label
    #[arg(long, conflicts_with = "format")]
    labels: bool,
}

pub fn run(args: Args, global: &Global) -> Result<u8> {
    let diagnosis = doctor::diagnose(&global.runtime(&args.selection)?)?;
    match args.labels {
        true => print_labels(&diagnosis)?,
        false => output::print_evidence(args.format, &diagnosis, lay_out)?,
    }
    Ok((!diagnosis.enforceable).into())
}

fn print_labels(it: &Diagnosis) -> Result<()> {
    for check in it.checks.iter().filter(|it| it.result == Health::Failed) {
        log::warn(format_args!("{}: {}", check.name, check.detail));
    }
    for problem in it.tiers.iter().flat_map(|trial| &trial.problem) {
        log::warn(problem);
    }
    it.classes.iter().try_for_each(|(name, is_usable)| {
        let action = if *is_usable { "=true" } else { "-" };
        output::line(&format!("dev.stockade.{name}{action}"))
    })
}

fn lay_out(page: &mut Page, it: &Diagnosis) {
    let checks = it.checks.iter().flat_map(check_rows);
    let trials = it.tiers.iter().flat_map(trial_rows);
    page.section(&["CHECK", "RESULT", "DETAIL"], checks.chain(trials));
    lay_out_probes(page, &it.tiers);
    page.notices("RELAXED BY THE POLICY", &it.relaxations);
    let verdict = it.tier.zip(it.backend).map(|(tier, backend)| {
        let subject = doctor::subject(tier, it.profile.as_deref());
        match it.enforceable {
            true => Style::Good.of(format!("This node enforces {subject} ({backend}).")),
            false => Style::Bad.of(format!("This node can't enforce {subject} ({backend}).")),
        }
    });
    let refusal = Style::Bad.of("This node would refuse every container.");
    page.table([row![verdict.unwrap_or(refusal)]]);
}

/// A row for each thing that the canary tried, and a column for each trial in which it ran.
fn lay_out_probes(page: &mut Page, trials: &[Trial]) {
    let ran = Vec::from_iter(trials.iter().filter(|trial| !trial.probes.is_empty()));
    let mut names = vec!["THE CANARY TRIED TO".to_owned()];
    names.extend(ran.iter().map(|trial| match &trial.profile {
        Some(name) => name.to_uppercase(),
        None if trial.backend.can(&HOST_PROCESSES) => trial.tier.name().to_uppercase(),
        None => trial.backend.name().to_uppercase(),
    }));
    let fullest = ran.iter().max_by_key(|trial| trial.probes.len());
    let rows = fullest.iter().flat_map(|it| &it.probes).map(|probe| {
        let outcomes = ran.iter().map(|trial| outcome(trial, probe.layer));
        [plain(probe.attempt)].into_iter().chain(outcomes).collect()
    });
    page.section(&Vec::from_iter(names.iter().map(String::as_str)), rows);
}

fn with_fix(first: Vec<Cell>, fix: Option<&String>) -> Vec<Vec<Cell>> {
    let fix = fix.map(|fix| row!["", "", format!("Fix: {fix}")]);
    [first].into_iter().chain(fix).collect()
}

fn check_rows(check: &Check) -> Vec<Vec<Cell>> {
    let result = match check.result {
        Health::Ok => Style::Good.of("ok"),
        Health::Warning => Style::Notice.of("warning"),
        Health::Failed => Style::Bad.of("failed"),
    };
    with_fix(row![check.name, result, &check.detail], check.fix.as_ref())
}

fn trial_rows(trial: &Trial) -> Vec<Vec<Cell>> {
    let name = trial.profile.as_deref().unwrap_or(trial.tier.name());
    let name = format!("{name} ({})", trial.backend);
    let kernel = trial.kernel.as_deref().unwrap_or_default();
    let success = format!("the canary ran on kernel {kernel}");
    let first = match &trial.problem {
        Some(problem) => row![name, Style::Bad.of("failed"), problem],
        None => row![name, Style::Good.of("ok"), success],
    };
    with_fix(first, trial.fix.as_ref())
}

fn outcome(trial: &Trial, layer: &str) -> Cell {
    match trial.probes.iter().find(|probe| probe.layer == layer) {
        None => plain("-"),
        Some(probe) if probe.result == Attempt::Denied => Style::Good.of("denied"),
        Some(probe) if probe.required => Style::Bad.of("ALLOWED"),
        Some(_) => plain("allowed"),
    }
}
