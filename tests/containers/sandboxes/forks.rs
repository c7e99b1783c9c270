//! Forks and snapshots: they have a sandbox's files as they were, and depend on nothing that can be removed.

use std::os::unix::fs::MetadataExt;

use super::*;

macro_rules! survey {
    () => {
        "cd /; find made etc/passwd etc/hosts bin/sl* root -exec stat -c '%N %F %a %u:%g' {} + | sort
        stat -c '%h %s %y' made/file made/twin; stat -c %Y made/sub; cat made/file etc/hosts made/.wh.name"
    };
}

/// Prints what [`CHANGE`] has made.
pub const SURVEY: &str = survey!();
/// Changes a root of busybox's in each way, as root, and ends with the survey. gVisor stores no FIFO on the host.
pub const CHANGE: &str = concat!(
    "set -e; mkdir -p /made/sub /made/locked; cd /made; echo text >file; chmod 640 file; touch -r /bin/busybox file
    ln file twin; ln -s ../etc//passwd link; [ $(uname -r) = 4.4.0 ] || mkfifo fifo
    echo name >.wh.name; echo >\"$(printf 'odd\\n\\377')\"; echo >$(printf %0200d 0); chmod 500 locked
    touch -t 200102030405 sub; chown 7:8 sub 2>/dev/null || true; echo 10.0.0.1 own >>/etc/hosts; rm /bin/sleep; ln -s busybox /bin/slept
    rmdir /root; mkdir -p /root/new\n",
    survey!()
);
/// It makes a sandbox too busy to be restarted.
const JOB: &str = "tail -f /dev/null >/dev/null 2>&1 &";

fn from(runtime: &Runtime, image: &str, options: &str) -> Sandbox {
    let options = format!("--image {image} --user root {options}");
    Sandbox::create(with_own_data(runtime), runtime.new_id(), &options)
}

fn busybox(runtime: &Runtime, options: &str) -> Sandbox {
    from(
        runtime,
        text(&programs::tool("images/busybox.tar")),
        options,
    )
}

fn image(runtime: &Runtime, words: &[&str]) -> Output {
    with_own_data(runtime).arg("image").args(words).run()
}

fn layers(runtime: &Runtime) -> Vec<PathBuf> {
    host::entries(&runtime.path("data/layers"))
}

fn forks_have_its_files(runtime: &Runtime, options: &str, job: &str, is_stopped: bool) {
    let parent = busybox(runtime, &format!("-e KEY=value --publish 80 {options}"));
    let before = parent.run(&format!("{CHANGE}; {job}")).ok();
    is_stopped.then(|| parent.stop());
    let forks = parent.fork(2);
    assert_eq!(parent.row()["status"] == "stopped", is_stopped);
    assert_eq!(parent.run(SURVEY).ok(), before);
    assert_eq!(
        parent.run("rm /made/file; pidof tail").code == 0,
        !job.is_empty()
    );
    let ports =
        [&parent, &forks[0], &forks[1]].map(|it| it.row()["ports"][0]["host"].as_u64().unwrap());
    assert_eq!(std::collections::BTreeSet::from(ports).len(), 3);
    drop(parent);
    image(
        runtime,
        &["remove", text(&programs::tool("images/busybox.tar"))],
    )
    .ok();

    assert_eq!(
        forks[0]
            .run("echo $KEY $(pidof tail); echo own >/made/file")
            .ok(),
        "value"
    );
    forks[1].stop();
    assert_eq!(forks[1].run(SURVEY).ok(), before);
    assert_eq!(forks[0].fork(1)[0].run("cat /made/file").ok(), "own");
    drop(forks);
    image(runtime, &["prune"]).ok();
    assert_eq!(layers(runtime), Vec::<PathBuf>::new());
}

#[on(standard, runsc)]
fn forks_of_one_at_rest_have_its_files_and_outlive_it(runtime: &Runtime) {
    forks_have_its_files(runtime, "", "", false);
}

