//! A tier's edits to what a container sees of the filesystem.

use std::path::Path;

use super::confiner::Confiner;
use super::decision::Changes;
use super::keys::RootUser;
use super::{Facts, Token};
use base::error::{Context, Result};
use bundle::{ContainerPath, Mount, NamespaceKind, Spec};

const TOKEN_FOLDERS: [&str; 2] = [
    "/var/run/secrets/kubernetes.io/serviceaccount",
    "/run/secrets/kubernetes.io/serviceaccount",
];

/// Its folder in the container's state, and its name there.
pub const NOTIFY_SOCKET: (&str, &str) = ("notify", "notify.sock");

/// Files that describe the host's memory, keys, timing or hardware.
pub const MASKED_PATHS: [&str; 12] = [
    "/proc/acpi",
    "/proc/asound",
    "/proc/interrupts",
    "/proc/kcore",
    "/proc/keys",
    "/proc/latency_stats",
    "/proc/sched_debug",
    "/proc/scsi",
    "/proc/timer_list",
    "/proc/timer_stats",
    "/sys/devices/virtual/powercap",
    "/sys/firmware",
];

/// Files that change the host's kernel.
pub const READ_ONLY_PATHS: [&str; 5] = [
    "/proc/bus",
    "/proc/fs",
    "/proc/irq",
    "/proc/sys",
    "/proc/sysrq-trigger",
];

pub(super) fn remove_token(confiner: &mut Confiner, spec: &mut Spec) {
    if confiner.rules.service_account_token == Token::Keep {
        return;
    }
    let is_token = |mount: &mut Mount| {
        TOKEN_FOLDERS
            .iter()
            .any(|at| mount.destination.is_within(at))
    };
    for token in spec.mounts.extract_if(.., is_token) {
        let change = format!("{} removed", token.destination);
        confiner.changed("mounts", change, "gets no Kubernetes service-account token");
    }
}

/// Replaces each host path by the one that was checked, which has no symbolic links. The backend
/// then follows none, so a link swapped in after the check leads nowhere.
pub(super) fn pin_sources(confiner: &mut Confiner, spec: &mut Spec, facts: &Facts) {
    resolve_sources(spec, facts, |field, path, real| {
        let change = format!("{} resolved to {}", path.display(), real.display());
        confiner.changed(field, change, "follows no link after it has judged a path");
    });
}

/// `changed` hears of the field, the path and its real path.
pub(super) fn resolve_sources(
    spec: &mut Spec,
    facts: &Facts,
    mut changed: impl FnMut(&str, &Path, &Path),
) {
    let mut pin = |field, path: &Path| {
        let real = facts.real(path);
        if real != path {
            changed(field, path, real);
        }
        real.to_owned()
    };
    spec.root.path = pin("root.path", &spec.root.path);
    for mount in spec.mounts.iter_mut().filter(|mount| mount.is_bind()) {
        mount.source = pin("mounts", Path::new(&mount.source))
            .to_string_lossy()
            .into();
    }
}

/// Returns whether the passwd file is covered. A contained root is in the image's, and may add to that.
pub(super) fn name_user(
    confiner: &mut Confiner,
    spec: &mut Spec,
    facts: &Facts,
    has_new_user: bool,
) -> Result<bool> {
    const RULE: &str = "gives its user a name";
    if !has_new_user && (!facts.names_user || confiner.rules.root_user == RootUser::Contain) {
        return Ok(false);
    }
    if spec
        .process
        .as_ref()
        .is_some_and(|it| it.user.gid == confiner.rules.user.1)
    {
        cover(confiner, spec, facts, "/etc/group", RULE)?;
    }
    cover(confiner, spec, facts, "/etc/passwd", RULE)
}

/// Covers a file of the image by the one of that name which `create` writes in the state folder, unless
/// the bundle mounts its own. Returns whether it did.
pub(super) fn cover(
    confiner: &mut Confiner,
    spec: &mut Spec,
    facts: &Facts,
    file: &str,
    rule: &str,
) -> Result<bool> {
    let source = facts
        .folder
        .join(Path::new(file).file_name().unwrap_or_default());
    let source = source
        .to_str()
        .context("the state folder's name is not UTF-8")?;
    let copy = Mount::new(file, "bind", source, "bind,ro,nosuid,nodev,noexec");
    let covers = |mount: &Mount| copy.destination.is_within(mount.destination.as_str());
    if spec.mounts.iter().any(covers) {
        return Ok(false);
    }
    spec.mounts.insert(0, copy);
    confiner.changed("mounts", format_args!("{file} covered by a copy"), rule);
    Ok(true)
}

