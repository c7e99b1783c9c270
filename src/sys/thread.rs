//! Starts a thread that really runs beside its maker, and checks that a process has no second thread.

use std::io;
use std::os::unix::thread::JoinHandleExt;
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{Builder, JoinHandle};
use std::time::Duration;

use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::{SigSet, SigmaskHow};
use rustix::thread::{sched_getaffinity, sched_getcpu};

// SAFETY: glibc declares this as a `char`, and writes it only while the process has one thread.
unsafe extern "C" {
    /// Nonzero until the process, or one that it was forked from, makes its first thread.
    safe static __libc_single_threaded: AtomicU8;
}

/// Fails if this process has another thread. The answer stays true, since only the caller could make one.
///
/// It takes no system call in a process that has never made a thread, and usually one in any other.
pub(crate) fn ensure_single() -> io::Result<()> {
    if __libc_single_threaded.load(Ordering::Relaxed) != 0 {
        return Ok(());
    }
    // The kernel still counts a thread for a moment after it is joined, and for longer on a busy
    // host. These pauses add up to five seconds.
    for doublings in 0..18 {
        if is_single()? {
            return Ok(());
        }
        std::thread::sleep(Duration::from_micros(20 << doublings));
    }
    let problem = "this process has another thread, and the operation is safe only with one";
    Err(io::Error::other(problem))
}

fn is_single() -> io::Result<bool> {
    // With this flag the call changes nothing, and needs no privilege and no /proc.
    match unshare(CloneFlags::CLONE_THREAD) {
        Ok(()) => Ok(true),
        Err(nix::Error::EINVAL) => Ok(false),
        // A seccomp filter denies the call. This folder has two links, and one more for each thread.
        Err(_) => Ok(rustix::fs::stat("/proc/self/task")?.st_nlink == 3),
    }
}

/// Runs `work` on another CPU, or returns `None` if there is none or no thread can be made. Left to
/// itself, the scheduler often queues a new thread behind the caller while another CPU is idle.
pub fn spawn_elsewhere<T: Send + 'static>(work: fn() -> T) -> Option<JoinHandle<T>> {
    let mut others = sched_getaffinity(None).ok()?;
    others.unset(sched_getcpu());
    (others.count() > 0).then_some(())?;

    // SAFETY: no pointers are passed. A second arena would cost more to map than it could save.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };

    let placing = Arc::new(Mutex::new(()));
    let (placed, _until_placed) = (placing.clone(), placing.lock());
    let outliving_the_move = move || (work(), drop(placed.lock())).0;
    // It inherits the mask, and must not take a signal that the caller comes to wait for.
    let mask = SigSet::all()
        .thread_swap_mask(SigmaskHow::SIG_SETMASK)
        .ok()?;
    let thread = Builder::new().spawn(outliving_the_move);
    // With valid arguments this can't fail.
    let _ = mask.thread_set_mask();
    let thread = thread.ok()?;
    // SAFETY: the thread can't end before the lock is released, so its handle is valid. `others`
    // wraps a `cpu_set_t`, of which only the given size is read. After a failure it runs unmoved.
    unsafe {
        let set = (&raw const others).cast();
        libc::pthread_setaffinity_np(thread.as_pthread_t(), size_of_val(&others), set);
    }
    Some(thread)
}

#[cfg(test)]
mod tests {
    use nix::sys::wait::{WaitStatus, waitpid};
    use nix::unistd::ForkResult;

    use super::*;

    #[test]
    fn a_thread_that_has_just_been_joined_does_not_count() {
        // SAFETY: the child needs only the allocator and new threads, which glibc keeps usable after a fork.
        let ForkResult::Parent { child } = unsafe { nix::unistd::fork() }.unwrap() else {
            let is_accepted =
                |_| std::thread::spawn(|| ()).join().is_ok() && ensure_single().is_ok();
            std::process::exit((0..200).all(is_accepted).into())
        };
        assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 1)));
    }
}
