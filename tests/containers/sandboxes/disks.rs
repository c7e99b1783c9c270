//! A sandbox's disk on a host that fills up: a write either fails, or can be read back.

use super::*;

const MIB: u64 = 1 << 20;

/// Writes files of 256 KiB until there are 300 or one fails, and sets `n` to the count of those that succeeded.
const WRITE: &str = r#"n=$(python3 -Suc '
for n in range(1, 301):
    with open(f"f{n}", "wb") as file: file.write(b"%262143d\n" % n)
    print(n)' | tail -1)"#;

/// An ext4 of the test's own, where [`with_own_data`] keeps the disks.
pub struct Host {
    pub mount: host::Mount,
    image: tempfile::NamedTempFile,
}

impl Host {
    pub fn new(runtime: &Runtime, size: u64) -> Self {
        // On the disk, since the test's folder is in memory.
        let image = tempfile::NamedTempFile::new_in("/var/lib").unwrap();
        image.as_file().set_len(size).unwrap();
        let format = Cmd::new("mke2fs").args(["-qF", "-t", "ext4", "-b", "4096", "-J", "size=4"]);
        format.arg(image.path()).run().ok();
        Self::mount(runtime, image)
    }

    /// As at a power cut, it takes no more writes, and loses all that was not yet on its disk.
    pub fn cut_power(&self) {
        let shut_down = "import fcntl, os, struct, sys; fcntl.ioctl(os.open(sys.argv[1], 0), 0x8004587d, struct.pack('I', 2))";
        Cmd::new("python3")
            .args(["-Sc", shut_down])
            .arg(&self.mount.0)
            .run()
            .ok();
    }

    /// Mounts what its disk has now.
    pub fn reboot(self, runtime: &Runtime) -> Self {
        let image = tempfile::NamedTempFile::new_in("/var/lib").unwrap();
        Cmd::new("cp")
            .arg(self.image.path())
            .arg(image.path())
            .run()
            .ok();
        drop(self);
        Self::mount(runtime, image)
    }

