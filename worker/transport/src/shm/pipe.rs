//! The link to a rank on this host: one ring buffer in each direction.

use std::sync::Arc;

use super::protocol::{self, PipeEnd};
use super::segment::Segment;
use super::stores::StoreSelector;
use crate::link::{Link, LinkResult, TrafficClass};
use ringleader_core::memory::{Source, Target};

/// Bytes are published in chunks, so that the reader copies one while the writer copies the next.
const CHUNK_BYTES: usize = 32 << 10;

pub struct Pipe {
    segment: Arc<Segment>,
    traffic_class: TrafficClass,
    peer_local_rank: usize,
    writer: PipeEnd,
    reader: PipeEnd,
    written_bytes: u64,
    /// Bytes read since the read cursor was last published to the writer.
    unreleased_bytes: usize,
    store_selector: StoreSelector,
}

impl Pipe {
    /// At most one `Pipe` may exist for each `traffic_class` and `peer_local_rank` of `segment`.
    pub fn new(segment: Arc<Segment>, traffic_class: TrafficClass, peer_local_rank: usize) -> Self {
        let capacity = segment.get_pipe_capacity(traffic_class);
        let (writer, reader) = (PipeEnd::new(capacity), PipeEnd::new(capacity));
        Self {
            segment,
            traffic_class,
            peer_local_rank,
            writer,
            reader,
            written_bytes: 0,
            unreleased_bytes: 0,
            store_selector: StoreSelector::default(),
        }
    }
}

/// A pipe cannot fail, and copies every write. The control plane detects its peer's exit.
impl Link for Pipe {
    fn write_bytes(&mut self, header: Source<'_>, body: Source<'_>) -> LinkResult<usize> {
        // SAFETY: only ranges from `reserve_writable_range` are written, and before they are published.
        let (cursors, ring_buffer) = unsafe {
            self.segment.get_pipe(self.traffic_class, self.segment.local_rank, self.peer_local_rank)
        };
        let mut written_bytes = 0;
        'parts: for mut part in [header, body.clamp_range(&(0..CHUNK_BYTES))] {
            while !part.is_empty() {
                let writable =
                    ring_buffer.slice_range(self.writer.reserve_writable_range(cursors, part.len()));
                if writable.is_empty() {
                    break 'parts;
                }
                self.store_selector.copy_bytes(writable, part.slice_range(0..writable.len()));
                (part, written_bytes) = (part.skip_bytes(writable.len()), written_bytes + writable.len());
            }
        }
        if written_bytes > 0 {
            self.writer.publish_writes(cursors);
            protocol::ring_doorbells([self.segment.get_doorbell(self.peer_local_rank)]);
        }
        self.written_bytes += written_bytes as u64;
        Ok(written_bytes)
    }

    fn read_bytes(&mut self, target: Target<'_>) -> LinkResult<usize> {
        // SAFETY: only the range from `reserve_readable_range` is read, and before it is released.
        let (cursors, ring_buffer) = unsafe {
            self.segment.get_pipe(self.traffic_class, self.peer_local_rank, self.segment.local_rank)
        };
        // Prefetch the data, so that its cache miss overlaps with the miss on the write cursor.
        ringleader_sys::cache::prefetch_line(ring_buffer.skip_bytes(self.reader.get_offset()).as_ptr());
        let data = ring_buffer
            .as_source()
            .slice_range(self.reader.reserve_readable_range(cursors, target.len().min(CHUNK_BYTES)));
        target.copy_from(data);
        // Small reads are released in batches. The unreleased bytes are too few to block the writer.
        self.unreleased_bytes += data.len();
        if self.unreleased_bytes >= 4 << 10 {
            self.unreleased_bytes = 0;
            self.reader.release_reads(cursors);
            protocol::ring_doorbells([self.segment.get_doorbell(self.peer_local_rank)]);
        }
        Ok(data.len())
    }

    fn get_completed_bytes(&mut self) -> u64 {
        self.written_bytes
    }
}
