//! How the init of a gVisor guest makes its containers.
//!
//! gVisor has mounts, namespaces and cgroups, but neither the calls that the native backend makes them with nor a way
//! to join a pid namespace. So the session of a container builds the root and keeps the pid namespace, and every
//! process in that namespace is forked by that session.
//!
//! ```text
//! init ---- session of a container ==== first process      pid 1 of a new namespace
//!    |                   ^         ==== exec
//!    '----- session of an exec
//! ```
//!
//! No workload can name the init or a session, since they are outside its pid namespace.

mod cgroup;
mod changes;
mod container;
mod newborn;
mod nursery;
mod process_cap;
mod root;
mod settings;

pub use self::cgroup::Cgroup;
pub use self::changes::send as send_changes;
use self::container::Container;
pub use self::container::{create, exec};
pub use self::nursery::Nursery;
use self::process_cap::ProcessCap;
pub use self::root::mount_proc;
use base::error::{Result, bail};
use base::process::Channel;
use runtime::backend::protocol::{Reply, Request};

pub fn answer(request: Request, host: &Channel) -> Result<Reply> {
    match request {
        Request::Kill { id, signal, all } => Container::get(&id)?.kill(signal, all),
        Request::Update { id, changes } => {
            if let Some(cap) = changes.pids.limit.and_then(ProcessCap::of)
                && !cap.impose()?
            {
                let why = "gVisor can't raise the cap of a running process, so the new one is only for later execs";
                host.send(&Reply::Warning(why.into()))?;
            }
            Container::get(&id)?.cgroup().show(&changes)?;
        }
        Request::Stats { .. } => return Ok(Reply::Threads(cgroup::threads_of_all()?)),
        Request::Delete { id } => Container::delete(&id)?,
        _ => bail!("that request needs a process"),
    }
    Ok(Reply::Done)
}
