//! Settings that are written through `/proc`, by a handle that the image can't have replaced.

use std::fs::File;
use std::io::Write;
use std::os::fd::OwnedFd;

use rustix::fs::{Mode, OFlags, PROC_SUPER_MAGIC, ResolveFlags};

use base::error::{Context, Result, ensure};

/// The host's `/proc`. Open it before entering a container's mount namespace or root.
pub struct Procfs(OwnedFd);

impl Procfs {
    pub fn open() -> Result<Self> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let folder = rustix::fs::open("/proc", flags, Mode::empty()).context("open /proc")?;
        let filesystem = rustix::fs::fstatfs(&folder).context("examine /proc")?;
        let is_real = filesystem.f_type == PROC_SUPER_MAGIC;
        ensure!(is_real, "/proc is not a proc filesystem");
        Ok(Self(folder))
    }

    pub fn set_oom_score(&self, score: Option<i32>) -> Result<()> {
        let Some(score) = score else { return Ok(()) };
        self.write("self/oom_score_adj", &score.to_string())
            .context("set process.oomScoreAdj")
    }

    /// Writes `value` in one call. It refuses to cross a mount, so the file is really the kernel's.
    pub fn write(&self, path: &str, value: &str) -> Result<()> {
        let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_XDEV | ResolveFlags::NO_MAGICLINKS;
        let flags = OFlags::WRONLY | OFlags::CLOEXEC;
        let file = rustix::fs::openat2(&self.0, path, flags, Mode::empty(), resolve)
            .with_context(|| format!("open /proc/{path}"))?;
        File::from(file)
            .write_all(value.as_bytes())
            .with_context(|| format!("write /proc/{path}"))
    }
}
