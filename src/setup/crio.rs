//! Stockade's runtime handlers in a drop-in of CRI-O's.

use std::path::Path;

use super::edit::{parse, read_values, set, table};
use base::error::Result;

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
        runtime
            .entry("runtime_root")
            .or_insert("/run/stockade".into());
        if let Some(monitor) = monitor {
            runtime.entry("monitor_path").or_insert(monitor.into());
        }
    }
    Ok(file.to_string())
}

/// The conmon of the node's default runtime. CRI-O's own packages keep it where no handler finds it unless told.
pub fn monitor(drop_in: &Path) -> Result<Option<String>> {
    let folder = drop_in.with_file_name("");
    let paths = [folder.with_file_name("crio.conf"), folder].map(super::files_at);
    let files = paths.iter().flatten().map(|path| read_values(path));
    let files: Vec<_> = files.collect::<Result<_>>()?;
    let last = |keys: &[&str]| {
        files.iter().rev().find_map(|file| {
            let settings = file.get("crio")?.get("runtime")?;
            let value = keys.iter().try_fold(settings, |it, key| it.get(key))?;
            value.as_str()
        })
    };
    let default = last(&["default_runtime"]).unwrap_or("crun");
    let monitor = last(&["runtimes", default, "monitor_path"]);
    Ok(monitor.filter(|it| !it.is_empty()).map(String::from))
}
