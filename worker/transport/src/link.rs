//! Links: ordered, non-blocking byte streams between two ranks of one group.

use std::io;
use std::sync::Arc;

use ringleader_core::memory::{Source, Target};

/// A write up to this size is sent immediately, regardless of congestion.
pub const SMALL_WRITE_BYTES: usize = 16 << 10;

/// A write of a body up to this size completes as the link accepts it, unless an earlier write is incomplete.
pub const MAX_COPIED_BYTES: usize = 64 << 10;

/// Why one direction of a link transfers no more bytes.
#[derive(Debug, Clone)]
pub enum LinkError {
    /// An endpoint closed the link on purpose, because its group has ended.
    Closed,
    /// The connection failed. The link cannot tell whether the peer has died or left, or the network is at fault.
    Broken(Arc<io::Error>),
}

impl From<io::Error> for LinkError {
    #[cold]
    fn from(cause: io::Error) -> Self {
        Self::Broken(Arc::new(cause))
    }
}

pub type LinkResult<T> = Result<T, LinkError>;

/// A bidirectional byte stream. No method blocks, and the two directions fail independently.
pub trait Link: Send {
    /// Accepts as much of `header` followed by `body` as the link can, and returns the number of bytes. The
    /// caller keeps the accepted part of `body` unchanged until `get_completed_bytes` covers it or the group
    /// has failed, and passes the remaining bytes to the next write.
    fn write_bytes(&mut self, header: Source<'_>, body: Source<'_>) -> LinkResult<usize>;

    /// Reads available bytes into the start of `target`, which is not empty, and returns their number. Bytes
    /// that arrived before a failure are returned before the error.
    fn read_bytes(&mut self, target: Target<'_>) -> LinkResult<usize>;

    /// Returns how many of all accepted bytes the link has finished with, counted from the first: it needs
    /// neither their buffer nor the caller's polling. After a failure, that is all of them.
    fn get_completed_bytes(&mut self) -> u64;
}

/// A group has one link per class to each peer, which avoids head-of-line blocking between the classes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TrafficClass {
    Collectives,
    PointToPoint,
}

impl TrafficClass {
    pub const COUNT: usize = 2;
}
