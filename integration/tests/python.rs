//! The Python SDK, its example, and the frameworks' own checks of it.

#[path = "../../tests/support/mod.rs"]
mod support;

use std::fs;
use std::os::unix::fs::chown;
use std::path::PathBuf;

use support::registry::{Login, Registry};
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
    pytest_with(runtime, file, "");
}

#[track_caller]
fn pytest_with(runtime: &Runtime, file: &str, image: &str) {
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
            .env("IMAGE", image)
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

/// Runs `script` with the installed SDK and the runtime under test.
fn with_sdk(runtime: &Runtime, script: &str) -> Cmd {
    Cmd::new("/usr/bin/python3")
        .args(["-c", script])
        .env("PYTHONPATH", installed(runtime))
        .env("STOCKADE", runtime.stockade().line())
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
    assert_eq!(
        finish(internet.network.inside(with_sdk(runtime, script))),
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
    assert_eq!(
        finish(internet.network.inside(with_sdk(runtime, script))),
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

/// A registry on loopback that has Debian with Python under this name.
fn registry_with_python(name: &str) -> Registry {
    let mut archive =
        tar::Archive::new(fs::File::open(programs::tool("images/debian.tar")).unwrap());
    let mut members = archive.entries().unwrap().map(Result::unwrap);
    let (mut member, mut layer) = (
        members
            .find(|it| it.path().unwrap().ends_with("layer.tar"))
            .unwrap(),
        Vec::new(),
    );
    std::io::copy(&mut member, &mut layer).unwrap();
    let registry = Registry::on_loopback(Login::Open);
    registry.push(name, json!({}), &[layer]);
    registry
}

#[on(trusted, standard, runsc)]
fn an_image_is_pulled_prepared_once_and_run_many_times(runtime: &Runtime) {
    let registry = registry_with_python("python:1");
    pytest_with(
        runtime,
        "test_loop.py",
        &format!("{}/python:1", registry.host()),
    );
}

/// Ends TLS on port 443 of the first address, and passes each connection on to port 5000 there.
const TLS: &str = r#"
import asyncio, ssl, sys
async def carry(reader, writer):
    while data := await reader.read(1 << 16):
        writer.write(data)
        await writer.drain()
    writer.close()
async def serve(reader, writer):
    answers, requests = await asyncio.open_connection(sys.argv[1], 5000)
    await asyncio.gather(carry(reader, requests), carry(answers, writer), return_exceptions=True)
async def main():
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("server.pem", "server.key")
    server = await asyncio.start_server(serve, sys.argv[1], 443, ssl=context)
    print("ready", flush=True)
    await server.serve_forever()
asyncio.run(main())"#;

/// A mock on loopback stands for Docker's default registry, in a mount namespace where its name leads there.
#[on(runsc)]
fn the_readmes_first_example_works_as_it_is_written(runtime: &Runtime) {
    let readme = host::read(programs::repository().join("README.md"));
    let example = readme
        .split("```python\n")
        .nth(1)
        .unwrap()
        .split("```")
        .next()
        .unwrap();
    let reference: oci_spec::distribution::Reference = example
        .split("image=\"")
        .nth(1)
        .unwrap()
        .split('"')
        .next()
        .unwrap()
        .parse()
        .unwrap();
    let registry = registry_with_python(&format!(
        "{}:{}",
        reference.repository(),
        reference.tag().unwrap()
    ));
    let (name, address, folder) = (
        reference.resolve_registry(),
        registry.host().replace(":5000", ""),
        runtime.path("mock"),
    );
    host::write(folder.join("hosts"), format!("{address} {name}\n"), 0o644);
    host::write(folder.join("first.py"), example, 0o644);
    let certify = "req -x509 -newkey rsa:2048 -nodes -subj /CN=mock -keyout server.key -out server.pem -addext basicConstraints=CA:FALSE -addext";
    Cmd::new("openssl")
        .args(certify.split(' '))
        .arg(format!("subjectAltName=DNS:{name}"))
        .in_folder(&folder)
        .run()
        .ok();
    let tls = Cmd::new("/usr/bin/python3")
        .args(["-c", TLS, &address])
        .in_folder(&folder)
        .spawn();
    tls.stdout.wait_for("ready");

    let line = readme
        .lines()
        .find_map(|it| it.strip_prefix("sudo PYTHONPATH="))
        .unwrap();
    let line = format!("PYTHONPATH={}/{line}", programs::repository().display());
    let mounts =
        "mount --bind hosts /etc/hosts; mount --bind server.pem /etc/ssl/certs/ca-certificates.crt";
    let python = Cmd::new("sh")
        .args(["-c", &line])
        .after(mounts)
        .under(Cmd::new("unshare").arg("--mount"));
    let path = format!(
        "{}:/usr/bin:/bin",
        programs::stockade().parent().unwrap().display()
    );
    let output = finish(python.env("PATH", path).in_folder(&folder));
    assert!(output.starts_with("0 42\n"), "{output}");
    assert_contains(&output, "1  Traceback");
    assert_contains(&output, "No module named 'missing'");
}
