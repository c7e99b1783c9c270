//! After a power cut, what a command has returned for is whole, and all else is whole or absent.

use std::time::Duration;

use super::disks::Host;
use super::*;

const FILL: &str = "head -c 3000000 /dev/urandom >/work/file; md5sum /work/file >/work/sum";
const CHECK: &str = "md5sum /work/file | cmp - /work/sum";

fn stockade(runtime: &Runtime, words: &str) -> Cmd {
    with_own_data(runtime).args(words.split(' '))
}

fn names(runtime: &Runtime, what: &str) -> Vec<String> {
    Vec::from_iter(
        listed(with_own_data(runtime), what)
            .iter()
            .map(|it| it["name"].as_str().unwrap().to_owned()),
    )
}

/// Returns once no process is left, with the state folder as empty as after a boot.
fn reboot(runtime: &Runtime, host: Host) -> Host {
    wait_until("all of Stockade's processes have ended", || {
        let left = host::processes_named(&format!("{}/", text(&runtime.root())));
        // One may have ended with its parent already.
        Cmd::new("kill")
            .arg("-KILL")
            .args(left.iter().map(|it| it.0.to_string()))
            .run();
        left.is_empty()
    });
    for id in runtime.cmd(["list", "--quiet"]).run().ok().lines() {
        stockade(runtime, "delete --force").arg(id).run();
    }
    let host = host.reboot(runtime);
    fs::remove_dir_all(runtime.root()).unwrap();
    host
}

fn assert_all_are_whole(runtime: &Runtime) {
    for name in names(runtime, "sandbox") {
        stockade(runtime, "sandbox exec")
            .args([&name, "--", "sh", "-c", CHECK])
            .run()
            .ok();
    }
    for name in names(runtime, "image")
        .iter()
        .filter(|it| !it.starts_with(['/', '-']))
    {
        stockade(runtime, "do --image")
            .args([name, "--", "sh", "-c", CHECK])
            .run()
            .ok();
    }
}

#[on(standard)]
fn a_power_cut_leaves_each_sandbox_and_image_whole_or_absent(runtime: &Runtime) {
    let mut host = Host::new(runtime, 1 << 30);
    let options = format!(
        "--disk 32m --image {}",
        text(&programs::tool("images/busybox.tar"))
    );
    let [synced, stopped, parent] =
        [(); 3].map(|()| Sandbox::create(with_own_data(runtime), runtime.new_id(), &options));
    synced.run(&format!("{FILL}; sync /work/* /work")).ok();
    stopped.run(FILL).ok();
    stopped.stop();
    parent.run(FILL).ok();
    parent.cmd("snapshot", ["first"]).run().ok();
    let fork = parent.fork(1);
    host.cut_power();
    host = reboot(runtime, host);
    // Before any other command, and with no way to start it.
    runtime.tier_policy("max_lifetime = '1ms'");
    assert_contains(&synced.cmd("get", ["sum", "-"]).run().ok(), "/work/file");
    runtime.tier_policy("");
    assert_eq!(
        (
            names(runtime, "sandbox").len(),
            names(runtime, "image").len()
        ),
        (4, 2)
    );
    assert_all_are_whole(runtime);
    drop((synced, stopped, fork));

    for (round, delay) in [5, 15, 30, 60, 100, 200].into_iter().enumerate() {
        let job = if round % 2 == 0 {
            ""
        } else {
            "tail -f /dev/null >/dev/null 2>&1 &"
        };
        parent.run(&format!("echo more >more; {job}")).ok();
        let mut commands = [
            parent.cmd("fork", [""; 0]).spawn(),
            parent.cmd("snapshot", ["later"]).spawn(),
        ];
        std::thread::sleep(Duration::from_millis(delay));
        host.cut_power();
        commands.iter_mut().for_each(|it| drop(it.wait()));
        host = reboot(runtime, host);
        assert!(names(runtime, "sandbox").contains(&parent.name));
        assert_all_are_whole(runtime);
        for fork in names(runtime, "sandbox")
            .iter()
            .filter(|it| **it != parent.name)
        {
            stockade(runtime, "sandbox delete").arg(fork).run().ok();
        }
    }
}
