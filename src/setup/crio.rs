//! Stockade's runtime handlers in a drop-in of CRI-O's.

use std::path::{Path, PathBuf};

use toml::Table;

use super::edit::{parse, set, table, values};
use base::error::{Context, Result};
use base::input::{self, MIB};

pub const DEFAULT_FILE: &str = "/etc/crio/crio.conf.d/90-stockade.conf";

/// Adds a handler for each binary in `folder`. `monitor` is the node's conmon, if it is not on CRI-O's `PATH`.
pub fn merge(
    existing: &str,
    folder: &Path,
    profiles: &[String],
    monitor: Option<&str>,
) -> Result<String> {
    let mut file = parse(existing)?;
    let settings = table(file.as_table_mut(), &["crio", "runtime"])?;
    // A pod's guest and its gateway last as long as its first container, so that must be one that does not end.
    set(settings, "drop_infra_ctr", false);
    for (name, path) in super::handlers(folder, profiles)? {
        let runtime = table(settings, &["runtimes", &name])?;
        set(runtime, "runtime_type", "oci");
        set(runtime, "runtime_path", path);
        for (key, value) in [
            ("runtime_root", Some("/run/stockade")),
            ("monitor_path", monitor),
        ] {
            if let Some(value) = value.filter(|_| !runtime.contains_key(key)) {
                set(runtime, key, value);
            }
        }
    }
    Ok(file.to_string())
}

/// The files that CRI-O reads with this drop-in, in its order.
fn files_around(drop_in: &Path) -> Vec<PathBuf> {
    let folder = drop_in.with_file_name("");
    let mut files = input::list(&folder).unwrap_or_default();
    files.sort();
    files.insert(0, folder.with_file_name("crio.conf"));
    files.retain(|it| it.is_file());
    files
}

/// The conmon of the node's default runtime. CRI-O's own packages keep it where no handler finds it unless told.
pub fn monitor(drop_in: &Path) -> Result<Option<String>> {
    let read = |path: &PathBuf| {
        input::read_regular(path, 16 * MIB)
            .and_then(|text| values(&text))
            .with_context(|| format!("read {}", path.display()))
    };
    let files: Vec<Table> = files_around(drop_in)
        .iter()
        .map(read)
        .collect::<Result<_>>()?;
    let last = |keys: &[&str]| {
        files.iter().rev().find_map(|file| {
            keys.iter()
                .try_fold(file.get("crio")?.get("runtime")?, |it, key| it.get(key))?
                .as_str()
        })
    };
    let default = last(&["default_runtime"]).unwrap_or("crun");
    Ok(last(&["runtimes", default, "monitor_path"])
        .filter(|it| !it.is_empty())
        .map(String::from))
}
