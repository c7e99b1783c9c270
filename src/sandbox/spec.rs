//! The bundle that a request stands for.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use super::volume::WORKING_FOLDER;
use super::{HOSTNAME, INIT, Request, Skeleton, Volume, init};
use crate::bundle::{
    Capabilities, ContainerPath, Cpu, IdMapping, Mount, Namespace, NamespaceKind, OCI_VERSION,
    Process, Spec, User,
};
use crate::enforce::program::DEFAULT_PATH;
use crate::enforce::rootfs::Root;
use crate::error::{Context, Result, ensure};
use crate::host;
use crate::policy::{CONTAINED, HOME, LOW_PORTS, MASKED_PATHS, READ_ONLY_PATHS, RootUser, Rules};

impl Request {
    /// `root` is the root filesystem, and `system` the mounts that give it the host's programs.
    /// `rules` are those of the tier that it will run in.
    pub(super) fn spec(
        &self,
        root: PathBuf,
        system: Vec<Mount>,
        rules: Option<&Rules>,
    ) -> Result<Spec> {
        let is_contained = rules.is_some_and(|it| it.root_user == RootUser::Contain);
        let (uid, gid) = rules
            .filter(|_| !is_contained)
            .map_or((0, 0), |rules| rules.user);
        let kept = Vec::from_iter(
            CONTAINED
                .into_iter()
                .filter(|_| is_contained)
                .map(String::from),
        );
        let cwd = self
            .workdir
            .clone()
            .unwrap_or_else(|| ContainerPath::new(WORKING_FOLDER));
        let mut spec = Spec {
            oci_version: OCI_VERSION.into(),
            hostname: HOSTNAME.into(),
            ..Spec::default()
        };
        spec.mounts = self.mounts(&root, system, &cwd, (uid, gid))?;
        spec.root.path = root;
        spec.root.readonly = true;

        let is_text = self
            .command
            .iter()
            .chain(&self.env)
            .all(|it| it.to_str().is_some());
        let spell = |word: &OsString| match word.to_str().filter(|_| is_text) {
            Some(text) => text.to_owned(),
            None => init::spell_bytes(word),
        };
        let launcher = [INIT, init::COMMAND]
            .into_iter()
            .chain((!is_text).then_some(init::BYTES))
            .chain(["--"]);
        let mut env = vec![
            format!("PATH={HOME}/.local/bin:{DEFAULT_PATH}"),
            format!("HOME={HOME}"),
            "LANG=C.UTF-8".into(),
        ];
        env.extend(self.terminal.then(|| "TERM=xterm".into()));
        spec.process = Some(Process {
            terminal: self.terminal,
            user: User {
                uid,
                gid,
                ..User::default()
            },
            args: launcher
                .map(String::from)
                .chain(self.command.iter().map(spell))
                .collect(),
            env: env.into_iter().chain(self.env.iter().map(spell)).collect(),
            cwd: cwd.to_string(),
            capabilities: is_contained.then(|| Capabilities {
                bounding: kept.clone(),
                effective: kept.clone(),
                permitted: kept,
                ..Capabilities::default()
            }),
            no_new_privileges: true,
            ..Process::default()
        });

        use NamespaceKind::{Cgroup, Ipc, Network, Pid, Uts};
        let linux = &mut spec.linux;
        linux.namespaces = [NamespaceKind::Mount, Pid, Network, Ipc, Uts, Cgroup]
            .map(Namespace::new)
            .into();
        if !nix::unistd::geteuid().is_root() {
            linux.namespaces.push(Namespace::new(NamespaceKind::User));
            linux.uid_mappings =
                own_ids("uid", uid, nix::unistd::geteuid().as_raw(), is_contained)?;
            linux.gid_mappings =
                own_ids("gid", gid, nix::unistd::getegid().as_raw(), is_contained)?;
        }
        linux.masked_paths = MASKED_PATHS.map(ContainerPath::new).into();
        linux.readonly_paths = READ_ONLY_PATHS.map(ContainerPath::new).into();
        linux.resources.pids.limit = self.pids.map(i64::from);
        linux.resources.memory.limit = self.memory.map(|bytes| bytes as i64);
        linux.resources.memory.swap = linux.resources.memory.limit;
        linux.resources.cpu.quota = self
            .cpus
            .map(|cpus| (cpus * Cpu::DEFAULT_PERIOD as f64).round() as i64);
        linux.sysctl.insert(LOW_PORTS.into(), "0".into());
        Ok(spec)
    }

