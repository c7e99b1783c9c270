//! A tier's edits to what a container sees of the filesystem.

use std::path::Path;

use super::abilities::NOTIFY;
use super::{Change, Confiner, Decision, Facts, Token};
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
    let is_token = |it: &mut Mount| TOKEN_FOLDERS.iter().any(|at| it.destination.is_within(at));
    for token in spec.mounts.extract_if(.., is_token) {
        let change = format!("{} removed", token.destination);
        confiner.changed("mounts", change, "gets no Kubernetes service-account token");
    }
}

/// Replaces each host path by the one that was checked, which has no symbolic links. The backend
/// then follows none, so a link swapped in after the check leads nowhere.
pub(super) fn pin_sources(confiner: &mut Confiner, spec: &mut Spec, facts: &Facts) {
    for (field, change) in resolve_sources(spec, facts) {
        confiner.changed(field, change, "follows no link after it has judged a path");
    }
}

/// `trusted` too follows no link, once its caller has named a path.
pub(super) fn pin_sources_in_trusted(spec: &mut Spec, facts: &Facts) {
    if !facts.named_paths.is_empty() {
        resolve_sources(spec, facts);
    }
}

/// Returns each field that it has changed, and how.
fn resolve_sources(spec: &mut Spec, facts: &Facts) -> Vec<(&'static str, String)> {
    let mut changes = Vec::new();
    let mut pin = |field, path: &Path| {
        let real = facts.real(path);
        if real != path {
            let change = format!("{} resolved to {}", path.display(), real.display());
            changes.push((field, change));
        }
        real.to_owned()
    };
    spec.root.path = pin("root.path", &spec.root.path);
    for mount in spec.mounts.iter_mut().filter(|mount| mount.is_bind()) {
        let real = pin("mounts", Path::new(&mount.source));
        mount.source = real.to_string_lossy().into();
    }
    changes
}

/// Covers the image's account files by copies that have the tier's user. A contained root is in the image's own
/// files already, and may add to them.
pub(super) fn name_user(
    confiner: &mut Confiner,
    spec: &mut Spec,
    facts: &Facts,
    was_root: bool,
) -> Result<()> {
    const RULE: &str = "gives its user a name";
    let has_new_user = was_root && spec.creates(NamespaceKind::Mount);
    if !has_new_user && (!facts.names_user || confiner.rules.contains_root()) {
        return Ok(());
    }
    if spec.process.as_ref().map(|it| it.user.gid) == Some(confiner.rules.user.1) {
        cover(confiner, spec, facts, "/etc/group", RULE)?;
    }
    confiner.decision.adds_passwd_entry = cover(confiner, spec, facts, "/etc/passwd", RULE)?;
    Ok(())
}

/// A read-only bind, at `place`, of what `create` writes under `name` in the container's state folder.
pub(super) fn from_state_folder(facts: &Facts, name: &str, place: &str) -> Result<Mount> {
    let path = facts.folder.join(name);
    let source = path.to_str();
    let source = source.context("the state folder's name is not UTF-8")?;
    let options = "bind,ro,nosuid,nodev,noexec";
    Ok(Mount::new(place, "bind", source, options))
}

/// Covers a file of the image by the one of that name in the state folder, unless the bundle mounts its own.
/// Returns whether it did.
pub(super) fn cover(
    confiner: &mut Confiner,
    spec: &mut Spec,
    facts: &Facts,
    file: &str,
    rule: &str,
) -> Result<bool> {
    let copy = from_state_folder(facts, file.rsplit('/').next().unwrap_or(file), file)?;
    let covers = |mount: &Mount| copy.destination.is_within(mount.destination.as_str());
    if spec.mounts.iter().any(covers) {
        return Ok(false);
    }
    spec.mounts.insert(0, copy);
    confiner.changed("mounts", format_args!("{file} covered by a copy"), rule);
    Ok(true)
}

/// In any tier, and at runc's path. `start` makes the socket in that folder.
pub(super) fn add_notify_socket(
    decision: &mut Decision,
    spec: &mut Spec,
    facts: &Facts,
) -> Result<()> {
    if !facts.notifies || !decision.choice.backend.can(&NOTIFY) {
        return Ok(());
    }
    let (folder, name) = NOTIFY_SOCKET;
    let place = format!("/run/{folder}");
    spec.mounts.push(from_state_folder(facts, folder, &place)?);
    if let Some(process) = &mut spec.process {
        process.set_var("NOTIFY_SOCKET", &format!("{place}/{name}"));
    }
    decision.changes.0.push(Change {
        field: "mounts".into(),
        change: format!("a socket added in {place}"),
        reason: "its caller has NOTIFY_SOCKET".into(),
    });
    Ok(())
}

