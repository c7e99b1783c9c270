//! A tier's rules for a process: no root, no capabilities, and no way to regain either.

use std::mem::replace;
use std::path::{Path, PathBuf};

use super::{Confiner, Facts, Owner, RootUser};
use base::error::Result;
use bundle::{ContainerPath, IdMapping, Mount, NamespaceKind, Process, Spec, User};

/// The home of the user that replaces root.
pub const HOME: &str = "/home/stockade";

/// The sysctl for the lowest port that any user may listen on.
pub const LOW_PORTS: &str = "net.ipv4.ip_unprivileged_port_start";

/// Where that home would be on the host, if `mount` is a volume at the folder above it.
pub fn home_in(mount: &Mount) -> Option<PathBuf> {
    let rest = HOME.strip_prefix(mount.destination.as_str())?;
    let name = rest.strip_prefix('/')?;
    mount.is_bind().then(|| Path::new(&mount.source).join(name))
}

/// Confines the container's first process. Returns whether it was root, and has been given another user.
pub(super) fn confine_init(
    confiner: &mut Confiner,
    spec: &mut Spec,
    facts: &Facts,
) -> Result<bool> {
    let Some(mut process) = spec.process.take() else {
        return Ok(false);
    };
    let sets = process.capabilities.iter();
    let mut permitted = sets.flat_map(|it| &it.permitted);
    let could_bind = permitted.any(|it| it == "CAP_NET_BIND_SERVICE");
    let was_root = confine(confiner, spec, &mut process)?;
    if could_bind && (was_root || confiner.decision.ids.is_leased() && process.user.uid == 0) {
        open_low_ports(confiner, spec, facts);
    }
    // In another container's mount namespace there is nothing to mount.
    if was_root && spec.creates(NamespaceKind::Mount) {
        let User { uid, gid, .. } = process.user;
        let options = format!("nosuid,nodev,mode=700,uid={uid},gid={gid}");
        let home = Mount::of("tmpfs", HOME, &options);
        let mut in_volumes = spec.mounts.iter().filter_map(home_in);
        let volume_has_one = in_volumes.any(|home| facts.files.contains_key(&home));
        if super::mounts::add_unless_covered(spec, home, volume_has_one) {
            let change = format!("tmpfs added at {HOME}");
            confiner.changed("mounts", change, "gives its user a home");
        }
        point_home(confiner, spec, &mut process);
    }
    spec.process = Some(process);
    Ok(was_root)
}

/// A network that is only borrowed is somebody else's to set up.
fn open_low_ports(confiner: &mut Confiner, spec: &mut Spec, facts: &Facts) {
    let pod = facts.joins.named_pod.as_ref();
    let network = facts.joins.namespaces.get(&NamespaceKind::Network);
    let is_pods = spec.namespace(NamespaceKind::User).is_none()
        && match network {
            Some(Owner::Container(owner)) => Some(owner) == pod || spec.pinned_pod().is_some(),
            // A placeholder listens on nothing.
            Some(Owner::Vacant) => !spec.is_pod_placeholder(),
            _ => false,
        };
    // podman makes the network itself. A leased root keeps the capability, but it counts in no network.
    let is_engines = confiner.decision.ids.is_leased() && network == Some(&Owner::Other);
    // Engines put a pod's sysctls in its first container's bundle alone.
    let of_pod = pod.iter().flat_map(|it| &it.sysctls);
    let mut keys = spec.linux.sysctl.keys().chain(of_pod);
    let is_set = keys.any(|key| key.replace('/', ".") == LOW_PORTS);
    if (spec.creates(NamespaceKind::Network) || is_pods || is_engines) && !is_set {
        spec.linux.sysctl.insert(LOW_PORTS.into(), "0".into());
        let change = format!("{LOW_PORTS} set to 0");
        let rule = "lets its user listen where root could";
        confiner.changed("linux.sysctl", change, rule);
    }
}

pub(super) fn confine_exec(confiner: &mut Confiner, spec: &Spec, exec: &mut Process) -> Result<()> {
    if confine(confiner, spec, exec)? && is_writable(spec, HOME) {
        point_home(confiner, spec, exec);
    }
    Ok(())
}

fn confine(confiner: &mut Confiner, spec: &Spec, process: &mut Process) -> Result<bool> {
    // Where its root is stored as the host's, a file capability would count on the host.
    let is_mapped = confiner.decision.ids.is_leased() || confiner.rules.has_private_ids();
    let mut kept = Vec::from_iter(confiner.rules.kept_capabilities());
    kept.retain(|&it| !is_mapped || it != "CAP_SETFCAP");
    let mut dropped: Vec<String> = Vec::new();
    for set in process.capabilities.get_or_insert_default().sets_mut() {
        dropped.extend(set.extract_if(.., |name| !kept.contains(&name.as_str())));
    }
    dropped.sort_unstable();
    dropped.dedup();
    if !dropped.is_empty() {
        let change = format!("dropped {}", dropped.join(", "));
        let rule = match kept.is_empty() {
            true => "grants no capabilities",
            false => "grants no other capabilities",
        };
        confiner.changed("process.capabilities", change, rule);
    }
    if !replace(&mut process.no_new_privileges, true) {
        let rule = "lets no program gain privileges";
        confiner.changed("process.noNewPrivileges", "set", rule);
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
    let mut held = sets.permitted.clone();
    held.retain(|name| sets.bounding.contains(name));
    if !held.is_empty() {
        let change = format!("made ambient: {}", held.join(", "));
        let rule = "keeps these for a user that is not root";
        confiner.changed("process.capabilities", change, rule);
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
    let tier = confiner.tier;
    match confiner.rules.root_user {
        RootUser::Keep | RootUser::Contain => return Ok(false),
        RootUser::Refuse if root_uid || root_gid => {
            let setting = confiner.setting("root_user = \"remap\"");
            let fix = format!("Run it as another user and group, or set {setting}.");
            return tier.refuse("does not run a workload as root (uid or gid 0)", fix);
        }
        _ if (root_uid && is_root(uids, uid)) || (root_gid && is_root(gids, gid)) => {
            let cause = format!("moves root to {uid}:{gid}, which the user namespace maps to root");
            return tier.refuse(cause, "Map that user to an unprivileged one on the host.");
        }
        RootUser::Refuse | RootUser::Remap => {}
    }
    const RULE: &str = "does not run as root";
    if root_uid {
        let change = format!("{} became {uid}", replace(&mut user.uid, uid));
        confiner.changed("process.user.uid", change, RULE);
    }
    if root_gid {
        let change = format!("{} became {gid}", replace(&mut user.gid, gid));
        confiner.changed("process.user.gid", change, RULE);
    }
    let groups = &mut user.additional_gids;
    if groups.extract_if(.., |gid| is_root(gids, *gid)).count() > 0 {
        confiner.changed("process.user.additionalGids", "root's group removed", RULE);
    }
    Ok(root_uid)
}

fn point_home(confiner: &mut Confiner, spec: &Spec, process: &mut Process) {
    let usable = |home: &str| home == HOME || home.starts_with('/') && is_writable(spec, home);
    if !process.var("HOME").is_some_and(usable) {
        process.set_var("HOME", HOME);
        let change = format!("HOME set to {HOME}");
        confiner.changed("process.env", change, "gives its user a home");
    }
}

fn is_writable(spec: &Spec, path: &str) -> bool {
    let path = ContainerPath::new(path);
    let holds = |it: &&Mount| path.is_within(it.destination.as_str());
    let top = spec.mounts.iter().rfind(holds);
    top.is_some_and(|mount| !mount.is_read_only())
}
