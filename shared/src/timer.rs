//! The timer behind every timeout that must not expire because this process was suspended.

use std::time::{Duration, Instant};

/// The most that one step adds by default. Every user polls more often than this, so a longer step means that
/// the process was stopped or its machine was paused.
const DEFAULT_MAX_STEP: Duration = Duration::from_millis(500);

/// Measures the time during which this process was running.
#[derive(Debug, Clone, Copy)]
pub struct ActiveTimer {
    elapsed: Duration,
    max_step: Duration,
    last_poll_time: Option<Instant>,
}

impl Default for ActiveTimer {
    fn default() -> Self {
        Self::from_max_step(DEFAULT_MAX_STEP)
    }
}

impl ActiveTimer {
    /// Creates a timer to which one step adds at most `max_step`.
    pub fn from_max_step(max_step: Duration) -> Self {
        Self { elapsed: Duration::ZERO, max_step, last_poll_time: None }
    }

    /// Adds `step`, the duration of one sleep or polling interval, and returns the total.
    pub fn advance_by(&mut self, step: Duration) -> Duration {
        self.elapsed += step.min(self.max_step);
        self.elapsed
    }

    /// Adds the time since the previous call of this method, and returns the total.
    pub fn advance_to(&mut self, now: Instant) -> Duration {
        let step = self.last_poll_time.replace(now).map_or(Duration::ZERO, |previous| now - previous);
        self.advance_by(step)
    }

    pub fn get_elapsed(&self) -> Duration {
        self.elapsed
    }
}
