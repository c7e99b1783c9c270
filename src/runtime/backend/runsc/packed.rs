//! Gives a running guest an image in one EROFS file.
//!
//! No process in a guest may mount one. `runsc debug --mount` makes this call on the guest's control socket, and takes
//! twenty times as long.

use std::fs::File;
use std::io::Read;
use std::os::fd::AsFd;
use std::path::Path;

use serde::Deserialize;
use serde_json::json;

use super::config::{IMAGE, SANDBOX};
use super::program::PATIENCE;
use base::error::{Context, Result, ensure};
use base::{socket, text};

const LONGEST_ANSWER: u64 = 4096;

#[derive(Deserialize)]
struct Answer {
    success: bool,
    #[serde(default)]
    err: String,
}

/// Mounts `file` at [`IMAGE`], in the guest whose folder is `guest`.
pub fn mount(guest: &Path, file: &Path) -> Result<()> {
    let mount = || {
        let control = socket::connect(&guest.join(format!("runsc-{SANDBOX}.sock")))?;
        control.set_read_timeout(Some(PATIENCE))?;
        let argument = json!({"ContainerID": SANDBOX, "Source": "image", "Destination": IMAGE, "FsType": "erofs"});
        let call = json!({"method": "containerManager.Mount", "arg": argument}).to_string();
        socket::send(
            control.as_fd(),
            call.as_bytes(),
            &[File::open(file)?.as_fd()],
        )?;
        let reader = std::io::BufReader::new(control.take(LONGEST_ANSWER));
        let answer = Answer::deserialize(&mut serde_json::Deserializer::from_reader(reader)).ok();
        let answer = answer.context("gVisor gave no answer")?;
        ensure!(answer.success, "gVisor: {}", text::from_guest(&answer.err));
        Ok(())
    };
    mount().with_context(|| format!("mount {} in gVisor", file.display()))
}
