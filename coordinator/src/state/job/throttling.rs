//! Sends workers their wait reasons and the join status, at a rate that falls with the job's size.

use std::time::Duration;

use ringleader_shared::message::{ToWorker, WaitReason};

use super::Job;
use crate::state::context::Context;
use crate::state::membership::EpochMembership;

impl Job {
    /// Sends changed wait reasons and join status. It runs once per tick, so N joins do not send N² messages.
    pub(super) fn send_updates(&mut self, mut wait_reason: Option<WaitReason>, cx: &mut Context) {
        if let (None, Some(WaitReason::Ranks { needed, missing, .. })) = (&self.membership, &mut wait_reason)
        {
            *missing = self.pending_joins.find_unrequested_ranks(*needed);
        }
        self.wait_reason = wait_reason.clone();
        let iter_connected = || self.membership.iter().flat_map(EpochMembership::iter_connected);
        let iter_joiners = || self.pending_joins.iter().map(|(session, _)| session);
        let current_reason = wait_reason.clone().or(self.membership.as_ref().map(|_| WaitReason::Admission));
        // Rate-limit in proportion to the recipient count, so these messages do not delay the rendezvous.
        let recipient_count =
            self.pending_joins.len() + self.membership.as_ref().map_or(0, EpochMembership::get_ready_count);
        let is_due =
            cx.now - self.last_sent.wait_reason_time >= Duration::from_micros(250) * recipient_count as u32;
        if current_reason == self.last_sent.wait_reason && self.membership.is_some() {
            self.last_sent.wait_reason_time = cx.now;
        }
        if current_reason != self.last_sent.wait_reason && is_due {
            self.last_sent.wait_reason_time = cx.now;
            let ready_sessions = iter_connected()
                .filter(|(_, member, _)| member.commit_state.is_some())
                .map(|(_, _, connection)| connection.session);
            if let Some(wait_reason) = wait_reason {
                ready_sessions
                    .for_each(|session| cx.send_message(session, ToWorker::Waiting(wait_reason.clone())));
            }
            if let Some(current_reason) = &current_reason {
                let current_reason =
                    if self.membership.is_some() { &WaitReason::Admission } else { current_reason };
                iter_joiners()
                    .for_each(|session| cx.send_message(session, ToWorker::Waiting(current_reason.clone())));
            }
            self.last_sent.wait_reason = current_reason;
        }
        if let Some(membership) = self.membership.as_ref().filter(|_| self.world_size.is_elastic()) {
            let is_below_max_size = membership.get_connected_count()
                + membership.get_awaiting_reconnect_count()
                < self.world_size.max();
            let has_pending_joins =
                is_below_max_size && self.pending_joins.iter_responsive(cx.now).next().is_some();
            if self.last_sent.has_pending_joins.replace(has_pending_joins) != Some(has_pending_joins) {
                membership
                    .broadcast_message(&ToWorker::JoinsPending(membership.plan.id, has_pending_joins), cx);
            }
        }
    }
}
