//! Collects a rank's metrics for its heartbeat and for an in-process `metrics` recorder.

use std::collections::BTreeSet;

use metrics::{Label, counter, describe_counter, describe_gauge, gauge};
use ringleader_shared::ids::{JobName, Rank, Text};
use ringleader_shared::rank_metrics::{CallRecord, RankMetrics};

use ringleader_core::group_state::GroupState;
use ringleader_core::recorder::{RECENT_CALL_COUNT, Recorder};
use ringleader_sys::clock::Ticks;

/// The accumulated counters and most recent calls of closed groups.
#[derive(Default)]
pub struct ClosedGroupMetrics {
    counters: Box<Recorder>,
    recent_calls: Vec<(Ticks, CallRecord)>,
}

impl ClosedGroupMetrics {
    pub fn add_group(&mut self, group_state: &GroupState) {
        self.counters.merge_counters(&group_state.outcomes.recorder);
        let make_record = |(end_ticks, call, duration)| {
            (
                end_ticks,
                CallRecord { group_name: group_state.name.clone(), call, age: Default::default(), duration },
            )
        };
        self.recent_calls.extend(group_state.outcomes.recorder.get_recent_calls().map(make_record));
        self.recent_calls.sort_by_key(|&(end_ticks, _)| end_ticks);
        self.recent_calls.drain(..self.recent_calls.len().saturating_sub(RECENT_CALL_COUNT));
    }

    /// Returns these metrics merged with those of `open_groups`. The `links` field is left empty.
    pub fn collect_metrics<'a>(
        &self,
        open_groups: impl Iterator<Item = &'a GroupState> + Clone,
    ) -> RankMetrics {
        let mut merged = Self { recent_calls: self.recent_calls.clone(), ..Self::default() };
        merged.counters.merge_counters(&self.counters);
        open_groups.clone().for_each(|group_state| merged.add_group(group_state));
        RankMetrics {
            counters: merged.counters.get_totals(),
            wait_time: merged.counters.get_wait_time(),
            waits: open_groups.clone().flat_map(GroupState::get_waits).collect(),
            recent_calls: merged
                .recent_calls
                .into_iter()
                .map(|(end_ticks, record)| CallRecord { age: end_ticks.get_elapsed(), ..record })
                .collect(),
            links: Vec::new(),
            link_kinds: BTreeSet::from_iter(open_groups.clone().flat_map(GroupState::get_link_kinds))
                .into_iter()
                .collect(),
            fallback_reasons: BTreeSet::from_iter(open_groups.flat_map(GroupState::get_fallback_reasons))
                .into_iter()
                .map(Text)
                .collect(),
        }
    }
}

/// Publishes `rank_metrics` to the application's `metrics` recorder, if one is installed. The counters of
/// that crate are integers, so totals in seconds are published as gauges.
pub fn publish_metrics(job: &JobName, rank: Rank, rank_metrics: &RankMetrics) {
    let rank_labels = [Label::new("job_name", job.to_string()), Label::new("rank", rank.to_string())];
    ringleader_shared::rank_metrics::emit_rank_metrics(rank_metrics, |(name, help), labels, value| {
        let labels: Vec<_> = rank_labels
            .iter()
            .cloned()
            .chain(labels.iter().map(|&(name, label_value)| Label::new(name, label_value.to_owned())))
            .collect();
        let name = format!("ringleader_{name}");
        if name.ends_with("_total") && !name.contains("seconds") {
            describe_counter!(name.clone(), help);
            counter!(name, labels).absolute(value as u64);
        } else {
            describe_gauge!(name.clone(), help);
            gauge!(name, labels).set(value);
        }
    });
}
