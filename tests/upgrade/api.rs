//! The API, on a sandbox that the last release left running.

use super::*;
use support::api::Client;

#[on(standard, runsc)]
fn a_running_sandbox_takes_commands_and_copies(runtime: &Runtime) {
    let sandbox = install_last_release(runtime).sandbox("-e KEY=value");
    let (mut client, name) = (Client::new(upgrade(runtime).stockade()), &sandbox.name);

    let request = json!({
        "name": name,
        "command": ["sh", "-c", "cat; echo $KEY \"$MORE\" $LINE $PWD; echo aside >&2; exit 3"],
        "options": {"env": ["MORE=a\nb", "LINE=c\nd", "LINE=e"], "workdir": "/tmp", "timeout": 600},
    });
    let heard = client.call_with("sandbox.exec", request, b"given ");
    assert_eq!(
        [&heard.value()["exit_status"], &heard.value()["status"]],
        [3, 3]
    );
    assert_eq!(
        (&*heard.text(), &*heard.stderr),
        ("given value a\nb e /tmp", &b"aside\n"[..])
    );
    let id = client.start(name, "echo up; sleep 600");
    client.say(id, json!({"type": "cancel"}));
    assert_eq!(client.wait(id).value()["ended"], "timeout");

    let file = json!({"name": name, "path": "in/file"});
    client
        .call_with("sandbox.put", file.clone(), b"whole")
        .value();
    let id = client.begin("sandbox.put", file.clone());
    client.write(id, b"part");
    client.say(id, json!({"type": "cancel"}));
    client.wait(id).fails("cancelled", "");
    assert_eq!(client.call("sandbox.get", file).text(), "whole");

    let out = runtime.path("out");
    client
        .call(
            "sandbox.get",
            json!({"name": name, "path": "in", "target": out}),
        )
        .value();
    client
        .call(
            "sandbox.put",
            json!({"name": name, "path": "back", "source": out}),
        )
        .value();
    let listed = client.call("sandbox.ls", json!({"name": name, "path": "back"}));
    assert_eq!(listed.value()[0]["name"], "file");
    let absent = client.call("sandbox.get", json!({"name": name, "path": "absent"}));
    assert_eq!(absent.fails("os", "absent")["errno"], libc::ENOENT);

    client.call("sandbox.delete", json!({"name": name})).value();
    assert_eq!(client.call("sandbox.list", json!({})).value(), &json!([]));
}
