//! A volume has one writer where locks don't hold.

use super::*;
use crate::support::host::Mount;

const CAUSE: &str = "one writer where file locks don't hold";

/// A new folder that anybody can write.
fn volume(runtime: &Runtime) -> PathBuf {
    let data = folder(runtime, &host::unique_name());
    host::set_mode(&data, 0o777);
    data
}

fn writing(source: impl AsRef<Path>) -> Bundle {
    Bundle::idle().bind(source, "/data", &[])
}

fn agreeing(source: impl AsRef<Path>) -> Bundle {
    writing(source).annotate("dev.stockade.nolock", "true")
}

#[track_caller]
fn attempt(runtime: &Runtime, bundle: Bundle) -> Output {
    runtime.run(&bundle.args(["true"]))
}

/// The links in the node's registry to this runtime's containers.
fn registered(runtime: &Runtime) -> usize {
    let links = host::entries("/run/stockade-volumes".as_ref());
    links
        .iter()
        .flat_map(fs::read_link)
        .filter(|it| it.starts_with(runtime.root()))
        .count()
}

/// Takes SQLite's lock for writing, and commits its argument once it is told to.
const TRANSACTION: &str = "
import sqlite3, sys
db = sqlite3.connect('/data/db', timeout=0, isolation_level=None)
db.execute('pragma journal_mode = memory')
db.execute('create table if not exists rows(name)')
db.execute('begin immediate')
db.execute('insert into rows values (?)', sys.argv[1:])
print('locked', flush=True)
sys.stdin.read()
db.execute('commit')
print('committed')
";

#[on(runsc)]
fn no_acknowledged_commit_of_two_sqlite_writers_is_lost(runtime: &Runtime) {
    let outcome = |suffix: &str| {
        let data = volume(runtime);
        let option = format!("{}:/data{suffix}", text(&data));
        let write = |name| {
            runtime.cmd([
                "do",
                "-v",
                &option,
                "--",
                "python3",
                "-c",
                TRANSACTION,
                name,
            ])
        };
        let mut first = write("first").spawn();
        first.stdout.wait_for("locked");
        let second = write("second").input("").run();
        first.close_stdin();
        assert_eq!(first.wait().ok(), "locked\ncommitted");
        let query = "import sqlite3; print(*(it for it, in sqlite3.connect('db').execute('select * from rows')))";
        (
            second,
            Cmd::new("python3")
                .args(["-c", query])
                .in_folder(&data)
                .run()
                .ok(),
        )
    };
    let (second, rows) = outcome("");
    second
        .refused("untrusted", CAUSE)
        .fails("one sandbox")
        .fails("strategy: Recreate")
        .fails(":nolock")
        .fails("dev.stockade.nolock=true");
    assert_eq!(rows, "first");
    // This is what the refusal prevents.
    let (second, rows) = outcome(":nolock");
    assert_eq!(
        (second.ok().as_str(), rows.as_str()),
        ("locked\ncommitted", "first")
    );
}

#[on(runsc)]
fn a_volume_is_known_by_what_it_is_and_not_by_its_spelling(runtime: &Runtime) {
    let (native, data) = (Runtime::new(Target::Standard), volume(runtime));
    ["held/inner/file", "held-too/file"]
        .iter()
        .for_each(|it| host::write(data.join(it), "", 0o666));
    let first = runtime.create(&writing(data.join("held")));
    let alias = Mount::new(
        &["--bind", text(&data.join("held/inner"))],
        folder(runtime, "alias"),
    );
    std::os::unix::fs::symlink(data.join("held"), runtime.path("link")).unwrap();
    for source in [
        data.join("held"),
        data.clone(),
        data.join("held/inner"),
        data.join("held/inner/file"),
        alias.0.clone(),
        runtime.path("link"),
    ] {
        attempt(&native, writing(&source))
            .refused("standard", CAUSE)
            .fails(&first.id)
            .fails(text(&runtime.root()));
        attempt(&native, Bundle::idle().bind(source, "/data", &["ro"])).ok();
    }
    attempt(&native, writing(data.join("held-too"))).ok();
    attempt(
        &native,
        Bundle::idle().bind(data.join("held"), "/dev/shm", &[]),
    )
    .refused("standard", CAUSE);
    fs::rename(data.join("held"), data.join("moved")).unwrap();
    fs::create_dir(data.join("held")).unwrap();
    attempt(&native, writing(data.join("moved/inner"))).refused("standard", CAUSE);
    attempt(&native, writing(data.join("held"))).ok();
    assert_eq!(
        native
            .audit()
            .iter()
            .filter(|it| it["event"] == "refusal")
            .count(),
        8
    );
    native.assert_nothing_left();
}

