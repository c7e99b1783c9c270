//! Changes the file behind `/proc/self/exe`, without the cost of executing it.

use std::ffi::{c_int, c_void};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::{io, ptr, slice};

use libc::{Elf64_Phdr, MAP_FIXED, MAP_PRIVATE, PROT_EXEC, PROT_READ, PROT_WRITE};
use nix::errno::Errno;

/// The kernel's `struct prctl_mm_map`.
#[repr(C)]
struct MemoryMap {
    /// The bounds of the code and the data, and the start of the heap.
    before_break: [u64; 5],
    program_break: u64,
    /// The start of the stack, and the bounds of the arguments and the environment.
    after_break: [u64; 5],
    auxiliary_vector: u64,
    auxiliary_size: u32,
    executable: u32,
}

/// Makes `file` this process's executable. It has to be the running program's own file, opened
/// through another mount. It fails if the process has another thread.
///
/// The kernel allows the change only once the old file is no longer mapped, so every segment is
/// first replaced by one with the same contents. After a failure the process works as before.
pub fn replace(file: BorrowedFd) -> io::Result<()> {
    crate::thread::ensure_single()?;
    let ours = rustix::fs::stat("/proc/self/exe")?;
    let theirs = rustix::fs::fstat(file)?;
    if (ours.st_dev, ours.st_ino) != (theirs.st_dev, theirs.st_ino) {
        return Err(Errno::EINVAL.into());
    }
    let mut map = current_map(file)?;
    let (base, headers) = program_headers()?;
    let page = rustix::param::page_size();
    let of_type = |kind| headers.iter().filter(move |header| header.p_type == kind);
    for header in of_type(libc::PT_LOAD) {
        let address = base + header.p_vaddr as usize;
        let start = address - address % page;
        let length = (address + header.p_filesz as usize).next_multiple_of(page) - start;
        if header.p_flags & libc::PF_W != 0 {
            replace_by_copy(start, length)?;
            continue;
        }
        let is_code = header.p_flags & libc::PF_X != 0;
        let protection = PROT_READ | if is_code { PROT_EXEC } else { 0 };
        let offset = (header.p_offset as usize - address % page) as libc::off_t;
        let (at, flags) = (start as *mut c_void, MAP_PRIVATE | MAP_FIXED);
        // SAFETY: the segment is never written, and comes from the same part of the same inode. The
        // kernel swaps the mapping in one step, so even the code that is running sees no change.
        let mapped = unsafe { libc::mmap(at, length, protection, flags, file.as_raw_fd(), offset) };
        Errno::result(mapped)?;
    }
    for header in of_type(libc::PT_GNU_RELRO) {
        let address = base + header.p_vaddr as usize;
        let start = address - address % page;
        let length = (address + header.p_memsz as usize) / page * page - start;
        // SAFETY: these pages were read-only from libc's start until they were copied above.
        Errno::result(unsafe { libc::mprotect(start as *mut c_void, length, PROT_READ) })?;
    }
    let (operation, size) = (libc::PR_SET_MM_MAP as usize, size_of_val(&map));
    // SAFETY: with 0, brk only reports the break. Nothing allocates between this and the next call,
    // which reads `map`, whose size is given, and sets every bound to the value that it has.
    let result = unsafe {
        map.program_break = libc::syscall(libc::SYS_brk, 0usize) as u64;
        libc::prctl(libc::PR_SET_MM, operation, &raw const map, size, 0usize)
    };
    Ok(Errno::result(result).map(drop)?)
}

/// Puts anonymous memory with the same contents in the place of a writable segment.
fn replace_by_copy(start: usize, length: usize) -> io::Result<()> {
    if length == 0 {
        return Ok(());
    }
    let protection = PROT_READ | PROT_WRITE;
    let flags = MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_POPULATE;
    // SAFETY: a new mapping, at an address that the kernel picks.
    let copy =
        Errno::result(unsafe { libc::mmap(ptr::null_mut(), length, protection, flags, -1, 0) })?;
    let in_place = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
    // SAFETY: both ranges are mapped for `length` bytes. With one thread and no signal handler that
    // returns, nothing writes the segment between the copy and the move, so no write is lost.
    let moved = unsafe {
        ptr::copy_nonoverlapping(start as *const u8, copy.cast(), length);
        libc::mremap(copy, length, length, in_place, start as *mut c_void)
    };
    Ok(Errno::result(moved).map(drop)?)
}

/// Where the program was loaded, and its program headers.
fn program_headers() -> io::Result<(usize, &'static [Elf64_Phdr])> {
    type Found = Option<(usize, &'static [Elf64_Phdr])>;
    unsafe extern "C" fn first(
        object: *mut libc::dl_phdr_info,
        _: usize,
        found: *mut c_void,
    ) -> c_int {
        // SAFETY: libc passes a valid description of the program, whose headers stay mapped for
        // good, and the pointer to a `Found` that it was given below.
        unsafe {
            let headers = slice::from_raw_parts((*object).dlpi_phdr, (*object).dlpi_phnum.into());
            *found.cast::<Found>() = Some(((*object).dlpi_addr as usize, headers));
        }
        1
    }
    let mut found: Found = None;
    // SAFETY: the callback has the signature that libc expects, and `found` outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(first), (&raw mut found).cast()) };
    found.ok_or_else(|| Errno::ENOEXEC.into())
}

/// The call that sets the executable also sets these bounds, which only `/proc` reports.
fn current_map(file: BorrowedFd) -> io::Result<MemoryMap> {
    let mut buffer = [0; 2048];
    let length = io::Read::read(&mut std::fs::File::open("/proc/self/stat")?, &mut buffer)?;
    let text = String::from_utf8_lossy(&buffer[..length]);
    let after_name = text.rsplit(')').next().unwrap_or_default();
    let fields = Vec::from_iter(after_name.split_whitespace());
    // The numbers are those of proc_pid_stat(5), where the first field after the name is the third.
    let field = |number: usize| fields.get(number - 3)?.parse().ok();
    let read = |numbers: [usize; 5]| {
        let values = numbers.map(|number| field(number).unwrap_or(0));
        // The kernel shows 0 for a value that it hides.
        let are_shown = !values.contains(&0);
        are_shown.then_some(values).ok_or(Errno::EINVAL)
    };
    Ok(MemoryMap {
        before_break: read([26, 27, 45, 46, 47])?,
        program_break: 0,
        after_break: read([28, 48, 49, 50, 51])?,
        auxiliary_vector: 0,
        auxiliary_size: 0,
        executable: file.as_raw_fd() as u32,
    })
}
