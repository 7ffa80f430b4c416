//! Builds a job's views and its history.

use std::time::Duration;

use super::Job;
use crate::state::view::JobView;

impl Job {
    pub fn take_new_view(&mut self) -> Option<JobView> {
        std::mem::take(&mut self.has_new_view).then(|| self.view.clone()).flatten()
    }

    /// Rebuilds the view, at a rate that falls with the rank count because building one is O(ranks).
    pub(super) fn refresh_view(&mut self, now: Duration) {
        let rank_count = self.view.as_ref().map_or(0, |view| view.ranks.len());
        if now - self.view_time >= Duration::from_micros(50) * rank_count as u32 {
            let view = Some(self.make_view(now));
            self.has_new_view |= self.view != view;
            (self.view, self.view_time) = (view, now);
        }
    }

    /// Adds an epoch that starts at `now` to the history. The current membership is its predecessor.
    pub(super) fn record_epoch(&mut self, now: Duration) {
        let Some(previous) = &self.membership else {
            return self.history.record_first_epoch(now - self.creation_time);
        };
        let recovery_time = previous.first_failure.as_ref().map(|(time, _)| now - *time);
        self.history.record_next_epoch(
            previous.failure.as_ref(),
            recovery_time,
            previous.iter_rank_views(now),
        );
    }

    pub fn make_view(&self, now: Duration) -> JobView {
        let membership = self.membership.as_ref();
        JobView {
            name: self.name.clone(),
            world_size: self.world_size,
            epoch: membership.map(|membership| membership.plan.epoch),
            ranks: membership.into_iter().flat_map(|membership| membership.iter_rank_views(now)).collect(),
            ring: membership.map(|membership| membership.plan.ring.clone()).unwrap_or_default(),
            joiner_count: self.pending_joins.len(),
            wait_reason: self.wait_reason.clone(),
            failure: membership.and_then(|membership| Some(membership.first_failure.clone()?.1)),
            history: self.history.clone(),
            has_ended: false,
        }
    }
}
