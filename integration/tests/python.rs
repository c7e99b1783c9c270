//! The Python SDK, its example, and the frameworks' own checks of it.

#[path = "../../tests/support/mod.rs"]
mod support;

use std::fs;
use std::os::unix::fs::chown;
use std::path::PathBuf;

use support::user::User;
use support::*;

/// A copy of the SDK and of the example that any user can read, laid out as if pip had installed it.
fn installed(runtime: &Runtime) -> PathBuf {
    let (folder, source) = (runtime.path("python"), programs::repository());
    let install = Cmd::new(programs::tool("python/bin/pip")).args([
        "install",
        "-q",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "--target",
    ]);
    install
        .arg(&folder)
        .arg(source.join("integration/python"))
        .run()
        .ok();
    fs::copy(
        source.join("examples/agent-task/task.py"),
        folder.join("task.py"),
    )
    .unwrap();
    folder
}

/// It may take longer than any one wait.
#[track_caller]
fn finish(command: Cmd) -> String {
    let mut running = command.env("PYTHONDONTWRITEBYTECODE", "1").spawn();
    running.close_stdin();
    (0..8).find_map(|_| poll(|| running.has_ended().then_some(())));
    running.wait().ok()
}

#[track_caller]
fn pytest(runtime: &Runtime, file: &str) {
    let pytest = Cmd::new(programs::tool("python/bin/python")).args([
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        "-rs",
    ]);
    let pytest = pytest.arg(
        programs::repository()
            .join("integration/python/tests")
            .join(file),
    );
    let output = finish(
        pytest
            .arg("--basetemp")
            .arg(runtime.path("pytest"))
            .env("HOME", runtime.path("home"))
            .env("BUSYBOX", programs::tool("images/busybox.tar"))
            .env("PYTHONPATH", installed(runtime))
            .env("STOCKADE", runtime.stockade().line()),
    );
    assert!(!output.contains("skipped"), "{output}");
    wait_until("the state folder is empty", || {
        host::entries(&runtime.root()).is_empty()
    });
}

/// The example, with Debian's own Python and no package but the SDK.
fn story(runtime: &Runtime, user: Option<&User>) {
    let (internet, workspace, python) = (
        Internet::new(),
        runtime.path("workspace"),
        installed(runtime),
    );
    Cmd::new(programs::repository().join("tests/internet/publish"))
        .arg(&internet.folder)
        .run()
        .ok();
    let (owner, mut stockade) = (user.map_or(4000, |it| it.id), runtime.stockade());
    fs::create_dir(&workspace).unwrap();
    chown(&workspace, Some(owner), Some(owner)).unwrap();
    let resolver = "[gateway]\nresolvers = ['203.0.113.53']";
    runtime.policy(resolver);
    if user.is_some() {
        host::set_mode("/dev/net/tun", 0o666);
        host::write(runtime.path("policy.toml"), resolver, 0o644);
        stockade = Cmd::new(programs::stockade())
            .args(["--tier", runtime.target.tier(), "--policy"])
            .arg(runtime.path("policy.toml"));
    }

    let authority = format!("{}:/ca.pem:ro", internet.folder.join("ca.pem").display());
    // A trusted sandbox can have no list, so it has no network.
    let index = if runtime.target.is_confined() {
        "--allow packages.example.com --index https://packages.example.com/simple".into()
    } else {
        let link = "<a href='greeting-1.0-py3-none-any.whl'>greeting</a>";
        host::write(
            internet.folder.join("www/simple/greeting/index.html"),
            link,
            0o644,
        );
        format!(
            "-v {}/www:/www:ro --index file:///www/simple",
            internet.folder.display()
        )
    };
    let options = "--idle 5 --package greeting -e PIP_CERT=/ca.pem -e PIP_BREAK_SYSTEM_PACKAGES=1 -e PIP_DISABLE_PIP_VERSION_CHECK=1";
    let task = Cmd::new("/usr/bin/python3")
        .arg(python.join("task.py"))
        .args(options.split(' ').chain(index.split(' ')))
        .args(["-v", &authority, "--image"]);
    let task = task
        .arg(programs::tool("images/debian.tar"))
        .env("STOCKADE", stockade.line())
        .env("PYTHONPATH", &python)
        .in_folder(&workspace);
    let page = "hello from the server";
    assert_eq!(
        finish(
            internet
                .network
                .inside(user.map_or(task.clone(), |it| it.does(task)))
        ),
        format!(
            "installed: greeting\nserved: {page}\na slow command: timeout\nfetched: {page}\nfrom another process: {page}\nreclaimed"
        )
    );
    assert_eq!(host::read(workspace.join("report.txt")).trim(), page);
    let state = user.map_or(runtime.root(), User::state_root);
    wait_until("the state folder is empty", || {
        host::entries(&state).is_empty()
    });
}

