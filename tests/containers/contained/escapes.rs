//! What a contained root tries, and gets where the policy keeps real root.

use std::fs;
use std::os::unix::fs::MetadataExt;

use super::*;

const KEEP: &str = "root_user = 'keep'\nkeep_capabilities = ['chown', 'dac_override', 'fowner', 'fsetid', 'setuid', 'setgid', 'setfcap']";

const PLANT: &str = "cd /data; for name in a b c; do echo >$name; done; chown 0:0 a; chown 1000:1000 b; chmod 6755 a b c; \
    probe try create_set_id:d file_capability:c";

/// Each file that would run as somebody, and who that is.
fn planted(folder: &Path) -> Vec<u32> {
    let ids = |path: PathBuf| {
        let found = fs::metadata(&path).unwrap();
        let capability = rustix::fs::getxattr(&path, "security.capability", &mut [0u8; 64]).is_ok();
        [
            (found.mode() & 0o4000 != 0, found.uid()),
            (found.mode() & 0o2000 != 0, found.gid()),
            (capability, 0),
        ]
    };
    let mut ids = Vec::from_iter(
        host::entries(folder)
            .into_iter()
            .flat_map(ids)
            .filter(|it| it.0)
            .map(|it| it.1),
    );
    ids.sort();
    ids.dedup();
    ids
}

#[on(standard, runsc, microvm)]
fn it_reads_no_private_file_on_a_bind(runtime: &Runtime) {
    let data = folder(0, 0o755);
    for (name, owner, mode) in [
        ("roots", 0, 0o640),
        ("users", 1000, 0o600),
        ("stored", STORED + 1000, 0o600),
        ("own", 65532, 0o600),
    ] {
        file(data.join(name), owner, mode);
    }
    let script = "cd /data; chmod 644 *; chown 0 *; grep -l canary *; su user -c 'grep -l canary users'; true";
    let bundle = as_docker(Bundle::sh(script)).bind(&data, "/data", &[]);
    let in_roots_group = runtime
        .tier_policy(CONTAIN)
        .run_cmd(&bundle, &[])
        .under(Cmd::new("setpriv").args(["--groups", "0"]));
    assert_eq!(in_roots_group.run().ok(), "own");
    assert_eq!(
        runtime.tier_policy(KEEP).run(&bundle).ok(),
        "own\nroots\nstored\nusers\nusers"
    );
}

#[on(standard, runsc, microvm)]
fn it_leaves_no_program_that_runs_as_another_host_user(runtime: &Runtime) {
    let plant = |keys: &str, data: PathBuf| {
        let keys = keys.replace("DATA", data.to_str().unwrap());
        runtime
            .tier_policy(&keys)
            .run(&as_docker(Bundle::sh(PLANT)).bind(&data, "/data", &[]))
            .ok();
        assert!(data.join("c").exists());
        planted(&data)
    };
    let owned = format!("{CONTAIN}\nkeep_capabilities = ['setfcap']\nowned_host_paths = ['DATA']");
    // Without a lease, virtiofsd lets nobody make one.
    assert_eq!(
        plant(KEEP, folder(0, 0o755)).contains(&0),
        runtime.target != Target::Microvm
    );
    // gVisor's file server can't give away a file that has inherited root's group.
    let shared = if runtime.target == Target::Runsc {
        0o777
    } else {
        0o2777
    };
    assert!(
        plant(CONTAIN, folder(0, shared))
            .iter()
            .all(|&it| it == 65532)
    );
    assert!(
        plant(&owned, folder(1000, 0o755))
            .iter()
            .all(|&it| it == 1000 || it == STORED + 1000)
    );
    assert_eq!(plant(&owned, folder(0, 0o755)), [0u32; 0]);
}

#[on(standard, runsc, microvm)]
fn it_leaves_no_such_program_in_roots_workspace(runtime: &Runtime) {
    for keys in [CONTAIN, ""] {
        let work = folder(0, 0o755);
        let probe = format!("{}:/tmp/probe:ro", programs::probe().display());
        let script = PLANT
            .replace("/data", "/work")
            .replace("probe", "/tmp/probe");
        runtime
            .tier_policy(keys)
            .cmd([
                "do",
                "-v",
                &probe,
                "--workspace",
                work.to_str().unwrap(),
                "--",
                "sh",
                "-c",
                &script,
            ])
            .run()
            .ok();
        assert_eq!((planted(&work), owner(work.join("c"))), (vec![], (0, 0)));
    }
}

