//! On a kernel whose security module is AppArmor.

use crate::support::*;

fn load(profile: &str) {
    let parser = Cmd::new(programs::tool("lsm/sbin/apparmor_parser"));
    parser
        .args(["--replace", "--skip-cache", "--config-file", "/dev/null"])
        .input(profile)
        .run()
        .ok();
}

#[on(trusted, standard)]
fn a_profile_binds_the_workload_and_each_exec(runtime: &Runtime) {
    let name = host::unique_name();
    load(&format!(
        "profile {name} flags=(attach_disconnected) {{ file, capability, network, signal, unix, deny /tmp/canary r, }}"
    ));
    let bundle =
        Bundle::sh("cat /proc/self/attr/current /tmp/canary").file("/tmp/canary", "read", 0o644);
    for keys in ["", "root_user = 'contain'\negress = []"] {
        runtime.policy(&format!("[tiers.standard]\n{keys}"));
        assert_eq!(runtime.run(&bundle).ok(), "unconfined\nread");
        let bundle = bundle
            .clone()
            .set("/process/apparmorProfile", name.as_str());
        assert_eq!(
            runtime.run(&bundle).fails("Permission denied").stdout,
            format!("{name} (enforce)\n")
        );
        let container = runtime.start(&bundle.args(["sleep", "3600"]));
        container
            .exec(["cat", "/tmp/canary"])
            .fails("Permission denied");
    }
    runtime
        .run(&bundle.set("/process/apparmorProfile", "absent"))
        .fails("AppArmor profile \"absent\"");
}
