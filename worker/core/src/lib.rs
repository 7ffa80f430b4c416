//! The values and the bookkeeping of Ringleader's worker, with no I/O: buffers, calls, their lifecycle and
//! outcomes, schedules and reduction kernels.
//!
//! `ringleader` re-exports some of these types. Their members that are hidden from the docs are for the other
//! layers only, and are not part of its API.

pub mod buffer;
pub mod call;
pub mod control_plane;
pub mod element;
pub mod error;
pub mod group_state;
pub mod handle;
pub mod interrupt;
pub mod lifecycle;
pub mod memory;
pub mod outcomes;
pub mod queue;
pub mod recorder;
pub mod reduce;
pub mod schedule;
pub mod stream;
pub mod unreported;
