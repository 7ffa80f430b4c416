//! The per-rank metrics that heartbeats carry for status reports and Prometheus. They do not affect any
//! membership decision.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use strum::{IntoStaticStr, VariantArray};

use crate::call::{Operation, Signature};
use crate::ids::{GroupId, Rank, Text};
use crate::limits::{MAX_GROUPS, truncate_list};
use crate::plan::{DeltaRuns, LinkKind};

/// The bucket count of the call duration histogram. The upper bounds are 1 µs, 4 µs and further powers of 4
/// up to 4.2 s, then infinity.
pub const BUCKET_COUNT: usize = 13;

/// Returns the index of the histogram bucket for a duration of `nanos` nanoseconds.
#[inline]
pub fn get_bucket_index(nanos: u64) -> usize {
    let micros = nanos.saturating_sub(1) / 1000;
    ((u64::BITS - micros.leading_zeros()).div_ceil(2) as usize).min(BUCKET_COUNT - 1)
}

/// Returns the inclusive upper bound of the bucket at `bucket_index`, in seconds.
pub fn get_bucket_upper_bound(bucket_index: usize) -> f64 {
    if bucket_index + 1 == BUCKET_COUNT { f64::INFINITY } else { (1u64 << (2 * bucket_index)) as f64 / 1e6 }
}

/// One rank's metrics. Counters start at zero when the rank joins.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct RankMetrics {
    /// One entry for each combination of operation and backend that the rank has used.
    pub counters: Vec<OperationCounters>,
    /// The total time that the rank's calls have waited for other ranks.
    pub wait_time: Duration,
    /// The calls that are currently blocked.
    pub waits: Vec<CallWait>,
    /// The most recently completed calls, oldest first.
    pub recent_calls: Vec<CallRecord>,
    /// The inter-host links with the most traffic.
    pub links: Vec<LinkMetrics>,
    /// The link kinds that the rank has used in the current epoch.
    pub link_kinds: Vec<LinkKind>,
    /// The distinct reasons why GPU buffers were staged through host memory.
    pub fallback_reasons: Vec<Text>,
}

/// The most entries that the coordinator keeps of each list in [`RankMetrics`], except `waits`.
const MAX_METRIC_ENTRIES: usize = 64;

impl RankMetrics {
    pub fn truncate_lists(&mut self) {
        truncate_list(&mut self.waits, MAX_GROUPS);
        truncate_list(&mut self.counters, MAX_METRIC_ENTRIES);
        truncate_list(&mut self.recent_calls, MAX_METRIC_ENTRIES);
        truncate_list(&mut self.links, MAX_METRIC_ENTRIES);
        truncate_list(&mut self.link_kinds, MAX_METRIC_ENTRIES);
        truncate_list(&mut self.fallback_reasons, MAX_METRIC_ENTRIES);
    }
}

/// The backend that executed a call.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, IntoStaticStr, VariantArray,
)]
#[strum(serialize_all = "snake_case")]
pub enum BackendKind {
    /// The native backend, on host buffers.
    Native,
    Nccl,
    /// The native backend, on GPU buffers staged through host memory.
    Staged,
    /// A user-provided backend.
    PluggedIn,
}

/// A rank's counters for one operation on one backend.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct OperationCounters {
    pub operation: Operation,
    pub backend: BackendKind,
    /// The counts of successful calls, indexed by [`get_bucket_index`].
    pub buckets: [u64; BUCKET_COUNT],
    /// The total duration of successful calls.
    pub total_time: Duration,
    /// The sum over successful calls of the size of the larger buffer.
    pub bytes: u64,
    /// The number of calls that failed or were rejected.
    pub error_count: u64,
}

impl OperationCounters {
    /// Returns the number of completed calls, including failed ones.
    pub fn get_call_count(&self) -> u64 {
        self.buckets.iter().fold(self.error_count, |sum, count| sum.saturating_add(*count))
    }
}

/// A call that is blocked on other ranks.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct CallWait {
    pub group: GroupId,
    pub group_name: Text,
    pub call: Signature,
    /// The ranks that the call may be blocked on: the group's members, or a single peer.
    pub ranks: DeltaRuns,
    /// The time for which the call has been blocked.
    pub duration: Duration,
}

/// A completed call in the flight recorder.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct CallRecord {
    pub group_name: Text,
    pub call: Signature,
    /// The time from the call's completion to the heartbeat.
    pub age: Duration,
    /// The call's duration, or `None` if it failed.
    pub duration: Option<Duration>,
}

/// The send-side counters of a rank's link to one peer.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct LinkMetrics {
    pub peer: Rank,
    pub kind: LinkKind,
    /// The smoothed round-trip time.
    pub round_trip_time: Duration,
    pub sent_packets: u64,
    pub lost_packets: u64,
    pub sent_bytes: u64,
    /// The total time with a large amount of data in flight. `sent_bytes / busy_time` estimates the link's
    /// bandwidth.
    pub busy_time: Duration,
}

/// A metric's name without the `ringleader_` prefix, and its help text. Names that end in `_total` are
/// counters.
pub type MetricFamily = (&'static str, &'static str);

/// A list of `(label name, label value)` pairs.
pub type Labels<'a> = &'a [(&'static str, &'a str)];

/// Calls `emit` for each per-rank series in `metrics`.
pub fn emit_rank_metrics(metrics: &RankMetrics, mut emit: impl FnMut(MetricFamily, Labels<'_>, f64)) {
    let max_wait = metrics.waits.iter().map(|wait| wait.duration).max().unwrap_or_default();
    emit(
        ("wait_seconds_total", "Time that calls have waited for other ranks."),
        &[],
        metrics.wait_time.as_secs_f64(),
    );
    emit(("current_wait_seconds", "Wait time of the longest-blocked call."), &[], max_wait.as_secs_f64());
    for counters in &metrics.counters {
        let labels = &[("operation", counters.operation.into()), ("backend", counters.backend.into())];
        emit(
            ("calls_total", "Completed calls, including failed ones."),
            labels,
            counters.get_call_count() as f64,
        );
        emit(
            ("call_errors_total", "Calls that failed or were refused."),
            labels,
            counters.error_count as f64,
        );
        emit(
            ("call_seconds_total", "Time in calls that succeeded."),
            labels,
            counters.total_time.as_secs_f64(),
        );
        emit(
            ("bytes_total", "Bytes in the larger buffer of each call that succeeded."),
            labels,
            counters.bytes as f64,
        );
    }
    for link in &metrics.links {
        let labels = &[("peer", &*link.peer.to_string()), ("link", &*link.kind.to_string())];
        emit(
            ("link_round_trip_seconds", "The smoothed round-trip time to a peer."),
            labels,
            link.round_trip_time.as_secs_f64(),
        );
        emit(("link_sent_packets_total", "Packets sent to a peer."), labels, link.sent_packets as f64);
        emit(
            ("link_lost_packets_total", "Packets to a peer that were lost."),
            labels,
            link.lost_packets as f64,
        );
        emit(("link_sent_bytes_total", "Bytes sent to a peer."), labels, link.sent_bytes as f64);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bucket_index_is_first_with_upper_bound_at_least_duration() {
        for nanos in [0, 1000, 1001, 4000, 4001, 70_000, 4_194_304_000, 4_194_304_001, u64::MAX] {
            let expected =
                (0..BUCKET_COUNT).find(|&index| nanos as f64 / 1e9 <= get_bucket_upper_bound(index));
            assert_eq!(Some(get_bucket_index(nanos)), expected, "{nanos}");
        }
    }
}
