//! Pools of booted sandboxes.

use super::*;

/// It is drained on drop.
struct Pool<'a> {
    runtime: &'a Runtime,
    name: String,
}

impl<'a> Pool<'a> {
    fn fill(runtime: &'a Runtime, stockade: Cmd, options: &str) -> Self {
        let name = runtime.new_id();
        stockade
            .args(["pool", "fill", &name])
            .args(options.split(' '))
            .run()
            .ok();
        Self { runtime, name }
    }

    fn members(&self) -> Vec<String> {
        Vec::from_iter(
            self.runtime
                .cmd(["list", "--quiet"])
                .run()
                .ok()
                .lines()
                .map(Into::into),
        )
    }

    fn wait_for(&self, ready: u32) {
        wait_until("the pool is full", || {
            listed(self.runtime.stockade(), "pool")[0]["ready"] == ready
        });
    }

    /// Returns the output, and the id of the sandbox that it ran in.
    fn run(&self, options: &str, script: &str) -> (Output, String) {
        let start = self
            .runtime
            .called("stockade")
            .args(["do", "--from-pool", &self.name]);
        let (output, result) = with_result(
            start.args(options.split_whitespace()),
            &["sh", "-c", script],
        );
        (
            output,
            result["sandbox"].as_str().unwrap_or_default().into(),
        )
    }
}

impl Drop for Pool<'_> {
    fn drop(&mut self) {
        self.runtime.cmd(["pool", "drain", &self.name]).run();
        poll(|| host::entries(&self.runtime.root()).is_empty().then_some(()));
    }
}

#[on(standard, runsc, microvm)]
fn a_member_is_used_once_and_replaced(runtime: &Runtime) {
    let pool = Pool::fill(runtime, runtime.stockade(), "--size 1 -e FILLED=1");
    let members = pool.members();
    runtime
        .cmd(["sandbox", "exec", &members[0], "--", "true"])
        .run()
        .fails("waits in the pool");
    let (output, id) = pool.run("-e CLAIMED=2", "echo $FILLED $CLAIMED; touch /tmp/trace");
    assert_eq!((&*output.ok(), [id]), ("1 2", [members[0].clone()]));

    pool.wait_for(1);
    let sandbox = runtime.sandbox(&format!("--from-pool {}", pool.name));
    assert_eq!(sandbox.sh("ls /tmp; echo $CLAIMED").ok(), "");
    let row = &listed(runtime.stockade(), "sandbox")[0];
    assert!(row["name"] == sandbox.name && row["id"].as_str().unwrap().starts_with(&pool.name));
    runtime.cmd(["verify", &sandbox.name]).run().ok();
    assert!(
        runtime
            .audit()
            .iter()
            .any(|it| it["event"] == "claim" && it["name"] == sandbox.name)
    );
}

#[on(runsc, microvm)]
fn a_claim_that_no_member_can_serve_gets_a_guest_that_is_booted_already(runtime: &Runtime) {
    let internet = Internet::new();
    internet.policy(runtime, "");
    let on_node = |command| internet.network.inside(command);
    let pool = Pool::fill(
        runtime,
        on_node(runtime.stockade()),
        "--size 1 --allow example.com,other.test",
    );
    let (spares, work, data) = (
        runtime.spares(),
        folder(runtime, "work"),
        folder(runtime, "data"),
    );
    host::write(work.join("task"), "work\n", 0o644);
    host::write(data.join("input"), "data\n", 0o644);
    let options = format!(
        "--from-pool {} --workspace {} -v {}:/data:ro --allow example.com --secret KEY@example.com --publish 80",
        pool.name,
        text(&work),
        text(&data),
    );
    let claim = on_node(runtime.stockade().env("KEY", "the-value-of-the-key"));
    let sandbox = Sandbox::create(claim, runtime.new_id(), &options);
    let taken = fs::read_link(runtime.root().join(&sandbox.name).join("spare"));
    assert_eq!([taken.unwrap()], *spares);
    assert_eq!(sandbox.sh("cat task /data/input").ok(), "work\ndata");
    sandbox
        .sh("[[ $KEY && $KEY != *value* ]] && curl -sf example.com")
        .ok();
    assert_ne!(sandbox.sh("curl -sf other.test").code, 0);
    wait_until("it is replaced", || runtime.spares().len() == 2);
}

#[on(standard)]
fn claims_at_once_never_share_a_member_and_an_empty_pool_starts_cold(runtime: &Runtime) {
    let pool = Pool::fill(runtime, runtime.stockade(), "--size 2");
    let claim = runtime.cmd([
        "do",
        "--from-pool",
        &pool.name,
        "--",
        "sh",
        "-c",
        "mkdir /tmp/mine && sleep 1",
    ]);
    race(vec![claim; 8]).iter().for_each(|it| drop(it.ok()));
    pool.wait_for(2);
}

#[on(standard)]
fn a_member_of_an_earlier_policy_is_thrown_away(runtime: &Runtime) {
    let pool = Pool::fill(runtime, runtime.stockade(), "--size 1");
    let before = pool.members();
    runtime.tier_policy("read_only_root = true");
    let (output, id) = pool.run("", "grep ' / ' /proc/mounts");
    assert!(output.ok().contains(" ro,") && !before.contains(&id));
    wait_until("it is gone", || !pool.members().contains(&before[0]));
}

