use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::time::Duration;

use crate::command::Heard;
use crate::pool::Pool;
use crate::{Description, Options, Volume};
use base::process::{Ending, How};
use bundle::Binding;
use runtime::backend::protocol::Exit;

#[path = "../../tests/support/stored.rs"]
mod stored;

#[test]
fn nothing_in_a_stored_sandbox_or_pool_is_lost_in_reading_it() {
    stored::assert_nothing_is_lost("**/sandbox.json", |it| {
        serde_json::to_vec(&serde_json::from_slice::<Description>(it).unwrap()).unwrap()
    });
    stored::assert_nothing_is_lost("**/pool.json", |it| {
        let again = Pool::parse(it).unwrap().encode().unwrap();
        let mut again: serde_json::Value = serde_json::from_slice(&again).unwrap();
        // Release 0.1 wrote these two, which no pool could set.
        again["request"]["command"] = serde_json::json!([]);
        again["request"]["terminal"] = false.into();
        again.to_string().into_bytes()
    });
}

#[test]
fn a_variable_that_is_not_text_goes_with_each_command_and_the_last_of_a_name_counts() {
    let entries: [&[u8]; 4] = [b"A=1", b"B=\xff", b"A=\xff", b"B=text"];
    let env = Vec::from_iter(entries.map(|it| OsString::from_vec(it.into())));
    let options = Options {
        env: env.clone(),
        ..Options::default()
    };
    let (texts, others) = options.variables();
    assert_eq!(texts, ["B=text"]);
    assert_eq!(others, [env[2].clone()]);
}

#[test]
fn a_volume_takes_only_its_own_options() {
    let volume: Volume = "/:/data:ro,nolock".parse().unwrap();
    assert!(volume.read_only && volume.nolock && volume.destination == *"/data");
    for text in ["/", "/:data", "/:/data:z", "/:/data:ro,rw", "/absent:/data"] {
        assert!(text.parse::<Volume>().is_err(), "{text}");
    }
}

#[test]
fn a_commands_ending_names_the_cause_that_came_first() {
    let ending = |status: Option<u8>, is_late, was_killed, sandbox| {
        let heard = Heard {
            timeout: Some(Duration::from_secs(1)),
            has_started: true,
            is_late,
            exit: status.map(|status| Exit {
                status,
                ..Exit::default()
            }),
            ..Heard::default()
        };
        let ending = heard.ending(sandbox, was_killed, Binding::default());
        (ending.how, ending.status(), ending.reason.is_some())
    };
    let reclaimed = || Some(Ending::new(How::Reclaimed, "over"));
    assert_eq!(ending(Some(0), false, true, None), (How::Exited, 0, false));
    assert_eq!(ending(Some(3), false, true, None), (How::Exited, 3, true));
    assert_eq!(
        ending(Some(137), false, true, None),
        (How::OutOfMemory, 137, true)
    );
    assert_eq!(
        ending(Some(137), true, true, None),
        (How::Timeout, 124, true)
    );
    assert_eq!(
        ending(None, false, true, reclaimed()),
        (How::Reclaimed, 124, true)
    );
    assert_eq!(
        ending(None, true, false, reclaimed()),
        (How::Timeout, 124, true)
    );
    assert_eq!(ending(None, false, false, None), (How::Signaled, 137, true));
}
