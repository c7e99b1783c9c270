//! Environment variables, each as `NAME=VALUE`.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

/// This process's.
pub fn own() -> Vec<OsString> {
    Vec::from_iter(std::env::vars_os().map(|(name, value)| [name, value].join("=".as_ref())))
}

/// The name and the value.
pub fn split<T: AsRef<OsStr> + ?Sized>(entry: &T) -> Option<(&OsStr, &OsStr)> {
    let bytes = entry.as_ref().as_bytes();
    let (name, rest) = bytes.split_at(bytes.iter().position(|&byte| byte == b'=')?);
    Some((OsStr::from_bytes(name), OsStr::from_bytes(&rest[1..])))
}

/// Of several variables with one name, only the last is kept.
pub fn last_of_each<T: AsRef<OsStr>>(entries: &[T]) -> impl Iterator<Item = &T> {
    let mut names = BTreeSet::new();
    let from_last = entries.iter().rev();
    let kept = Vec::from_iter(from_last.filter(|&it| names.insert(split(it).map(|it| it.0))));
    kept.into_iter().rev()
}

#[test]
fn the_last_of_a_name_stays_in_its_place() {
    let kept = Vec::from_iter(last_of_each(&["A=1", "B=x=y", "A=2", "C="]).copied());
    assert_eq!(kept, ["B=x=y", "A=2", "C="]);
}
