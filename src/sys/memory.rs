//! Takes text out of a forked process's memory, in use or freed.

use std::io;

/// The length of what is looked for.
pub const PIECE: usize = 10;

/// Lets `edit` change what `/proc/self/cmdline` shows. The process must have one thread.
pub fn edit_command_line(edit: impl FnOnce(&mut [u8])) -> io::Result<()> {
    let stat = std::fs::read_to_string("/proc/self/stat")?;
    let after_name = stat.rsplit(')').next().unwrap_or_default();
    // `arg_start` and `arg_end`, in proc_pid_stat(5).
    let mut ends = after_name
        .split_whitespace()
        .skip(45)
        .map(|it| it.parse::<usize>().ok());
    let (start, end) = (ends.next().flatten().zip(ends.next().flatten()))
        .filter(|&(start, end)| 0 < start && start <= end)
        .ok_or(io::ErrorKind::InvalidData)?;
    let place = std::ptr::with_exposed_provenance_mut::<u8>(start);
    // SAFETY: the kernel put the arguments there, on the stack, which stays mapped and writable. The standard
    // library copies them each time that it is asked, so nothing else refers to them.
    edit(unsafe { std::slice::from_raw_parts_mut(place, end - start) });
    Ok(())
}

/// Puts asterisks over each run of [`PIECE`] printable characters in this process's own memory that `is_wanted`,
/// which gets them as a big-endian number and must not allocate. The process must have one thread.
pub fn blot_out(is_wanted: impl Fn(u128) -> bool) -> io::Result<()> {
    let maps = std::fs::read_to_string("/proc/self/maps")?;
    for line in maps
        .lines()
        .filter(|it| it.split(' ').nth(1) == Some("rw-p"))
    {
        let mut ends = line
            .split(['-', ' '])
            .map(|it| usize::from_str_radix(it, 16).ok());
        let (start, end) = ends
            .next()
            .flatten()
            .zip(ends.next().flatten())
            .ok_or(io::ErrorKind::InvalidData)?;
        let (mut last, mut run) = (0u128, 0);
        for address in start..end {
            let place = std::ptr::with_exposed_provenance_mut::<u8>(address);
            // SAFETY: the kernel has listed the mapping, and nothing has been freed or unmapped since.
            let byte = unsafe { place.read_volatile() };
            run = if (b' '..=b'~').contains(&byte) {
                run + 1
            } else {
                0
            };
            last = (last << 8 | u128::from(byte)) & ((1 << (8 * PIECE)) - 1);
            if run >= PIECE && is_wanted(last) {
                for back in 0..PIECE {
                    // SAFETY: the run is within this writable mapping. It is text, since no pointer or length is ten
                    // given letters, and ASCII in the place of ASCII leaves any string valid.
                    unsafe { place.wrapping_sub(back).write_volatile(b'*') };
                }
            }
        }
    }
    Ok(())
}
