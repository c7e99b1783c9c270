//! What a lease and the binds' views come to, in the host's ids.

use std::ops::Range;

use super::Plan;
use base::error::{Context, Result, ensure};
use bundle::IdMapping;
use bundle::lease::COUNT;
use linux::enforce::namespaces::IdMaps;
use linux::enforce::rootfs::{IdMap, What};
use policy::{Confined, FIRST_RESERVED_ID, View};

/// The host's id for the container's root. Until `create` has the lease, any will do.
pub fn lease(confined: &Confined) -> Option<u32> {
    let ids = &confined.decision().ids;
    ids.first.or(ids.range.map(|(first, _)| first))
}

/// The mappings of the bind with this index.
pub fn of_bind(confined: &Confined, index: usize) -> Option<IdMap> {
    let (view, lease) = (*confined.decision().ids.views.get(&index)?, lease(confined));
    let ids = match view {
        View::Engine => None,
        View::Owner { owner, actor, .. } if lease.is_none() && owner == actor => return None,
        View::Owner {
            owner,
            actor,
            stores_others,
        } => Some(IdMaps {
            uids: mappings(owner.0, actor.0, stores_others, lease),
            gids: mappings(owner.1, actor.1, stores_others, lease),
        }),
    };
    // Without the mappings it has only fewer rights, as long as it stores nothing.
    Some(IdMap {
        ids,
        recursive: false,
        is_optional: confined.spec().mounts[index].is_read_only(),
    })
}

/// From the ids on the disk to the host's. One that is not the container's stays as it is, since the kernel
/// lets nobody write a file or a folder whose owner is not mapped.
fn mappings(owner: u32, actor: u32, stores_others: bool, lease: Option<u32>) -> Vec<IdMapping> {
    let first = lease.unwrap_or(0);
    let stored = |it: Range<u32>| {
        [
            FIRST_RESERVED_ID + it.start,
            first + it.start,
            it.end - it.start,
        ]
    };
    let mut ranges = vec![[owner, first + actor, 1]];
    if stores_others {
        ranges.extend([stored(0..actor), stored(actor + 1..COUNT)]);
    } else if actor != 0 && (lease.is_some() || owner == 0) {
        // Root makes the mount points, and gVisor's file server makes each file before it gives it away.
        ranges.push(stored(0..1));
    }
    ranges.retain(|[.., size]| *size > 0);
    let both_sides = |&[disk, host, size]: &[u32; 3]| [(disk, size), (host, size)];
    let mut taken = Vec::from_iter(ranges.iter().flat_map(both_sides));
    taken.extend(lease.map(|first| (first, COUNT)));
    taken.push((u32::MAX, 0));
    taken.sort_unstable();
    let mut next = 0;
    for (start, size) in taken {
        ranges.extend((next < start).then(|| [next, next, start - next]));
        next = next.max(start.saturating_add(size));
    }
    ranges.into_iter().map(IdMapping::new).collect()
}

pub(super) fn apply(plan: &mut Plan, confined: &Confined) -> Result<()> {
    plan.lease = lease(confined);
    let Some(rootfs) = &mut plan.rootfs else {
        return Ok(());
    };
    for (index, mount) in rootfs.mounts.iter_mut().enumerate() {
        match (&mut mount.what, plan.lease) {
            (What::Bind { idmap, .. }, _) => *idmap = of_bind(confined, index).or(idmap.take()),
            (What::Filesystem { kind, data, .. }, Some(first)) => {
                *data = shift_options(kind, data, first)
                    .with_context(|| format!("invalid mount at {}", mount.destination))?
            }
            _ => {}
        }
    }
    for node in rootfs.devices.iter_mut().flatten() {
        if let Some(first) = plan.lease.filter(|_| (node.uid, node.gid) != (0, 0)) {
            (node.uid, node.gid) = (shift(first, node.uid)?, shift(first, node.gid)?);
        }
    }
    Ok(())
}

fn shift(first: u32, id: u32) -> Result<u32> {
    ensure!(
        id < COUNT,
        "the id {id} is not among the {COUNT} of its lease"
    );
    Ok(first + id)
}

/// A filesystem is mounted by the host's root, and so takes the host's ids.
fn shift_options(kind: &str, data: &str, first: u32) -> Result<String> {
    let owner = ["uid=0", "gid=0"].into_iter().filter(|_| kind == "tmpfs");
    let shifted = |option: &str| -> Result<String> {
        let Some((key @ ("uid" | "gid"), id)) = option.split_once('=') else {
            return Ok(option.into());
        };
        let id = id.parse().ok();
        let id = id.with_context(|| format!("{option:?} is not a decimal id"))?;
        Ok(format!("{key}={}", shift(first, id)?))
    };
    let options = owner.chain(data.split_terminator(',')).map(shifted);
    Ok(options.collect::<Result<Vec<_>>>()?.join(","))
}

#[test]
fn a_view_gives_the_container_its_owners_files_and_nobody_elses() {
    let first = 0x7000_0000;
    for (owner, actor, stores) in [
        (0, 0, true),
        (1000, 0, true),
        (1000, 65535, true),
        (65532, 70, false),
        (0, 0, false),
    ] {
        let ranges = mappings(owner, actor, stores, Some(first));
        let inside = |disk| {
            let id = IdMapping::to_host(&ranges, disk)?.wrapping_sub(first);
            (id < COUNT).then_some(id)
        };
        assert_eq!(inside(owner), Some(actor));
        assert_eq!(inside(FIRST_RESERVED_ID + 5), stores.then_some(5));
        let others = [0, 1, 1001, 65534, first, first + 5, u32::MAX - 1];
        for other in others.into_iter().filter(|&it| it != owner) {
            assert_eq!(inside(other), None, "{other} in {ranges:?}");
        }
        assert_eq!(IdMapping::to_host(&ranges, 1001), Some(1001));
    }
}
