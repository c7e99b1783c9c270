//! The protocol over real sockets and pipes, with seeded properties for what a guest may send.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::mpsc;
use std::thread;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::frame::{Frame, HEADER, Lane, MAX_PAYLOAD};
use super::lane::WINDOW;
use super::*;
use crate::error::Error;

/// What a program at one end of a session holds.
struct Peer {
    control: UnixStream,
    stdio: [File; 3],
}

fn session(side: Side) -> (Ends, Peer) {
    let (ours, control) = UnixStream::pair().unwrap();
    let [a, b, c] = [Lane::Stdin, Lane::Stdout, Lane::Stderr].map(|lane| {
        let (read, write) = rustix::pipe::pipe_with(rustix::pipe::PipeFlags::CLOEXEC).unwrap();
        if lane.is_output() == (side == Side::Guest) {
            (read, write)
        } else {
            (write, read)
        }
    });
    let ends = Ends {
        control: ours.into(),
        stdio: Some([a.0, b.0, c.0]),
    };
    let stdio = [a.1, b.1, c.1].map(File::from);
    (ends, Peer { control, stdio })
}

/// Runs a host and a guest, and returns both peers of each of `N` sessions.
fn connected<const N: usize>() -> [(Peer, Peer); N] {
    let (host_link, guest_link) = UnixStream::pair().unwrap();
    let (accepted, guests) = mpsc::channel();
    thread::spawn(move || {
        let mut mux = Mux::new(Side::Guest, guest_link.into()).unwrap();
        let mut accept = || {
            let (ends, peer) = session(Side::Guest);
            accepted.send(peer).unwrap();
            Ok(ends)
        };
        while mux.turn(Vec::new(), None, Some(&mut accept)).is_ok() {}
    });
    let mut mux = Mux::new(Side::Host, host_link.into()).unwrap();
    let hosts = [(); N].map(|()| {
        let (ends, peer) = session(Side::Host);
        mux.open(ends).unwrap();
        peer
    });
    thread::spawn(move || while mux.turn(Vec::new(), None, None).is_ok() {});
    hosts.map(|host| (host, guests.recv().unwrap()))
}

fn read_all(mut from: impl Read) -> Vec<u8> {
    let mut bytes = Vec::new();
    from.read_to_end(&mut bytes).unwrap();
    bytes
}

/// Why a host with one session gives up on a guest that sends `bytes` and never reads.
fn verdict_on(bytes: Vec<u8>) -> Error {
    let (host_link, mut guest) = UnixStream::pair().unwrap();
    let mut mux = Mux::new(Side::Host, host_link.into()).unwrap();
    let (ends, _peer) = session(Side::Host);
    mux.open(ends).unwrap();
    let sender = thread::spawn(move || {
        // The host hangs up early on most of what it is sent here.
        let _ = guest.write_all(&bytes);
        let _ = guest.shutdown(std::net::Shutdown::Write);
        guest
    });
    let error = loop {
        if let Err(error) = mux.turn(Vec::new(), None, None) {
            break error;
        }
    };
    drop(mux);
    sender.join().unwrap();
    error
}

fn encoded(session: u32, frames: &[Frame]) -> Vec<u8> {
    let mut bytes = Vec::new();
    frames.iter().for_each(|it| it.encode(session, &mut bytes));
    bytes
}

#[test]
fn a_stream_many_windows_long_arrives_unchanged() {
    let [(host, guest)] = connected();
    let sent = b"0123456789abcdefg".repeat(500_000);
    let [mut feed, result, _] = host.stdio;
    let [mut input, mut output, _] = guest.stdio;
    let copy = sent.clone();
    thread::spawn(move || feed.write_all(&copy).unwrap());
    thread::spawn(move || std::io::copy(&mut input, &mut output).unwrap());
    assert!(read_all(result) == sent);
}

#[test]
fn a_reader_that_stalls_holds_up_its_own_writer_and_nobody_else() {
    let [(_stalled, flooding), (mut host, mut guest)] = connected();
    rustix::io::ioctl_fionbio(&flooding.stdio[1], true).unwrap();
    let mut accepted = 0;
    for _ in 0..200 {
        accepted += (&flooding.stdio[1]).write(&[0; MAX_PAYLOAD]).unwrap_or(0);
        guest.control.write_all(b"x").unwrap();
        host.control.read_exact(&mut [0]).unwrap();
    }
    // The window, and a pipe on each side.
    let pipe = rustix::pipe::fcntl_getpipe_size(&flooding.stdio[1]).unwrap();
    let expected = WINDOW..=WINDOW + 2 * pipe;
    assert!(expected.contains(&accepted), "{accepted}");
}

#[test]
fn output_is_delivered_before_the_control_socket_closes() {
    let [(host, mut guest)] = connected();
    guest.stdio[2].write_all(&[7; 50_000]).unwrap();
    guest.control.write_all(b"exited").unwrap();
    // The pipes stay open, as they do when a process leaves a child behind.
    drop(guest.control);
    let expected = [b"exited", super::streams::COMPLETE].concat();
    assert_eq!(read_all(&host.control), expected);
    assert_eq!(rustix::io::ioctl_fionread(&host.stdio[2]), Ok(50_000));
}

