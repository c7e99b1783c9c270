//! Confines a process from inside gVisor, and then becomes it.
//!
//! runsc gives an exec no seccomp filter, turns every errno of a filter into EPERM, and ignores
//! masked paths, read-only paths, the umask and `startContainer` hooks. So every process starts as
//! this binary instead. It starts as the guest's root, which keeps the container's other processes
//! from tracing it before it is confined.

use std::convert::Infallible;
use std::fs::{self, File};
use std::io::{BufReader, Write};
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use caps::Capability::*;
use nix::sys::prctl;
use rustix::fs::{Mode, OFlags};

use super::guest_limits::{self, ProcessCap};
use super::guest_root;
use super::handshake::{self, Launch, Order, Report, Setup};
use crate::backend::confine::{Kernel, Sealed, confine};
use crate::plan::ProcessPlan;
use base::error::{Context, Error, Result, bail, ensure};
use base::input;
use base::mirror::Mirror;
use bundle::{ContainerPath, Spec};
use linux::enforce::credentials::Capabilities;
use linux::enforce::landlock;
use linux::enforce::passwd::Passwd;
use linux::enforce::rlimits;
use linux::hooks::Subject;
use policy::Confined;

/// The hidden command. A first process gets the folder with its pipes as an argument, and an exec
/// gets them as descriptors 3 and 4.
pub const COMMAND: &str = "gvisor-launch";

/// The launcher's name in its folder.
pub(super) const BINARY: &str = "stockade";

/// The command line of the launcher in `folder`, a path in the container.
pub(super) fn command(folder: &str) -> Vec<String> {
    vec![format!("{folder}/{BINARY}"), COMMAND.into()]
}

/// What the launcher starts with: what it needs, and what the workload is to keep.
pub(super) fn capabilities(kept: Capabilities) -> u64 {
    let own = [
        CAP_CHOWN,
        CAP_DAC_OVERRIDE,
        CAP_FOWNER,
        CAP_NET_ADMIN,
        CAP_SETGID,
        CAP_SETPCAP,
        CAP_SETUID,
        CAP_SYS_ADMIN,
        CAP_SYS_RESOURCE,
    ];
    let own = own.iter().fold(0, |mask, it| mask | it.bitmask());
    // runsc allows no raw sockets.
    (own | kept.bounding | kept.permitted) & !CAP_NET_RAW.bitmask()
}

/// What the launcher is told. The guest learns nothing of the host that it has no use for.
pub(super) fn request(confined: &Confined, process_cap: ProcessCap, setup: Option<Setup>) -> Order {
    let whole = confined.spec();
    let mut spec = Spec::default();
    spec.linux.personality = whole.linux.personality.clone();
    spec.linux.memory_policy = whole.linux.memory_policy.clone();
    if setup.is_some() {
        spec.linux.masked_paths = whole.linux.masked_paths.clone();
        spec.linux.readonly_paths = whole.linux.readonly_paths.clone();
        spec.domainname = whole.domainname.clone();
        if !whole.hooks.start_container.is_empty() {
            spec.hooks.start_container = whole.hooks.start_container.clone();
            spec.annotations = whole.annotations.clone();
        }
    }
    let own_limits = whole.linux.resources.binding();
    Order::Launch(Box::new(Launch {
        process: whole.process.clone().unwrap_or_default(),
        layers: Mirror::of(confined.layers()),
        spec,
        process_cap,
        setup,
        cpus: confined.decision().guest_limits.unwrap_or(own_limits).cpus,
    }))
}

pub fn main(folder: Option<&Path>) -> Result<u8> {
    let (orders, mut reports) = open_pipes(folder)?;
    prctl::set_dumpable(false).context("become non-dumpable")?;
    let announced = reports.write_all(&[handshake::PRESENT]);
    announced.context("report to the monitor")?;
    match obey(orders, &reports) {
        Ok(()) => report(&reports, &Report::Done).map(|()| 0),
        Err(error) => report(&reports, &Report::Failed((&error).into())).map(|()| 1),
    }
}

fn obey(orders: File, reports: &File) -> Result<()> {
    let order = serde_json::from_reader(BufReader::new(orders));
    match order.context("read the monitor's request")? {
        Order::Launch(request) => launch(*request, reports).map(drop),
        Order::SetLimits(limits, cap) => {
            cap.map_or(Ok(()), ProcessCap::impose)?;
            limits.show_again()
        }
    }
}

