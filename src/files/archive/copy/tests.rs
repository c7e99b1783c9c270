//! What only a sandbox whose init was taken over would send.

use std::fs;
use std::os::unix::fs::MetadataExt;

use super::*;

fn entry(path: &str, kind: Kind) -> Entry {
    Entry {
        path: path.into(),
        is_shared: true,
        kind,
        ..Entry::default()
    }
}

/// Receives a folder into `target`, and returns what was skipped.
fn receive(target: &Path, entries: &[Entry]) -> Result<Vec<String>> {
    let mut skipped = Vec::new();
    let note = &mut |it: Error| skipped.push(it.to_string());
    let mut receiver = Receiver::on_host(Target::new(target, None), &host::make_link, note);
    receiver.begin(&entry("", Kind::Folder))?;
    for entry in entries {
        receiver.begin(entry)?;
        if matches!(entry.kind, Kind::File(_)) {
            receiver.end(Some(0))?;
        }
    }
    receiver.finish()?;
    drop(receiver);
    Ok(skipped)
}

#[test]
fn no_name_leads_out_of_the_target() {
    let scratch = tempfile::tempdir().unwrap();
    let (target, outside) = (scratch.path().join("target"), scratch.path().join("out"));
    for path in ["../out", outside.to_str().unwrap(), "link/out", "", "."] {
        let link = entry("link", Kind::Link(scratch.path().into()));
        let received = receive(&target, &[link, entry(path, Kind::File(0))]);
        assert!(received.is_err() && !outside.exists(), "{path}");
    }
}

#[test]
fn a_hard_link_is_made_only_to_a_file_of_the_same_copy() {
    let scratch = tempfile::tempdir().unwrap();
    fs::write(scratch.path().join("secret"), "").unwrap();
    let link = |path, first: &str| entry(path, Kind::HardLink(first.into()));
    let own = entry("own", Kind::File(0));
    let entries = [own, link("a", "own"), link("b", "secret")];
    let refusal = "\"b\": it is a hard link to a file that was not copied";
    assert_eq!(receive(scratch.path(), &entries).unwrap(), [refusal]);
    let names = |name| fs::metadata(scratch.path().join(name)).unwrap().nlink();
    assert_eq!((names("own"), names("secret")), (2, 1));
}

#[test]
fn the_caller_makes_no_link_outside_the_folder_that_it_is_shown() {
    let scratch = tempfile::tempdir().unwrap();
    fs::create_dir(scratch.path().join("target")).unwrap();
    let folder = fs::File::open(scratch.path().join("target")).unwrap();
    let make = |name: &str| host::make_link(folder.as_fd(), name.as_ref(), ".".as_ref());
    make("own").unwrap();
    for name in ["../out", "own/out", "own/", "..", ""] {
        assert!(make(name).is_err(), "{name}");
    }
}

#[test]
fn a_stream_is_whole_only_with_its_last_byte_and_has_no_unknown_or_huge_record() {
    let (sent, skipped) = (&mut stream::Writer(Vec::new()), &mut drop);
    let source = Source::Stream(&mut "bytes".as_bytes());
    Sender::new(sent, skipped).send(source).unwrap();
    let read = |mut bytes: &[u8], out: &mut Vec<u8>| {
        stream::read(&mut bytes, &mut plain::Writer::new(out))
    };
    for end in 0..=sent.0.len() {
        let out = &mut Vec::new();
        let is_whole = read(&sent.0[..end], out).unwrap();
        assert_eq!(is_whole, end == sent.0.len());
        assert!(!is_whole || out == b"bytes");
    }
    assert!(read(&[0; 13], &mut Vec::new()).is_err());
    assert!(read(&[2; 13], &mut Vec::new()).is_err());
}
