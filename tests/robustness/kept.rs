//! Whichever system call kills or fails a command on a sandbox's stored files, those files stay whole, what the command
//! makes is whole or absent, and nothing is left once all is deleted.

use crate::injector::{Fault, at_each_step};
use crate::support::*;

const CHECK: [&str; 4] = ["--", "sh", "-c", "cat /work/file"];

fn trial(runtime: &Runtime, fault: &Fault, is_stopped: bool, job: &str, words: &[&str]) -> String {
    let (data, archive) = (runtime.path("data"), runtime.path("saved.tar"));
    let stockade = |words: &[&str]| runtime.with_data(&data).args(words);
    let image = programs::tool("images/busybox.tar");
    let options = format!("--disk 16m --image {}", image.display());
    let sandbox = Sandbox::create(stockade(&[]), runtime.new_id(), &options);
    sandbox.run(&format!("echo kept >/work/file; {job}")).ok();
    if words[0] == "image" {
        sandbox.cmd("snapshot", ["prepared"]).run().ok();
    }
    is_stopped.then(|| sandbox.stop());
    let word = |it: &&str| {
        it.replace("NAME", &sandbox.name)
            .replace("FILE", archive.to_str().unwrap())
    };
    // The mount is made outside, so that no step of the shell's counts.
    let command = fault.inject(runtime, runtime.cmd(words.iter().map(word)));
    let mount = format!("mount --bind {} /var/lib/stockade", data.display());
    command
        .after(&mount)
        .under(Cmd::new("unshare").args(["--mount", "--propagation", "slave"]))
        .run();
    fault.stop_recording(runtime);

    let names = |what| {
        let rows = stockade(&[what, "list", "--format", "json"]).run().json();
        Vec::from_iter(
            rows.as_array()
                .unwrap()
                .iter()
                .map(|it| it["name"].as_str().unwrap().to_owned()),
        )
    };
    // A supervisor whose caller was killed goes on with what it has begun.
    wait_until("each sandbox has its file", || {
        names("sandbox")
            .iter()
            .all(|it| stockade(&["sandbox", "exec", it]).args(CHECK).run().stdout == "kept\n")
    });
    assert!(words[1] == "prune" || names("sandbox").contains(&sandbox.name));
    let snapshots = names("image").into_iter().filter(|it| it == "prepared");
    for image in snapshots.chain(archive.exists().then(|| archive.display().to_string())) {
        assert_eq!(
            stockade(&["do", "--image", &image]).args(CHECK).run().ok(),
            "kept"
        );
    }
    wait_until("all is cleared away", || {
        stockade(&["sandbox", "delete"])
            .args(names("sandbox"))
            .run();
        stockade(&["image", "remove", "prepared"]).run();
        stockade(&["image", "prune"]).run().ok();
        [runtime.root(), data.join("sandboxes"), data.join("layers")]
            .iter()
            .all(|it| host::entries(it).is_empty())
    });
    "end\n".into()
}

macro_rules! at_each_step_of {
    ($($name:ident: $is_stopped:expr, $job:expr, $words:expr;)+) => {$(
        #[on(standard)]
        fn $name(runtime: &Runtime) {
            let trial = |runtime: &Runtime, _: &Bundle, fault: &Fault| trial(runtime, fault, $is_stopped, $job, &$words);
            at_each_step(runtime, Bundle::idle, trial, |seen, clean| assert_eq!(seen, clean));
        }
    )+};
}

at_each_step_of! {
    a_fault_in_stop_loses_nothing: false, "", ["sandbox", "stop", "NAME"];
    a_fault_in_start_loses_nothing: true, "", ["sandbox", "start", "NAME"];
    a_fault_in_prune_leaves_it_whole_or_absent: true, "", ["sandbox", "prune"];
    a_fault_in_fork_loses_nothing: false, "tail -f /dev/null >/dev/null 2>&1 &", ["sandbox", "fork", "NAME"];
    a_fault_in_snapshot_loses_nothing: true, "", ["sandbox", "snapshot", "NAME", "prepared"];
    a_fault_in_save_leaves_the_archive_whole_or_absent: false, "", ["image", "save", "prepared", "FILE"];
    a_fault_in_removing_an_image_harms_no_sandbox: true, "", ["image", "remove", "prepared"];
}
