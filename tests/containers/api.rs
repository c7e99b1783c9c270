//! `stockade api`, through a client that knows only docs/api.md.

use std::fs;
use std::io::Write;

use crate::support::api::{Client, WINDOW};
use crate::support::*;

fn noise(length: u32) -> Vec<u8> {
    Vec::from_iter((0..length).map(|it| (it.wrapping_mul(2_654_435_761) >> 24) as u8))
}

fn children(client: &Client) -> String {
    let threads = host::entries(format!("/proc/{}/task", client.server.id()).as_ref());
    String::from_iter(
        threads
            .iter()
            .flat_map(|it| fs::read_to_string(it.join("children"))),
    )
}

fn wait_for_empty_state(runtime: &Runtime) {
    wait_until("the state folder is empty", || {
        host::entries(&runtime.root()).is_empty()
    });
}

#[on(standard, runsc, microvm)]
fn a_command_gets_and_gives_any_bytes(runtime: &Runtime) {
    let (sandbox, mut client) = (runtime.sandbox(""), Client::new(runtime.stockade()));
    let script = "cat; printf %s $0 $A $B $PWD >&2; exit 3";
    // These are the byte 0xff, and A=0xfe.
    let request = json!({
        "name": sandbox.name,
        "command": ["sh", "-c", script, {"base64": "/w=="}],
        "options": {"env": [{"base64": "QT3+"}, "B", "UNSET"], "workdir": "/tmp"},
        "environment": ["B=b"],
    });
    let input = noise(5 << 20);
    let heard = client.call_with("sandbox.exec", request, &input);
    assert_eq!(
        [&heard.value()["exit_status"], &heard.value()["status"]],
        [3, 3]
    );
    assert!(heard.stdout == input);
    assert_eq!(heard.stderr, b"\xff\xfeb/tmp");
    assert_contains(&heard.warnings.concat(), "UNSET");
    assert_eq!(children(&client), "");
}

#[on(standard, runsc)]
fn a_command_is_signalled_resized_timed_out_and_cancelled(runtime: &Runtime) {
    let (sandbox, mut client) = (runtime.sandbox(""), Client::new(runtime.stockade()));
    let id = client.start(
        &sandbox.name,
        "trap 'exit 7' USR1; echo up; sleep 600 >/dev/null 2>&1 & wait",
    );
    client.say(id, json!({"type": "signal", "number": libc::SIGUSR1}));
    assert_eq!(client.wait(id).value()["exit_status"], 7);

    let script = "stty size; until [ \"$(stty size)\" = '50 90' ]; do sleep 0.1; done";
    let request = json!({"name": sandbox.name, "command": ["sh", "-c", script], "terminal": {"rows": 24, "columns": 80}});
    let id = client.begin("sandbox.exec", request);
    client.receive_until(id, |heard| heard.text() == "24 80");
    client.say(id, json!({"type": "resize", "rows": 50, "columns": 90}));
    assert_eq!(client.wait(id).value()["status"], 0);

    let request =
        json!({"name": sandbox.name, "command": ["sleep", "600"], "options": {"timeout": 0.2}});
    assert_eq!(client.call("sandbox.exec", request).value()["status"], 124);

    let id = client.start(&sandbox.name, "echo up; cat; touch /tmp/whole");
    client.say(id, json!({"type": "cancel"}));
    assert_eq!(client.wait(id).value()["ended"], "timeout");
    sandbox.sh("test -e /tmp/whole").exits(1);
}

#[on(standard, runsc, microvm)]
fn a_terminal_ends_lines_as_any_does_and_hears_the_end_of_the_input(runtime: &Runtime) {
    let (sandbox, mut client) = (runtime.sandbox(""), Client::new(runtime.stockade()));
    let request = json!({
        "name": sandbox.name,
        "command": ["sh", "-c", "echo got $(wc -c)"],
        "terminal": {"rows": 24, "columns": 80},
    });
    for input in ["ab\n", "a\nb"] {
        let heard = client.call_with("sandbox.exec", request.clone(), input.as_bytes());
        assert_eq!(heard.value()["status"], 0);
        assert!(heard.stdout.ends_with(b"got 3\r\n"), "{:?}", heard.stdout);
    }
}

#[on(standard, runsc)]
fn output_that_a_cancel_drops_never_passes_for_whole(runtime: &Runtime) {
    let (sandbox, mut client) = (runtime.sandbox(""), Client::new(runtime.stockade()));
    let script = format!("head -c {} /dev/zero; touch /tmp/done", WINDOW + 100);
    let request = json!({"name": sandbox.name, "command": ["sh", "-c", script]});
    let id = client.begin("sandbox.exec", request);
    client.stalled = Some(id);
    client.receive_until(id, |heard| heard.stdout.len() == WINDOW);
    let has_ended = "test -e /tmp/done && ! grep -qs 'dev/zer[o]' /proc/[0-9]*/cmdline";
    sandbox
        .sh(&format!("until {has_ended}; do sleep 0.1; done"))
        .exits(0);
    client.say(id, json!({"type": "cancel"}));
    let heard = client.wait(id);
    assert_eq!(heard.stdout.len(), WINDOW);
    assert_eq!(heard.value()["ended"], "timeout");
    assert_eq!(heard.value()["status"], 124);
}

