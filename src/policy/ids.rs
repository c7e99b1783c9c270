//! Who a container is on the host: whether it leases ids, and whose rights it has on each bind.

use std::collections::BTreeMap;
use std::path::Path;

use super::abilities::HOST_PROCESSES;
use super::choice::{Choice, joined_peers};
use super::confiner::Confiner;
use super::decision::{Changes, Ids, View};
use super::facts::Facts;
use super::keys::{RootUser, Rules};
use super::storage;
use base::error::{Error, Result};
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
    pub fn has_private_ids(&self) -> bool {
        self.private_ids || self.root_user == RootUser::Contain
    }

    /// With what `contain` implies, so that two tables compare key by key.
    pub(super) fn spelled_out(&self) -> Self {
        Self {
            private_ids: self.has_private_ids(),
            ..self.clone()
        }
    }

    /// The capabilities that a process keeps if its bundle has them.
    pub fn kept_capabilities(&self) -> impl Iterator<Item = &str> {
        let contained = CONTAINED
            .into_iter()
            .filter(|_| self.root_user == RootUser::Contain);
        self.keep_capabilities
            .iter()
            .map(String::as_str)
            .chain(contained)
    }
}

/// Decides whether it leases ids from `range`, or shares those of a container that it joins.
pub(super) fn lease(
    confiner: &mut Confiner,
    choice: &Choice,
    spec: &mut Spec,
    facts: &Facts,
    range: (u32, u32),
) -> Result<Ids> {
    const RULE: &str = "has no id of the host's";
    let peers = joined_peers(&facts.joins);
    let shared = peers.iter().find_map(|it| it.lease);
    if !confiner.rules.has_private_ids() && shared.is_none() {
        return Ok(Ids::default());
    }
    if facts.is_rootless && !facts.is_nodes_root {
        confiner.changed(
            "linux.uidMappings",
            "none leased: it is the caller, with any ids of the caller's in /etc/subuid",
            "can lease ids only for root",
        );
        return Ok(Ids::default());
    }
    let linux = &mut spec.linux;
    let maps_root = |it: &[IdMapping]| it.is_empty() || it.iter().any(|range| range.host_id == 0);
    if linux
        .namespaces
        .iter()
        .any(|it| it.kind == NamespaceKind::User)
    {
        if !maps_root(&linux.uid_mappings) && !maps_root(&linux.gid_mappings) {
            return Ok(Ids::default());
        }
        linux.namespaces.retain(|it| it.kind != NamespaceKind::User);
        (linux.uid_mappings, linux.gid_mappings) = Default::default();
        for field in ["linux.namespaces", "linux.uidMappings", "linux.gidMappings"] {
            confiner.changed(
                field,
                "the user namespace removed, which maps the host's root",
                RULE,
            );
        }
    }
    let refuse = |why: String, fix| Err(Error::refused(choice.tier, why, fix));
    if facts.is_nodes_root {
        return refuse(
            "leases ids, and this node is in a user namespace, where it has none to lease".into(),
            "Give the container a user namespace that does not map root, or remap its root.",
        );
    }
    if let Some(mount) = spec.mounts.iter().find(|it| it.is_idmapped()) {
        let why = format!(
            "leases the container's ids, and the mount at {} has mappings of its own",
            mount.destination
        );
        return refuse(
            why,
            "Remove them, or give the container a user namespace that does not map root.",
        );
    }
    let is_guest = !choice.backend.can(&HOST_PROCESSES);
    if let Some(peer) = peers
        .iter()
        .find(|it| it.lease.map_or(is_guest, |first| Some(first) != shared))
    {
        let why = format!(
            "gives a pod one lease of ids, and the container {} that it joins has other ids",
            peer.id
        );
        return refuse(why, "Give the whole pod one profile.");
    }
    let change = if shared.is_some() {
        "those of its pod".into()
    } else {
        format!("{COUNT} leased from {}:{}", range.0, range.1)
    };
    confiner.changed("linux.uidMappings", change, RULE);
    confiner.is_leased = true;
    Ok(Ids {
        range: Some(range),
        first: shared,
        ..Ids::default()
    })
}

pub(super) fn fit_user(confiner: &Confiner, user: &User) -> Result<()> {
    match [user.uid, user.gid]
        .iter()
        .chain(&user.additional_gids)
        .find(|&&id| confiner.is_leased && id >= COUNT)
    {
        Some(id) => Err(Error::refused(
            confiner.tier,
            format!("leases the ids below {COUNT}, and the process asks for {id}"),
            "Run it with lower ids.",
        )),
        None => Ok(()),
    }
}

