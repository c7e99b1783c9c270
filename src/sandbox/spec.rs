//! The bundle that a sandbox's options stand for.

use std::ffi::OsString;

use rustix::process::{getegid, geteuid};

use super::layout::Layout;
use super::skeleton::Skeleton;
use super::volume::WORKING_FOLDER;
use super::{HOSTNAME, INIT, Options, Volume};
use base::error::{Context, Result, ensure};
use bundle::{
    Capabilities, ContainerPath, Cpu, IdMapping, Mount, Namespace, NamespaceKind, OCI_VERSION,
    Process, Resources, Spec, User,
};
use linux::enforce::program::DEFAULT_PATH;
use linux::enforce::rootfs::Root;
use linux::host;
use policy::{CONTAINED, LOW_PORTS, MASKED_PATHS, READ_ONLY_PATHS};
use runtime::backend::protocol::init;

impl Options {
    /// `mode` is how its init gets sessions.
    pub(super) fn spec(&self, layout: &Layout, mode: &str) -> Result<Spec> {
        let is_contained = layout.forecast.is_contained();
        let (uid, gid) = layout.first;
        let kept = Vec::from(CONTAINED.map(String::from));
        let mut spec = Spec {
            oci_version: OCI_VERSION.into(),
            hostname: HOSTNAME.into(),
            ..Spec::default()
        };
        spec.mounts = self.mounts(layout)?;
        spec.root.path.clone_from(&layout.root);
        spec.root.readonly = !layout.is_writable();

        let home = &layout.home;
        let mut images = layout.env.iter().rev();
        let path = images.find_map(|it| it.strip_prefix("PATH="));
        let path = path.unwrap_or(DEFAULT_PATH);
        let mut env = vec![format!("HOME={home}"), "LANG=C.UTF-8".into()];
        env.extend_from_slice(&layout.env);
        env.push(format!("PATH={home}/.local/bin:{path}"));
        let asked = self.variables().0.into_iter();
        env.extend(asked.flat_map(OsString::into_string));
        spec.process = Some(Process {
            user: User {
                uid,
                gid,
                additional_gids: match layout.first == layout.commands {
                    true => layout.groups.clone(),
                    false => Vec::new(),
                },
                ..User::default()
            },
            args: [INIT, init::COMMAND, mode].map(String::from).into(),
            env,
            cwd: layout.cwd.to_string(),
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
        let kinds = [NamespaceKind::Mount, Pid, Network, Ipc, Uts, Cgroup];
        linux.namespaces = kinds.map(Namespace::new).into();
        if !geteuid().is_root() {
            linux.namespaces.push(Namespace::new(NamespaceKind::User));
            // Subordinate ids are mapped by a program that works only in the host's user namespace.
            let is_contained = is_contained && layout.disk.is_none() && !layout.forecast.is_guest;
            linux.uid_mappings = own_ids("uid", uid, geteuid().as_raw(), is_contained)?;
            linux.gid_mappings = own_ids("gid", gid, getegid().as_raw(), is_contained)?;
        }
        linux.masked_paths = MASKED_PATHS.map(ContainerPath::new).into();
        linux.readonly_paths = READ_ONLY_PATHS.map(ContainerPath::new).into();
        linux.resources = self.limits();
        linux.sysctl.insert(LOW_PORTS.into(), "0".into());
        Ok(spec)
    }

    pub(super) fn limits(&self) -> Resources {
        let mut limits = Resources::default();
        limits.pids.limit = self.pids.map(i64::from);
        limits.memory.limit = self.memory.map(|bytes| bytes as i64);
        limits.memory.swap = limits.memory.limit;
        let quota = |cpus: f64| (cpus * Cpu::DEFAULT_PERIOD as f64).round() as i64;
        limits.cpu.quota = self.cpus.map(quota);
        limits
    }

    fn mounts(&self, layout: &Layout) -> Result<Vec<Mount>> {
        let root = &layout.root;
        let cwd = &layout.cwd;
        let (uid, gid) = layout.commands;
        let is_writable = layout.is_writable();
        let binary = host::own_binary()?;
        let binary = binary.to_str();
        let binary = binary.context("the path of Stockade's binary is not UTF-8")?;

        let owned = format!("nosuid,nodev,mode=755,uid={uid},gid={gid}");
        let own = |at: &str| Mount::of("tmpfs", at, &owned);
        let shared = |at: &str| Mount::of("tmpfs", at, "nosuid,nodev,mode=1777");
        let terminals = "nosuid,noexec,newinstance,ptmxmode=0666,mode=0620";
        let mut mounts = vec![
            Mount::of("proc", "/proc", "nosuid,nodev,noexec"),
            Mount::of("tmpfs", "/dev", "nosuid,mode=755,size=1m"),
            Mount::of("devpts", "/dev/pts", terminals),
            shared("/dev/shm"),
            Mount::of("mqueue", "/dev/mqueue", "nosuid,nodev,noexec"),
            Mount::new(INIT, "bind", binary, "bind,ro,nosuid,nodev"),
            Mount::of("sysfs", "/sys", "ro,nosuid,nodev,noexec"),
        ];
        if !is_writable {
            mounts.extend([shared("/tmp"), own(&layout.home)]);
            for place in ["/var/tmp", "/run"] {
                // A root that was given may have no room for a mount point. The default one is not built yet.
                let has_place = match Root::at(root) {
                    Ok(root) => root.find(&ContainerPath::new(place))?.is_some(),
                    Err(_) => true,
                };
                mounts.extend(has_place.then(|| shared(place)));
            }
        }
        mounts.extend(layout.skeleton.iter().flat_map(|it| it.mounts.clone()));
        if let Some(workspace) = &self.workspace {
            let at = &workspace.destination;
            let holds_cwd = |it: &Volume| cwd.is_within(it.destination.as_str());
            let is_in_volume = self.volumes.iter().any(holds_cwd);
            // The runtime would make a missing working folder in the workspace, as root.
            ensure!(
                is_in_volume || cwd == at || !workspace.lacks(cwd),
                "the working folder {cwd} is not in the workspace. Make it first"
            );
            ensure!(
                self.volumes.iter().all(|it| it.destination != *at),
                "the workspace is at {at}, and so is a volume. Put that elsewhere"
            );
        }
        let volumes = self.workspace.iter().chain(&self.volumes);
        mounts.extend(volumes.map(Volume::mount));
        let is_above = |mount: &&Mount| cwd.is_within(mount.destination.as_str());
        let above = mounts.iter().filter(is_above);
        let is_new = match above.max_by_key(|mount| mount.destination.as_str().len()) {
            Some(mount) => mount.kind == "tmpfs" && mount.destination != *cwd,
            None if is_writable => false,
            None if *cwd == *WORKING_FOLDER => true,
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
        let options = "ro,nosuid,nodev,noexec";
        mounts.push(Mount::of("cgroup", "/sys/fs/cgroup", options));
        // A mount comes after those above it, and of two at one place the volume is on top.
        mounts.sort_by_key(|mount| mount.destination.as_str().matches('/').count());
        Ok(mounts)
    }
}

/// An ordinary user's mappings of one `kind`. A contained root also gets their subordinate ids, if they have any.
fn own_ids(kind: &str, inside: u32, outside: u32, is_contained: bool) -> Result<Vec<IdMapping>> {
    let mut ranges = vec![[inside, outside, 1]];
    if is_contained && host::find_program(&format!("new{kind}map")).is_some() {
        let more = host::subordinate_ids(&format!("/etc/sub{kind}"), geteuid().as_raw())?;
        ranges.extend(more.map(|(first, count)| [1, first, count]));
    }
    Ok(ranges.into_iter().map(IdMapping::new).collect())
}
