//! Parses the command line, and picks the exit status for a failure of Stockade's own.

use std::env;
use std::ffi::OsString;

use clap::error::{ContextKind, ErrorKind};
use clap::{ArgMatches, Parser};

use base::process::Ending;

/// The parsed command line, and the status to exit with if parsing or the command fails.
pub fn parse<T: Parser>() -> (Result<T, clap::Error>, u8) {
    let mut words: Vec<OsString> = env::args_os().collect();
    loop {
        match T::command().try_get_matches_from(&words) {
            Ok(mut matches) => {
                let status = failure_status(&matches);
                return (T::from_arg_matches_mut(&mut matches), status);
            }
            Err(error) if rewrite_switch(&mut words, &error).is_some() => {}
            Err(error) if error.kind() == ErrorKind::InvalidSubcommand => return (Err(error), 1),
            Err(error) => return (Err(error), status_of_invalid(T::command(), &words)),
        }
    }
}

/// runc's own failures are 255 in `exec`, and those of `do` must differ from the command's.
fn failure_status(matches: &ArgMatches) -> u8 {
    match matches.subcommand() {
        Some(("do", _)) => Ending::FAILED,
        Some(("sandbox", inner)) if inner.subcommand_name() == Some("exec") => Ending::FAILED,
        Some(("exec", _)) => 255,
        _ => 1,
    }
}

/// clap stops at the first mistake. If that comes before the command, it parses again from the command's name.
fn status_of_invalid(parser: clap::Command, words: &[OsString]) -> u8 {
    let words = words.get(1..).unwrap_or_default();
    let parser = parser.no_binary_name(true).ignore_errors(true);
    let is_command = |word| parser.find_subcommand(word).is_some();
    let starts = [0].into_iter().chain(words.iter().position(is_command));
    let mut parsed = starts.flat_map(|start| parser.clone().try_get_matches_from(&words[start..]));
    let found = parsed.find(|matches| matches.subcommand().is_some());
    found.as_ref().map_or(1, failure_status)
}

/// runc's parser is Go's, where a switch may be given a value: `--force=false`. Such a switch is rewritten only
/// once clap has objected to it, so the workload's own arguments are never touched.
fn rewrite_switch(words: &mut Vec<OsString>, error: &clap::Error) -> Option<()> {
    (error.kind() == ErrorKind::TooManyValues).then_some(())?;
    let switch = error.get(ContextKind::InvalidArg)?.to_string();
    let value = error.get(ContextKind::InvalidValue)?.to_string();
    let written = format!("{switch}={value}");
    let index = words.iter().position(|word| *word == *written)?;
    match value.as_str() {
        "true" | "1" => words[index] = switch.into(),
        "false" | "0" => drop(words.remove(index)),
        _ => return None,
    }
    Some(())
}