/// A plain `ro` leaves the mounts beneath a bind writable: those that it has, and those that the
/// host makes there later.
pub(super) fn deepen_read_only(confiner: &mut Confiner, spec: &mut Spec) {
    let binds = spec.mounts.iter_mut().filter(|it| it.is_bind());
    for mount in binds.filter(|it| it.is_read_only()) {
        let is_shallow = mount.has_option("rbind") && !mount.has_option("rro");
        let is_propagation = |it: &&String| it.ends_with("private") || it.ends_with("slave");
        let propagation = mount.options.iter().rfind(is_propagation);
        let is_open = propagation.is_none_or(|last| last != "rprivate");
        mount.options.extend(is_shallow.then(|| "rro".into()));
        mount.options.extend(is_open.then(|| "rprivate".into()));
        if is_shallow || is_open {
            let change = format!("{} made read-only all the way down", mount.destination);
            let rule = "leaves nothing writable beneath a read-only mount";
            confiner.changed("mounts", change, rule);
        }
    }
}

pub(super) fn protect_root(confiner: &mut Confiner, spec: &mut Spec, facts: &Facts) {
    if !spec.creates(NamespaceKind::Mount) {
        let rule = "runs it in the root of the container that it joins";
        return confiner.changed("mounts", "none made, nor a root", rule);
    }
    if let Some(disk) = &facts.disk {
        confiner.changed("root.path", disk, "bounds what a sandbox writes");
    }
    if confiner.rules.read_only_root {
        make_root_read_only(confiner, spec);
    }
    let mut hide = |field: &str, list: &mut Vec<ContainerPath>, usual: &[&str]| {
        let mut missing = usual.to_vec();
        missing.retain(|path| list.iter().all(|known| known != *path));
        if !missing.is_empty() {
            let change = format!("added {}", missing.join(", "));
            confiner.changed(field, change, "keeps the host's kernel files out of reach");
            list.extend(missing.into_iter().map(ContainerPath::new));
        }
    };
    let (masked, read_only) = (&mut spec.linux.masked_paths, &mut spec.linux.readonly_paths);
    hide("linux.maskedPaths", masked, &MASKED_PATHS);
    hide("linux.readonlyPaths", read_only, &READ_ONLY_PATHS);
}

fn make_root_read_only(confiner: &mut Confiner, spec: &mut Spec) {
    if !std::mem::replace(&mut spec.root.readonly, true) {
        confiner.changed("root.readonly", "set", "has read_only_root");
    }
    for path in &confiner.rules.writable_paths {
        let tmpfs = Mount::of("tmpfs", path.as_str(), "nosuid,nodev,mode=1777");
        if add_unless_covered(spec, tmpfs, true) {
            let change = format!("tmpfs added at {path}");
            confiner.changed("mounts", change, "lists it in writable_paths");
        }
    }
}

/// Landlock can allow `mq_open` only by a rule for a mount of the queues.
pub(super) fn add_queues(confiner: &mut Confiner, spec: &mut Spec) {
    let dev = spec.mounts.iter().rfind(|it| it.destination == *"/dev");
    let has_room = dev.is_some_and(|it| it.kind == "tmpfs" && !it.is_bind());
    let is_own = spec.creates(NamespaceKind::Ipc) && spec.creates(NamespaceKind::Mount);
    let is_missing = spec.mounts.iter().all(|it| it.kind != "mqueue");
    let queues = Mount::of("mqueue", "/dev/mqueue", "nosuid,nodev,noexec");
    if has_room && is_own && is_missing && add_unless_covered(spec, queues, true) {
        let change = "mqueue added at /dev/mqueue";
        confiner.changed("mounts", change, "lets it use message queues");
    }
}

/// Adds one of the tier's mounts so that it hides nothing of the bundle's, and returns whether it did. It is left
/// out if the bundle has a mount at that place, or a bind above it that is read-only or that `volume_serves` instead.
pub(super) fn add_unless_covered(spec: &mut Spec, mount: Mount, volume_serves: bool) -> bool {
    let place = &mount.destination;
    let is_above = |other: &Mount| place.is_within(other.destination.as_str());
    let above = spec.mounts.iter().rposition(is_above);
    let covered = above.map(|index| &spec.mounts[index]).is_some_and(|other| {
        other.destination == *place || (other.is_bind() && (volume_serves || other.is_read_only()))
    });
    if !covered {
        // As early as possible, since links such as /var/run can put any later mount beneath it.
        let index = above.map_or(0, |index| index + 1);
        spec.mounts.insert(index, mount);
    }
    !covered
}
