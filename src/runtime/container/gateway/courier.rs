//! Keeps the values of a container's secrets from `create` until `start`, since no file may.

use std::io::Write;
use std::os::fd::AsFd;

use crate::container::lifetime;
use crate::store::Container;
use base::error::{Context, Result, ensure};
use base::input::{self, MIB};
use base::process::{Given, helpers};
use base::{poll, socket};
use egress::secret::Value;

const SOCKET: &str = "courier.sock";
const PROCESS: &str = "courier.json";

/// It ends once it has been asked, or with the container.
pub fn start(container: &Container, values: &[Value]) -> Result<()> {
    if values.is_empty() {
        return Ok(());
    }
    let listener = socket::listen_privately(container.folder.path(), SOCKET)?;
    let init = container.expect_running()?;
    let watched = [listener.as_fd(), init.as_fd()];
    let work = || match poll::ready(watched.map(poll::input), None)?[0] {
        true => Ok(listener
            .accept()?
            .0
            .write_all(&serde_json::to_vec(values)?)?),
        false => Ok(()),
    };
    let courier = helpers::COURIER.start(Given::only(&watched), work)?;
    container.folder.set_process(PROCESS, courier.pid())?;
    courier.release();
    Ok(())
}

pub(super) fn fetch(container: &Container) -> Result<Vec<Value>> {
    let fetch = || {
        let bytes =
            input::read_bytes(socket::connect(&container.folder.path().join(SOCKET))?, MIB)?;
        // The parser's own error could quote one.
        let values: Vec<Value> = serde_json::from_slice(&bytes).ok().unwrap_or_default();
        ensure!(
            values.len() == container.record.confined.secrets().len(),
            "they were cut short"
        );
        Ok(values)
    };
    fetch().context("the process that held the secrets' values since create is gone")
}

pub(super) fn dismiss(container: &Container) -> Result<()> {
    lifetime::dismiss_one(container, PROCESS)
}
