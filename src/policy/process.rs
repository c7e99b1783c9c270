//! A tier's rules for a process: no root, no capabilities, and no way to regain either.

use std::path::{Path, PathBuf};

use super::confiner::Confiner;
use super::{Facts, Owner, RootUser};
use base::error::{Error, Result};
use bundle::{ContainerPath, IdMapping, Mount, NamespaceKind, Process, Spec, User};

/// The home of the user that replaces root.
pub const HOME: &str = "/home/stockade";

/// The sysctl for the lowest port that any user may listen on.
pub const LOW_PORTS: &str = "net.ipv4.ip_unprivileged_port_start";

/// Where that home would be on the host, if `mount` is a volume at the folder above it.
pub fn home_in(mount: &Mount) -> Option<PathBuf> {
    let name = HOME
        .strip_prefix(mount.destination.as_str())?
        .strip_prefix('/')?;
    mount.is_bind().then(|| Path::new(&mount.source).join(name))
}

/// Confines the container's first process. Returns whether its user needs a passwd entry.
pub(super) fn confine_init(
    confiner: &mut Confiner,
    spec: &mut Spec,
    facts: &Facts,
) -> Result<bool> {
    let Some(mut process) = spec.process.take() else {
        return Ok(false);
    };
    let sets = process.capabilities.iter();
    let could_bind = sets
        .flat_map(|it| &it.permitted)
        .any(|it| it == "CAP_NET_BIND_SERVICE");
    let was_root = confine(confiner, spec, &mut process)?;
    if could_bind && (was_root || confiner.is_leased && process.user.uid == 0) {
        open_low_ports(confiner, spec, facts);
    }
    // In another container's mount namespace there is nothing to mount.
    let moves_in = was_root && spec.creates(NamespaceKind::Mount);
    if moves_in {
        let User { uid, gid, .. } = process.user;

        let options = format!("nosuid,nodev,mode=700,uid={uid},gid={gid}");
        let home = Mount::of("tmpfs", HOME, &options);
        let volume_has_one = spec
            .mounts
            .iter()
            .filter_map(home_in)
            .any(|home| facts.files.contains_key(&home));
        if super::mounts::add_yielding(spec, home, volume_has_one) {
            confiner.changed(
                "mounts",
                format_args!("tmpfs added at {HOME}"),
                "gives its user a home",
            );
        }
        point_home(confiner, spec, &mut process);
    }
    spec.process = Some(process);
    Ok(moves_in)
}

/// A network that is only borrowed is somebody else's to set up.
fn open_low_ports(confiner: &mut Confiner, spec: &mut Spec, facts: &Facts) {
    let pod = facts.joins.named_pod.as_ref();
    let is_pods = spec.namespace(NamespaceKind::User).is_none()
        && match facts.joins.namespaces.get(&NamespaceKind::Network) {
            Some(Owner::Container(owner)) => Some(owner) == pod || spec.pinned_pod().is_some(),
            // A placeholder listens on nothing.
            Some(Owner::Vacant) => !spec.is_pod_placeholder(),
            _ => false,
        };
    // A leased root has the capability, which no network heeds, and podman makes the network itself.
    let is_engines = confiner.is_leased
        && facts.joins.namespaces.get(&NamespaceKind::Network) == Some(&Owner::Other);
    // Engines put a pod's sysctls in its first container's bundle alone.
    let mut keys = spec
        .linux
        .sysctl
        .keys()
        .chain(pod.iter().flat_map(|it| &it.sysctls));
    let is_set = keys.any(|key| key.replace('/', ".") == LOW_PORTS);
    if (spec.creates(NamespaceKind::Network) || is_pods || is_engines) && !is_set {
        spec.linux.sysctl.insert(LOW_PORTS.into(), "0".into());
        confiner.changed(
            "linux.sysctl",
            format_args!("{LOW_PORTS} set to 0"),
            "lets its user listen where root could",
        );
    }
}

pub(super) fn confine_exec(confiner: &mut Confiner, spec: &Spec, exec: &mut Process) -> Result<()> {
    let has_home = || is_writable_mount(spec, &ContainerPath::new(HOME));
    if confine(confiner, spec, exec)? && has_home() {
        point_home(confiner, spec, exec);
    }
    Ok(())
}

