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
use linux::enforce::procfs::Procfs;
use linux::enforce::rootfs::{self, Root, Source, Switch};
use linux::enforce::terminal::Terminal;
use linux::enforce::{credentials, tuning};
use linux::hooks::Stage;
use linux::network::native::raise_loopback;

struct Init<'a> {
    launch: &'a Launch<'a>,
    channel: &'a Channel,
    leased: Option<&'a Leased>,
    /// The runtime's first answer says that the cgroup is made.
    heard_of_cgroup: Cell<bool>,
    in_cgroup: Cell<bool>,
}

pub fn main(
    launch: &Launch,
    joined: Vec<Handle>,
    leased: Option<&Leased>,
    channel: Channel,
    io: Io,
    gate: Gate,
) -> Option<u8> {
    become_workload(
        &launch.plan.process,
        channel,
        io,
        gate,
        launch.at_gate,
        |child| {
            let init = Init {
                launch,
                channel: child.channel,
                leased,
                heard_of_cgroup: false.into(),
                in_cgroup: false.into(),
            };
            init.enter_namespaces(child, joined)?;
            let inside = init.enter_root(child)?;
            leased
                .map_or(Ok(()), Leased::enter)
                .map_err(Error::unenforceable)?;
            Ok(inside)
        },
    )
}

impl Init<'_> {
    fn enter_namespaces(&self, child: &Newborn, joined: Vec<Handle>) -> Result<()> {
        use NamespaceKind::{Ipc, Mount, Network, Pid, Time, User, Uts};
        let namespaces = &self.launch.plan.namespaces;
        // A cgroup is joined through the host's mounts and with the host's privileges.
        let leaves_host = [User, Time, NamespaceKind::Cgroup]
            .iter()
            .any(|&kind| namespaces.joins(kind));
        if self.launch.forks_twice() || leaves_host || !namespaces.creates(Mount) {
            self.enter_cgroup()?;
        }
        if namespaces.has(User) && !child.rootless {
            rustix::thread::set_thread_groups(&[]).context("drop the host's groups")?;
        }
        namespaces::join(&joined)?;
        namespaces.unshare(&[User])?;
        namespaces.unshare(&[Time])?;
        if namespaces.creates(User) || !namespaces.time_offsets.is_empty() {
            // Only then do the files in /proc belong to an ordinary user. No container sees it yet.
            prctl::set_dumpable(true).context("become dumpable")?;
            self.channel.ask(Need::Mappings, None)?;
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
        for kind in [User, Network]
            .into_iter()
            .filter(|_| self.launch.hands_over_network)
        {
            let own = Handle::open(kind, format!("/proc/self/ns/{}", kind.proc_name()).as_ref())?;
            self.channel.tell(Need::Held(kind), Some(own.as_fd()))?;
        }
        if self.launch.forks_twice() {
            namespaces.unshare(&[Pid])?;
            child.continue_in_sibling()?;
        }
        Ok(())
    }

    /// Files can only be made by a user that the namespace maps. Its capabilities stay either way.
    fn become_namespace_root(&self) -> Result<()> {
        let plan = self.launch.plan;
        let (ids, own) = (&plan.namespaces.ids, &plan.process.credentials);
        let root_or =
            |mappings: &[IdMapping], id| IdMapping::to_host(mappings, 0).map_or(id, |_| 0);
        credentials::set_ids(root_or(&ids.uids, own.uid), root_or(&ids.gids, own.gid))
    }

    fn enter_cgroup(&self) -> Result<()> {
        if !self.heard_of_cgroup.replace(true) {
            self.channel.await_answer()?;
            self.launch
                .placing
                .cgroup()
                .map_or(Ok(()), |cgroup| cgroup.join())?;
        }
        Ok(())
    }

    /// Enters the cgroup, which then becomes the root of a new cgroup namespace.
    fn settle(&self) -> Result<()> {
        self.enter_cgroup()?;
        if !self.in_cgroup.replace(true) {
            self.launch
                .plan
                .namespaces
                .unshare(&[NamespaceKind::Cgroup])?;
        }
        Ok(())
    }

    fn enter_root(&self, child: &Newborn) -> Result<(Root, Option<Terminal>)> {
        let (plan, subject) = (self.launch.plan, self.launch.at_gate.subject);
        let switch = match (
            plan.namespaces.has(NamespaceKind::Mount),
            self.launch.no_pivot,
        ) {
            (false, _) => Switch::Chroot,
            (true, true) => Switch::Move,
            (true, false) => Switch::Pivot,
        };
        child.join_keyring(self.launch.keyring.as_deref())?;
        let built = plan
            .rootfs
            .as_ref()
            .map(|rootfs| rootfs.build(switch, self))
            .transpose()?;
        self.settle()?;
        tuning::set_affinity(None)?;
        self.set_names()?;
        if self.launch.stops_when_mounted() {
            self.channel.ask(Need::Mounted, None)?;
        }
        self.set_sysctls(&child.procfs)?;
        let Some(built) = built else {
            let root = Root::at(Path::new("/"))?;
            return self.terminal(child, &root).map(|terminal| (root, terminal));
        };
        if let Some(subject) = subject.filter(|subject| !subject.hooks.create_container.is_empty())
        {
            rustix::process::fchdir(built.root.as_fd()).context("enter the root filesystem")?;
            subject.run(Stage::CreateContainer, Some(getpid()))?;
        }
        built.make_working_folder(&plan.process.cwd)?;
        let terminal = self.terminal(child, &built.root)?;
        if let Some(terminal) = &terminal {
            terminal.bind_console(&built.root)?;
        }
        Ok((built.enter(switch)?, terminal))
    }

    fn terminal(&self, child: &Newborn, root: &Root) -> Result<Option<Terminal>> {
        let owner = self
            .launch
            .plan
            .lease
            .filter(|_| child.plan.terminal.is_some());
        ids::making_as(owner, || child.terminal(root))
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

    /// This comes after the runtime's hooks, which may add the devices that a sysctl names.
    fn set_sysctls(&self, procfs: &Procfs) -> Result<()> {
        let mut sysctls = self.launch.plan.sysctls.iter();
        sysctls.try_for_each(|(path, value)| procfs.write(path, value).context("set a sysctl"))
    }
}

impl rootfs::Host for Init<'_> {
    fn open(&self, source: Source) -> Result<OwnedFd> {
        self.enter_cgroup()?;
        self.channel
            .ask(Need::Open(source), None)?
            .context("the runtime sent no descriptor")
    }

    fn idmap(&self, index: usize, tree: BorrowedFd) -> Result<()> {
        self.enter_cgroup()?;
        self.channel.ask(Need::Idmap(index), Some(tree)).map(drop)
    }

    fn leased(&self) -> Option<&Leased> {
        self.leased.filter(|_| self.launch.maps_root)
    }

    fn cgroups(&self) -> Result<&[Hierarchy]> {
        self.settle()?;
        Ok(self
            .launch
            .placing
            .cgroup()
            .map_or(&[], |cgroup| &cgroup.hierarchies))
    }
}
