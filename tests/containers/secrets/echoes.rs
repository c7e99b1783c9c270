//! A host that gives the value back in parts, or in another spelling.

use super::*;

const ASK: &str =
    r#"ask() { path=$1; shift; curl -sS $version "$@" https://api.example.com:8443/$path; }"#;

#[on(standard)]
fn no_range_brings_a_piece_of_the_value(runtime: &Runtime) {
    let internet = internet(runtime, "");
    let _files = serve_files(&internet);
    let padding = "-".repeat(50_000);
    host::write(
        internet.folder.join("www/stored"),
        format!("{padding}{KEY}{padding}"),
        0o644,
    );
    let script = format!(
        r#"{ASK}
            echo $API_KEY
            for version in --http1.1 --http2; do
                key="X-Api-Key: $API_KEY"
                ask echo -H "$key" -r 0-19; ask echo -H "$key" -r 20-; echo
                ask echo -H "$key" -r 0-30 -H 'If-Range: "now"'; ask echo -H "$key" -r -7; echo
                ask echo -H "$key" -H 'x-ms-range: bytes=0-4'; ask echo -H "$key" -H 'x-ms-range: bytes=5-'; echo
                ask echo -H "$key" -r 0-9,10-99; echo
                ask echo -H "$key" -r 3-9 -H 'If-Range: "earlier"'; echo
                ask stored -r 50000-50001; ask stored -r 50002-50030; ask stored -r -50007 | tr -d -; echo
                for way in '-H X-Range:bytes=0-9' '-H X-Range:bytes=0-9,10-19' '-r 0-9 -X POST' '-H Range:letters=0-9'; do
                    ask echo -H "$key" $way -o /dev/null -w '%{{http_code}} '
                done; echo
            done"#
    );
    let said = sh(&internet, runtime, &script);
    let (placeholder, rest) = said.split_once('\n').unwrap();
    let each = "PLACEHOLDER\n".repeat(6) + "502 502 502 502";
    assert_eq!(
        rest.replace(placeholder, "PLACEHOLDER").trim(),
        format!("{each} \n{each}")
    );
}

#[on(standard)]
fn a_download_that_is_resumed_or_in_parts_has_the_right_bytes_and_fetches_little_twice(
    runtime: &Runtime,
) {
    let internet = internet(runtime, "");
    let _files = serve_files(&internet);
    let script = format!(
        r#"{ASK}
            for version in --http1.1 --http2; do
                ask file >whole; sha256sum <whole
                head -c 1900000 whole >resumed; ask file -C - -o resumed; sha256sum <resumed
                {{ ask file -r 0-0; ask file -r 1-999999; ask file -r 1000000-1999990; ask file -r -9; }} | sha256sum
                ask file -r 2000000- -w '%{{http_code}} %header{{content-range}}\n'
                url=https://api.example.com:8443/file
                ask file -r 70000-70009 -o /dev/null -o /dev/null $url -w '%{{http_code}} %header{{content-range}} %{{num_connects}}\n'
            done"#
    );
    let make = Cmd::new("sh").args([
        "-c",
        "head -c 2000000 /dev/urandom | tee www/file | sha256sum",
    ]);
    let sum = make.in_folder(&internet.folder).run().ok();
    let each = format!(
        "{sum}\n{sum}\n{sum}\n416 bytes */2000000\n206 bytes 70000-70009/2000000 1\n206 bytes 70000-70009/2000000 0"
    );
    for value in [KEY, "short/key"] {
        let said = sandbox(&internet, runtime, "")
            .env("API_KEY", value)
            .args(["bash", "-c", &script])
            .run()
            .ok();
        assert_eq!(said, format!("{each}\n{each}"));
    }
    let parts = host::read(internet.folder.join("parts.log"));
    assert!(
        parts
            .lines()
            .map(|it| it.parse::<u64>().unwrap())
            .sum::<u64>()
            < 4 * 2_150_000,
        "{parts}"
    );
}

#[on(standard)]
fn no_spelling_that_a_server_gives_the_value_uncovers_it(runtime: &Runtime) {
    let internet = internet(runtime, "");
    let value = "sk/Canary+7Qm2&Lx9\"Vd4?>>?~Hs8Zr1Nb6Tc3=";
    let client = ["/usr/bin/python3", "-c", include_str!("echoes.py")];
    let plain = internet.sandbox(runtime.stockade(), "--allow api.example.com -e API_KEY");
    // Each spelling decodes to the variable: without a secret to the value, and with one to the placeholder.
    for (command, last) in [(plain, "200"), (sandbox(&internet, runtime, ""), "502")] {
        assert_eq!(command.env("API_KEY", value).args(client).run().ok(), last);
    }
}
