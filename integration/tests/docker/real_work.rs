//! What people run in a sandbox, from an image of Debian's packages that was built for root.

use std::io::{BufRead, BufReader, Write};
use std::sync::Once;

use serde_json::{Value, json};

use crate::docker::docker;
use crate::rig;
use crate::rig::{Cmd, Handler};

crate::in_each_tier!(
    an_mcp_server_answers_over_stdio,
    pip_installs_a_local_package_that_then_runs,
    npm_installs_a_local_package_that_then_runs,
    whoami_and_git_work_in_an_image_built_for_root,
);

/// Like the servers that the MCP SDK makes, it has an event loop, threads and subprocesses.
const MCP_SERVER: &str = r#"
import asyncio, json, sys

async def answer(method, params):
    if method == "initialize":
        return {"protocolVersion": params["protocolVersion"], "capabilities": {"tools": {}},
                "serverInfo": {"name": "shell", "version": "1"}}
    shell = await asyncio.create_subprocess_shell(
        params["arguments"]["command"], stdin=asyncio.subprocess.DEVNULL, stdout=asyncio.subprocess.PIPE)
    output, _ = await shell.communicate()
    return {"content": [{"type": "text", "text": output.decode()}], "isError": shell.returncode != 0}

async def serve():
    while line := await asyncio.to_thread(sys.stdin.readline):
        request = json.loads(line)
        if "id" in request:
            result = await answer(request["method"], request["params"])
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)

asyncio.run(serve())
"#;

fn debian(handler: Handler) -> Cmd {
    static LOADED: Once = Once::new();
    LOADED.call_once(|| {
        docker("load --input").arg(rig::image("debian")).ok();
    });
    docker(format!(
        "run --rm -i --network none --runtime {handler} localhost/debian"
    ))
}

fn an_mcp_server_answers_over_stdio(handler: Handler) {
    let mut server = debian(handler).words("python3 -c").arg(MCP_SERVER).spawn();
    let mut requests = server.stdin.take().unwrap();
    let mut replies = BufReader::new(server.stdout.take().unwrap()).lines();
    let mut send = |mut message: Value| {
        message["jsonrpc"] = "2.0".into();
        writeln!(requests, "{message}").unwrap();
    };
    // Each reply must arrive while stdin is still open.
    let mut result = || {
        let line = replies.next().expect("the server ended").unwrap();
        serde_json::from_str::<Value>(&line).unwrap()["result"].take()
    };

    send(json!({"id": 1, "method": "initialize", "params": {
        "protocolVersion": "2025-06-18", "capabilities": {},
        "clientInfo": {"name": "test", "version": "1"}}}));
    assert_eq!(result()["serverInfo"]["name"], "shell");
    send(json!({"method": "notifications/initialized"}));
    send(json!({"id": 2, "method": "tools/call", "params": {
        "name": "run", "arguments": {"command": "expr 6 '*' 7"}}}));
    assert_eq!(result()["content"][0]["text"], "42\n");

    drop(requests);
    assert!(server.wait().unwrap().success());
}

fn pip_installs_a_local_package_that_then_runs(handler: Handler) {
    let script = r#"set -e
        mkdir /tmp/greet && cd /tmp/greet
        echo 'def main(): print("from pip")' >greet.py
        printf '%s\n' '[project]' 'name = "greet"' 'version = "1"' \
            'scripts.greet = "greet:main"' >pyproject.toml
        pip install --user --break-system-packages --no-index --no-build-isolation . >&2
        cd / && rm -r /tmp/greet && ~/.local/bin/greet"#;
    assert_eq!(debian(handler).sh(script).ok(), "from pip");
}

fn npm_installs_a_local_package_that_then_runs(handler: Handler) {
    let script = r#"set -e
        mkdir /tmp/greet && cd /tmp/greet
        printf '%s\n' '#!/usr/bin/env node' 'console.log(require("./word.json"))' >greet.js
        echo '"from npm"' >word.in
        echo '{"name": "greet", "version": "1.0.0", "bin": "greet.js",
               "scripts": {"postinstall": "cp word.in word.json"}}' >package.json
        cd && npm install --offline --no-audit --install-links /tmp/greet >&2
        rm -r /tmp/greet && node_modules/.bin/greet"#;
    assert_eq!(debian(handler).sh(script).ok(), "from npm");
}

fn whoami_and_git_work_in_an_image_built_for_root(handler: Handler) {
    // With no user.name set, git takes the author's from the passwd entry.
    let script = "set -e
        whoami
        git config --global user.email someone@example.com
        git init -q ~/origin && cd ~/origin
        echo text >file && git add file && git commit -qm first
        git clone -q ~/origin /tmp/clone && cat /tmp/clone/file";
    let user = if handler.confines() {
        "stockade"
    } else {
        "root"
    };
    assert_eq!(debian(handler).sh(script).ok(), format!("{user}\ntext"));
}
