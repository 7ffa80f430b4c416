//! Migrates a waiting thread off a shared core when the host is not oversubscribed.
//!
//! Ranks that wake each other are often scheduled on one core, where they run tens of times slower than on
//! two. The kernel's load balancer can take 100 ms to separate them, because both are always cache-hot.

use std::cell::RefCell;
use std::time::Instant;

use ringleader_sys::linux;

/// The cooldown after a migration, as a multiple of its duration, since other cores may be busy too.
const COOLDOWN_FACTOR: u32 = 20;

/// A sequence of consecutive waits that reached the yield phase.
struct SampleWindow {
    wait_count: u64,
    /// Randomized, so that two ranks do not migrate simultaneously to the same core.
    target_wait_count: u64,
    initial_switch_count: u64,
    cooldown_end: Instant,
}

thread_local! {
    static WINDOW: RefCell<SampleWindow> = RefCell::new(SampleWindow {
        wait_count: 0,
        target_wait_count: 0,
        initial_switch_count: 0,
        cooldown_end: Instant::now(),
    });
}

/// Records a wait's first yield. Migrates the thread if the window averaged a context switch per wait.
pub fn record_wait() {
    // `try_with` fails only during thread exit, after `WINDOW` has been destroyed.
    let _ = WINDOW.try_with(|window| {
        let window = &mut *window.borrow_mut();
        window.wait_count += 1;
        if window.wait_count < window.target_wait_count {
            return;
        }
        let (switch_count, now) = (linux::get_involuntary_switch_count(), Instant::now());
        if window.target_wait_count > 0
            && switch_count >= window.initial_switch_count + window.wait_count
            && now >= window.cooldown_end
        {
            linux::migrate_thread();
            window.cooldown_end = now + COOLDOWN_FACTOR * now.elapsed();
        }
        (window.wait_count, window.target_wait_count, window.initial_switch_count) =
            (0, fastrand::u64(8..24), switch_count);
    });
}
