//! `do --workspace`.

use std::os::unix::fs::MetadataExt;

use super::*;

const JOB: &str = "git status --short && mkdir build && cc -o build/main main.c && git add main.c \
    && git -c user.name=test -c user.email=test@example.com commit -qm first && git log --format=%s";

fn project(owner: u32) -> PathBuf {
    let work = folder(owner, 0o700);
    let script =
        format!("git init -q && echo 'int main() {{}}' >main.c && chown -R {owner}:{owner} .");
    Cmd::new("sh")
        .args(["-c", &script])
        .in_folder(&work)
        .run()
        .ok();
    work
}

#[track_caller]
fn does_the_job(stockade: Cmd, owner: u32) {
    let work = project(owner);
    let before = work.join("main.c").metadata().unwrap();
    assert_eq!(
        stockade
            .args(["--workspace", ".", "--", "sh", "-c", JOB])
            .in_folder(&work)
            .run()
            .ok(),
        "?? main.c\nfirst"
    );
    let id = owner.to_string();
    assert_eq!(
        Cmd::new("find")
            .arg(&work)
            .args(["!", "(", "-uid", &id, "-gid", &id, ")"])
            .run()
            .ok(),
        ""
    );
    let after = work.join("main.c").metadata().unwrap();
    assert!(
        work.join("build/main").exists()
            && (before.ctime(), before.ctime_nsec()) == (after.ctime(), after.ctime_nsec())
    );
}

#[on(trusted, standard, runsc, microvm)]
fn git_and_a_build_work_and_all_that_is_new_is_the_owners(runtime: &Runtime) {
    does_the_job(runtime.cmd(["do"]), 1234);
}

#[on(standard, runsc, microvm)]
fn the_same_holds_for_a_contained_root_in_roots_folder(runtime: &Runtime) {
    does_the_job(runtime.tier_policy(CONTAIN).cmd(["do"]), 0);
}

#[on(standard, runsc)]
fn with_private_ids_it_has_the_owners_files_and_no_others(runtime: &Runtime) {
    does_the_job(runtime.tier_policy("private_ids = true").cmd(["do"]), 1234);
    let work = folder(1234, 0o700);
    [("own", 1234), ("roots", 0), ("users", 65532)]
        .into_iter()
        .for_each(|(name, owner)| file(work.join(name), owner, 0o600));
    for keys in ["", "private_ids = true", CONTAIN] {
        let command =
            runtime
                .tier_policy(keys)
                .cmd(["do", "--workspace", &format!("{}:ro", work.display())]);
        assert_eq!(
            command
                .args(["--", "sh", "-c", "grep -l canary *; touch own"])
                .run()
                .fails("Read-only")
                .stdout,
            "own\n"
        );
    }
}

#[on(standard)]
fn a_workspace_that_cannot_be_one_is_named(runtime: &Runtime) {
    let with = |words: &[&str]| {
        runtime
            .cmd(["do", "--workspace"])
            .args(words)
            .args(["--", "true"])
            .run()
    };
    with(&["/missing"]).exits(125).fails("no such file");
    with(&["/bin/sh"]).exits(125).fails("not a folder");
    with(&["/tmp:/src"]).exits(125).fails("always at /work");
    with(&["/tmp", "-w", "/work/missing"])
        .exits(125)
        .fails("Make it first");
    with(&["/etc"]).refused("standard", "the host's /etc");
    with(&["/tmp", "-v", "/usr:/work"])
        .exits(125)
        .fails("so is a volume");
}

#[test]
fn an_ordinary_user_has_their_own_folders_as_workspaces() {
    require!(!host::has_cgroup_v2(), "the user's cgroups are made on v1");
    let user = user::User::with_cgroups();
    does_the_job(user.cmd(["do"]), user.id);
    user.cmd(["do", "--workspace"])
        .arg(folder(0, 0o777))
        .args(["--", "true"])
        .run()
        .fails("belongs to uid 0");
}
