//! Starts a thread that really runs beside its maker.

use std::os::unix::thread::JoinHandleExt;
use std::sync::{Arc, Mutex};
use std::thread::{Builder, JoinHandle};

use nix::sys::signal::{SigSet, SigmaskHow};
use rustix::thread::{sched_getaffinity, sched_getcpu};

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
