//! The synchronization primitives of `protocol`. The model check substitutes loom's versions.

pub use std::sync::atomic::{AtomicU32, AtomicU64, fence};

pub use ringleader_sys::linux::{wait_on_futex, wake_futex_waiters};
