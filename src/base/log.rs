//! Diagnostics, in runc's formats. Engines read the JSON log to learn why a command failed.
//!
//! Every message is escaped here, in the log too, since engines print what they read there.

use std::cell::RefCell;
use std::ffi::OsString;
use std::fmt;
use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::sync::OnceLock;
use std::time::SystemTime;

use rustix::fs::{Mode, OFlags};
use serde::{Deserialize, Serialize};

use crate::error::{Context, Result};
use crate::fd;
use crate::text::{printable, printable_lines};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
pub enum Format {
    #[default]
    Text,
    Json,
}

/// The file is opened for each line, so that no container process ever inherits it.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Settings {
    file: Option<OsString>,
    format: Format,
    debug: bool,
}

static SETTINGS: OnceLock<Settings> = OnceLock::new();

type Listener = Box<dyn Fn(String)>;

thread_local! {
    static DIVERTED: RefCell<Option<Listener>> = const { RefCell::new(None) };
}

/// Gives this thread's warnings to `listener` instead, for a caller that is somewhere else.
pub fn divert_warnings(listener: impl Fn(String) + 'static) {
    DIVERTED.set(Some(Box::new(listener)));
}

pub fn stop_diverting() {
    DIVERTED.set(None);
}

/// For a helper to [`restore`].
pub fn settings() -> Settings {
    SETTINGS.get().cloned().unwrap_or_default()
}

pub fn restore(settings: Settings) {
    SETTINGS.get_or_init(|| settings);
}

/// Chooses where lines go. Until then, and without a file, they go to standard error.
pub fn init(file: Option<&Path>, format: Format, debug: bool) -> Result<()> {
    let file = file
        .map(std::path::absolute)
        .transpose()
        .context("find the log file")?;
    if let Some(path) = &file {
        open(path).with_context(|| format!("open the log {}", path.display()))?;
    }
    restore(Settings {
        file: file.map(Into::into),
        format,
        debug,
    });
    Ok(())
}

pub fn debug(message: impl fmt::Display) {
    if SETTINGS.get().is_some_and(|settings| settings.debug) {
        emit("debug", &printable(&message.to_string()));
    }
}

pub fn warn(message: impl fmt::Display) {
    DIVERTED.with_borrow(|diverted| match diverted {
        Some(listener) => listener(message.to_string()),
        None => drop(emit("warning", &printable(&message.to_string()))),
    })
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
    let settings = settings();
    let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
    let line = match (settings.format, &settings.file) {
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
    let append = |path: &OsString| {
        open(path.as_ref()).and_then(|mut file| Ok(file.write_all(line.as_bytes())?))
    };
    let in_file = settings
        .file
        .as_ref()
        .is_some_and(|path| append(path).is_ok());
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
