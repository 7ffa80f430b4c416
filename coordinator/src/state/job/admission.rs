//! Decides which workers may join a job, and when its first epoch starts.

use std::sync::Arc;
use std::time::Duration;

use ringleader_shared::ids::{JobName, Text};
use ringleader_shared::limits::{MAX_RECONNECT_DELAY, RECONNECT_GRACE_PERIOD};
use ringleader_shared::message::{JoinHistory, JoinRequest, Refusal, WaitReason};

use super::Job;
use crate::state::context::{Context, SessionId};
use crate::state::pending_joins::Joiner;
use crate::state::reconfiguration::{self, Candidate, EpochDecision};

/// An elastic job with at least `MIN` ranks starts once no worker has joined for this duration.
const JOIN_DEBOUNCE_INTERVAL: Duration = Duration::from_millis(500);

impl Job {
    /// Whether a join request for `name` refers to this job. A fixed-size job that has lost a member is
    /// terminating, so its name is available for the next run.
    pub fn matches_name(&self, name: &JobName) -> bool {
        let is_terminating = !self.world_size.is_elastic()
            && self.membership.as_ref().is_some_and(|membership| membership.first_loss_time.is_some());
        self.owns_name && self.name == *name && !is_terminating
    }

    /// Makes the sender of `join` a pending joiner, or refuses it.
    pub(super) fn admit_or_refuse(&mut self, session: SessionId, join: JoinRequest, cx: &mut Context) {
        let refusal = match self.unnamed_launches.find_conflict(&join) {
            Some(conflict) if self.membership.is_some() => Some(conflict),
            // The job has not started, so it is unknown which joiners are its own. All will be refused.
            Some(conflict) => {
                self.unnamed_launches.record_conflict(conflict);
                None
            }
            None => self.find_refusal(&join),
        };
        if let Some(refusal) = refusal {
            cx.log_event(format!("refused pid {} of {}: {refusal}", join.member.pid, join.member.hostname));
            return cx.refuse_session(session, refusal);
        }
        self.unnamed_launches.add_session(session, &join, cx.now);
        self.dead_after = self.dead_after.max(join.dead_after);
        let joiner = Joiner {
            member: Arc::new(join.member),
            requested_rank: join.rank.filter(|_| !self.unnamed_launches.has_conflict()),
            has_observed_running_job: join.history == JoinHistory::ObservedRunningJob,
            join_time: cx.now,
            last_message_time: cx.now,
        };
        self.pending_joins.insert_joiner(session, joiner);
    }

    fn find_refusal(&self, join: &JoinRequest) -> Option<Refusal> {
        if join.world_size != self.world_size {
            return Some(Refusal::WorldSize { job: self.world_size, asked: join.world_size });
        }
        if let Some(rank) = join.rank {
            if rank.index() >= self.world_size.max() {
                let reason =
                    format!("there is no rank {rank} in a world of {}; ranks start at 0", self.world_size);
                return Some(Refusal::Invalid(Text(reason)));
            }
            // In an elastic job a replacement may join before the death of the rank that it replaces is
            // detected, so only other joiners are checked for duplicates.
            let member = self
                .membership
                .as_ref()
                .filter(|_| !self.world_size.is_elastic())
                .map(|membership| membership.plan.get_identity(rank));
            if let Some(existing_identity) = member.or_else(|| self.pending_joins.find_requester(rank)) {
                return Some(Refusal::DuplicateRank(existing_identity));
            }
        }
        (self.membership.is_some() && !self.world_size.is_elastic())
            .then(|| Refusal::Full(self.world_size.max()))
    }

    /// Decides whether the job's first epoch can start.
    pub(super) fn decide_first_epoch(&mut self, cx: &mut Context) -> EpochDecision {
        // After a coordinator restart, the members of a running job may still be reconnecting.
        let grace_period = if cx.settings.may_be_restart { RECONNECT_GRACE_PERIOD } else { Duration::ZERO };
        if self.pending_joins.has_joiner_from_running_job() {
            for (session, _) in self.pending_joins.take_matching(|joiner| {
                joiner.has_observed_running_job && cx.now >= joiner.join_time + grace_period
            }) {
                cx.refuse_session(session, Refusal::JobEnded);
            }
        }
        if let Some(refusal) = self.unnamed_launches.get_due_refusal(cx.now) {
            cx.log_event(format!("refused all joiners: {refusal}"));
            for (session, _) in self.pending_joins.take_matching(|_| true) {
                cx.refuse_session(session, refusal.clone());
            }
        }
        let (present, needed) = (self.pending_joins.len(), self.world_size.min());
        if present < needed {
            return EpochDecision::Wait(Some(WaitReason::Ranks { present, needed, missing: Vec::new() }));
        }
        if !self.unnamed_launches.allows_start(cx.now) {
            return EpochDecision::Wait(None);
        }
        let get_earliest_start = |(_, joiner): (_, &Joiner)| match joiner {
            Joiner { has_observed_running_job: true, .. } => Duration::MAX,
            _ if cx.settings.may_be_restart && cx.now < 2 * MAX_RECONNECT_DELAY => 2 * MAX_RECONNECT_DELAY,
            Joiner { join_time: arrived, .. } if present < self.world_size.max() => {
                *arrived + JOIN_DEBOUNCE_INTERVAL
            }
            _ => Duration::ZERO,
        };
        // Check the most recent joiner first, because it is the most likely to short-circuit `any`.
        if self.world_size.is_elastic()
            && self.pending_joins.iter().rev().map(get_earliest_start).any(|time| cx.now < time)
        {
            return EpochDecision::Wait(None);
        }
        let sessions: Vec<_> =
            self.pending_joins.iter().map(|(session, _)| session).take(self.world_size.max()).collect();
        let make_state_holder = |candidate| Candidate { holds_state: true, ..candidate };
        EpochDecision::Start {
            candidates: reconfiguration::admit_joiners(&mut self.pending_joins, sessions)
                .map(make_state_holder)
                .collect(),
            committed: 0,
        }
    }
}
