//! Whether a sandbox could be restarted with nobody the wiser.

use std::fs;

use super::tree;
use base::error::{Result, ensure};
use base::input;
use runtime::backend::protocol::Reply;

/// What is not in its root, and lasts as long as its container.
const IN_MEMORY: [&str; 2] = ["/dev/shm", "/dev/mqueue"];
const SYSTEM_V: [&str; 3] = [
    "/proc/sysvipc/shm",
    "/proc/sysvipc/sem",
    "/proc/sysvipc/msg",
];

pub fn check() -> Result<Reply> {
    // The init's forks all have its command line.
    let own = fs::read("/proc/self/cmdline")?;
    let is_own = |pid: &i32| fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|it| it == own);
    ensure!(tree::pids().iter().all(is_own), "it has processes");
    let has_files = |folder| input::list(folder).is_ok_and(|it| !it.is_empty());
    let has_rows = |table| fs::read_to_string(table).is_ok_and(|it| it.lines().count() > 1);
    ensure!(
        !IN_MEMORY.into_iter().any(has_files) && !SYSTEM_V.into_iter().any(has_rows),
        "it has data in memory"
    );
    Ok(Reply::Done)
}