    fn mounts(
        &self,
        root: &Path,
        system: Vec<Mount>,
        cwd: &ContainerPath,
        (uid, gid): (u32, u32),
    ) -> Result<Vec<Mount>> {
        let binary = host::own_binary()?;
        let binary = binary
            .to_str()
            .context("the path of Stockade's binary is not UTF-8")?;

        let owned = format!("nosuid,nodev,mode=755,uid={uid},gid={gid}");
        let own = |at: &str| Mount::of("tmpfs", at, &owned);
        let shared = |at: &str| Mount::of("tmpfs", at, "nosuid,nodev,mode=1777");
        let mut mounts = vec![
            Mount::of("proc", "/proc", "nosuid,nodev,noexec"),
            Mount::of("tmpfs", "/dev", "nosuid,mode=755,size=1m"),
            Mount::of(
                "devpts",
                "/dev/pts",
                "nosuid,noexec,newinstance,ptmxmode=0666,mode=0620",
            ),
            shared("/dev/shm"),
            Mount::of("mqueue", "/dev/mqueue", "nosuid,nodev,noexec"),
            Mount::new(INIT, "bind", binary, "bind,ro,nosuid,nodev"),
            Mount::of("sysfs", "/sys", "ro,nosuid,nodev,noexec"),
            shared("/tmp"),
            own(HOME),
        ];
        for place in ["/var/tmp", "/run"] {
            // A root that was given may have no room for a mount point. The default one is not built yet.
            let has_place = Root::at(root).map_or(Ok(true), |it| {
                it.find(&ContainerPath::new(place)).map(|it| it.is_some())
            })?;
            mounts.extend(has_place.then(|| shared(place)));
        }
        mounts.extend(system);
        if let Some(
            workspace @ Volume {
                destination: at, ..
            },
        ) = &self.workspace
        {
            // The runtime would make it, as root.
            let is_in_volume = self
                .volumes
                .iter()
                .any(|it| cwd.is_within(it.destination.as_str()));
            ensure!(
                is_in_volume || !workspace.lacks(cwd),
                "the working folder {cwd} is not in the workspace. Make it first"
            );
            ensure!(
                self.volumes.iter().all(|it| it.destination != *at),
                "the workspace is at {at}, and so is a volume. Put that elsewhere"
            );
        }
        mounts.extend(
            self.workspace
                .iter()
                .chain(&self.volumes)
                .map(Volume::mount),
        );
        let above = mounts
            .iter()
            .filter(|mount| cwd.is_within(mount.destination.as_str()));
        let is_new = match above.max_by_key(|mount| mount.destination.as_str().len()) {
            Some(mount) => mount.kind == "tmpfs" && mount.destination != *cwd,
            None if self.workdir.is_none() => true,
            // The default root is not built yet.
            None => match Root::at(root) {
                Ok(root) => root.find(cwd)?.is_none(),
                Err(_) => !Skeleton::will_have(cwd),
            },
        };
        if is_new {
            mounts.push(own(cwd.as_str()));
        }
        // Runtimes such as the JVM size themselves by the limits that they find here.
        mounts.push(Mount::of(
            "cgroup",
            "/sys/fs/cgroup",
            "ro,nosuid,nodev,noexec",
        ));
        // A mount comes after those above it, and of two at one place the volume is on top.
        mounts.sort_by_key(|mount| mount.destination.as_str().matches('/').count());
        Ok(mounts)
    }
}

/// An ordinary user's mappings of one `kind`. A contained root also gets their subordinate ids, if they have any.
fn own_ids(kind: &str, inside: u32, outside: u32, is_contained: bool) -> Result<Vec<IdMapping>> {
    let mut ranges = vec![[inside, outside, 1]];
    if is_contained && host::find_program(&format!("new{kind}map")).is_some() {
        let more =
            host::subordinate_ids(&format!("/etc/sub{kind}"), nix::unistd::geteuid().as_raw())?;
        ranges.extend(more.map(|(first, count)| [1, first, count]));
    }
    Ok(ranges.into_iter().map(IdMapping::new).collect())
}
