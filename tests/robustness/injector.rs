//! Chooses faults, and injects each with `probe fault`.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use nix::errno::Errno;

use crate::support::*;

/// Failing one of these would be a lie: they always do their work.
const INFALLIBLE: &str = "arch_prctl brk close exit exit_group getegid geteuid getgid getpid getppid \
    gettid getuid munmap rt_sigprocmask rt_sigreturn set_tid_address umask";

const CONFINING: &str = "bpf capset chroot clone3 close_range fchdir fsconfig fsmount fsopen \
    landlock_add_rule landlock_create_ruleset landlock_restrict_self mount mount_setattr move_mount \
    open_tree openat2 pivot_root prctl prlimit64 seccomp setgid setgroups setns setresgid setresuid \
    setsid setuid umount2 unshare";

/// The errors that tempt code to fall back to something weaker.
const EXCUSES: [Errno; 3] = [Errno::EPERM, Errno::ENOSYS, Errno::EINVAL];

#[derive(Clone, Default)]
pub struct Fault {
    /// "PROCESS NUMBER NTH". Empty for a run that only records its steps.
    step: String,
    call: &'static str,
    /// Without one, the process is killed.
    errno: Option<Errno>,
}

impl Fault {
    pub fn inject(&self, runtime: &Runtime, command: Cmd) -> Cmd {
        let errno = self.errno.map_or(0, |errno| errno as i32).to_string();
        let tracer = Cmd::new(programs::probe())
            .arg("fault")
            .arg(self.log(runtime));
        command.under(tracer.args([&self.step, &errno]))
    }

    /// Chooses no fault from the steps that come later, which a process of the command's takes for other commands.
    pub fn stop_recording(&self, runtime: &Runtime) {
        if self.step.is_empty() {
            let (log, steps) = (self.log(runtime), host::read(self.log(runtime)));
            std::fs::remove_file(&log).unwrap();
            std::fs::write(log, steps).unwrap();
        }
    }

    fn log(&self, runtime: &Runtime) -> PathBuf {
        runtime.path(&format!("steps of {self}"))
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let what = self.errno.map_or("SIGKILL".into(), |it| format!("{it:?}"));
        write!(out, "{what} at {} (step {})", self.call, self.step)
    }
}

/// Runs `trial` once without a fault, and then on a new runtime for each fault. A trial returns
/// what the workload saw of its confinement, as far as it ran, and `judge` gets that with the
/// first trial's. No trial may leave anything behind.
pub fn at_each_step(
    runtime: &Runtime,
    bundle: fn() -> Bundle,
    trial: fn(&Runtime, &Bundle, &Fault) -> String,
    judge: fn(&str, &str),
) {
    let one = |runtime: &Runtime, bundle: &Bundle, faults: &[Fault]| {
        vec![trial(runtime, bundle, &faults[0])]
    };
    in_batches(1, runtime, bundle, one, judge);
}

/// The same, where one container can take `size` faults in a row.
pub fn in_batches(
    size: usize,
    runtime: &Runtime,
    bundle: fn() -> Bundle,
    trials: impl Fn(&Runtime, &Bundle, &[Fault]) -> Vec<String> + Sync,
    judge: fn(&str, &str),
) {
    let (target, clean) = (
        runtime.target,
        trials(runtime, &bundle(), &[Fault::default()]).remove(0),
    );
    runtime.assert_nothing_left();
    assert!(clean.ends_with("end\n"), "no complete report: {clean}");
    let faults = choose(target, &host::read(Fault::default().log(runtime)));

    let (injected, failures) = (AtomicUsize::new(0), Mutex::new(Vec::new()));
    let try_some = |bundle: &Bundle, faults: &[Fault]| {
        let runtime = Runtime::new(target);
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            for (fault, seen) in faults.iter().zip(trials(&runtime, bundle, faults)) {
                judge(&seen, &clean);
                let was_reached = host::read(fault.log(&runtime)).ends_with("fault");
                injected.fetch_add(was_reached.into(), Ordering::Relaxed);
            }
            runtime.assert_nothing_left();
        }));
        if outcome.is_err() {
            let names = Vec::from_iter(faults.iter().map(Fault::to_string)).join(", ");
            eprintln!("that was with {names}");
            failures.lock().unwrap().push(names);
        }
    };
    // A traced process mostly waits for its tracer, so several fit on a core.
    let workers = match (crate::is_exhaustive(), target.has_guest()) {
        (false, _) => 1,
        (true, true) => 2,
        (true, false) => 6,
    };
    // One queue, because a late fault costs a guest's boot and an early one does not.
    let queue = Mutex::new(faults.chunks(size));
    let next = || queue.lock().unwrap().next();
    thread::scope(|scope| {
        for _ in 0..workers {
            scope.spawn(|| {
                let bundle = bundle();
                std::iter::from_fn(next).for_each(|faults| try_some(&bundle, faults));
            });
        }
    });
    let (injected, failures) = (injected.into_inner(), failures.into_inner().unwrap());
    println!(
        "{}: {injected} faults injected",
        thread::current().name().unwrap()
    );
    assert!(failures.is_empty(), "{failures:#?}");
    // A step that depends on timing may not come round again.
    assert!(injected > 0 && injected >= faults.len() / 2);
}

/// A kill and an I/O error at every step, and each excuse at every step that confines. A sample
/// takes them at even distances, and natively adds the last of each confining call in each process.
fn choose(target: Target, log: &str) -> Vec<Fault> {
    let is_in = |list: &str, call: &str| list.split(' ').any(|name| name == call);
    let mut all = Vec::new();
    for step in log.lines() {
        let call = name_of(step.split(' ').nth(1).unwrap());
        let mut errnos = vec![None];
        errnos.extend((!is_in(INFALLIBLE, call)).then_some(Some(Errno::EIO)));
        errnos.extend(EXCUSES.map(Some).iter().filter(|_| is_in(CONFINING, call)));
        let step = step.to_owned();
        all.extend(errnos.into_iter().map(|errno| Fault {
            step: step.clone(),
            call,
            errno,
        }));
    }
    let sample = match target {
        _ if crate::is_exhaustive() => return all,
        Target::Microvm => 1,
        Target::Runsc => 6,
        _ => 40,
    };
    if sample < 10 {
        // These few must hit, and how often a call is repeated can vary.
        all.retain(|fault| fault.step.ends_with(" 1"));
    }
    let mut chosen: Vec<Fault> = (0..sample)
        .map(|index| all[(2 * index + 1) * all.len() / (2 * sample)].clone())
        .collect();
    let mut kinds = std::collections::BTreeSet::new();
    let is_last = |fault: &Fault| {
        let kind = fault.step.rsplit_once(' ').unwrap().0.to_owned();
        !target.has_guest() && fault.errno == Some(Errno::ENOSYS) && kinds.insert(kind)
    };
    // With its last writes, a first child tells the runtime of the process that takes over from it.
    let is_handover =
        |it: &&Fault| !target.has_guest() && it.call == "write" && it.step.starts_with("1 ");
    chosen.extend(all.iter().rev().filter(is_handover).take(4).cloned());
    chosen.extend(all.into_iter().rev().filter(is_last));
    chosen
}

fn name_of(number: &str) -> &'static str {
    let column = if cfg!(target_arch = "x86_64") { 1 } else { 4 };
    let mut rows = include_str!("../../seccomp/syscalls.txt").lines();
    let row = rows.find(|row| row.split(' ').nth(column) == Some(number));
    row.and_then(|row| row.split(' ').next()).unwrap_or("?")
}
