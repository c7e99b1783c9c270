//! A workload on a kernel of its own.
//!
//! ```text
//!  host                                         | guest
//!  monitor ---.                                 |        .--- session --- workload
//!  exec's monitor --- relay === QEMU's serial port === init --- session --- exec
//!  kill, pause, ... -'                          |
//!  rootfs and volumes --- virtiofsd ============ virtio-fs === /shared
//!  the hop's veth ------ tc --- tap ============ virtio-net == eth0
//! ```
//!
//! The native backend jails QEMU and virtiofsd on the host, and confines the workload in the guest.

mod image;
mod machine;
mod processor;
mod qemu;
mod size;
mod virtiofsd;

use nix::sched::CloneFlags;
use rustix::fs::AtFlags;

use self::machine::{Booted, Vm};
use self::processor::Processor;
use self::size::Size;
use super::guest::{self, Machine, Remote};
use super::monitor::{Guest, Role};
use super::protocol::{Reply, Request};
use super::{Backend, Exec, Io, Spawned, jail, monitor};
use crate::plan::Plan;
use crate::store::{Container, Record, spares};
use base::error::{Context, Error, Result, bail, ensure};
use base::gate::Gate;
use base::log;
use base::mirror::Mirror;
use base::units::show_size;
use bundle::Resources;
use linux::enforce::cgroup::Stats;
use linux::host;
use policy::{Accelerator, Decision};

/// An empty file in a container's folder.
const PAUSED: &str = "paused";

pub struct Microvm;

/// Each place where it looks for QEMU or for virtiofsd.
pub fn programs() -> impl Iterator<Item = &'static str> {
    qemu::PLACES.into_iter().chain(virtiofsd::PLACES)
}

impl Backend for Microvm {
    fn check(&self, decision: &Decision) -> Result<()> {
        let refuse = |cause: String, fix: &str| Error::refused(decision.choice.tier, cause, fix);
        let settings = &decision.microvm;
        let policy = decision.policy_path.display();
        let use_runsc = format!("or set backend = \"runsc\" under [tiers.untrusted] in {policy}.");
        if !cfg!(target_arch = "x86_64") || host::is_rootless() {
            let cause = "needs a microVM, and that takes root on x86-64".into();
            return Err(refuse(cause, &format!("Run it there, {use_runsc}")));
        }
        if settings.accelerator == Accelerator::Kvm {
            Processor::probe().and_then(|processor| processor.check_kvm()).map_err(|error| {
                let cause = format!("needs hardware virtualisation for its microVM, and KVM can't provide it: {error}");
                refuse(cause, &format!("Use a node that has VT-x or AMD-V, {use_runsc}"))
            })?;
        }
        for (name, places, package) in [
            ("QEMU", &qemu::PLACES[..], "qemu-system-x86"),
            ("virtiofsd", &virtiofsd::PLACES, "virtiofsd"),
        ] {
            jail::find_program(places).map_err(|error| {
                let cause = format!("needs {name} for its microVM, and {error}");
                refuse(cause, &format!("Install {package}."))
            })?;
        }
        image::check(&settings.image).map_err(|error| {
            let fix =
                format!("Run `make guest-image install`, or set [microvm] image in {policy}.");
            let cause = format!("needs a guest image for its microVM: {error}");
            refuse(cause, &fix)
        })
    }

    fn create(&self, container: &Container, plan: &Plan, io: Io, gate: Gate) -> Result<Spawned> {
        let record = &container.record;
        guest::ensure_owners_network(container)?;
        guest::link_to_spare(container, machine::FOLDER, &io)?;
        let resources = size::host_cgroup(record, &plan.resources, own_size(container)?);
        monitor::create(container, plan, &resources, CloneFlags::empty(), io, gate)
    }

    fn is_outdated(&self, spare: &Container) -> bool {
        let image = image::FILES.map(|it| spare.record.decision().microvm.image.join(it));
        let programs = [&qemu::PLACES[..], &virtiofsd::PLACES].map(jail::find_program);
        let programs = programs.map(|it| it.unwrap_or_default().into());
        guest::has_changed(spare, image.into_iter().chain(programs))
    }