/// In any tier, and at runc's path. The socket comes to be in its folder at `start`.
pub(super) fn add_notify_socket(
    changes: &mut Changes,
    spec: &mut Spec,
    facts: &Facts,
) -> Result<()> {
    let (folder, name) = NOTIFY_SOCKET;
    let (source, place) = (facts.folder.join(folder), format!("/run/{folder}"));
    let source = source
        .to_str()
        .context("the state folder's name is not UTF-8")?;
    spec.mounts.push(Mount::new(
        &place,
        "bind",
        source,
        "bind,ro,nosuid,nodev,noexec",
    ));
    if let Some(process) = &mut spec.process {
        process.set_var("NOTIFY_SOCKET", &format!("{place}/{name}"));
    }
    changes.add(
        "mounts",
        format_args!("a socket added in {place}"),
        "its caller has NOTIFY_SOCKET",
    );
    Ok(())
}

/// A plain `ro` leaves the mounts beneath a bind writable: those that it has, and those that the
/// host makes there later.
pub(super) fn deepen_read_only(confiner: &mut Confiner, spec: &mut Spec) {
    for mount in spec
        .mounts
        .iter_mut()
        .filter(|mount| mount.is_bind() && mount.is_read_only())
    {
        let is_shallow = mount.has_option("rbind") && !mount.has_option("rro");
        let propagation = mount
            .options
            .iter()
            .rfind(|option| option.ends_with("private") || option.ends_with("slave"));
        let is_open = propagation.is_none_or(|last| last != "rprivate");
        mount.options.extend(is_shallow.then(|| "rro".into()));
        mount.options.extend(is_open.then(|| "rprivate".into()));
        if is_shallow || is_open {
            let change = format!("{} made read-only all the way down", mount.destination);
            confiner.changed(
                "mounts",
                change,
                "leaves nothing writable beneath a read-only mount",
            );
        }
    }
}

pub(super) fn protect_root(confiner: &mut Confiner, spec: &mut Spec) {
    if !confiner.rules.read_only_root {
        return;
    }
    if !std::mem::replace(&mut spec.root.readonly, true) {
        confiner.changed("root.readonly", "set", "has read_only_root");
    }
    for path in &confiner.rules.writable_paths {
        let tmpfs = Mount::of("tmpfs", path.as_str(), "nosuid,nodev,mode=1777");
        if add_yielding(spec, tmpfs, true) {
            let change = format!("tmpfs added at {path}");
            confiner.changed("mounts", change, "lists it in writable_paths");
        }
    }
}

/// Landlock can allow `mq_open` only by a rule for a mount of the queues.
pub(super) fn add_queues(confiner: &mut Confiner, spec: &mut Spec) {
    let has_room = spec
        .mounts
        .iter()
        .rfind(|it| it.destination == *"/dev")
        .is_some_and(|it| it.kind == "tmpfs" && !it.is_bind());
    let is_own = spec.creates(NamespaceKind::Ipc) && spec.creates(NamespaceKind::Mount);
    let queues = Mount::of("mqueue", "/dev/mqueue", "nosuid,nodev,noexec");
    if has_room
        && is_own
        && spec.mounts.iter().all(|it| it.kind != "mqueue")
        && add_yielding(spec, queues, true)
    {
        confiner.changed(
            "mounts",
            "mqueue added at /dev/mqueue",
            "lets it use message queues",
        );
    }
}

/// Adds one of the tier's mounts so that it hides nothing of the bundle's: not at all where the
/// bundle has a mount at that place, or a volume above it that `volume_serves`, and before the
/// mounts beneath it.
pub(super) fn add_yielding(spec: &mut Spec, mount: Mount, volume_serves: bool) -> bool {
    let place = &mount.destination;
    let is_above = |other: &Mount| place.is_within(other.destination.as_str());
    let above = spec.mounts.iter().rposition(is_above);
    let covered = above.map(|index| &spec.mounts[index]).is_some_and(|other| {
        other.destination == *place || (other.is_bind() && (volume_serves || other.is_read_only()))
    });
    if !covered {
        // As early as possible, since links such as /var/run can put any later mount beneath it.
        spec.mounts
            .insert(above.map_or(0, |index| index + 1), mount);
    }
    !covered
}

pub(super) fn hide_kernel_files(confiner: &mut Confiner, spec: &mut Spec) {
    let mut add = |field: &str, list: &mut Vec<ContainerPath>, usual: &[&str]| {
        let listed = |path: &str| list.iter().any(|known| *known == *path);
        let missing: Vec<&str> = usual.iter().copied().filter(|path| !listed(path)).collect();
        if !missing.is_empty() {
            let change = format!("added {}", missing.join(", "));
            confiner.changed(field, change, "keeps the host's kernel files out of reach");
            list.extend(missing.into_iter().map(ContainerPath::new));
        }
    };
    add(
        "linux.maskedPaths",
        &mut spec.linux.masked_paths,
        &MASKED_PATHS,
    );
    add(
        "linux.readonlyPaths",
        &mut spec.linux.readonly_paths,
        &READ_ONLY_PATHS,
    );
}
