//! Keeps a workload's text from acting on a terminal, or on a reader of lines.

/// Escapes the controls, the line separators, and the marks that reverse text.
pub fn printable(text: &str) -> String {
    let is_hidden = |c: char| {
        c.is_control()
            || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}')
            || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    let show = |c: char| match is_hidden(c) {
        true => c.escape_default().to_string(),
        false => c.into(),
    };
    text.chars().map(show).collect()
}

/// Like [`printable`], for a message whose line breaks are Stockade's own.
pub fn printable_lines(text: &str) -> String {
    Vec::from_iter(text.split('\n').map(printable)).join("\n")
}

/// Like [`printable`], and bounded, since a guest may say any amount.
pub fn from_guest(text: &str) -> String {
    printable(&String::from_iter(text.chars().take(2000)))
}

/// Like [`printable`], for a JSON text, which keeps its meaning: all but ASCII becomes `\uXXXX`, and DEL too.
pub fn printable_json(json: String) -> String {
    if json.is_ascii() && !json.contains('\x7f') {
        return json;
    }
    let escape = |unit: u16| match u8::try_from(unit) {
        Ok(byte) if byte < 0x7f => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    json.encode_utf16().map(escape).collect()
}
