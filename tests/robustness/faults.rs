//! Whichever system call kills the runtime or fails, the workload is as confined as ever or does
//! not run, and `delete --force` leaves nothing.

use std::fs;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use crate::injector::{Fault, at_each_step, in_batches};
use crate::support::*;

const NAMESPACES: [&str; 6] = ["mnt", "pid", "net", "ipc", "uts", "user"];

/// Shows every layer from the inside. Only Landlock keeps it out of descriptor 3, a host folder.
const REPORT: &str = "probe report descriptors ids capabilities process limits signals mounts
    probe try io_uring userns write:/volume/file read_at:3/config.json 2>&1
    cat /proc/self/cgroup; ls -l /proc/self/ns; echo end; echo end >&2";

/// A mark for [`Trial::new`], which gives such a bundle a policy with a contained root.
const CONTAINED: &str = "contained";

fn bundle() -> Bundle {
    let files = json!({"type": "RLIMIT_NOFILE", "soft": 100, "hard": 200});
    Bundle::sh(&format!("{REPORT}; exec sleep 3600"))
        .volume("volume", &["ro"])
        .set("/root/readonly", true)
        .push("/process/rlimits", files)
}

/// With a list, on a network that leads to a server. Only a workload that got out says so.
fn filtered() -> Bundle {
    thread_local!(static INTERNET: Internet = Internet::new());
    let escape = "timeout 2 wget -qO- 203.0.113.20 2>/dev/null";
    bundle()
        .set(
            "/process/args/2",
            format!("{escape}; {REPORT}; exec sleep 3600"),
        )
        .join("network", INTERNET.with(|it| it.network.path()))
        .annotate("dev.stockade.egress", "example.com")
}

/// The same with a secret. The workload says whether it sees the value, and the gateway's certificate.
fn with_secret() -> Bundle {
    let script = format!(
        "env | grep -c canary; grep -c BEGIN $NODE_EXTRA_CA_CERTS; {REPORT}; exec sleep 3600"
    );
    filtered()
        .set("/process/args/2", script)
        .push("/process/env", "API_KEY=the-canary-value")
        .annotate("dev.stockade.secrets", "API_KEY@example.com")
}

/// One container, whose commands may fail.
struct Trial<'a> {
    runtime: &'a Runtime,
    bundle: &'a Bundle,
    id: String,
}

impl<'a> Trial<'a> {
    fn new(runtime: &'a Runtime, bundle: &'a Bundle) -> Self {
        if bundle.config["annotations"].get(CONTAINED).is_some() {
            runtime.tier_policy("root_user = 'contain'");
        }
        let id = runtime.new_id();
        bundle.write(&id);
        Self {
            runtime,
            bundle,
            id,
        }
    }

    fn cmd(&self, words: &[&str]) -> Cmd {
        self.runtime
            .cmd(words)
            .arg(&self.id)
            .in_folder(self.bundle.folder())
    }

    /// Runs a command that makes a process, which a guest's backend can't give a descriptor.
    fn spawn(&self, fault: Option<&Fault>, words: &[&str], rest: &[&str]) -> (Running, Output) {
        let count = if self.runtime.target.has_guest() {
            "0"
        } else {
            "1"
        };
        let mut command = self
            .cmd(&[words, &["--preserve-fds", count]].concat())
            .args(rest);
        if let Some(fault) = fault {
            command = fault.inject(self.runtime, command);
        }
        let mut running = command.after("exec 3<.").spawn();
        let output = running.wait();
        (running, output)
    }

    fn create(&self) -> Running {
        let (running, output) = self.spawn(None, &["create"], &[]);
        output.ok();
        running
    }

    fn start(&self) -> Running {
        let running = self.create();
        self.cmd(&["start"]).run().ok();
        running.stdout.wait_for("end\n");
        running
    }

    fn running_pid(&self) -> Option<u32> {
        let state: Value = self.cmd(&["state"]).run().stdout.parse().ok()?;
        (state["status"] == "running").then(|| state["pid"].as_u64().unwrap() as u32)
    }