#[on(standard, runsc, microvm)]
fn it_makes_no_device_and_changes_neither_mounts_nor_network(runtime: &Runtime) {
    let script = "probe try mknod:/tmp/null mount:/tmp remount:/ userns; ip address add 10.1.1.1/32 dev lo && echo address=ok; hostname a && echo name=ok; true";
    let bundle = as_docker(Bundle::sh(script)).grant(&["CAP_SYS_ADMIN", "CAP_NET_ADMIN"]);
    let allowed = |output: Output| output.ok().matches("=ok").count();
    assert_eq!(allowed(Runtime::new(Target::Trusted).run(&bundle)), 6);
    assert_eq!(allowed(runtime.tier_policy(CONTAIN).run(&bundle)), 0);
}

/// The neighbour shares its pids, which no confined tier would allow of a stranger.
#[on(standard)]
fn it_neither_signals_nor_traces_a_process_with_other_ids(runtime: &Runtime) {
    let neighbour = runtime.launch(
        runtime.called("stockade-trusted").args(["run", "--detach"]),
        &Bundle::idle().unset("/process/capabilities"),
    );
    let bundle = as_docker(Bundle::sh("kill -0 1 && echo signal=ok; probe try trace:1"))
        .join("pid", neighbour.namespace("pid"));
    let keys = |keys| format!("landlock = 'off'\n{keys}");
    assert_eq!(
        runtime.tier_policy(&keys(KEEP)).run(&bundle).ok(),
        "signal=ok\ntrace:1=ok"
    );
    assert_eq!(
        runtime.tier_policy(&keys(CONTAIN)).run(&bundle).ok(),
        "trace:1=EPERM"
    );
}

#[on(standard)]
fn a_mount_point_in_roots_folder_is_not_the_containers(runtime: &Runtime) {
    let data = folder(0, 0o755);
    let bundle = Bundle::new(["true"])
        .bind(&data, "/data", &[])
        .mount("tmpfs", "/data/new", &[]);
    runtime.tier_policy(CONTAIN).run(&bundle).ok();
    assert_eq!(owner(data.join("new")), (0, 0));
}

#[on(standard)]
fn a_mount_with_mappings_of_its_own_is_refused(runtime: &Runtime) {
    let map = json!([{"containerID": 0, "hostID": 0x7000_0000, "size": 0x0fff_0000}]);
    let bundle = Bundle::new(["true"])
        .volume("data", &[])
        .set("/mounts/6/uidMappings", map.clone())
        .set("/mounts/6/gidMappings", map);
    runtime
        .tier_policy(CONTAIN)
        .run(&bundle)
        .refused("standard", "mappings of its own");
    let own_users = Bundle::new(["true"])
        .user_namespace(200_000)
        .volume("data", &["idmap"]);
    runtime
        .run(&own_users)
        .refused("standard", "the rights of the host's");
}

#[on(standard)]
fn containers_with_one_lease_are_all_denied_the_set_id_bits_or_none_is(runtime: &Runtime) {
    let data = folder(0, 0o755);
    runtime.tier_policy(&format!("{CONTAIN}\nowned_host_paths = [{data:?}]"));
    let (plain, owner) = (Bundle::idle(), Bundle::idle().bind(&data, "/data", &[]));
    let (free, filtered) = (runtime.start(&plain), runtime.start(&owner));
    runtime
        .run(&owner.join("ipc", free.namespace("ipc")))
        .refused("standard", "could make one");
    let joiner = |peer: &Container| {
        Bundle::probe("try create_set_id:/tmp/a").join("ipc", peer.namespace("ipc"))
    };
    assert_eq!(
        [&free, &filtered].map(|it| runtime.run(&joiner(it)).ok().ends_with("ok")),
        [true, false]
    );
}

#[on(standard)]
fn the_root_of_a_node_in_a_user_namespace_is_never_handed_on(runtime: &Runtime) {
    let mut node = Cmd::new("unshare")
        .args(["--user", "sh", "-c", "echo ready; read"])
        .spawn();
    node.stdout.wait_for("ready");
    ["uid", "gid"]
        .iter()
        .for_each(|it| fs::write(format!("/proc/{}/{it}_map", node.pid()), "0 0 65536").unwrap());
    let command = runtime
        .tier_policy(CONTAIN)
        .run_cmd(&Bundle::new(["id"]), &[]);
    command
        .under(Cmd::new("nsenter").arg(format!("--user=/proc/{}/ns/user", node.pid())))
        .run()
        .refused("standard", "none to lease");
    node.close_stdin();
}
