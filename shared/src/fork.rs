//! Closes this process's sockets in forked children.
//!
//! Peers detect a process's death when its sockets close. `O_CLOEXEC` covers children that call `exec`;
//! this module covers children that only fork, such as PyTorch's data loader workers.

use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::Once;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, AtomicUsize};

/// A bitmap with one bit per descriptor, up to Linux's default maximum of 2^20. It is lock-free because a
/// forked child must not take locks. Pages that are never accessed use no memory.
static MARKED_DESCRIPTORS: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];
static USED_WORD_COUNT: AtomicUsize = AtomicUsize::new(0);
static FORK_GENERATION: AtomicU64 = AtomicU64::new(0);

/// Distinguishes the process that created this value from that process's forked children.
#[derive(Debug, Clone, Copy)]
pub struct ForkGeneration(u64);

impl ForkGeneration {
    /// Returns the calling process's generation, and registers the fork handler on first use.
    pub fn get_current() -> Self {
        static REGISTER: Once = Once::new();
        REGISTER.call_once(|| {
            // SAFETY: `close_marked_descriptors` makes only async-signal-safe calls.
            _ = unsafe { libc::pthread_atfork(None, None, Some(close_marked_descriptors)) };
        });
        Self(FORK_GENERATION.load(Relaxed))
    }

    /// Whether the calling process created this value. The cost is one atomic load.
    #[inline]
    pub fn is_current(self) -> bool {
        FORK_GENERATION.load(Relaxed) == self.0
    }
}

/// A guard that closes a descriptor in forked children. It must be dropped before the descriptor is closed.
#[derive(Debug)]
pub struct CloseOnFork(RawFd, ForkGeneration);

impl CloseOnFork {
    /// Marks `descriptor` to be closed in forked children.
    pub fn new(descriptor: &impl AsFd) -> Self {
        let marker = Self(descriptor.as_fd().as_raw_fd(), ForkGeneration::get_current());
        if let Some(word) = MARKED_DESCRIPTORS.get(marker.0 as usize / 64) {
            USED_WORD_COUNT.fetch_max(marker.0 as usize / 64 + 1, SeqCst);
            word.fetch_or(1 << (marker.0 % 64), SeqCst);
        }
        marker
    }
}

impl Drop for CloseOnFork {
    fn drop(&mut self) {
        if let Some(word) = MARKED_DESCRIPTORS.get(self.0 as usize / 64).filter(|_| self.1.is_current()) {
            word.fetch_and(!(1 << (self.0 % 64)), SeqCst);
        }
    }
}

extern "C" fn close_marked_descriptors() {
    FORK_GENERATION.fetch_add(1, Relaxed);
    for (index, word) in MARKED_DESCRIPTORS.iter().enumerate().take(USED_WORD_COUNT.load(SeqCst)) {
        let bits = word.swap(0, SeqCst);
        for bit in (0..64).filter(|bit| bits >> bit & 1 == 1) {
            // SAFETY: the descriptor's owner is never used or dropped in the child. Either it belongs to a
            // thread that `fork` did not copy, or it is leaked once `ForkGeneration::is_current` is false.
            unsafe { libc::close(index as RawFd * 64 + bit) };
        }
    }
}