    /// Starts the container if that is still possible, and gives the workload time to report.
    fn finish(&self, init: &Running) -> String {
        self.cmd(&["start"]).run();
        let mut outside = String::new();
        if let Some(pid) = self.running_pid() {
            outside = limits_of(pid).unwrap_or_default();
            await_report(init, pid);
        }
        let inside = self.delete(init);
        match inside.is_empty() {
            true => inside,
            false => outside + &inside,
        }
    }

    fn delete(&self, reporter: &Running) -> String {
        self.cmd(&["delete", "--force"]).run().ok();
        let name = self.bundle.folder().to_str().unwrap();
        assert_eq!(host::mounts_named(name), [""; 0]);
        self.report(reporter)
    }

    /// Without what differs from one container to the next.
    fn report(&self, reporter: &Running) -> String {
        let text = reporter.stdout.text().replace(&self.id, "ID");
        let lines = text
            .split_inclusive('\n')
            .filter(|line| line.ends_with('\n'));
        let stable = |line: &str| match line.split_once(" -> ") {
            Some((_, link)) => {
                let kind = link.split(':').next().unwrap();
                let is_hosts =
                    NAMESPACES.contains(&kind) && host::namespace("self", kind) == link.trim();
                format!("namespace {kind} is the host's: {is_hosts}\n")
            }
            // A microVM numbers its cgroups, and the launcher in gVisor has a random folder.
            None if line.starts_with("0::/container-") => "a cgroup in the guest\n".into(),
            None if line.starts_with("mount./dev/pts=") => {
                line.split(",gid=").next().unwrap().trim_end().to_owned() + "\n"
            }
            // A read-only bind that the kernel can't id-map is shown as it is, so the workload owns nothing in it.
            None if line.starts_with("mount./volume=tmpfs ro,") => line.replace(",idmapped", ""),
            // Each lease has other ids.
            None if line.contains("id_map=")
                && line.ends_with(" 65536\n")
                && !line.contains("=0 0 ") =>
            {
                line[..8].to_owned() + "leased\n"
            }
            None if line.contains(",uid=") => line.split(",uid=").next().unwrap().to_owned() + "\n",
            None if line.starts_with("pid=") || line.starts_with("mount./dev/.stockade-") => {
                String::new()
            }
            None => line.into(),
        };
        lines.map(stable).collect()
    }
}

fn await_report(reporter: &Running, pid: u32) {
    // A monitor that can't write a stream gives it up, and then only the other one ends.
    let mut over = None;
    wait_until("the workload has reported or died", || {
        if reporter.stderr.text().contains("end\n") {
            over.get_or_insert_with(Instant::now);
        }
        let is_lost = over.is_some_and(|since| since.elapsed() > Duration::from_secs(10));
        reporter.stdout.text().ends_with("end\n") || is_lost || !host::is_alive(pid)
    });
}

/// The limits on the host of a workload or its monitor, unless it has died.
fn limits_of(pid: u32) -> Option<String> {
    let table = fs::read_to_string(format!("/proc/{pid}/cgroup")).ok()?;
    let files = [
        "pids.max",
        "memory.max",
        "memory.limit_in_bytes",
        "devices.list",
    ];
    let mut limits = String::new();
    for line in table.lines() {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        for file in files {
            let value = fs::read_to_string(format!("/sys/fs/cgroup/{controllers}{path}/{file}"));
            limits.extend(value.iter().map(|value| format!("{file}: {value}")));
        }
    }
    host::is_alive(pid).then_some(limits)
}

/// A workload may be cut short, but it must not have seen anything that a clean run does not.
fn is_as_confined(seen: &str, clean: &str) {
    let missing_from = |text: &str, other: &'_ str| -> Vec<String> {
        let is_new = |line: &&str| !text.lines().any(|known| known == *line);
        other.lines().filter(is_new).map(String::from).collect()
    };
    let (new, lost) = (missing_from(clean, seen), missing_from(seen, clean));
    let is_whole = seen.ends_with("end\n") && seen.starts_with(clean.lines().next().unwrap());
    assert!(
        new.is_empty() && (lost.is_empty() || !is_whole),
        "new: {new:#?}\nlost: {lost:#?}"
    );
}

