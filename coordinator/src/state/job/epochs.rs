//! Starts a job's epochs, and ends the job.

use std::time::Duration;

use ringleader_shared::message::{Refusal, WaitReason};

use super::{EndedJob, Job, SentUpdates};
use crate::state::context::Context;
use crate::state::gpus::BackendNegotiations;
use crate::state::membership::EpochMembership;
use crate::state::reconfiguration::{self, Candidate, EpochDecision};
use crate::state::view::JobView;

/// The default heartbeat timeouts. A false positive terminates a fixed-size job but only causes a new epoch
/// in an elastic job, so the elastic timeout is shorter.
const FIXED_JOB_HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(10);
const ELASTIC_JOB_HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(2);

impl Job {
    /// Starts an epoch or ends the job if the conditions are met. Otherwise returns the wait reason, if any.
    pub(super) fn advance_state(&mut self, cx: &mut Context) -> Option<WaitReason> {
        let decision = match &mut self.membership {
            None => self.decide_first_epoch(cx),
            Some(membership)
                if membership.get_connected_count() == 0 && !membership.is_awaiting_reconnects(cx.now) =>
            {
                EpochDecision::End
            }
            Some(_) if !self.world_size.is_elastic() => return None,
            Some(membership) => {
                reconfiguration::decide_next_epoch(membership, &mut self.pending_joins, self.world_size, cx)
            }
        };
        match decision {
            EpochDecision::Wait(wait_reason) => return wait_reason,
            EpochDecision::Start { candidates, committed } => self.start_epoch(candidates, committed, cx),
            EpochDecision::End => self.end_job(cx),
        }
        None
    }

    fn start_epoch(&mut self, candidates: Vec<Candidate>, committed: u64, cx: &mut Context) {
        let default_timeout = if self.world_size.is_elastic() {
            ELASTIC_JOB_HEARTBEAT_TIMEOUT
        } else {
            FIXED_JOB_HEARTBEAT_TIMEOUT
        };
        let dead_after = self.dead_after.or(cx.settings.dead_after).unwrap_or(default_timeout);
        self.record_epoch(cx.now);
        let membership = reconfiguration::create_next_epoch(
            self.membership.as_ref(),
            candidates,
            committed,
            dead_after,
            cx,
        );
        cx.log_event(format!("epoch {} has {} rank(s)", membership.plan.epoch, membership.members.len()));
        self.replace_membership(Some(membership));
    }

    fn end_job(&mut self, cx: &mut Context) {
        let view = JobView { has_ended: true, wait_reason: None, ..self.make_view(cx.now) };
        let Some(membership) = self.replace_membership(None) else { return };
        cx.log_event("ended");
        membership
            .iter_connected()
            .for_each(|(_, _, connection)| cx.refuse_session(connection.session, Refusal::JobEnded));
        // Workers that joined after the first member was lost belong to the next run under this name.
        let termination_start = membership.first_loss_time.unwrap_or(cx.now);
        for (session, _) in self
            .pending_joins
            .take_matching(|joiner| joiner.join_time < termination_start || joiner.has_observed_running_job)
        {
            cx.refuse_session(session, Refusal::JobEnded);
        }
        self.ended = Some(EndedJob {
            id: (membership.get_awaiting_reconnect_count() == 0).then_some(membership.plan.job),
            view,
        });
    }

    pub(super) fn replace_membership(
        &mut self,
        membership: Option<EpochMembership>,
    ) -> Option<EpochMembership> {
        self.wait_reason = None;
        self.timeout_probes.clear();
        self.backend_negotiations = BackendNegotiations::default();
        self.last_sent = SentUpdates { has_pending_joins: Some(false), ..SentUpdates::default() };
        std::mem::replace(&mut self.membership, membership)
    }
}
