//! Finds and runs the `runsc` program.

use std::convert::Infallible;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::time::Duration;

use rustix::io::FdFlags;
use rustix::mount::MountFlags;
use serde::Deserialize;

use base::error::{Cause, Context, Error, Result, ensure};
use base::process::{Channel, Child, Given, KILLED, helpers, own_mounts};
use base::{fd, input, text};
use linux::enforce::rootfs;
use linux::host;
use policy::Decision;

const FLAGS: [&str; 7] = [
    // The working folder by a short name: with a long one, runsc puts its socket in /run or /tmp.
    "--root=/proc/self/cwd",
    "--log=log.json",
    "--log-format=json",
    // It inherits the monitor's cgroup.
    "--ignore-cgroups",
    "--host-uds=none",
    // These two are about the export as the guest's root. The init makes the overlay of a root that has one.
    "--file-access=exclusive",
    "--overlay2=none",
];

/// A call shares the container's CPU quota with a workload that may be using all of it.
pub const PATIENCE: Duration = Duration::from_secs(60);
const LOG: &str = "log.json";
/// The oldest release that Stockade is tested with.
const OLDEST: &str = "20240729";

/// The `runsc` that the policy means, if it can be executed.
pub fn locate(decision: &Decision) -> Result<PathBuf> {
    let named = decision.runsc.path.clone();
    let path = named.or_else(|| host::find_program("runsc"));
    let path = path.unwrap_or_else(|| "/usr/bin/runsc".into());
    let problem = match path.metadata() {
        Ok(file) if file.is_file() && file.permissions().mode() & 0o111 != 0 => {
            return Ok(path);
        }
        Ok(_) => "is not an executable file".into(),
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => "does not exist".into(),
        Err(error) => format!("can't be reached ({})", Error::from(error)),
    };
    let why = format!("needs runsc, and {} {problem}", path.display());
    Err(refuse(decision, why))
}

/// Explains a failed start with a refusal, if `path` is not gVisor or is too old. This only improves the message:
/// whatever a program says of itself, the init runs only in gVisor.
pub fn refuse_impostor(path: &Path, decision: &Decision) -> Option<Error> {
    let answer = fd::scratch().ok()?;
    let (mut command, null) = (Command::new(path), process::Stdio::null);
    command.arg("--version").env_clear().stdin(null());
    command.stdout(answer.try_clone().ok()?).stderr(null());
    let child = Child::spawn(&mut command).ok()?;
    let has_ended = child.exits_within(Duration::from_secs(5)).ok()?;
    has_ended.then_some(())?;
    // A program that was killed, perhaps for lack of memory, had no chance to answer.
    child.reap().ok()?.code()?;
    let text = fd::text(&answer, 80).ok()?;
    let said = text.lines().next().unwrap_or_default();
    let path = path.display();
    // Releases are named by their date: release-20240729.0, or 0.0~20240729.0 in Debian.
    let mut numbers = said.split(|it: char| !it.is_ascii_digit());
    let date = numbers.find(|it| it.len() == OLDEST.len());
    let cause = match (said.starts_with("runsc version"), date) {
        (false, _) => format!("needs runsc, and {path} is not gVisor: its --version says {said:?}"),
        (true, Some(date)) if date < OLDEST => {
            format!("needs runsc {OLDEST} or newer, and {path} is of {date}")
        }
        _ => return None,
    };
    Some(refuse(decision, cause))
}

fn refuse(decision: &Decision, why: String) -> Error {
    let policy = decision.policy_path.display();
    let fix = format!("Install gVisor, or set [runsc] path in {policy}.");
    Error::refused(decision.choice.tier, why, fix)
}

/// runsc, as it is run for one guest.
pub struct Program<'a> {
    pub path: &'a Path,
    /// Its bundle and its state root.
    pub folder: &'a Path,
    pub flags: Vec<String>,
    /// What the init gets.
    pub streams: [BorrowedFd<'a>; 3],
    /// What the guest is to show as all of its memory.
    pub memory: Option<u64>,
    /// Makes the mounts that only runsc is to see.
    pub prepare: &'a dyn Fn() -> Result<()>,
}

