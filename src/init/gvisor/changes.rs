//! Sends the host the changes to a root that stay in the guest.

use std::fs::File;
use std::io::BufWriter;

use super::container::Container;
use crate::process::Stdio;
use ::files::archive::copy::{CHUNK, widen};
use ::files::archive::pack::{self, Tree};
use base::error::{Context, Failure, Result};
use base::process::Channel;
use runtime::backend::protocol::Request;

/// Its one reply is the failure, if there was any.
pub fn send(id: &str, host: Channel, [_, output, _]: Stdio) -> Result<u8> {
    let container = match Container::get(id) {
        Ok(container) => container,
        Err(error) => return host.send(&Some(Failure::from(&error))).map(|()| 0),
    };
    // A sandbox's init kills a session that it sees stopped, so the init stops first and goes on last.
    container.kill(libc::SIGSTOP, false);
    container.kill(libc::SIGSTOP, true);
    container.kill(libc::SIGSTOP, true);
    let send = || {
        let layer = container
            .layer
            .as_ref()
            .context("its root is on the host")?;
        widen(&output);
        let output = BufWriter::with_capacity(CHUNK, File::from(output));
        pack::write(&layer.join("upper"), Tree::Changes, false, u64::MAX, output)
    };
    let told = host.send(&send().err().as_ref().map(Failure::from));
    let _ = told.and_then(|()| host.receive::<Request>());
    let others = container.cgroup().processes().into_iter();
    for process in others.filter(|it| it.as_raw() != container.first) {
        // It may have been killed meanwhile.
        let _ = sys::process::kill(process, libc::SIGCONT);
    }
    container.kill(libc::SIGCONT, false);
    Ok(0)
}
