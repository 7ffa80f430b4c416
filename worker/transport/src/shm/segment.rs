//! The layout of a group's shared-memory segment.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use super::protocol::{self, Cursors, RawDoorbell, RoundFlag};
use crate::link::TrafficClass;
use ringleader_core::memory::Target;
use ringleader_sys::linux::Mapping;

/// CPUs fetch cache lines in pairs, so data written by different ranks is this many bytes apart.
const CACHE_PADDING_BYTES: usize = 128;

/// Maximum payload that a rank can publish in one round.
pub const SLOT_BYTES: usize = 512 << 10;

/// Padding between slots and between pair buffers, so that they map to different cache sets.
const CACHE_SET_OFFSET_BYTES: usize = 5 * CACHE_PADDING_BYTES;

const SLOT_STRIDE_BYTES: usize = SLOT_BYTES + CACHE_SET_OFFSET_BYTES;

/// Total size of one rank's pair buffers. Rounds cost more with more ranks, which may share a core.
const PAIR_BUFFER_BYTES_PER_RANK: usize = 2 << 20;

/// With two ranks a round is cheap, and a smaller buffer lets the reader start sooner.
const TWO_RANK_PAIR_BUFFER_BYTES: usize = 128 << 10;

/// Maximum capacity of a pipe.
const PIPE_BYTES: usize = 256 << 10;

/// The byte offsets of a segment's regions, in address order.
#[derive(Clone, Copy)]
struct Layout {
    rank_count: usize,
    cursors_offset: usize,
    slots_offset: usize,
    pair_buffers_offset: usize,
    pair_buffer_bytes: usize,
    pipes_offset: usize,
    total_bytes: usize,
}

impl Layout {
    fn new(rank_count: usize) -> Self {
        let pipe_count = TrafficClass::COUNT * rank_count * rank_count;
        let cursors_offset = rank_count * CACHE_PADDING_BYTES;
        let slots_offset = cursors_offset + pipe_count * size_of::<Cursors>();
        let pair_buffers_offset = slots_offset + 2 * rank_count * SLOT_STRIDE_BYTES;
        let pair_buffer_bytes = match rank_count {
            0..=2 => TWO_RANK_PAIR_BUFFER_BYTES,
            _ => (PAIR_BUFFER_BYTES_PER_RANK / rank_count).next_multiple_of(CACHE_PADDING_BYTES),
        };
        let pipes_offset =
            pair_buffers_offset + rank_count * rank_count * (pair_buffer_bytes + CACHE_SET_OFFSET_BYTES);
        Self {
            rank_count,
            cursors_offset,
            slots_offset,
            pair_buffers_offset,
            pair_buffer_bytes,
            pipes_offset,
            total_bytes: pipes_offset + pipe_count * PIPE_BYTES,
        }
    }
}

/// One rank's mapping of the memory that its group shares on this host. Pages are allocated on first
/// access.
pub struct Segment {
    mapping: Mapping,
    layout: Layout,
    /// This rank's index among the ranks that share the segment.
    pub local_rank: usize,
}

impl Segment {
    /// Returns the size of a segment for `rank_count` ranks.
    pub fn get_required_bytes(rank_count: usize) -> usize {
        Layout::new(rank_count).total_bytes
    }

    pub fn map_memory(memory: &OwnedFd, rank_count: usize, local_rank: usize) -> io::Result<Arc<Self>> {
        let layout = Layout::new(rank_count);
        Ok(Arc::new(Self { mapping: Mapping::new(memory, layout.total_bytes)?, layout, local_rank }))
    }

    #[inline]
    pub fn get_rank_count(&self) -> usize {
        self.layout.rank_count
    }

    #[inline]
    pub(super) fn get_doorbell(&self, rank: usize) -> &RawDoorbell {
        // SAFETY: the address is aligned and reserved for this doorbell, and all-zero bytes are a valid one.
        unsafe { &*self.mapping.get_pointer(rank * CACHE_PADDING_BYTES, size_of::<RawDoorbell>()).cast() }
    }