#[on(trusted, standard, runsc, microvm)]
fn forks_of_a_busy_one_have_its_files_and_it_keeps_its_processes(runtime: &Runtime) {
    forks_have_its_files(runtime, "", JOB, false);
}

#[on(standard)]
fn forks_of_a_stopped_one_have_its_files_and_it_stays_stopped(runtime: &Runtime) {
    forks_have_its_files(runtime, "", "", true);
}

#[on(runsc)]
fn forks_of_a_root_that_gvisor_holds_have_its_files(runtime: &Runtime) {
    forks_have_its_files(runtime, "--fast-root", JOB, false);
}

#[on(standard, runsc)]
fn forks_share_the_bytes_of_a_parent_at_rest_and_what_is_in_its_memory_stays(runtime: &Runtime) {
    let parent = busybox(runtime, "");
    parent.run("head -c 41000000 /dev/urandom >/large").ok();
    let forks = [parent.fork(2), parent.fork(1)];
    parent.run("echo kept >/dev/shm/file").ok();
    let last = parent.fork(1);
    assert_eq!(parent.run("cat /dev/shm/file").ok(), "kept");
    forks
        .iter()
        .flatten()
        .chain(&last)
        .chain([&parent])
        .for_each(Sandbox::stop);
    let disks = Cmd::new("find")
        .arg(runtime.path("data"))
        .args(["-name", "disk"])
        .run()
        .ok();
    let sizes = Vec::from_iter(
        disks
            .lines()
            .map(|it| fs::metadata(it).unwrap().blocks() >> 11),
    );
    assert_eq!(sizes.iter().filter(|&&it| it >= 10).count(), 1, "{sizes:?}");
}

#[on(standard)]
fn a_live_folder_is_the_parents_and_a_fork_that_fails_leaves_none(runtime: &Runtime) {
    let shown = folder(runtime, "shown");
    let parent = runtime.sandbox(&format!("--workspace {}", text(&shown)));
    parent.fork(1)[0].sh("echo live >file").ok();
    assert_eq!(parent.sh("cat file").ok(), "live");
    for count in ["0", "1001"] {
        parent
            .cmd("fork", ["--count", count])
            .run()
            .fails("from 1 to 1000");
    }
    fs::remove_dir_all(&shown).unwrap();
    parent.cmd("fork", ["--count", "3"]).run().fails("shown");
    assert_eq!(listed(runtime.stockade(), "sandbox").len(), 1);
    runtime
        .cmd(["sandbox", "fork", "absent"])
        .run()
        .fails("no sandbox");
}

#[on(standard, runsc, microvm)]
fn a_snapshot_is_an_image_with_the_root_alone(runtime: &Runtime) {
    let shown = folder(runtime, "shown");
    host::write(shown.join("file"), "the host's", 0o644);
    let parent = busybox(
        runtime,
        &format!("-e KEY=value -v {}:/shown:ro", text(&shown)),
    );
    let before = parent.run(CHANGE).ok();
    parent.cmd("snapshot", ["prepared"]).run().ok();
    drop(parent);
    image(runtime, &["prune"]).ok();
    let fresh = from(runtime, "prepared", "");
    image(runtime, &["remove", "prepared"]).ok();
    fresh.stop();
    // As with an engine's image, its hosts file is the new sandbox's own.
    assert_eq!(fresh.run(SURVEY).ok(), before.replace("10.0.0.1 own\n", ""));
    assert_eq!(fresh.run("echo $KEY $(ls /shown)").ok(), "");
    drop(fresh);
    assert_eq!(layers(runtime), Vec::<PathBuf>::new());
}

