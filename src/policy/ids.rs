//! Who a container is on the host: whether it leases ids, and whose rights it has on each bind.

use std::path::Path;

use super::decision::{Confiner, Decision, View};
use super::{Facts, Peer, RootUser, Rules, storage};
use base::error::Result;
use bundle::lease::COUNT;
use bundle::{IdMapping, Mount, NamespaceKind, Spec, User};

/// What an entrypoint or a package manager needs of root.
pub const CONTAINED: [&str; 8] = [
    "CAP_CHOWN",
    "CAP_DAC_OVERRIDE",
    "CAP_FOWNER",
    "CAP_FSETID",
    "CAP_KILL",
    "CAP_NET_BIND_SERVICE",
    "CAP_SETGID",
    "CAP_SETUID",
];

impl Rules {
    pub fn contains_root(&self) -> bool {
        self.root_user == RootUser::Contain
    }

    pub fn has_private_ids(&self) -> bool {
        self.private_ids || self.contains_root()
    }

    /// With what `contain` implies, so that two tables compare key by key.
    pub(super) fn with_implied_keys(&self) -> Self {
        Self {
            private_ids: self.has_private_ids(),
            ..self.clone()
        }
    }

    /// The capabilities that a process keeps if its bundle has them.
    pub fn kept_capabilities(&self) -> impl Iterator<Item = &str> {
        let listed = self.keep_capabilities.iter().map(String::as_str);
        listed.chain(CONTAINED.into_iter().filter(|_| self.contains_root()))
    }
}

/// Decides whether it leases ids from `range`, or shares those of a container that it joins.
pub(super) fn lease(
    confiner: &mut Confiner,
    spec: &mut Spec,
    facts: &Facts,
    range: (u32, u32),
) -> Result<()> {
    const RULE: &str = "has no id of the host's";
    let shared = facts.joins.peers().find_map(|it| it.lease);
    if !confiner.rules.has_private_ids() && shared.is_none() {
        return Ok(());
    }
    if facts.is_rootless && !facts.is_nested_root {
        let change = "none leased: it is the caller, with any ids of the caller's in /etc/subuid";
        confiner.changed("linux.uidMappings", change, "can lease ids only for root");
        return Ok(());
    }
    if spec.namespace(NamespaceKind::User).is_some() {
        let linux = &mut spec.linux;
        let maps_root = |it: &[IdMapping]| it.is_empty() || it.iter().any(|one| one.host_id == 0);
        if !maps_root(&linux.uid_mappings) && !maps_root(&linux.gid_mappings) {
            return Ok(());
        }
        linux.namespaces.retain(|it| it.kind != NamespaceKind::User);
        (linux.uid_mappings, linux.gid_mappings) = Default::default();
        let change = "the user namespace removed, which maps the host's root";
        for field in ["linux.namespaces", "linux.uidMappings", "linux.gidMappings"] {
            confiner.changed(field, change, RULE);
        }
    }
    let tier = confiner.tier;
    if facts.is_nested_root {
        let why = "leases ids, and this node is in a user namespace, where it has none to lease";
        let fix = "Give the container a user namespace that does not map root, or remap its root.";
        return tier.refuse(why, fix);
    }
    if let Some(mount) = spec.mounts.iter().find(|it| it.is_idmapped()) {
        let at = &mount.destination;
        let why =
            format!("leases the container's ids, and the mount at {at} has mappings of its own");
        let fix = "Remove them, or give the container a user namespace that does not map root.";
        return tier.refuse(why, fix);
    }
    let is_guest = confiner.decision.choice.backend.is_guest();
    let has_other_ids = |it: &&Peer| it.lease.map_or(is_guest, |first| Some(first) != shared);
    if let Some(Peer { id, .. }) = facts.joins.peers().find(has_other_ids) {
        let why = format!(
            "gives a pod one lease of ids, and the container {id} that it joins has other ids"
        );
        return tier.refuse(why, "Give the whole pod one profile.");
    }
    let change = match shared {
        Some(_) => "those of its pod".into(),
        None => format!("{COUNT} leased from {}:{}", range.0, range.1),
    };
    confiner.changed("linux.uidMappings", change, RULE);
    (confiner.decision.ids.range, confiner.decision.ids.first) = (Some(range), shared);
    Ok(())
}

pub(super) fn fit_user(confiner: &Confiner, user: &User) -> Result<()> {
    let ids = [&user.uid, &user.gid].into_iter();
    match ids.chain(&user.additional_gids).find(|&&id| id >= COUNT) {
        Some(id) if confiner.decision.ids.is_leased() => {
            let why = format!("leases the ids below {COUNT}, and the process asks for {id}");
            confiner.refuse(why, "Run it with lower ids.")
        }
        _ => Ok(()),
    }
}

/// Decides how each bind is shown. In `trusted` only a workspace is mapped. Call it once the mounts and the user
/// are final. `was_root` says that the first process was root before the policy gave it another user.
pub(super) fn show_binds(
    decision: &mut Decision,
    spec: &Spec,
    facts: &Facts,
    was_root: bool,
) -> Result<()> {
    let Some(process) = &spec.process else {
        return Ok(());
    };
    let user = facts.actor.unwrap_or((process.user.uid, process.user.gid));
    let can_map = !facts.is_rootless && spec.namespace(NamespaceKind::User).is_none();
    let mounts = spec.mounts.iter().enumerate();
    for (index, mount) in mounts.filter(|(_, it)| can_map && it.is_bind()) {
        if let Some(view) = view_of(mount, decision, facts, user, was_root) {
            decision.ids.views.insert(index, view);
            record_view(decision, mount, view, facts);
        }
    }
    refuse_foreign_mappings(decision, spec, facts)?;
    forbid_set_id(decision, spec, facts)
}

