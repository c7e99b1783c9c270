//! `stockade kill`.

use nix::sys::signal::Signal;

use super::Global;
use base::error::{Context, Result};
use runtime::container;
use sys::process::LAST_SIGNAL;

/// The first real-time signal that glibc leaves to programs.
const RTMIN: i32 = 34;

#[derive(clap::Args)]
pub struct Args {
    /// Signal every process, and not only the first
    #[arg(short, long)]
    all: bool,
    /// The container's id
    id: String,
    /// A name, such as KILL or SIGRTMIN+3, or a number
    #[arg(default_value = "TERM")]
    signal: String,
}

pub fn run(args: Args, global: &Global) -> Result<u8> {
    let signal =
        parse(&args.signal).with_context(|| format!("unknown signal {:?}", args.signal))?;
    let store = global.store()?;
    if let Some(earlier) = super::earlier_release(&store.get(&args.id)?)? {
        return earlier.take_over();
    }
    container::kill(&store, &args.id, signal, args.all).map(|()| 0)
}

pub fn parse(text: &str) -> Option<i32> {
    let upper = text.to_ascii_uppercase();
    let name = upper.strip_prefix("SIG").unwrap_or(&upper);
    let offset = |rest: &str| match rest {
        "" => Some(0),
        _ => rest.parse::<i8>().ok().map(i32::from),
    };
    let named = format!("SIG{name}").parse::<Signal>();
    let number = match name.split_at_checked(5) {
        Some(("RTMIN", rest)) => RTMIN + offset(rest)?,
        Some(("RTMAX", rest)) => LAST_SIGNAL + offset(rest)?,
        _ => text.parse().or(named.map(|it| it as i32)).ok()?,
    };
    (0..=LAST_SIGNAL).contains(&number).then_some(number)
}

#[cfg(test)]
mod tests {
    use super::parse;

    #[test]
    fn a_signal_is_a_name_or_a_number() {
        assert_eq!(["9", "kill", "SIGKILL"].map(parse), [Some(9); 3]);
        assert_eq!(["SIGRTMIN+3", "rtmax"].map(parse), [Some(37), Some(64)]);
        assert_eq!(["65", "-1", "KIL", ""].map(parse), [None; 4]);
    }
}