#[on(standard, runsc)]
fn a_pool_and_do_take_a_snapshot_even_of_the_hosts_programs(runtime: &Runtime) {
    let stockade = |words: &str| with_own_data(runtime).args(words.split(' ')).run();
    let parent = Sandbox::create(with_own_data(runtime), runtime.new_id(), "");
    for word in ["first", "second"] {
        parent.sh(&format!("echo {word} >file")).ok();
        parent.cmd("snapshot", ["prepared"]).run().ok();
        assert_eq!(
            stockade("do --image prepared -- python3 -c print(open('file').read())").ok(),
            word
        );
    }
    stockade("pool fill warm --size 1 --image prepared").ok();
    assert_eq!(stockade("do --from-pool warm -- cat file").ok(), "second");
    stockade("image save prepared /tmp/unmade.tar").fails("host's programs");
    stockade("image remove prepared").fails("the pool warm");
    stockade("pool drain warm").ok();
    for name in ["./path", "Upper Case", "a@sha256:00"] {
        parent
            .cmd("snapshot", [name])
            .run()
            .fails("no name for an image");
    }
    drop(parent);
    wait_for_empty_state(runtime);
}

#[on(standard)]
fn a_saved_image_has_the_same_files_and_nothing_that_a_link_leads_to(runtime: &Runtime) {
    let (archive, canary) = (runtime.path("saved.tar"), runtime.path("canary/file"));
    host::write(&canary, "a-canary-of-the-hosts", 0o644);
    let parent = busybox(runtime, "");
    let save = |script: &str| {
        parent.run(script).ok();
        parent.cmd("snapshot", ["prepared"]).run().ok();
        image(runtime, &["save", "prepared", text(&archive)])
    };
    for (script, problem) in [
        (CHANGE, "for a deleted file"),
        (
            "rm /made/.wh.name; truncate -s 8000G /huge",
            "that there is room for",
        ),
        (
            "rm /huge; for n in $(seq 300); do mkdir d; cd d; done",
            "folders deep",
        ),
    ] {
        save(script).fails(problem);
        assert!(!archive.exists());
    }
    let links = format!(
        "rm -r d; ln -s {0} /to-file; ln -s $(dirname {0}) /to-folder; chmod 4755 /made/twin",
        text(&canary)
    );
    save(&links).ok();
    assert!(memchr::memmem::find(&fs::read(&archive).unwrap(), b"a-canary").is_none());
    let survey = "cd /; find made bin/sl* root to-* -exec stat -c '%N %F %a %u:%g' {} + | sort; cat made/twin";
    assert_eq!(
        from(runtime, text(&archive), "").run(survey).ok(),
        parent.run(survey).ok()
    );
}

#[on(standard, runsc)]
fn a_fork_leaves_its_parent_its_hard_links_and_both_can_rename_a_folder(runtime: &Runtime) {
    let parent = runtime.sandbox("");
    parent.sh("mkdir old; echo a >old/a").ok();
    for sandbox in [&parent.fork(1)[0], &parent] {
        sandbox
            .sh("python3 -Sc 'import os; os.rename(\"old\", \"new\")'")
            .ok();
    }
    parent.sh("ln new/a b").ok();
    assert_eq!(
        parent.fork(1)[0].sh("echo $(ls) $(cat new/a)").ok(),
        "b new a"
    );
    assert_eq!(parent.sh("echo more >>new/a; cat b").ok(), "a\nmore");
}

#[on(runsc)]
fn a_save_from_gvisor_keeps_holes_and_the_time_of_a_link(runtime: &Runtime) {
    let sandbox = Sandbox::create(
        with_own_data(runtime),
        runtime.new_id(),
        "--fast-root --disk 64m",
    );
    let survey = "cksum sparse; stat -c %Y link";
    let made = "echo start >sparse; truncate -s 100M sparse; echo middle >>sparse; truncate -s 101M sparse; ln -s sparse link; touch -hd 2002-03-04 link";
    let before = sandbox.sh(&format!("{made}; {survey}")).ok();
    sandbox.stop();
    assert!(
        fs::metadata(layers(runtime)[0].join("upper/work/sparse"))
            .unwrap()
            .blocks()
            < 100
    );
    assert_eq!(sandbox.sh(survey).ok(), before);
}
