use proptest::prelude::*;

use super::*;

fn secret(entry: &str, value: &str) -> Secret {
    Secret::new(
        list([entry]).unwrap().remove(0),
        &Value::new(value).unwrap(),
        &[7; 16],
    )
}

fn shown(grants: &[Grant]) -> String {
    Vec::from_iter(grants.iter().map(Grant::to_string)).join(" ")
}

#[test]
fn entries_are_spelled_as_rules_are_and_a_name_that_comes_twice_is_one_secret() {
    let all = list([
        "A@API.example.com.,bücher.test:8443",
        "B@b.test",
        "A@api.example.com,c.test",
    ])
    .unwrap();
    assert_eq!(
        shown(&all),
        "A@api.example.com,xn--bcher-kva.test:8443,c.test B@b.test"
    );
}

#[test]
fn a_bad_entry_is_never_quoted() {
    for entry in [
        "canary",
        "K=canary@a.test",
        "canary-1@a.test",
        "1canary@a.test",
        "@canary.test",
        "K@",
        "K@canary.test,",
        "K@https://canary.test",
        "K@*.canary.test",
        "K@203.0.113.7",
        "K@canary.test:0",
        "K@a.test=canary",
    ] {
        let error = list(["GOOD@a.test", entry]).unwrap_err().to_string();
        assert!(
            error.starts_with("entry 2: ")
                && error.contains("API_KEY@api.example.com")
                && !error.contains("canary"),
            "{error}"
        );
    }
}

#[test]
fn a_secret_in_two_lists_keeps_the_hosts_of_both_and_stays_a_secret() {
    let [a, b] = [
        "A@a.test,b.test,c.test:1 B@a.test C@a.test",
        "A@b.test:2,c.test,d.test B@b.test D@d.test",
    ]
    .map(|it| list(it.split(' ')).unwrap());
    assert_eq!(
        shown(&in_both(&a, &b)),
        "A@b.test:2,c.test:1 B (for no host) D@d.test C@a.test"
    );
}

#[test]
fn a_placeholder_is_long_enough_and_its_own() {
    let (short, long) = (
        secret("A@a.test", "four"),
        secret("B@a.test", &"x".repeat(100)),
    );
    assert_eq!([short.placeholder.len(), long.placeholder.len()], [25, 100]);
    assert!(!long.placeholder.starts_with(&short.placeholder));
    assert_ne!(
        Secret::new(short.grant, &Value::new("four").unwrap(), &[8; 16]).placeholder,
        short.placeholder
    );
}

#[test]
fn a_value_is_hidden_where_it_recurs_without_being_stored() {
    let secrets = [
        secret("A@a.test", "open-sesame"),
        secret("B@a.test", "open-sesame-twice"),
    ];
    let [a, b] = secrets.each_ref().map(|it| &it.placeholder);
    let hidden =
        |entry: &str| String::from_utf8(hide_variable(&secrets, entry.as_bytes())).unwrap();
    assert_eq!(
        hidden("URL=é:open-sesame@open-sesame-twiceopen-sesame"),
        format!("URL=é:{a}@{b}{a}")
    );
    assert_eq!(hidden("A=another"), format!("A={a}"));
    assert_eq!(hidden("AB=sesame-open"), "AB=sesame-open");
    assert!(!serde_json::to_string(&secrets).unwrap().contains("sesame"));
}

fn masker(pairs: &[(&str, &str)]) -> (Masker, Vec<Swap>) {
    let swaps = Vec::from_iter(pairs.iter().map(|&(from, to)| Swap {
        from: from.into(),
        to: to.into(),
    }));
    (Masker::new(swaps.clone().into()), swaps)
}

#[test]
fn only_what_may_begin_a_value_is_held_and_only_a_few_letters_are_let_go() {
    let mut masker = masker(&[("secret", "PLACEHOLDER")]).0;
    assert_eq!(masker.push(b"data: yes", false), b"data: ye");
    assert_eq!([masker.release(), masker.release()], [&b"s"[..], b""]);
    assert_eq!([masker.push(b"ecr", false), masker.release()], [b""; 2]);
    assert_eq!(masker.push(b"et se", false), b"LACEHOLDER ");
    assert_eq!(
        [masker.release(), masker.push(b"t sec", true)],
        [&b"se"[..], b"t sec"]
    );
}

#[test]
fn a_value_that_ends_where_another_begins_does_not_uncover_that() {
    let (mut masker, swaps) = masker(&[("zzzs", "1111"), ("secret", "222222")]);
    assert_eq!(swap(&swaps, b"zzzsecret!"), b"111122222!");
    assert_eq!(
        [
            masker.push(b"zzzs", false),
            masker.push(b"ecre", false),
            masker.push(b"t!", false)
        ],
        [&b"1111"[..], b"", b"22222!"]
    );
}

#[test]
fn a_value_that_overlaps_itself_is_masked_both_times() {
    assert_eq!(swap(&masker(&[("abca", "1234")]).1, b"abcabca"), b"1234234");
}

#[test]
fn no_placeholder_can_begin_within_another() {
    let placeholder = secret("A@a.test", &"v".repeat(4096)).placeholder;
    assert_eq!(placeholder.rfind(&placeholder[..1]), Some(0));
}

proptest! {
    #[test]
    fn however_a_stream_is_cut_it_is_masked_as_the_whole_would_be(pieces in prop::collection::vec("[abc]{0,7}", 0..12), pauses: bool) {
        let (mut masker, swaps) = masker(&[("abca", "1111"), ("abcab", "2222"), ("bcabcc", "3333")]);
        let mut out = Vec::new();
        for piece in &pieces {
            out.extend(masker.push(piece.as_bytes(), false));
            out.extend(if pauses { masker.release() } else { Vec::new() });
        }
        out.extend(masker.push(b"", true));
        let whole = swap(&swaps, pieces.concat().as_bytes());
        prop_assert!(out == whole || pauses && out.len() == whole.len() && out.iter().zip(&whole).all(|(a, b)| a == b || b.is_ascii_digit()));
    }
}