    /// Returns the flag of slot `index` and the bytes after it: the rest of its cache line, then
    /// [`SLOT_BYTES`].
    ///
    /// # Safety
    /// The bytes may be accessed only as `protocol::get_slot_index` specifies.
    #[inline]
    pub(super) unsafe fn get_slot(&self, index: usize) -> (&RoundFlag, Target<'_>) {
        let start =
            self.mapping.get_pointer(self.layout.slots_offset + index * SLOT_STRIDE_BYTES, SLOT_STRIDE_BYTES);
        let flag_bytes = size_of::<RoundFlag>();
        // SAFETY: `start` is aligned and reserved for this slot, and all-zero bytes are a valid `RoundFlag`.
        // The caller synchronizes access to the bytes.
        unsafe { (&*start.cast(), Target::from_raw(start.add(flag_bytes), 64 - flag_bytes + SLOT_BYTES)) }
    }

    #[inline]
    pub(super) fn get_pair_buffer_bytes(&self) -> usize {
        self.layout.pair_buffer_bytes
    }

    /// # Safety
    /// The bytes may be accessed only by their current owner, as `protocol::get_pair_buffer_index` specifies.
    #[inline]
    pub(super) unsafe fn get_pair_buffer(&self, index: usize) -> Target<'_> {
        let byte_count = self.layout.pair_buffer_bytes;
        let start = self.mapping.get_pointer(
            self.layout.pair_buffers_offset + index * (byte_count + CACHE_SET_OFFSET_BYTES),
            byte_count,
        );
        // SAFETY: the range is reserved for this pair buffer, and the caller synchronizes access to it.
        unsafe { Target::from_raw(start, byte_count) }
    }

    /// Returns the usable bytes of a pipe of `traffic_class`. Collective pipes shrink as the rank count
    /// grows, so that an all-to-all accesses a bounded amount of memory.
    pub(super) fn get_pipe_capacity(&self, traffic_class: TrafficClass) -> usize {
        match traffic_class {
            TrafficClass::Collectives => {
                (8 * PIPE_BYTES / self.get_rank_count().next_power_of_two()).clamp(16 << 10, PIPE_BYTES)
            }
            TrafficClass::PointToPoint => PIPE_BYTES,
        }
    }

    /// # Safety
    /// Only the byte ranges that a `protocol::PipeEnd` has reserved may be accessed.
    #[inline]
    pub(super) unsafe fn get_pipe(
        &self,
        traffic_class: TrafficClass,
        writer_rank: usize,
        reader_rank: usize,
    ) -> (&Cursors, Target<'_>) {
        let index = (traffic_class as usize * self.get_rank_count() + writer_rank) * self.get_rank_count()
            + reader_rank;
        let cursors = self
            .mapping
            .get_pointer(self.layout.cursors_offset + index * size_of::<Cursors>(), size_of::<Cursors>());
        let bytes = self.mapping.get_pointer(self.layout.pipes_offset + index * PIPE_BYTES, PIPE_BYTES);
        // SAFETY: both ranges are aligned and reserved for this pipe, and all-zero bytes are valid
        // `Cursors`. The caller synchronizes access to the bytes.
        unsafe { (&*cursors.cast(), Target::from_raw(bytes, PIPE_BYTES)) }
    }
}

/// This rank's doorbell in one group. The group's calls sleep only on it: local peers, the network and
/// failure events all ring it.
#[derive(Clone)]
pub struct Doorbell(Arc<Segment>);

impl Doorbell {
    pub fn new(segment: &Arc<Segment>) -> Self {
        Self(segment.clone())
    }

    #[inline]
    pub fn wake_waiters(&self) {
        protocol::ring_doorbells([self.0.get_doorbell(self.0.local_rank)]);
    }

    pub fn sleep_unless_ready(&self, is_ready: impl FnOnce() -> bool, timeout: Duration) {
        self.0.get_doorbell(self.0.local_rank).sleep_unless_ready(is_ready, timeout);
    }
}

impl PartialEq for Doorbell {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}