impl Program<'_> {
    pub fn run(&self, args: &[&str]) -> Result<()> {
        let log = self.folder.join(LOG);
        std::fs::write(&log, "").with_context(|| format!("write {}", log.display()))?;
        let life = |channel: Channel| {
            let executed = detach()
                .and_then(|()| self.cover_proc())
                .and_then(|()| (self.prepare)())
                .and_then(|()| self.execute(args));
            channel.conclude(executed).map(|_| 0)
        };
        let explain = |status| logged_errors(&log).unwrap_or_else(|| explain_silence(&log, status));
        let run = || {
            let given = Given {
                streams: self.streams.map(Some),
                ..Given::default()
            };
            let child = helpers::ERRAND.fork(given, life)?.executed()?;
            let has_finished = child.exits_within(PATIENCE)?;
            ensure!(has_finished, "it did not finish in time");
            match child.wait()? {
                0 => Ok(()),
                KILLED => Err(Cause::Killed("it".into()).into()),
                status => Err(Error::new(explain(status))),
            }
        };
        let ran = run().with_context(|| format!("{} {}", self.path.display(), args[0]));
        ran.map_err(Error::unenforceable)
    }

    /// runsc reads the size of the machine from `/proc`, and no flag sets it. Builds up to July 2024 also take every
    /// network namespace for the host's, by a sysctl that only that one used to have.
    fn cover_proc(&self) -> Result<()> {
        // runsc can mount /proc in its user namespace only if some /proc has nothing mounted over its files.
        let uncovered = self.folder.join("proc");
        std::fs::create_dir_all(&uncovered).context("make a folder for /proc")?;
        mount_proc(&uncovered)?;
        rootfs::cover("/proc/sys/net/core").context("cover /proc/sys/net/core")?;
        let host = rustix::system::sysinfo();
        let total = host.totalram * u64::from(host.mem_unit);
        let Some(bytes) = self.memory.filter(|&it| it < total) else {
            return Ok(());
        };
        let file = self.folder.join("meminfo");
        std::fs::write(&file, format!("MemTotal: {} kB\n", bytes >> 10))
            .with_context(|| format!("write {}", file.display()))?;
        rustix::mount::mount_bind(&file, "/proc/meminfo").context("cover /proc/meminfo")
    }

    fn execute(&self, args: &[&str]) -> Result<Infallible> {
        let mut command = Command::new(self.path);
        command.args(FLAGS).args(&self.flags).args(args);
        command.env_clear().current_dir(self.folder);
        // Under a low limit on open files, the start is only slower.
        let _spare = widen_descriptor_table();
        Err(command.exec().into())
    }
}

/// Takes runsc away from the monitor's mounts, and from its terminal, whose signals are the workload's.
fn detach() -> Result<()> {
    rustix::process::setsid().context("start a session")?;
    sys::process::reset_signals().context("reset the signals")?;
    own_mounts()
}

pub fn mount_proc(at: &Path) -> Result<()> {
    let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    rustix::mount::mount("proc", at, "proc", flags, None).context("mount /proc")
}

/// A process with threads waits some 15 ms for the kernel each time that its table of descriptors doubles, and the
/// file server takes one for each file that the guest knows. A child's table starts as large as its parent's highest descriptor needs.
fn widen_descriptor_table() -> std::io::Result<OwnedFd> {
    let spare = rustix::io::fcntl_dupfd_cloexec(std::fs::File::open("/dev/null")?, 1000)?;
    rustix::io::fcntl_setfd(&spare, FdFlags::empty())?;
    Ok(spare)
}

/// In a full state folder runsc fails, and can't log why.
fn explain_silence(log: &Path, status: u8) -> String {
    let cause = format!("exit status {status}");
    match std::fs::write(log, &cause).with_context(|| format!("write {}", log.display())) {
        Ok(()) => cause,
        Err(error) => format!("{cause}: {error}"),
    }
}

fn logged_errors(log: &Path) -> Option<String> {
    #[derive(Deserialize)]
    struct Line {
        msg: String,
    }
    let text = input::read_path(log, input::MIB).ok()?;
    let lines = serde_json::Deserializer::from_str(&text).into_iter::<Line>();
    let messages: Vec<String> = lines.map_while(Result::ok).map(|line| line.msg).collect();
    (!messages.is_empty()).then(|| text::from_guest(&messages.join("; ")))
}
