//! Finds and executes the workload's program.

use std::convert::Infallible;
use std::ffi::{CString, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use nix::unistd::Pid;
use rustix::fs::{Access, AtFlags, CWD, FileType};
use rustix::io::Errno;

use super::passwd::Passwd;
use base::error::{Cause, Context, Result};

pub const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

#[derive(Clone, Debug)]
pub struct Program {
    /// Never empty.
    pub args: Vec<CString>,
    /// With each name once.
    pub env: Vec<CString>,
}

impl Program {
    fn var(&self, name: &str) -> Option<&[u8]> {
        let mut entries = self.env.iter().map(CString::as_bytes);
        entries.find_map(|entry| entry.strip_prefix(name.as_bytes())?.strip_prefix(b"="))
    }

    /// Takes `HOME` from the container's passwd file if it is unset or empty.
    pub fn default_home(&mut self, read: impl FnOnce() -> Result<Passwd>, uid: u32) -> Result<()> {
        if self.var("HOME").is_none_or(<[u8]>::is_empty) {
            let passwd = read().context("find the user's home")?;
            let entry = [b"HOME=", passwd.home(uid).unwrap_or(b"/")].concat();
            self.env.retain(|entry| entry.as_bytes() != b"HOME=");
            self.env.extend(CString::new(entry));
        }
        Ok(())
    }

    /// Looks for the program as the current user, from the working folder.
    pub fn find(&self) -> Result<CString> {
        let name = Path::new(OsStr::from_bytes(self.args[0].as_bytes()));
        let found = if self.args[0].as_bytes().contains(&b'/') {
            match check(name) {
                Ok(()) => Ok(name.into()),
                Err(Errno::ISDIR) => Err(Cause::ProgramIsFolder.into()),
                Err(Errno::ACCESS) => Err(Errno::ACCESS.into()),
                Err(errno) => Err(errno).with_context(|| format!("stat {}", name.display())),
            }
        } else {
            let folders = self.var("PATH").unwrap_or(DEFAULT_PATH.as_bytes());
            let folders = folders.split(|&byte| byte == b':').map(OsStr::from_bytes);
            let mut paths = folders.map(|folder| Path::new(folder).join(name));
            let executable = paths.find(|path| check(path).is_ok());
            executable.ok_or(Cause::ProgramNotInPath.into())
        };
        let path: PathBuf = found.with_context(|| format!("exec: {name:?}"))?;
        let path = CString::new(path.into_os_string().into_encoded_bytes());
        path.ok().context("a path has a NUL")
    }

    /// Returns only if it fails.
    pub fn execute(&self, path: &CString) -> Result<Infallible> {
        self.explain(path, nix::unistd::execve(path, &self.args, &self.env))
    }

    /// Executes it in a child.
    pub fn spawn(&self, path: &CString) -> Result<Pid> {
        self.explain(path, sys::process::spawn(path, &self.args, &self.env))
    }

    fn explain<T>(&self, path: &CString, executed: nix::Result<T>) -> Result<T> {
        let executed = match executed {
            // The path has been found, so the second is gVisor's word for one long entry.
            Err(nix::Error::E2BIG | nix::Error::ENAMETOOLONG) => executed.context(self.sizes()),
            executed => executed.map_err(Into::into),
        };
        executed.with_context(|| format!("exec {}", path.to_string_lossy()))
    }

    fn sizes(&self) -> String {
        let length = |it: &CString| it.as_bytes_with_nul().len();
        let [args, env] = [&self.args, &self.env].map(|it| it.iter().map(length).sum::<usize>());
        let entries = self.args.iter().chain(&self.env);
        let longest = entries.map(length).max().unwrap_or(0);
        format!(
            "the arguments have {args} bytes and the environment {env}, the longest entry {longest}; \
             the kernel takes 128 KiB in one, and a quarter of the stack limit in all"
        )
    }
}

fn check(path: &Path) -> Result<(), Errno> {
    let mode = rustix::fs::stat(path)?.st_mode;
    if FileType::from_raw_mode(mode).is_dir() {
        return Err(Errno::ISDIR);
    }
    match rustix::fs::accessat(CWD, path, Access::EXEC_OK, AtFlags::EACCESS) {
        // An outer filter may not know faccessat2.
        Err(Errno::NOSYS | Errno::PERM) if mode & 0o111 != 0 => Ok(()),
        Err(Errno::NOSYS | Errno::PERM) => Err(Errno::ACCESS),
        result => result,
    }
}
