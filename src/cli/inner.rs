//! The commands that only Stockade itself runs. Building the parser would be a good part of their lives, so they
//! are told by their first word.

use base::error::{Error, Result};
use base::link::relay::RelayJob;
use base::link::tunnel::TunnelJob;
use base::process::Job;
use base::process::job::{self, main as serve};
use files::tree::TreeJob;
use files::{CopyJob, ImageJob};
use linux::host::protect_binary_ahead;
use runtime::backend::monitor::MonitorJob;
use runtime::backend::protocol;
use runtime::container::KeeperJob;
use runtime::container::spares::{PoolsJob, TopUpJob};
use sandbox::jobs::KeepJob;
use sandbox::pool::RefillJob;
use sandbox::{StorageJob, SupervisorJob};

/// `None` if the command line is a user's.
pub fn run() -> Option<Result<u8>> {
    let mut words = std::env::args_os().skip(1);
    let (command, argument) = (words.next()?, words.next().unwrap_or_default());
    Some(match (command.to_str()?, argument.to_str()?) {
        ("guest-init", _) => init::of_microvm(),
        (protocol::GVISOR_INIT, _) => init::of_gvisor(),
        (protocol::init::COMMAND, _) => init::of_sandbox(&argument),
        (job::COMMAND, CopyJob::NAME) => serve::<CopyJob>(),
        (job::COMMAND, ImageJob::NAME) => serve::<ImageJob>(),
        (job::COMMAND, KeepJob::NAME) => serve::<KeepJob>(),
        (job::COMMAND, KeeperJob::NAME) => serve::<KeeperJob>(),
        (job::COMMAND, MonitorJob::NAME) => serve::<MonitorJob>(),
        (job::COMMAND, RefillJob::NAME) => serve::<RefillJob>(),
        (job::COMMAND, RelayJob::NAME) => serve::<RelayJob>(),
        (job::COMMAND, StorageJob::NAME) => serve::<StorageJob>(),
        (job::COMMAND, SupervisorJob::NAME) => {
            protect_binary_ahead().and_then(|()| serve::<SupervisorJob>())
        }
        (job::COMMAND, PoolsJob::NAME) => serve::<PoolsJob>(),
        (job::COMMAND, TopUpJob::NAME) => serve::<TopUpJob>(),
        (job::COMMAND, TreeJob::NAME) => serve::<TreeJob>(),
        (job::COMMAND, TunnelJob::NAME) => serve::<TunnelJob>(),
        (job::COMMAND, name) => Err(Error::new(format!("there is no helper {name:?}"))),
        _ => return None,
    })
}
