//! The size of a lease: the range of the host's ids that stand for a container's own.

/// How many ids a lease has.
pub const COUNT: u32 = 1 << 16;

/// Whether the host's `id` is in the lease that begins at `first`.
pub fn is_within(first: u32, id: u32) -> bool {
    id.wrapping_sub(first) < COUNT
}