#[on(standard, runsc)]
fn a_stalled_stream_holds_up_no_other_request(runtime: &Runtime) {
    let (sandbox, mut client) = (runtime.sandbox(""), Client::new(runtime.stockade()));
    let request = |script: &str| json!({"name": sandbox.name, "command": ["sh", "-c", script]});
    let flood = client.begin("sandbox.exec", request("yes"));
    client.stalled = Some(flood);
    client.write(flood, &noise(WINDOW as u32));
    client.receive_until(flood, |heard| heard.stdout.len() == WINDOW);
    let others = Vec::from_iter(
        (0..20).map(|it| client.begin("sandbox.exec", request(&format!("echo {it}")))),
    );
    for (number, id) in others.into_iter().enumerate() {
        assert_eq!(client.wait(id).text(), number.to_string());
    }
    client.say(flood, json!({"type": "cancel"}));
    let heard = client.wait(flood);
    assert_eq!(
        (heard.stdout.len(), &heard.value()["status"]),
        (WINDOW, &json!(124))
    );
}

#[on(standard, runsc)]
fn files_are_copied_whole_or_not_at_all(runtime: &Runtime) {
    let (sandbox, mut client) = (runtime.sandbox(""), Client::new(runtime.stockade()));
    let (file, content) = (
        json!({"name": sandbox.name, "path": "in/file"}),
        noise(3 << 20),
    );
    client
        .call_with("sandbox.put", file.clone(), &content)
        .value();

    let id = client.begin("sandbox.put", file.clone());
    client.write(id, &vec![0; 2 << 20]);
    client.say(id, json!({"type": "cancel"}));
    client.wait(id).fails("cancelled", "");
    let mut leaver = Client::new(runtime.stockade());
    let id = leaver.begin("sandbox.put", file.clone());
    leaver.write(id, &vec![0; 2 << 20]);
    assert_eq!(leaver.leave(), Some(0));
    assert!(client.call("sandbox.get", file).stdout == content);

    let out = json!({"name": sandbox.name, "path": "in", "target": "out", "cwd": runtime.path("")});
    client.call("sandbox.get", out).value();
    let back = json!({"name": sandbox.name, "path": "back", "source": runtime.path("out")});
    client.call("sandbox.put", back).value();
    assert_eq!(
        client
            .call("sandbox.ls", json!({"name": sandbox.name, "path": "back"}))
            .value(),
        &json!([{"name": "file", "kind": "file", "size": content.len()}])
    );
    for (path, errno) in [("absent", libc::ENOENT), ("in", libc::EISDIR)] {
        let heard = client.call(
            "sandbox.get",
            json!({"name": sandbox.name, "path": path, "only_file": true}),
        );
        assert_eq!(heard.fails("os", path)["errno"], errno);
    }
}

#[on(standard, runsc, microvm)]
fn do_answers_once_its_sandbox_is_gone_and_the_server_reaps_its_children(runtime: &Runtime) {
    let mut client = Client::new(runtime.stockade().after("ulimit -Sn 999"));
    let request = json!({"command": ["sh", "-c", "cat; ulimit -n"], "options": {"memory": "256m", "pids": 50}});
    let heard = client.call_with("do", request, b"given ");
    assert_eq!(heard.value()["status"], 0);
    assert!(host::entries(&runtime.root()).is_empty());
    let by_hand =
        runtime
            .stockade()
            .after("ulimit -Sn 999")
            .args(["do", "--", "sh", "-c", "ulimit -n"]);
    assert_eq!(heard.text(), format!("given {}", by_hand.run().ok()));
    wait_until("the supervisor is reaped", || children(&client).is_empty());
}

#[on(standard)]
fn pools_and_images_are_managed(runtime: &Runtime) {
    let mut client = Client::new(runtime.with_data(&runtime.path("data")));
    let options = json!({"size": 1, "env": ["A=1"], "image": programs::tool("images/busybox.tar")});
    client
        .call("pool.fill", json!({"name": "warm", "options": options}))
        .value();
    assert_eq!(client.call("pool.list", json!({})).value()[0]["ready"], 1);
    assert_eq!(
        client.call("image.list", json!({})).value()[0]["in_use"],
        true
    );
    let request = json!({"command": ["sh", "-c", "echo $A"], "options": {"from_pool": "warm"}});
    assert_eq!(client.call("do", request).text(), "1");
    client.call("pool.drain", json!({"name": "warm"})).value();
    wait_for_empty_state(runtime);
    wait_until("the refill and the supervisors are reaped", || {
        children(&client).is_empty()
    });
    assert_eq!(
        client
            .call("image.prune", json!({}))
            .value()
            .as_array()
            .unwrap()
            .len(),
        1
    );
}