    fn mount(runtime: &Runtime, image: tempfile::NamedTempFile) -> Self {
        // `isolate` leaves these out.
        let nodes = "[ -e /dev/loop-control ] || mknod /dev/loop-control c 10 237";
        let attach = r#"until [ "$done" ]; do
            name=$(losetup --find | cut -d ' ' -f 1); name=${name#/dev/}
            [ -e /dev/$name ] || mknod /dev/$name b $(tr : ' ' </sys/block/$name/dev)
            losetup /dev/$name "$0" 2>/dev/null && done=1; done; echo /dev/$name"#;
        let script = Cmd::new("sh").args(["-c", &format!("{nodes}; {attach}")]);
        let device = script.arg(image.path()).run().ok();
        let mount = host::Mount::new(&[&device], folder(runtime, "data"));
        Cmd::new("losetup").args(["--detach", &device]).run().ok();
        Self { mount, image }
    }

    fn room(&self) -> u64 {
        let filesystem = rustix::fs::statvfs(&self.mount.0).unwrap();
        filesystem.f_bavail * filesystem.f_frsize
    }

    /// As root, so to the last block.
    fn fill(&self) {
        let script =
            "for size in 64M 1M 4K; do while fallocate -l $size $(mktemp -p .); do :; done; done";
        // A sandbox gives back some of its reserve when it sees the host fill up.
        wait_until("the host is full", || {
            let shell = Cmd::new("sh").args(["-c", script]);
            shell.in_folder(&self.mount.0).run();
            self.room() == 0
        });
    }

    fn empty(&self) {
        let files = host::entries(&self.mount.0).into_iter();
        files
            .filter(|it| it.is_file())
            .for_each(|it| fs::remove_file(it).unwrap());
    }
}

/// The top of its disk, where the host can read past the cache.
fn disk_of(runtime: &Runtime, sandbox: &Sandbox) -> PathBuf {
    let home = runtime.root().join(format!("{}@sandbox", sandbox.name));
    let description: Value = host::read(home.join("sandbox.json")).parse().unwrap();
    let watcher = &description["watcher"]["pid"];
    format!("/proc/{watcher}/root{}/mounts/disk", text(&home)).into()
}

/// Checks the first `count` files of [`WRITE`], once the cache no longer has them.
#[track_caller]
fn assert_readable(runtime: &Runtime, sandbox: &Sandbox, count: &str) {
    let forget = r#"sync -f "$0" && find "$0" -type f -exec sh -c 'for it; do dd if="$it" iflag=nocache count=0 status=none; done' sh {} +"#;
    let disk = disk_of(runtime, sandbox);
    Cmd::new("sh").args(["-c", forget]).arg(disk).run().ok();
    let whole = r#"open(f"f{n}", "rb").read() == b"%262143d\n" % n"#;
    let read = format!("python3 -Sc 'assert all({whole} for n in range(1, {count} + 1))'");
    sandbox.sh(&read).ok();
}

fn a_full_host_loses_nothing(runtime: &Runtime) {
    let host = Host::new(runtime, 192 * MIB);
    let sandbox = Sandbox::create(with_own_data(runtime), runtime.new_id(), "");
    host.fill();
    let output = sandbox.sh(&format!("{WRITE}; sync; echo $n; [ $n = 300 ]"));
    let count = output.stdout.trim();
    assert_readable(runtime, &sandbox, count);
    assert!((50..300).contains(&count.parse().unwrap()), "{output}");
    output
        .exits(1)
        .fails("No space left")
        .fails("the host has no room");
    let put = sandbox.cmd("put", ["-", "more"]).input(vec![1; 8 << 20]);
    put.run().fails("no space left");

    host.empty();
    sandbox.sh("head -c 20M /dev/zero >more").ok();
}

#[on(standard, runsc, microvm)]
fn on_a_host_that_something_else_has_filled_a_write_fails_or_can_be_read_back(runtime: &Runtime) {
    a_full_host_loses_nothing(runtime);
}

#[on(runsc)]
fn a_root_that_gvisor_holds_loses_nothing_on_a_full_host(runtime: &Runtime) {
    runtime.policy("[runsc]\nholds_root = true");
    a_full_host_loses_nothing(runtime);
}

#[on(standard)]
fn sandboxes_that_fill_the_host_between_them_lose_nothing(runtime: &Runtime) {
    let _host = Host::new(runtime, 400 * MIB);
    let all = [(); 6].map(|()| Sandbox::create(with_own_data(runtime), runtime.new_id(), ""));
    let script = format!("{WRITE}; sync; echo $n");
    let outputs = race(
        all.iter()
            .map(|it| it.cmd("exec", ["--", "bash", "-c", &script])),
    );
    for (sandbox, output) in all.iter().zip(&outputs) {
        assert_readable(runtime, sandbox, output.stdout.trim());
    }
    assert!(outputs.iter().any(|it| it.stderr.contains("No space left")));
}

#[on(standard)]
fn a_background_job_loses_nothing_in_blocks_that_were_freed_or_set_aside(runtime: &Runtime) {
    let (host, shown) = (Host::new(runtime, 192 * MIB), folder(runtime, "shown"));
    host::set_mode(&shown, 0o777);
    let sandbox = Sandbox::create(
        with_own_data(runtime),
        runtime.new_id(),
        &format!("-v {}:/shown", text(&shown)),
    );
    // A filesystem may have its device zero such blocks, which a loop device does by making a hole.
    let prepare = "head -c 20M /dev/zero >old; sync -f .; rm old
            for n in $(seq 100); do fallocate -l 24K f$n; printf x | dd of=f$n seek=8192 bs=1 conv=notrunc status=none; done; sync -f .";
    let job = format!(
        "until [ -e /shown/go ]; do sleep 0.1; done; {WRITE}; echo $n >/shown/part; mv /shown/part /shown/count"
    );
    sandbox.sh(&format!("{prepare}; ({job}) &")).ok();
    host.fill();
    fs::write(shown.join("go"), "").unwrap();
    wait_until("the job has ended", || shown.join("count").exists());
    let count = host::read(shown.join("count"));
    assert_readable(runtime, &sandbox, &count);
    assert!(count.parse::<u32>().unwrap() >= 50);
}

#[on(standard)]
fn explain_foresees_the_refusal_for_an_audit_log_on_a_full_ext4(runtime: &Runtime) {
    let host = Host::new(runtime, 64 * MIB);
    runtime.policy(&format!("audit_log = {:?}", host.mount.0.join("log")));
    let explain = || {
        runtime
            .cmd(["explain", "--bundle"])
            .arg(Bundle::idle().write(&runtime.new_id()))
            .run()
    };
    explain().ok();
    host.fill();
    assert_contains(&explain().to_string(), "runs nothing unrecorded");
}

#[on(standard)]
fn commands_that_write_nothing_leave_the_host_its_room(runtime: &Runtime) {
    let host = Host::new(runtime, 8 << 30);
    let all =
        [(); 12].map(|()| Sandbox::create(with_own_data(runtime), runtime.new_id(), "--disk 2g"));
    let _commands = all.each_ref().map(|sandbox| {
        let caller = sandbox
            .cmd("exec", ["--", "sh", "-c", "echo ready; exec cat"])
            .spawn();
        caller.stdout.wait_for("ready");
        caller
    });
    assert!(host.room() > 2048 * MIB, "{} MiB", host.room() / MIB);
}

#[on(standard)]
fn a_disk_takes_the_hosts_room_as_it_needs_it_and_gives_it_back(runtime: &Runtime) {
    let host = Host::new(runtime, 16 << 30);
    let before = host.room();
    let sandbox = Sandbox::create(with_own_data(runtime), runtime.new_id(), "--disk 6g");
    assert!(before - host.room() < 200 * MIB);
    for number in 0..14 {
        sandbox.sh(&format!("fallocate -l 400M {number}")).ok();
    }
    assert!(before - host.room() > 5600 * MIB);
    sandbox.sh("fallocate -l 800M more").fails("No space left");
    sandbox.sh("rm *").ok();
    wait_until("the host has most of it back", || {
        before - host.room() < 2048 * MIB
    });
    drop(sandbox);
    wait_until("the host has all of it back", || before - host.room() < MIB);
}

#[on(standard, runsc)]
fn on_a_full_host_a_fork_or_a_stop_is_an_error_that_loses_nothing(runtime: &Runtime) {
    let host = Host::new(runtime, 256 * MIB);
    let options = if runtime.target.has_guest() {
        "--fast-root"
    } else {
        ""
    };
    let sandbox = Sandbox::create(with_own_data(runtime), runtime.new_id(), options);
    let sum = sandbox
        .sh("head -c 20M /dev/urandom >file; sleep 600 >/dev/null 2>&1 & cksum file")
        .ok();
    host.fill();
    let none = [""; 0];
    assert_ne!(sandbox.cmd("fork", none).run().code, 0);
    assert_ne!(sandbox.cmd("snapshot", ["prepared"]).run().code, 0);
    if runtime.target.has_guest() {
        sandbox.cmd("stop", none).run().fails("it still runs");
    } else {
        sandbox.stop();
        host.fill();
        assert_eq!(
            sandbox
                .cmd("get", ["file", "-"])
                .under(Cmd::new("sh").args(["-c", "\"$@\" | cksum", "sh"]))
                .run()
                .ok()
                + " file",
            sum
        );
    }
    host.empty();
    sandbox.stop();
    assert_eq!(sandbox.sh("cksum file").ok(), sum);
    assert_eq!(listed(with_own_data(runtime), "sandbox").len(), 1);
}
