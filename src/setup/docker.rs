//! Stockade's runtimes in Docker's `daemon.json`.

use std::fmt;
use std::path::Path;

use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;

use base::error::{Result, bail, ensure};

pub const DEFAULT_FILE: &str = "/etc/docker/daemon.json";

/// Points a runtime at each handler in `folder`. Every other key stays, in its order.
pub fn merge(existing: &str, folder: &Path, profiles: &[String]) -> Result<String> {
    let original: Object = match existing.trim() {
        "" => Object::default(),
        _ => serde_json::from_str(existing)?,
    };
    let mut daemon = original.clone();
    let runtimes = daemon.object("runtimes")?;
    for (name, path) in super::handlers(folder, profiles)? {
        let runtime = runtimes.object(&name)?;
        // Docker does not start with a runtime that has both.
        ensure!(
            !runtime.0.iter().any(|(key, _)| key == "runtimeType"),
            "runtimes.{name} has a runtimeType, and Stockade needs no shim of its own: remove it"
        );
        *runtime.entry("path") = Node::Other(path.into());
    }
    if daemon == original {
        return Ok(existing.to_owned());
    }
    Ok(serde_json::to_string_pretty(&daemon)? + "\n")
}

/// A JSON object that keeps its keys in order. `serde_json`'s own sorts them.
#[derive(Clone, Default, PartialEq)]
struct Object(Vec<(String, Node)>);

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
enum Node {
    Object(Object),
    Other(Value),
}

impl Object {
    /// The value of `key`, added as null if missing. Of repeated keys, Docker reads the last.
    fn entry(&mut self, key: &str) -> &mut Node {
        let found = self.0.iter().rposition(|(name, _)| name == key);
        let index = found.unwrap_or_else(|| {
            self.0.push((key.to_owned(), Node::Other(Value::Null)));
            self.0.len() - 1
        });
        &mut self.0[index].1
    }

    fn object(&mut self, key: &str) -> Result<&mut Self> {
        let node = self.entry(key);
        if *node == Node::Other(Value::Null) {
            *node = Node::Object(Self::default());
        }
        match node {
            Node::Object(object) => Ok(object),
            Node::Other(value) => bail!("{key} must be an object, and is {value}"),
        }
    }
}

impl Serialize for Object {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_map(self.0.iter().map(|(key, value)| (key, value)))
    }
}

impl<'de> Deserialize<'de> for Object {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Object {
    type Value = Self;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        while let Some(entry) = entries.next_entry()? {
            self.0.push(entry);
        }
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn merged(existing: &str) -> Result<String> {
        merge(existing, Path::new("/usr/local/bin"), &[])
    }

    #[test]
    fn the_shipped_file_is_what_setup_prints() {
        let shipped = include_str!("../../integration/docker/daemon.json");
        assert_eq!(merged("").unwrap(), shipped);
    }

    #[test]
    fn other_settings_stay_in_their_order() {
        let text = merged(
            r#"{"mtu": 1400, "log-opts": {"tag": "t", "max-size": "1m"}, "runtimes": {
                "nvidia": {"path": "n"}, "stockade": {"path": "/old", "runtimeArgs": ["--debug"]}}}"#,
        )
        .unwrap();
        let order = ["1400", "tag", "max-size", "nvidia", "--debug", "-trusted"];
        assert!(order.map(|word| text.find(word).unwrap()).is_sorted());
        assert!(!text.contains("/old"));
    }

    #[test]
    fn a_configured_file_keeps_even_its_layout() {
        let value: Value = serde_json::from_str(&merged("{}").unwrap()).unwrap();
        let one_line = value.to_string();
        assert_eq!(merged(&one_line).unwrap(), one_line);
    }

    #[test]
    fn a_file_that_docker_would_reject_is_an_error_that_names_the_cause() {
        let with_type = r#"{"runtimes": {"stockade": {"runtimeType": "x"}}}"#;
        for (text, cause) in [
            ("{\n\"debug\": true,\n}", "line 3"),
            ("[]", "expected an object"),
            (r#"{"runtimes": []}"#, "runtimes must be an object"),
            (with_type, "runtimeType"),
        ] {
            let error = merged(text).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
