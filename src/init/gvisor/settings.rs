//! A container's names and sysctls.

use std::fs::File;
use std::io::Write;

use base::error::{Context, Result};
use runtime::plan::Plan;

/// Engines set these for every container. gVisor has no such files, and asks no privilege for a
/// low port or a ping socket.
const IMPLIED_SYSCTLS: [&str; 2] = [
    "sys/net/ipv4/ip_unprivileged_port_start",
    "sys/net/ipv4/ping_group_range",
];

/// The others that Kubernetes lets any pod set. They only tune, so what gVisor lacks is passed over.
const TUNING_SYSCTLS: [&str; 10] = [
    "sys/kernel/shm_rmid_forced",
    "sys/net/ipv4/ip_local_port_range",
    "sys/net/ipv4/ip_local_reserved_ports",
    "sys/net/ipv4/tcp_fin_timeout",
    "sys/net/ipv4/tcp_keepalive_intvl",
    "sys/net/ipv4/tcp_keepalive_probes",
    "sys/net/ipv4/tcp_keepalive_time",
    "sys/net/ipv4/tcp_rmem",
    "sys/net/ipv4/tcp_syncookies",
    "sys/net/ipv4/tcp_wmem",
];

/// Call it in the container's ipc and uts namespaces. With `is_named` the uts namespace is its own.
pub fn apply(plan: &Plan, is_named: bool, warn: impl Fn(String) -> Result<()>) -> Result<()> {
    if is_named {
        rustix::system::sethostname(plan.hostname.as_bytes()).context("set the hostname")?;
    }
    if !plan.domainname.is_empty() {
        rustix::system::setdomainname(plan.domainname.as_bytes()).context("set the domainname")?;
    }
    for (path, value) in &plan.sysctls {
        let file = File::options().write(true).open(format!("/proc/{path}"));
        let written = file.and_then(|mut file| file.write_all(value.as_bytes()));
        let is_tuning = TUNING_SYSCTLS.contains(&path.as_str());
        match written.as_ref().err().and_then(|it| it.raw_os_error()) {
            Some(libc::ENOENT) if IMPLIED_SYSCTLS.contains(&path.as_str()) => {}
            Some(libc::ENOENT | libc::EACCES | libc::EPERM | libc::EIO) if is_tuning => warn(
                format!("gVisor can't set the sysctl /proc/{path}, so it is passed over"),
            )?,
            _ => written.with_context(|| format!("set the sysctl /proc/{path} in gVisor"))?,
        }
    }
    Ok(())
}
