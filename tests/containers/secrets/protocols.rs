//! What happens to a request, and to its response.

use super::*;

#[on(standard, runsc, microvm)]
fn the_value_replaces_the_placeholder_in_a_header_and_is_counted(runtime: &Runtime) {
    let internet = internet(runtime, "");
    assert_eq!(sh(&internet, runtime, WHOAMI), "welcome");
    assert_eq!(uses(runtime), ["API_KEY api.example.com - 1"]);
}

#[on(standard)]
fn without_the_secret_the_same_variable_is_in_sight_and_nothing_is_decrypted(runtime: &Runtime) {
    let internet = internet(runtime, "");
    let script = format!("echo $API_KEY; {WHOAMI} -v 2>&1 | grep -o 'issuer.*'");
    let plain = internet
        .sandbox(runtime.stockade(), "--allow api.example.com -e API_KEY")
        .env("API_KEY", KEY);
    assert_eq!(
        plain.args(["sh", "-c", &script]).run().ok(),
        format!("{KEY}\nissuer: CN=authority")
    );
    let issuers = "curl -sv https://api.example.com/ https://other.test/ 2>&1 | grep -o 'issuer.*'";
    assert_eq!(
        sh(&internet, runtime, issuers),
        "issuer: CN=Stockade gateway\nissuer: CN=authority"
    );
}

