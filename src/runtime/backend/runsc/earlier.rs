//! A guest that an earlier release booted and that still runs. It has no init.
//!
//! That release's binary serves the containers that it made. A container that joins the guest later gets an init of
//! its own, which runsc adds to the guest as one more of its containers.

use std::fs;
use std::path::Path;

use super::config::SANDBOX;
use super::program::Program;
use crate::store::Container;
use base::error::{Context, Result};
use base::input;
use linux::host;

/// In the state folder of each container that such a release made: runsc's bundle and state.
const FOLDER: &str = "runsc";

pub fn has_guest(container: &Container) -> bool {
    container.folder.has(FOLDER)
}

/// The same, by the state folder of the guest's owner.
pub fn is_guest_in(folder: &Path) -> bool {
    folder.join(FOLDER).exists()
}

/// Returns runsc's name for the init. A guest never takes a name twice.
pub fn add_init(member: &Container, runsc: &Program) -> Result<String> {
    let owner = member
        .guest_owner()?
        .context("the container has no guest")?;
    borrow_state(&owner.folder.path().join(FOLDER), runsc.folder)
        .or_not_running("find its guest")?;
    let id = format!("member-{:x}", u64::from_ne_bytes(host::random()?));
    runsc.run(&["create", &id])?;
    runsc.run(&["start", &id]).map(|()| id)
}

/// Gives a member a state root of its own that leads to the guest, so that nothing of the member stays in the
/// guest's. A hard link to the socket can never lead to a later guest with that id.
fn borrow_state(guest: &Path, member: &Path) -> Result<()> {
    let [socket, state] = [
        format!("runsc-{SANDBOX}.sock"),
        format!("{SANDBOX}_sandbox:{SANDBOX}.state"),
    ];
    fs::hard_link(guest.join(&socket), member.join(socket))?;
    // The guest's pid means nothing in the member's pid namespace. runsc asks only that it lives.
    let mut stored: serde_json::Value =
        input::read_path(&guest.join(&state), input::MIB)?.parse()?;
    *stored
        .pointer_mut("/sandbox/pid")
        .context("runsc's state has no pid")? = 1.into();
    Ok(fs::write(member.join(state), stored.to_string())?)
}
