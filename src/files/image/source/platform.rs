//! Which images run on this machine.

use serde_json::Value;

/// This machine's, and the variant of it that every such processor has.
pub const ARCHITECTURE: &str = NAMES.0;
const BASELINE: &str = NAMES.1;
const NAMES: (&str, &str) = match cfg!(target_arch = "x86_64") {
    true => ("amd64", "v1"),
    false => ("arm64", "v8"),
};

/// The entries of an index that are for this machine. Those for a later variant count only if there is no other.
pub fn fitting(index: &Value) -> Vec<&Value> {
    let fits = |entry: &&Value| match &entry["platform"] {
        Value::Null => true,
        platform => platform["os"] == "linux" && platform["architecture"] == ARCHITECTURE,
    };
    let is_plain = |entry: &&Value| {
        let variant = entry["platform"]["variant"].as_str();
        variant.is_none_or(|it| it.is_empty() || it == BASELINE)
    };
    let entries = index["manifests"].as_array().into_iter().flatten();
    let (plain, later): (Vec<_>, _) = entries.filter(fits).partition(is_plain);
    if plain.is_empty() { later } else { plain }
}