#[on(runsc)]
fn containers_on_the_hosts_kernel_share_a_volume_with_each_other_and_not_with_a_guest(
    runtime: &Runtime,
) {
    for target in [Target::Trusted, Target::Standard] {
        let (native, data) = (Runtime::new(target), volume(runtime));
        let first = native.start(&writing(&data));
        assert_eq!(attempt(&native, writing(&data)).exits(0).stderr, "");
        attempt(runtime, writing(&data))
            .refused("untrusted", CAUSE)
            .fails(&first.id);
        first.kill("KILL").ok();
        first.wait();
        let _second = runtime.create(&writing(&data));
        assert_eq!(
            attempt(&native, writing(&data)).code == 0,
            target == Target::Trusted
        );
    }
}

#[on(runsc)]
fn a_storage_drivers_bind_of_all_volumes_is_no_writer_also_where_the_kubelets_folder_is_a_link(
    runtime: &Runtime,
) {
    let (trusted, kubelet) = (Runtime::new(Target::Trusted), folder(runtime, "kubelet"));
    let [pods, staged] =
        ["kubelet/pods", "kubelet/plugins/kubernetes.io/csi"].map(|it| folder(runtime, it));
    let volumes = [pods.join("1/volumes/data"), staged.join("volumes/data")];
    volumes
        .iter()
        .for_each(|it| fs::create_dir_all(it).unwrap());
    let moved = format!(
        "mount -t tmpfs -o mode=755 tmpfs /var/lib; ln -s {} /var/lib/kubelet",
        text(&kubelet)
    );
    for (source, volume) in [
        (&kubelet, &volumes[0]),
        (&pods, &volumes[0]),
        (&staged, &volumes[1]),
    ] {
        for (script, code) in [(moved.as_str(), 0), ("true", 1)] {
            let bundle = writing(source).args(["sh", "-c", "echo ran; cat"]);
            let mut driver = trusted
                .run_cmd(&bundle, &[])
                .after(script)
                .under(Cmd::new("unshare").arg("--mount"))
                .spawn();
            driver.stdout.wait_for("ran");
            let output = attempt(runtime, writing(volume));
            assert_eq!(
                (output.code, output.stderr.contains(CAUSE)),
                (code, code == 1),
                "{output}"
            );
            driver.close_stdin();
            driver.wait().ok();
        }
    }
}

#[on(runsc)]
fn the_word_counts_only_if_every_writer_gave_it_and_the_operator_has_the_last(runtime: &Runtime) {
    let (native, silent, agreed) = (
        Runtime::new(Target::Standard),
        volume(runtime),
        volume(runtime),
    );
    let _first = [
        runtime.create(&writing(&silent)),
        runtime.create(&agreeing(&agreed)),
    ];
    attempt(&native, agreeing(&silent)).refused("standard", CAUSE);
    attempt(&native, writing(&agreed)).refused("standard", CAUSE);
    attempt(
        &native,
        writing(&agreed).annotate("dev.stockade.nolock", "false"),
    )
    .refused("standard", CAUSE);
    assert_eq!(attempt(&native, agreeing(&agreed)).exits(0).stderr, "");
    let with = |a: &str, b: &str| {
        native
            .cmd([
                "do",
                "-v",
                &format!("{}:{a}", text(&agreed)),
                "-v",
                &format!("{}:{b}", text(&agreed)),
                "true",
            ])
            .run()
    };
    with("/a:nolock", "/b:rw,nolock").ok();
    with("/a:nolock", "/b").refused("standard", CAUSE);

    attempt(
        native.tier_policy("lockless_volumes = 'refuse'"),
        agreeing(&agreed),
    )
    .refused("standard", "lockless_volumes");
    attempt(
        native.tier_policy("lockless_volumes = 'allow'"),
        writing(&silent),
    )
    .ok();
    assert_contains(
        &native
            .audit()
            .iter()
            .rfind(|it| it["event"] == "create")
            .unwrap()["relaxations"]
            .to_string(),
        "lockless_volumes",
    );
    let kept = volume(runtime);
    let _strict = runtime
        .tier_policy("lockless_volumes = 'refuse'")
        .create(&agreeing(&kept));
    attempt(&native, agreeing(&kept)).refused("standard", "The other was started with");
}

