use super::*;

/// The same, however the bytes are cut up.
#[track_caller]
fn hosts(bytes: &[u8]) -> Result<Vec<String>, Unreadable> {
    let (whole, gone) = replay(bytes, bytes.len());
    for piece in [1, 7] {
        assert_eq!(replay(bytes, piece).0, whole, "in pieces of {piece}");
    }
    assert_eq!(gone == bytes.len(), whole.is_ok());
    whole
}

fn with_length(width: usize, bytes: &[u8]) -> Vec<u8> {
    [&bytes.len().to_be_bytes()[8 - width..], bytes].concat()
}

/// With a key share of X25519MLKEM768's size and an outer ECH extension, in records of `record` bytes.
/// Like busybox's, it lists no signature algorithms.
fn client_hello(name: &str, record: usize) -> Vec<u8> {
    let extension =
        |kind: u16, body: &[u8]| [&kind.to_be_bytes()[..], &with_length(2, body)].concat();
    let (key, inner) = (with_length(2, &[1; 32]), with_length(2, b"inner.test"));
    let names = [vec![0], with_length(2, name.as_bytes())].concat();
    let extensions = [
        extension(51, &with_length(2, &extension(0x11ec, &[7; 1216]))),
        extension(0xfe0d, &[vec![0, 0, 1, 0, 1, 9], key, inner].concat()),
        extension(0, &with_length(2, &names)),
    ];
    let start = [&[3, 3][..], &[5; 32], &[0, 0, 2, 0x13, 1, 1, 0]].concat();
    let body = [start, with_length(2, &extensions.concat())].concat();
    let message = [&[1][..], &with_length(3, &body)].concat();
    let in_record = |part| [&[0x16, 3, 1][..], &with_length(2, part)].concat();
    message.chunks(record).flat_map(in_record).collect()
}

#[test]
fn a_client_hello_is_reassembled_and_judged_by_its_outer_name() {
    for record in [16_384, 100] {
        let hello = client_hello("Outer.Test", record);
        assert_eq!(hosts(&hello).unwrap(), ["outer.test"]);
        assert_eq!(replay(&hello[..hello.len() - 1], 1), (Ok(Vec::new()), 0));
    }
    assert!(hosts(&client_hello("a.test\0b.test", 500)).is_err());
    for version in [0, 2, 4] {
        let mut hello = client_hello("a.test", 16_384);
        hello[1] = version;
        assert_ne!(hosts(&hello), Ok(Vec::new()), "version {version}");
    }
    let alert = vec![0x15, 3, 3, 0, 2, 1, 90];
    assert!(hosts(&[alert, client_hello("a.test", 500)].concat()).is_err());
}

#[test]
fn a_client_hello_with_a_wrong_length_never_passes_unnamed() {
    let hello = client_hello("a.test", 16_384);
    // The lengths of the extensions, of the server name's extension, of its list and of the name.
    for at in [51, hello.len() - 12, hello.len() - 10, hello.len() - 7] {
        for length in [hello[at] - 1, hello[at] + 1] {
            assert!(hosts(&[&hello[..at], &[length], &hello[at + 1..]].concat()).is_err());
        }
    }
}

#[test]
fn each_request_of_a_connection_is_judged_and_no_body_is() {
    let decoy = "GET / HTTP/1.1\r\nHost: decoy.test\r\n\r\n";
    let length = decoy.len();
    let requests = format!(
        "\r\nPOST / HTTP/1.1\r\nHost: A.test:80\r\nContent-Length: {length}\r\n\r\n{decoy}\
         PUT / HTTP/1.1\r\nhost: b.test\r\nTransfer-Encoding: chunked\r\n\r\n{length:x};a=b\r\n{decoy}\r\n0\r\nSum: 1\r\n\r\n\
         GET http://c.test/ HTTP/1.1\r\nHost: [2001:db8::1]\r\nUpgrade: websocket\r\n\r\n\
         CONNECT d.test:443 HTTP/1.0\n\n"
    );
    assert_eq!(
        hosts(requests.as_bytes()).unwrap(),
        ["a.test", "b.test", "c.test", "[2001:db8::1]", "d.test"]
    );
}

#[test]
fn a_request_that_servers_could_read_in_two_ways_is_denied() {
    for rest in [
        "Content-Length: 1\r\nContent-Length: 1\r\n\r\n",
        "Content-Length: +1\r\n\r\n",
        "Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n",
        "Transfer-Encoding: gzip, chunked\r\n\r\n",
        "Transfer-Encoding: chunked\r\n\r\n1;a\nb\r\nx\r\n",
        "Transfer-Encoding: chunked\r\n\r\n1\r\nxy\r\n",
        "Transfer-Encoding: chunked\r\n\r\n0\r\nHost: b.test\r\n\r\n",
        "Host: b.test\r\n\r\n",
        "Host : b.test\r\n\r\n",
        " folded\r\n\r\n",
        "A: b\nC: d\r\n\r\n",
        "\r\n\x01junk\r\n",
        "\r\nGET http://a.test@b.test/ HTTP/1.1\r\n\r\n",
    ] {
        let request = format!("POST / HTTP/1.1\r\nHost: a.test\r\n{rest}");
        assert!(hosts(request.as_bytes()).is_err(), "{rest:?}");
    }
    for line in [
        "GET  / HTTP/1.1",
        "GET\t/\thttp/1.1",
        "GET http://b.test/",
        "\u{80} / HTTP/1.1",
        " GET / HTTP/1.1",
    ] {
        let request = format!("{line}\r\nHost: b.test\r\n\r\n");
        assert!(hosts(request.as_bytes()).is_err(), "{line:?}");
    }
    let path = "a".repeat(2 * LONGEST);
    for method in ["GET".into(), "G".repeat(100) + "GET"] {
        let endless = format!("{method} /{path} HTTP/1.1\r\nHost: b.test\r\n\r\n");
        assert_eq!(replay(endless.as_bytes(), 4096).0, Err(TOO_LONG));
    }
}

#[test]
fn http2_is_judged_through_its_header_table_and_its_continuations() {
    let frame = |kind: u8, flags: u8, payload: &[u8]| {
        let length = &payload.len().to_be_bytes()[5..];
        [length, &[kind, flags, 0, 0, 0, 1], payload].concat()
    };
    let mut encoder = loona_hpack::Encoder::new();
    let [first, again, other] = ["a.test", "a.test", "b.test"]
        .map(|it| encoder.encode([(&b":authority"[..], it.as_bytes())]));
    let padded_with_priority = [&[2, 0, 0, 0, 0, 1][..], &first, &[0, 0]].concat();
    let frames = [
        http2::PREFACE.to_vec(),
        frame(4, 0, &[]),
        frame(1, 0x2c, &padded_with_priority),
        frame(0, 0, &[1; 300]),
        frame(1, 4, &again),
        frame(1, 0, &other[..3]),
        frame(9, 4, &other[3..]),
    ];
    assert_eq!(
        hosts(&frames.concat()).unwrap(),
        ["a.test", "a.test", "b.test"]
    );
    assert!(hosts(&[&frames[..6].concat()[..], &frames[3]].concat()).is_err());
}

#[test]
fn another_protocol_is_never_held_back() {
    for bytes in [
        &b"PING"[..],
        b"SSH-2.0-x\r\nGET",
        b"\0\0\0\x08\x04\xd2\x16\x2f",
        b"get /key\r\n",
    ] {
        assert_eq!(hosts(bytes).unwrap(), [""; 0]);
    }
    let zeros = [0; 3 * LONGEST];
    assert_eq!(replay(&zeros, 4096), (Ok(Vec::new()), zeros.len()));
}
