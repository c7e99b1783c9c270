//! Makes a container's first process: the child's side, up to where it is inside its root.

use std::cell::Cell;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use nix::sys::prctl;
use nix::unistd::getpid;

use super::child::{Newborn, become_workload};
use super::launch::Launch;
use super::need::Need;
use crate::backend::Io;
use base::error::{Context, Error, Result};
use base::gate::Gate;
use base::process::Channel;
use bundle::{IdMapping, NamespaceKind};
use linux::enforce::cgroup::Hierarchy;
use linux::enforce::ids::{self, Leased};
use linux::enforce::namespaces::{self, Handle};
use linux::enforce::rootfs::{self, Root, Source, Switch};
use linux::enforce::terminal::Terminal;
use linux::enforce::{credentials, tuning};
use linux::hooks::Stage;
use linux::network::native::raise_loopback;

struct Init<'a> {
    launch: &'a Launch<'a>,
    child: &'a Newborn<'a>,
    leased: Option<&'a Leased>,
    /// The runtime's first answer says that the cgroup is made.
    heard_of_cgroup: Cell<bool>,
    has_cgroup_namespace: Cell<bool>,
}

pub fn main(
    launch: &Launch,
    joined: Vec<Handle>,
    leased: Option<&Leased>,
    channel: Channel,
    io: Io,
    gate: Gate,
) -> Option<u8> {
    let enter = |child: &Newborn| {
        let init = Init {
            launch,
            child,
            leased,
            heard_of_cgroup: false.into(),
            has_cgroup_namespace: false.into(),
        };
        init.enter_namespaces(joined)?;
        let inside = init.enter_root()?;
        if let Some(leased) = leased {
            leased.enter().map_err(Error::unenforceable)?;
        }
        Ok(inside)
    };
    let plan = &launch.plan.process;
    become_workload(plan, channel, io, gate, launch.at_gate, enter)
}

