//! Decides whether a waiting thread yields its core or sleeps.
//!
//! Yielding is several times cheaper, but can lose a full time slice to a CPU-bound thread, whereas a
//! sleeping thread is rescheduled as soon as it is woken. A single slow yield may be caused by a rank that
//! was still computing, so the number of sleeps grows exponentially with consecutive slow yields.

use std::cell::Cell;

/// The backoff resets after this many waits without a slow yield.
const BACKOFF_RESET_WAIT_COUNT: u32 = 32;

const MAX_BACKOFF_SLEEP_COUNT: u32 = 4096;

thread_local! {
    /// The remaining sleep count, and the sleep count that the last slow yield set.
    static BACKOFF_SLEEPS: Cell<(u32, u32)> = const { Cell::new((0, 0)) };
    static FAST_WAIT_COUNT: Cell<u32> = const { Cell::new(0) };
}

/// Returns true if the caller should yield. Otherwise consumes one backoff sleep, and the caller sleeps.
pub fn should_yield() -> bool {
    let (remaining_count, previous_count) = BACKOFF_SLEEPS.get();
    BACKOFF_SLEEPS.set((remaining_count.saturating_sub(1), previous_count));
    remaining_count == 0
}

/// Updates the backoff after a yield. `is_first` is true for the first yield of a wait.
pub fn record_yield(is_first: bool, was_slow: bool) {
    if was_slow {
        let previous_count =
            if FAST_WAIT_COUNT.replace(0) < BACKOFF_RESET_WAIT_COUNT { BACKOFF_SLEEPS.get().1 } else { 0 };
        let sleep_count = (16 * previous_count).clamp(2, MAX_BACKOFF_SLEEP_COUNT);
        BACKOFF_SLEEPS.set((sleep_count, sleep_count));
    } else if is_first {
        FAST_WAIT_COUNT.set(FAST_WAIT_COUNT.get().saturating_add(1));
    }
}