fn confine(confiner: &mut Confiner, spec: &Spec, process: &mut Process) -> Result<bool> {
    // Where its root is stored as the host's, a file capability would count on the host.
    let is_mapped = confiner.is_leased || confiner.rules.has_private_ids();
    let kept = Vec::from_iter(
        confiner
            .rules
            .kept_capabilities()
            .filter(|&it| !is_mapped || it != "CAP_SETFCAP"),
    );
    let mut dropped: Vec<String> = Vec::new();
    for set in process.capabilities.get_or_insert_default().sets_mut() {
        dropped.extend(set.extract_if(.., |name| !kept.contains(&name.as_str())));
    }
    dropped.sort_unstable();
    dropped.dedup();
    if !dropped.is_empty() {
        let change = format!("dropped {}", dropped.join(", "));
        let rule = if kept.is_empty() {
            "grants no capabilities"
        } else {
            "grants no other capabilities"
        };
        confiner.changed("process.capabilities", change, rule);
    }
    if !std::mem::replace(&mut process.no_new_privileges, true) {
        confiner.changed(
            "process.noNewPrivileges",
            "set",
            "lets no program gain privileges",
        );
    }
    let remapped = leave_root(confiner, spec, &mut process.user)?;
    super::ids::fit_user(confiner, &process.user)?;
    if remapped {
        carry_capabilities(confiner, process);
    }
    Ok(remapped)
}

/// Root has its permitted capabilities after `execve`. Anyone else has only the ambient ones, so
/// without this `keep_capabilities` would do nothing for a root that was moved.
fn carry_capabilities(confiner: &mut Confiner, process: &mut Process) {
    let sets = process.capabilities.get_or_insert_default();
    let held = sets
        .permitted
        .iter()
        .filter(|name| sets.bounding.contains(name));
    let held: Vec<String> = held.cloned().collect();
    if !held.is_empty() {
        let change = format!("made ambient: {}", held.join(", "));
        confiner.changed(
            "process.capabilities",
            change,
            "keeps these for a user that is not root",
        );
        (sets.inheritable, sets.ambient) = (held.clone(), held);
    }
}

/// Whether an id is the host's root, given the mappings of the container's user namespace, if any.
fn is_root(mappings: Option<&[IdMapping]>, id: u32) -> bool {
    // An id that the mappings don't hold can't be used at all, so it counts as root.
    mappings.map_or(id == 0, |ranges| {
        IdMapping::to_host(ranges, id).map_or(id == 0, |host| host == 0)
    })
}

fn leave_root(confiner: &mut Confiner, spec: &Spec, user: &mut User) -> Result<bool> {
    let namespaced = spec.namespace(NamespaceKind::User).is_some();
    let uids = namespaced.then_some(spec.linux.uid_mappings.as_slice());
    let gids = namespaced.then_some(spec.linux.gid_mappings.as_slice());
    let (root_uid, root_gid) = (is_root(uids, user.uid), is_root(gids, user.gid));
    let (uid, gid) = confiner.rules.user;
    let refusal = |cause: &str, fix: String| Err(Error::refused(confiner.tier, cause, fix));
    match confiner.rules.root_user {
        RootUser::Keep | RootUser::Contain => return Ok(false),
        RootUser::Refuse if root_uid || root_gid => {
            let setting = confiner.setting("root_user = \"remap\"");
            let fix = format!("Run it as another user and group, or set {setting}.");
            return refusal("does not run a workload as root (uid or gid 0)", fix);
        }
        _ if (root_uid && is_root(uids, uid)) || (root_gid && is_root(gids, gid)) => {
            let cause = format!("moves root to {uid}:{gid}, which the user namespace maps to root");
            return refusal(
                &cause,
                "Map that user to an unprivileged one on the host.".into(),
            );
        }
        RootUser::Refuse | RootUser::Remap => {}
    }
    const RULE: &str = "does not run as root";
    if root_uid {
        confiner.changed(
            "process.user.uid",
            format_args!("{} became {uid}", user.uid),
            RULE,
        );
        user.uid = uid;
    }
    if root_gid {
        confiner.changed(
            "process.user.gid",
            format_args!("{} became {gid}", user.gid),
            RULE,
        );
        user.gid = gid;
    }
    if user
        .additional_gids
        .extract_if(.., |gid| is_root(gids, *gid))
        .count()
        > 0
    {
        confiner.changed("process.user.additionalGids", "root's group removed", RULE);
    }
    Ok(root_uid)
}

fn point_home(confiner: &mut Confiner, spec: &Spec, process: &mut Process) {
    let usable = |home: &str| {
        home == HOME
            || (home.starts_with('/') && is_writable_mount(spec, &ContainerPath::new(home)))
    };
    if !process.var("HOME").is_some_and(usable) {
        process.set_var("HOME", HOME);
        confiner.changed(
            "process.env",
            format_args!("HOME set to {HOME}"),
            "gives its user a home",
        );
    }
}

fn is_writable_mount(spec: &Spec, path: &ContainerPath) -> bool {
    let top = spec
        .mounts
        .iter()
        .rfind(|mount| path.is_within(mount.destination.as_str()));
    top.is_some_and(|mount| !mount.is_read_only())
}
