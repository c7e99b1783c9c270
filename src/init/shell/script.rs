//! All that is said to a shell, in the language that bash, dash and BusyBox share.
//!
//! The shell is interactive, though it has no terminal. Such a shell survives a syntax error, and SIGINT takes it
//! back to its prompt with its state intact. A backslash keeps an alias from replacing a word, and `command` a function.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use nix::sys::signal::Signal;

use base::error::Result;
use runtime::backend::protocol::{Run, ShellCall};

pub const BASH: &[&str] = &[
    "bash",
    "--norc",
    "--noediting",
    "+o",
    "history",
    "+H",
    "+m",
    "-i",
];
/// BusyBox takes a child that ends while it waits at its prompt for the end of its input.
pub const SH: &[&str] = &["/bin/sh", "+m", "-o", "ignoreeof", "-i"];

/// Its prompts go nowhere.
pub const GREETING: &str = "exec 2>/dev/null; unset HISTFILE MAILCHECK TMOUT\n";

/// Makes the shell abandon a call once its foreground command has ended. After a plain SIGINT, bash would go on to the
/// next command unless that one had died of SIGINT too.
pub const ABANDON: Signal = Signal::SIGURG;

const MARK: &str = "stockade-status";

/// This program, for the user, the folder and the variables of `run`.
pub fn running(run: &Run, program: &[&str]) -> Run {
    Run {
        actor: run.actor.clone(),
        args: Vec::from_iter(program.iter().map(Into::into)),
        env: run.env.clone(),
        terminal: None,
        has_callers_terminal: false,
        is_merged: true,
        is_alone: false,
        is_job: false,
    }
}

/// After an unfinished `$(`, bash 5.2 corrupts its heap at the next quote that it parses, unless a syntax error at its
/// prompt has reset the parser first.
pub const RESET: &str = ";\n";

/// The line that runs a call. The text is sourced, so no mistake in it can swallow what follows.
pub fn order(number: u64, [input, output, errors, text]: &[String; 4]) -> String {
    let signal = ABANDON.as_str().trim_start_matches("SIG");
    let trap = format!(r"\command trap '\command set +e; \command kill -INT $$' {signal}");
    let question = asking(number, "\"$?\"");
    format!(r"{trap}; \. {text} <{input} >{output} 2>{errors}; {question}")
}

/// The line that has the shell say its status. It has no quotes, since it may come before a [`RESET`].
pub fn question(number: u64) -> String {
    asking(number, "$?")
}

/// A `set -e` that lasted would end the shell at a later call's failure.
fn asking(number: u64, status: &str) -> String {
    format!("\\command echo {MARK} {number} {status}; \\command set +e\n")
}

/// The status, if this line of the shell's answers that question. A prompt may come before it.
pub fn answer(line: &[u8], number: u64) -> Option<u8> {
    let line = String::from_utf8_lossy(line);
    let (_, status) = line.rsplit_once(&format!("{MARK} {number} "))?;
    status.trim_end().parse().ok()
}

/// What the shell sources. `status` is the previous call's.
pub fn text(call: &ShellCall, status: u8) -> Result<Vec<u8>> {
    let mut text = Vec::new();
    let mut prepare = |command: &str, word: &OsStr| {
        let pieces = Vec::from_iter(word.as_bytes().split(|&byte| byte == b'\''));
        text.extend(format!(r"\command {command} '").bytes());
        text.extend(pieces.join(&br"'\''"[..]));
        text.extend(br"' || \return 126; ");
    };
    if let Some(folder) = &call.folder {
        prepare("cd", std::env::current_dir()?.join(folder).as_os_str());
    }
    call.exports.iter().for_each(|it| prepare("export", it));
    if status != 0 {
        // It sets `$?` with no new process.
        let function = format!("_stockade() {{ unset -f _stockade; return {status}; }}");
        text.extend(format!("{function}; _stockade && :; ").bytes());
    }
    text.extend(call.run.args.join(" ".as_ref()).as_bytes());
    text.push(b'\n');
    Ok(text)
}