impl Init<'_> {
    fn enter_namespaces(&self, joined: Vec<Handle>) -> Result<()> {
        use NamespaceKind::{Cgroup, Ipc, Mount, Network, Pid, Time, User, Uts};
        let namespaces = &self.launch.plan.namespaces;
        // A cgroup is joined through the host's mounts and with the host's privileges.
        let leaves_host = [User, Time, Cgroup].iter().any(|&it| namespaces.joins(it));
        if self.launch.forks_twice() || leaves_host || !namespaces.creates(Mount) {
            self.enter_cgroup()?;
        }
        if namespaces.has(User) && !self.child.rootless {
            rustix::thread::set_thread_groups(&[]).context("drop the host's groups")?;
        }
        namespaces::join(&joined)?;
        namespaces.unshare(&[User])?;
        namespaces.unshare(&[Time])?;
        if namespaces.creates(User) || !namespaces.time_offsets.is_empty() {
            // Only then do the files in /proc belong to an ordinary user. No container sees it yet.
            prctl::set_dumpable(true).context("become dumpable")?;
            self.child.channel.ask(Need::Mappings, None)?;
            prctl::set_dumpable(false).context("become non-dumpable")?;
        }
        if namespaces.has(User) {
            self.become_namespace_root()?;
        }
        namespaces.unshare(&[Mount, Ipc, Uts])?;
        if namespaces.creates(Network) && joined.iter().all(|handle| handle.kind != Network) {
            namespaces.unshare(&[Network])?;
            raise_loopback()?;
        }
        if self.launch.hands_over_network {
            for kind in [User, Network] {
                let path = format!("/proc/self/ns/{}", kind.proc_name());
                let own = Handle::open(kind, path.as_ref())?;
                let channel = self.child.channel;
                channel.tell(Need::Held(kind), Some(own.as_fd()))?;
            }
        }
        if self.launch.forks_twice() {
            namespaces.unshare(&[Pid])?;
            self.child.continue_in_sibling()?;
        }
        Ok(())
    }

    /// Files can only be made by a user that the namespace maps. Its capabilities stay either way.
    fn become_namespace_root(&self) -> Result<()> {
        let plan = self.launch.plan;
        let ids = &plan.namespaces.ids;
        let own = &plan.process.credentials;
        let root_or =
            |mappings: &[IdMapping], id| IdMapping::to_host(mappings, 0).map_or(id, |_| 0);
        credentials::set_ids(root_or(&ids.uids, own.uid), root_or(&ids.gids, own.gid))
    }

    fn enter_cgroup(&self) -> Result<()> {
        if !self.heard_of_cgroup.replace(true) {
            self.child.channel.await_answer()?;
            self.launch.cgroup.map_or(Ok(()), |cgroup| cgroup.join())?;
        }
        Ok(())
    }

    /// Enters the cgroup, which then becomes the root of a new cgroup namespace.
    fn enter_cgroup_namespace(&self) -> Result<()> {
        self.enter_cgroup()?;
        if !self.has_cgroup_namespace.replace(true) {
            let namespaces = &self.launch.plan.namespaces;
            namespaces.unshare(&[NamespaceKind::Cgroup])?;
        }
        Ok(())
    }

    fn enter_root(&self) -> Result<(Root, Option<Terminal>)> {
        let plan = self.launch.plan;
        let has_mounts = plan.namespaces.has(NamespaceKind::Mount);
        let switch = match (has_mounts, self.launch.no_pivot) {
            (false, _) => Switch::Chroot,
            (true, true) => Switch::Move,
            (true, false) => Switch::Pivot,
        };
        self.child.join_keyring(self.launch.keyring.as_deref())?;
        let built = plan.rootfs.as_ref().map(|it| it.build(switch, self));
        let built = built.transpose()?;
        self.enter_cgroup_namespace()?;
        tuning::set_affinity(None)?;
        self.set_names()?;
        if self.launch.stops_when_mounted() {
            self.child.channel.ask(Need::Mounted, None)?;
        }
        // This comes after the runtime's hooks, which may add the devices that a sysctl names.
        for (path, value) in &plan.sysctls {
            let written = self.child.procfs.write(path, value);
            written.context("set a sysctl")?;
        }
        let Some(built) = built else {
            let root = Root::at(Path::new("/"))?;
            return self.terminal(&root).map(|terminal| (root, terminal));
        };
        let subject = self.launch.at_gate.subject;
        if let Some(subject) = subject.filter(|it| !it.hooks.create_container.is_empty()) {
            rustix::process::fchdir(built.root.as_fd()).context("enter the root filesystem")?;
            subject.run(Stage::CreateContainer, Some(getpid()))?;
        }
        built.make_working_folder(&plan.process.cwd)?;
        let terminal = self.terminal(&built.root)?;
        if let Some(terminal) = &terminal {
            terminal.bind_console(&built.root)?;
        }
        Ok((built.enter(switch)?, terminal))
    }

    fn terminal(&self, root: &Root) -> Result<Option<Terminal>> {
        let plan = self.launch.plan;
        let owner = plan.lease.filter(|_| plan.process.terminal.is_some());
        ids::making_as(owner, || self.child.terminal(root))
    }

    fn set_names(&self) -> Result<()> {
        let plan = self.launch.plan;
        if !plan.hostname.is_empty() {
            rustix::system::sethostname(plan.hostname.as_bytes()).context("set the hostname")?;
        }
        if !plan.domainname.is_empty() {
            rustix::system::setdomainname(plan.domainname.as_bytes())
                .context("set the domainname")?;
        }
        Ok(())
    }
}

impl rootfs::Host for Init<'_> {
    fn open(&self, source: Source) -> Result<OwnedFd> {
        self.enter_cgroup()?;
        let opened = self.child.channel.ask(Need::Open(source), None)?;
        opened.context("the runtime sent no descriptor")
    }

    fn idmap(&self, index: usize, tree: BorrowedFd) -> Result<()> {
        self.enter_cgroup()?;
        self.child.channel.ask(Need::Idmap(index), Some(tree))?;
        Ok(())
    }

    fn leased(&self) -> Option<&Leased> {
        self.leased.filter(|_| self.launch.maps_root)
    }

    fn cgroups(&self) -> Result<&[Hierarchy]> {
        self.enter_cgroup_namespace()?;
        Ok(self.launch.cgroup.map_or(&[], |it| &it.hierarchies))
    }
}
