//! Shared memory between the ranks of one group on one host.
//!
//! The ranks share one [`Segment`]. It contains a doorbell per rank, the [`ShmCollectiveBuffer`] for
//! collectives, and a [`Pipe`] per pair of ranks. [`protocol`] defines their synchronization.

mod collective_buffer;
mod pipe;
mod protocol;
mod segment;
pub mod segment_server;
mod stores;
mod sync;

pub use collective_buffer::{RoundWaiter, ShmCollectiveBuffer, SlotReader, SlotWriter};
pub use pipe::Pipe;
pub use segment::{Doorbell, SLOT_BYTES, Segment};