#[test]
fn the_guest_learns_that_the_host_left_even_with_input_backed_up() {
    let [(mut host, guest)] = connected();
    host.stdio[0].write_all(&[0; WINDOW]).unwrap();
    drop(host.control);
    assert_eq!(read_all(&guest.control), b"");
}

#[test]
fn a_writer_whose_reader_is_gone_gets_a_broken_pipe() {
    let [(host, mut guest)] = connected();
    drop(host.stdio);
    let error = std::io::copy(&mut std::io::repeat(0), &mut guest.stdio[1]).unwrap_err();
    assert_eq!(error.kind(), std::io::ErrorKind::BrokenPipe);
}

#[test]
fn the_host_hangs_up_on_a_guest_that_breaks_a_rule() {
    let full = Frame::Data(Lane::Stdout, &[0; MAX_PAYLOAD]);
    let too_long = Frame::Data(Lane::Stdout, &[0; MAX_PAYLOAD + 1]);
    let end = Frame::End(Lane::Stdout);
    let cases = [
        (encoded(1, &[full]), "the link closed"),
        (encoded(2, &[Frame::Open]), "tried to open a session"),
        (encoded(2, &[full]), "unknown session"),
        (encoded(1, &[full; 32]), "without credit"),
        (encoded(1, &[Frame::Data(Lane::Stdin, b"x")]), "wrong way"),
        (encoded(1, &[Frame::Credit(Lane::Stdin, 1)]), "never sent"),
        (encoded(1, &[end, full]), "after the end"),
        (encoded(1, &[too_long]), "65537 bytes"),
    ];
    for (bytes, expected) in cases {
        let verdict = verdict_on(bytes).to_string();
        assert!(verdict.contains(expected), "{verdict:?} lacks {expected:?}");
    }
}

#[test]
fn a_peer_of_another_version_is_named_as_such() {
    let mut theirs = greeting::ours();
    assert_eq!(greeting::check(theirs, "the guest"), Ok(()));
    theirs[8] = 99;
    let error = greeting::check(theirs, "the guest").unwrap_err();
    let error = error.to_string();
    assert!(error.starts_with("the guest speaks protocol 99"));
}

/// Mostly valid headers, since bytes drawn evenly would never get past the first one.
fn plausible_frames() -> impl Strategy<Value = Vec<u8>> {
    let value = prop_oneof![6 => Just(0u32), 3 => 1..300u32, 1 => any::<u32>()];
    let session = prop_oneof![9 => Just(1u32), 1 => 0..3u32];
    let frame = (1..8u8, 0..6u8, session, value).prop_map(|(kind, lane, session, value)| {
        let payload = vec![b'x'; if kind == 3 { value as usize % 300 } else { 0 }];
        let [session, value] = [session, value].map(u32::to_le_bytes);
        [&[kind, lane][..], &session, &value, &payload].concat()
    });
    prop::collection::vec(frame, 0..12).prop_map(|frames| frames.concat())
}

fn guest_bytes() -> impl Strategy<Value = Vec<u8>> {
    let noise = prop::collection::vec(any::<u8>(), 0..200);
    prop_oneof![plausible_frames(), noise]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(0x5f0c_cade),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn whatever_decodes_encodes_to_the_same_bytes(bytes in guest_bytes()) {
        let (mut rest, mut again) = (&bytes[..], Vec::new());
        while let Ok(Some((session, frame, after))) = Frame::decode(rest) {
            frame.encode(session, &mut again);
            rest = after;
        }
        prop_assert_eq!(&again[..], &bytes[..bytes.len() - rest.len()]);
    }

    #[test]
    fn the_decoder_never_waits_for_more_than_one_frame(mut bytes in guest_bytes()) {
        bytes.extend_from_slice(&[0; HEADER + MAX_PAYLOAD]);
        prop_assert_ne!(Frame::decode(&bytes), Ok(None));
    }

    #[test]
    fn a_frame_that_is_cut_short_is_awaited(payload in prop::collection::vec(any::<u8>(), 1..99), cut: prop::sample::Index) {
        let bytes = encoded(1, &[Frame::Data(Lane::Stdout, &payload)]);
        prop_assert_eq!(Frame::decode(&bytes[..cut.index(bytes.len())]), Ok(None));
    }

    #[test]
    fn no_bytes_from_a_guest_panic_or_hang_the_host(bytes in guest_bytes()) {
        let mut rest = &bytes[..];
        while let Ok(Some((_, _, after))) = Frame::decode(rest) {
            rest = after;
        }
        let malformed = Frame::decode(rest).is_err();
        let verdict = verdict_on(bytes).to_string();
        prop_assert!(!(malformed && verdict == "the link closed"), "a bad frame went unnoticed");
    }
}
