//! Brings a container's secrets to its network's gateway before the workload runs, and takes them back.

use std::io::Write;
use std::net::Shutdown;
use std::os::unix::net::UnixListener;
use std::time::Duration;

use super::trust;
use crate::container::{guard, network};
use crate::store::Container;
use base::error::{Context, Error, Result, unless};
use base::{input, log, socket, text};
use egress::secret::Value;
use egress::secret::deposit::{Answer, Deposit, Update, VERSION};

const PATIENCE: Duration = Duration::from_secs(30);
/// One certificate.
const LONGEST_ANSWER: u64 = 16 << 10;

/// For the gateway of the network's first container.
pub(super) fn listen(container: &Container) -> Result<UnixListener> {
    let path = network::deposits(container)?;
    let name = path.file_name().and_then(|it| it.to_str());
    let name = name.context("the gateway's socket has no name")?;
    socket::listen_privately(container.folder.path(), name)
}

/// Sends an update to the gateway, and returns the gateway's certificate.
fn ask(
    container: &Container,
    add: Vec<Deposit>,
    roots: &str,
    remove: Vec<String>,
) -> Result<String> {
    let request = Update {
        version: VERSION,
        container: container.record.id.clone(),
        add,
        remove,
    };
    let mut gateway = socket::connect(&network::deposits(container)?)
        .context("the network's first container is not running, or its gateway is gone")?;
    gateway.set_write_timeout(Some(PATIENCE))?;
    gateway.set_read_timeout(Some(PATIENCE))?;
    let request = serde_json::to_string(&request)?;
    gateway.write_all(format!("{request}\n{roots}").as_bytes())?;
    gateway.shutdown(Shutdown::Write)?;
    let answer = input::read_bytes(&gateway, LONGEST_ANSWER)?;
    let answer = serde_json::from_slice::<Answer>(&answer).ok();
    let answer = answer.context("its answer can't be read")?;
    answer.map_err(|why| Error::new(text::printable(&why)))
}

/// `values` are in the order of the container's secrets. Without them, its guard has them.
pub(super) fn deposit(container: &Container, values: Option<Vec<Value>>) -> Result<()> {
    let decision = container.record.decision();
    let Some((secrets, egress)) = decision.secrets.as_ref().zip(decision.egress.as_ref()) else {
        return Ok(());
    };
    if secrets.is_empty() {
        // With no secrets of its own, a container may start even if its network's gateway is gone.
        let authority = ask(container, Vec::new(), "", Vec::new())
            .context("ask the gateway for its certificate")
            .map_err(log::warn);
        return authority.map_or(Ok(()), |it| trust::complete(&container.folder, &it));
    }
    let values = values.map_or_else(|| guard::fetch_secrets(container), Ok)?;
    let add = secrets.iter().zip(values).map(|(it, value)| Deposit {
        grant: it.grant.clone(),
        placeholder: it.placeholder.clone(),
        value,
    });
    let roots = trust::for_gateway(&egress.gateway)?;
    let authority = ask(container, add.collect(), &roots, Vec::new())
        .context("give the gateway the secrets")?;
    trust::complete(&container.folder, &authority)
}

/// A gateway that outlives the container would go on honouring its placeholders.
pub(super) fn withdraw(container: &Container) -> Result<()> {
    let secrets = container.record.confined.secrets();
    // A container that never got a place in a network made no deposit, and a first container's gateway ends with it.
    if secrets.is_empty() || network::is_first(container) != Ok(false) {
        return Ok(());
    }
    let placeholders = secrets.iter().map(|it| it.placeholder.clone()).collect();
    let asked = ask(container, Vec::new(), "", placeholders);
    if let Err(error) = unless(&[libc::ENOENT, libc::ECONNREFUSED], asked) {
        log::warn(format_args!(
            "its secrets may work until its pod ends: {error}"
        ));
    }
    Ok(())
}
