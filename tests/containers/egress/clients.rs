//! Real clients, with no setting but the test internet's authority and the address of its index.

use super::*;

const PIP: &str = "/usr/bin/python3 -m pip install -q --user --no-cache-dir \
    --disable-pip-version-check --cert /ca.pem -i https://packages.example.com/simple greeting \
    && /usr/bin/python3 -c 'import greeting; print(greeting.TEXT)'";

fn published(runtime: &Runtime) -> Internet {
    let internet = Internet::new();
    internet.policy(runtime, "");
    Cmd::new(programs::repository().join("tests/internet/publish"))
        .arg(&internet.folder)
        .run()
        .ok();
    internet
}

#[on(standard, runsc, microvm)]
fn pip_installs_from_an_allowed_index(runtime: &Runtime) {
    let sandbox = |internet: &Internet| {
        internet.sandbox(runtime.cmd([""; 0]), "--allow packages.example.com")
    };
    assert_eq!(
        sandbox(&published(runtime))
            .args(["sh", "-c", PIP])
            .run()
            .ok(),
        "from the index"
    );
}

#[on(standard, runsc)]
fn the_usual_clients_work_unconfigured(runtime: &Runtime) {
    let clients = programs::tool("clients");
    require!(
        clients.exists(),
        "no uv, npm or kubectl: run scripts/setup test, with micromamba"
    );
    let internet = published(runtime);
    let options = format!(
        "--allow example.com:*,packages.example.com -v {0}:{0}:ro",
        clients.display()
    );
    let apt = "apt-get -qq -o Dir=/tmp/apt -o Dir::State::status=/dev/null -o Apt::Architecture=all -o Apt::System='Debian dpkg interface'";
    for (script, expected) in [
            ("curl -sS https://example.com/ && curl -sS -6 http://packages.example.com/", "hello\nhello"),
            ("uv pip install -q --python /usr/bin/python3 --target . -i https://packages.example.com/simple greeting && cat greeting.py", "from the index"),
            ("npm install --cafile /ca.pem --no-audit --registry https://packages.example.com/npm/ greeting && node -p 'require(\"greeting\")'", "from the registry"),
            ("GIT_SSL_CAINFO=/ca.pem git clone -q https://example.com/project.git a && git clone -q git://example.com/project.git b && cmp a/README b/README && cat a/README", "from the repository"),
            (&format!("mkdir -p /tmp/apt/etc/apt /tmp/apt/var/lib/apt/lists /tmp/apt/var/cache/apt
              echo 'deb [trusted=yes] http://packages.example.com/apt ./' >/tmp/apt/etc/apt/sources.list
              {apt} update && {apt} download greeting && dpkg-deb --info greeting*.deb"), "from the archive"),
            ("kubectl --server https://example.com --token none get --raw /", "hello"),
            ("keytool -printcert -sslserver example.com", "CN=authority"),
            ("ssh -o BatchMode=yes -o StrictHostKeyChecking=no example.com 2>&1 || true", "Permission denied (publickey"),
        ] {
            let script = format!("PATH={}/bin:$PATH; {script}", clients.display());
            assert_contains(&internet.sandbox(runtime.cmd([""; 0]), &options).args(["sh", "-c", &script]).run().ok(), expected);
        }
}

/// The server has no certificate that it could take, so it gets no further.
#[on(standard)]
fn busyboxs_own_tls_reaches_its_host(runtime: &Runtime) {
    let internet = published(runtime);
    internet
        .sandbox(runtime.stockade(), "--allow example.com -e PATH=")
        .args(["/bin/busybox", "wget", "https://example.com/"])
        .run();
    assert_contains(&internet.log(), "tls example.com");
}

/// Without TLS it is what gRPC speaks inside a cluster, and each request's authority is judged.
#[on(standard)]
fn http2_passes_with_and_without_tls(runtime: &Runtime) {
    let internet = published(runtime);
    let serve = |words: &str| {
        let server = Cmd::new("stdbuf")
            .args(["-oL", "nghttpd", "--verbose", "--htdocs", "www"])
            .args(words.split(' '));
        let server = internet
            .network
            .outside(server)
            .in_folder(&internet.folder)
            .spawn();
        server.stdout.wait_for("listen");
        server
    };
    let servers = [serve("--no-tls 50051"), serve("8443 server.key server.pem")];
    let curl = |words: &str| {
        let curl = internet
            .sandbox(runtime.cmd([""; 0]), "--allow example.com:*")
            .args(["curl", "-sS", "--http2-prior-knowledge"]);
        curl.args(words.split(' ')).run()
    };
    for url in ["http://example.com:50051", "https://example.com:8443"] {
        assert_eq!(
            curl(&format!("{url}/source/README")).ok(),
            "from the repository"
        );
    }
    curl("-H Host:neighbour.test http://example.com:50051/source/README").fails("curl:");
    assert!(!servers[0].stdout.text().contains("neighbour"));
}
