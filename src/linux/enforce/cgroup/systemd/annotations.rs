//! Reads an `org.systemd.property.NAME` annotation, whose value is in GVariant's text format.

use zbus::zvariant::Value;

use super::Property;
use base::error::{Context, Result, ensure};

pub fn parse(name: &str, text: &str) -> Result<Property> {
    let annotation = format!("annotation org.systemd.property.{name}");
    let is_name = name.len() >= 3 && name.bytes().all(|it| it.is_ascii_alphabetic());
    ensure!(is_name, "{annotation}: not the name of a property");
    let invalid = || format!("{annotation}: can't read the value {text:?}");
    // Unit files take seconds where D-Bus has only microseconds.
    if let Some(stem) = name.strip_suffix("Sec").filter(|it| !it.ends_with('U')) {
        let number = text.split_whitespace().last();
        let seconds = number.and_then(|it| it.parse::<f64>().ok());
        let seconds = seconds.filter(|it| *it >= 0.0).with_context(invalid)?;
        return Ok((format!("{stem}USec"), Value::U64((seconds * 1e6) as u64)));
    }
    Ok((name.to_owned(), value(text.trim()).with_context(invalid)?))
}

/// Covers what a unit's properties are made of: booleans, numbers, strings and lists of strings.
fn value(text: &str) -> Option<Value<'static>> {
    if let Some(items) = text.strip_prefix('[').and_then(|it| it.strip_suffix(']')) {
        let items: Option<Vec<_>> = items.split(',').map(|it| string(it.trim())).collect();
        return items.map(Value::from);
    }
    match text.split_once(' ') {
        Some(("uint64" | "@t", number)) => number.parse().ok().map(Value::U64),
        Some(("int64" | "@x", number)) => number.parse().ok().map(Value::I64),
        Some(("uint32" | "@u", number)) => number.parse().ok().map(Value::U32),
        Some(("int32" | "@i", number)) => number.parse().ok().map(Value::I32),
        _ => (string(text).map(Value::from))
            .or_else(|| text.parse().ok().map(Value::Bool))
            .or_else(|| text.parse().ok().map(Value::I32)),
    }
}

fn string(text: &str) -> Option<String> {
    let quote = text.chars().next().filter(|it| matches!(it, '\'' | '"'))?;
    let inner = text[1..].strip_suffix(quote)?;
    (!inner.contains([quote, '\\', '\0'])).then(|| inner.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_keep_their_types_and_seconds_become_microseconds() {
        let in_microseconds = ("TimeoutStopUSec".into(), Value::U64(1_500_000));
        assert_eq!(parse("TimeoutStopSec", "1.5"), Ok(in_microseconds));
        let mode = Value::from("inactive-or-failed");
        for (name, text, value) in [
            ("TimeoutStopUSec", "uint64 5", Value::U64(5)),
            ("CollectMode", "'inactive-or-failed'", mode),
            ("After", "['a', \"b\"]", vec!["a", "b"].into()),
            ("SendSIGHUP", "true", true.into()),
        ] {
            assert_eq!(parse(name, text).unwrap(), (name.to_owned(), value));
        }
        assert!(parse("A-b", "1").is_err());
        assert!(parse("Slice", "bare").is_err());
        assert!(parse("Slice", "'").is_err());
        assert!(parse("TimeoutStopSec", "-1").is_err());
    }
}
