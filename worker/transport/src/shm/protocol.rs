//! The synchronization protocol of the shared memory, independent of the payload.
//!
//! `tests/shm_model.rs` model-checks this file with loom. All counters that order data have 64 bits: at
//! one round per 10 ns, or 100 GB/s through one pipe, none wraps in five years.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::Duration;

use super::sync::{AtomicU32, AtomicU64, fence, wait_on_futex, wake_futex_waiters};

/// The futex on which a rank sleeps. A thread rings it after changing state that the rank may wait for.
#[derive(Default)]
#[repr(C)]
pub struct RawDoorbell {
    /// May wrap: a waiter would have to miss exactly 2³² increments, and its timeout is short.
    sequence: AtomicU32,
    waiter_count: AtomicU32,
}

impl RawDoorbell {
    /// Sleeps until the doorbell is rung or `timeout` expires, unless `is_ready` returns true.
    pub fn sleep_unless_ready(&self, is_ready: impl FnOnce() -> bool, timeout: Duration) {
        self.waiter_count.fetch_add(1, Relaxed);
        // Pairs with the fence in `ring_doorbells`: it sees this waiter, or `is_ready` sees the change.
        fence(SeqCst);
        let observed_sequence = self.sequence.load(Acquire);
        if !is_ready() {
            wait_on_futex(&self.sequence, observed_sequence, timeout);
        }
        self.waiter_count.fetch_sub(1, Relaxed);
    }
}

/// Wakes the threads that sleep on any of `doorbells`. A doorbell with no waiters is not written.
#[inline]
pub fn ring_doorbells<'a>(doorbells: impl IntoIterator<Item = &'a RawDoorbell>) {
    fence(SeqCst);
    for doorbell in doorbells {
        if doorbell.waiter_count.load(Relaxed) != 0 {
            doorbell.sequence.fetch_add(1, Release);
            wake_futex_waiters(&doorbell.sequence);
        }
    }
}

/// The number of the last round published in a slot. Round numbers start at 1.
#[derive(Default)]
#[repr(transparent)]
pub struct RoundFlag(AtomicU64);

impl RoundFlag {
    #[inline]
    pub fn publish_round(&self, round: u64) {
        self.0.store(round, Release);
    }

    #[inline]
    pub fn has_round(&self, round: u64) -> bool {
        self.0.load(Acquire) == round
    }
}

/// Returns the index, in `0..2 * rank_count`, of the slot that `rank` writes in `round`.
///
/// In a round, every rank writes its slot, publishes its flag, waits for all flags, and reads. Once a rank
/// has observed all flags of a round, all ranks have finished reading the previous round, so two slots
/// per rank are sufficient.
///
/// With two ranks, each writes the slot that it has just read, which has no other reader. Its cache
/// already holds those lines, which makes large messages a third faster.
#[inline]
pub fn get_slot_index(rank_count: usize, rank: usize, round: u64) -> usize {
    let parity = (round % 2) as usize;
    if rank_count == 2 { rank ^ parity } else { 2 * rank + parity }
}

/// Returns the index, in `0..rank_count * rank_count`, of the pair buffer that `rank` owns for `peer_rank`
/// from the end of `round` until it publishes its next flag.
///
/// Each pair of ranks has two buffers and swaps them in every round. A rank therefore reads what the peer
/// wrote before the round, and then writes to lines that its cache already holds.
#[inline]
pub fn get_pair_buffer_index(rank_count: usize, rank: usize, peer_rank: usize, round: u64) -> usize {
    if round.is_multiple_of(2) { rank * rank_count + peer_rank } else { peer_rank * rank_count + rank }
}

/// The write and read positions of a pipe, in separate cache lines.
#[derive(Default)]
#[repr(C)]
pub struct Cursors {
    written: PaddedCounter,
    read: PaddedCounter,
}

#[derive(Default)]
#[repr(C, align(128))]
struct PaddedCounter(AtomicU64);

/// One end's private view of a pipe's [`Cursors`].
pub struct PipeEnd {
    /// A power of two.
    capacity: usize,
    position: u64,
    /// Upper bound of `position`, derived from the last load of the other end's cursor.
    limit: u64,
}

impl PipeEnd {
    pub fn new(capacity: usize) -> Self {
        assert!(capacity.is_power_of_two());
        Self { capacity, position: 0, limit: 0 }
    }

    /// Reserves up to `max_bytes` contiguous free bytes, to be written before [`Self::publish_writes`].
    #[inline]
    pub fn reserve_writable_range(&mut self, cursors: &Cursors, max_bytes: usize) -> Range<usize> {
        let capacity = self.capacity as u64;
        self.reserve_range(max_bytes, || cursors.read.0.load(Acquire).wrapping_add(capacity))
    }

    #[inline]
    pub fn publish_writes(&self, cursors: &Cursors) {
        cursors.written.0.store(self.position, Release);
    }

    /// Reserves up to `max_bytes` contiguous published bytes, to be read before [`Self::release_reads`].
    #[inline]
    pub fn reserve_readable_range(&mut self, cursors: &Cursors, max_bytes: usize) -> Range<usize> {
        self.reserve_range(max_bytes, || cursors.written.0.load(Acquire))
    }

    #[inline]
    pub fn release_reads(&self, cursors: &Cursors) {
        cursors.read.0.store(self.position, Release);
    }

    /// Returns the offset in the ring buffer of the next write or read.
    #[inline]
    pub fn get_offset(&self) -> usize {
        self.position as usize & (self.capacity - 1)
    }

    #[inline]
    fn reserve_range(&mut self, max_bytes: usize, load_limit: impl FnOnce() -> u64) -> Range<usize> {
        if self.limit == self.position {
            self.limit = load_limit();
        }
        let start = self.get_offset();
        let len = max_bytes.min(self.limit.wrapping_sub(self.position) as usize).min(self.capacity - start);
        self.position = self.position.wrapping_add(len as u64);
        start..start + len
    }
}
