//! Diagnostics, in runc's formats. Engines read the JSON log to learn why a command failed.
//!
//! Every message is escaped here, in the log too, since engines print what they read there.

use std::fmt;
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::SystemTime;

use rustix::fs::{Mode, OFlags};

use crate::error::{Context, Result};
use crate::fd;
use crate::text::{printable, printable_lines};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
}

/// The file is opened for each line, so that no container process ever inherits it.
#[derive(Default)]
struct Sink {
    file: Option<PathBuf>,
    format: Format,
    debug: bool,
}

static SINK: OnceLock<Sink> = OnceLock::new();

/// Chooses where lines go. Until then, and without a file, they go to standard error.
pub fn init(file: Option<&Path>, format: Format, debug: bool) -> Result<()> {
    let file = file
        .map(std::path::absolute)
        .transpose()
        .context("find the log file")?;
    if let Some(path) = &file {
        open(path).with_context(|| format!("open the log {}", path.display()))?;
    }
    SINK.get_or_init(|| Sink {
        file,
        format,
        debug,
    });
    Ok(())
}

pub fn debug(message: impl fmt::Display) {
    if SINK.get().is_some_and(|sink| sink.debug) {
        emit("debug", &printable(&message.to_string()));
    }
}

pub fn warn(message: impl fmt::Display) {
    emit("warning", &printable(&message.to_string()));
}

/// An error also reaches standard error when the log is a file.
pub fn error(message: impl fmt::Display) {
    let message = printable_lines(&message.to_string());
    if emit("error", &message) {
        to_stderr(&format!("stockade: {message}\n"));
    }
}

/// Returns whether the line went to the log file.
fn emit(level: &str, message: &str) -> bool {
    let unset = Sink::default();
    let sink = SINK.get().unwrap_or(&unset);
    let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
    let line = match (sink.format, &sink.file) {
        (Format::Json, _) => {
            format!(
                "{}\n",
                serde_json::json!({"level": level, "msg": message, "time": time})
            )
        }
        (Format::Text, None) if level == "error" => format!("stockade: {message}\n"),
        (Format::Text, None) if level == "warning" => {
            format!("stockade: level={level} {message}\n")
        }
        (Format::Text, _) => format!("time=\"{time}\" level={level} msg={message:?}\n"),
    };
    let append =
        |path: &PathBuf| open(path).and_then(|mut file| Ok(file.write_all(line.as_bytes())?));
    let in_file = sink.file.as_ref().is_some_and(|path| append(path).is_ok());
    if !in_file {
        to_stderr(&line);
    }
    in_file
}

/// A FIFO that a workload left in its place can't hang the command.
fn open(path: &Path) -> Result<File> {
    let mut flags = OFlags::WRONLY | OFlags::APPEND | OFlags::CREATE;
    flags.set(OFlags::NONBLOCK, !fd::is_own_stream(path));
    fd::open_following(path, flags, Mode::from(0o644), fd::Links::Roots).map(File::from)
}

fn to_stderr(line: &str) {
    // With standard error gone there is nowhere left to report to.
    let _ = io::stderr().write_all(line.as_bytes());
}
