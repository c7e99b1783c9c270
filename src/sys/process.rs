//! Making and ending processes, and resetting their signals.

use std::ffi::{CStr, CString};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};
use std::{io, ptr};

use nix::errno::Errno;
use nix::sched::CloneFlags;
use nix::sys::signal::{SigHandler, SigSet, Signal};
use nix::unistd::Pid;

use crate::thread;

const CLONE_INTO_CGROUP: u64 = 1 << 33;

/// The highest signal number on Linux.
pub const LAST_SIGNAL: i32 = 64;

/// Whether this process is a child of [`clone`], and has executed no program since.
pub(crate) static IS_CLONED: AtomicBool = AtomicBool::new(false);

/// Like [`fork`], but the child runs `child` and exits with its result, so it never returns into
/// its parent's code. `parents` is the parent's end of whatever joins the two: it is dropped in the
/// child, which would otherwise never notice its parent's death.
pub fn clone<P>(
    flags: CloneFlags,
    cgroup: Option<BorrowedFd>,
    parents: P,
    child: impl FnOnce() -> u8,
) -> io::Result<(Pid, P)> {
    if let Some(pid) = fork(flags, cgroup)? {
        return Ok((pid, parents));
    }
    IS_CLONED.store(true, Ordering::Relaxed);
    drop(parents);
    exit(catch_unwind(AssertUnwindSafe(child)).unwrap_or(u8::MAX))
}

/// [`clone`] with nothing more than a fork, as a workload would make it.
pub fn plain_fork(child: impl FnOnce() -> u8) -> io::Result<Pid> {
    Ok(clone(CloneFlags::empty(), None, (), child)?.0)
}

/// Forks into new namespaces, and into the v2 cgroup folder `cgroup`. The child gets `None`.
///
/// It fails if the caller has another thread, which could hold a lock, such as the allocator's, that
/// nothing in the child would ever release.
pub fn fork(flags: CloneFlags, cgroup: Option<BorrowedFd>) -> io::Result<Option<Pid>> {
    let shares_memory = CloneFlags::CLONE_VM | CloneFlags::CLONE_THREAD | CloneFlags::CLONE_FILES;
    if flags.intersects(shares_memory) {
        return Err(Errno::EINVAL.into());
    }
    thread::ensure_single()?;
    // Inside a container the filter denies clone3.
    if flags.is_empty() && cgroup.is_none() {
        // SAFETY: the caller has no other thread.
        return Ok(match unsafe { nix::unistd::fork() }? {
            nix::unistd::ForkResult::Parent { child } => Some(child),
            nix::unistd::ForkResult::Child => None,
        });
    }
    // `struct clone_args`: flags first, the exit signal fifth and the cgroup last.
    let mut arguments = [0u64; 11];
    arguments[0] = u64::from(flags.bits() as u32) | cgroup.map_or(0, |_| CLONE_INTO_CGROUP);
    // A sibling inherits its exit signal, and clone3 rejects one.
    if !flags.contains(CloneFlags::CLONE_PARENT) {
        arguments[4] = libc::SIGCHLD as u64;
    }
    arguments[10] = cgroup.map_or(0, |folder| folder.as_raw_fd() as u64);
    // SAFETY: the kernel only reads `arguments`, whose size is given. Without CLONE_VM and
    // CLONE_FILES the child has its own copy of all memory and descriptors, as after fork.
    let result = unsafe { libc::syscall(libc::SYS_clone3, &arguments, size_of_val(&arguments)) };
    let pid = Errno::result(result)?;
    Ok((pid != 0).then(|| Pid::from_raw(pid as i32)))
}

/// Executes a program in a child that borrows this process's memory until then, which saves copying it. The child has
/// a process group of its own, and the signals as [`reset_own_signals`] leaves them. It fails with EDEADLK if the caller has another thread.
pub fn spawn(path: &CStr, args: &[CString], env: &[CString]) -> nix::Result<Pid> {
    thread::ensure_single().map_err(|_| Errno::EDEADLK)?;
    let pointers =
        |words: &[CString]| Vec::from_iter(words.iter().map(|it| it.as_ptr()).chain([ptr::null()]));
    let (args, env, failure) = (pointers(args), pointers(env), AtomicI32::new(0));
    let child = || {
        if reset_own_signals().is_ok() && rustix::process::setpgid(None, None).is_ok() {
            // SAFETY: each list ends in null, and its strings outlive the call.
            unsafe { libc::execve(path.as_ptr(), args.as_ptr(), env.as_ptr()) };
        }
        failure.store(Errno::last_raw(), Ordering::Relaxed);
        1
    };
    let mut stack = [0; 16 << 10];
    let flags = CloneFlags::CLONE_VM | CloneFlags::CLONE_VFORK;
    // SAFETY: this process stands still until the child has executed or ended. That makes four system calls in a few
    // small frames, and changes only `errno` and `failure`, so it can be killed at any point. The only
    // signal handler that it could inherit is that of `exit_on`, which touches no memory.
    let pid =
        unsafe { nix::sched::clone(Box::new(child), &mut stack, flags, Some(libc::SIGCHLD)) }?;
    match failure.into_inner() {
        0 => Ok(pid),
        errno => nix::sys::wait::waitpid(pid, None).and(Err(Errno::from_raw(errno))),
    }
}