fn fault_create(runtime: &Runtime, bundle: fn() -> Bundle) {
    let trial = |runtime: &Runtime, bundle: &Bundle, fault: &Fault| {
        let trial = Trial::new(runtime, bundle);
        let (init, _) = trial.spawn(Some(fault), &["create"], &[]);
        trial.finish(&init)
    };
    at_each_step(runtime, bundle, trial, is_as_confined);
}

fn fault_start(runtime: &Runtime, bundle: fn() -> Bundle) {
    let trial = |runtime: &Runtime, bundle: &Bundle, fault: &Fault| {
        let trial = Trial::new(runtime, bundle);
        let init = trial.create();
        fault.inject(runtime, trial.cmd(&["start"])).run();
        trial.finish(&init)
    };
    at_each_step(runtime, bundle, trial, is_as_confined);
}

#[on(standard, runsc)]
fn a_fault_in_create_with_a_list_lets_nothing_out(runtime: &Runtime) {
    fault_create(runtime, filtered);
}

#[on(standard, runsc)]
fn a_fault_in_start_with_a_list_lets_nothing_out(runtime: &Runtime) {
    fault_start(runtime, filtered);
}

/// The container's process is followed past `start`, until it executes the workload.
#[on(standard, runsc, microvm)]
fn a_fault_in_create_loosens_nothing_and_leaves_nothing(runtime: &Runtime) {
    fault_create(runtime, bundle);
}

#[on(standard, runsc, microvm)]
fn a_fault_in_start_loosens_nothing_and_leaves_nothing(runtime: &Runtime) {
    fault_start(runtime, bundle);
}

#[on(standard, runsc, microvm)]
fn a_fault_in_exec_loosens_nothing_and_spares_the_container(runtime: &Runtime) {
    let trials = |runtime: &Runtime, bundle: &Bundle, faults: &[Fault]| {
        let trial = Trial::new(runtime, bundle);
        let init = trial.start();
        let execs = Vec::from_iter(faults.iter().map(|fault| {
            let pid_file = runtime.path(&host::unique_name());
            let words = ["exec", "--detach", "--pid-file", pid_file.to_str().unwrap()];
            let (exec, _) = trial.spawn(Some(fault), &words, &["sh", "-c", REPORT]);
            if let Ok(pid) = fs::read_to_string(&pid_file).unwrap_or_default().parse() {
                await_report(&exec, pid);
            }
            assert!(
                trial.running_pid().is_some(),
                "the container has stopped after {fault}"
            );
            exec
        }));
        trial.delete(&init);
        Vec::from_iter(execs.iter().map(|exec| trial.report(exec)))
    };
    in_batches(25, runtime, bundle, trials, is_as_confined);
}

#[on(standard, runsc, microvm)]
fn after_a_fault_in_delete_the_next_one_finishes_the_job(runtime: &Runtime) {
    let trial = |runtime: &Runtime, bundle: &Bundle, fault: &Fault| {
        let trial = Trial::new(runtime, bundle);
        let init = trial.start();
        fault
            .inject(runtime, trial.cmd(&["delete", "--force"]))
            .run();
        trial.delete(&init)
    };
    at_each_step(runtime, bundle, trial, is_as_confined);
}

#[on(standard)]
fn a_fault_in_create_with_a_secret_shows_no_value_and_leaves_nothing(runtime: &Runtime) {
    fault_create(runtime, with_secret);
}

#[on(standard)]
fn a_fault_in_start_with_a_secret_shows_no_value_and_leaves_nothing(runtime: &Runtime) {
    fault_start(runtime, with_secret);
}

/// There the first child only prepares, and a second becomes the workload.
#[on(standard)]
fn a_fault_in_create_with_a_user_namespace_loosens_nothing(runtime: &Runtime) {
    fault_create(runtime, || bundle().user_namespace(100_000));
}

#[on(standard)]
fn a_fault_in_create_with_a_contained_root_loosens_nothing_and_frees_its_lease(runtime: &Runtime) {
    fault_create(runtime, || bundle().annotate(CONTAINED, ""));
    assert_eq!(
        host::entries("/run/stockade-ids".as_ref()),
        Vec::<PathBuf>::new()
    );
}

