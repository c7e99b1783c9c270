//! The last release's containers are in no registry of writers, and count all the same.

use super::*;

#[on(standard, runsc)]
fn a_running_container_keeps_its_volume_and_shares_its_workspace(runtime: &Runtime) {
    let first = service().volume("data", &[]);
    let (data, project) = (first.path("data"), first.path("project"));
    fs::create_dir(&project).unwrap();
    let container = serve(install_last_release(runtime), &first);
    let _sandbox = runtime.sandbox(&format!("--workspace {}", project.display()));

    upgrade(runtime);
    let (tier, name) = match runtime.target {
        Target::Runsc => ("standard", "stockade-standard"),
        _ => ("untrusted", "stockade-untrusted"),
    };
    let write = |folder: &Path| {
        runtime
            .called(name)
            .args(["do", "-v", &format!("{}:/data", folder.display()), "true"])
            .run()
    };
    write(&data)
        .refused(tier, "one writer")
        .fails(&container.id);
    write(&project).ok();
    drop(container);
    write(&data).ok();
}