#[on(standard)]
fn under_public_it_works_by_name_and_neither_at_an_address_that_the_workload_chose_nor_by_udp(
    runtime: &Runtime,
) {
    let internet = internet(runtime, "");
    let script = format!("{WHOAMI}; {WHOAMI} --resolve api.example.com:443:203.0.113.20
            for host in example.com api.example.com; do (exec 3<>/dev/udp/$host/7; echo ping >&3; head -c5 <&3) 2>/dev/null || echo refused; done");
    let command = internet.sandbox(
        runtime.stockade(),
        "--allow public --secret API_KEY@api.example.com",
    );
    assert_eq!(
        command
            .env("API_KEY", KEY)
            .args(["bash", "-c", &script])
            .run()
            .ok(),
        "welcome\nwho?\nPING\nrefused"
    );
}

#[on(standard)]
fn an_ordinary_user_has_secrets_too(runtime: &Runtime) {
    let (internet, user) = (internet(runtime, ""), user::User::with_cgroups());
    host::set_mode("/dev/net/tun", 0o666);
    let command = user.cmd(["--policy"]).arg(runtime.path("policy.toml"));
    let policy = host::read(runtime.path("policy.toml"));
    host::write(
        runtime.path("policy.toml"),
        Vec::from_iter(policy.lines().filter(|it| !it.starts_with("audit_log"))).join("\n"),
        0o644,
    );
    assert_eq!(
        internet
            .sandbox(command, OPTIONS)
            .env("API_KEY", KEY)
            .args(["sh", "-c", WHOAMI])
            .run()
            .ok(),
        "welcome"
    );
    user.assert_nothing_left();
}

#[on(standard)]
fn it_works_in_no_url_body_plain_request_or_other_secrets_host_and_each_try_is_recorded(
    runtime: &Runtime,
) {
    let internet = internet(runtime, "");
    let script = r#"curl -sS "https://api.example.com/api/whoami?$API_KEY"
            curl -sS -d "key=$API_KEY" https://api.example.com/api/whoami
            curl -sS -H "X-Api-Key: $API_KEY" http://api.example.com/api/whoami https://other.test/api/whoami
            curl -sS -u "me:$API_KEY" http://other.test/api/whoami"#;
    let command =
        sandbox(&internet, runtime, "--secret SECOND@other.test").env("SECOND", "another-value");
    assert_eq!(
        command.args(["sh", "-c", script]).run().ok(),
        ["who?"; 5].join("\n")
    );
    assert!(!host::read(internet.folder.join("api.log")).contains(KEY));
    assert_eq!(
        uses(runtime),
        [
            "API_KEY api.example.com body 1",
            "API_KEY api.example.com unencrypted 1",
            "API_KEY api.example.com url 1",
            "API_KEY other.test other_host 1",
            "API_KEY other.test unencrypted 1"
        ]
    );
    let why = runtime
        .cmd(["why", runtime.audit()[0]["id"].as_str().unwrap()])
        .run()
        .ok();
    assert_contains(
        &why,
        "the placeholder of API_KEY went to other.test once though that is not its host",
    );
    assert_contains(&why, "not replaced: in a URL");
}

#[on(standard)]
fn a_placeholder_that_is_split_across_reads_is_found_and_each_request_of_a_connection_is_judged(
    runtime: &Runtime,
) {
    let internet = internet(runtime, "");
    let script = r#"
import os, socket, ssl, time
key = os.environ["API_KEY"]
def talk(text, port=443, slowly=False):
    link = socket.create_connection(("api.example.com", port))
    link = ssl.create_default_context().wrap_socket(link, server_hostname="api.example.com") if port == 443 else link
    for index in range(0, len(text), 7 if slowly else len(text)):
        link.sendall(text[index:index + (7 if slowly else len(text))].encode())
        time.sleep(0.005)
    print(*[line.split()[1] if line.startswith("HTTP/") else line.strip() for line in link.makefile() if line.startswith(("HTTP/", "w"))])
def request(host="api.example.com", target="/api/whoami", more="", last=True):
    return f"GET {target} HTTP/1.1\r\nHost: {host}\r\nX-Api-Key: {key}\r\n{more}" + "Connection: close\r\n" * last + "\r\n"
talk(request(more=f"Content-Length: {len(key)}\r\n") + key, slowly=True)
talk(request(), port=80, slowly=True)
talk(request(last=False) + request("other.test", last=False) + request("API.example.com.:443"))
talk(request(target="https://other.test/api/whoami"))
talk(request(more="Host: other.test\r\n"))
talk(request(more="Content-Length: 0\r\nContent-Length: 1\r\n") + "x")
talk("CONNECT api.example.com:443 HTTP/1.1\r\nHost: api.example.com\r\nConnection: close\r\n\r\n")
"#;
    let said = sandbox(&internet, runtime, "")
        .args(["/usr/bin/python3", "-c", script])
        .run()
        .ok();
    assert_eq!(
        said,
        "200 welcome\n200 who?\n200 welcome 421 200 welcome\n421\n421\n400\n405"
    );
    assert_eq!(
        host::read(internet.folder.join("api.log")).lines().count(),
        4
    );
    assert_eq!(
        uses(runtime),
        [
            "API_KEY api.example.com - 3",
            "API_KEY api.example.com body 1",
            "API_KEY api.example.com unencrypted 1"
        ]
    );
}

#[on(standard)]
fn a_request_whose_rewrite_fails_is_not_sent(runtime: &Runtime) {
    let internet = internet(runtime, "");
    let script = r#"ask() { curl -sS -o /dev/null -w '%{http_code} ' "$@" https://api.example.com/api/whoami; }
            ask -u "$API_KEY:x"; ask -H "X-Many: $API_KEY$(head -c 66000 /dev/zero | tr '\0' x)"; ask -u "x:$API_KEY""#;
    let said = sandbox(&internet, runtime, "")
        .env("API_KEY", "a:colon-inside")
        .args(["sh", "-c", script])
        .run()
        .ok();
    assert_eq!(
        (said.trim(), requests(&internet, "api.example.com").len()),
        ("400 431 200", 1)
    );
}

#[on(standard)]
fn it_does_not_follow_a_redirect_to_another_host(runtime: &Runtime) {
    let internet = internet(runtime, "");
    let placeholder = sh(&internet, runtime, "get away -L >/dev/null; echo $API_KEY");
    assert_contains(&requests(&internet, "api.example.com")[0].1, KEY);
    assert_eq!(
        requests(&internet, "other.test")[0]
            .1
            .matches(&placeholder)
            .count(),
        2
    );
}

#[on(standard)]
fn an_echo_is_masked_whatever_its_length_and_compression_on_one_connection(runtime: &Runtime) {
    let internet = internet(runtime, "");
    let script = r#"curl -sS --compressed -u "me:$API_KEY" -H "X-Api-Key: $API_KEY" https://api.example.com/api/{echo,slowly,gzip,deflate} >all
            grep -c "^X-Api-Key: $API_KEY$" all; grep -c "Basic $(printf me:$API_KEY | base64 -w0)$" all; grep -i accept-encoding all | uniq"#;
    for (round, value) in [KEY, "short/key"].into_iter().enumerate() {
        let said = sandbox(&internet, runtime, "")
            .env("API_KEY", value)
            .args(["bash", "-c", script])
            .run()
            .ok();
        assert_eq!(said, "4\n4\nAccept-Encoding: gzip");
        let seen = &requests(&internet, "api.example.com")[4 * round..];
        assert!(
            seen.len() == 4
                && seen
                    .iter()
                    .all(|it| it.0 == seen[0].0 && it.1.contains(value))
        );
    }
    assert_contains(&sh(&internet, runtime, "get echo -i"), "Content-Length");
    assert_eq!(
        sh(&internet, runtime, "get unknown -i; get grpc -i")
            .matches("502 Bad Gateway")
            .count(),
        2
    );
}

#[on(standard)]
fn only_a_secrets_own_host_can_make_the_gateway_hold_back_a_guess(runtime: &Runtime) {
    let internet = internet(runtime, "");
    let script = "for host in other.test api.example.com; do curl -s -d guess:sk-Cana https://$host/api/say; echo; done";
    let command =
        sandbox(&internet, runtime, "--secret SECOND@other.test").env("SECOND", "Other-value");
    assert_eq!(
        command.args(["sh", "-c", script]).run().ok(),
        "guess:sk-Cana\nguess:"
    );
}

#[on(standard)]
fn an_early_answer_a_half_close_and_an_untidy_end_are_as_without_a_secret(runtime: &Runtime) {
    let internet = internet(runtime, "");
    let script = r#"
import os, socket, ssl
def talk(path, more="", body=b""):
    link = ssl.create_default_context().wrap_socket(socket.create_connection(("api.example.com", 443)), server_hostname="api.example.com")
    try:
        link.sendall(f"POST /api/{path} HTTP/1.1\r\nHost: api.example.com\r\nX-Api-Key: {os.environ['API_KEY']}\r\n{more}\r\n".encode() + body)
    except OSError:
        pass
    return link
print({talk("early", "Content-Length: 5000000\r\n", bytes(5000000)).recv(12) for _ in range(20)})
link = talk("whoami")
socket.socket.shutdown(link, socket.SHUT_WR)
print(link.recv(12))
talk("patient").close()
os.system('[ "$(curl -sS -H "X-Api-Key: $API_KEY" https://api.example.com/api/unmeasured && echo .)" = $API_KEY. ] && echo whole')
input()"#;
    let client = sandbox(&internet, runtime, "").args(["/usr/bin/python3", "-uc", script]);
    let mut client = client.spawn();
    assert_eq!(
        client.stdout.wait_for("whole\n"),
        "{b'HTTP/1.1 413'}\nb'HTTP/1.1 200'\nwhole\n"
    );
    wait_until("the host has heard that a client left", || {
        internet.folder.join("left").exists()
    });
    client.send("\n");
    client.wait().ok();
}

#[on(standard)]
fn events_are_not_held_back_even_where_one_ends_in_the_values_first_letter(runtime: &Runtime) {
    let internet = internet(runtime, "");
    let script = r#"get events -N | { read -r first; read -r; read -rn1 letter; [ "$first" = "data: $API_KEY" ] && echo $letter
            curl -sS https://api.example.com/seen; grep two; }"#;
    assert_eq!(sh(&internet, runtime, script), "s\ndata: two");
}

#[on(standard)]
fn large_bodies_are_streamed_both_ways(runtime: &Runtime) {
    let internet = internet(runtime, HOSTS);
    let container =
        runtime.start(&bundle(&internet, "exec sleep 3600", Some(KEY)).volume("volume", &[]));
    let script = "cd /volume; head -c 48000000 /dev/zero >large; sha256sum <large | cut -c-64
            curl -sS -X POST -T large https://api.example.com/upload; echo; curl -sS https://api.example.com/api/bomb | wc -c
            for stalled in $(seq 12); do curl -s https://api.example.com/api/bomb | { head -c1; sleep 3; } >/dev/null & done; wait";
    let said = container.sh(script).ok();
    let [own, theirs, size] = Vec::from_iter(said.lines())[..] else {
        panic!("{said}")
    };
    assert_eq!((own, size), (theirs, "67108864"));
    for pid in host::read(
        host::cgroups_named(&format!("{}-gateway", container.id))[0].join("cgroup.procs"),
    )
    .lines()
    {
        let peak = host::status_field(pid.parse().unwrap(), "VmHWM").unwrap();
        assert!(
            peak.trim_end_matches(" kB").parse::<u32>().unwrap() < 32 << 10,
            "{peak}"
        );
    }
}

#[on(standard)]
fn http2_is_rewritten_masked_and_judged(runtime: &Runtime) {
    let internet = internet(runtime, "");
    host::write(
        internet.folder.join("www/known"),
        format!("it is {KEY}\n"),
        0o644,
    );
    let words = [
        "-oL",
        "nghttpd",
        "--verbose",
        "--htdocs",
        "www",
        "--trailer",
        &format!("x-last: {KEY}"),
        "8443",
        "server.key",
        "server.pem",
    ];
    let server = internet
        .network
        .outside(Cmd::new("stdbuf").args(words))
        .in_folder(&internet.folder)
        .spawn();
    server.stdout.wait_for("listen");
    let script = r#"ask() { curl -sS --http2 -H "X-Api-Key: $API_KEY" -w '%{http_version} %{http_code}\n' "$@"; }
            url=https://api.example.com:8443/known
            ask -Z $url $url $url 2>/dev/null | sort | uniq -c | sed "s/$API_KEY/PLACEHOLDER/; s/^ *//"
            nghttp -v $url | grep -c "x-last: $API_KEY"; ask -o /dev/null -H Host:other.test $url"#;
    assert_eq!(
        sh(&internet, runtime, script),
        "3 2 200\n3 it is PLACEHOLDER\n1\n2 421"
    );
    assert_eq!(
        server
            .stdout
            .text()
            .matches(&format!("sensitive) x-api-key: {KEY}"))
            .count(),
        3
    );
}

#[on(standard)]
fn a_host_whose_certificate_does_not_hold_gets_nothing(runtime: &Runtime) {
    let internet = internet(runtime, "");
    let script = r#"curl -sSk -H "X-Api-Key: $API_KEY" https://$0/api/whoami"#;
    let misnamed = sandbox(
        &internet,
        runtime,
        "--allow a.b.example.com --secret API_KEY@a.b.example.com",
    );
    misnamed
        .args(["sh", "-c", script, "a.b.example.com"])
        .run()
        .fails("curl:");
    runtime.tier_policy("[gateway]\nresolvers = ['203.0.113.53']");
    sandbox(&internet, runtime, "")
        .args(["sh", "-c", script, "api.example.com"])
        .run()
        .fails("curl:");
    assert!(!internet.folder.join("api.log").exists() && uses(runtime).is_empty());
    let id = runtime.audit().pop().unwrap()["id"]
        .as_str()
        .unwrap()
        .to_owned();
    assert_contains(
        &runtime.cmd(["why", &id]).run().ok(),
        "set ca_file under [gateway]",
    );
}

#[on(standard)]
fn other_protocols_to_its_host_pass_unless_they_are_in_tls_on_the_secrets_port(runtime: &Runtime) {
    let internet = internet(runtime, "");
    let script = "exec 3<>/dev/tcp/api.example.com/25; head -1 <&3
            openssl s_client -alpn imap -connect api.example.com:443 </dev/null >/dev/null 2>&1; echo $?";
    assert_eq!(sh(&internet, runtime, script), "220 hello\n1");
    sh(
        &internet,
        runtime,
        "! PATH= /bin/busybox wget -q https://api.example.com/",
    );
    assert_contains(
        &host::read(runtime.path("audit.jsonl")),
        "too old for a secret's host",
    );
    let elsewhere = internet.sandbox(
        runtime.stockade(),
        "--allow api.example.com:* --secret API_KEY@api.example.com:8443",
    );
    assert_eq!(
        elsewhere
            .env("API_KEY", KEY)
            .args(["bash", "-c", &format!("{script}; {WHOAMI}")])
            .run()
            .ok(),
        "220 hello\n0\nwho?"
    );
}