/// Makes `command` start with no signal blocked, whatever its caller has blocked.
pub fn unblock_signals_in(command: &mut std::process::Command) {
    let unblock = || Ok(SigSet::empty().thread_set_mask()?);
    // SAFETY: the closure makes one system call, and neither allocates nor takes a lock.
    unsafe { std::os::unix::process::CommandExt::pre_exec(command, unblock) };
}

/// Unlike the wrappers of the crates, this takes a real-time signal too.
pub fn kill(pid: Pid, signal: i32) -> nix::Result<()> {
    // SAFETY: `kill` takes no pointer.
    Errno::result(unsafe { libc::kill(pid.as_raw(), signal) }).map(drop)
}

/// Ends the process at once, with no destructors and no flushing.
pub fn exit(status: u8) -> ! {
    // SAFETY: `_exit` takes no pointer and does not return.
    unsafe { libc::_exit(status.into()) }
}

/// The kernel's `struct sigaction`, which starts with the handler. All zero is the default action.
type SignalAction = [u64; 4];

/// Returns the action that the signal had. With `reset`, it gets its default action.
fn signal_action(signal: i32, reset: bool) -> io::Result<SignalAction> {
    let (default, mut old) = (SignalAction::default(), SignalAction::default());
    let new = if reset {
        &raw const default
    } else {
        ptr::null()
    };
    // SAFETY: the kernel only reads `new` and writes `old`, which are as large as its structure on
    // every supported architecture. The default action runs none of this program's code.
    let result = unsafe { libc::syscall(libc::SYS_rt_sigaction, signal, new, &mut old, 8usize) };
    Ok(Errno::result(result).map(|_| old)?)
}

/// Gives one signal its default action.
pub fn reset_signal(signal: i32) -> io::Result<()> {
    signal_action(signal, true).map(drop)
}

pub fn is_ignored(signal: i32) -> bool {
    signal_action(signal, false).is_ok_and(|[handler, ..]| handler == libc::SIG_IGN as u64)
}

/// Makes each of `signals` end the process, as the default action does in any process but the first
/// of a pid namespace. `execve` undoes it.
pub fn exit_on(signals: &[i32]) -> io::Result<()> {
    extern "C" fn end(signal: libc::c_int) {
        exit(128 + signal as u8)
    }
    for &signal in signals {
        // SAFETY: the handler calls only `_exit`, which is async-signal-safe.
        unsafe { nix::sys::signal::signal(Signal::try_from(signal)?, SigHandler::Handler(end)) }?;
    }
    Ok(())
}

/// Like [`reset_signals`], where this program was started with every default: it undoes only what that changes.
pub fn reset_own_signals() -> io::Result<()> {
    reset_signal(libc::SIGPIPE)?;
    Ok(SigSet::empty().thread_set_mask()?)
}

/// Unblocks every signal and gives it its default action. Both would survive `execve`.
pub fn reset_signals() -> io::Result<()> {
    (1..=LAST_SIGNAL)
        .filter(|&signal| signal != libc::SIGKILL && signal != libc::SIGSTOP)
        .try_for_each(reset_signal)?;
    Ok(SigSet::empty().thread_set_mask()?)
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use super::*;
    use crate::executable;

    #[test]
    fn a_process_with_another_live_thread_is_refused() {
        let program = std::fs::File::open("/proc/self/exe").unwrap();
        // Each runs in a thread of its own while this one waits.
        std::thread::scope(|scope| {
            let fork = scope.spawn(|| plain_fork(|| 0).map(drop));
            let replace = scope.spawn(|| executable::replace(program.as_fd()));
            let spawned = scope.spawn(|| spawn(c"/bin/true", &[], &[]));
            for refused in [fork, replace] {
                let error = refused.join().unwrap().unwrap_err();
                assert!(error.to_string().contains("has another thread"), "{error}");
            }
            assert_eq!(spawned.join().unwrap(), Err(nix::Error::EDEADLK));
        });
    }
}
