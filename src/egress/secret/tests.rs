use std::rc::Rc;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE};
use proptest::prelude::*;

use super::*;

fn secret(entry: &str, value: &str) -> Secret {
    let grant = grants(entry).remove(0);
    Secret::new(grant, &Value::new(value).unwrap(), &[7; 16])
}

fn grants(entries: &str) -> Vec<Grant> {
    list(entries.split(' ')).unwrap()
}

fn shown(grants: &[Grant]) -> String {
    Vec::from_iter(grants.iter().map(Grant::to_string)).join(" ")
}

#[test]
fn entries_are_spelled_as_rules_are_and_a_name_that_comes_twice_is_one_secret() {
    let entries = "A@API.example.com.,bücher.test:8443 B@b.test A@api.example.com,c.test";
    let expected = "A@api.example.com,xn--bcher-kva.test:8443,c.test B@b.test";
    assert_eq!(shown(&grants(entries)), expected);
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
        assert!(error.starts_with("entry 2: "), "{error}");
        assert!(error.contains("API_KEY@api.example.com"), "{error}");
        assert!(!error.contains("canary"), "{error}");
    }
}

#[test]
fn a_secret_in_two_lists_keeps_the_hosts_of_both_and_stays_a_secret() {
    let a = grants("A@a.test,b.test,c.test:1 B@a.test C@a.test");
    let b = grants("A@b.test:2,c.test,d.test B@b.test D@d.test");
    let expected = "A@b.test:2,c.test:1 B (for no host) D@d.test C@a.test";
    assert_eq!(shown(&in_both(&a, &b)), expected);
}

