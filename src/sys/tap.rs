//! Tap and tun devices.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use nix::errno::Errno;
use rustix::fs::{Mode, OFlags};

/// Makes a tap in the caller's network namespace, for frames that carry a virtio-net header. It stays when it
/// is closed.
pub fn create(name: &str) -> io::Result<OwnedFd> {
    attach(name, libc::IFF_TAP | libc::IFF_VNET_HDR).and_then(leave_to_namespace)
}

/// Makes a tun there, for bare IP packets. It stays when it is closed.
pub fn create_tun(name: &str) -> io::Result<OwnedFd> {
    attach(name, libc::IFF_TUN).and_then(leave_to_namespace)
}

/// Makes the interface go with its namespace, and not with its descriptor, whose last holder would have to wait tens
/// of milliseconds for that. Only the caller's user could open it again.
fn leave_to_namespace(device: OwnedFd) -> io::Result<OwnedFd> {
    let user = rustix::process::geteuid().as_raw();
    for (request, value) in [(libc::TUNSETOWNER, user), (libc::TUNSETPERSIST, 1)] {
        let value = libc::c_ulong::from(value);
        // SAFETY: both requests take a number, and no pointer.
        Errno::result(unsafe { libc::ioctl(device.as_raw_fd(), request, value) })?;
    }
    Ok(device)
}

fn attach(name: &str, kind: libc::c_int) -> io::Result<OwnedFd> {
    let access = OFlags::RDWR | OFlags::CLOEXEC;
    let tun = rustix::fs::open("/dev/net/tun", access, Mode::empty())?;
    // SAFETY: `ifreq` is plain data, for which all zeroes is a valid value.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    let before_nul = &mut request.ifr_name[..libc::IFNAMSIZ - 1];
    for (slot, byte) in before_nul.iter_mut().zip(name.bytes()) {
        *slot = byte as libc::c_char;
    }
    let flags = kind | libc::IFF_NO_PI | libc::IFF_TUN_EXCL;
    request.ifr_ifru.ifru_flags = flags as libc::c_short;
    // SAFETY: TUNSETIFF reads and writes one `ifreq`, which outlives the call.
    Errno::result(unsafe { libc::ioctl(tun.as_raw_fd(), libc::TUNSETIFF, &raw mut request) })?;
    Ok(tun)
}
