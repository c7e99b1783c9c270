//! Which namespaces to make and to join, and the settings that depend on having one.

use base::error::{Result, ensure};
use bundle::{NamespaceKind, Spec};
use linux::enforce::namespaces::{IdMaps, Namespaces};

pub(super) fn plan(spec: &Spec) -> Result<Namespaces> {
    use NamespaceKind::{Mount, Network, Time, User, Uts};
    let linux = &spec.linux;
    let ids = IdMaps {
        uids: linux.uid_mappings.clone(),
        gids: linux.gid_mappings.clone(),
    };
    let mut plan = Namespaces {
        ids,
        ..Namespaces::default()
    };
    for namespace in &linux.namespaces {
        let kind = namespace.kind;
        match namespace.joined() {
            Some(path) => plan.joined.push((kind, path.into())),
            None => plan.new.push(kind),
        }
    }
    let is_mapped = !plan.ids.uids.is_empty() && !plan.ids.gids.is_empty();
    ensure!(
        is_mapped || !plan.creates(User),
        "user namespaces enabled, but no namespace path to join nor mappings to apply specified"
    );
    ensure!(
        plan.has(User) || plan.ids == IdMaps::default(),
        "user namespace mappings specified, but user namespace isn't enabled in the config"
    );
    let names = [&spec.hostname, &spec.domainname];
    for (field, value) in ["hostname", "domainname"].into_iter().zip(names) {
        ensure!(
            value.is_empty() || plan.has(Uts),
            "unable to set {field} without a private UTS namespace"
        );
        ensure!(value.len() <= 64, "{field} is longer than 64 bytes");
    }
    ensure!(
        plan.has(Mount) || (linux.masked_paths.is_empty() && linux.readonly_paths.is_empty()),
        "unable to restrict sys entries without a private MNT namespace"
    );
    ensure!(
        plan.has(Network) || linux.net_devices.is_empty(),
        "unable to move network devices without a NET namespace"
    );
    for (clock, offset) in &linux.time_offsets {
        ensure!(
            !plan.joins(Time),
            "time namespace enabled, but both namespace path and time offsets specified"
        );
        ensure!(
            plan.has(Time),
            "time namespace offsets specified, but time namespace isn't enabled in the config"
        );
        ensure!(
            clock == "monotonic" || clock == "boottime",
            "linux.timeOffsets: unknown clock {clock:?}"
        );
        plan.time_offsets += &format!("{clock} {} {}\n", offset.secs, offset.nanosecs);
    }
    Ok(plan)
}