    /// The jails of QEMU and virtiofsd were made without the container in view.
    fn fits(&self, record: &Record, spare: &Container) -> bool {
        let jails = |it: &Record| {
            (
                it.confined.layers().landlock,
                it.decision().ids.forbids_set_id,
            )
        };
        let is_large_enough = match (Size::of(record), Size::of(&spare.record)) {
            (Ok(wanted), Ok(had)) => wanted.memory <= had.memory && wanted.cpus <= had.cpus,
            _ => false,
        };
        is_large_enough && jails(record) == jails(&spare.record)
    }

    fn exec(&self, container: &Container, exec: Exec, io: Io, gate: Gate) -> Result<Spawned> {
        monitor::exec(container, exec, io, gate)
    }

    fn guest<'a>(&self, container: &'a Container, role: Role<'a>) -> Result<Box<dyn Guest + 'a>> {
        let size = own_size(container)?.filter(|_| matches!(role, Role::First(_)));
        let boot = size.map(|size| Booted {
            owner: container,
            size,
        });
        Remote::boxed(container, role, Vm::of(container)?, boot)
    }

    fn kill(&self, container: &Container, signal: i32, all: bool) -> Result<()> {
        guest::kill(container, signal, all, Vm::of)
    }

    fn pause(&self, container: &Container) -> Result<()> {
        let freeze = || tell(container, |id| Request::Freeze { id, frozen: true });
        container.folder.replace_after(PAUSED, b"", freeze)
    }

    fn resume(&self, container: &Container) -> Result<()> {
        tell(container, |id| Request::Freeze { id, frozen: false })?;
        rustix::fs::unlinkat(&container.folder, PAUSED, AtFlags::empty())
            .context("record that the container runs")
    }

    fn is_paused(&self, container: &Container) -> bool {
        container.folder.has(PAUSED)
    }

    fn update(&self, container: &Container, changes: &Resources) -> Result<()> {
        let record = &container.record;
        let booted = Vm::of(container)?.facts()?.size.memory;
        let asked = changes.memory.limit.unwrap_or(0).max(0) as u64;
        ensure!(
            asked <= booted,
            "can't raise the memory limit to {}: the microVM was booted with room for {}",
            show_size(asked),
            show_size(booted)
        );
        let set_in_guest = |limits: &Resources| {
            let changes = Box::new(size::for_guest(limits));
            tell(container, |id| Request::Update { id, changes })
        };
        // The guest's cgroup puts its own values back if it fails, but its answer may be what was lost.
        let undo = |_: &Error| set_in_guest(record.resources()).unwrap_or_else(log::warn);
        record.cgroup.update(&size::for_host(record, changes), || {
            set_in_guest(changes).inspect_err(undo)
        })
    }

    fn stats(&self, container: &Container) -> Result<Stats> {
        let id = container.record.id.clone();
        match Vm::of(container)?.ask(&Request::Stats { id })? {
            Reply::Stats(stats) => Ok(*stats),
            _ => bail!("the microVM sent no statistics"),
        }
    }

    fn host_limits(&self, container: &Container) -> Result<Resources> {
        let record = &container.record;
        let vm = (!record.is_member()).then(|| Vm::owned_by(container).facts());
        let vm = vm.transpose()?.map(|facts| facts.size.back());
        Ok(size::host_cgroup(record, record.resources(), vm))
    }

    fn guest_program(&self) -> Option<&'static str> {
        Some("qemu-system-x86_64")
    }

    fn destroy(&self, container: &Container) -> Result<()> {
        match container.guest_owner() {
            Ok(None) => monitor::hop::give_back(container),
            Ok(Some(owner)) => guest::leave(&Vm::owned_by(&owner), container, &owner),
            // The VM went with its owner, and the export with the owner's folder.
            Err(_) => Ok(()),
        }
    }
}

/// The size of the VM that a container boots or has taken, unless it joins another's.
fn own_size(container: &Container) -> Result<Option<Size>> {
    let size = || match container.folder.has(spares::LINK) {
        true => Ok(Vm::owned_by(container).facts()?.size.back()),
        false => Size::of(&container.record),
    };
    (!container.record.is_member()).then(size).transpose()
}

fn tell(container: &Container, request: impl FnOnce(String) -> Request) -> Result<()> {
    Vm::of(container)?.tell(&request(container.record.id.clone()))
}
