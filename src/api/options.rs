//! Reads a request's `options` into the types of `sandbox::flags`, with the command line's own checks.

use std::ffi::OsString;

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::wire::{Bytes, Problem};
use base::error::{Context, Result, bail};

/// Each key is an option's long name, with `_` for `-`.
#[derive(Default, Deserialize)]
pub struct Options {
    /// Words as a person would type them.
    #[serde(default)]
    arguments: Vec<Bytes>,
    #[serde(flatten)]
    named: Map<String, Value>,
}

impl Options {
    /// `name` is that of the sandbox or the pool.
    pub fn parse<T: clap::Args>(self, name: Option<String>) -> Result<T, Problem> {
        let parser = T::augment_args(clap::Command::new("options"))
            .no_binary_name(true)
            .disable_help_flag(true)
            .args_override_self(true);
        let mut words = Vec::new();
        for (key, value) in self.named {
            let spelled = spell(&parser, &key, value).context(format_args!("the option {key:?}"));
            words.extend(spelled.map_err(Problem::invalid)?);
        }
        words.extend(self.arguments.into_iter().map(|it| it.0));
        words.extend(name.into_iter().flat_map(|it| ["--".into(), it.into()]));
        let matches = parser.try_get_matches_from(words);
        let parsed = matches.and_then(|it| T::from_arg_matches(&it));
        parsed.map_err(|error| {
            // The rest is advice on the command line's usage.
            let text = error.to_string();
            let first = text.split("\n\n").next().unwrap_or_default();
            Problem::invalid(first.trim_start_matches("error: ").trim_end())
        })
    }
}

/// Each value is joined to its flag, so that none can be taken for another flag.
fn spell(parser: &clap::Command, key: &str, value: Value) -> Result<Vec<OsString>> {
    let long = key.replace('_', "-");
    let is_named = |it: &&clap::Arg| it.get_long() == Some(&long);
    let option = parser.get_arguments().find(is_named);
    let option = option.context("there is no such option")?;
    let is_switch = !option.get_action().takes_values();
    let values = match value {
        Value::Null => Vec::new(),
        Value::Bool(is_on) if is_switch => {
            return Ok(Vec::from_iter(is_on.then(|| format!("--{long}").into())));
        }
        _ if is_switch => bail!("expected true or false"),
        // With no word at all, the sandbox would get its profile's list.
        Value::Array(rules) if rules.is_empty() && key == "allow" => vec!["none".into()],
        Value::Array(values) => values,
        value => vec![value],
    };
    let word = |value| {
        let text = match value {
            Value::Number(number) => number.to_string().into(),
            value => Bytes::try_from(value)?.0,
        };
        Ok([format!("--{long}").into(), text].join("=".as_ref()))
    };
    values.into_iter().map(word).collect()
}