fn launch(mut request: Launch, reports: &File) -> Result<Infallible> {
    request.spec.process = Some(request.process);
    let mut plan = ProcessPlan::unjudged(&request.spec, &request.layers.back())?;
    ensure!(
        plan.filter.is_some() && plan.no_new_privileges,
        "the tier has no seccomp filter"
    );
    if let Some(setup) = &request.setup {
        let warn = |text| report(reports, &Report::Warning(text));
        guest_root::set_up(&request.spec, setup, &plan, warn).map_err(Error::unenforceable)?;
    }
    request.cpus.map_or(Ok(()), guest_limits::show_cpus)?;
    request.process_cap.add_to(&mut plan.rlimits);
    rlimits::make_room(&plan.rlimits).map_err(Error::unenforceable)?;
    let plan = &plan;
    let Sealed { program, path, .. } = confine(plan, Gvisor { plan, reports })?;
    if let Some(Setup { id, bundle, .. }) = &request.setup {
        let subject = Subject {
            id,
            bundle,
            annotations: &request.spec.annotations,
            hooks: &request.spec.hooks,
        };
        subject.run_before_exec(&program.env)?;
    }
    report(reports, &Report::Done)?;
    program.execute(&path)
}

fn open_pipes(folder: Option<&Path>) -> Result<(File, File)> {
    let open = |name, number| match folder {
        Some(folder) => File::options()
            .read(number == 3)
            .write(number == 4)
            .open(folder.join(name)),
        None => sys::fd::adopt(number).map(File::from),
    };
    let pipes = open(handshake::REQUEST, 3).and_then(|it| Ok((it, open(handshake::REPORTS, 4)?)));
    pipes.context("only Stockade runs this command, inside gVisor")
}

fn report(mut reports: &File, report: &Report) -> Result<()> {
    reports
        .write_all(&serde_json::to_vec(report)?)
        .context("report to the monitor")
}

struct Gvisor<'a> {
    plan: &'a ProcessPlan,
    reports: &'a File,
}

impl Kernel for Gvisor<'_> {
    /// Lets the user open `/dev/stdout` and its kin. The owner changes only in the guest.
    fn take_streams(&mut self) -> Result<()> {
        use rustix::stdio::{stderr, stdin, stdout};
        let user = &self.plan.credentials;
        let give = |stream| std::os::unix::fs::fchown(stream, Some(user.uid), Some(user.gid));
        let given = [stdin(), stdout(), stderr()].into_iter().try_for_each(give);
        given.context("give the standard streams to the user")
    }

    /// gVisor has no `openat2`, and this process is inside the root already.
    fn passwd(&self) -> Result<Passwd> {
        let path = Path::new("/etc/passwd");
        match fs::metadata(path) {
            Ok(found) if found.is_file() => {
                let file =
                    rustix::fs::open(path, OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())?;
                input::read_bytes(File::from(file), Passwd::SIZE_LIMIT).map(Passwd::from)
            }
            Ok(found) if !found.file_type().is_char_device() => {
                bail!("the container's /etc/passwd is not a regular file")
            }
            _ => Ok(Vec::new().into()),
        }
    }

    /// gVisor has no AppArmor or SELinux, so the policy has removed the labels.
    fn label(&self) -> Result<()> {
        Ok(())
    }

    fn landlock(&self, _: &[ContainerPath]) -> Result<landlock::Rules> {
        bail!("the launcher was asked for Landlock")
    }

    fn enter(&self, folder: &ContainerPath) -> Result<()> {
        Ok(std::env::set_current_dir(folder.as_str())?)
    }

    fn assume_credentials(&self) -> Result<()> {
        let warn = |text| report(self.reports, &Report::Warning(text));
        let mut credentials = self.plan.credentials.clone();
        let mut warnings = Vec::new();
        let sets = &mut credentials.capabilities;
        if sets.inheritable != 0 && rustix::thread::clear_ambient_capability_set().is_err() {
            warnings.push("this gVisor has no ambient capabilities, so only root keeps any".into());
            (sets.inheritable, sets.ambient) = (0, 0);
        }
        warnings.extend(credentials.assume(false)?);
        warnings.into_iter().try_for_each(warn)
    }

    /// It has only its two pipes, which are the guest's own and close on exec.
    fn shed_runtime(self) -> Result<()> {
        Ok(())
    }
}
