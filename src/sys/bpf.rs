//! Loads and attaches a cgroup's device filter.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use rustix::io::Errno;

const PROG_LOAD: libc::c_int = 5;
const PROG_ATTACH: libc::c_int = 8;
const PROG_TYPE_CGROUP_DEVICE: u32 = 15;
const ATTACH_CGROUP_DEVICE: u32 = 6;
/// Every filter from the root down must agree, so one beneath can't override this one.
const ALLOW_MULTI: u32 = 2;

/// The kernel's `struct bpf_insn` on a little-endian machine.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Instruction {
    pub code: u8,
    registers: u8,
    pub offset: i16,
    operand: i32,
}

impl Instruction {
    pub fn new(code: u8, target: u8, source: u8, offset: i16, operand: i32) -> Self {
        Self {
            code,
            registers: source << 4 | target,
            offset,
            operand,
        }
    }
}

/// The leading fields of `union bpf_attr` for each command. The kernel takes the rest as zero.
#[repr(C)]
struct Load {
    program_type: u32,
    length: u32,
    instructions: u64,
    licence: u64,
}

#[repr(C)]
struct Attach {
    cgroup: u32,
    program: u32,
    attach_type: u32,
    flags: u32,
}

/// The filter stays attached for as long as the cgroup exists.
pub fn attach_device_filter(cgroup: &OwnedFd, program: &[Instruction]) -> Result<(), Errno> {
    let load = Load {
        program_type: PROG_TYPE_CGROUP_DEVICE,
        length: program.len().try_into().map_err(|_| Errno::TOOBIG)?,
        instructions: program.as_ptr() as u64,
        licence: c"Apache-2.0".as_ptr() as u64,
    };
    // SAFETY: both pointers in `load` outlive the call, which only reads through them. What it
    // returns is a new descriptor that nothing else owns.
    let program = unsafe { OwnedFd::from_raw_fd(bpf(PROG_LOAD, &load)?) };
    let attach = Attach {
        cgroup: cgroup.as_raw_fd() as u32,
        program: program.as_raw_fd() as u32,
        attach_type: ATTACH_CGROUP_DEVICE,
        flags: ALLOW_MULTI,
    };
    // SAFETY: `attach` is this command's layout, and holds no pointer.
    unsafe { bpf(PROG_ATTACH, &attach) }.map(drop)
}

/// # Safety
///
/// `attributes` must have the layout that `command` reads, and any pointer in it must be valid.
unsafe fn bpf<T>(command: libc::c_int, attributes: &T) -> Result<libc::c_int, Errno> {
    loop {
        // SAFETY: the size is that of the referent, and the caller vouches for its content.
        let result = unsafe { libc::syscall(libc::SYS_bpf, command, attributes, size_of::<T>()) };
        match nix::Error::result(result) {
            // The verifier gives up when a signal is pending.
            Err(nix::Error::EAGAIN | nix::Error::EINTR) => {}
            Err(errno) => return Err(Errno::from_raw_os_error(errno as i32)),
            Ok(value) => return Ok(value as libc::c_int),
        }
    }
}
