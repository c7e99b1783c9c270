//! `setup` among the files that a node already has.

use crate::support::*;

fn written(runtime: &Runtime, engine: &str, file: &str) -> toml::Table {
    runtime
        .cmd(["setup", engine, "--write", "--config"])
        .arg(runtime.path(file))
        .run()
        .ok();
    host::read(runtime.path(file)).parse().unwrap()
}

#[on(standard)]
fn containerds_handlers_take_the_driver_from_a_drop_in_and_can_be_one(runtime: &Runtime) {
    const CRI: &str = "io.containerd.cri.v1.runtime";
    host::write(
        runtime.path("etc/config.toml"),
        "version = 4\nimports = ['conf.d/*.toml']\n",
        0o644,
    );
    let driver = format!(
        "version = 3\n[plugins.{CRI:?}.containerd.runtimes.runc.options]\nSystemdCgroup = true"
    );
    host::write(runtime.path("etc/conf.d/10-driver.toml"), driver, 0o644);
    for file in ["etc/config.toml", "etc/conf.d/stockade.toml"] {
        let file = written(runtime, "containerd", file);
        assert_eq!(file["version"], 4.into());
        let handler = &file["plugins"][CRI]["containerd"]["runtimes"]["stockade-untrusted"];
        assert_eq!(handler["options"]["SystemdCgroup"], true.into());
    }
}

#[on(standard)]
fn crio_gets_handlers_with_the_nodes_conmon_and_no_backup_that_it_would_read(runtime: &Runtime) {
    const FILE: &str = "crio/crio.conf.d/90-stockade.conf";
    let own =
        "[crio.runtime]\ndefault_runtime = 'runc'\nruntimes.runc.monitor_path = '/opt/conmon'";
    host::write(runtime.path("crio/crio.conf.d/10-crio.conf"), own, 0o644);
    host::write(
        runtime.path(FILE),
        "[crio.runtime]\ndrop_infra_ctr = true # ours\n",
        0o644,
    );
    let file = written(runtime, "crio", FILE);
    let handler = &file["crio"]["runtime"]["runtimes"]["stockade-standard"];
    assert_eq!(handler["monitor_path"], "/opt/conmon".into());
    assert!(
        handler["runtime_path"]
            .as_str()
            .unwrap()
            .ends_with("/stockade-standard")
    );
    assert_contains(
        &host::read(runtime.path(FILE)),
        "drop_infra_ctr = false # ours",
    );
    assert_eq!(written(runtime, "crio", FILE), file);
    assert_eq!(host::entries(&runtime.path("crio/crio.conf.d")).len(), 2);
    assert_contains(
        &host::read(runtime.path("crio/90-stockade.conf.bak")),
        "= true",
    );
}
