//! For the unit tests that read what a release has stored, in `tests/fixtures`.

use serde_json::Value;

/// Passes each file that `pattern` matches through `rewrite`, and asserts that all of its fields come out as they
/// went in. A field that has a default would otherwise be lost without an error if it were renamed.
pub fn assert_nothing_is_lost(pattern: &str, rewrite: impl Fn(&[u8]) -> Vec<u8>) {
    let pattern = format!(
        "{}/../../tests/fixtures/{pattern}",
        env!("CARGO_MANIFEST_DIR")
    );
    let paths = Vec::from_iter(glob::glob(&pattern).unwrap().flatten());
    assert!(!paths.is_empty(), "nothing matches {pattern}");
    for path in paths {
        let stored = std::fs::read(&path).unwrap();
        let [now, stored] =
            [rewrite(&stored), stored].map(|it| serde_json::from_slice(&it).unwrap());
        assert_holds(&now, &stored, &path.to_string_lossy());
    }
}

fn assert_holds(now: &Value, stored: &Value, place: &str) {
    match (now, stored) {
        (_, Value::Object(fields)) => fields.iter().for_each(|(key, it)| {
            let place = format!("{place}.{key}");
            assert_holds(now.get(key).expect(&place), it, &place)
        }),
        (Value::Array(now), Value::Array(stored)) if now.len() == stored.len() => now
            .iter()
            .zip(stored)
            .for_each(|(now, stored)| assert_holds(now, stored, place)),
        _ => assert_eq!(now, stored, "{place}"),
    }
}
