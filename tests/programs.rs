//! The three programs as files.

use std::fs;
use std::process::Command;

#[test]
fn each_program_runs_in_a_root_that_has_no_library() {
    let run = |program: &str| {
        let root = tempfile::tempdir().unwrap();
        fs::copy(program, root.path().join("program")).unwrap();
        let mut chroot = Command::new("chroot");
        chroot.arg(root.path()).args(["/program", "--version"]);
        chroot.output().unwrap().status.code()
    };
    assert_eq!(run("/bin/true"), Some(127));
    assert_eq!(run(env!("CARGO_BIN_EXE_stockade")), Some(0));
    assert_ne!(run(env!("CARGO_BIN_EXE_stockade-gateway")), Some(127));
    assert_ne!(run(env!("CARGO_BIN_EXE_stockade-pull")), Some(127));
}
