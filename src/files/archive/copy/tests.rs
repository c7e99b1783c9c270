//! What only a sandbox whose init was taken over would send.

use std::fs;
use std::os::unix::fs::MetadataExt;

use super::*;

fn entry(path: &str, kind: Kind) -> Entry {
    Entry {
        path: path.into(),
        is_shared: true,
        ..Entry::bare(kind, Some(0o755))
    }
}

/// Receives a folder into `target`, and returns what was skipped.
fn receive(target: &Path, entries: &[Entry]) -> Result<Vec<String>> {
    let mut skipped = Vec::new();
    let note = &mut |it: Error| skipped.push(it.to_string());
    let mut receiver = Receiver::new(target, None, Side::Host, note);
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
    let skipped = receive(
        scratch.path(),
        &[own, link("a", "own"), link("b", "secret")],
    )
    .unwrap();
    assert_eq!(
        skipped,
        ["\"b\": it is a hard link to a file that was not copied"]
    );
    let names = |name| fs::metadata(scratch.path().join(name)).unwrap().nlink();
    assert_eq!((names("own"), names("secret")), (2, 1));
}