#[on(runsc)]
fn a_container_in_another_kubernetes_namespace_is_not_named(runtime: &Runtime) {
    let data = volume(runtime);
    let pod = |namespace, name| {
        writing(&data)
            .annotate("io.kubernetes.cri.sandbox-namespace", namespace)
            .annotate("io.kubernetes.cri.sandbox-name", name)
    };
    let first = runtime.create(&pod("payroll", "ledger"));
    attempt(runtime, pod("payroll", "second"))
        .refused("untrusted", "payroll/ledger")
        .fails(&first.id);
    let stranger = attempt(runtime, pod("agents", "second"));
    stranger.refused("untrusted", "another Kubernetes namespace");
    assert!(
        ["payroll", "ledger", &first.id]
            .iter()
            .all(|it| !stranger.stderr.contains(it)),
        "{stranger}"
    );
}

#[on(runsc)]
fn a_workspace_is_exempt_and_a_volume_in_its_place_is_not(runtime: &Runtime) {
    let data = volume(runtime);
    let with = |option: &str, suffix: &str| {
        runtime
            .cmd(["do", option, &format!("{}{suffix}", text(&data)), "true"])
            .run()
    };
    let _first = runtime.sandbox(&format!("--workspace {}", text(&data)));
    let _second = runtime.create(
        &Bundle::idle()
            .bind(&data, "/work", &[])
            .annotate("dev.stockade.workspace", "/work"),
    );
    assert_eq!(with("--workspace", "").exits(0).stderr, "");
    with("-v", ":/work").refused("untrusted", CAUSE);
}

#[on(runsc)]
fn of_starts_at_once_in_several_state_folders_one_gets_the_volume(runtime: &Runtime) {
    let (data, runtimes) = (
        volume(runtime),
        [(); 4].map(|()| Runtime::new(Target::Runsc)),
    );
    let bundles = [(); 4].map(|()| writing(&data).args(["sh", "-c", "echo ran; cat"]));
    let mut runs = Vec::from_iter(
        runtimes
            .iter()
            .zip(&bundles)
            .map(|(it, bundle)| it.run_cmd(bundle, &[]).spawn()),
    );
    wait_until("each runs or has ended", || {
        runs.iter_mut()
            .all(|it| it.has_ended() || it.stdout.text().contains("ran"))
    });
    runs.iter_mut().for_each(Running::close_stdin);
    let (ran, refused): (Vec<_>, Vec<_>) = runs
        .iter_mut()
        .map(Running::wait)
        .partition(|it| it.code == 0);
    assert_eq!(ran.len(), 1);
    refused
        .iter()
        .for_each(|it| _ = it.refused("untrusted", CAUSE));
    for runtime in runtimes {
        runtime.assert_nothing_left();
        assert_eq!(registered(&runtime), 0);
    }
}

#[on(runsc)]
fn a_start_that_was_killed_holds_no_volume(runtime: &Runtime) {
    let (data, id) = (volume(runtime), runtime.new_id());
    let hanging = writing(&data);
    let (mark, go) = (hanging.path("began"), hanging.path("go"));
    let hanging = hanging.hook(
        "prestart",
        &format!(
            "touch {}; until [ -e {} ]; do sleep 0.05; done",
            text(&mark),
            text(&go)
        ),
    );
    let mut create = runtime
        .cmd(["create", "--bundle", text(hanging.write(&id)), &id])
        .spawn();
    wait_until("its hook runs", || mark.exists());
    attempt(runtime, writing(&data)).refused("untrusted", CAUSE);
    create.signal(host::Signal::SIGKILL);
    host::write(go, "", 0o644);
    create.wait();
    wait_until("the volume is free", || {
        attempt(runtime, writing(&data)).code == 0
    });
    runtime.cmd(["delete", "--force", &id]).run().ok();
    assert_eq!(registered(runtime), 0);
}

#[test]
fn an_ordinary_users_guests_have_one_writer_too() {
    require!(!host::has_cgroup_v2(), "the user's cgroups are made on v1");
    let (user, runtime) = (user::User::with_cgroups(), Runtime::new(Target::Runsc));
    let option = format!("{}:/data", text(&volume(&runtime)));
    let with = |state: &str, tier| {
        user.cmd([
            "--root",
            text(&user.home.join(state)),
            "--tier",
            tier,
            "do",
            "-v",
            &option,
            "--",
        ])
    };
    let mut first = with("one", "untrusted")
        .args(["sh", "-c", "echo ran; cat"])
        .spawn();
    first.stdout.wait_for("ran");
    with("other", "standard")
        .arg("true")
        .run()
        .refused("standard", CAUSE);
    first.close_stdin();
    first.wait().ok();
    with("other", "standard").arg("true").run().ok();
}
