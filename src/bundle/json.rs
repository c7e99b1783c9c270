//! Parses the JSON that engines and people write, with errors that name the field.

use serde::de::DeserializeOwned;
use serde_json::Value;

use base::error::{Error, Result, bail, ensure};

pub fn parse<T: DeserializeOwned>(text: &str) -> Result<T> {
    super::shape::check(text)?;
    // Well-formed input takes one pass. serde would also take a list for an object.
    if text.trim_start().starts_with('{')
        && !text.contains("\\u0000")
        && let Ok(parsed) = serde_json::from_str(text)
    {
        return Ok(parsed);
    }
    ensure!(!text.trim().is_empty(), "it is empty");
    let mut value: Value = serde_json::from_str(text)?;
    ensure!(value.is_object(), "it is not a JSON object");
    if let Some(field) = find_nul(&value) {
        bail!("{}: it contains a NUL byte", field.trim_start_matches('.'));
    }
    drop_nulls(&mut value);
    serde_path_to_error::deserialize(value).map_err(|error| {
        let cause: String = error.inner().to_string().chars().take(300).collect();
        Error::new(format!("{}: {cause}", error.path()))
    })
}

/// Go writes `null` for an empty list or object, and reads it as absent.
fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(drop_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}

/// The path of a field that holds a NUL. The kernel would read its string only up to the NUL, which is not the
/// string that was checked.
fn find_nul(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => text.contains('\0').then(String::new),
        Value::Array(items) => {
            let mut numbered = items.iter().enumerate();
            numbered.find_map(|(index, item)| Some(format!("[{index}]{}", find_nul(item)?)))
        }
        Value::Object(fields) => fields.iter().find_map(|(key, field)| {
            let in_key = key.contains('\0').then(String::new);
            let rest = in_key.or_else(|| find_nul(field))?;
            Some(format!(".{}{rest}", key.escape_debug()))
        }),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Spec;

    #[test]
    fn null_reads_as_absent() {
        let spec: Spec =
            parse(r#"{"mounts": null, "linux": {"resources": {"pids": null}}}"#).unwrap();
        assert_eq!(spec, Spec::default());
    }

    #[test]
    fn an_error_names_the_field() {
        let fails = |text, expected| {
            let error = parse::<Spec>(text).unwrap_err().to_string();
            assert!(error.contains(expected), "{text}: {error}");
        };
        let negative = r#"{"process": {"user": {"uid": -1}}}"#;
        fails(negative, "process.user.uid: invalid value");
        let with_nul = r#"{"process": {"args": ["a", "b\u0000"]}}"#;
        fails(with_nul, "process.args[1]: it contains a NUL");
        let incomplete = r#"{"mounts": [{}]}"#;
        fails(incomplete, "mounts[0]: missing field `destination`");
        fails("{\n,", "line 2");
        fails("[]", "not a JSON object");
        fails("\r\n", "it is empty");
    }
}