#[on(standard, runsc)]
fn commands_and_tied_sandboxes_end_with_the_client(runtime: &Runtime) {
    let mut client = Client::new(runtime.stockade());
    let [free, tied] = [false, true].map(|is_tied| {
        let made = client.call(
            "sandbox.create",
            json!({"options": {"die_with_parent": is_tied}}),
        );
        made.value()["name"].as_str().unwrap().to_owned()
    });
    client.start(&free, "echo up; sleep 600");
    client.start(&tied, "echo up; sleep 600");
    assert_eq!(client.leave(), Some(0));

    let mut client = Client::new(runtime.stockade());
    wait_until("the tied sandbox is gone", || {
        client
            .call("sandbox.list", json!({}))
            .value()
            .as_array()
            .unwrap()
            .len()
            == 1
    });
    let request = json!({"name": free, "command": ["sh", "-c", "cat /proc/[0-9]*/comm"]});
    let heard = client.call("sandbox.exec", request);
    assert!(heard.text().contains("sh") && !heard.text().contains("sleep"));
    client.call("sandbox.delete", json!({"name": free})).value();
    wait_for_empty_state(runtime);
}

#[on(standard)]
fn an_error_has_a_kind_and_leaves_the_connection_usable(runtime: &Runtime) {
    let (sandbox, mut client) = (runtime.sandbox(""), Client::new(runtime.stockade()));
    for (options, part) in [
        (json!({"teir": "untrusted"}), "no such option"),
        (json!({"memory": "much"}), "not a size"),
        (json!({"memory": true}), "expected a string"),
        (json!({"die_with_parent": "no"}), "true or false"),
        (json!({"pids": 1}), "--pids"),
        (json!({"env": ["A=\0"]}), "NUL"),
        (json!({"env": ["=x"]}), "no name"),
        (json!({"allow": ["a b"]}), "--allow"),
        (json!({"secret": ["KEY"]}), "--secret"),
        (json!({"secret": ["UNSET@example.com"]}), "is not set"),
        (
            json!({"from_pool": "warm", "arguments": ["--cpus", "1"]}),
            "cannot be used",
        ),
    ] {
        client
            .call("sandbox.create", json!({"options": options}))
            .fails("invalid", part);
    }
    client
        .call("sandbox.create", json!({"name": "../x"}))
        .fails("invalid", "no name for a sandbox");
    client
        .call("sandbox.fly", json!({}))
        .fails("invalid", "sandbox.fly");
    client
        .call("sandbox.list", json!({"all": true}))
        .fails("invalid", "all");
    client
        .call("do", json!({"command": []}))
        .fails("invalid", "empty");
    client
        .call("do", json!({"command": ["true"], "tier": "untrusted"}))
        .fails("invalid", "tier");
    client.send(0, 999, b"{");
    client.wait(999).fails("invalid", "");

    client
        .call("sandbox.create", json!({"name": sandbox.name}))
        .fails("name_taken", &sandbox.name);
    client
        .call("sandbox.delete", json!({"name": "absent"}))
        .fails("not_found", "absent");
    client
        .call("pool.drain", json!({"name": "absent"}))
        .fails("not_found", "absent");
    let heard = client.call(
        "sandbox.create",
        json!({"options": {"volume": ["/:/host"]}}),
    );
    assert_contains(
        heard.fails("refused", "")["fix"].as_str().unwrap(),
        "allowed_host_paths",
    );
    let heard = client.call(
        "sandbox.exec",
        json!({"name": sandbox.name, "user": "1", "command": ["true"]}),
    );
    assert_eq!(heard.fails("refused", "--user root")["field"], "user");
}

#[on(standard)]
fn a_client_that_breaks_the_protocol_is_told_so_at_once(runtime: &Runtime) {
    let sandbox = runtime.sandbox("");
    let breaks = |part: &str, mistake: &dyn Fn(&mut Client, u32)| {
        let mut client = Client::new(runtime.stockade());
        let id = client.start(&sandbox.name, "echo up; sleep 600");
        mistake(&mut client, id);
        client.wait(0).fails("invalid", part);
        assert_eq!(client.leave(), Some(1));
    };
    breaks("no frame", &|client, _| {
        client.socket.write_all(b"h").unwrap()
    });
    breaks("at most", &|client, _| {
        client
            .socket
            .write_all(&[0, 0, 0, 0, 9, 255, 0, 0, 0])
            .unwrap()
    });
    breaks("no credit", &|client, id| {
        client.send(1, id, &vec![0; WINDOW + 1])
    });
    breaks("in use", &|client, id| {
        client.say(id, json!({"type": "request", "method": "pool.list"}))
    });
    breaks("not a signal", &|client, id| {
        client.say(id, json!({"type": "signal", "number": 99}))
    });
    assert_eq!(sandbox.count("sleep"), 0);
}
