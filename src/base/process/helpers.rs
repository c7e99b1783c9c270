//! Every kind of process that Stockade makes, with its life and its jail. A new helper goes here.
//!
//! QEMU, virtiofsd and the gateway each run as a [`CONTAINER_PROCESS`]. A hook or a tool is a plain `Command`.

use libc::*;
use rustix::thread::CapabilitySet;

use super::helper::{Helper, Life};

/// Does one thing that would block its maker or change it for good, such as entering a namespace or serving one
/// session of an init.
pub const ERRAND: Helper = Helper {
    name: "a helper process",
    title: None,
    life: Life::Own,
    own_session: false,
    null_streams: false,
    jail: None,
    more_calls: &[],
    capabilities: CapabilitySet::empty(),
};

/// Becomes a workload. Its jail is the order of confinement.
pub const CONTAINER_PROCESS: Helper = Helper {
    name: "container init",
    ..ERRAND
};

/// The parent of a lasting sandbox, from its boot to its removal. It parses nothing that the sandbox sends.
pub const SUPERVISOR: Helper = Helper {
    name: "the sandbox's supervisor",
    title: Some(c"stockade-super"),
    own_session: true,
    ..ERRAND
};

/// Waits beside a container that has no supervisor: it ends the container's `max_lifetime`, and holds its
/// secrets until it starts. It needs the cgroups and the audit log, and parses nothing.
pub const GUARD: Helper = Helper {
    name: "the container's guard",
    title: Some(c"stockade-clock"),
    life: Life::Lasting,
    null_streams: true,
    ..SUPERVISOR
};

/// The parent of a gateway. It writes what that reports to the audit log, which is all that its jail holds.
pub const KEEPER: Helper = Helper {
    name: "the gateway's keeper",
    title: Some(c"stockade-keeper"),
    jail: Some(&[
        SYS_openat,
        SYS_statx,
        SYS_lseek,
        SYS_pread64,
        SYS_pwrite64,
        SYS_accept4,
        SYS_setsockopt,
        SYS_shutdown,
        SYS_getrandom,
        SYS_pidfd_send_signal,
        SYS_wait4,
    ]),
    // The gateway is another user.
    capabilities: CapabilitySet::KILL,
    ..GUARD
};

/// Stands on the host for a workload in a guest. In its maker's session, a signal for that process group would
/// reach the workload twice.
pub const MONITOR: Helper = Helper {
    name: "the monitor",
    title: Some(c"stockade-guest"),
    own_session: true,
    jail: Some(&[
        SYS_accept4,
        SYS_recvmsg,
        SYS_sendmsg,
        SYS_setsockopt,
        SYS_shutdown,
        SYS_pread64,
        SYS_fstat,
        SYS_fstatfs,
        SYS_pidfd_send_signal,
        SYS_wait4,
    ]),
    ..ERRAND
};

/// Carries bytes between a listening socket and a workload: sessions, a published port's clients, or DNS. With other
/// calls in its jail, it carries a sandbox's job's output into a file.
pub const RELAY: Helper = Helper {
    name: "a relay",
    title: Some(c"stockade-relay"),
    life: Life::Tied,
    null_streams: true,
    jail: Some(&[SYS_accept4, SYS_recvmsg, SYS_setsockopt, SYS_shutdown]),
    ..ERRAND
};

/// Keeps the addresses that the node gains out of a guest's reach. It hears only from the host's kernel.
pub const ADDRESS_FOLLOWER: Helper = Helper {
    name: "the follower of the node's addresses",
    title: Some(c"stockade-node"),
    own_session: true,
    jail: Some(&[SYS_setsockopt]),
    capabilities: CapabilitySet::NET_ADMIN,
    ..RELAY
};

/// Parses an image, or a copy from a sandbox. Its jail holds only the target. The jobs in `files` add the calls
/// and the capabilities that each kind of work needs.
pub const UNPACKER: Helper = Helper {
    name: "the unpacker",
    title: Some(c"stockade-unpack"),
    jail: Some(&[]),
    ..RELAY
};