/// Decides how each bind is shown. `rules` are `None` in `trusted`, where only a workspace is mapped.
/// Call it once the mounts and the user are final.
pub(super) fn show_binds(
    ids: &mut Ids,
    changes: &mut Changes,
    choice: &Choice,
    rules: Option<&Rules>,
    spec: &Spec,
    facts: &Facts,
) -> Result<()> {
    let Some(user) = spec
        .process
        .as_ref()
        .map(|it| facts.actor.unwrap_or((it.user.uid, it.user.gid)))
    else {
        return Ok(());
    };
    let has_own_users = facts.is_rootless || spec.namespace(NamespaceKind::User).is_some();
    let is_remapped = changes.0.iter().any(|it| it.field == "process.user.uid");
    let binds = Vec::from_iter(
        spec.mounts
            .iter()
            .enumerate()
            .filter(|(_, it)| it.is_bind()),
    );
    let view = |mount: &Mount| {
        let (source, own) = (Path::new(&mount.source), |owner| View::Owner {
            owner,
            actor: user,
            stores_others: false,
        });
        let file = facts
            .files
            .get(source)
            .or_else(|| facts.files.values().find(|it| it.real == source));
        if facts.workspace.as_ref() == Some(&mount.destination) {
            return file.map(|it| own(it.owner));
        }
        let rules = rules.filter(|_| file.is_none_or(|it| it.device.is_none()))?;
        let actor = if rules.root_user == RootUser::Contain {
            (0, 0)
        } else {
            user
        };
        match (ids.is_leased(), storage::is_engines(source, facts)) {
            (true, true) => Some(View::Engine),
            (true, false) => Some(storage::owner(source, rules, facts, actor).map_or(
                own(rules.user),
                |owner| View::Owner {
                    owner,
                    actor,
                    stores_others: true,
                },
            )),
            // The kubelet writes a Secret for the root that the container was to be.
            (false, _) => {
                (is_remapped && mount.is_read_only() && storage::is_projected(source, facts))
                    .then(|| own((0, 0)))
            }
        }
    };
    let views = BTreeMap::from_iter(
        binds
            .iter()
            .filter(|_| !has_own_users)
            .filter_map(|&(index, mount)| Some((index, view(mount)?))),
    );
    for (&index, view) in &views {
        let (
            mount,
            View::Owner {
                owner: owner @ (uid, gid),
                stores_others,
                ..
            },
        ) = (&spec.mounts[index], *view)
        else {
            continue;
        };
        let is_other = ids.is_leased()
            && !stores_others
            && facts.workspace.as_ref() != Some(&mount.destination)
            && rules.is_some_and(|it| it.user == owner);
        let (how, rule) = if is_other {
            (
                "has only the rights of",
                "does not have that folder in owned_host_paths",
            )
        } else {
            ("acts as", "maps that folder's owner")
        };
        if !is_other || !mount.is_read_only() {
            changes.add(
                "mounts",
                format_args!("at {} it {how} {uid}:{gid}", mount.destination),
                format_args!("tier {} {rule}", choice.tier),
            );
        }
    }
    ids.views = views;
    refuse_foreign_mappings(choice, rules, spec, facts)?;
    forbid_set_id(ids, changes, choice, rules, spec, facts)
}

/// In a user namespace of the bundle's, such a mount makes its root the host's.
fn refuse_foreign_mappings(
    choice: &Choice,
    rules: Option<&Rules>,
    spec: &Spec,
    facts: &Facts,
) -> Result<()> {
    let Some(rules) = rules.filter(|it| it.root_user == RootUser::Contain) else {
        return Ok(());
    };
    let is_foreign = |source: &Path| {
        !storage::is_engines(source, facts)
            && storage::owner(source, rules, facts, (0, 0)).is_none()
    };
    match spec
        .mounts
        .iter()
        .find(|it| it.is_idmapped() && is_foreign(it.source.as_ref()))
    {
        Some(mount) => Err(Error::refused(
            choice.tier,
            format!(
                "contains root, and the id-mapped mount at {} would give it the rights of the host's",
                mount.destination
            ),
            "Remove it, or list its source in owned_host_paths.",
        )),
        None => Ok(()),
    }
}

/// Denies both bits wherever one could be root's, or that of a group that is not one user's own.
fn forbid_set_id(
    ids: &mut Ids,
    changes: &mut Changes,
    choice: &Choice,
    rules: Option<&Rules>,
    spec: &Spec,
    facts: &Facts,
) -> Result<()> {
    let is_unsafe = |&(index, mount): &(usize, &Mount)| {
        !mount.is_read_only()
            && match ids.views.get(&index) {
                Some(&View::Owner {
                    owner: (uid, gid),
                    stores_others,
                    ..
                }) => {
                    let is_folders =
                        stores_others || facts.workspace.as_ref() == Some(&mount.destination);
                    let is_served_by_root =
                        !ids.is_leased() && !choice.backend.can(&HOST_PROCESSES);
                    uid == 0
                        || gid != uid
                        || is_served_by_root
                        || !is_folders && (uid, gid) != Rules::default().user
                }
                Some(View::Engine) => false,
                None => {
                    mount.is_idmapped()
                        && rules.is_some_and(|it| it.root_user == RootUser::Contain)
                        && !storage::is_engines(mount.source.as_ref(), facts)
                }
            }
    };
    let place = spec
        .mounts
        .iter()
        .enumerate()
        .find(is_unsafe)
        .map(|(_, it)| &it.destination);
    // Containers with one lease can pass each other descriptors, and a pod's first does not know its others' volumes.
    let peers = Vec::from_iter(
        joined_peers(&facts.joins)
            .into_iter()
            .filter(|it| it.lease.is_some()),
    );
    if let Some((place, peer)) = place.zip(peers.iter().find(|it| !it.forbids_set_id)) {
        let why = format!(
            "allows no setuid program at {place}, and the container {} that it joins could make one",
            peer.id
        );
        return Err(Error::refused(
            choice.tier,
            why,
            "Give that folder to an ordinary user and that user's own group.",
        ));
    }
    let may_come = facts.pod.is_some()
        && ids.is_leased()
        && rules
            .is_some_and(|it| !it.owned_host_paths.is_empty() || it.user != Rules::default().user);
    if place.is_some() || may_come || peers.iter().any(|it| it.forbids_set_id) {
        let place = place.map_or("its pod's volumes".into(), ToString::to_string);
        changes.add(
            "linux.seccomp",
            format_args!("setuid and setgid bits denied, because of {place}"),
            format_args!(
                "tier {} lets it leave no such program of a host user's",
                choice.tier
            ),
        );
        ids.forbids_set_id = true;
    }
    Ok(())
}
