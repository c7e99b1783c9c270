//! What the sessions of one guest share: a small file for each container.

use std::fs;
use std::path::PathBuf;

use nix::unistd::Pid;

use base::error::{Cause, Context, Result, unless};
use base::mirror::{Mirror, mirror};
use base::process::{ProcessId, Running};
use linux::enforce::cgroup::{Cgroup, Placement};
use runtime::store::format;

pub struct Container {
    pub cgroup: Cgroup,
    init: ProcessId,
}

mirror! { Stored for Container { cgroup: format::Cgroup, init: format::ProcessId } }

impl Container {
    pub fn locate_cgroup(id: &str) -> Result<Cgroup> {
        // An id could be the name of one of a cgroup's files, such as cpu.stat.
        let path = format!("/container-{}", std::process::id());
        Cgroup::locate(&Placement {
            id,
            path: &path,
            systemd: false,
            rootless: false,
            required: true,
        })
    }

    pub fn record(id: &str, cgroup: &Cgroup, init: Pid) -> Result<()> {
        let container = Self {
            cgroup: cgroup.clone(),
            init: ProcessId::of(init)?,
        };
        fs::write(file(id), serde_json::to_vec(&Stored::of(&container))?)
            .context("record the container in the guest")
    }

    pub fn get(id: &str) -> Result<Self> {
        Ok(Self::find(id)?.ok_or(Cause::NotRunning(None))?)
    }

    pub fn running(&self) -> Result<Running> {
        Ok(self.init.find()?.ok_or(Cause::NotRunning(None))?)
    }

    pub fn kill(&self, signal: i32, all: bool) -> Result<()> {
        if all {
            return self.cgroup.kill_all(signal);
        }
        self.init.find()?.map_or(Ok(()), |init| init.signal(signal))
    }

    pub fn delete(id: &str) -> Result<()> {
        let Some(container) = Self::find(id)? else {
            return Ok(());
        };
        container.cgroup.destroy()?;
        fs::remove_file(file(id)).context("forget the container in the guest")?;
        // For each file that we have cached, virtiofsd holds one open on the host.
        let released = fs::write("/proc/sys/vm/drop_caches", "2");
        released.unwrap_or_else(|error| base::log::warn(format_args!("drop the caches: {error}")));
        Ok(())
    }

    fn find(id: &str) -> Result<Option<Self>> {
        let bytes = unless(&[libc::ENOENT], fs::read(file(id)));
        let bytes = bytes.context("read the container's record in the guest")?;
        let stored = bytes.map(|it| serde_json::from_slice::<Stored>(&it));
        Ok(stored.transpose()?.back())
    }
}

fn file(id: &str) -> PathBuf {
    PathBuf::from("/run").join(id)
}
