//! The system's allocator, with a count of what is in use.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

static USED: AtomicUsize = AtomicUsize::new(0);

pub struct CountedHeap;

/// In bytes. It stays 0 in a program that has another allocator.
pub fn used() -> usize {
    USED.load(Relaxed)
}

/// Counts `block`, if there is one, in the place of `freed` bytes.
fn count(block: *mut u8, size: usize, freed: usize) -> *mut u8 {
    if !block.is_null() {
        USED.fetch_add(size.wrapping_sub(freed), Relaxed);
    }
    block
}

// SAFETY: each call goes to `System` unchanged, and its result comes back unchanged.
unsafe impl GlobalAlloc for CountedHeap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller keeps the contract, which is the same for `System`.
        count(unsafe { System.alloc(layout) }, layout.size(), 0)
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller keeps the contract, which is the same for `System`.
        count(unsafe { System.alloc_zeroed(layout) }, layout.size(), 0)
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller got `block` from this allocator, and so from `System`.
        let block = unsafe { System.realloc(block, layout, size) };
        count(block, size, layout.size())
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        USED.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller got `block` from this allocator, and so from `System`.
        unsafe { System.dealloc(block, layout) }
    }
}