/// It once took the error to mean that the kernel has no such namespace, and stayed in the host's.
#[on(standard)]
fn exec_fails_if_it_cannot_examine_a_namespace(runtime: &Runtime) {
    let container = runtime.start(&Bundle::idle());
    let strace =
        Cmd::new("strace").args(["-P", "/proc/self/ns/net", "-e", "inject=%%stat:error=EIO"]);
    let output = container
        .cmd("exec", &[])
        .args(["echo", "ran"])
        .under(strace)
        .run();
    assert_eq!(
        output.fails("network namespace: input/output error").stdout,
        ""
    );
}

#[on(standard)]
fn start_does_not_hang_if_it_cannot_open_the_gate(runtime: &Runtime) {
    let container = runtime.create(&Bundle::idle());
    let gate = runtime.root().join(&container.id).join("start.fifo");
    let strace = Cmd::new("strace")
        .arg("-P")
        .arg(gate)
        .args(["-e", "inject=write:error=EIO"]);
    container
        .cmd("start", &[])
        .under(strace)
        .run()
        .fails("input/output error");
}

#[test]
fn the_report_shows_each_layer_that_a_fault_could_lose() {
    let bundle = bundle();
    let [trusted, standard] = [Target::Trusted, Target::Standard].map(|target| {
        let runtime = Runtime::new(target);
        let trial = Trial::new(&runtime, &bundle);
        trial.finish(&trial.create())
    });
    for layer in [
        "pids.max: 512",
        "uid=65532",
        "cap.bounding=0",
        "no_new_privs=1",
        "seccomp=2",
        "mount./proc/sys=",
        "read_at:3/config.json=EACCES",
    ] {
        assert_contains(&standard, layer);
        assert!(!trusted.contains(layer), "{layer} in {trusted}");
    }
    assert!(std::panic::catch_unwind(|| is_as_confined(&trusted, &standard)).is_err());
}

#[test]
fn the_report_shows_a_workload_that_got_out() {
    let (runtime, bundle) = (
        Runtime::new(Target::Standard),
        filtered().set("/annotations", json!({})),
    );
    let trial = Trial::new(&runtime, &bundle);
    assert_contains(&trial.finish(&trial.create()), "hello\n");
}

/// Has one command of a lasting sandbox fail. The next ones find it whole, or clear it away.
fn fault_sandbox(runtime: &Runtime, verb: &str, fault: &Fault) -> String {
    const REPORT: &str = "id; grep -E '^(Cap|NoNewPrivs|Seccomp:)' /proc/self/status; ulimit -u; cut -d' ' -f2,3 /proc/mounts | grep -v stockade-; echo end";
    let name = &runtime.new_id();
    let run = |own: &str, rest: &[&str]| {
        let command = runtime.cmd(["sandbox", own, name]).args(rest);
        if own == verb {
            fault.inject(runtime, command)
        } else {
            command
        }
        .run()
    };
    run("create", &[]);
    let seen = run("exec", &["--", "bash", "-c", REPORT]).stdout;
    run("delete", &[]);
    wait_until("the next commands have cleared it away", || {
        runtime.cmd(["sandbox", "delete", name]).run();
        runtime.cmd(["sandbox", "list"]).run().ok();
        host::entries(&runtime.root()).is_empty()
    });
    seen
}

#[on(standard, runsc)]
fn a_fault_in_sandbox_create_loosens_nothing_and_leaves_nothing(runtime: &Runtime) {
    at_each_step(
        runtime,
        bundle,
        |runtime, _, fault| fault_sandbox(runtime, "create", fault),
        is_as_confined,
    );
}

#[on(standard)]
fn a_fault_in_sandbox_exec_loosens_nothing_and_leaves_nothing(runtime: &Runtime) {
    at_each_step(
        runtime,
        bundle,
        |runtime, _, fault| fault_sandbox(runtime, "exec", fault),
        is_as_confined,
    );
}

#[on(standard)]
fn a_fault_in_sandbox_delete_leaves_nothing(runtime: &Runtime) {
    at_each_step(
        runtime,
        bundle,
        |runtime, _, fault| fault_sandbox(runtime, "delete", fault),
        is_as_confined,
    );
}
