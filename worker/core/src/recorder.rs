//! Always-on call metrics: counters, and a flight recorder of the most recent calls.
//!
//! Recording is lock-free to minimize per-call overhead. Each counter has one writer at a time: the
//! thread that holds the group's lock for that kind of call.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize, fence};
use std::time::Duration;

use ringleader_shared::call::{Operation, Signature};
use ringleader_shared::rank_metrics::{BUCKET_COUNT, BackendKind, OperationCounters, get_bucket_index};
use strum::VariantArray;

use ringleader_sys::clock::Ticks;

/// The number of calls in the flight recorder and in each heartbeat.
pub const RECENT_CALL_COUNT: usize = 8;

const FAILED_CALL_NANOS: u64 = u64::MAX;

#[derive(Default)]
struct Counters {
    buckets: [AtomicU64; BUCKET_COUNT],
    duration_nanos: AtomicU64,
    bytes: AtomicU64,
    errors: AtomicU64,
}

#[derive(Default)]
#[repr(align(64))]
struct Entry {
    /// The call's completion time; 0 while the other fields are being written.
    end_ticks: AtomicU64,
    signature: [AtomicU64; 4],
    duration_nanos: AtomicU64,
}

#[derive(Default)]
pub struct Recorder {
    counters: [[Counters; Operation::VARIANTS.len()]; BackendKind::VARIANTS.len()],
    waited_nanos: AtomicU64,
    recent_calls: [Entry; RECENT_CALL_COUNT],
    next_index: AtomicUsize,
}

#[inline]
fn increment_counter(counter: &AtomicU64, amount: u64) {
    counter.store(counter.load(Relaxed).wrapping_add(amount), Relaxed);
}

impl Recorder {
    #[inline]
    pub(crate) fn record_success(
        &self,
        call: &Signature,
        backend: BackendKind,
        bytes: usize,
        start_time: Ticks,
    ) {
        let (counters, now) =
            (&self.counters[backend as usize][call.operation as usize], Ticks::read_clock());
        let nanos = now.get_nanos_since(start_time);
        increment_counter(&counters.buckets[get_bucket_index(nanos)], 1);
        increment_counter(&counters.duration_nanos, nanos);
        increment_counter(&counters.bytes, bytes as u64);
        self.append_entry(call, now, nanos);
    }

    pub(crate) fn record_failure(&self, call: &Signature) {
        let backend = if call.on_gpu { BackendKind::Nccl } else { BackendKind::Native };
        self.counters[backend as usize][call.operation as usize].errors.fetch_add(1, Relaxed);
        self.append_entry(call, Ticks::read_clock(), FAILED_CALL_NANOS);
    }

    pub fn record_wait(&self, duration: Duration) {
        self.waited_nanos.fetch_add(duration.as_nanos() as u64, Relaxed);
    }

    /// A collective and a message that complete concurrently may write the same entry and corrupt it.
    #[inline]
    fn append_entry(&self, call: &Signature, now: Ticks, nanos: u64) {
        let index = self.next_index.load(Relaxed);
        self.next_index.store(index.wrapping_add(1), Relaxed);
        let entry = &self.recent_calls[index % RECENT_CALL_COUNT];
        entry.end_ticks.store(0, Relaxed);
        fence(Release);
        entry.signature.iter().zip(call.pack()).for_each(|(slot, word)| slot.store(word, Relaxed));
        entry.duration_nanos.store(nanos, Relaxed);
        entry.end_ticks.store(now.0, Release);
    }

    /// Returns the end time, signature and duration of each recent call. The duration is `None` on failure.
    pub fn get_recent_calls(&self) -> impl Iterator<Item = (Ticks, Signature, Option<Duration>)> {
        self.recent_calls.iter().filter_map(|entry| {
            let end_ticks = entry.end_ticks.load(Acquire);
            let (packed, nanos) = (
                entry.signature.each_ref().map(|word| word.load(Relaxed)),
                entry.duration_nanos.load(Relaxed),
            );
            fence(Acquire);
            let call = Signature::unpack(packed)
                .filter(|_| end_ticks != 0 && entry.end_ticks.load(Relaxed) == end_ticks)?;
            Some((Ticks(end_ticks), call, (nanos != FAILED_CALL_NANOS).then(|| Duration::from_nanos(nanos))))
        })
    }

    /// Adds the counters of `other` to this recorder. The recent calls of `other` are not copied.
    pub fn merge_counters(&self, other: &Self) {
        for (sum, addend) in self.counters.as_flattened().iter().zip(other.counters.as_flattened()) {
            let scalar_counters = [
                (&sum.duration_nanos, &addend.duration_nanos),
                (&sum.bytes, &addend.bytes),
                (&sum.errors, &addend.errors),
            ];
            sum.buckets
                .iter()
                .zip(&addend.buckets)
                .chain(scalar_counters)
                .for_each(|(sum, addend)| increment_counter(sum, addend.load(Relaxed)));
        }
        self.record_wait(other.get_wait_time());
    }

    pub fn get_wait_time(&self) -> Duration {
        Duration::from_nanos(self.waited_nanos.load(Relaxed))
    }

    /// Returns the totals of each operation and backend pair that has at least one call.
    pub fn get_totals(&self) -> Vec<OperationCounters> {
        let keys = BackendKind::VARIANTS
            .iter()
            .flat_map(|&backend| Operation::VARIANTS.iter().map(move |&operation| (backend, operation)));
        let totals = keys.zip(self.counters.as_flattened()).map(|((backend, operation), counters)| {
            OperationCounters {
                operation,
                backend,
                buckets: counters.buckets.each_ref().map(|count| count.load(Relaxed)),
                total_time: Duration::from_nanos(counters.duration_nanos.load(Relaxed)),
                bytes: counters.bytes.load(Relaxed),
                error_count: counters.errors.load(Relaxed),
            }
        });
        totals.filter(|total| total.get_call_count() > 0).collect()
    }
}