fn view_of(
    mount: &Mount,
    decision: &Decision,
    facts: &Facts,
    user: (u32, u32),
    was_root: bool,
) -> Option<View> {
    let source = Path::new(&mount.source);
    let view = |owner, actor, stores_others| View::Owner {
        owner,
        actor,
        stores_others,
    };
    let as_user = |owner| view(owner, user, false);
    let by_real_path = || facts.files.values().find(|it| it.real == source);
    let file = facts.files.get(source).or_else(by_real_path);
    if facts.is_workspace(mount) {
        return Some(as_user(file?.owner));
    }
    let is_device = file.is_some_and(|it| it.device.is_some());
    let rules = decision.rules.as_ref().filter(|_| !is_device)?;
    if !decision.ids.is_leased() {
        // The kubelet writes a Secret for the root that the container was to be.
        let is_roots = was_root && mount.is_read_only() && storage::is_projected(source, facts);
        return is_roots.then(|| as_user((0, 0)));
    }
    if storage::is_engines(source, facts) {
        return Some(View::Engine);
    }
    let actor = if rules.contains_root() { (0, 0) } else { user };
    let owner = storage::owner(source, rules, facts, actor);
    Some(owner.map_or(as_user(rules.user), |it| view(it, actor, true)))
}

fn record_view(decision: &mut Decision, mount: &Mount, view: View, facts: &Facts) {
    let View::Owner {
        owner,
        stores_others,
        ..
    } = view
    else {
        return;
    };
    let (at, (uid, gid)) = (&mount.destination, owner);
    if !decision.ids.is_leased() || stores_others || facts.is_workspace(mount) {
        let change = format!("at {at} it acts as {uid}:{gid}");
        decision.changed("mounts", change, "maps that folder's owner");
    } else if !mount.is_read_only() {
        let change = format!("at {at} it has only the rights of {uid}:{gid}");
        let rule = "does not have that folder in owned_host_paths";
        decision.changed("mounts", change, rule);
    }
}

/// Whether a contained root has an id-mapped mount of the bundle's, of a folder that no engine made.
fn maps_a_hosts_folder(mount: &Mount, rules: &Rules, facts: &Facts) -> bool {
    rules.contains_root()
        && mount.is_idmapped()
        && !storage::is_engines(mount.source.as_ref(), facts)
}

/// In a user namespace of the bundle's, such a mount makes its root the host's.
fn refuse_foreign_mappings(decision: &Decision, spec: &Spec, facts: &Facts) -> Result<()> {
    for mount in &spec.mounts {
        if let Some(rules) = &decision.rules
            && maps_a_hosts_folder(mount, rules, facts)
            && storage::owner(mount.source.as_ref(), rules, facts, (0, 0)).is_none()
        {
            let at = &mount.destination;
            let why = format!(
                "contains root, and the id-mapped mount at {at} would give it the rights of the host's"
            );
            let fix = "Remove it, or list its source in owned_host_paths.";
            return decision.choice.tier.refuse(why, fix);
        }
    }
    Ok(())
}

/// Denies the setuid and setgid bits wherever one could be root's, or that of a group that is not one user's own.
fn forbid_set_id(decision: &mut Decision, spec: &Spec, facts: &Facts) -> Result<()> {
    let (ids, rules) = (&decision.ids, decision.rules.as_ref());
    let usual_user = Rules::default().user;
    let is_served_by_root = !ids.is_leased() && decision.choice.backend.is_guest();
    let is_unsafe = |&(index, mount): &(usize, &Mount)| match ids.views.get(&index) {
        _ if mount.is_read_only() => false,
        Some(&View::Owner {
            owner,
            stores_others,
            ..
        }) => {
            let is_expected = stores_others || facts.is_workspace(mount) || owner == usual_user;
            owner.0 == 0 || owner.0 != owner.1 || is_served_by_root || !is_expected
        }
        Some(View::Engine) => false,
        None => rules.is_some_and(|it| maps_a_hosts_folder(mount, it, facts)),
    };
    let found = spec.mounts.iter().enumerate().find(is_unsafe);
    let place = found.map(|(_, mount)| mount.destination.as_str());
    // Containers with one lease can pass each other descriptors, and a pod's first does not know its others' volumes.
    let peers = Vec::from_iter(facts.joins.peers().filter(|it| it.lease.is_some()));
    if let Some((place, Peer { id, .. })) = place.zip(peers.iter().find(|it| !it.forbids_set_id)) {
        let why = format!(
            "allows no setuid program at {place}, and the container {id} that it joins could make one"
        );
        let fix = "Give that folder to an ordinary user and that user's own group.";
        return decision.choice.tier.refuse(why, fix);
    }
    let may_come = facts.pod.is_some()
        && ids.is_leased()
        && rules.is_some_and(|it| !it.owned_host_paths.is_empty() || it.user != usual_user);
    if place.is_some() || may_come || peers.iter().any(|it| it.forbids_set_id) {
        let place = place.unwrap_or("its pod's volumes");
        let change = format!("setuid and setgid bits denied, because of {place}");
        let rule = "lets it leave no such program of a host user's";
        decision.changed("linux.seccomp", change, rule);
        decision.ids.forbids_set_id = true;
    }
    Ok(())
}