#[test]
fn a_placeholder_is_long_enough_and_its_own() {
    let short = secret("A@a.test", "four");
    let long = secret("B@a.test", &"x".repeat(100));
    assert_eq!([short.placeholder.len(), long.placeholder.len()], [25, 100]);
    assert!(!long.placeholder.starts_with(&short.placeholder));
    let reseeded = Secret::new(short.grant, &Value::new("four").unwrap(), &[8; 16]);
    assert_ne!(reseeded.placeholder, short.placeholder);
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

fn masker(pairs: &[(&str, &str)]) -> Masker {
    let mask = |&(from, to): &(&str, &str)| Mask::new(from.into(), to.into()).into();
    Masker::new(Masks::new(pairs.iter().map(mask).collect()).into())
}

#[test]
fn only_what_may_begin_a_value_is_held_and_only_a_few_letters_are_let_go() {
    let mut masker = masker(&[("secret", "PLACEHOLDER")]);
    assert_eq!(masker.push(b"data: yes", false), b"data: ye");
    assert_eq!([masker.release(), masker.release()], [&b"s"[..], b""]);
    assert_eq!([masker.push(b"ecr", false), masker.release()], [b""; 2]);
    assert_eq!(masker.push(b"et se", false), b"LACEHOLDER ");
    assert_eq!(masker.release(), b"se");
    assert_eq!(masker.push(b"t sec", true), b"t sec");
}

#[test]
fn a_value_that_ends_where_another_begins_does_not_uncover_that() {
    let mut masker = masker(&[("zzzs", "1111"), ("secret", "222222")]);
    assert_eq!(masker.masks.hide(b"zzzsecret!"), b"111122222!");
    assert_eq!(masker.push(b"zzzs", false), b"1111");
    assert_eq!(masker.push(b"ecre", false), b"");
    assert_eq!(masker.push(b"t!", false), b"22222!");
}

#[test]
fn a_value_that_overlaps_itself_is_masked_both_times() {
    assert_eq!(
        masker(&[("abca", "1234")]).masks.hide(b"abcabca"),
        b"1234234"
    );
}

#[test]
fn no_placeholder_can_begin_within_another() {
    let placeholder = secret("A@a.test", &"v".repeat(4096)).placeholder;
    assert_eq!(placeholder.rfind(&placeholder[..1]), Some(0));
}

const VALUE: &str = "sk/Op+en&Se\"sa\\me%41?>>?~n";
const PLACEHOLDER: &str = "stockade_abcdefghijklmnopq";

fn masks_for_value() -> Rc<Masks> {
    let masks = Mask::all_for(VALUE.as_bytes(), PLACEHOLDER.as_bytes());
    Masks::new(masks.into_iter().map(Rc::new).collect()).into()
}

/// What becomes of `text`, which has to be the same whole and byte by byte.
#[track_caller]
fn masked(text: &str, keeps_length: bool) -> String {
    let [whole, in_pieces] = [text.len(), 1].map(|size| {
        let mut masker = Masker::new(masks_for_value());
        masker.keeps_length = keeps_length;
        let pieces = text.as_bytes().chunks(size);
        let mut out = Vec::from_iter(pieces.flat_map(|it| masker.push(it, false)));
        out.extend(masker.push(b"", true));
        String::from_utf8(out).unwrap()
    });
    assert_eq!(whole, in_pieces);
    whole
}

fn spelled(text: &str, spell: impl Fn(u8) -> String) -> String {
    text.bytes().map(spell).collect()
}

#[test]
fn a_value_is_masked_in_any_case_and_escape() {
    let json = |text: &str| {
        let quoted = serde_json::to_string(text).unwrap();
        quoted.trim_matches('"').replace('/', "\\/")
    };
    let url = |text: &str| {
        spelled(text, |it| match it.is_ascii_alphanumeric() {
            true => char::from(it).into(),
            false => format!("%{it:02X}"),
        })
    };
    let html = VALUE
        .replace('&', "&amp;")
        .replace('"', "&quot;")
        .replace('>', "&gt;")
        .replace('/', "&sol;");
    for text in [
        VALUE.into(),
        VALUE.to_uppercase(),
        VALUE.replace('+', " "),
        url(VALUE),
        url(&url(VALUE)),
        json(VALUE),
        json(&json(VALUE)),
        url(&json(VALUE)),
        url(&html),
        html.replace('&', "\\u0026"),
        html,
        spelled(VALUE, |it| format!("\\u{it:04x}")),
        spelled(VALUE, |it| format!("\\x{it:02x}")),
        spelled(VALUE, |it| format!("\\{it:03o}")),
        spelled(VALUE, |it| format!("&#{it};")),
        spelled(VALUE, |it| format!("&#X{it:X};")),
        spelled(VALUE, |it| format!("={it:02X}")),
    ] {
        let padded = format!("<{PLACEHOLDER:0<0$}>", text.len());
        let text = format!("<{text}>");
        assert_eq!(masked(&text, true), padded, "{text}");
        assert_eq!(masked(&text, false), format!("<{PLACEHOLDER}>"), "{text}");
    }
}

#[test]
fn a_value_is_masked_in_hex_and_in_wide_characters() {
    let spellings: [fn(u8) -> String; 5] = [
        |it| format!("{it:02x}"),
        |it| format!("{it:02x}:"),
        |it| format!("{it:02x} "),
        |it| format!("{}\0", char::from(it)),
        |it| format!("\0\0\0{}", char::from(it)),
    ];
    for spell in spellings {
        let text = spelled(VALUE, spell);
        assert_eq!(masked(&text, false), spelled(PLACEHOLDER, spell));
    }
}

#[test]
fn a_value_is_masked_in_base64_wherever_it_begins_and_however_that_is_wrapped() {
    for (before, engine) in [
        ("", STANDARD),
        ("a", URL_SAFE),
        ("ab", STANDARD),
        ("abc", URL_SAFE),
    ] {
        let encoded = engine.encode(format!("{before}{VALUE} and more"));
        for end in [
            "\n",
            "\r\n",
            "\\n",
            "\\r\\n",
            "\\\\n",
            "%0A",
            "&#13;&#10;",
            "\n    ",
            "=\r\n",
        ] {
            for width in 1..=encoded.len() {
                let lines = encoded.as_bytes().chunks(width);
                let wrapped = Vec::from_iter(lines.map(String::from_utf8_lossy)).join(end);
                let text = masked(&wrapped, false).replace(end, "");
                let standard = text.replace('-', "+").replace('_', "/");
                let decoded = STANDARD.decode(standard).unwrap();
                let decoded = String::from_utf8_lossy(&decoded);
                assert!(
                    decoded.contains(&PLACEHOLDER[1..25]) && decoded.ends_with(" and more"),
                    "{width} {end:?}: {decoded}"
                );
            }
        }
    }
}

#[test]
fn a_short_value_is_not_taken_for_a_word_and_an_event_is_not_held_back() {
    let text = b"Test, TEST, t est";
    assert_eq!(masker(&[("test", "1234")]).masks.hide(text), text);
    let event = b"data: sk/Op+en\n\n";
    assert_eq!(Masker::new(masks_for_value()).push(event, false), event);
}

#[test]
fn a_text_that_can_be_read_in_countless_ways_is_still_searched() {
    let value = "\\".repeat(60) + "x";
    let text = b"\\".repeat(150);
    assert_eq!(masker(&[(&value, "other")]).masks.hide(&text), text);
}

proptest! {
    #[test]
    fn however_a_stream_is_cut_it_is_masked_as_the_whole_would_be(pieces in prop::collection::vec("[abc]{0,7}", 0..12), pauses: bool) {
        let mut masker = masker(&[("abca", "1111"), ("abcab", "2222"), ("bcabcc", "3333")]);
        let mut out = Vec::new();
        for piece in &pieces {
            out.extend(masker.push(piece.as_bytes(), false));
            out.extend(if pauses { masker.release() } else { Vec::new() });
        }
        out.extend(masker.push(b"", true));
        let whole = masker.masks.hide(pieces.concat().as_bytes());
        prop_assert!(out == whole || pauses && out.len() == whole.len() && out.iter().zip(&whole).all(|(a, b)| a == b || b.is_ascii_digit()));
    }
}
