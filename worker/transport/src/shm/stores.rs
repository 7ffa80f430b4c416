//! Selects cached or non-temporal stores, whichever transfers data to another core faster.
//!
//! To overwrite cache lines that a reader holds, a core must invalidate them. That is cheap if the two cores
//! share a cache, and otherwise several times slower than writing to memory. Ranks migrate between cores, and
//! a virtual machine hides the CPU topology, so both kinds are timed. Both write the same bytes.

use std::cell::Cell;

use ringleader_core::memory::{Source, Target};
use ringleader_sys::cache::StoreMode;
use ringleader_sys::clock::Ticks;

/// A shorter write completes within one memory latency, and is too short to time.
const MIN_TIMED_BYTES: usize = 32 << 10;

/// One write per period probes the store kind that is not in use. The non-temporal cost rarely changes.
const CACHED_PROBE_PERIOD_WRITES: u32 = 32;
const NON_TEMPORAL_PROBE_PERIOD_WRITES: u32 = 256;

#[derive(Default)]
pub struct StoreSelector {
    /// Cost in clock ticks per KiB, or 0 before the first measurement.
    cached_cost: Cell<u64>,
    non_temporal_cost: Cell<u64>,
    write_count: Cell<u32>,
}

impl StoreSelector {
    #[inline]
    pub fn copy_bytes(&self, target: Target<'_>, source: Source<'_>) {
        if source.len() < MIN_TIMED_BYTES {
            return target.copy_from(source);
        }
        let (store, started_at) = (self.choose_store(), Ticks::read_clock());
        target.with_store(store).copy_from(source);
        self.record_cost(
            store,
            Ticks::read_clock().0.saturating_sub(started_at.0) / (source.len() >> 10) as u64,
        );
    }

    fn choose_store(&self) -> StoreMode {
        let write_count = self.write_count.replace(self.write_count.get().wrapping_add(1));
        // Non-temporal stores also make the reader load from memory, so they must be twice as fast.
        let is_cached_slower = self.cached_cost.get() > 2 * self.non_temporal_cost.get();
        let is_non_temporal = match is_cached_slower {
            true => !write_count.is_multiple_of(CACHED_PROBE_PERIOD_WRITES),
            false => write_count % NON_TEMPORAL_PROBE_PERIOD_WRITES == NON_TEMPORAL_PROBE_PERIOD_WRITES - 1,
        };
        if is_non_temporal { StoreMode::NonTemporal } else { StoreMode::Cached }
    }

    /// Limits each increase to 25%, because a write may have been preempted or have caused page faults.
    fn record_cost(&self, store: StoreMode, ticks: u64) {
        let cost = if store == StoreMode::Cached { &self.cached_cost } else { &self.non_temporal_cost };
        cost.set(if cost.get() == 0 { ticks } else { ticks.min(cost.get() + cost.get().div_ceil(4)) });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn selects_cheaper_store_as_costs_change() {
        let selector = StoreSelector::default();
        for (cached_cost, expects_non_temporal) in
            [(100, false), (500, true), (100, false), (170, false), (500, true)]
        {
            let simulate_write = |index| {
                let store = selector.choose_store();
                let preemption_ticks = if index % 101 == 100 { 1_000_000 } else { 0 };
                selector.record_cost(
                    store,
                    preemption_ticks + if store == StoreMode::Cached { cached_cost } else { 150 },
                );
                store == StoreMode::NonTemporal
            };
            let correct_count = (0..1000)
                .map(simulate_write)
                .filter(|&is_non_temporal| is_non_temporal == expects_non_temporal)
                .count();
            assert!(
                correct_count > 900,
                "expected over 900 correct selections, got {correct_count} at cached cost {cached_cost}"
            );
        }
    }
}
