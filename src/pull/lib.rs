//! `stockade-pull`: fetches manifests and blobs from one repository. Nothing in `stockade` calls this crate.
//!
//! Stockade starts it and tells it what to fetch: see `files::image::orders`. It runs as three processes:
//!
//! | Argument | Runs as | Job |
//! |---|---|---|
//! | None | The caller | Gathers the [`Access`], and starts the jail. It never uses the network |
//! | `credential` | The user behind sudo | Reads Docker's configuration, and runs a credential helper |
//! | `fetch` | A user with no rights, in the jail | Talks to the registry |

mod access;
mod credential;
mod failure;
mod jail;
mod login;
mod registry;
mod serve;
mod trust;

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use rustix::process::Signal;

use self::access::Access;
use base::error::{Context, Result, ensure};
use base::fd;
use base::process::Channel;
use files::image::orders::{Orders, RELEASE};

pub fn main() -> u8 {
    let words = Vec::from_iter(std::env::args_os().skip(1));
    let words = Vec::from_iter(words.iter().map(|it| it.to_str().unwrap_or_default()));
    let ended = match words[..] {
        [] if fd::kind(io::stdin()).is_ok_and(|it| it.is_socket()) => start(),
        [credential::COMMAND, registry] => credential::print(registry).map(|()| 0),
        [jail::COMMAND] if sys::fd::is_inherited(jail::REQUESTS) => serve::run().map(|()| 0),
        _ => {
            eprintln!("stockade-pull {RELEASE}: Stockade starts this program to pull an image.");
            return 2;
        }
    };
    ended.unwrap_or_else(|error| {
        eprintln!("{error}");
        1
    })
}

fn start() -> Result<u8> {
    // If Stockade has died already, the channel's end ends this program instead.
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    let requests = Channel::from(UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?));
    let orders: Orders = requests.receive()?.context("Stockade has ended")?;
    ensure!(
        orders.release == RELEASE,
        "stockade and stockade-pull are of different releases"
    );
    let access = Access {
        credential: credential::find(&orders.registry)?,
        authorities: trust::authorities(&orders.registry)?,
        orders,
    };
    jail::run(&access, requests).context("its jail")
}
