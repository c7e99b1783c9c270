//! `do`, beside the programs that would otherwise be given its mounts.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::json;

use crate::Result;
use crate::bundle::{Bundle, SCRATCH};
use crate::report::Target::AtMost;
use crate::report::{Pace, Report, contender};
use crate::runtime::{Runtime, succeed, time};

/// Each mount of a sandbox, as its place and its type.
fn mounts_of(runtime: &Runtime) -> Result<Vec<(String, String)>> {
    let table = succeed(&mut runtime.command(&["do", "--", "cat", "/proc/self/mounts"]))?;
    let rows = table.lines().map(|line| Vec::from_iter(line.split(' ')));
    Ok(rows.map(|row| (row[1].into(), row[2].into())).collect())
}

/// Where the host has a link in place of a folder of programs.
fn links() -> impl Iterator<Item = (PathBuf, &'static str)> {
    ["/bin", "/sbin", "/lib", "/lib64"]
        .into_iter()
        .filter_map(|name| Some((fs::read_link(name).ok()?, name)))
}

/// Whether it is the host's file or folder of that name, or stands for it.
fn is_shared(place: &str) -> bool {
    ["/usr", "/etc", "/bin", "/sbin", "/lib", "/lib64"]
        .iter()
        .any(|top| Path::new(place).starts_with(top))
}

fn bubblewrap(mounts: &[(String, String)]) -> Command {
    let mut command = Command::new("bwrap");
    command.args(["pid", "net", "ipc", "uts", "cgroup"].map(|it| format!("--unshare-{it}")));
    for (place, kind) in mounts {
        match (place.as_str(), kind.as_str()) {
            // These come with the root, or with `--proc`, `--dev` and `/sys`. It is its own init.
            ("/" | "/dev/pts" | "/dev/init", _) => continue,
            (place, _) if place.starts_with("/sys/fs/cgroup") => continue,
            ("/proc", _) => command.arg("--proc"),
            (_, "proc") => continue,
            ("/dev", _) => command.arg("--dev"),
            (_, "mqueue") => command.arg("--mqueue"),
            (place, kind) if is_shared(place) || kind == "sysfs" => {
                command.args(["--ro-bind", place])
            }
            (place, _) if Path::new(place).is_file() => command.args(["--ro-bind", "/dev/null"]),
            _ => command.arg("--tmpfs"),
        }
        .arg(place);
    }
    for (target, name) in links() {
        command.arg("--symlink").arg(target).arg(name);
    }
    command.arg("true");
    command
}

pub fn native(report: &mut Report) -> Result<()> {
    let ours = Runtime::stockade("standard")?;
    let mut peer = bubblewrap(&mounts_of(&ours)?);
    let contenders = vec![
        contender("do", || time(&mut ours.command(&["do", "--", "true"]))),
        contender("bubblewrap", || time(&mut peer)),
    ];
    report
        .race(
            "do in standard, after a pause",
            "ms",
            200,
            Pace::Paused,
            contenders,
        )?
        .ratio("do", "bubblewrap", Some(AtMost(0.9)));
    Ok(())
}

/// The host's `true`, in a root that has the host's programs as a sandbox has them.
fn with_host_programs() -> Result<PathBuf> {
    let root = format!("{SCRATCH}/host-programs");
    fs::create_dir_all(&root)?;
    links().try_for_each(|(target, name)| symlink(target, format!("{root}{name}")))?;
    let mut bundle = Bundle::new(&["/bin/true"])?.with_profile()?;
    let shared = mounts_of(&Runtime::stockade("standard")?)?
        .into_iter()
        .filter(|(place, _)| is_shared(place));
    let binds = shared.map(|(it, _)| json!({"destination": it, "source": it, "type": "bind", "options": ["rbind", "ro"]}));
    bundle.0["root"]["path"] = root.into();
    bundle.0["mounts"]
        .as_array_mut()
        .ok_or("the bundle has no mounts")?
        .extend(binds);
    bundle.write()
}

pub fn under_gvisor(report: &mut Report) -> Result<()> {
    let (ours, runsc) = (Runtime::stockade("untrusted")?, Runtime::peer("runsc")?);
    let same = with_host_programs()?;
    let contenders = vec![
        contender("do", || time(&mut ours.command(&["do", "--", "true"]))),
        contender("runsc with the same binds", || runsc.time_run(&same)),
    ];
    report
        .race(
            "do in untrusted, after a pause",
            "ms",
            40,
            Pace::Paused,
            contenders,
        )?
        .ratio("do", "runsc with the same binds", None);
    Ok(())
}