#[on(trusted, standard, runsc, microvm)]
fn an_agents_task_as_root(runtime: &Runtime) {
    story(runtime, None);
}

#[on(trusted, standard, runsc)]
fn an_agents_task_as_an_ordinary_user(runtime: &Runtime) {
    let user = User::with_cgroups();
    story(runtime, Some(&user));
    user.assert_nothing_left();
}

#[on(standard, runsc)]
fn the_sdk(runtime: &Runtime) {
    pytest(runtime, "test_sdk.py");
}

#[on(standard, runsc, microvm)]
fn the_sdks_jobs_shells_and_terminals(runtime: &Runtime) {
    pytest(runtime, "test_jobs.py");
}

#[on(standard, runsc)]
fn the_sdks_stops_snapshots_and_forks(runtime: &Runtime) {
    pytest(runtime, "test_state.py");
}

#[on(standard)]
fn the_sdk_gives_a_stopped_sandbox_and_a_fork_their_secrets_again(runtime: &Runtime) {
    let internet = Internet::new();
    internet.policy(runtime, "");
    let script = r#"
import os
from stockade import Sandbox, Secret
secret = Secret("API_KEY", "the-key-of-the-rigs-api", ["api.example.com"])
ask = 'curl -sS -H "X-Api-Key: $API_KEY" https://api.example.com/api/whoami'
with Sandbox(allow=["api.example.com"], secrets=[secret]) as box, box.fork()[0] as fork:
    for each in (box, fork, Sandbox.connect(box.name)):
        each.stop()
        if each not in (box, fork):
            os.environ["API_KEY"] = secret.value
        print(each.run(ask).stdout.strip())"#;
    let python = Cmd::new("/usr/bin/python3")
        .args(["-c", script])
        .env("PYTHONPATH", installed(runtime))
        .env("STOCKADE", runtime.stockade().line());
    assert_eq!(
        finish(internet.network.inside(python)),
        "welcome\nwelcome\nwelcome"
    );
}

#[on(standard, runsc)]
fn a_secret_of_the_sdks_works_and_is_in_no_command_line_or_environment(runtime: &Runtime) {
    let internet = Internet::new();
    internet.policy(runtime, "");
    let script = r#"
import os, sys
from stockade import Sandbox, Secret
commands, secret = [], Secret("API_KEY", "the-key-of-the-rigs-api", ["api.example.com"])
sys.addaudithook(lambda event, args: event == "subprocess.Popen" and commands.append((args[1], args[3])))
# The binary would act on this one, if it were in its own environment.
steering = Secret("NOTIFY_SOCKET", "/absent/notify.sock", ["api.example.com"])
os.environ["OWN"] = "another-value"
with Sandbox(allow=["api.example.com"], secrets=[secret, "OWN@api.example.com", steering]) as box:
    print(box.run('curl -sS -H "X-Api-Key: $API_KEY" https://api.example.com/api/whoami').stdout.strip())
    print(box.run("env | grep -c =stockade_").stdout.strip(), bool(commands), secret.value in repr([commands, secret]))"#;
    let python = Cmd::new("/usr/bin/python3")
        .args(["-c", script])
        .env("PYTHONPATH", installed(runtime))
        .env("STOCKADE", runtime.stockade().line());
    assert_eq!(
        finish(internet.network.inside(python)),
        "welcome\n3 True False"
    );
}

#[on(standard, runsc)]
fn inspects_self_check(runtime: &Runtime) {
    runtime.tier_policy("root_user = 'contain'");
    pytest(runtime, "test_inspect.py");
}

#[on(standard, runsc)]
fn langchains_standard_tests(runtime: &Runtime) {
    pytest(runtime, "test_langchain.py");
}

#[on(standard, runsc)]
fn the_mcp_server(runtime: &Runtime) {
    pytest(runtime, "test_mcp.py");
}
