//! The clock for timing calls. On x86-64 it reads the time-stamp counter, at half the cost of `Instant`.

use std::sync::LazyLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

static CALIBRATION_START: LazyLock<(Instant, Ticks)> =
    LazyLock::new(|| (Instant::now(), Ticks::read_clock()));

/// Nanoseconds per tick, multiplied by 2³².
static SCALED_NANOS_PER_TICK: AtomicU64 = AtomicU64::new(1 << 32);

/// A timestamp in clock ticks.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticks(pub u64);

impl Ticks {
    #[inline]
    #[cfg(target_arch = "x86_64")]
    pub fn read_clock() -> Self {
        // SAFETY: every x86-64 processor supports `rdtsc`.
        Self(unsafe { std::arch::x86_64::_rdtsc() })
    }

    #[inline]
    #[cfg(not(target_arch = "x86_64"))]
    pub fn read_clock() -> Self {
        static CLOCK_ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
        Self(CLOCK_ORIGIN.elapsed().as_nanos() as u64)
    }

    #[inline]
    pub fn get_nanos_since(self, earlier: Self) -> u64 {
        ((u128::from(self.0.saturating_sub(earlier.0)) * u128::from(SCALED_NANOS_PER_TICK.load(Relaxed)))
            >> 32) as u64
    }

    #[inline]
    pub fn get_elapsed(self) -> Duration {
        Duration::from_nanos(Self::read_clock().get_nanos_since(self))
    }
}

/// Updates the tick rate, measured since the first call. Each later call improves the precision.
pub fn calibrate_clock() {
    let (start_time, start_ticks) = *CALIBRATION_START;
    let (nanos, ticks) =
        (start_time.elapsed().as_nanos(), Ticks::read_clock().0.saturating_sub(start_ticks.0));
    SCALED_NANOS_PER_TICK.store(((nanos << 32) / u128::from(ticks.max(1))) as u64, Relaxed);
}
