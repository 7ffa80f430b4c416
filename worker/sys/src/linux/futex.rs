//! Futexes that work across processes.

use std::sync::atomic::AtomicU32;
use std::time::Duration;

use rustix::thread::futex;

/// Sleeps for up to `timeout` if `word` equals `expected`. Spurious wakeups are possible.
pub fn wait_on_futex(word: &AtomicU32, expected: u32, timeout: Duration) {
    _ = futex::wait(word, futex::Flags::empty(), expected, timeout.try_into().ok().as_ref());
}

/// Wakes every thread of every process that sleeps on `word`.
pub fn wake_futex_waiters(word: &AtomicU32) {
    _ = futex::wake(word, futex::Flags::empty(), i32::MAX as u32);
}
