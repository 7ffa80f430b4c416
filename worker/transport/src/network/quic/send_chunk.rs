//! The copies of outgoing bytes that quinn holds until the peer has acknowledged them.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use parking_lot::Mutex;
use ringleader_core::memory::Source;

use crate::link::SMALL_WRITE_BYTES;

/// Maximum size of one write: a chunk of the ring algorithm plus its header.
const MAX_CHUNK_BYTES: usize = (128 << 10) + 256;

/// Large buffers, reused so that a transfer causes no page faults. The pool covers one send window.
static BUFFER_POOL: Mutex<Vec<Vec<u8>>> = Mutex::new(Vec::new());
const MAX_POOLED_BUFFERS: usize = 20;

/// Byte counts of one stream's `SendChunk`s.
#[derive(Default)]
pub struct BytesInFlight {
    pub unacknowledged: AtomicUsize,
    /// The part of `unacknowledged` in the chunk that flow control blocks, e.g. if the peer is not reading.
    pub blocked: AtomicUsize,
}

impl BytesInFlight {
    pub fn get_unblocked_bytes(&self) -> usize {
        self.unacknowledged.load(Relaxed).saturating_sub(self.blocked.load(Relaxed))
    }
}

/// A copy of outgoing bytes. quinn drops it once the peer has acknowledged them.
pub struct SendChunk {
    bytes: Vec<u8>,
    in_flight: Arc<BytesInFlight>,
}

impl SendChunk {
    pub fn copy_parts(parts: [Source<'_>; 3], in_flight: &Arc<BytesInFlight>) -> Bytes {
        let len = parts.iter().map(|part| part.len()).sum();
        let mut bytes = match len {
            0..=SMALL_WRITE_BYTES => Vec::with_capacity(len),
            _ => BUFFER_POOL.lock().pop().unwrap_or_else(|| Vec::with_capacity(MAX_CHUNK_BYTES)),
        };
        for part in parts {
            part.clamp_range(&(0..MAX_CHUNK_BYTES - bytes.len())).append_to(&mut bytes);
        }
        in_flight.unacknowledged.fetch_add(bytes.len(), Relaxed);
        Bytes::from_owner(Self { bytes, in_flight: in_flight.clone() })
    }
}

impl AsRef<[u8]> for SendChunk {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for SendChunk {
    fn drop(&mut self) {
        self.in_flight.unacknowledged.fetch_sub(self.bytes.len(), Relaxed);
        if self.bytes.len() > SMALL_WRITE_BYTES
            && let mut pool = BUFFER_POOL.lock()
            && pool.len() < MAX_POOLED_BUFFERS
        {
            self.bytes.clear();
            pool.push(std::mem::take(&mut self.bytes));
        }
    }
}
