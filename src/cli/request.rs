//! How `do` and `sandbox exec` say what became of their command.

use std::path::PathBuf;
use std::time::Duration;

use super::result_file::ResultFile;
use base::error::{Context, Result};
use base::process::{Ending, How};
use base::{log, text};
use sandbox::Report;

#[derive(clap::Args)]
pub struct Reporting {
    /// Write how it ended to this file, as JSON
    #[arg(long, value_name = "FILE")]
    pub result: Option<PathBuf>,
}

impl Reporting {
    /// Writes the result whatever `run` comes to, and returns the status to exit with.
    pub fn report(
        &self,
        timeout: Option<Duration>,
        is_quiet: bool,
        run: impl FnOnce() -> Result<Report>,
    ) -> Result<u8> {
        let path = self.result.clone().unwrap_or_default();
        let failed = || format!("--result {}", path.display());
        // First, so that no command runs whose result can't be written.
        let file = self.result.as_deref().map(ResultFile::open);
        let file = file.transpose().with_context(failed)?;
        let report = run().unwrap_or_else(|error| Report::new(Ending::of_error(&error)));
        let reason = report.ending.reason.iter();
        match (report.ending.how, timeout.map(humantime::format_duration)) {
            _ if is_quiet => {}
            (How::Timeout, Some(time)) if report.has_answered => {
                log::error(format_args!("timed out after {time} (--timeout)"))
            }
            (How::Timeout | How::Reclaimed, _) => {
                reason.for_each(|it| log::error(format_args!("timed out: {it}")))
            }
            _ => reason.for_each(log::error),
        }
        if !is_quiet {
            report.warnings.iter().for_each(log::warn);
        }
        if let Some(file) = file {
            let line = text::printable_json(serde_json::to_string(&report)?) + "\n";
            file.write(&line).with_context(failed)?;
        }
        Ok(report.ending.status())
    }
}
