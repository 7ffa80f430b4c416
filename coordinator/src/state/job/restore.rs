//! Rebuilds a job from the plans that its members report after a coordinator restart.

use std::sync::Arc;

use ringleader_shared::ids::WorldSize;
use ringleader_shared::message::Refusal;
use ringleader_shared::plan::{Plan, RankPlan};

use super::Job;
use crate::state::context::Context;
use crate::state::membership::EpochMembership;

impl Job {
    /// Whether this job consists only of joiners for the job that `rank_plan` describes, which connected to
    /// the restarted coordinator before that job's members did.
    pub fn has_only_joiners_for(&self, rank_plan: &RankPlan, world_size: WorldSize) -> bool {
        let has_common_member = || {
            rank_plan.members.iter().any(|(_, member)| self.pending_joins.find_session(member.id).is_some())
        };
        self.membership.is_none()
            && self.world_size == world_size
            && (world_size.is_elastic() || has_common_member())
    }

    /// Restores the job from `rank_plan` if it is the newest epoch reported since the coordinator restarted.
    /// An epoch that this coordinator started is never replaced.
    pub(super) fn restore_epoch_if_newest(&mut self, rank_plan: &RankPlan, cx: &mut Context) {
        let reported_epoch = (rank_plan.layout.epoch, rank_plan.layout.id);
        match &self.membership {
            Some(membership) if membership.plan.id == reported_epoch.1 => {
                return membership.plan.add_members(&rank_plan.members);
            }
            Some(membership)
                if membership.reconnect_deadline.is_none()
                    || (membership.plan.epoch, membership.plan.id) > reported_epoch =>
            {
                return;
            }
            _ => {}
        }
        let has_valid_size =
            |plan: &Plan| (self.world_size.min()..=self.world_size.max()).contains(&plan.get_world_size());
        let Some(plan) = Plan::new(rank_plan).filter(has_valid_size).map(Arc::new) else { return };
        cx.log_event(format!("rebuilding epoch {} from its members", plan.epoch));
        let mut membership = EpochMembership::from_restored_plan(plan.clone(), cx.now);
        if let Some(old_membership) = &self.membership {
            for (rank, member_state, connection) in old_membership.iter_connected() {
                match old_membership.plan.get_member(rank).and_then(|member| plan.find_rank(member.id)) {
                    Some(rank) => {
                        membership.connect_member(rank, connection.session, member_state.requested_rank, cx)
                    }
                    None => cx.refuse_session(connection.session, Refusal::Evicted),
                }
            }
        }
        let is_fixed_size = !self.world_size.is_elastic();
        for (session, joiner) in self
            .pending_joins
            .take_matching(|joiner| is_fixed_size || plan.find_rank(joiner.member.id).is_some())
        {
            match plan.find_rank(joiner.member.id) {
                Some(rank) => membership.connect_member(rank, session, joiner.requested_rank, cx),
                None => cx.refuse_session(session, Refusal::Full(self.world_size.max())),
            }
        }
        self.replace_membership(Some(membership));
    }
}
