//! Stockade's runtime handlers in containerd's `config.toml`.

mod config;

use std::path::Path;

use toml_edit::{Array, DocumentMut, Item, TableLike, Value};

pub use self::config::Config;
use super::edit::{parse, set, table};
use base::error::{Context, Result, bail, ensure};
use base::log;

pub const DEFAULT_FILE: &str = "/etc/containerd/config.toml";

const SHIM: &str = "io.containerd.runc.v2";
const ANNOTATIONS: &str = "dev.stockade.*";

/// The layout of the file. containerd 1 reads version 2, containerd 2 also 3, and 2.3 also 4.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Version {
    #[value(name = "2")]
    Two = 2,
    #[value(name = "3")]
    Three = 3,
    #[value(name = "4")]
    Four = 4,
}

impl Version {
    fn plugin(self) -> &'static str {
        match self {
            Self::Two => "io.containerd.grpc.v1.cri",
            Self::Three | Self::Four => "io.containerd.cri.v1.runtime",
        }
    }
}

/// Adds a handler for each binary in `folder`. Every other key and every comment stays.
pub fn merge(
    existing: &str,
    folder: &Path,
    profiles: &[String],
    wanted: Option<Version>,
    config: &Config,
) -> Result<String> {
    let mut file = parse(existing)?;
    let version = version_of(&mut file, wanted, config)?;
    config.check_layouts(Some(version))?;
    let systemd = config.uses_systemd();
    config.warn_of_drop_ins();
    warn_if_cri_is_disabled(&file);

    let path = ["plugins", version.plugin(), "containerd", "runtimes"];
    let runtimes = table(file.as_table_mut(), &path)?;
    // Naming any runtime discards containerd 1's built-in list, and it won't start without its default.
    let lacks_default = config.default_runtime() == "runc" && !runtimes.contains_key("runc");
    if version == Version::Two && lacks_default {
        set(table(runtimes, &["runc"])?, "runtime_type", SHIM);
    }

    for (name, path) in super::handlers(folder, profiles)? {
        let runtime = table(runtimes, &[&name])?;
        set(runtime, "runtime_type", SHIM);
        pass_annotations(runtime).with_context(|| format!("runtime {name}"))?;
        let options = table(runtime, &["options"])?;
        set(options, "BinaryName", &path);
        // The kubelet words cgroup paths for one driver, so all of a node's handlers must agree.
        let current = options.get("SystemdCgroup").and_then(Item::as_bool);
        if current.unwrap_or(false) != systemd {
            set(options, "SystemdCgroup", systemd);
        }
    }
    Ok(file.to_string())
}

/// The file's version. A file with no settings yet is given one.
fn version_of(file: &mut DocumentMut, wanted: Option<Version>, config: &Config) -> Result<Version> {
    let known = [Version::Two, Version::Three, Version::Four];
    let numbered = |number| known.into_iter().find(|&it| it as i64 == number);
    if file.is_empty() {
        let of_main_file = config.version().and_then(numbered);
        let version = wanted.or(of_main_file).unwrap_or(Version::Two);
        file.insert("version", (version as i64).into());
        return Ok(version);
    }
    let version = match file.get("version").map(Item::as_integer) {
        None | Some(Some(1)) => bail!(
            "the file is of config version 1, whose plugins have other names. \
             Start from the output of `containerd config default`"
        ),
        Some(number) => number.and_then(numbered).with_context(|| {
            let found = &file["version"];
            format!("the file's version is{found}, and only 2, 3 and 4 are known")
        })?,
    };
    ensure!(
        wanted.is_none_or(|wanted| wanted == version),
        "the file is of config version {}: leave out --config-version",
        version as i64
    );
    Ok(version)
}

fn warn_if_cri_is_disabled(file: &DocumentMut) {
    let disabled = file.get("disabled_plugins").and_then(Item::as_array);
    let mut names = disabled.into_iter().flatten().filter_map(Value::as_str);
    if let Some(name) = names.find(|name| name.split('.').any(|part| part == "cri")) {
        log::warn(format_args!(
            "disabled_plugins holds {name}, so containerd will not offer these handlers"
        ));
    }
}

