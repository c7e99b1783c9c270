//! Every kind of process that the runtime forks, with its life and its jail. A new helper goes here.
//!
//! QEMU, virtiofsd and the gateway each run as a [`CONTAINER_PROCESS`]. A hook or a tool is a plain `Command`.

use libc::*;
use rustix::thread::CapabilitySet;

use super::helper::{Helper, Life};

/// It does one thing that would change its maker for good, such as entering a root or a namespace.
pub const ERRAND: Helper = Helper {
    name: "a helper process",
    life: Life::Own,
    own_session: false,
    null_streams: false,
    jail: None,
    capabilities: CapabilitySet::empty(),
};

/// Becomes a workload. Its jail is the order of confinement.
pub const CONTAINER_PROCESS: Helper = Helper {
    name: "container init",
    ..ERRAND
};

/// Kills a container at the end of its `max_lifetime`. It needs the cgroups and the audit log.
pub const RECLAIMER: Helper = Helper {
    name: "the reclaimer",
    life: Life::Guard(c"stockade-clock"),
    own_session: true,
    null_streams: true,
    ..ERRAND
};

/// Does the reclaimer's work if that has died.
pub const STAND_IN: Helper = Helper {
    name: "the reclaimer's stand-in",
    life: Life::Guard(c"stockade-spare"),
    ..RECLAIMER
};

/// Jails a gateway, and writes what it reports to the audit log.
pub const GATEWAY_KEEPER: Helper = Helper {
    name: "the gateway's keeper",
    life: Life::Guard(c"stockade-keeper"),
    ..RECLAIMER
};

/// Holds the values of a container's secrets until it is started.
pub const COURIER: Helper = Helper {
    name: "the secrets' courier",
    life: Life::Guard(c"stockade-secret"),
    ..RECLAIMER
};

/// The parent of a sandbox that lasts. It holds its root's mounts, and removes it when its time is up.
pub const WATCHER: Helper = Helper {
    name: "the sandbox's watcher",
    own_session: true,
    ..ERRAND
};

/// Reserves room on the host for a sandbox's disk, ahead of what it writes.
pub const RESERVER: Helper = Helper {
    name: "the disk's reserver",
    life: Life::Tied,
    null_streams: true,
    ..ERRAND
};

/// Replaces the members that were taken from a pool.
pub const REFILLER: Helper = Helper {
    name: "the pool's refiller",
    null_streams: true,
    ..WATCHER
};

/// Passes a guest's DNS queries to one resolver.
pub const DNS_RELAY: Helper = Helper {
    name: "the DNS relay",
    life: Life::Tied,
    null_streams: true,
    jail: Some(&[
        SYS_socket,
        SYS_bind,
        SYS_connect,
        SYS_accept4,
        SYS_getsockopt,
        SYS_shutdown,
        // The standard library waits for a connection with this where it exists.
        #[cfg(target_arch = "x86_64")]
        SYS_poll,
    ]),
    ..ERRAND
};

/// Keeps the addresses that the node gains out of a guest's reach. It hears only from the host's kernel.
pub const ADDRESS_FOLLOWER: Helper = Helper {
    name: "the follower of the node's addresses",
    life: Life::Tied,
    own_session: true,
    null_streams: true,
    jail: Some(&[SYS_setsockopt]),
    capabilities: CapabilitySet::NET_ADMIN,
};

/// Stands for a workload under gVisor. In its maker's session, a signal for that process group would
/// reach the workload twice.
pub const RUNSC_MONITOR: Helper = Helper {
    name: "the monitor",
    own_session: true,
    jail: Some(&[
        SYS_sendmsg,
        SYS_shutdown,
        SYS_pread64,
        SYS_pidfd_send_signal,
        SYS_wait4,
    ]),
    ..ERRAND
};

/// Becomes `runsc`, away from the monitor's terminal, whose signals are the workload's.
pub const RUNSC_COMMAND: Helper = Helper {
    name: "runsc",
    own_session: true,
    null_streams: true,
    ..ERRAND
};

/// The first process of the pid namespace that holds runsc's processes, which all die with it.
pub const ANCHOR: Helper = Helper {
    name: "the guest's anchor",
    life: Life::Tied,
    jail: Some(&[SYS_wait4]),
    ..RUNSC_COMMAND
};

/// Kills an exec under gVisor whose monitor has died.
pub const KILL_SWITCH: Helper = Helper {
    name: "the monitor's kill switch",
    life: Life::Guard(c"stockade-switch"),
    jail: Some(&[SYS_pidfd_send_signal, SYS_sendmsg]),
    ..RECLAIMER
};

/// Stands for a workload in a microVM.
pub const MICROVM_MONITOR: Helper = Helper {
    jail: Some(&[SYS_pread64]),
    ..RUNSC_MONITOR
};

/// Holds the host's end of a microVM's link, or a sandbox's.
pub const LINK_RELAY: Helper = Helper {
    name: "the link's relay",
    life: Life::Tied,
    null_streams: true,
    jail: Some(&[SYS_accept4, SYS_recvmsg, SYS_setsockopt]),
    ..ERRAND
};

/// Accepts the clients of a published port, and holds the host's end of its tunnel.
pub const TUNNEL: Helper = Helper {
    name: "a published port's tunnel",
    jail: Some(&[SYS_accept4, SYS_setsockopt, SYS_shutdown]),
    ..LINK_RELAY
};

/// In a microVM or a sandbox: serves one session of the host's, and is the parent of the workload that it starts.
pub const GUEST_SESSION: Helper = Helper {
    name: "a session",
    ..ERRAND
};
