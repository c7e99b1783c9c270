//! `stockade doctor`.

use super::Global;
use super::global::Selection;
use super::output::{self, Format};
use super::report::{self, Cell, Page, Style, plain};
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
        false => report::print(args.format, &diagnosis, lay_out)?,
    }
    Ok((!diagnosis.enforceable).into())
}

fn print_labels(it: &Diagnosis) -> Result<()> {
    for check in it.checks.iter().filter(|it| it.result == Health::Failed) {
        log::warn(format_args!("{}: {}", check.name, check.detail));
    }
    it.tiers
        .iter()
        .flat_map(|it| &it.problem)
        .for_each(log::warn);
    it.classes.iter().try_for_each(|(name, holds)| {
        output::line(&format!(
            "dev.stockade.{name}{}",
            if *holds { "=true" } else { "-" }
        ))
    })
}

fn lay_out(page: &mut Page, it: &Diagnosis) {
    let checks = it.checks.iter().flat_map(check_rows);
    page.section(
        &["CHECK", "RESULT", "DETAIL"],
        checks.chain(it.tiers.iter().flat_map(trial_rows)),
    );
    let ran: Vec<&Trial> = it
        .tiers
        .iter()
        .filter(|trial| !trial.probes.is_empty())
        .collect();
    let names = ran.iter().map(|trial| {
        if let Some(name) = &trial.profile {
            name.as_str()
        } else if !trial.backend.can(&HOST_PROCESSES) {
            trial.backend.name()
        } else {
            trial.tier.name()
        }
    });
    let names: Vec<String> = ["the canary tried to"]
        .into_iter()
        .chain(names)
        .map(str::to_uppercase)
        .collect();
    let attempts = ran
        .iter()
        .map(|trial| &trial.probes)
        .max_by_key(|probes| probes.len());
    let rows = attempts.into_iter().flatten().map(|probe| {
        let outcomes = ran.iter().map(|trial| outcome(trial, probe.layer));
        [plain(probe.attempt)].into_iter().chain(outcomes).collect()
    });
    page.section(&Vec::from_iter(names.iter().map(String::as_str)), rows);
    page.notices("RELAXED BY THE POLICY", &it.relaxations);
    let subject = |tier| {
        it.profile
            .as_ref()
            .map_or(format!("tier {tier}"), |name| format!("profile {name}"))
    };
    let verdict = match (it.tier.zip(it.backend), it.enforceable) {
        (Some((tier, backend)), true) => Style::Good.of(format_args!(
            "This node enforces {} ({backend}).",
            subject(tier)
        )),
        (Some((tier, backend)), false) => Style::Bad.of(format_args!(
            "This node can't enforce {} ({backend}).",
            subject(tier)
        )),
        (None, _) => Style::Bad.of("This node would refuse every container."),
    };
    page.table([vec![verdict]]);
}

fn rows(name: &str, result: Cell, detail: &str, fix: Option<&String>) -> Vec<Vec<Cell>> {
    let fix = fix.map(|fix| vec![plain(""), plain(""), plain(format_args!("Fix: {fix}"))]);
    [vec![plain(name), result, plain(detail)]]
        .into_iter()
        .chain(fix)
        .collect()
}

fn check_rows(check: &Check) -> Vec<Vec<Cell>> {
    let result = match check.result {
        Health::Ok => Style::Good.of("ok"),
        Health::Warning => Style::Notice.of("warning"),
        Health::Failed => Style::Bad.of("failed"),
    };
    rows(check.name, result, &check.detail, check.fix.as_ref())
}

fn trial_rows(trial: &Trial) -> Vec<Vec<Cell>> {
    let name = format!(
        "{} ({})",
        trial.profile.as_deref().unwrap_or(trial.tier.name()),
        trial.backend
    );
    match &trial.problem {
        Some(problem) => rows(&name, Style::Bad.of("failed"), problem, trial.fix.as_ref()),
        None => {
            let kernel = trial.kernel.as_deref().unwrap_or_default();
            let detail = format!("the canary ran on kernel {kernel}");
            rows(&name, Style::Good.of("ok"), &detail, None)
        }
    }
}

fn outcome(trial: &Trial, layer: &str) -> Cell {
    match trial.probes.iter().find(|probe| probe.layer == layer) {
        None => plain("-"),
        Some(probe) if probe.result == Attempt::Denied => Style::Good.of("denied"),
        Some(probe) if probe.required => Style::Bad.of("ALLOWED"),
        Some(_) => plain("allowed"),
    }
}
