//! Printing results.

use std::io::{self, ErrorKind, Write};

use serde::Serialize;

use base::error::{Context, Result};
use base::text::printable_json;

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Table,
    Json,
}

/// Prints a line. A reader that has gone away, as `head` does, is no error.
pub fn line(text: &str) -> Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        result => result.context("write to standard output"),
    }
}

pub fn json(value: &impl Serialize) -> Result<()> {
    line(&printable_json(serde_json::to_string(value)?))
}

pub fn pretty_json(value: &impl Serialize) -> Result<()> {
    line(&printable_json(serde_json::to_string_pretty(value)?))
}

/// Prints text that is meant for a file, so it is an error if any of it is lost.
pub fn whole(bytes: &[u8]) -> Result<()> {
    let written = io::stdout().write_all(bytes);
    written.context("write to standard output")
}
