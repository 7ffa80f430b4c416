//! The shared-memory buffer for collectives. In each round, every rank of a host writes its slot and then
//! reads the other ranks' slots. Bulk data for a single peer goes in a pair buffer, which that peer owns
//! after the round.

use std::sync::Arc;

use ringleader_shared::call::PackedSignature;

use super::protocol::{self, RoundFlag};
use super::segment::{SLOT_BYTES, Segment};
use super::stores::StoreSelector;
use ringleader_core::error::{Error, Result};
use ringleader_core::memory::{Source, Target};

/// A slot begins with its flag and the call's signature. A payload up to this size shares their cache
/// line, so that a small call transfers one line per rank.
const INLINE_BYTES: usize = 64 - size_of::<RoundFlag>() - size_of::<PackedSignature>();

/// The call on whose behalf a round runs. It supplies the signature and decides how to wait.
pub trait RoundWaiter {
    fn pack_signature(&self) -> PackedSignature;

    /// Returns `Ok` only after `is_ready` has returned true. `peer` is the group rank that is waited for.
    fn wait_for_peer(&mut self, peer: usize, is_ready: impl Fn() -> bool) -> Result<()>;

    fn make_mismatch_error(&self, peer: usize, peer_signature: PackedSignature) -> Error;
}

pub struct ShmCollectiveBuffer {
    segment: Arc<Segment>,
    /// The group rank of each local rank.
    group_ranks: Vec<usize>,
    round: u64,
    store_selector: StoreSelector,
}

/// Write access to the payload of this rank's slot, before the round is published.
pub struct SlotWriter<'a>(Target<'a>, &'a StoreSelector);

impl SlotWriter<'_> {
    #[inline]
    pub fn write_at_offset(&self, offset: usize, bytes: Source<'_>) {
        self.1.copy_bytes(self.0.skip_bytes(offset), bytes);
    }
}

/// Read access to the payloads that the peers published in one round.
pub struct SlotReader<'a> {
    shm_buffer: &'a ShmCollectiveBuffer,
    len: usize,
}

impl ShmCollectiveBuffer {
    pub fn new(segment: Arc<Segment>, group_ranks: Vec<usize>) -> Self {
        Self { segment, group_ranks, round: 0, store_selector: StoreSelector::default() }
    }

    #[inline]
    pub fn get_rank_count(&self) -> usize {
        self.segment.get_rank_count()
    }

    #[inline]
    pub fn get_local_rank(&self) -> usize {
        self.segment.local_rank
    }

    #[inline]
    pub fn get_pair_buffer_bytes(&self) -> usize {
        self.segment.get_pair_buffer_bytes()
    }

    /// Reads the data that `peer_rank` wrote before the last round into `incoming`, and writes `outgoing`
    /// for it to read after the next round.
    pub fn exchange_pair_buffer(&mut self, peer_rank: usize, incoming: Target<'_>, outgoing: Source<'_>) {
        assert!(peer_rank != self.get_local_rank());
        // SAFETY: between rounds this rank owns the pair buffer. See `protocol::get_pair_buffer_index`.
        let pair_buffer = unsafe {
            self.segment.get_pair_buffer(protocol::get_pair_buffer_index(
                self.get_rank_count(),
                self.get_local_rank(),
                peer_rank,
                self.round,
            ))
        };
        if !incoming.try_copy_through(pair_buffer, outgoing) {
            incoming.copy_from(pair_buffer.as_source().slice_range(0..incoming.len()));
            self.store_selector.copy_bytes(pair_buffer, outgoing);
        }
    }

    /// Calls `fill_slot` to write this rank's payload, waits for all peers' slots, and compares their
    /// signatures. All ranks must pass the same `len`, at most [`SLOT_BYTES`].
    ///
    /// After an error the group has failed, and no further rounds are run.
    #[inline]
    pub fn run_round(
        &mut self,
        waiter: &mut impl RoundWaiter,
        len: usize,
        fill_slot: impl FnOnce(SlotWriter<'_>),
    ) -> Result<SlotReader<'_>> {
        self.run_overlapped_round(waiter, len, fill_slot, || ())
    }

    /// Like [`Self::run_round`], and runs `overlapped_work` between publishing and waiting for the peers.
    #[inline]
    pub fn run_overlapped_round(
        &mut self,
        waiter: &mut impl RoundWaiter,
        len: usize,
        fill_slot: impl FnOnce(SlotWriter<'_>),
        overlapped_work: impl FnOnce(),
    ) -> Result<SlotReader<'_>> {
        self.round += 1;
        let signature = waiter.pack_signature();
        let (flag, local_slot) = self.get_slot(self.get_local_rank());
        fill_slot(SlotWriter(get_payload(local_slot, len), &self.store_selector));
        local_slot.copy_from(bytemuck::bytes_of(&signature).into());
        flag.publish_round(self.round);
        let list_peers = || (0..self.get_rank_count()).filter(|&rank| rank != self.get_local_rank());
        protocol::ring_doorbells(list_peers().map(|rank| self.segment.get_doorbell(rank)));
        overlapped_work();

        for rank in list_peers() {
            let (flag, peer_slot) = self.get_slot(rank);
            waiter.wait_for_peer(self.group_ranks[rank], || flag.has_round(self.round))?;
            let mut peer_signature = PackedSignature::default();
            Target::from(bytemuck::bytes_of_mut(&mut peer_signature))
                .copy_from(peer_slot.as_source().slice_range(0..size_of::<PackedSignature>()));
            if peer_signature != signature {
                return Err(waiter.make_mismatch_error(self.group_ranks[rank], peer_signature));
            }
        }
        Ok(SlotReader { shm_buffer: self, len })
    }

    #[inline]
    fn get_slot(&self, rank: usize) -> (&RoundFlag, Target<'_>) {
        // SAFETY: a round writes only this rank's slot, before publishing its flag, and reads a peer's slot
        // only after the peer's flag is published. `SlotReader` borrows `self`, so reads end before the
        // next round begins. See `protocol::get_slot_index`.
        unsafe { self.segment.get_slot(protocol::get_slot_index(self.get_rank_count(), rank, self.round)) }
    }
}

#[inline]
fn get_payload(slot: Target<'_>, len: usize) -> Target<'_> {
    let start = if len <= INLINE_BYTES { size_of::<PackedSignature>() } else { slot.len() - SLOT_BYTES };
    slot.slice_range(start..start + len)
}

impl<'a> SlotReader<'a> {
    /// Returns the payload of the peer `rank`. This rank's own slot may already be reused by a peer.
    #[inline]
    pub fn get_peer_payload(&self, rank: usize) -> Source<'a> {
        assert!(rank != self.shm_buffer.get_local_rank());
        get_payload(self.shm_buffer.get_slot(rank).1, self.len).as_source()
    }
}