#[on(standard)]
fn a_claim_is_refused_if_the_member_is_weaker(runtime: &Runtime) {
    let pool = Pool::fill(runtime, runtime.stockade(), "--size 1");
    pool.run("--tier untrusted", "true")
        .0
        .refused("standard", "untrusted");
    pool.run("--allow example.com", "true")
        .0
        .refused("standard", "example.com");
    runtime
        .cmd([
            "do",
            "--from-pool",
            &pool.name,
            "--memory",
            "1g",
            "--",
            "true",
        ])
        .run()
        .fails("--memory");
    runtime
        .cmd([
            "pool",
            "fill",
            "other",
            "--size",
            "1",
            "--workspace",
            "/tmp",
        ])
        .run()
        .fails("workspace");
    runtime
        .cmd(["pool", "fill", "other", "--size", "1", "-v", "/:/host"])
        .run()
        .fails("refused");
    runtime
        .called("stockade")
        .args([
            "pool", "fill", &pool.name, "--size", "1", "--tier", "trusted",
        ])
        .run()
        .fails("weaker");
    assert_eq!(listed(runtime.stockade(), "pool").len(), 1);
    pool.run("--tier standard", "true").0.ok();
}

#[on(standard)]
fn a_claim_that_names_no_tier_is_held_to_the_default(runtime: &Runtime) {
    let pool = Pool::fill(
        runtime,
        runtime.called("stockade").args(["--tier", "trusted"]),
        "--size 1",
    );
    pool.run("", "true").0.refused("trusted", "standard");
    pool.run("--tier trusted", "true").0.ok();
}

#[on(standard)]
fn a_member_cannot_choose_what_the_next_one_mounts(runtime: &Runtime) {
    let (shared, outside) = (folder(runtime, "shared"), folder(runtime, "outside/data"));
    host::write(outside.join("canary"), "", 0o644);
    folder(runtime, "shared/sub/data");
    host::set_mode(&shared, 0o777);
    let pool = Pool::fill(
        runtime,
        runtime.stockade(),
        &format!(
            "--size 0 -v {0}:/shared -v {0}/sub/data:/data:ro",
            text(&shared)
        ),
    );
    pool.run(
        "",
        &format!("cd /shared; mv sub old; ln -s {}/.. sub", text(&outside)),
    )
    .0
    .ok();
    pool.run("", "ls /data")
        .0
        .exits(125)
        .fails("has become a link");
}

#[on(standard)]
fn a_claim_can_add_a_workspace_and_narrow_the_list(runtime: &Runtime) {
    let (internet, workspace) = (Internet::new(), folder(runtime, "workspace"));
    internet.policy(runtime, "");
    let inside = || internet.network.inside(runtime.stockade());
    let pool = Pool::fill(
        runtime,
        inside(),
        "--size 1 --allow api.example.com,packages.example.com",
    );
    let claim = |options: &[&str], host: &str| {
        inside()
            .args(["do", "--from-pool", &pool.name])
            .args(options)
            .args(["--", "curl", "-sS", "-o", "page", host])
            .run()
    };
    claim(&[], "packages.example.com").ok();
    claim(&["--allow", "api.example.com"], "packages.example.com").fails("curl");
    claim(
        &[
            "--allow",
            "api.example.com",
            "--workspace",
            text(&workspace),
        ],
        "api.example.com",
    )
    .ok();
    assert!(workspace.join("page").exists());
}

#[on(standard)]
fn a_replacement_has_a_disk_as_the_first_member_had(runtime: &Runtime) {
    runtime
        .cmd(["pool", "fill", "warm", "--size", "1"])
        .run()
        .ok();
    for _ in 0..2 {
        let _claimed = runtime.sandbox("--from-pool warm");
        let root = &listed(runtime.stockade(), "sandbox")[0]["root"];
        assert_contains(&root.to_string(), "on a disk");
        wait_until("the pool is full again", || {
            listed(runtime.stockade(), "pool")[0]["ready"] == 1
        });
    }
    runtime.cmd(["pool", "drain", "warm"]).run().ok();
}

#[on(standard)]
fn a_member_is_not_tied_to_a_claim_that_failed(runtime: &Runtime) {
    runtime
        .cmd(["pool", "fill", "warm", "--size", "1"])
        .run()
        .ok();
    let taken = runtime.start(&Bundle::idle());
    let claim = runtime.cmd([
        "sandbox",
        "create",
        &taken.id,
        "--from-pool",
        "warm",
        "--die-with-parent",
    ]);
    let mut maker = claim
        .under(Cmd::new("sh").args(["-c", "\"$@\"; echo tried; read end", "sh"]))
        .spawn();
    maker.stdout.wait_for("tried");
    let mine = runtime.sandbox("--from-pool warm");
    maker.close_stdin();
    assert_contains(&maker.wait().stderr, "already");
    mine.sh("true").ok();
    runtime.cmd(["pool", "drain", "warm"]).run().ok();
}
