//! The collective algorithms as schedules: pure functions from a rank, a world size and a buffer size to
//! a sequence of [`StepExecutor`] calls.
//!
//! A schedule is independent of the transport: it only specifies the sends, receives and reductions. The
//! buffer is partitioned into [`Blocks`], one per rank, which is that block's *owner*. A broadcast is an
//! all-gather, and a reduce is a reduce-scatter, in which only the root's block is non-empty.
//!
//! Every message carries its call's signature. In every schedule, each rank's completion depends on a
//! chain of messages from every other rank, so no rank completes a call whose signatures mismatch.

mod blocks;
pub mod direct;
pub mod log;
pub mod ring;

pub use blocks::{Blocks, split_range};

use crate::error::Result;
use crate::memory::{Source, Target};
use crate::reduce::Stage;

/// The primitive operations of a schedule. Messages between two ranks arrive in order.
///
/// A step that writes to `target` first waits for the pending sends that read from it.
pub trait StepExecutor<'a> {
    /// Starts sending `data` to `peer_rank`, and returns without waiting.
    fn start_send(&mut self, peer_rank: usize, data: Source<'a>) -> Result<()>;

    /// Waits for a message of exactly `target.len()` bytes from `peer_rank`.
    fn receive_message(&mut self, peer_rank: usize, target: Target<'a>) -> Result<()>;

    /// Reduces `sources` in order into `target`.
    fn reduce_sources(&mut self, target: Target<'a>, sources: &[Source<'a>], stage: Stage) -> Result<()>;

    fn copy_bytes(&mut self, target: Target<'a>, source: Source<'a>) -> Result<()>;
}

/// The state with which one rank runs one schedule.
pub struct ScheduleContext<'a, 's> {
    /// Every rank, in ring order.
    pub ring: &'s [usize],
    /// This rank's index in `ring`.
    pub ring_index: usize,
    /// Scratch buffer whose length is the same on every rank and independent of the message size. The
    /// length is a multiple of 128, and at least 16 bytes per rank.
    pub scratch: Target<'a>,
    pub executor: &'s mut dyn StepExecutor<'a>,
}

impl ScheduleContext<'_, '_> {
    pub fn get_world_size(&self) -> usize {
        self.ring.len()
    }

    pub fn get_rank(&self) -> usize {
        self.ring[self.ring_index]
    }

    /// Returns the rank `distance` hops after this rank in the ring.
    fn get_successor(&self, distance: usize) -> usize {
        self.ring[(self.ring_index + distance) % self.get_world_size()]
    }

    /// Returns the rank `distance` hops before this rank in the ring.
    fn get_predecessor(&self, distance: usize) -> usize {
        self.get_successor(self.get_world_size() - distance % self.get_world_size())
    }

    /// Returns `scratch.len() / world_size`, rounded down to a multiple of 8, the largest dtype size.
    fn get_scratch_bytes_per_rank(&self) -> usize {
        (self.scratch.len() / self.get_world_size()) & !7
    }

    /// Runs a barrier if any of `blocks` is empty. Schedules send no message for an empty block, so some
    /// ranks' signatures would otherwise not be compared.
    fn ensure_signatures_compared(&mut self, blocks: &Blocks) -> Result<()> {
        if blocks.has_empty_block(self.get_world_size()) { log::run_barrier(self) } else { Ok(()) }
    }
}

#[cfg(test)]
mod tests;