/// Lets a pod ask for less than its class gives. An annotation that was dropped would fail open.
fn pass_annotations(runtime: &mut dyn TableLike) -> Result<()> {
    let entry = runtime.entry("pod_annotations");
    let patterns = entry.or_insert(Array::new().into()).as_array_mut();
    let patterns = patterns.context("pod_annotations must be an array")?;
    if !patterns.iter().any(|one| one.as_str() == Some(ANNOTATIONS)) {
        patterns.push(ANNOTATIONS);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const OPERATORS: &str = "\
# Managed by hand.
version = 3

[plugins.'io.containerd.cri.v1.runtime'.containerd]
  default_runtime_name = 'crun' # faster

  [plugins.'io.containerd.cri.v1.runtime'.containerd.runtimes.crun]
    options = { SystemdCgroup = true }

  [plugins.'io.containerd.cri.v1.runtime'.containerd.runtimes.stockade-standard]
    pod_annotations = ['team.*']
    options.BinaryName = '/old' # pinned

# Scraped every minute.
[metrics]
  address = '127.0.0.1:1338'
";

    fn merged(existing: &str, version: Option<Version>) -> Result<String> {
        let config = Config::around(Path::new("/absent"), existing)?;
        merge(existing, Path::new("/usr/local/bin"), &[], version, &config)
    }

    fn runtimes(text: &str, version: Version) -> toml::Value {
        let file: toml::Table = toml::from_str(text).unwrap();
        file["plugins"][version.plugin()]["containerd"]["runtimes"].clone()
    }

    #[test]
    fn the_shipped_files_are_what_setup_prints() {
        let two = include_str!("../../../integration/containerd/config-v2.toml");
        let three = include_str!("../../../integration/containerd/config-v3.toml");
        assert_eq!(merged("", None).unwrap(), two);
        assert_eq!(merged("", Some(Version::Three)).unwrap(), three);
        let four = three.replace("version = 3", "version = 4");
        assert_eq!(merged("", Some(Version::Four)).unwrap(), four);
        assert_eq!(merged("version = 4\n", None).unwrap(), four);
    }

    #[test]
    fn the_operators_lines_and_comments_stay() {
        let text = merged(OPERATORS, None).unwrap();
        let expected = OPERATORS
            .replace("'/old'", "\"/usr/local/bin/stockade-standard\"")
            .replace("'team.*'", "'team.*', \"dev.stockade.*\"");
        let mut lines = text.lines();
        for line in expected.lines() {
            assert!(lines.any(|kept| kept == line), "lost {line:?} in:\n{text}");
        }
        assert_eq!(merged(&text, None).unwrap(), text);
    }

    #[test]
    fn handlers_take_the_default_runtimes_cgroup_driver() {
        let runtimes = runtimes(&merged(OPERATORS, None).unwrap(), Version::Three);
        for name in crate::HANDLERS {
            assert_eq!(runtimes[name]["options"]["SystemdCgroup"], true.into());
        }
    }

    #[test]
    fn inline_tables_are_merged_into() {
        let inline = "version = 2\nplugins = { 'io.containerd.grpc.v1.cri' = { x = 1 } }\n";
        assert_eq!(
            runtimes(&merged(inline, None).unwrap(), Version::Two),
            runtimes(&merged("", None).unwrap(), Version::Two)
        );
    }

    #[test]
    fn a_file_that_cant_be_merged_is_an_error_that_names_the_cause() {
        for (text, version, cause) in [
            ("disabled_plugins = ['cri']", None, "config version 1"),
            ("version = 9", None, "version is 9"),
            ("version = 2", Some(Version::Three), "config version 2"),
            ("version = 2\nplugins = 1", None, "plugins must be a table"),
            ("version = 2\n[plugins", None, "line 2"),
        ] {
            let error = merged(text, version).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
