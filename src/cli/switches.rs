//! runc's parser is Go's, where a switch may be given a value: `--force=false`.

use std::env;
use std::ffi::OsString;

use clap::error::{ContextKind, ErrorKind};

/// Parses the command line. Such a switch is rewritten only once clap has objected to it, so the
/// usual line costs nothing more, and the workload's own arguments are never touched.
pub fn parse<T: clap::Parser>() -> Result<T, clap::Error> {
    let mut words: Vec<OsString> = env::args_os().collect();
    loop {
        match T::try_parse_from(&words) {
            Err(error) if rewrite(&mut words, &error).is_some() => {}
            result => return result,
        }
    }
}

fn rewrite(words: &mut Vec<OsString>, error: &clap::Error) -> Option<()> {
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
